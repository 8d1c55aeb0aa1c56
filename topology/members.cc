#include "topology/members.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"

namespace cohort {
namespace {

// A fingerprint is the sum of kRoot^rank over the members, modulo a prime. That depends on the set
// alone, not on its form, and has a closed form for a lattice.
constexpr uint64_t kPrime = (uint64_t{1} << 61) - 1;
constexpr uint64_t kRoot = 0x0d6e8feb86659fd9;

uint64_t Add(uint64_t a, uint64_t b) { return (a + b) % kPrime; }

uint64_t Multiply(uint64_t a, uint64_t b) {
  const unsigned __int128 product = static_cast<unsigned __int128>(a) * b;
  return Add(static_cast<uint64_t>(product) & kPrime, static_cast<uint64_t>(product >> 61));
}

uint64_t Power(uint64_t x, int64_t exponent) {
  uint64_t result = 1;
  for (; exponent > 0; exponent /= 2, x = Multiply(x, x)) {
    if (exponent % 2 == 1) result = Multiply(result, x);
  }
  return result;
}

// 1 + x + ... + x^(terms - 1).
uint64_t Series(uint64_t x, int terms) {
  if (terms == 0) return 0;
  const uint64_t pairs = Multiply(Add(1, x), Series(Multiply(x, x), terms / 2));
  return terms % 2 == 0 ? pairs : Add(1, Multiply(x, pairs));
}

}  // namespace

Members Members::Range(int first, int count) {
  if (count <= 0) return {};
  Members one;
  one.base_ = first;
  one.size_ = 1;
  return one.Repeat(count, 1);
}

absl::StatusOr<Members> Members::Of(absl::Span<const int> ranks) {
  std::vector<int> sorted(ranks.begin(), ranks.end());
  std::sort(sorted.begin(), sorted.end());
  if (!sorted.empty() && sorted.front() < 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("the member list has the negative rank ", sorted.front(), "; count from 0"));
  }
  if (const auto twice = std::adjacent_find(sorted.begin(), sorted.end()); twice != sorted.end()) {
    return absl::InvalidArgumentError(
        absl::StrCat("rank ", *twice, " is repeated in the member list; name each rank once"));
  }
  return OfSorted(std::move(sorted));
}

Members Members::OfSorted(std::vector<int> ranks) {
  if (ranks.empty()) return {};
  const int count = static_cast<int>(ranks.size());
  if (ranks.back() - ranks.front() == count - 1) return Range(ranks.front(), count);
  Members result;
  result.size_ = count;
  result.list_ = std::make_shared<const std::vector<int>>(std::move(ranks));
  return result;
}

bool Members::IsWholeLattice() const {
  return list_ == nullptr && size_ == axes_[0].size * axes_[1].size * axes_[2].size * axes_[3].size;
}

int Members::operator[](int place) const {
  int index = skip_ + place;
  if (list_ != nullptr) return base_ + (*list_)[index];
  int rank = base_;
  for (int i = 0; i < axis_count_; ++i) {
    rank += index % axes_[i].size * axes_[i].stride;
    index /= axes_[i].size;
  }
  return rank;
}

std::optional<int> Members::PlaceOf(int rank) const {
  if (rank < base_) return std::nullopt;
  int rest = rank - base_;
  int index = 0;
  if (list_ != nullptr) {
    const auto found = std::lower_bound(list_->begin(), list_->end(), rest);
    if (found == list_->end() || *found != rest) return std::nullopt;
    index = static_cast<int>(found - list_->begin());
  } else {
    for (int i = axis_count_ - 1; i >= 0; --i) {
      const int digit = rest / axes_[i].stride;
      if (digit >= axes_[i].size) return std::nullopt;
      index = index * axes_[i].size + digit;
      rest %= axes_[i].stride;
    }
    if (rest != 0) return std::nullopt;
  }
  if (index < skip_ || index - skip_ >= size_) return std::nullopt;
  return index - skip_;
}

Members Members::Slice(int place, int count) const {
  Members result = *this;
  result.skip_ += place;
  result.size_ = count;
  // Trims the outermost axis to the rows in use, and drops it if that leaves one.
  while (result.axis_count_ > 0) {
    Axis& outer = result.axes_[result.axis_count_ - 1];
    int row = 1;
    for (int i = 0; i < result.axis_count_ - 1; ++i) row *= result.axes_[i].size;
    result.base_ += result.skip_ / row * outer.stride;
    result.skip_ %= row;
    outer.size = (result.skip_ + count - 1) / row + 1;
    if (outer.size > 1) break;
    outer = {};
    --result.axis_count_;
  }
  return result;
}

