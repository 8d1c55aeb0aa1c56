// A network on a fake clock. Each rank's link behaves like MPI or, one call at a time, like the
// store bootstrap: two calls to send a packet, one to look into the inbox, and two for each packet
// that is found. Packets of one sender to one receiver keep their order, and no others do.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <ostream>
#include <vector>

#include "pg/coordination/transport.h"
#include "tests/coordination/scenario.h"

namespace cohort::test {

class Link;

struct Network {
  explicit Network(const Scenario& scenario);

  void Deliver(int from, int to, std::string bytes);

  const Scenario& scenario;
  Random random;
  Instant now;
  std::vector<std::shared_ptr<Link>> links;
  std::function<void(int rank)> on_sent = [](int) {};
  // Only without a store.
  std::function<void(int rank, Instant when)> on_arrival = [](int, Instant) {};
  std::ostream* log = nullptr;
  int partition_at_rank = 0;
  Instant partition_until;
  uint64_t digest = 0;  // Of every packet and its time.
};

class Link final : public internal::Transport {
 public:
  Link(Network& network, int rank);

  absl::Status Connect(Instant) override { return absl::OkStatus(); }
  int rank() const override { return rank_; }
  int size() const override { return network_.scenario.size - network_.scenario.joiners; }
  bool joins() const override { return rank_ >= size(); }
  absl::Status Post(int to, std::string bytes) override;
  absl::StatusOr<std::optional<Packet>> Poll() override;
  Pace pace() override;
  void Hurry() override;

  // Ends the store call that is due, and begins the next. True if that brought news.
  bool Advance(bool polled);
  // When Advance next has something to do.
  Instant next_event(bool polled) const;
  void Accept(Instant visible, Packet packet) { stored_.emplace_back(visible, std::move(packet)); }
  // Holds all store calls.
  void Block(Instant until);
  // Nothing leaves any more.
  void Sever() { severed_ = true; }
  // Makes all that was ever sent to it arrive now.
  void Drain() { Read(Instant::Never(), found_); }
  // A planted bug: it reports looks that it has not taken.
  void Boast() { boasts_ = true; }

 private:
  enum Task { kIdle, kSend, kLook, kSweep };

  void Read(Instant visible, std::deque<Packet>& into);
  void Begin(Task task, int64_t calls);

  Network& network_;
  const int rank_;
  const absl::Duration call_;
  const bool has_store_;
  std::vector<std::pair<Instant, Packet>> stored_;
  std::deque<Packet> reading_;
  std::deque<Packet> found_;
  std::deque<std::pair<int, std::string>> outbox_;
  Task task_ = kIdle;
  Instant task_ends_;
  Instant blocked_since_;
  Instant blocked_until_;
  Instant last_news_;
  Instant next_look_;
  int64_t looks_taken_ = 0;
  int64_t unswept_ = 0;
  int sent_in_a_row_ = 0;
  int64_t hurried_ = 1;
  bool severed_ = false;
  bool boasts_ = false;
};

}  // namespace cohort::test
