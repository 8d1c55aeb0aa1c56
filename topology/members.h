#pragma once

#include <array>
#include <cstdint>
#include <memory>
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

  int size() const { return size_; }
  bool empty() const { return size() == 0; }
  // The member at a place in [0, size()).
  int operator[](int place) const;
  std::optional<int> PlaceOf(int rank) const;
  bool Contains(int rank) const { return PlaceOf(rank).has_value(); }

  std::vector<int> ToVector() const;
  // Such as "0-3, 8, 12". Very long lists are cut, and say how many ranks they hold.
  std::string ToString() const;

  friend bool operator==(const Members& a, const Members& b);

 private:
  friend struct MembersMath;

  struct Axis {
    int size = 1;
    int stride = 0;
    friend bool operator==(const Axis&, const Axis&) = default;
  };

  Members Select(const Members& places) const;
  Members Repeat(int times, int stride) const;
  uint64_t Fingerprint() const;
  static Members OfSorted(std::vector<int> ranks);
  Members Slice(int place, int count) const;
  bool IsWholeLattice() const;

  // The set is entries [skip_, skip_ + size_) of an ascending sequence, each plus base_. The
  // sequence is list_ or else the lattice that the axes span, innermost first. No axis in use has
  // size 1 or merely continues the one before, so a whole lattice has just one form.
  std::shared_ptr<const std::vector<int>> list_;
  std::array<Axis, 4> axes_ = {};
  int axis_count_ = 0;
  int base_ = 0;
  int skip_ = 0;
  int size_ = 0;
};

}  // namespace cohort
