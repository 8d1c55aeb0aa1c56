#include "base/worker_pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/deadline.h"
#include "base/status.h"

namespace cohort::internal {

struct Work::State {
  void Run() {
    thread = std::this_thread::get_id();
    status = CatchingExceptions(function);
    function = nullptr;
    thread = std::thread::id();
  }

  std::function<absl::Status()> function;
  bool at_once = false;
  absl::Status status;
  std::atomic<std::thread::id> thread;
  std::atomic<bool> done = false;
};

// What the pool, its handles and its workers share.
class WorkerPool::Shared : public std::enable_shared_from_this<Shared> {
 public:
  using Task = std::shared_ptr<Work::State>;

  Shared(std::shared_ptr<Signal> finished, int bound)
      : finished_(std::move(finished)), bound_(bound) {}

  // Only workers whose handles were dropped early are left, and this may be one of them.
  ~Shared() {
    for (const pthread_t thread : retired_) pthread_detach(thread);
  }

  const Signal& finished() const { return *finished_; }

  void Finish(Work::State& task) {
    task.done = true;
    finished_->Notify();
  }

  void Submit(Task task) {
    const MutexLock lock(mutex_);
    const auto place =
        task->at_once ? std::ranges::find(queue_, false, &Work::State::at_once) : queue_.end();
    queue_.insert(place, std::move(task));
    Dispatch();
  }

  // Starts what a stall or the end of a shortage allows. Returns whether work still waits.
  bool Tend() {
    if (!backlog_ || Now().nanos() < next_try_) return backlog_;
    const MutexLock lock(mutex_);
    Dispatch();
    return backlog_;
  }

  bool Withdraw(const Task& task) {
    const MutexLock lock(mutex_);
    if (std::erase(queue_, task) == 0) return false;
    task->status = shortage_.ok() ? absl::ResourceExhaustedError("no worker was free") : shortage_;
    Dispatch();
    return true;
  }

  absl::Status shortage() const {
    const MutexLock lock(mutex_);
    return shortage_;
  }

  void AddHold() {
    const MutexLock lock(mutex_);
    ++holds_;
  }

  void DropHold() {
    const MutexLock lock(mutex_);
    if (--holds_ > 0) return;
    for (const auto& worker : std::exchange(idle_, {})) Retire(*worker);
  }

  // A second caller waits for the first, so that each finds all retired threads gone.
  void JoinRetired() ABSL_LOCKS_EXCLUDED(mutex_) {
    const MutexLock joining(join_mutex_);
    std::vector<pthread_t> threads;
    {
      const MutexLock lock(mutex_);
      threads.swap(retired_);
    }
    for (const pthread_t thread : threads) pthread_join(thread, nullptr);
  }

 private:
  // Guarded by the pool's mutex, but for `pool`.
  struct Worker {
    std::shared_ptr<Shared> pool;
    pthread_t thread = {};
    Task task;
    bool retired = false;
    CondVar woken;
  };

  static void* Main(void* argument) {
    const std::unique_ptr<Worker> worker(static_cast<Worker*>(argument));
    Shared& pool = *worker->pool;
    while (const Task task = pool.Next(*worker)) {
      task->Run();
      pool.Rest(*worker);  // First, so that whoever sees the work done can join this thread.
      pool.Finish(*task);
    }
    return nullptr;
  }

  Task Next(Worker& worker) {
    const MutexLock lock(mutex_);
    while (worker.task == nullptr && !worker.retired) worker.woken.Wait(mutex_);
    return std::move(worker.task);
  }

  void Rest(Worker& worker) {
    const MutexLock lock(mutex_);
    std::erase_if(counted_, [&](const auto& entry) { return entry.second == &worker; });
    idle_.push_back(&worker);
    Dispatch();
    if (holds_ > 0 || worker.task != nullptr) return;
    idle_.pop_back();
    Retire(worker);
  }

  void Retire(Worker& worker) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    worker.retired = true;
    retired_.push_back(worker.thread);
    worker.woken.NotifyAll();
  }

