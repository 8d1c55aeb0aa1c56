#include "pg/coordination/rendezvous.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/cord.h"
#include "base/wire.h"
#include "pg/coordination/ballot.h"
#include "pg/coordination/errors.h"
#include "topology/members_math.h"

namespace cohort::internal {
namespace {

constexpr int kFanOut = 4;
constexpr std::string_view kRivalsPayload = "cohort/rivals";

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

uint64_t Rendezvous::Channel(std::string_view purpose, const Members& members) {
  return StableHash(MembersMath::Fingerprint(members), purpose);
}

std::shared_ptr<Rendezvous> Rendezvous::Next(const std::shared_ptr<Mailbox>& mailbox,
                                             std::string_view purpose, const Members& members,
                                             RendezvousKey::Series series) {
  auto next = std::make_shared<Rendezvous>(
      mailbox, mailbox->Open(Channel(purpose, members), series), members);
  next->arriving_ = members.size() > 1;
  return next;
}

void Rendezvous::PassOver() {
  mailbox_->Close(key_);
  key_ = mailbox_->Open(key_.channel, key_.series());
  mailbox_->Attend(key_);
  over_ = absl::OkStatus();
  passing_ = false;
  arriving_ = true;
  alarm_ = -1;
  early_.clear();
  roll_call_.reset();
  if (key_.series() == RendezvousKey::kChangeOfRanks) WakeNeighbours();
  if (!round_.empty()) StartVote(first_ballot_, due_);
}

std::shared_ptr<Rendezvous> Rendezvous::OpenFarewell(const Members& members, uint64_t part) const {
  const uint64_t channel = StableHash(id(), absl::StrCat(part));
  return std::make_shared<Rendezvous>(mailbox_, mailbox_->OpenOnce(channel), members);
}

Rendezvous::Rendezvous(std::shared_ptr<Mailbox> mailbox, RendezvousKey key, Members members)
    : mailbox_(std::move(mailbox)), key_(key), members_(std::move(members)) {}

Rendezvous::~Rendezvous() { mailbox_->Close(key_); }

uint64_t Rendezvous::id() const { return StableHash(key_.channel, absl::StrCat(key_.sequence)); }

void Rendezvous::Attend(const Caller& caller, Instant now) {
  caller_ = caller;
  progressed_ = now;
  due_ = caller.deadline.vote();
  mailbox_->Attend(key_);
}

void Rendezvous::StartGather(std::vector<Tally> tallies) { Start(std::move(tallies)); }

void Rendezvous::StartVote(std::string ballot, Instant due) {
  due_ = due;
  if (votes_ == 0) first_ballot_ = ballot;
  Start({{"", members_, std::move(ballot)}});
}

void Rendezvous::Start(std::vector<Tally> tallies) {
  round_.clear();
  for (Tally& tally : tallies) {
    const int place = *tally.members.PlaceOf(mailbox_->rank());
    round_.push_back({.tally = std::move(tally), .place = place});
  }
}

void Rendezvous::Step(Instant now, std::string_view busy) {
  // First, since another thread may fetch at any time.
  const int64_t looks = arriving_ ? mailbox_->pace().looks : 0;
  do {
    if (passing_) PassOver();
    for (Message& message : mailbox_->Take(key_)) Handle(std::move(message), now);
  } while (passing_);
  if (arriving_) {
    if (!looks_at_arrival_) looks_at_arrival_ = looks;
    arriving_ = looks == looks_at_arrival_;
  }
  if (!arriving_) {
    for (Progress& progress : round_) Advance(progress);
  }
  if (!over_.ok() || round_complete()) return;
  const absl::Status obstacle =
      mailbox_->roster().Obstacle(members_, key_.series() == RendezvousKey::kOrdinary, now);
  if (!obstacle.ok()) return Leave(Annotate(caller_->name + " ended: ", obstacle));
  if (!arriving_) CallTheRoll(now, busy);
}

void Rendezvous::Handle(Message message, Instant now) {
  if (message.of_roll_call()) OpenRollCall(now);
  if (roll_call_ != nullptr) roll_call_->Hear(message, now);
  switch (message.type) {
    case Message::kUp:
    case Message::kDown:
      early_.push_back(std::move(message));
      break;
    case Message::kAlarm:
      if (message.vote > alarm_) SpreadAlarm(message.vote);
      break;
    case Message::kAsk:
    case Message::kHere:
    case Message::kElsewhere:
    case Message::kCutShort:  // The mailbox keeps these five.
    case Message::kPing:
    case Message::kPong:
    case Message::kNews:
    case Message::kRefusal:
      break;
    case Message::kOver:
    case Message::kPassed:
      passing_ |= over_.ok() && (arriving_ || message.type == Message::kPassed);
      End(Reader(message.body).Status(), message.from);
      break;
  }
}

std::optional<std::string> Rendezvous::TakeEarly(Message::Type type, const std::string& tag) {
  const auto message = std::ranges::find_if(early_, [&](const Message& candidate) {
    return candidate.type == type && candidate.vote == votes_ && candidate.tag == tag;
  });
  if (message == early_.end()) return std::nullopt;
  std::string body = std::move(message->body);
  early_.erase(message);
  return body;
}

void Rendezvous::Advance(Progress& progress) {
  if (progress.complete) return;
  Tally& tally = progress.tally;
  const std::vector<int> children = Children(tally.members, progress.place);
  while (std::optional<std::string> part = TakeEarly(Message::kUp, tally.tag)) {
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
    if (!over_.ok()) return;
  } else {
    if (!std::exchange(progress.sent, true)) {
      Send(Parent(tally.members, progress.place), Message::kUp, tally.value, tally.tag);
    }
    std::optional<std::string> result = TakeEarly(Message::kDown, tally.tag);
    if (!result) return;
    tally.value = *std::move(result);
  }
  for (const int child : children) Send(child, Message::kDown, tally.value, tally.tag);
  progress.complete = true;
}

bool Rendezvous::round_complete() const {
  return !round_.empty() && std::ranges::all_of(round_, &Progress::complete);
}

std::vector<std::string> Rendezvous::TakeResults(Instant now) {
  progressed_ = now;
  std::vector<std::string> results;
  for (Progress& progress : round_) {
    if (progress.tally.tag.empty()) ++votes_;
    results.push_back(std::move(progress.tally.value));
  }
  round_.clear();
  return results;
}

bool Rendezvous::assembling() const {
  return !arriving_ && votes_ == 0 && !round_.empty() && !round_[0].sent && !round_[0].complete;
}

void Rendezvous::RaiseAlarm() {
  if (alarm_ < votes_) SpreadAlarm(votes_);
}

// An alarm for no vote stops nobody.
void Rendezvous::WakeNeighbours() { SpreadAlarm(-1); }

void Rendezvous::SpreadAlarm(int vote) {
  alarm_ = vote;
  for (const int rank : Neighbours(members_, mailbox_->rank())) {
    mailbox_->Post(rank, {.key = key_, .type = Message::kAlarm, .vote = vote});
  }
}

void Rendezvous::OpenRollCall(Instant now) {
  if (roll_call_ != nullptr) return;
  roll_call_ =
      std::make_unique<RollCall>(*mailbox_, key_, members_, caller_->deadline.answer_bound(), now);
}

void Rendezvous::CallTheRoll(Instant now, std::string_view busy) {
  const Deadline& deadline = caller_->deadline;
  if (roll_call_ == nullptr) {
    if (now < deadline.RollCallFrom(progressed_, mailbox_->pace().usual_call)) return;
    OpenRollCall(now);
  }
  RollCall::Findings mine{.note = std::string(busy),
                          .undecided = !busy.empty() || round_.empty() || !round_[0].sent,
                          .needed_by = due_ + timing::kVerdict};
  if (!busy.empty()) mine.late = {mailbox_->rank()};
  const std::optional<RollCall::Findings> all = roll_call_->Step(now, std::move(mine));
  if (!all) return;
  // On a slow store the verdict sets out early, but only if the vote has no chance anyway.
  const Instant earliest = all->silent.empty() ? due_ : due_ - deadline.timeout() / 2;
  if (now >= std::max(all->needed_by, earliest)) Leave(Verdict(*all));
}

absl::Status Rendezvous::Verdict(const RollCall::Findings& findings) const {
  Members absent = Members::Of(findings.silent).value_or(Members());
  std::string afterwards;
  if (findings.elsewhere && caller_->kind == Caller::kCensus) absent = {};
  if (!findings.undecided && votes_ > 0) {
    // The root may have sent the result to some, who have returned and so look silent. Only the
    // rank that owes this one the result is surely lost.
    const int parent = Parent(members_, *members_.PlaceOf(mailbox_->rank()));
    absent = Members::Range(parent, absent.Contains(parent) ? 1 : 0);
    afterwards = ". All others had voted, so some may have succeeded";
  }
  std::string cause =
      absl::StrCat("all ranks came, but too late", SlowStore(), "; look for a slow one");
  if (!absent.empty()) {
    cause = absl::StrCat(RanksText(absent),
                         " did not arrive (lost, frozen or in another call); look there");
  } else if (!findings.late.empty()) {
    cause =
        absl::StrCat(RanksText(Members::Of(findings.late).value_or(Members())), " came late (rank ",
                     findings.late[0], " was ", findings.note, ")", SlowStore(), "; look there");
  }
  return AbsenceError(
      absl::StrCat(caller_->name, " timed out: ", cause, ", or raise the deadline", afterwards),
      absent);
}

std::string Rendezvous::SlowStore() const {
  const Transport::Pace pace = mailbox_->pace();
  const absl::Duration call = std::max(pace.usual_call, pace.current_call);
  if (call < timing::kSlowStoreCall) return "";
  return absl::StrCat(": the store is slow, at ", absl::ToInt64Milliseconds(call), " ms a call");
}

void Rendezvous::GiveUp() {
  const std::string slow = SlowStore();
  Leave(absl::DeadlineExceededError(absl::StrCat(
      caller_->name, " timed out, and the roll call did not finish, so it names nobody",
      slow.empty() ? ": messages were held up, or a rank was lost meanwhile" : slow,
      "; call RollCall, or raise the deadline")));
}

void Rendezvous::End(const absl::Status& why, int told_by) {
  if (!over_.ok()) return;
  over_ = why;
  const std::string body = Writer().Status(why).Take();
  std::vector<int> ranks = Neighbours(members_, mailbox_->rank());
  std::set<int> told = {told_by, mailbox_->rank()};
  for (const auto& some : {roll_call_ ? roll_call_->Contacts() : std::vector<int>(), ranks}) {
    for (const int rank : some) {
      if (told.insert(rank).second) Send(rank, passing_ ? Message::kPassed : Message::kOver, body);
    }
  }
  // Any neighbour may be in either of two rivals, and passes the news on only for the one it is in.
  const std::string rivals(why.GetPayload(kRivalsPayload).value_or(absl::Cord()));
  over_.ErasePayload(kRivalsPayload);
  ranks.push_back(mailbox_->rank());
  for (Reader reader(rivals); reader.more();) {
    const RendezvousKey rival{static_cast<uint64_t>(reader.Int()), reader.Int()};
    if (rival == key_) continue;
    for (const int rank : ranks) {
      mailbox_->Post(
          rank, {.key = rival, .type = Message::kOver, .body = body, .from = mailbox_->rank()});
    }
  }
}

void Rendezvous::LeaveWithRival(const RendezvousKey& rival, absl::Status why) {
  Writer keys;
  for (const RendezvousKey& key : {key_, rival})
    keys.Int(static_cast<int64_t>(key.channel)).Int(key.sequence);
  why.SetPayload(kRivalsPayload, absl::Cord(keys.Take()));
  Leave(why);
}

void Rendezvous::Send(int to, Message::Type type, std::string body, std::string tag) {
  const bool first_vote = type == Message::kUp && votes_ == 0 && tag.empty();
  mailbox_->Post(to,
                 {.key = key_,
                  .type = type,
                  .vote = votes_,
                  .tag = std::move(tag),
                  .body = std::move(body),
                  .call = first_vote && caller_->kind == Caller::kExclusive ? caller_->name : ""});
}

}  // namespace cohort::internal
