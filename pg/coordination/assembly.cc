#include "pg/coordination/assembly.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "absl/strings/strip.h"
#include "pg/coordination/errors.h"

namespace cohort::internal {
namespace {

constexpr std::string_view kPurpose = "assembly";
constexpr std::string_view kViewKey = "view ";
constexpr std::string_view kLeavingKey = "leaving ";
constexpr std::string_view kJoinerKey = "joiner ";

void AddRank(std::string_view key, int rank, Ballot& ballot) {
  ballot.Max(absl::StrCat(key, rank), rank);
}

Members RanksUnder(std::string_view key, const Ballot& all) {
  std::vector<int> ranks;
  for (const auto& [name, rank] : all.maxima()) {
    if (name.starts_with(key)) ranks.push_back(static_cast<int>(rank));
  }
  return *Members::Of(ranks);
}

View LatestView(const Ballot& all) {
  std::string_view latest;
  int64_t highest = INT64_MIN;
  for (const auto& [name, number] : all.maxima()) {
    if (!name.starts_with(kViewKey) || number <= highest) continue;
    latest = absl::StripPrefix(name, kViewKey);
    highest = number;
  }
  return View::Decode(latest);
}

}  // namespace

absl::Status NoQuorum(const Members& present, const Members& lost) {
  return Naming(
      lost,
      absl::FailedPreconditionError(absl::StrCat(
          "those that are left (", RanksText(present),
          ") are no majority, so the others may be going on without them; stop, or if the others "
          "are surely dead, call Initialize over these")));
}

absl::StatusOr<View> Reseat(const View& view, const Members& staying, int places) {
  if (places == Assembly::kAllPresent) places = staying.size();
  const Members gone = Without(view.members, staying);
  if (gone == view.members) {
    return Naming(gone, absl::FailedPreconditionError(
                            "no rank that had a place is left, so the job cannot go on"));
  }
  if (places > staying.size()) {
    return Naming(gone, absl::FailedPreconditionError(absl::StrCat(
                            "there are ", staying.size(), " ranks for ", places, " places",
                            gone.empty() ? "" : ", without " + RanksText(gone),
                            "; give a smaller layout, or admit more ranks")));
  }
  std::vector<int> seats = view.Places();
  std::deque<int> free;
  for (size_t place = places; place < seats.size(); ++place) {
    if (staying.Contains(seats[place])) free.push_back(seats[place]);
  }
  for (const int spare : Without(staying, view.members).ToVector()) free.push_back(spare);
  seats.resize(places, -1);
  for (int& rank : seats) {
    if (staying.Contains(rank)) continue;
    rank = free.front();
    free.pop_front();
  }
  View next = View::Of(std::move(seats));
  next.spares = Without(staying, next.members);
  return next;
}

bool Assembly::Awaits(Mailbox& mailbox) {
  const Roster::Count count = mailbox.roster().count();
  mailbox.Advance(RendezvousKey::kChangeOfRanks, count.age);
  return count.present.Contains(mailbox.rank()) &&
         mailbox.Awaited(Rendezvous::Channel(kPurpose, count.present),
                         RendezvousKey::kChangeOfRanks);
}

bool Assembly::MustSummon(const Membership& membership, int rank) {
  const auto has_place = [&](const View& view) { return view.members.Contains(rank); };
  return has_place(membership.view()) || std::ranges::any_of(membership.in_doubt(), has_place);
}

Assembly::Assembly(Attendance& attendance, Membership& membership, Wish wish, Instant now)
    : attendance_(attendance),
      membership_(membership),
      roster_(attendance.mailbox().roster()),
      wish_(std::move(wish)),
      count_(roster_.count()) {
  const int rank = attendance.mailbox().rank();
  if (!count_.present.Contains(rank)) return;
  attendance.mailbox().Advance(RendezvousKey::kChangeOfRanks, count_.age);
  outcome_.rendezvous =
      attendance.Meet(now, count_.present, kPurpose, RendezvousKey::kChangeOfRanks);
  outcome_.rendezvous->WakeNeighbours();

  Ballot ballot(rank);
  ballot.Max(absl::StrCat(kViewKey, membership.view().Encode()), membership.view().number);
  ballot.Max("latest", membership.latest());
  ballot.Max("summoned", roster_.summoned());
  ballot.Max("answered", roster_.answered());
  if (wish_.troubled) ballot.Max("troubled", 1);
  if (wish_.sees_strangers) ballot.Max("strangers", 1);
  if (wish_.leaving) AddRank(kLeavingKey, rank, ballot);
  for (const int joiner : wish_.joiners) AddRank(kJoinerKey, joiner, ballot);
  if (wish_.places) {
    ballot.Max("most places", *wish_.places);
    ballot.Min("fewest places", *wish_.places);
  }
  attendance.StartVote(now, {outcome_.rendezvous}, ballot, absl::OkStatus(), {});
}

// A loss ends the rendezvous by itself. Other news may just have overtaken this one's result.
void Assembly::AbandonIfOutdated(Instant now) {
  if (roster_.count().age == count_.age) return;
  if (!outdated_since_) outdated_since_ = now;
  if (now - *outdated_since_ < timing::kSilence) return;
  outcome_.rendezvous->Leave(Upheaval(absl::UnavailableError("ranks have joined or left")));
}

void Assembly::Adopt(View view) {
  attendance_.mailbox().Advance(RendezvousKey::kOrdinary, view.era);
  membership_.Commit(std::move(view));
}

Attendance::Result<Assembly::Outcome> Assembly::Deliberate(Instant now, const Ballot& all) {
  outcome_.before = LatestView(all);
  const View& before = outcome_.before;
  Adopt(before);
  const Members joiners = RanksUnder(kJoinerKey, all);
  for (const int joiner : joiners.ToVector()) roster_.Admit(joiner);
  if (!joiners.empty() || all.MaxOf("strangers")) {
    outcome_.kind = joiners.empty() ? Outcome::kStrangers : Outcome::kAdmitted;
    return outcome_;
  }

  outcome_.troubled = all.MaxOf("troubled") || all.MaxOf("summoned") >= all.MaxOf("answered") ||
                      !AllAmong(before.members, count_.present);
  outcome_.leaving = RanksUnder(kLeavingKey, all);
  roster_.Answer(std::max(*all.MaxOf("summoned") + 1, *all.MaxOf("answered")));
  const std::optional<int64_t> places = all.MaxOf("most places");
  const Members staying = Without(count_.present, outcome_.leaving);
  absl::StatusOr<View> next =
      Reseat(before, staying, static_cast<int>(places.value_or(before.members.size())));
  const bool rebuild = outcome_.troubled || places || !next.ok() || next->members != before.members;
  outcome_.kind = rebuild ? Outcome::kRebuild : Outcome::kSamePlaces;
  const int64_t latest = *all.MaxOf("latest");
  if (!rebuild && next->spares == before.spares && latest == before.number) return outcome_;

  absl::Status mine;
  if (!membership_.IsQuorum(count_.present)) {
    mine = NoQuorum(count_.present, Without(before.members, count_.present));
  }
  if (mine.ok() && places != all.MinOf("fewest places")) {
    mine = absl::InvalidArgumentError("ranks disagree on the layout's world; give all the same");
  }
  mine.Update(next.status());
  Ballot ballot(attendance_.mailbox().rank());
  if (mine.ok() && rebuild && wish_.plan) mine = wish_.plan(next->members.size(), ballot);
  next_ = next.value_or(View());
  next_->number = latest + 1;
  next_->era = rebuild ? next_->number : before.era;
  if (mine.ok()) membership_.Doubt(*next_);
  attendance_.StartVote(now, {outcome_.rendezvous}, ballot, mine, {});
  return std::nullopt;
}

Attendance::Result<Assembly::Outcome> Assembly::Step(Instant now,
                                                     const absl::Status& interruption) {
  if (outcome_.rendezvous == nullptr) return roster_.Standing();
  AbandonIfOutdated(now);
  Attendance::Result<std::vector<Ballot>> all = attendance_.StepVote(now, interruption);
  if (!all) return std::nullopt;
  if (!all->ok()) {
    // The first vote has answered the summons, but nothing has been put right.
    if (outcome_.troubled && MustSummon(membership_, attendance_.mailbox().rank())) {
      roster_.Summon();
    }
    attendance_.Forget({outcome_.rendezvous});
    return all->status();
  }
  if (!next_) {
    Attendance::Result<Outcome> outcome = Deliberate(now, (**all)[0]);
    return outcome ? outcome : Step(now, interruption);
  }
  Adopt(*next_);
  outcome_.plans = std::move((**all)[0]);
  return outcome_;
}

}  // namespace cohort::internal
