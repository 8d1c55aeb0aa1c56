#include "topology/megatron.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "topology/names.h"
#include "topology/sizes.h"

namespace cohort::internal {
namespace {

absl::Status CheckRanges(const LayoutConfig& config) {
  std::vector<std::pair<std::string_view, int>> sizes = {
      {"tp", config.tp},
      {"pp", config.pp},
      {"cp", config.cp},
      {"ep", config.ep},
      {"etp", config.etp.value_or(1)},
      {"vpp", config.vpp.value_or(1)},
      {"optimizer_instances", config.optimizer_instances},
      {"gtp", config.gtp},
      {"egtp", config.egtp}};
  for (const int level : config.hierarchical_cp) {
    sizes.emplace_back("a level of hierarchical_cp", level);
  }
  for (const auto& [name, size] : sizes) {
    if (size < 1) return Reject("bad-size: %s is %d; make it at least 1", name, size);
  }
  if (config.hierarchical_cp.size() > kMaxLevels) {
    return Reject("bad-size: hierarchical_cp has %d levels; use at most %d",
                  config.hierarchical_cp.size(), kMaxLevels);
  }
  return absl::OkStatus();
}

// Rules 2 and 4. `factors` are the sizes that `names` lists.
absl::Status CheckDivides(std::string_view rule, int count, std::array<std::string_view, 4> names,
                          std::array<int, 4> factors) {
  const int64_t product = Product(factors);
  if (count % product == 0) return absl::OkStatus();
  std::vector<std::string> cures;
  for (size_t i = 0; i < factors.size(); ++i) {
    std::array<int, 4> others = factors;
    others[i] = 1;
    const int64_t rest = Product(others);
    if (count % rest != 0) continue;
    cures.push_back(
        absl::StrCat(names[i], " ", NearestDivisors(static_cast<int>(count / rest), factors[i])));
  }
  const int64_t below = count / product * product;
  if (below + product <= kMaxWorld) {
    cures.push_back(
        absl::StrCat(below > 0 ? absl::StrCat(below, " or ") : "", below + product, " ranks"));
  }
  if (cures.empty()) cures.push_back(absl::StrCat("sizes whose product divides ", count));
  return Reject("%s: the rank count %d is not a multiple of %s = %s; use %s", rule, count,
                absl::StrJoin(names, "*"), ShowProduct(factors), absl::StrJoin(cures, ", or "));
}

bool Has(const std::vector<Axis>& order, int axis) {
  return std::find(order.begin(), order.end(), axis) != order.end();
}

// Rule 5.
absl::StatusOr<std::vector<Axis>> ParseOrder(std::string_view text, const Grids& grids) {
  const auto reject = [&](std::string_view problem) {
    return Reject("bad-order: the order %s %s, as in %s", Quoted(text), problem,
                  LayoutConfig().order);
  };
  const auto index_of = [](std::string_view name) {
    return std::find(kAxisNames.begin(), kAxisNames.end(), name) - kAxisNames.begin();
  };
  std::vector<Axis> order;
  for (const std::string_view name : absl::StrSplit(text, '-')) {
    const auto axis = static_cast<Axis>(index_of(name));
    if (axis == kAxisCount && index_of(absl::AsciiStrToLower(name)) != kAxisCount) {
      return reject(absl::StrCat("has upper case in ", Quoted(name), "; write it in lower case"));
    }
    if (axis == kAxisCount) {
      return reject(absl::StrCat("has the unknown axis ", Quoted(name), "; join some of ",
                                 absl::StrJoin(kAxisNames, ", "), " with hyphens"));
    }
    if (Has(order, axis)) return reject(absl::StrCat("repeats ", name, "; name each axis once"));
    order.push_back(axis);
  }
  for (const Axis axis : {kTp, kCp, kEp, kDp, kPp}) {
    const int size = std::max(grids.dense.size[axis], grids.expert.size[axis]);
    if (Has(order, axis) || (size == 1 && axis != kTp)) continue;
    return reject(absl::StrCat(
        "lacks ", kAxisNames[axis],
        axis == kTp ? ", which every order needs" : absl::StrCat(", whose size is ", size),
        "; add it"));
  }
  return order;
}

void Arrange(Grid& grid, std::vector<Axis> order, Axis gtp_follows) {
  if (!Has(order, kGtp)) order.insert(std::find(order.begin(), order.end(), gtp_follows) + 1, kGtp);
  for (int axis = 0; axis < kAxisCount; ++axis) {
    if (!Has(order, axis)) order.push_back(static_cast<Axis>(axis));
  }
  grid.Arrange({order.begin(), order.end()});
}

// Rules 6 and 7.
absl::Status CheckPipelines(const LayoutConfig& config, const Grids& grids, Axis last) {
  if (config.pp == 1) return absl::OkStatus();
  const auto& [dense, expert] = grids;
  if (last != kPp && dense.size[kDp] != expert.size[kDp]) {
    return Reject(
        "dp-mismatch: dp is %d but edp is %d, and with pp %d they may differ only if pp ends the "
        "order %s; move pp to the end, or make etp*egtp*ep (%d) equal tp*gtp*cp (%d)",
        dense.size[kDp], expert.size[kDp], config.pp, config.order,
        expert.size[kTp] * config.egtp * config.ep, config.tp * config.gtp * config.cp);
  }
  if (dense.stride[kPp] != expert.stride[kPp]) {
    return Reject(
        "pp-mismatch: in the order %s pipeline stages are %d ranks apart in the dense grid but %d "
        "in the expert grid; move pp to the end of the order",
        config.order, dense.stride[kPp], expert.stride[kPp]);
  }
  return absl::OkStatus();
}

// Rules 8 to 11.
absl::Status CheckPieces(const LayoutConfig& config, const Grids& grids) {
  const int dp = grids.dense.size[kDp];
  const int edp = grids.expert.size[kDp];
  const int instances = config.optimizer_instances;
  const auto cure = [&] {
    return absl::StrCat("use optimizer_instances ",
                        NearestDivisors(std::gcd(dp * config.cp, edp), instances));
  };
  if (dp * config.cp % instances != 0) {
    return Reject("dense-instances: dp*cp = %s is not a multiple of optimizer_instances %d; %s",
                  ShowProduct({dp, config.cp}), instances, cure());
  }
  if (config.hybrid_cp && dp * config.cp % 2 != 0) {
    return Reject(
        "hybrid-odd: hybrid_cp needs an even dp*cp, but it is %s; turn hybrid_cp off, or use %d "
        "ranks",
        ShowProduct({dp, config.cp}), grids.dense.count * 2);
  }
  if (!config.hierarchical_cp.empty() && Product(config.hierarchical_cp) != config.cp) {
    return Reject(
        "hierarchy-product: the levels of hierarchical_cp multiply to %s, but cp is %d; use levels "
        "whose product is %d",
        ShowProduct(config.hierarchical_cp), config.cp, config.cp);
  }
  if (edp % instances != 0) {
    return Reject("expert-instances: edp %d is not a multiple of optimizer_instances %d; %s", edp,
                  instances, cure());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Grids> MakeGrids(const LayoutConfig& config) {
  if (absl::Status status = CheckRanges(config); !status.ok()) return status;
  const absl::StatusOr<Members> ranks = RanksOf(config);
  if (!ranks.ok()) return ranks.status();
  const int count = ranks->size();
  const int etp = config.etp.value_or(config.tp);
  if (config.optimizer_instances > 1 && (config.gtp > 1 || config.egtp > 1)) {
    return Reject(
        "gtp-with-instances: optimizer_instances %d cannot be combined with gtp %d and egtp %d; "
        "use optimizer_instances 1, or gtp 1 and egtp 1",
        config.optimizer_instances, config.gtp, config.egtp);
  }
  absl::Status status = CheckDivides("dense-size", count, {"tp", "gtp", "cp", "pp"},
                                     {config.tp, config.gtp, config.cp, config.pp});
  if (!status.ok()) return status;
  if (config.vpp && config.pp == 1) {
    return Reject("vpp-without-pp: vpp is %d but pp is 1; leave vpp unset, or use pp 2 or more",
                  *config.vpp);
  }
  status = CheckDivides("expert-size", count, {"etp", "egtp", "ep", "pp"},
                        {etp, config.egtp, config.ep, config.pp});
  if (!status.ok()) return status;

  const auto grid = [&](int tp, int gtp, int cp, int ep) {
    return Grid{.offset = config.rank_offset,
                .count = count,
                .size = {tp, gtp, cp, ep, count / (tp * gtp * cp * ep * config.pp), config.pp}};
  };
  Grids grids = {grid(config.tp, config.gtp, config.cp, 1), grid(etp, config.egtp, 1, config.ep)};
  const absl::StatusOr<std::vector<Axis>> order = ParseOrder(config.order, grids);
  if (!order.ok()) return order.status();
  Arrange(grids.dense, *order, kTp);
  Arrange(grids.expert, *order, Has(*order, kEp) ? kEp : kTp);
  status = CheckPipelines(config, grids, order->back());
  status.Update(CheckPieces(config, grids));
  if (!status.ok()) return status;
  return grids;
}

}  // namespace cohort::internal
