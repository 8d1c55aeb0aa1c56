#include "pg/core/meeting.h"

#include <algorithm>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/time/clock.h"
#include "pg/core/ballot.h"
#include "pg/core/errors.h"
#include "pg/core/wire.h"
#include "topology/members_math.h"

namespace cohort::internal {
namespace {

constexpr int kFanOut = 4;
constexpr int kMostCollectors = 8;
constexpr std::string_view kRivalsPayload = "cohort/rival-meetings";

int Parent(const Members& members, int place) { return members[(place - 1) / kFanOut]; }

std::vector<int> Children(const Members& members, int place) {
  std::vector<int> children;
  const int64_t first = int64_t{place} * kFanOut + 1;
  for (int64_t child = first; child < first + kFanOut && child < members.size(); ++child) {
    children.push_back(members[child]);
  }
  return children;
}

std::vector<int> Neighbours(const Members& members, int rank) {
  const int place = *members.PlaceOf(rank);
  std::vector<int> neighbours = Children(members, place);
  if (place > 0) neighbours.push_back(Parent(members, place));
  return neighbours;
}

}  // namespace

std::shared_ptr<Meeting> Meeting::Next(const std::shared_ptr<Mailbox>& mailbox,
                                       std::string_view purpose, const Members& members) {
  const MeetingKey key = mailbox->Open(StableHash(MembersMath::Fingerprint(members), purpose));
  auto meeting = std::make_shared<Meeting>(mailbox, key, members);
  if (mailbox->IsOver(key)) meeting->PassOver();
  return meeting;
}

void Meeting::PassOver() {
  passing_ = true;
  do {
    // This passes the news on to the ranks behind this one.
    for (Letter& letter : mailbox_->Take(key_)) Handle(std::move(letter), "too late");
    mailbox_->Close(key_);
    key_ = mailbox_->Open(key_.channel);
    over_ = absl::OkStatus();
  } while (mailbox_->IsOver(key_));
  passing_ = summoned_ = roll_called_ = false;
  alarm_ = -1;
  early_.clear();
  collecting_until_.reset();
  answers_.clear();
  if (!round_.empty()) StartVote(first_ballot_);
}

std::shared_ptr<Meeting> Meeting::OpenFarewell() const {
  return std::make_shared<Meeting>(mailbox_, mailbox_->OpenOnce(id()), members_);
}

Meeting::Meeting(std::shared_ptr<Mailbox> mailbox, MeetingKey key, Members members)
    : mailbox_(std::move(mailbox)), key_(key), members_(std::move(members)) {}

Meeting::~Meeting() { mailbox_->Close(key_); }

uint64_t Meeting::id() const { return StableHash(key_.channel, absl::StrCat(key_.sequence)); }

void Meeting::Attend(std::string call, bool exclusive) {
  call_ = std::move(call);
  exclusive_ = exclusive;
}

void Meeting::StartGather(std::vector<Tally> tallies) { Start(std::move(tallies)); }

void Meeting::StartVote(std::string ballot) {
  if (votes_ == 0) first_ballot_ = ballot;
  Start({{"", members_, std::move(ballot)}});
}

void Meeting::Start(std::vector<Tally> tallies) {
  round_.clear();
  for (Tally& tally : tallies) {
    const int place = *tally.members.PlaceOf(mailbox_->rank());
    round_.push_back({.tally = std::move(tally), .place = place});
  }
}

void Meeting::Step(std::string_view busy) {
  for (Letter& letter : mailbox_->Take(key_)) {
    Handle(std::move(letter), stepped_ ? busy : "only just arriving");
  }
  stepped_ = true;
  if (passing_) PassOver();
  for (Progress& progress : round_) Advance(progress);
  if (collecting_until_ && over_.ok() && !round_complete()) Collect();
}

void Meeting::Handle(Letter letter, std::string_view busy) {
  switch (letter.type) {
    case Letter::kUp:
    case Letter::kDown:
      early_.push_back(std::move(letter));
      break;
    case Letter::kAlarm:
      if (const int vote = Reader(letter.body).Int(); vote > alarm_) {
        alarm_ = vote;
        TellNeighbours(Letter::kAlarm, letter.body);
      }
      break;
    case Letter::kSummons:
      roll_called_ = true;
      if (collecting_until_) break;
      collecting_until_ = absl::Now() + kRollCallTime;
      for (const int member : members_.ToVector()) Send(member, Letter::kRollCall);
      break;
    case Letter::kRollCall:
      roll_called_ = true;
      Send(letter.from, Letter::kHere, std::string(busy));
      break;
    case Letter::kHere:
      answers_[letter.from] = std::move(letter.body);
      break;
    case Letter::kVerdict:
      over_.Update(Reader(letter.body).Status());
      break;
    case Letter::kPassed:
      passing_ |= over_.ok();
      [[fallthrough]];
    case Letter::kLeft:
      Leave(Reader(letter.body).Status());
      break;
  }
}

std::optional<std::string> Meeting::TakeEarly(Letter::Type type, const std::string& tag) {
  const auto letter = std::ranges::find_if(early_, [&](const Letter& candidate) {
    return candidate.type == type && candidate.vote == votes_ && candidate.tag == tag;
  });
  if (letter == early_.end()) return std::nullopt;
  std::string body = std::move(letter->body);
  early_.erase(letter);
  return body;
}

void Meeting::Advance(Progress& progress) {
  if (progress.complete) return;
  Tally& tally = progress.tally;
  const std::vector<int> children = Children(tally.members, progress.place);
  while (std::optional<std::string> part = TakeEarly(Letter::kUp, tally.tag)) {
    ++progress.children_heard;
    if (tally.tag.empty()) {
      Ballot ballot = Ballot::Decode(tally.value);
      ballot.Merge(Ballot::Decode(*part));
      tally.value = ballot.Encode();
    } else {
      tally.value += *part;
    }
  }
  if (progress.children_heard < children.size()) return;
  if (progress.place == 0) {
    // Once a roll call has begun, a collector may announce failure, so success is ruled out.
    if (roll_called_ || !over_.ok()) return;
  } else {
    if (!std::exchange(progress.sent, true)) {
      Send(Parent(tally.members, progress.place), Letter::kUp, tally.value, tally.tag);
    }
    std::optional<std::string> result = TakeEarly(Letter::kDown, tally.tag);
    if (!result) return;
    tally.value = *std::move(result);
  }
  for (const int child : children) Send(child, Letter::kDown, tally.value, tally.tag);
  progress.complete = true;
}

bool Meeting::round_complete() const {
  return !round_.empty() && std::ranges::all_of(round_, &Progress::complete);
}

std::vector<std::string> Meeting::TakeResults() {
  std::vector<std::string> results;
  for (Progress& progress : round_) {
    if (progress.tally.tag.empty()) ++votes_;
    results.push_back(std::move(progress.tally.value));
  }
  round_.clear();
  return results;
}

bool Meeting::assembling() const {
  return votes_ == 0 && !round_.empty() && !round_[0].sent && !round_[0].complete;
}

void Meeting::RaiseAlarm() {
  if (alarm_ >= votes_) return;
  alarm_ = votes_;
  TellNeighbours(Letter::kAlarm, Writer().Int(votes_).Take());
}

// Spread out, so that losing a node or a rack leaves some.
Members Meeting::Collectors() const {
  const int count = std::min(members_.size(), kMostCollectors);
  std::vector<int> ranks(count);
  for (int i = 0; i < count; ++i) ranks[i] = members_[int64_t{i} * members_.size() / count];
  return *Members::Of(ranks);
}

void Meeting::Summon() {
  if (std::exchange(summoned_, true)) return;
  for (const int collector : Collectors().ToVector()) Send(collector, Letter::kSummons);
}

void Meeting::Collect() {
  if (std::cmp_less(answers_.size(), members_.size()) && absl::Now() < *collecting_until_) return;
  std::vector<int> silent;
  std::vector<int> busy;
  for (const int member : members_.ToVector()) {
    const auto answer = answers_.find(member);
    if (answer == answers_.end()) {
      silent.push_back(member);
    } else if (!answer->second.empty()) {
      busy.push_back(member);
    }
  }
  // With nobody to blame, the vote's result may be on its way here, and must not be contradicted.
  if (silent.empty() && absl::Now() < *collecting_until_) return;
  const Members absent = *Members::Of(silent);
  std::string message = absl::StrCat(call_, " timed out: ");
  if (!absent.empty()) {
    absl::StrAppend(&message, RanksText(absent),
                    " did not arrive (lost, frozen or in another call); look there");
  } else if (!busy.empty()) {
    absl::StrAppend(&message, RanksText(*Members::Of(busy)), " came late (rank ", busy[0], " was ",
                    answers_[busy[0]], "); look there");
  } else {
    absl::StrAppend(&message, "all ranks came, but too late; look for a slow one");
  }
  absl::StrAppend(&message, ", or raise the deadline");
  over_ = AbsenceError(message, absent);
  const std::string verdict = Writer().Status(over_).Take();
  for (const int member : members_.ToVector()) Send(member, Letter::kVerdict, verdict);
}

void Meeting::GiveUp() {
  if (!over_.ok()) return;
  Leave(absl::DeadlineExceededError(
      absl::StrCat(call_, " timed out, and no roll call came from ", RanksText(Collectors()),
                   "; these and perhaps more are lost or frozen, so look there")));
  // A rank that has yet to come must hear of it directly, or it would open this meeting in vain.
  if (!Collectors().Contains(mailbox_->rank())) return;
  const std::string verdict = Writer().Status(over_).Take();
  for (const int member : members_.ToVector()) Send(member, Letter::kVerdict, verdict);
}

void Meeting::Leave(const absl::Status& why) {
  if (!over_.ok()) return;
  over_ = why;
  const std::string body = Writer().Status(why).Take();
  TellNeighbours(passing_ ? Letter::kPassed : Letter::kLeft, body);
  // Any neighbour may be in either of two rivals, and passes the news on only for the one it is in.
  const std::string rivals(why.GetPayload(kRivalsPayload).value_or(absl::Cord()));
  over_.ErasePayload(kRivalsPayload);
  for (Reader reader(rivals); reader.more();) {
    const MeetingKey rival{static_cast<uint64_t>(reader.Int()), reader.Int()};
    if (rival == key_) continue;
    std::vector<int> ranks = Neighbours(members_, mailbox_->rank());
    ranks.push_back(mailbox_->rank());
    for (const int rank : ranks) {
      mailbox_->Post(rank, {.key = rival, .type = Letter::kLeft, .body = body}).IgnoreError();
    }
  }
}

void Meeting::LeaveWithRival(const MeetingKey& rival, absl::Status why) {
  Writer keys;
  for (const MeetingKey& key : {key_, rival})
    keys.Int(static_cast<int64_t>(key.channel)).Int(key.sequence);
  why.SetPayload(kRivalsPayload, absl::Cord(keys.Take()));
  Leave(why);
}

void Meeting::Send(int to, Letter::Type type, std::string body, std::string tag) {
  const bool first_vote = exclusive_ && type == Letter::kUp && votes_ == 0 && tag.empty();
  // A message that cannot be sent is one more way for a rank to be absent, which deadlines cover.
  mailbox_
      ->Post(to, {.key = key_,
                  .type = type,
                  .vote = votes_,
                  .tag = std::move(tag),
                  .body = std::move(body),
                  .call = first_vote ? call_ : ""})
      .IgnoreError();
}

void Meeting::TellNeighbours(Letter::Type type, const std::string& body) {
  for (const int rank : Neighbours(members_, mailbox_->rank())) Send(rank, type, body);
}

}  // namespace cohort::internal
