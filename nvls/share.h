#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "nvls/budget.h"

namespace cohort::nvls {

// Shares are fractions, so comparisons allow for this much rounding.
inline constexpr double kSlack = 1e-3;

// What the ranks of one call that share an NVLink domain hold and ask for.
struct Pool {
  int WholeFree() const;

  int ranks = 0;
  double held = 0;
  double free = 0;
  std::map<std::string, Demand> demands;
  int demanded = 0;
};

// One rank's share of its NVLink domain's multicast slots.
//
// No rank sees all the groups of its domain, since a group may involve its members alone. So each
// rank owns a share of the budget and holds its fraction of each group's slots, and the ranks in a
// call pool their shares. The shares always sum to the budget, so the domain stays within it
// without a message to any rank outside the call. `held` is always the sum of this rank's
// fractions.
class Share {
 public:
  Share() = default;
  Share(int budget, int domain_size)
      : budget_(budget), domain_size_(domain_size), capacity_(budget) {}

  double Even() const { return 1.0 * capacity_ / domain_size_; }
  // What this rank may still take without asking anyone.
  double Free(double held) const { return Even() + credit_ - held; }
  // Once nothing is held, forgets that a probe found few slots: others may have given theirs back.
  void Refresh(double held);

  // How many slots to try before NCCL does. None if as many have been seen free before.
  int SlotsToProbe(const Pool& pool) const;
  void NoteProbe(const Pool& pool, int found);
  void ForgetProbes() { proven_ = 0; }

  // Shares out evenly what the pool has left after all demands but the `denied` ones, of which this
  // rank is about to hold `taken`. `exhausted_at` is where a probe ran out of slots, if one did.
  void Settle(const Pool& pool, const std::set<std::string>& denied, double held, double taken,
              std::optional<int> exhausted_at);

 private:
  int budget_ = 0;
  int domain_size_ = 1;
  int capacity_ = 0;  // The budget, or less where a probe found less.
  double credit_ =
      0;  // What this rank may hold beyond an even share. It sums to 0 over the domain.
  double proven_ = 0;  // The share for which a probe has found room.
};

}  // namespace cohort::nvls
