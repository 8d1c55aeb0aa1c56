#include "tests/coordination/member.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "pg/coordination/errors.h"

namespace cohort::test {

using internal::AllAmong;
using internal::Among;
using internal::AnyAmong;
using internal::Assembly;

namespace {

internal::View FirstViewOf(const Scenario& scenario, const internal::Transport& transport) {
  if (transport.joins()) return {.number = -1, .members = {}};
  const int places = transport.size() - scenario.spares;
  return {.members = Members::Range(0, places), .spares = Members::Range(places, scenario.spares)};
}

}  // namespace

Member::Member(const Scenario& scenario, std::shared_ptr<internal::Transport> transport,
               PlantedBug bug, Instant now)
    : scenario_(scenario),
      bug_(bug),
      mailbox_(std::make_shared<internal::Mailbox>(std::move(transport), /*has_lookout=*/true)),
      roster_(mailbox_->roster()),
      rank_(mailbox_->rank()),
      lookout_(*mailbox_, /*watches=*/true, now),
      membership_(FirstViewOf(scenario, *mailbox_->transport())),
      phase_(view().members.Contains(rank_) ? kTraining : kStandingBy),
      known_(roster_.present()) {}

// Only ranks that share a group with a lost one get an error from it. The rest need the summons.
bool Member::NoticesFault(Instant now) const {
  const std::vector<int> places = view().Places();
  const int place = *view().PlaceOf(rank_);
  std::vector<int> group = {rank_};
  if (place > 0) group.push_back(places[place - 1]);
  if (place + 1 < std::ssize(places)) group.push_back(places[place + 1]);
  return *roster_.halted() || !roster_.Obstacle(*Members::Of(group), /*heed=*/false, now).ok();
}

bool Member::keeps_door() const {
  const Members members = Among(view().members, roster_.present());
  return !members.empty() && members[0] == rank_;
}

bool Member::Summon() {
  const bool must = Assembly::MustSummon(membership_, rank_);
  if (must && bug_ != PlantedBug::kNoSummons) roster_.Summon();
  return must;
}

void Member::Begin(Instant now, Surroundings& surroundings) {
  phase_ = kAssembling;
  if (!attendance_) {
    attendance_.emplace(
        mailbox_,
        internal::Caller{"the change", internal::Caller::kAside, {now, scenario_.timeout}});
  }
  attendance_->Forget(internal::RendezvousList(attendance_->attended()));
  if (calls_ && keeps_door())
    std::ranges::move(std::exchange(surroundings.door, {}), std::back_inserter(applicants_));
  std::erase_if(applicants_,
                [&](int rank) { return roster_.present().Contains(rank) || roster_.IsGone(rank); });
  const bool takes_all = calls_ && !leaving_ && (shrinks_ || scenario_.takes_all);
  assembly_.emplace(
      *attendance_, membership_,
      Assembly::Wish{.troubled = troubled_,
                     .leaving = leaving_ && calls_,
                     .places = takes_all ? std::optional(Assembly::kAllPresent) : std::nullopt,
                     .joiners = applicants_,
                     .sees_strangers = !AllAmong(roster_.present(), known_)},
      now);
}

void Member::Finish() {
  assembly_.reset();
  attendance_.reset();
  troubled_ = shrinks_ = false;
  phase_ = view().members.Contains(rank_) ? kTraining : kStandingBy;
}

void Member::Stop(Instant now) {
  Finish();
  phase_ = kStopped;
  if (roster_.present().Contains(rank_)) roster_.Dismiss(rank_, now);
  lookout_.Step(now);
}

void Member::Fail(Instant now, const absl::Status& failure, Surroundings& surroundings) {
  if (!roster_.Standing().ok()) return Stop(now);
  const bool upheaval = internal::IsUpheaval(failure);
  const bool too_few = absl::StrContains(failure.message(), "give a smaller layout");
  if (!upheaval && !too_few && calls_) {
    if (bug_ != PlantedBug::kNoQuorum) return Stop(now);
    membership_.Commit({membership_.latest() + 1, roster_.present()});
    return Finish();
  }
  troubled_ |= upheaval;
  shrinks_ |= too_few;
  const bool summoned = troubled_ && Summon();
  if (!calls_ && !(upheaval && summoned)) return Finish();
  calls_ |= view().members.Contains(rank_);
  Begin(now, surroundings);
}

std::optional<absl::Status> Member::StepChange(Instant now, Surroundings& surroundings) {
  if (phase_ == kBuilding) {
    const auto built = attendance_->StepVote(now, absl::OkStatus());
    if (!built) return std::nullopt;
    built->ok() ? Finish() : Fail(now, built->status(), surroundings);
    return built->status();
  }
  const auto met = assembly_->Step(now, absl::OkStatus());
  if (!met) return std::nullopt;
  if (!met->ok()) {
    Fail(now, met->status(), surroundings);
    return met->status();
  }
  const Assembly::Outcome& outcome = **met;
  for (const int rank : outcome.leaving.ToVector()) roster_.Dismiss(rank, now);
  if (outcome.kind == Assembly::Outcome::kStrangers) known_ = outcome.rendezvous->members();
  if (outcome.leaving.Contains(rank_)) {
    Stop(now);
  } else if (outcome.kind < Assembly::Outcome::kSamePlaces) {
    Begin(now, surroundings);
  } else if (outcome.kind == Assembly::Outcome::kRebuild && view().members.Contains(rank_)) {
    phase_ = kBuilding;
    troubled_ = true;
    attendance_->Forget({outcome.rendezvous});
    attendance_->StartVote(now, {attendance_->Meet(now, view().members)}, attendance_->NewBallot(),
                           absl::OkStatus(), {});
  } else {
    Finish();
  }
  return absl::OkStatus();
}

std::optional<absl::Status> Member::Step(Instant now, Surroundings& surroundings) {
  mailbox_->Fetch("its own code").IgnoreError();
  lookout_.Step(bug_ == PlantedBug::kClockStepsBack ? Instant() + (now - Instant()) / 4 : now);
  if (attendance_) return StepChange(now, surroundings);
  const bool job_is_over =
      standing_by() && !view().members.empty() && !AnyAmong(view().members, roster_.present());
  if (!roster_.Standing().ok() || job_is_over || (standing_by() && leaving_ && !known_.empty())) {
    Stop(now);
    return std::nullopt;
  }
  calls_ = training();
  troubled_ = training() && NoticesFault(now);
  const bool has_business =
      training() && (leaving_ || (!surroundings.door.empty() && keeps_door()));
  if (!troubled_ && !has_business &&
      !((standing_by() || surroundings.anyone_admits) && Assembly::Awaits(*mailbox_))) {
    return std::nullopt;
  }
  troubled_ |= training() && !AllAmong(view().members, roster_.present());
  if (troubled_) Summon();
  Begin(now, surroundings);
  return StepChange(now, surroundings);
}

}  // namespace cohort::test
