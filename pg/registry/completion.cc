#include "pg/registry/completion.h"

#include "pg/coordination/errors.h"

namespace cohort::internal {
namespace {

// A communicator fails before its kernels are stopped. So work that was seen to end, on one that
// has not failed after that, ran to its end.
absl::StatusOr<bool> SoundlyDrained(const GroupState& group) {
  const std::shared_ptr<Communicator> communicator = group.shared->communicator();
  bool drained = true;
  if (communicator != nullptr) {
    COHORT_ASSIGN_OR_RETURN(drained, communicator->Drained());
    COHORT_RETURN_IF_ERROR(communicator->failure());
  }
  COHORT_RETURN_IF_ERROR(group.Usable());
  return drained;
}

}  // namespace

absl::StatusOr<bool> WorkIsFinished(const GroupState& group, const CollectiveBackend& backend) {
  absl::StatusOr<bool> drained;
  backend.OnDevice([&] { return (drained = SoundlyDrained(group)).status(); }).IgnoreError();
  return drained;
}

absl::Status AwaitWork(const GroupState& group, const CollectiveBackend& backend, Stream stream) {
  if (!group.shared->on_gpu()) return SoundlyDrained(group).status();
  COHORT_ASSIGN_OR_RETURN(const bool capturing, backend.Capturing(stream));
  if (capturing) {
    return absl::FailedPreconditionError(
        "Synchronize waits on the host, so a graph cannot capture it; call it after the replay");
  }
  const absl::Duration limit = group.collective_deadline();
  return backend.OnDevice([&, until = Now() + limit] {
    for (Backoff backoff;; backoff.Pause()) {
      const absl::StatusOr<bool> reached = backend.StreamDone(stream);
      COHORT_ASSIGN_OR_RETURN(const bool drained, SoundlyDrained(group));
      COHORT_RETURN_IF_ERROR(reached.status());
      if (*reached && drained) return absl::OkStatus();
      if (Now() >= until) break;
    }
    absl::Status late = absl::DeadlineExceededError(
        absl::StrCat("the work of \"", group.name(), "\" and its stream was not done within ",
                     absl::FormatDuration(limit),
                     "; a member is lost, frozen or in another call. RollCall names lost ranks"));
    if (const auto communicator = group.shared->communicator()) communicator->Fail(late);
    return late;
  });
}

}  // namespace cohort::internal
