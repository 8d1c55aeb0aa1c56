#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "absl/types/span.h"
#include "topology/config.h"
#include "topology/members.h"

// What the rules of Megatron's layouts and those of meshes have in common.
namespace cohort::internal {

inline constexpr int kMaxWorld = 1 << 21;

template <typename... Arguments>
absl::Status Reject(const absl::FormatSpec<Arguments...>& format, const Arguments&... arguments) {
  return absl::InvalidArgumentError(absl::StrFormat(format, arguments...));
}

// Products stop at this value, so they cannot overflow.
inline constexpr int64_t kHuge = int64_t{1} << 31;

// Of positive factors.
int64_t Product(absl::Span<const int> factors);

// Such as "2*4 = 8".
std::string ShowProduct(absl::Span<const int> factors);

// The divisors of `whole` just below and above `near`, such as "2 or 4".
std::string NearestDivisors(int whole, int near);

// The ranks that world, local_world and rank_offset pick. An error starts with a rule's name.
absl::StatusOr<Members> RanksOf(const LayoutConfig& config);

}  // namespace cohort::internal