Members Members::Select(const Members& places) const {
  if (places.empty() || empty()) return {};
  if (places[places.size_ - 1] - places[0] == places.size_ - 1) {
    return Slice(places[0], places.size_);
  }
  if (axis_count_ == 1 && (axes_[0].stride == 1 || places.list_ == nullptr)) {
    Members result = places;
    result.base_ = base_ + places.base_ * axes_[0].stride;
    for (Axis& axis : result.axes_) axis.stride *= axes_[0].stride;
    return result;
  }
  std::vector<int> ranks = places.ToVector();
  for (int& rank : ranks) rank = (*this)[rank];
  return OfSorted(std::move(ranks));
}

Members Members::Repeat(int times, int stride) const {
  if (times <= 0 || empty()) return {};
  if (times == 1 || stride <= 0) return *this;
  if (IsWholeLattice() && stride > (*this)[size_ - 1] - base_) {
    Members result = *this;
    result.size_ *= times;
    if (axis_count_ > 0) {
      Axis& outer = result.axes_[axis_count_ - 1];
      if (int64_t{outer.size} * outer.stride == stride) {
        outer.size *= times;
        return result;
      }
    }
    if (axis_count_ < std::ssize(axes_)) {
      result.axes_[result.axis_count_++] = {times, stride};
      return result;
    }
  }
  std::vector<int> ranks;
  for (int copy = 0; copy < times; ++copy) {
    for (int place = 0; place < size_; ++place) ranks.push_back((*this)[place] + copy * stride);
  }
  std::sort(ranks.begin(), ranks.end());
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return OfSorted(std::move(ranks));
}

std::vector<int> Members::ToVector() const {
  std::vector<int> ranks(size_);
  for (int place = 0; place < size_; ++place) ranks[place] = (*this)[place];
  return ranks;
}

std::string Members::ToString() const {
  constexpr int kMaxRuns = 16;
  if (empty()) return "none";
  std::string text;
  for (int place = 0, runs = 0; place < size_; ++runs) {
    if (runs == kMaxRuns) {
      return absl::StrCat(text, ", ..., ", (*this)[size_ - 1], " (", size_, " ranks)");
    }
    // Rank minus place never falls, so bisection finds where a run ends.
    const int first = (*this)[place];
    int last = place;
    for (int beyond = size_; beyond - last > 1;) {
      const int middle = last + (beyond - last) / 2;
      ((*this)[middle] - first == middle - place ? last : beyond) = middle;
    }
    absl::StrAppend(&text, runs == 0 ? "" : ", ", first);
    if (last > place) absl::StrAppend(&text, "-", (*this)[last]);
    place = last + 1;
  }
  return text;
}

uint64_t Members::Fingerprint() const {
  uint64_t sum = 0;
  if (list_ != nullptr) {
    for (int place = 0; place < size_; ++place) sum = Add(sum, Power(kRoot, (*this)[place]));
    return sum;
  }
  // The sum over the lattice's first `count` entries.
  const auto prefix = [&](int count) {
    uint64_t whole = 1;
    uint64_t part = 0;
    for (int i = 0; i < axis_count_; ++i) {
      const uint64_t step = Power(kRoot, axes_[i].stride);
      const int digit = count % axes_[i].size;
      part = Add(Multiply(whole, Series(step, digit)), Multiply(part, Power(step, digit)));
      whole = Multiply(whole, Series(step, axes_[i].size));
      count /= axes_[i].size;
    }
    return count > 0 ? whole : part;
  };
  return Multiply(Power(kRoot, base_), Add(prefix(skip_ + size_), kPrime - prefix(skip_)));
}

bool operator==(const Members& a, const Members& b) {
  if (a.size_ != b.size_) return false;
  if (a.list_ == b.list_ && a.axes_ == b.axes_ && a.base_ == b.base_ && a.skip_ == b.skip_) {
    return true;
  }
  if (a.IsWholeLattice() && b.IsWholeLattice()) return false;
  for (int place = a.size_ - 1; place >= 0; --place) {
    if (a[place] != b[place]) return false;
  }
  return true;
}

}  // namespace cohort
