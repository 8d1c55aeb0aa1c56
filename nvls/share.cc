#include "nvls/share.h"

#include <algorithm>
#include <cmath>

namespace cohort::nvls {
namespace {

// A probe while nothing is held asks for this many, so that a small pool becomes known exactly. A
// call over a part of the domain asks for its part of them, since others may be probing too.
// Later probes cannot tell: NCCL binds half of a communicator's slots only when it needs them.
constexpr int kFirstProbe = 32;

int WholeSlots(double slots) { return static_cast<int>(std::floor(slots + kSlack)); }

double NeededShare(const Pool& pool) { return (pool.held + pool.demanded) / pool.ranks; }

}  // namespace

int Pool::WholeFree() const { return WholeSlots(free); }

void Share::Refresh(double held) {
  if (held == 0) capacity_ = budget_;
}

int Share::SlotsToProbe(const Pool& pool) const {
  if (pool.demanded == 0 || NeededShare(pool) <= proven_ + kSlack) return 0;
  const int ahead = pool.held > 0 ? 0 : kFirstProbe * pool.ranks / domain_size_;
  return std::min(std::max(pool.demanded, ahead), budget_);
}

void Share::NoteProbe(const Pool& pool, int found) {
  const double seen = 1.0 * found / domain_size_ + pool.held / pool.ranks;
  proven_ = found >= pool.demanded ? std::max(seen, NeededShare(pool)) : seen;
}

void Share::Settle(const Pool& pool, const std::set<std::string>& denied, double held, double taken,
                   std::optional<int> exhausted_at) {
  double left = pool.free;
  if (exhausted_at) {
    const int held_in_domain = WholeSlots(pool.held / pool.ranks * domain_size_);
    capacity_ = std::min(capacity_, *exhausted_at + held_in_domain);
    left = std::min(left, 1.0 * *exhausted_at * pool.ranks / domain_size_);
  }
  for (const auto& [name, demand] : pool.demands) {
    if (!denied.contains(name)) left -= demand.slots;
  }
  credit_ += taken + left / pool.ranks - Free(held);
}

}  // namespace cohort::nvls
