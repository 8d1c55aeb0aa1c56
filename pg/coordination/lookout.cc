#include "pg/coordination/lookout.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/deadline.h"
#include "base/wire.h"

namespace cohort::internal {
namespace {

// A rank's place among the others, or where it would be.
int PlaceNear(const Members& members, int rank) {
  int low = 0;
  for (int high = members.size(); low < high;) {
    const int middle = (low + high) / 2;
    members[middle] < rank ? low = middle + 1 : high = middle;
  }
  return low;
}

}  // namespace

Lookout::Lookout(Mailbox& mailbox, bool watches, Instant now)
    : mailbox_(mailbox),
      roster_(mailbox.roster()),
      watches_(watches),
      looks_(mailbox.pace().looks),
      last_look_(now),
      spread_(roster_.digest()) {}

void Lookout::Step(Instant now) {
  // First, since another thread may fetch at any time.
  const Transport::Pace pace = mailbox_.pace();
  for (const Message& message : mailbox_.TakeForLookout()) Hear(message, now);
  const Members present = roster_.present();
  if (watches_ && present.Contains(mailbox_.rank())) {
    const absl::Duration bound =
        std::max(timing::kSilence, timing::kStoreCallsInBound * pace.usual_call);
    if (std::exchange(looks_, pace.looks) != pace.looks) {
      listened_ += std::min(now - std::exchange(last_look_, now), bound / timing::kLooksInBound);
    }
    for (auto& [rank, peer] : watched_) {
      if (peer.answered || !present.Contains(rank)) continue;
      if (!peer.delivered && pace.backlog == 0) peer.delivered = listened_;
      if (peer.delivered && listened_ - *peer.delivered >= bound) roster_.Name(rank, peer.seen);
    }
    Watch(roster_.present(), now);
  }
  Spread(now);
}

void Lookout::Hear(const Message& message, Instant now) {
  if (message.type == Message::kRefusal) return roster_.Refuse(Reader(message.body).Status());
  if (roster_.IsGone(message.from)) {
    if (message.type == Message::kPing) Send(message.from, Message::kNews, now);
    return;
  }
  if (const auto peer = watched_.find(message.from); peer != watched_.end()) {
    peer->second = {.seen = now, .asked = peer->second.asked};
  }
  if (message.type == Message::kNews) return roster_.Merge(message.body, now);
  if (message.type == Message::kPing) {
    watchers_[message.from] = now;
    Send(message.from, Message::kPong, now);
  }
  if (message.key.channel != roster_.digest()) Send(message.from, Message::kNews, now);
}

// A question stays open when the ring shifts, or ranks that are lost together would hide each
// other.
void Lookout::Watch(const Members& present, Instant now) {
  const int place = *present.PlaceOf(mailbox_.rank());
  const int next = present[(place + 1) % present.size()];
  const int opposite = present[(place + present.size() / 2) % present.size()];
  std::erase_if(watched_, [&](const auto& entry) {
    const auto& [rank, peer] = entry;
    return !present.Contains(rank) || (peer.answered && rank != next && rank != opposite);
  });
  for (const int rank : {next, opposite}) {
    if (rank == mailbox_.rank()) continue;
    Watched& peer = watched_.try_emplace(rank, Watched{.seen = now}).first->second;
    if (!peer.answered || (peer.asked && now - *peer.asked < timing::kPingPeriod)) continue;
    peer = {.seen = peer.seen, .asked = now, .answered = false};
    Send(rank, Message::kPing, now);
  }
}

void Lookout::Spread(Instant now) {
  const uint64_t digest = roster_.digest();
  if (said_goodbye_ || std::exchange(spread_, digest) == digest) return;
  const Members present = roster_.present();
  const int own = mailbox_.rank();
  said_goodbye_ = roster_.IsGone(own);
  std::erase_if(watchers_, [&](const auto& one) { return now - one.second > timing::kSilence; });
  std::set<int> told;
  const int place = PlaceNear(present, own) - (present.Contains(own) ? 0 : 1);
  for (int step = 1; step <= present.size(); step *= 2) {
    told.insert(present[(place + step) % present.size()]);
  }
  if (said_goodbye_) {
    for (const auto& [rank, asked] : watchers_) told.insert(rank);
  }
  told.erase(own);
  for (const int rank : told) Send(rank, Message::kNews, now);
}

void Lookout::Send(int to, Message::Type type, Instant now) {
  mailbox_.Post(to, {.key = {roster_.digest()},
                     .type = type,
                     .body = type == Message::kNews ? roster_.Encode(now) : ""});
}

}  // namespace cohort::internal
