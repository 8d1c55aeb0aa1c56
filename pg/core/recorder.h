#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "pg/core/operation.h"
#include "topology/members.h"

namespace cohort::internal {

// The last few operations on one communicator. Thread-safe, and readable while a call is stuck.
class History {
 public:
  History(uint64_t id, std::string name, Members members)
      : id_(id), name_(std::move(name)), members_(std::move(members)) {}

  // Allocates only at the first transfer with each peer.
  void Add(const Operation& operation, int64_t unix_nanos);
  // Such as `all-reduce 12 (1024 elements) on "tp"`.
  std::string DescribeLast() const;
  void MarkFailed(const absl::Status& why);

 private:
  friend class Recorder;

  struct Entry {
    Operation::Kind kind;
    DataType type;
    size_t count;
    int64_t collective;  // Its number among the collectives, from 1; 0 for transfers.
    int64_t unix_nanos;
  };
  struct Transfers {
    int64_t sent = 0;
    int64_t received = 0;
  };

  void Count(const Transfer& transfer);

  const uint64_t id_;
  const std::string name_;
  const Members members_;
  mutable std::mutex mutex_;
  int64_t operations_ = 0;
  int64_t collectives_ = 0;
  std::array<Entry, 16> recent_ = {};
  std::map<int, Transfers> transfers_;  // By the peer's place.
  std::string failure_;
};

// A bounded record of lifecycle calls, their phases and communicators' histories. Thread-safe.
class Recorder {
 public:
  // Records a stretch of time on this thread.
  class Span {
   public:
    Span(Recorder& recorder, std::string_view name);
    ~Span();
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;

    void SetMeeting(uint64_t id, const Members& members);
    void SetOutcome(const absl::Status& status);

   private:
    Recorder& recorder_;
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
    absl::Time begin;
    absl::Time end;  // In the infinite future while it lasts.
    int thread;
    uint64_t meeting;
    Members members;
  };

  // Null once overwritten.
  Event* Find(int64_t number);
  std::vector<Event> RecentEvents() const;

  mutable std::mutex mutex_;
  std::vector<Event> events_ = std::vector<Event>(512);
  int64_t next_ = 0;
  std::vector<std::weak_ptr<History>> histories_;
  std::deque<std::shared_ptr<History>> failed_;
};

}  // namespace cohort::internal
