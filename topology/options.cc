#include "topology/options.h"

#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "topology/names.h"

namespace cohort::internal {

absl::StatusOr<GroupOptions> CheckedOptions(GroupOptions options) {
  for (const auto& [name, field, least, most] : kNumericOptions) {
    const std::optional<int> value = options.*field;
    if (!value || (*value >= least && *value <= most)) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        name, " is ", *value, "; make it ",
        most == INT_MAX ? absl::StrCat("at least ", least) : absl::StrCat(least, " to ", most),
        " or leave it unset"));
  }
  // NCCL's default mode is 2, and with that it would only warn and turn the ordering on again.
  if (options.graph_stream_ordering == 0 && options.graph_usage_mode.value_or(2) == 2) {
    return absl::InvalidArgumentError(
        "graph_stream_ordering 0 needs graph_usage_mode 0 or 1; set that too, or leave it unset");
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
  for (const NumericOption& option : kNumericOptions) {
    if (const std::optional<int> value = options.*option.field) {
      parts.push_back(absl::StrCat(option.name, "=", *value));
    }
  }
  if (!options.net_name.empty()) parts.push_back("net_name=" + FoldName(options.net_name));
  if (options.high_priority_stream) parts.emplace_back("high_priority_stream");
  if (options.sharp) parts.emplace_back("sharp");
  return absl::StrJoin(parts, " ");
}

GroupOptions Overlay(GroupOptions base, const GroupOptions& top) {
  for (const NumericOption& option : kNumericOptions) {
    if (top.*option.field) base.*option.field = top.*option.field;
  }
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
