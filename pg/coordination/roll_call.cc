#include "pg/coordination/roll_call.h"

#include <algorithm>
#include <ranges>
#include <tuple>
#include <utility>

#include "base/deadline.h"
#include "base/wire.h"

namespace cohort::internal {
namespace {

constexpr int kBlock = 4;
// Questions wait while this many messages do, so that they cannot hold up the answers.
constexpr int kLongestQueue = 4;

std::string Encode(const RollCall::Findings& findings, Instant now) {
  Writer writer;
  for (const std::vector<int>* ranks : {&findings.silent, &findings.late}) {
    writer.Int(std::ssize(*ranks));
    for (const int rank : *ranks) writer.Int(rank);
  }
  writer.Text(findings.note).Int(findings.elsewhere).Int(findings.undecided);
  return writer.Int(absl::ToInt64Nanoseconds(findings.needed_by - now)).Take();
}

RollCall::Findings Decode(std::string_view bytes, Instant now) {
  Reader reader(bytes);
  const auto ranks = [&] {
    std::vector<int> some;
    for (int64_t n = reader.Int(); n > 0 && reader.more(); --n) some.push_back(reader.Int());
    return some;
  };
  return {ranks(),           ranks(),           reader.Text(),
          reader.Int() != 0, reader.Int() != 0, now + absl::Nanoseconds(reader.Int())};
}

}  // namespace

// What one Step learns on its way up the levels.
struct RollCall::Search {
  Instant now;
  absl::Duration bound;
  absl::Duration round_trip;
  std::vector<int> to_ask = {};
  int passed = 0;         // Members found or presumed not to attend.
  Findings skipped = {};  // These three are about the latest FindLeader.
  bool certain = true;
  bool exhausted = true;
};

void RollCall::Findings::Merge(const Findings& other) {
  silent.insert(silent.end(), other.silent.begin(), other.silent.end());
  if (late.empty()) note = other.note;
  late.insert(late.end(), other.late.begin(), other.late.end());
  elsewhere |= other.elsewhere;
  undecided |= other.undecided;
  needed_by = std::min(needed_by, other.needed_by);
}

bool RollCall::Findings::SaysTheSameAs(const Findings& other) const {
  return std::tie(silent, late, note, elsewhere, undecided) ==
         std::tie(other.silent, other.late, other.note, other.elsewhere, other.undecided);
}

RollCall::RollCall(Mailbox& mailbox, RendezvousKey key, const Members& members,
                   absl::Duration bound, Instant now)
    : mailbox_(mailbox),
      key_(key),
      members_(members),
      place_(*members.PlaceOf(mailbox.rank())),
      bound_(bound),
      looks_(mailbox.pace().looks),
      last_look_(now) {}

void RollCall::Hear(const Message& message, Instant now) {
  const std::optional<int> place = members_.PlaceOf(message.from);
  if (!place || (!message.of_roll_call() && !peers_.contains(*place))) return;
  Peer& peer = peers_[*place];
  peer.delivered.reset();
  if (!message.of_roll_call()) return;
  // Two questions that cross answer each other.
  peer.owed_answer |= message.type == Message::kAsk && !peer.asked;
  peer.heard = listened_;
  peer.asked.reset();
  peer.findings.reset();
  peer.state = message.type == Message::kElsewhere ? Peer::kElsewhere : Peer::kAttending;
  if (peer.state == Peer::kElsewhere) {
    peer.findings = {.late = {message.from}, .note = "in " + message.body, .elsewhere = true};
  } else if (!message.body.empty()) {
    peer.findings = Decode(message.body, now);
  }
}

// Asks in order, and ever more members at once as it passes some. An answer that is merely overdue
// lets the search go on, so the bounds of several silent members run side by side.
std::optional<int> RollCall::FindLeader(int begin, int end, Search& search) {
  search.skipped = {};
  search.certain = search.exhausted = true;
  for (int place = begin, awaited = 0; place < end; ++place) {
    const Peer& peer = peers_[place];
    if (!peer.asked &&
        (peer.state == Peer::kUnheard || listened_ - peer.heard >= search.bound / 2)) {
      search.to_ask.push_back(place);
    }
    if (peer.delivered && listened_ - *peer.delivered >= search.bound) {
      search.skipped.silent.push_back(members_[place]);
    } else if (peer.state == Peer::kAttending) {
      return place;
    } else if (peer.state == Peer::kElsewhere) {
      search.skipped.Merge(*peer.findings);
    } else {
      search.certain = false;
      if (!peer.asked || search.now < *peer.asked + search.round_trip) {
        if (++awaited <= search.passed) continue;
        search.exhausted = false;
        break;
      }
    }
    ++search.passed;
  }
  return std::nullopt;
}

std::optional<RollCall::Findings> RollCall::Step(Instant now, Findings mine) {
  const Transport::Pace pace = mailbox_.pace();
  const absl::Duration bound = std::max(bound_, timing::kStoreCallsInBound * pace.usual_call);
  if (std::exchange(looks_, pace.looks) != pace.looks) {
    listened_ += std::min(now - std::exchange(last_look_, now), bound / timing::kLooksInBound);
  }
  for (auto& [place, peer] : peers_) {
    if (peer.asked && !peer.delivered && pace.backlog == 0) peer.delivered = listened_;
  }

  Search search{now, bound, bound_ / timing::kLooksInBound + 10 * pace.usual_call};
  std::optional<int> superior;
  bool leading = true;
  bool complete = true;
  int juniors = 0;
  for (int width = 1; width < members_.size() && leading; width *= kBlock) {
    const int first = place_ - place_ % (width * kBlock);
    const int last = std::min(first + width * kBlock, members_.size());
    Findings level;
    bool level_complete = true;
    for (int begin = first; begin < last && leading; begin += width) {
      if (begin == place_ - place_ % width) continue;
      const std::optional<int> leader = FindLeader(begin, std::min(begin + width, last), search);
      if (begin < place_ && (leader || !search.exhausted)) {
        superior = leader;
        leading = false;
      } else if (leader) {
        const std::optional<Findings>& report = peers_[*leader].findings;
        ++juniors;
        if (report) level.Merge(*report);
        level_complete &= report.has_value();
      } else {
        level.Merge(search.skipped);
        level_complete &= search.certain;
      }
    }
    if (leading) mine.Merge(level);
    if (leading) complete &= level_complete;
  }
  // The store calls that a report takes to come up to this rank, and the verdict to pass through.
  mine.needed_by = mine.needed_by - (8 + 2 * juniors) * pace.usual_call;

  const bool same = complete ? report_ && report_->SaysTheSameAs(mine) : !report_;
  if (superior && (superior == superior_ ? !same : complete)) peers_[*superior].owed_answer = true;
  superior_ = superior;
  report_ = complete ? std::optional(std::move(mine)) : std::nullopt;
  for (const auto& [place, peer] : peers_) {
    if (peer.owed_answer) Send(place, Message::kHere, now);
  }
  for (const int place : search.to_ask) {
    if (mailbox_.pace().backlog >= kLongestQueue) break;
    Send(place, Message::kAsk, now);
    peers_[place].asked = now;
  }
  return leading ? report_ : std::nullopt;
}

void RollCall::Send(int place, Message::Type type, Instant now) {
  peers_[place].owed_answer = false;
  mailbox_.Post(members_[place],
                {.key = key_,
                 .type = type,
                 .body = place == superior_ && report_ ? Encode(*report_, now) : ""});
}

std::vector<int> RollCall::Contacts() const {
  std::vector<int> ranks;
  for (const bool attending : {true, false}) {
    for (const auto& [place, peer] : std::views::reverse(peers_)) {
      if ((peer.state == Peer::kAttending) == attending) ranks.push_back(members_[place]);
    }
  }
  // With these, no one loss can cut a member off from the news.
  for (const int step : {1, members_.size() - 1}) {
    ranks.push_back(members_[(place_ + step) % members_.size()]);
  }
  return ranks;
}

}  // namespace cohort::internal
