#include "topology/kinds.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "topology/names.h"

namespace cohort::internal {
namespace {

using enum Kind::Piece;

enum GridName : bool { kDenseGrid, kExpertGrid };
enum When { kAlways, kIfInstances, kIfGtp, kIfEgtp, kEachHybridSize, kEachCpLevel };

struct Row {
  std::string_view name;  // Ends in a hyphen where a number follows.
  std::string_view option_key;
  std::string_view lane;
  GridName grid;
  Axes axes;
  When when = kAlways;
  Kind::Piece piece = kWhole;
  std::string_view fallback = {};
};

// clang-format off
constexpr Row kRows[] = {
  {"gtp", "gtp_remat", "weights", kDenseGrid, AxesOf(kGtp)},
  {"dp-cp", "dp_cp", "gradients", kDenseGrid, AxesOf(kDp, kCp)},
  {"dp-cp-intra", "intra_dp_cp", "gradients", kDenseGrid, AxesOf(kDp, kCp),
   kIfInstances, kCut, "dp-cp"},
  {"hybrid-dp-cp-", "dp_cp", "gradients", kDenseGrid, AxesOf(kDp, kCp), kEachHybridSize, kCut},
  {"dp", "dp", "gradients", kDenseGrid, AxesOf(kDp)},
  {"gtp-dp", "gtp_remat_dp", "gradients", kDenseGrid, AxesOf(kGtp, kDp), kIfGtp, kWhole, "dp"},
  {"gtp-dp-cp", "gtp_remat_dp_cp", "gradients", kDenseGrid, AxesOf(kGtp, kDp, kCp),
   kIfGtp, kWhole, "dp-cp"},
  {"cp", "cp", "context", kDenseGrid, AxesOf(kCp)},
  {"cp-level-", "hcp", "context", kDenseGrid, AxesOf(kCp), kEachCpLevel, kLevel},
  {"tp-pp", "mp", "model", kDenseGrid, AxesOf(kTp, kGtp, kPp)},
  {"tp", "tp", "model", kDenseGrid, AxesOf(kTp)},
  {"pp", "pp", "pipeline", kDenseGrid, AxesOf(kPp)},
  {"embedding", "embd", "model", kDenseGrid, AxesOf(kPp), kAlways, kEmbedding},
  {"position-embedding", "pos_embd", "model", kDenseGrid, AxesOf(kPp), kAlways, kPositionEmbedding},
  {"tp-dp-cp", "tp_dp_cp", "model", kDenseGrid, AxesOf(kTp, kGtp, kDp, kCp)},
  {"tp-dp", "tp_dp", "model", kDenseGrid, AxesOf(kTp, kGtp, kDp)},
  {"tp-cp", "tp_cp", "model", kDenseGrid, AxesOf(kTp, kCp)},
  {"egtp", "expt_gtp_remat", "weights", kExpertGrid, AxesOf(kGtp)},
  {"ep", "ep", "dispatch", kExpertGrid, AxesOf(kEp)},
  {"etp", "ep_tp", "model", kExpertGrid, AxesOf(kTp)},
  {"etp-ep", "tp_ep_mp", "dispatch", kExpertGrid, AxesOf(kTp, kEp)},
  {"etp-ep-pp", "tp_ep_pp", "model", kExpertGrid, AxesOf(kTp, kEp, kPp)},
  {"etp-ep-egtp-pp", "tp_ep_gtp_remat_pp", "model", kExpertGrid, AxesOf(kTp, kEp, kGtp, kPp)},
  {"expert-dp", "ep_dp", "gradients", kExpertGrid, AxesOf(kDp)},
  {"expert-dp-intra", "intra_ep_dp", "gradients", kExpertGrid, AxesOf(kDp),
   kIfInstances, kCut, "expert-dp"},
  {"expert-dp-inter", "inter_ep_dp", "gradients", kExpertGrid, AxesOf(kDp), kIfInstances, kLevel},
  {"egtp-expert-dp", "ep_gtp_remat_dp", "gradients", kExpertGrid, AxesOf(kGtp, kDp),
   kIfEgtp, kWhole, "expert-dp"},
  {"optimizer-instance", "intra_dist_opt_instance", "model", kExpertGrid,
   AxesOf(kTp, kGtp, kEp, kDp, kPp), kAlways, kInstance},
};
// clang-format on

constexpr std::string_view kTwinned[] = {"dp-cp",     "dp-cp-intra",     "dp",
                                         "expert-dp", "expert-dp-intra", "expert-dp-inter"};

const Row* FindRow(std::string_view kind) {
  for (const Row& row : kRows) {
    std::string_view rest = kind;
    if (!absl::ConsumePrefix(&rest, row.name)) continue;
    const bool number = !rest.empty() && std::all_of(rest.begin(), rest.end(), absl::ascii_isdigit);
    if (row.name.ends_with('-') ? number : rest.empty()) return &row;
  }
  return nullptr;
}

}  // namespace

std::vector<Kind> MakeKinds(const LayoutConfig& config, const Grids& grids) {
  const int dp_cp = grids.dense.size[kDp] * config.cp;
  const int instances = config.optimizer_instances;
  std::vector<Kind> kinds;
  for (const Row& row : kRows) {
    const bool expert = row.grid == kExpertGrid;
    const bool twin = config.cpu_twins && config.gtp == 1 && (!expert || config.egtp == 1) &&
                      std::count(std::begin(kTwinned), std::end(kTwinned), row.name) > 0;
    const auto add = [&](const absl::AlphaNum& suffix, int size = 1, int stride = 1) {
      kinds.push_back({absl::StrCat(row.name, suffix), row.option_key, expert, row.axes, row.piece,
                       size, stride, twin, std::string(row.lane)});
    };
    switch (row.when) {
      case kAlways:
        add("", row.piece == kInstance ? instances : 1);
        break;
      case kIfInstances:
        if (instances > 1) {
          const int inner = (expert ? grids.expert.size[kDp] : dp_cp) / instances;
          row.piece == kCut ? add("", inner) : add("", instances, inner);
        }
        break;
      case kIfGtp:
      case kIfEgtp:
        if ((row.when == kIfGtp ? config.gtp : config.egtp) > 1) add("");
        break;
      case kEachHybridSize:
        for (int size = 2; config.hybrid_cp && 2 * size <= dp_cp; size *= 2) add(size, size);
        break;
      case kEachCpLevel:
        for (int level = 0, stride = 1; level < std::ssize(config.hierarchical_cp); ++level) {
          add(level, config.hierarchical_cp[level], stride);
          stride *= config.hierarchical_cp[level];
        }
        break;
    }
  }
  return kinds;
}

std::string_view FallbackOf(std::string_view kind) {
  const Row* row = FindRow(kind);
  return row != nullptr ? row->fallback : "";
}

std::string_view LaneOf(std::string_view kind) {
  const Row* row = FindRow(absl::StripSuffix(kind, "-cpu"));
  return row != nullptr ? row->lane : "model";
}

bool IsKind(std::string_view kind) { return FindRow(kind) != nullptr; }

bool IsOptionKey(std::string_view key) {
  return std::any_of(std::begin(kRows), std::end(kRows),
                     [&](const Row& row) { return row.option_key == key; });
}

absl::Status CheckGroupKey(std::string_view key) {
  if (IsKind(key) || IsOptionKey(key)) return absl::OkStatus();
  std::vector<std::string> known;
  for (const Row& row : kRows) {
    known.push_back(absl::StrCat(row.name, row.when == kEachHybridSize ? "2"
                                           : row.when == kEachCpLevel  ? "0"
                                                                       : ""));
    known.emplace_back(row.option_key);
  }
  const std::string nearest = NearestName(key, known);
  return absl::InvalidArgumentError(absl::StrCat(
      Quoted(key), " is neither a group kind nor an option key; ",
      nearest.empty() ? "docs/layouts.md lists them" : "did you mean " + Quoted(nearest) + "?"));
}

}  // namespace cohort::internal
