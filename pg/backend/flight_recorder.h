#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "base/mutex.h"
#include "pg/backend/operation.h"
#include "topology/members.h"

namespace cohort::internal {

// The last few operations on one communicator. Thread-safe, and readable while a call is stuck.
class History {
 public:
  // `order` is as in CommunicatorSpec.
  History(uint64_t id, std::string name, Members members, std::vector<int> order)
      : id_(id), name_(std::move(name)), members_(std::move(members)), order_(std::move(order)) {}

  // Allocates only at the first transfer with each peer.
  void Add(const Operation& operation, Instant began);
  // Such as `all-reduce 12 (1024 elements) on "tp"`.
  std::string DescribeLast() const;
  int64_t collectives() const;
  // This rank's sends less its receives.
  int64_t NetSends() const;
  void MarkFailed(const absl::Status& why);

 private:
  friend class FlightRecorder;

  struct Entry {
    Operation::Kind kind;
    DataType type;
    size_t count;
    int64_t collective;  // Its number among the collectives, from 1; 0 for transfers.
    Instant began;
  };
  struct Transfers {
    int64_t sent = 0;
    int64_t received = 0;
  };

  void Count(const Transfer& transfer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const uint64_t id_;
  const std::string name_;
  const Members members_;
  const std::vector<int> order_;
  mutable Mutex mutex_;
  int64_t operations_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t collectives_ ABSL_GUARDED_BY(mutex_) = 0;
  std::array<Entry, 16> recent_ ABSL_GUARDED_BY(mutex_) = {};
  std::map<int, Transfers> transfers_ ABSL_GUARDED_BY(mutex_);  // By the peer's place.
  std::string failure_ ABSL_GUARDED_BY(mutex_);
};

// A bounded record of lifecycle calls, their phases and communicators' histories. Thread-safe.
class FlightRecorder {
 public:
  // Records a stretch of time on this thread.
  class Span {
   public:
    Span(FlightRecorder& recorder, std::string_view name);
    ~Span();
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;

    void SetRendezvous(uint64_t id, const Members& members);
    void SetOutcome(const absl::Status& status);

   private:
    FlightRecorder& recorder_;
    int64_t number_;
  };

  // Recorded until the communicator is gone or, once passed to KeepFailed, for a while after.
  void Watch(const std::shared_ptr<History>& history);
  void KeepFailed(std::shared_ptr<History> history);

  std::string Dump(int rank, int size) const;
  std::string Trace(int rank) const;

 private:
  // Of fixed size, so that a record which is filling up does not look like a leak.
  struct Event {
    char name[72];
    char error[184];
    Instant begin;
    Instant end;  // In the infinite future while it lasts.
    int thread;
    uint64_t rendezvous;
    Members members;
  };

  // Null once overwritten.
  Event* Find(int64_t number) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<Event> RecentEvents() const;

  mutable Mutex mutex_;
  std::vector<Event> events_ ABSL_GUARDED_BY(mutex_) = std::vector<Event>(512);
  int64_t next_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<std::weak_ptr<History>> histories_ ABSL_GUARDED_BY(mutex_);
  size_t sweep_at_ ABSL_GUARDED_BY(mutex_) = 0;  // The size at which expired histories next go.
  std::deque<std::shared_ptr<History>> failed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace cohort::internal
