#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "absl/time/clock.h"

namespace cohort::internal {

// Wakes waiters. Read the count, check the condition, then wait past that count.
class Signal {
 public:
  void Notify();
  uint64_t count() const;
  // False if `until` came first.
  bool WaitPast(uint64_t count, absl::Time until = absl::InfiniteFuture()) const;

 private:
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  uint64_t count_ = 0;
};

// Paces a poll of something that cannot wake us, such as MPI or a CUDA event. It yields at first,
// then sleeps a small share of the time spent so far, so it adds little delay and little load.
class Backoff {
 public:
  void Pause();

 private:
  absl::Time start_ = absl::Now();
};

// Work that may block for ever, on a thread of its own so that the caller's deadline holds. The
// work must own all that it touches.
class Job {
 public:
  enum Where { kOnWorker, kOnThisThread };

  // `finished` is notified at the end, by when the work's captures have been dropped.
  Job(std::string what, std::function<absl::Status()> work, std::shared_ptr<Signal> finished,
      Where where = kOnWorker);
  // Joins a finished thread, and lets an unfinished one go.
  ~Job();
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  const std::string& what() const { return what_; }
  bool is_this_thread() const { return thread_.get_id() == std::this_thread::get_id(); }
  bool done() const;
  bool Wait(absl::Time until) const;
  // Only once done.
  const absl::Status& status() const;

 private:
  struct State;

  const std::string what_;
  const std::shared_ptr<State> state_;
  std::thread thread_;
};

}  // namespace cohort::internal
