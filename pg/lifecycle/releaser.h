#pragma once

#include <future>

#include "pg/lifecycle/call.h"
#include "pg/lifecycle/group_table.h"

namespace cohort::internal {

class Teardown;

// Runs a registry's teardowns, and keeps what outlasts their calls: those that go on in the
// background, and the report of an abort that had no caller to tell.
class Releaser {
 public:
  // Destroy, Release, Abort, a rollback, Reconfigure and Suspend differ only in this.
  struct Order {
    Resources claimed;
    // Where the members agree to go on, besides the farewells of the claimed scopes.
    RendezvousList where = {};
    // What stays if all goes well, and goes too if the teardown is forced.
    Resources spared = {};
    // Not OK goes straight to the abort.
    absl::Status forced = {};
    // Whether the report lists the idle communicators, even if it has no other that is left.
    bool lists_idle = false;
  };

  // Both must outlive it.
  Releaser(GroupTable& table, const Options& options) : table_(table), options_(options) {}

  // Each also releases what an earlier teardown could not, for want of threads or memory.
  Report Run(Call& call, const Order& order);
  // Returns once nothing can use what was claimed; a worker then frees it.
  std::shared_future<Report> RunInBackground(Call& call, const Order& order);

  // An unreported abort that returns once the work has been stopped, and leaves NCCL's half second
  // of freeing to a worker. The order must be forced.
  void AbortInBackground(Call& call, const Order& order);

  // Aborts what a failed call has made, and all that hangs on it.
  void RollBack(Call& call, const Resources& made, const absl::Status& cause);
  // Aborts the shared communicators that no group needs.
  void AbortUnused(Call& call, const absl::Status& cause);
  // Releases the idle communicators whose members are all among `ranks`, who all call it. An error
  // says why that had to be done by force.
  absl::Status ReleaseIdle(Call& call, const Members& ranks);
  // For a failure that may have left members inside a collective call, which only an abort can end.
  // Gives the cause, and says what was done.
  absl::Status AbortAll(Call& call, const absl::Status& cause);

  // How many background teardowns are unfinished, and two ways to wait for them.
  size_t InBackground();
  absl::Status AwaitBackground(Call& call, size_t most = 0);
  void JoinBackground(Instant until);

  // An unreported abort is the watchdog's, or that of a call which an Abort interrupted. The next
  // Destroy or Abort waits for it and adds it to its report, unless a new layout comes first.
  void KeepUnreported(const Report& report);
  void AddUnreported(Call& call, Report& report);
  void ForgetUnreported();

 private:
  // Leaves only steps 7 and 8 to do.
  void Begin(Call& call, const Order& order, Teardown& teardown, bool free_later = false);
  // Does those on a worker, and then gives the report to `amend`.
  std::shared_future<Report> FreeInBackground(Call& call, const std::shared_ptr<Teardown>& teardown,
                                              Instant until, std::function<void(Report&)> amend);

  GroupTable& table_;
  const Options& options_;
  Works background_;
  Report unreported_;
  std::vector<std::shared_future<Report>> unreported_later_;
};

// Adds to a report what else the ledger holds, or only what is stranded, so that none of that goes
// unmentioned. `listed` is in the report already.
void AddRemainder(Call& call, const Resources& listed, Report& report, bool only_stranded = false);

}  // namespace cohort::internal
