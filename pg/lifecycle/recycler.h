#pragma once

#include "pg/lifecycle/multicast_budget.h"

namespace cohort::internal {

// Decides which communicators stay idle when their groups go. Ranks hold different ones, so each
// says which it would let go, and one stays only if all its members would keep it.
class Recycler {
 public:
  // The references must outlive it.
  Recycler(GroupTable& table, const MulticastBudget& budget, const Options& options)
      : table_(table), budget_(budget), options_(options) {}

  // Those of the candidates that this rank would let go, the longest idle first: so that the bound
  // holds, until `room` for multicast slots is no longer below 0, and all if its GPU is nearly
  // full. Idle ones that are among `taken` do not count.
  SharedList Surplus(Call& call, SharedList candidates, double room,
                     const SharedList& taken = {}) const;

  // Claims the roots, and agrees with the members of their communicators on which stay. Gives the
  // teardown of all else. Older idle ones may go too: any if `among_all`, and otherwise those whose
  // members are all here.
  Releaser::Order Recycle(Call& call, const Resources& roots, bool among_all);

 private:
  absl::Status AgreeToKeep(Call& call, const SharedList& candidates, Releaser::Order& order);

  GroupTable& table_;
  const MulticastBudget& budget_;
  const Options& options_;
};

}  // namespace cohort::internal