  void Dispatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const Instant now = Now();
    const Instant stalled = now - timing::kWorkerStall;
    while (!counted_.empty() && counted_.front().first <= stalled) counted_.pop_front();
    shortage_ = absl::OkStatus();
    while (!queue_.empty() && (queue_.front()->at_once || std::ssize(counted_) < bound_)) {
      if (idle_.empty()) shortage_ = AddWorker();
      if (!shortage_.ok()) break;
      Worker& worker = *idle_.back();
      idle_.pop_back();
      worker.task = std::move(queue_.front());
      queue_.pop_front();
      if (!worker.task->at_once) counted_.emplace_back(now, &worker);
      worker.woken.NotifyAll();
    }
    backlog_ = !queue_.empty();
    next_try_ = (now + timing::kWorkerStall / 4).nanos();
  }

  absl::Status AddWorker() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    // Gives back the stacks of those that have ended.
    std::erase_if(retired_, [](pthread_t thread) { return !pthread_tryjoin_np(thread, nullptr); });
    auto worker = std::make_unique<Worker>();
    worker->pool = shared_from_this();
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, kStackBytes);
    const int error = pthread_create(&worker->thread, &attributes, Main, worker.get());
    pthread_attr_destroy(&attributes);
    if (error != 0) {
      return absl::ResourceExhaustedError(absl::StrCat("cannot start a thread (",
                                                       std::generic_category().message(error),
                                                       "); raise the limit that ulimit -u shows"));
    }
    idle_.push_back(worker.release());  // Its thread owns it.
    return absl::OkStatus();
  }

  const std::shared_ptr<Signal> finished_;
  const int bound_;
  std::atomic<bool> backlog_ = false;
  std::atomic<int64_t> next_try_ = 0;

  Mutex join_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  mutable Mutex mutex_;
  std::deque<Task> queue_ ABSL_GUARDED_BY(mutex_);
  // The workers that count against the bound, and since when. Oldest first.
  std::deque<std::pair<Instant, const Worker*>> counted_ ABSL_GUARDED_BY(mutex_);
  std::vector<Worker*> idle_ ABSL_GUARDED_BY(mutex_);
  std::vector<pthread_t> retired_ ABSL_GUARDED_BY(mutex_);
  int holds_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status shortage_ ABSL_GUARDED_BY(mutex_);
};

WorkerPool::WorkerPool(std::shared_ptr<Signal> finished, int bound)
    : shared_(std::make_shared<Shared>(std::move(finished), bound)) {}

std::shared_ptr<Work> WorkerPool::Start(std::string what, std::function<absl::Status()> function,
                                        Where where) {
  const auto state = std::make_shared<Work::State>();
  state->function = std::move(function);
  state->at_once = where == kAtOnce;
  auto work = std::make_shared<Work>(std::move(what), shared_, state);
  if (where == kOnThisThread) {
    state->Run();
    shared_->Finish(*state);
  } else {
    shared_->Submit(state);
  }
  return work;
}

absl::Status WorkerPool::shortage() const { return shared_->shortage(); }

WorkerPool::Hold::Hold(WorkerPool& pool) : pool_(pool.shared_) { pool_->AddHold(); }

WorkerPool::Hold::~Hold() {
  pool_->DropHold();
  pool_->JoinRetired();
}

Work::Work(std::string what, std::shared_ptr<WorkerPool::Shared> pool, std::shared_ptr<State> state)
    : what_(std::move(what)), pool_(std::move(pool)), state_(std::move(state)) {}

Work::~Work() { pool_->JoinRetired(); }

bool Work::is_this_thread() const { return state_->thread == std::this_thread::get_id(); }

bool Work::done() const {
  if (!state_->done) pool_->Tend();
  return state_->done;
}

bool Work::Wait(Instant until) const {
  while (true) {
    const uint64_t seen = pool_->finished().count();
    if (state_->done) return true;
    const Instant now = Now();
    // Work that is queued later may be what this waits for, so the wait is never long.
    const absl::Duration pause = pool_->Tend() ? timing::kWorkerStall / 4 : timing::kInFlight;
    if (now >= until) return state_->done;
    pool_->finished().WaitPast(seen, std::min(until, now + pause));
  }
}

bool Work::Withdraw() {
  if (!pool_->Withdraw(state_)) return false;
  state_->function = nullptr;
  pool_->Finish(*state_);
  return true;
}

const absl::Status& Work::status() const { return state_->status; }

}  // namespace cohort::internal
