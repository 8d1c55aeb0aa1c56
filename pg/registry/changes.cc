// Registry's methods that change its ranks.
#include "pg/coordination/errors.h"
#include "pg/registry/impl.h"

namespace cohort {

using internal::Call;
using internal::RankChanges;

namespace {

absl::Status NotWatching(std::string_view call) {
  return absl::FailedPreconditionError(
      absl::StrCat(call, " needs ranks that watch one another; set the option watch_ranks"));
}

}  // namespace

absl::StatusOr<Registry::Change> Registry::Impl::ChangeRanks(std::string_view name,
                                                             const RankChanges::Request& request) {
  const internal::Instant began = internal::Now();
  auto change = [&]() -> absl::StatusOr<Change> {
    if (!options_.watch_ranks) return NotWatching(name);
    COHORT_ASSIGN_OR_RETURN(const auto call, Begin(RankChanges::kName, Call::kChange));
    return changes_.Run(*call, request);
  }();
  faults_.TellOfCall(name, "", change.status(), began);
  return change;
}

absl::StatusOr<Registry::Change> Registry::Impl::AttendChanges(const RankChanges::Request& request,
                                                               const Deadline& patience) {
  const internal::Roster& roster = mailbox_->roster();
  const bool joins = request.role == RankChanges::kJoin;
  const auto job_is_over = [&] {
    const Members members = table_.active();
    return !members.empty() && !internal::AnyAmong(members, roster.present());
  };
  while (true) {
    {
      COHORT_ASSIGN_OR_RETURN(const auto wait, gate_.Begin("StandBy", patience, Call::kChange));
      COHORT_RETURN_IF_ERROR(
          wait->Await(joins ? "waiting to be admitted" : "waiting for a place", [&] {
            return internal::Assembly::Awaits(*mailbox_) || !roster.Standing().ok() ||
                   !faults_.link().ok() || (roster.count().age > 0 && job_is_over());
          }));
    }
    COHORT_RETURN_IF_ERROR(roster.Standing());
    COHORT_RETURN_IF_ERROR(faults_.link());
    if (job_is_over()) {
      if (joins) return absl::FailedPreconditionError("the job has ended");
      Change ended;
      ended.lost = internal::Among(table_.active(), roster.lost());
      return ended;
    }
    const Deadline deadline = joins ? patience : NewDeadline();
    COHORT_ASSIGN_OR_RETURN(const auto call,
                            gate_.Begin(RankChanges::kName, deadline, Call::kChange));
    absl::StatusOr<Change> change = changes_.Run(*call, request);
    // A failure is the concern of those with a place, who will call again.
    const bool concerned = table_.active().Contains(info_.rank) || !call->interruption().ok() ||
                           !roster.Standing().ok();
    if (concerned || (joins && change.ok())) return change;
  }
}

absl::StatusOr<Registry::Change> Registry::Recover(const std::optional<LayoutConfig>& layout,
                                                   const Site& site) {
  const RankChanges::Request request = {RankChanges::kRecover, layout, site};
  if (impl_->options_.watch_ranks) return impl_->ChangeRanks("Recover", request);

  const ScopedDeadline whole(ScopedDeadline::Left().value_or(impl_->options_.deadline));
  Report report = Abort("Recover was called");
  if (report.forced.ok()) return report.error;  // It was refused.
  absl::Status roll_call;
  {
    const ScopedDeadline half(*ScopedDeadline::Left() / 2);
    roll_call = RollCall();
  }
  const Members lost = AbsentRanks(roll_call);
  if (!roll_call.ok() && (lost.empty() || lost.Contains(info().rank))) return roll_call;
  return impl_->Perform({"Recover"}, [&](Call& call) {
    absl::StatusOr<Change> change = impl_->changes_.RunUnwatched(call, request, lost);
    if (change.ok()) change->report = std::move(report);
    return change;
  });
}

absl::StatusOr<Registry::Change> Registry::Admit(const std::optional<LayoutConfig>& layout,
                                                 const Site& site) {
  return impl_->ChangeRanks("Admit", {RankChanges::kAdmit, layout, site});
}

absl::StatusOr<Report> Registry::Leave() {
  Report report;
  if (!impl_->options_.watch_ranks || impl_->table_.active().Contains(info().rank)) {
    COHORT_ASSIGN_OR_RETURN(Change change, impl_->ChangeRanks("Leave", {.role = RankChanges::kLeave,
                                                                        .site = Site("")}));
    report = std::move(change.report);
  }
  if (impl_->gate_.in_forked_child()) return internal::BelongsToParent();
  impl_->faults_.SayGoodbye();
  impl_->mailbox_->Flush(internal::Now() + internal::timing::kFlush);
  return report;
}

absl::StatusOr<Registry::Change> Registry::StandBy(const Site& site) {
  if (!impl_->options_.watch_ranks) return NotWatching("StandBy");
  if (impl_->table_.active().Contains(info().rank)) {
    return absl::FailedPreconditionError(
        absl::StrCat("StandBy was called on rank ", info().rank,
                     ", which has a place; call it on spares alone"));
  }
  const internal::Instant began = internal::Now();
  absl::StatusOr<Change> change = impl_->AttendChanges(
      {.role = RankChanges::kStandBy, .site = site}, Impl::NewDeadline(absl::InfiniteDuration()));
  // The end of the caller's patience is no fault.
  if (!absl::IsDeadlineExceeded(change.status())) {
    impl_->faults_.TellOfCall("StandBy", "", change.status(), began);
  }
  return change;
}

}  // namespace cohort
