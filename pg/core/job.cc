#include "pg/core/job.h"

#include <algorithm>
#include <atomic>
#include <system_error>

#include "pg/core/errors.h"

namespace cohort::internal {

void Signal::Notify() {
  const std::lock_guard lock(mutex_);
  ++count_;
  changed_.notify_all();
}

uint64_t Signal::count() const {
  const std::lock_guard lock(mutex_);
  return count_;
}

bool Signal::WaitPast(uint64_t count, absl::Time until) const {
  std::unique_lock lock(mutex_);
  while (count_ == count) {
    const absl::Duration left = until - absl::Now();
    if (left <= absl::ZeroDuration()) return false;
    changed_.wait_for(lock, absl::ToChronoNanoseconds(std::min(left, absl::Hours(1))));
  }
  return true;
}

void Backoff::Pause() {
  const absl::Duration spent = absl::Now() - start_;
  if (spent < absl::Microseconds(500)) {
    std::this_thread::yield();
  } else {
    absl::SleepFor(std::min(spent / 16, absl::Milliseconds(2)));
  }
}

struct Job::State {
  void Run() {
    status = CatchingExceptions(work);
    Finish();
  }

  void Finish() {
    work = nullptr;
    done = true;
    finished->Notify();
  }

  std::function<absl::Status()> work;
  std::shared_ptr<Signal> finished;
  absl::Status status;
  std::atomic<bool> done = false;
};

Job::Job(std::string what, std::function<absl::Status()> work, std::shared_ptr<Signal> finished,
         Where where)
    : what_(std::move(what)), state_(std::make_shared<State>()) {
  state_->work = std::move(work);
  state_->finished = std::move(finished);
  if (where == kOnThisThread) {
    state_->Run();
    return;
  }
  try {
    thread_ = std::thread([state = state_] { state->Run(); });
  } catch (const std::system_error& error) {
    state_->status = absl::ResourceExhaustedError(absl::StrCat(
        "cannot start a thread (", error.what(), "); raise the limit that ulimit -u shows"));
    state_->Finish();
  }
}

Job::~Job() {
  if (!thread_.joinable()) return;
  done() ? thread_.join() : thread_.detach();
}

bool Job::done() const { return state_->done; }

bool Job::Wait(absl::Time until) const {
  while (true) {
    const uint64_t seen = state_->finished->count();
    if (done()) return true;
    if (!state_->finished->WaitPast(seen, until)) return done();
  }
}

const absl::Status& Job::status() const { return state_->status; }

}  // namespace cohort::internal
