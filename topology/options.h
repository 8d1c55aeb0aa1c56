#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "topology/config.h"

namespace cohort::internal {

// Refuses values that NCCL would, and spells net_name as NCCL does.
absl::StatusOr<GroupOptions> CheckedOptions(GroupOptions options);

// The options that keep groups from sharing, as text that is equal when they are.
std::string SharingKey(const GroupOptions& options);

// `base`, with every field that `top` sets taken from `top`.
GroupOptions Overlay(GroupOptions base, const GroupOptions& top);

// "lanes", "all" or "none".
std::string_view SharingName(Sharing sharing);
std::optional<Sharing> ParseSharing(std::string_view name);

}  // namespace cohort::internal
