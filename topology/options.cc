#include "topology/options.h"

#include <tuple>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "topology/names.h"

namespace cohort::internal {

absl::StatusOr<GroupOptions> CheckedOptions(GroupOptions options) {
  for (const auto& [field, value, least] :
       {std::tuple("min_ctas", options.min_ctas, 1), std::tuple("max_ctas", options.max_ctas, 1),
        std::tuple("cga_cluster_size", options.cga_cluster_size, 0)}) {
    if (value && *value < least) {
      return absl::InvalidArgumentError(
          absl::StrCat(field, " is ", *value, "; make it at least ", least, " or leave it unset"));
    }
  }
  if (options.min_ctas && options.max_ctas && *options.min_ctas > *options.max_ctas) {
    return absl::InvalidArgumentError(absl::StrCat("min_ctas ", *options.min_ctas,
                                                   " is above max_ctas ", *options.max_ctas,
                                                   "; lower the one or raise the other"));
  }
  if (absl::EqualsIgnoreCase(options.net_name, "IB")) {
    options.net_name = "IB";
  } else if (absl::EqualsIgnoreCase(options.net_name, "Socket")) {
    options.net_name = "Socket";
  } else if (!options.net_name.empty()) {
    return absl::InvalidArgumentError(absl::StrCat("net_name is ", Quoted(options.net_name),
                                                   "; use IB or Socket, or leave it unset"));
  }
  return options;
}

std::string SharingKey(const GroupOptions& options) {
  std::vector<std::string> parts;
  if (options.min_ctas) parts.push_back(absl::StrCat("min_ctas=", *options.min_ctas));
  if (options.max_ctas) parts.push_back(absl::StrCat("max_ctas=", *options.max_ctas));
  if (options.cga_cluster_size) {
    parts.push_back(absl::StrCat("cga_cluster_size=", *options.cga_cluster_size));
  }
  if (!options.net_name.empty()) parts.push_back("net_name=" + FoldName(options.net_name));
  if (options.high_priority_stream) parts.emplace_back("high_priority_stream");
  if (options.sharp) parts.emplace_back("sharp");
  return absl::StrJoin(parts, " ");
}

GroupOptions Overlay(GroupOptions base, const GroupOptions& top) {
  if (top.min_ctas) base.min_ctas = top.min_ctas;
  if (top.max_ctas) base.max_ctas = top.max_ctas;
  if (top.cga_cluster_size) base.cga_cluster_size = top.cga_cluster_size;
  if (!top.net_name.empty()) base.net_name = top.net_name;
  base.high_priority_stream |= top.high_priority_stream;
  base.sharp |= top.sharp;
  if (!top.name.empty()) base.name = top.name;
  if (top.nvls_priority != 0) base.nvls_priority = top.nvls_priority;
  return base;
}

std::string_view SharingName(Sharing sharing) {
  return sharing == Sharing::kLanes ? "lanes" : sharing == Sharing::kAll ? "all" : "none";
}

std::optional<Sharing> ParseSharing(std::string_view name) {
  for (const Sharing sharing : {Sharing::kLanes, Sharing::kAll, Sharing::kNone}) {
    if (absl::EqualsIgnoreCase(name, SharingName(sharing))) return sharing;
  }
  return std::nullopt;
}

}  // namespace cohort::internal
