#pragma once

#include <map>
#include <vector>

#include "pg/lifecycle/call.h"
#include "pg/lifecycle/entries.h"
#include "pg/lifecycle/releaser.h"

namespace cohort::internal {

// The splits of one call. Every member of a parent must join each of its splits, with a child or
// without, so the ranks announce their children in a vote. Children of one kind have one id and no
// member in common, and so come from one split.
class Splits {
 public:
  static void Announce(uint64_t parent_id, uint64_t child_id, Ballot& ballot);

  Splits() = default;
  // Those that were announced for any of this rank's `parents`.
  Splits(const Ballot& all, const SharedList& parents);

  // Whether no rank has announced any.
  bool empty() const { return !any_; }
  const SharedList& parents() const { return parents_; }

  // Creates the children, with the parents side by side. Go on to a vote with the result, and roll
  // the parents back if that fails.
  absl::Status Run(Call& call, Releaser& releaser, const Communicators& children) const;

 private:
  bool any_ = false;
  SharedList parents_;
  std::map<uint64_t, std::vector<uint64_t>> children_;  // By the parent's id.
};

}  // namespace cohort::internal
