#include "pg/core/mailbox.h"

#include <algorithm>
#include <utility>

#include "pg/core/errors.h"
#include "pg/core/wire.h"

namespace cohort::internal {
namespace {

std::string Encode(const Letter& letter) {
  Writer writer;
  writer.Int(static_cast<int64_t>(letter.key.channel)).Int(letter.key.sequence);
  writer.Int(letter.type).Int(letter.vote).Text(letter.tag).Text(letter.body).Text(letter.call);
  return writer.Take();
}

Letter Decode(const Transport::Message& message) {
  Reader reader(message.bytes);
  return {.key = {static_cast<uint64_t>(reader.Int()), reader.Int()},
          .type = static_cast<Letter::Type>(reader.Int()),
          .vote = static_cast<int>(reader.Int()),
          .tag = reader.Text(),
          .body = reader.Text(),
          .call = reader.Text(),
          .from = message.from};
}

bool HoldsEnd(const std::vector<Letter>& box) {
  return std::ranges::any_of(box, [](const Letter& letter) {
    return letter.type == Letter::kVerdict || letter.type == Letter::kLeft ||
           letter.type == Letter::kPassed;
  });
}

}  // namespace

Mailbox::Mailbox(std::shared_ptr<Transport> transport)
    : rank_(transport->rank()), transport_(std::move(transport)) {}

std::shared_ptr<Transport> Mailbox::transport() const {
  const std::lock_guard lock(mutex_);
  return transport_;
}

MeetingKey Mailbox::Open(uint64_t channel) {
  Fetch().IgnoreError();  // The meeting's own first fetch reports it.
  const std::lock_guard lock(mutex_);
  const MeetingKey key{channel, next_sequence_[channel]++};
  boxes_.try_emplace(key);
  return key;
}

MeetingKey Mailbox::OpenOnce(uint64_t channel) {
  const std::lock_guard lock(mutex_);
  const MeetingKey key{channel, MeetingKey::kOnce};
  boxes_.try_emplace(key);
  return key;
}

void Mailbox::Close(const MeetingKey& key) {
  const std::lock_guard lock(mutex_);
  boxes_.erase(key);
}

absl::Status Mailbox::Usable() const {
  if (transport_ == nullptr) return StaleError("the registry has been destroyed; create another");
  return transport_->Usable();
}

void Mailbox::Sort(Letter letter) {
  const MeetingKey key = letter.key;
  const auto next = next_sequence_.find(key.channel);
  const bool to_come = key.sequence >= (next == next_sequence_.end() ? 0 : next->second);
  if (to_come || boxes_.contains(key)) boxes_[key].push_back(std::move(letter));
}

absl::Status Mailbox::Post(int to, Letter letter) {
  const std::lock_guard lock(mutex_);
  if (to == rank_) {
    letter.from = rank_;
    Sort(std::move(letter));
    return absl::OkStatus();
  }
  COHORT_RETURN_IF_ERROR(Usable());
  std::string bytes = Encode(letter);
  ++traffic_.messages;
  traffic_.bytes += static_cast<int64_t>(bytes.size());
  return transport_->Post(to, std::move(bytes));
}

absl::Status Mailbox::Fetch() {
  const std::lock_guard lock(mutex_);
  COHORT_RETURN_IF_ERROR(Usable());
  while (true) {
    COHORT_ASSIGN_OR_RETURN(const std::optional<Transport::Message> message, transport_->Poll());
    if (!message) return absl::OkStatus();
    ++traffic_.messages;
    traffic_.bytes += static_cast<int64_t>(message->bytes.size());
    Sort(Decode(*message));
  }
}

std::vector<Letter> Mailbox::Take(const MeetingKey& key) {
  const std::lock_guard lock(mutex_);
  const auto box = boxes_.find(key);
  return box == boxes_.end() ? std::vector<Letter>() : std::exchange(box->second, {});
}

bool Mailbox::IsOver(const MeetingKey& key) const {
  const std::lock_guard lock(mutex_);
  const auto box = boxes_.find(key);
  return box != boxes_.end() && HoldsEnd(box->second);
}

std::vector<Letter> Mailbox::Waiting() const {
  const std::lock_guard lock(mutex_);
  std::vector<Letter> waiting;
  for (const auto& [key, box] : boxes_) {
    if (HoldsEnd(box)) continue;
    for (const Letter& letter : box) {
      if (!letter.call.empty()) waiting.push_back(letter);
    }
  }
  return waiting;
}

void Mailbox::CountRound() {
  const std::lock_guard lock(mutex_);
  ++traffic_.rounds;
}

Registry::Traffic Mailbox::traffic() const {
  const std::lock_guard lock(mutex_);
  return traffic_;
}

void Mailbox::Shut() {
  const std::lock_guard lock(mutex_);
  transport_.reset();
}

}  // namespace cohort::internal
