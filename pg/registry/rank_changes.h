#pragma once

#include <optional>

#include "pg/registry/admissions.h"
#include "pg/registry/faults.h"
#include "pg/registry/layouts.h"

namespace cohort::internal {

// Recover, Admit, Leave, StandBy and a joiner's Create are parts in one call:
//
//   1. All ranks that are present agree on a view; see Assembly.
//   2. They agree on which communicators are sound. The layout's become idle, and the rest go.
//   3. Those with a place initialize, which takes the idle ones over.
//
// A loss at any step begins it again. pg/registry.h has the contracts.
class RankChanges {
 public:
  enum Role { kRecover, kAdmit, kLeave, kStandBy, kJoin };

  struct Request {
    Role role;
    std::optional<LayoutConfig> layout = {};
    Site site;
  };

  // All ranks' calls have this name.
  static constexpr char kName[] = "the change of ranks";

  // The references must outlive it.
  RankChanges(Mailbox& mailbox, GroupTable& table, Releaser& releaser, Layouts& layouts,
              Faults& faults, Admissions& admissions)
      : mailbox_(mailbox),
        roster_(mailbox.roster()),
        table_(table),
        releaser_(releaser),
        layouts_(layouts),
        faults_(faults),
        admissions_(admissions) {}

  // Needs Options::watch_ranks.
  absl::StatusOr<Registry::Change> Run(Call& call, const Request& request);
  // Without it, after an abort and a roll call that has named the `lost`.
  absl::StatusOr<Registry::Change> RunUnwatched(Call& call, const Request& request,
                                                const Members& lost);

 private:
  // What the tries so far have found.
  struct Progress {
    bool troubled = false;
    std::optional<View> before;
    std::vector<int> left;
    Registry::Change change;
  };

  Assembly::Wish WishOf(const Call& call, const Request& request, bool troubled);
  // Gives whether the call is over.
  absl::StatusOr<bool> Try(Call& call, const Request& request, Progress& progress);
  absl::Status Retire(Call& call, const Assembly::Outcome& met, Report& report);
  bool IsOutgoing(const SharedCommunicator& shared) const;
  Registry::Change Describe(Progress progress) const;

  Mailbox& mailbox_;
  Roster& roster_;
  GroupTable& table_;
  Releaser& releaser_;
  Layouts& layouts_;
  Faults& faults_;
  Admissions& admissions_;
};

}  // namespace cohort::internal
