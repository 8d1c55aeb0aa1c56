#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "base/clock.h"
#include "base/mutex.h"

namespace cohort::internal {

class Work;

// Threads for calls that may block for ever, so that the caller's deadline holds. Thread-safe.
//
// The bound limits how much work is *getting on* at once. Work that has run for
// timing::kWorkerStall may be waiting for a peer, or for work behind it in the queue, so its worker
// stops counting and is replaced. That is why the bound cannot deadlock anything. The pool has no
// thread of its own for this: replacements start whenever someone asks whether any work is done.
//
// When the system has no thread to give, work waits for a worker, or for a later try.
//
// Idle workers stay only while a Hold lives. So once all work is done, and its handles and all
// holds are gone, every thread has been joined. A stuck worker outlives the pool, and ends itself.
class WorkerPool {
 public:
  // NCCL's graph search overflows 2 MB, which is glibc's default under `ulimit -s unlimited`.
  static constexpr size_t kStackBytes = size_t{16} << 20;
  static constexpr int kDefaultBound = 32;

  class Shared;

  // Keeps idle workers for the next work, as for the length of one call.
  class Hold {
   public:
    explicit Hold(WorkerPool& pool);
    ~Hold();
    Hold(const Hold&) = delete;
    Hold& operator=(const Hold&) = delete;

   private:
    const std::shared_ptr<Shared> pool_;
  };

  enum Where {
    kInTurn,  // In order, within the bound.
    kAtOnce,  // Ahead of the queue and beyond the bound, for work that is no use one at a time.
    kOnThisThread,
  };

  // `finished` is notified at each work's end, by when its captures have been dropped.
  explicit WorkerPool(std::shared_ptr<Signal> finished = std::make_shared<Signal>(),
                      int bound = kDefaultBound);

  // The function must own all that it touches. `what` names it in reports.
  std::shared_ptr<Work> Start(std::string what, std::function<absl::Status()> function,
                              Where where = kInTurn);

  // Not OK while work waits because the system has refused a thread.
  absl::Status shortage() const;

 private:
  const std::shared_ptr<Shared> shared_;
};

// A handle on work that has been given to a pool. Dropping it does not stop the work.
class Work {
 public:
  struct State;

  Work(std::string what, std::shared_ptr<WorkerPool::Shared> pool, std::shared_ptr<State> state);
  ~Work();
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;

  const std::string& what() const { return what_; }
  bool is_this_thread() const;
  bool done() const;
  // False if `until` came first.
  bool Wait(Instant until) const;
  // If no thread has taken the work yet, ends it unrun with ResourceExhausted, and returns true.
  bool Withdraw();
  // Only once done.
  const absl::Status& status() const;

 private:
  const std::string what_;
  const std::shared_ptr<WorkerPool::Shared> pool_;
  const std::shared_ptr<State> state_;
};

}  // namespace cohort::internal
