#include "tests/coordination/network.h"

#include <algorithm>

#include "base/wire.h"
#include "pg/coordination/mailbox.h"

namespace cohort::test {

Network::Network(const Scenario& scenario) : scenario(scenario), random(~scenario.seed) {
  for (int rank = 0; rank < scenario.size; ++rank) {
    links.push_back(std::make_shared<Link>(*this, rank));
  }
}

void Network::Deliver(int from, int to, std::string bytes) {
  Instant visible =
      now + Random(scenario.seed + (uint64_t{1} << 32) * from + to).UpTo(scenario.delay);
  if ((from < partition_at_rank) != (to < partition_at_rank)) {
    visible = std::max(visible, partition_until);
  }
  digest = internal::StableHash(digest + visible.nanos() + to, bytes);
  if (log != nullptr) {
    constexpr const char* kTypes[] = {"up",   "down",   "alarm",     "ask",  "here", "elsewhere",
                                      "over", "passed", "cut short", "ping", "pong", "news"};
    const internal::Message message = internal::Message::Decode({from, bytes});
    *log << now - Instant() << "   " << from << " to " << to << ": " << kTypes[message.type]
         << " in " << message.key.channel % 1000 << "." << message.key.sequence << "\n";
  }
  links[to]->Accept(visible, {from, std::move(bytes)});
  if (scenario.store_call[to] == absl::ZeroDuration()) on_arrival(to, visible);
  on_sent(from);
}

Link::Link(Network& network, int rank)
    : network_(network),
      rank_(rank),
      call_(network.scenario.store_call[rank]),
      has_store_(call_ > absl::ZeroDuration()) {}

absl::Status Link::Post(int to, std::string bytes) {
  if (severed_) return absl::OkStatus();
  if (has_store_) {
    outbox_.emplace_back(to, std::move(bytes));
  } else {
    network_.Deliver(rank_, to, std::move(bytes));
  }
  return absl::OkStatus();
}

void Link::Read(Instant visible, std::deque<Packet>& into) {
  for (auto& [when, packet] : stored_) {
    if (when <= visible) into.push_back(std::move(packet));
  }
  std::erase_if(stored_, [&](const auto& entry) { return entry.first <= visible; });
}

absl::StatusOr<std::optional<Link::Packet>> Link::Poll() {
  if (!has_store_ && found_.empty()) Read(network_.now, found_);
  if (found_.empty()) return std::nullopt;
  Packet packet = std::move(found_.front());
  found_.pop_front();
  return packet;
}

Link::Pace Link::pace() {
  if (!has_store_ || boasts_) return {.looks = ++looks_taken_};
  return {looks_taken_, static_cast<int>(outbox_.size()), call_,
          network_.now < blocked_until_ ? network_.now - blocked_since_ : absl::ZeroDuration()};
}

void Link::Hurry() {
  if (std::ssize(outbox_) <= hurried_) return;
  std::rotate(outbox_.begin() + hurried_++, outbox_.end() - 1, outbox_.end());
}

void Link::Block(Instant until) {
  if (network_.now >= blocked_until_) blocked_since_ = network_.now;
  blocked_until_ = std::max(blocked_until_, until);
}

void Link::Begin(Task task, int64_t calls) {
  task_ = task;
  task_ends_ = network_.now + calls * (call_ - network_.random.UpTo(call_ / 8));
}

Instant Link::next_event(bool polled) const {
  if (!has_store_ || severed_) return Instant::Never();
  if (task_ != kIdle) return std::max(task_ends_, blocked_until_);
  if (!outbox_.empty() || unswept_ > 0) return std::max(network_.now, blocked_until_);
  return polled ? std::max({network_.now, next_look_, blocked_until_}) : Instant::Never();
}

bool Link::Advance(bool polled) {
  const Instant now = network_.now;
  if (now < next_event(polled)) return false;
  const Task ended = std::exchange(task_, kIdle);
  if (ended == kSend) {
    auto [to, bytes] = std::move(outbox_.front());
    outbox_.pop_front();
    hurried_ = std::max<int64_t>(hurried_ - 1, 1);
    ++sent_in_a_row_;
    last_news_ = next_look_ = now;
    network_.Deliver(rank_, to, std::move(bytes));
  } else if (ended == kLook) {
    if (!reading_.empty()) last_news_ = now;
    unswept_ += std::ssize(reading_);
    std::ranges::move(reading_, std::back_inserter(found_));
    reading_.clear();
    ++looks_taken_;
    sent_in_a_row_ = 0;
    // It slows down sooner than the store bootstrap does, which saves steps.
    next_look_ = now + std::clamp(now - last_news_, absl::Milliseconds(2), absl::Milliseconds(50));
  }
  if (ended == kSend || ended == kLook) return true;  // The rank steps before the next call begins.
  const bool look = polled && now >= next_look_;
  if (!outbox_.empty() && (!look || sent_in_a_row_ < 4)) {
    Begin(kSend, 2);
  } else if (unswept_ > (look ? 64 : 0)) {
    --unswept_;
    Begin(kSweep, 1);
  } else if (look) {
    Read(now, reading_);
    Begin(kLook, 1 + std::ssize(reading_));
  }
  return false;
}

}  // namespace cohort::test
