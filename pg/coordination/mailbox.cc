#include "pg/coordination/mailbox.h"

#include <algorithm>
#include <utility>

#include "base/wire.h"
#include "pg/coordination/errors.h"

namespace cohort::internal {

// On each side. All members of a large group may abort at once, and the junk starts at a neighbour.
constexpr int kNearestTold = 128;

std::string Message::Encode() const {
  Writer writer;
  writer.Int(static_cast<int64_t>(key.channel)).Int(key.sequence).Int(type).Int(vote);
  return writer.Text(tag).Text(body).Text(call).Take();
}

Message Message::Decode(const Transport::Packet& packet) {
  Reader reader(packet.bytes);
  return {.key = {static_cast<uint64_t>(reader.Int()), reader.Int()},
          .type = static_cast<Message::Type>(reader.Int()),
          .vote = static_cast<int>(reader.Int()),
          .tag = reader.Text(),
          .body = reader.Text(),
          .call = reader.Text(),
          .from = packet.from};
}

Mailbox::Mailbox(std::shared_ptr<Transport> transport, bool has_lookout)
    : rank_(transport->rank()),
      has_lookout_(has_lookout),
      roster_(rank_, transport->joins() ? 0 : transport->size()),
      transport_(std::move(transport)) {}

std::shared_ptr<Transport> Mailbox::transport() const {
  const MutexLock lock(mutex_);
  return transport_;
}

int64_t Mailbox::NextSequence(uint64_t channel, RendezvousKey::Series series) const {
  const auto next = next_sequence_.find(channel);
  return next == next_sequence_.end() ? era_begins_[series] : next->second;
}

RendezvousKey Mailbox::Open(uint64_t channel, RendezvousKey::Series series) {
  const MutexLock lock(mutex_);
  const RendezvousKey key = {channel, NextSequence(channel, series)};
  next_sequence_[channel] = key.sequence + 1;
  return boxes_.try_emplace(key).first->first;
}

void Mailbox::Advance(RendezvousKey::Series series, int64_t era) {
  const MutexLock lock(mutex_);
  const int64_t first = RendezvousKey::First(series, era);
  if (first <= era_begins_[series]) return;
  const auto never_to_come = [&](const auto& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const RendezvousKey& key = entry.first;
    return key.series() == series && key.sequence < first &&
           key.sequence >= NextSequence(key.channel, series);
  };
  std::erase_if(waiting_, never_to_come);
  std::erase_if(boxes_, never_to_come);
  std::erase_if(next_sequence_, [&](const auto& next) {
    return RendezvousKey{next.first, next.second}.series() == series;
  });
  era_begins_[series] = first;
}

RendezvousKey Mailbox::OpenOnce(uint64_t channel) {
  const MutexLock lock(mutex_);
  return boxes_.try_emplace({channel, RendezvousKey::kOnce}).first->first;
}

void Mailbox::Attend(const RendezvousKey& key) {
  const MutexLock lock(mutex_);
  boxes_[key].attended = true;
  waiting_.erase(key);
}

void Mailbox::Close(const RendezvousKey& key) {
  const MutexLock lock(mutex_);
  boxes_.erase(key);
  waiting_.erase(key);
}

absl::Status Mailbox::Usable() const {
  if (transport_ == nullptr) return StaleError("the registry has been destroyed; create another");
  return transport_->Usable();
}

void Mailbox::Sort(Message message, const std::string& call) {
  const RendezvousKey key = message.key;
  if (message.type == Message::kCutShort) {
    const auto watched = cut_short_.find(key.channel);
    const auto teller = watched == cut_short_.end() ? nullptr : watched->second.lock();
    if (teller != nullptr && *teller < 0) *teller = message.from;
    return;
  }
  if (message.of_lookout()) {
    if (has_lookout_) for_lookout_.push_back(std::move(message));
    return;
  }
  if (message.ends()) {
    const Members absent = AbsentRanks(Reader(message.body).Status());
    if (absent.Contains(rank_)) counted_lost_ = absent;
  }
  const bool to_come = key.sequence >= NextSequence(key.channel, key.series());
  Box* const box = to_come || boxes_.contains(key) ? &boxes_[key] : nullptr;
  if (box != nullptr && box->ended()) {
    if (message.type == Message::kAsk) Send(message.from, box->messages[0]);
    return;
  }
  if (box == nullptr || !box->attended) {
    if (message.type == Message::kAsk) {
      Send(message.from, {.key = key, .type = Message::kElsewhere, .body = call});
    }
    if (box == nullptr) return;
    if (!message.call.empty()) waiting_.emplace(key, message);
    if (message.ends()) {
      box->messages.clear();
      waiting_.erase(key);
    }
  }
  box->messages.push_back(std::move(message));
}

void Mailbox::Send(int to, const Message& message) {
  if (!Usable().ok()) return;
  std::string bytes = message.Encode();
  ++traffic_.messages;
  traffic_.bytes += std::ssize(bytes);
  transport_->Post(to, std::move(bytes)).IgnoreError();
  if (message.of_roll_call() || message.of_lookout()) transport_->Hurry();
  pace_.backlog = transport_->pace().backlog;
}

void Mailbox::Post(int to, const Message& message) {
  const MutexLock lock(mutex_);
  to == rank_ ? Sort(message, "") : Send(to, message);
}

absl::Status Mailbox::Read(const std::string* call) {
  while (true) {
    COHORT_ASSIGN_OR_RETURN(const std::optional<Transport::Packet> packet, transport_->Poll());
    if (!packet) return absl::OkStatus();
    ++traffic_.messages;
    traffic_.bytes += std::ssize(packet->bytes);
    Message message = Message::Decode(*packet);
    if (call != nullptr) {
      Sort(std::move(message), *call);
    } else if (message.type >= Message::kCutShort) {
      Sort(std::move(message), "");
    } else {
      skimmed_over_.push_back(std::move(message));
    }
  }
}

absl::Status Mailbox::Fetch(const std::string& call) {
  const MutexLock lock(mutex_);
  COHORT_RETURN_IF_ERROR(Usable());
  pace_ = transport_->pace();  // First, so that all that its looks have found is sorted below.
  for (Message& message : std::exchange(skimmed_over_, {})) Sort(std::move(message), call);
  return Read(&call);
}

absl::Status Mailbox::Skim() {
  const MutexLock lock(mutex_);
  COHORT_RETURN_IF_ERROR(Usable());
  return Read(nullptr);
}

std::vector<Message> Mailbox::TakeForLookout() {
  const MutexLock lock(mutex_);
  return std::exchange(for_lookout_, {});
}

std::vector<Message> Mailbox::Take(const RendezvousKey& key) {
  const MutexLock lock(mutex_);
  return std::exchange(boxes_[key].messages, {});
}

absl::Status Mailbox::EndOf(const RendezvousKey& key) const {
  const MutexLock lock(mutex_);
  const auto box = boxes_.find(key);
  if (box == boxes_.end() || !box->second.ended()) return absl::OkStatus();
  return Reader(box->second.messages[0].body).Status();
}

Transport::Pace Mailbox::pace() const {
  const MutexLock lock(mutex_);
  return pace_;
}

std::vector<Message> Mailbox::Waiting() const {
  const MutexLock lock(mutex_);
  std::vector<Message> waiting;
  waiting.reserve(waiting_.size());
  for (const auto& [key, message] : waiting_) waiting.push_back(message);
  return waiting;
}

bool Mailbox::Expected(uint64_t channel) const {
  const MutexLock lock(mutex_);
  const auto box = boxes_.lower_bound({channel, 0});
  return box != boxes_.end() && box->first.channel == channel;
}

bool Mailbox::Awaited(uint64_t channel, RendezvousKey::Series series) const {
  const MutexLock lock(mutex_);
  for (RendezvousKey key = {channel, NextSequence(channel, series)};; ++key.sequence) {
    const auto box = boxes_.find(key);
    if (box == boxes_.end() || !box->second.ended()) return box != boxes_.end();
  }
}

Members Mailbox::counted_lost() const {
  const MutexLock lock(mutex_);
  return counted_lost_;
}

void Mailbox::NoteVoteWith(const Members& members) {
  const MutexLock lock(mutex_);
  if (!counted_lost_.empty() && !AllAmong(members, counted_lost_)) counted_lost_ = {};
}

int Mailbox::unfinished() const {
  const MutexLock lock(mutex_);
  return std::ranges::count_if(boxes_, [](const auto& box) { return !box.second.ended(); });
}

void Mailbox::TellCutShort(uint64_t communicator, const Members& members) {
  const int own = *members.PlaceOf(rank_);
  const int end = std::min(own + kNearestTold + 1, members.size());
  for (int place = std::max(own - kNearestTold, 0); place < end; ++place) {
    if (place != own) Post(members[place], {.key = {communicator}, .type = Message::kCutShort});
  }
}

std::shared_ptr<const std::atomic<int>> Mailbox::WatchCutShort(uint64_t communicator) {
  const MutexLock lock(mutex_);
  if (cut_short_.size() > 2 * watched_at_sweep_) {
    std::erase_if(cut_short_, [](const auto& watched) { return watched.second.expired(); });
    watched_at_sweep_ = cut_short_.size();
  }
  auto teller = std::make_shared<std::atomic<int>>(-1);
  cut_short_[communicator] = teller;
  return teller;
}

absl::Status Mailbox::CatchUp(const std::string& call, Instant until) {
  // MPI may show only on a second asking what the first moved.
  COHORT_RETURN_IF_ERROR(Fetch(call));
  if (const std::shared_ptr<Transport> open = transport(); open && !open->Look(until)) {
    return absl::DeadlineExceededError(
        "the key-value store did not answer in time; check that its host is running");
  }
  return Fetch(call);
}

void Mailbox::CountRound() {
  const MutexLock lock(mutex_);
  ++traffic_.rounds;
}

Mailbox::Traffic Mailbox::traffic() const {
  const MutexLock lock(mutex_);
  return traffic_;
}

void Mailbox::Flush(Instant until) const {
  if (const std::shared_ptr<Transport> open = transport()) open->Flush(until);
}

void Mailbox::Shut(Instant until) {
  const MutexLock lock(mutex_);
  if (transport_ != nullptr) std::exchange(transport_, nullptr)->Close(until);
}

}  // namespace cohort::internal
