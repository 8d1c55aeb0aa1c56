#include "pg/coordination/attendance.h"

#include <algorithm>
#include <limits>
#include <set>

#include "absl/strings/cord.h"
#include "pg/coordination/errors.h"

namespace cohort::internal {
namespace {

constexpr std::string_view kSecondHandPayload = "cohort/second-hand";

absl::Status SecondHand(absl::Status status) {
  status.SetPayload(kSecondHandPayload, absl::Cord());
  return status;
}

}  // namespace

bool IsSecondHand(const absl::Status& status) {
  return status.GetPayload(kSecondHandPayload).has_value();
}

std::shared_ptr<Rendezvous> Attendance::Meet(Instant now, const Members& members,
                                             std::string_view purpose,
                                             RendezvousKey::Series series) {
  std::shared_ptr<Rendezvous> rendezvous = Rendezvous::Next(mailbox_, purpose, members, series);
  Attend(now, rendezvous);
  return rendezvous;
}

void Attendance::Attend(Instant now, const std::shared_ptr<Rendezvous>& rendezvous) {
  if (rendezvous->attended() && std::ranges::count(attended_, rendezvous) > 0) return;
  rendezvous->Attend(caller_, now);
  attended_.push_back(rendezvous);
}

void Attendance::Forget(const RendezvousList& some) {
  const std::set forgotten(some.begin(), some.end());
  std::erase_if(attended_, [&](const auto& one) { return forgotten.contains(one); });
}

absl::Status Attendance::Step(Instant now, std::string_view busy,
                              const absl::Status& interruption) {
  absl::Status status = attended_.empty() ? absl::OkStatus() : mailbox_->Fetch(caller_.name);
  for (const auto& rendezvous : attended_) rendezvous->Step(now, busy);
  status.Update(interruption);
  if (status.ok()) return status;
  return Annotate(absl::StrCat(caller_.name, " ended on rank ", mailbox_->rank(), ": "), status);
}

absl::Status Attendance::ReasonToStop(Instant now, std::string_view busy) const {
  for (const auto& rendezvous : attended_) {
    if (!rendezvous->over().ok()) return SecondHand(rendezvous->over());
    if (rendezvous->alarmed()) {
      return SecondHand(absl::CancelledError(absl::StrCat("a peer gave up while it was ", busy)));
    }
  }
  return caller_.deadline.CheckWork(now, busy);
}

absl::Status Attendance::StepWork(Instant now, std::string_view busy,
                                  const absl::Status& interruption) {
  COHORT_RETURN_IF_ERROR(Step(now, busy, interruption));
  return ReasonToStop(now, busy);
}

Ballot Attendance::NewBallot() const {
  Ballot ballot(mailbox_->rank());
  ballot.Require(Ballot::kCall, caller_.name);
  return ballot;
}

// Rank A waits here for rank B, while B waits for A in another rendezvous: neither can ever go on.
void Attendance::BreakDeadlock(Instant now, Rendezvous& rendezvous) {
  if (caller_.kind != Caller::kExclusive || !rendezvous.assembling()) return;
  for (const Message& message : mailbox_->Waiting()) {
    const auto same_channel = [&](const auto& one) {
      return one->key().channel == message.key.channel;
    };
    if (!rendezvous.members().Contains(message.from)) continue;
    if (std::ranges::any_of(attended_, same_channel)) continue;
    if (!rival_ || rival_->first != message.key) rival_ = {message.key, now};
    if (now - rival_->second < timing::kInFlight) return;
    const absl::Status conflict = absl::InvalidArgumentError(
        absl::StrCat("ranks disagree: the call is ", caller_.name, " over ",
                     RanksText(rendezvous.members()), " on rank ", mailbox_->rank(), " but ",
                     message.call, message.call == caller_.name ? " over other ranks" : "",
                     " on rank ", message.from, "; make the same calls in the same order"));
    rendezvous.LeaveWithRival(message.key, conflict);
    return;
  }
}

void Attendance::StartVote(Instant now, RendezvousList where, const Ballot& ballot,
                           const absl::Status& mine, absl::Time wall_time,
                           absl::Duration patience) {
  std::vector<Ballot> ballots(where.size(), ballot);
  StartVote(now, std::move(where), std::move(ballots), mine, wall_time, patience);
}

void Attendance::StartVote(Instant now, RendezvousList where, std::vector<Ballot> ballots,
                           const absl::Status& mine, absl::Time wall_time,
                           absl::Duration patience) {
  mailbox_->CountRound();
  const int64_t failed_at =
      IsSecondHand(mine) ? std::numeric_limits<int64_t>::max() : absl::ToUnixNanos(wall_time);
  const Instant give_up_at = caller_.deadline.GiveUpFrom(now);
  for (size_t i = 0; i < where.size(); ++i) {
    if (!mine.ok()) where[i]->RaiseAlarm();
    ballots[i].Fail(mine, failed_at);
    where[i]->StartVote(ballots[i].Encode(), give_up_at - timing::kGiveUp);
  }
  vote_ = {std::move(where), mine, patience, give_up_at};
}

Attendance::Result<std::vector<Ballot>> Attendance::StepVote(Instant now,
                                                             const absl::Status& interruption) {
  absl::Status broken = Step(now, "", interruption);
  if (!broken.ok()) vote_.leave_at = std::min(vote_.leave_at, now + vote_.patience);
  if (now < vote_.leave_at) broken = absl::OkStatus();
  bool complete = true;
  for (const auto& rendezvous : vote_.where) {
    if (rendezvous->round_complete()) continue;
    complete = false;
    BreakDeadlock(now, *rendezvous);
    if (now >= vote_.give_up_at) rendezvous->GiveUp();
    broken.Update(rendezvous->over());
  }
  if (!complete && broken.ok()) return std::nullopt;

  const Vote vote = std::exchange(vote_, {});
  if (!complete) {
    for (const auto& rendezvous : vote.where) rendezvous->Leave(broken);
    const bool adds = !vote.mine.ok() && !IsSecondHand(vote.mine) && vote.mine != broken;
    return Annotate("", broken, adds ? absl::StrCat(". On this rank, ", vote.mine.message()) : "");
  }
  std::vector<Ballot> results;
  absl::Status outcome;
  for (const auto& rendezvous : vote.where) {
    mailbox_->NoteVoteWith(rendezvous->members());
    results.push_back(Ballot::Decode(rendezvous->TakeResults(now)[0]));
    outcome.Update(results.back().Outcome(caller_.name));
  }
  if (!outcome.ok()) return outcome;
  return results;
}

void Attendance::StartGather(Rendezvous& rendezvous, std::vector<Tally> tallies) {
  mailbox_->CountRound();
  rendezvous.StartGather(std::move(tallies));
}

Attendance::Result<std::vector<std::string>> Attendance::StepGather(
    Instant now, Rendezvous& rendezvous, const absl::Status& interruption) {
  constexpr std::string_view kBusy = "waiting for the other members of its groups";
  absl::Status status = Step(now, kBusy, interruption);
  if (status.ok() && rendezvous.round_complete()) return rendezvous.TakeResults(now);
  if (status.ok()) status = ReasonToStop(now, kBusy);
  if (status.ok()) return std::nullopt;
  return status;
}

}  // namespace cohort::internal
