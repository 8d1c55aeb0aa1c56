#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace cohort {

// A set of ranks in ascending order. A member's place in it is its rank within the group. Sets
// that a layout makes take constant space whatever their size. Immutable and cheap to copy.
class Members {
 public:
  Members() = default;

  // first, first + 1, ..., first + count - 1.
  static Members Range(int first, int count);
  // Sorts the ranks. Refuses a negative or a repeated one.
  static absl::StatusOr<Members> Of(absl::Span<const int> ranks);

  int size() const;
  bool empty() const { return size() == 0; }
  // The member at a place in [0, size()).
  int operator[](int place) const;
  std::optional<int> PlaceOf(int rank) const;
  bool Contains(int rank) const { return PlaceOf(rank).has_value(); }

  // The members at the given places. Constant time when this set is a range.
  Members Select(const Members& places) const;

  std::vector<int> ToVector() const;
  // Such as "0-3, 8, 12". Very long lists are cut, and say how many ranks they hold.
  std::string ToString() const;
  // Equal for equal sets, in every process.
  uint64_t Fingerprint() const;

  friend bool operator==(const Members& a, const Members& b);
};

}  // namespace cohort
