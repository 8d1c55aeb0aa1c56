#include "pg/coordination/membership.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/cord.h"
#include "base/wire.h"
#include "pg/coordination/errors.h"
#include "topology/members_math.h"

namespace cohort::internal {
namespace {

constexpr std::string_view kNewViewPayload = "cohort/new-view";

}  // namespace

std::string View::Name() const {
  return absl::StrCat("view ", number, " ", MembersMath::Fingerprint(members));
}

View View::Of(std::vector<int> places) {
  View view = {.members = *Members::Of(places)};
  if (!std::ranges::is_sorted(places)) view.order = std::move(places);
  return view;
}

std::optional<int> View::PlaceOf(int rank) const {
  if (order.empty() || !members.Contains(rank)) return members.PlaceOf(rank);
  return static_cast<int>(std::ranges::find(order, rank) - order.begin());
}

View View::Select(const Members& places) const {
  if (order.empty()) return {.members = MembersMath::Select(members, places)};
  std::vector<int> ranks = places.ToVector();
  for (int& rank : ranks) rank = order[rank];
  return Of(std::move(ranks));
}

std::string View::Encode() const {
  return Writer().Ranks(Places()).Int(number).Ranks(spares.ToVector()).Int(era).Take();
}

View View::Decode(std::string_view bytes) {
  Reader reader(bytes);
  View view = Of(reader.Ranks());
  view.number = reader.Int();
  view.spares = *Members::Of(reader.Ranks());
  view.era = reader.Int();
  return view;
}

void Membership::Propose(const Members& members, Ballot& ballot,
                         const std::vector<int>& order) const {
  const bool same = in_doubt_.empty() && members == view_.members && order == view_.order;
  ballot.Max("latest view", latest());
  ballot.Min("settled view", same ? view_.number : -1);
}

View Membership::Prepare(const Members& members, const Ballot& all, std::vector<int> order) {
  const int64_t highest = all.MaxOf("latest view").value_or(0);
  if (all.MinOf("settled view") == highest) return view_;
  return in_doubt_.emplace_back(
      View{highest + 1, members, std::move(order), Without(view_.spares, members), view_.era});
}

void Membership::Commit(View view) {
  view_ = std::move(view);
  std::erase_if(in_doubt_, [&](const View& one) { return one.number <= view_.number; });
}

bool Membership::IsQuorum(const Members& some) const {
  const auto holds_most_of = [&](const View& view) {
    const int missing = Without(view.members, some).size() + Without(view.spares, some).size();
    const int margin = view.members.size() + view.spares.size() - 2 * missing;
    return margin > 0 || (margin == 0 && some.Contains(view.members[0]));
  };
  return holds_most_of(view_) && std::ranges::all_of(in_doubt_, holds_most_of);
}

Census::Census(Attendance& attendance, Membership& membership, Instant now)
    : attendance_(attendance), membership_(membership) {
  Join(now);
}

void Census::Join(Instant now) {
  confirming_ = false;
  rendezvous_ = attendance_.Meet(now, membership_.members(), membership_.view().Name());
  attendance_.StartVote(now, {rendezvous_}, attendance_.NewBallot(), absl::OkStatus(), {});
}

// Only a rank that has committed a view meets in it, so any message there shows that it stands.
bool Census::CatchUp(Instant now, const absl::Status& news) {
  for (const View& view : std::views::reverse(membership_.in_doubt())) {
    const std::string name = view.Name();
    if (news.GetPayload(kNewViewPayload) != name &&
        !attendance_.mailbox().Expected(Rendezvous::Channel(name, view.members))) {
      continue;
    }
    absl::Status why = absl::AbortedError(absl::StrCat("RollCall ended: ", RanksText(view.members),
                                                       " have gone on in a layout of their own"));
    why.SetPayload(kNewViewPayload, absl::Cord(name));
    rendezvous_->Leave(why);
    attendance_.Forget({rendezvous_});
    membership_.Commit(view);
    Join(now);
    return true;
  }
  return false;
}

// It takes two votes. A rank that returns from the last looks silent to any that missed its result,
// so only a vote that is not the last can name every silent rank.
std::optional<absl::Status> Census::Step(Instant now, const absl::Status& interruption) {
  const Attendance::Result<std::vector<Ballot>> result = attendance_.StepVote(now, interruption);
  if (interruption.ok() && CatchUp(now, rendezvous_->over())) return Step(now, interruption);
  if (!result) return std::nullopt;
  if (!result->ok() || std::exchange(confirming_, true)) return Qualified(result->status());
  attendance_.StartVote(now, {rendezvous_}, attendance_.NewBallot(), absl::OkStatus(), {});
  return Step(now, interruption);
}

absl::Status Census::Qualified(const absl::Status& verdict) const {
  const Members absent = AbsentRanks(verdict);
  if (absent.empty()) return verdict;
  const Members present = Without(membership_.members(), absent);
  if (membership_.IsQuorum(present)) return verdict;
  // To ranks that were left behind, those that went on without them look silent.
  if (const Members lost = attendance_.mailbox().counted_lost(); AllAmong(present, lost)) {
    return AbsenceError(
        absl::StrCat("RollCall timed out: the other ranks counted ", RanksText(lost),
                     " as lost in an earlier call; stop here, or rejoin them with Initialize"),
        lost);
  }
  return Annotate(
      "", verdict,
      ". Those that answered are no majority, so the rest may be going on without them");
}

}  // namespace cohort::internal
