// The order of a teardown, in full:
//
//   In good order                                By force, from any failure or timeout on the left
//   1. Claiming has refused new work.
//   2. Wait for queued work.                     1. Tell the peers, and before_abort.
//   3. Release dependents, newest first.         2. Release dependents, for a short while.
//   4. Vote: are all here, and sound?            3. Stop all communicators at once.
//   5. Finalize all communicators.               4. Release the dependents that are left.
//   6. Vote: have all finalized?                 5. Free all communicators at once.
//   7. Destroy all communicators at once.
//   8. Free memory. Then let handles go stale.   6. The same.
//
// NCCL's destroy waits for peers to finalize and cannot be aborted, so it begins only after the
// second vote. Whatever is not done in time is marked as stranded, and reported.
#pragma once

#include <array>
#include <deque>

#include "nvls/slot_holder.h"
#include "pg/lifecycle/call.h"
#include "pg/options.h"

namespace cohort::internal {

// One pass over claimed ledger entries, and its report. It holds nothing of the registry but the
// ledger, so a background thread can finish it.
class Teardown {
 public:
  Teardown(Call& call, const Options& options, const Resources& claimed);

  Report& report() { return report_; }
  void Add(const Resources& claimed);
  bool empty() const { return Left().empty(); }

  // Steps 2 to 6, with votes at `where` and at the farewells of the claimed scopes. It also
  // destroys the communicators that need this thread. After an error, go by force.
  absl::Status GoInGoodOrder(Call& call, const RendezvousList& where);
  // Steps 7 and 8, less the handles.
  void Free(Instant until);
  // Everything but the handles. With `free_later`, it leaves steps 5 and 6 to Free where it can.
  void GoByForce(Call& call, const Options& options, const RendezvousList& where,
                 const absl::Status& cause, bool free_later = false);
  void EndHandles();
  // Looks for lost slots on the communicators that live on, after their attachments have gone.
  void AuditSurvivors();

 private:
  using Stage = ReleasePolicy::Stage;

  struct Item {
    std::shared_ptr<Resource> resource;  // Null once its claim has ended.
    std::vector<std::string> groups;     // Noted early, since they may be gone before it is.
    std::shared_ptr<Work> work = nullptr;
  };

  // What is left of a stage, newest first, and of all stages.
  std::vector<Item*> Of(Stage stage);
  Resources Left() const;
  RendezvousList WithFarewells(RendezvousList where) const;
  WorkerPool::Where WhereFor(Call& call, const Resource& resource);

  // Starts its release, or `task` in place of that, unless it has been started.
  Work& Start(Item& item, WorkerPool::Where where = WorkerPool::kInTurn, Task task = nullptr);
  void StartAbort(Call& call, Item& item, const std::shared_ptr<Signal>& may_free);
  // Waits for the started releases of a stage, and settles them.
  void Finish(Stage stage, Instant until);
  // Ends an item's claim by the state of its work.
  void Settle(Item& item);
  void Record(Item& item, Report::Item line);
  void RecordLoss(Resource& resource, const nvls::SlotHolder::Audit& audit);
  Report::Outcome outcome() const;

  const std::shared_ptr<Ledger> ledger_;
  const std::shared_ptr<const Turn> turn_;
  const std::string call_;
  Executor executor_;
  std::array<std::deque<Item>, ReleasePolicy::kHandle + 1> stages_;
  Communicators in_use_;  // On which work may touch what is claimed.
  std::optional<bool> mpi_in_use_;
  Report report_;
};

}  // namespace cohort::internal
