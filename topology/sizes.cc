#include "topology/sizes.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace cohort::internal {

int64_t Product(absl::Span<const int> factors) {
  int64_t product = 1;
  for (const int factor : factors) product = std::min(product * factor, kHuge);
  return product;
}

std::string ShowProduct(absl::Span<const int> factors) {
  constexpr size_t kShown = 24;
  const int64_t product = Product(factors);
  return absl::StrCat(absl::StrJoin(factors.subspan(0, kShown), "*"),
                      factors.size() > kShown ? "*..." : "", product == kHuge ? " >= " : " = ",
                      product);
}

std::string NearestDivisors(int whole, int near) {
  int below = 1;
  int above = whole;
  for (int small = 1; small <= whole / small; ++small) {
    if (whole % small != 0) continue;
    for (const int divisor : {small, whole / small}) {
      if (divisor <= near) below = std::max(below, divisor);
      if (divisor > near) above = std::min(above, divisor);
    }
  }
  if (below == above) return absl::StrCat(below);
  return absl::StrCat(below, " or ", above);
}

absl::StatusOr<Members> RanksOf(const LayoutConfig& config) {
  if (!config.world) return Reject("bad-size: world is not set; give the job's number of ranks");
  const int count = config.local_world.value_or(*config.world);
  if (*config.world < 1) return Reject("bad-size: world is %d; make it at least 1", *config.world);
  if (count < 1) return Reject("bad-size: local_world is %d; make it at least 1", count);
  if (*config.world > kMaxWorld) {
    return Reject("world-limit: world is %d; use at most %d ranks", *config.world, kMaxWorld);
  }
  if (config.rank_offset < 0) {
    return Reject("bad-range: rank_offset is %d; make it at least 0", config.rank_offset);
  }
  if (config.rank_offset > *config.world - count) {
    return Reject(
        "bad-range: %d ranks from rank_offset %d do not fit in a world of %d; choose local_world "
        "and rank_offset that add up to at most %d",
        count, config.rank_offset, *config.world, *config.world);
  }
  return Members::Range(config.rank_offset, count);
}

}  // namespace cohort::internal
