#include "base/worker_pool.h"

#include <gtest/gtest.h>
#include <pthread.h>

#include <atomic>
#include <cerrno>
#include <vector>

#include "base/deadline.h"

static std::atomic<bool> refuse_threads = false;

// The linker's --wrap gives these their names.
extern "C" decltype(pthread_create) RealCreate __asm__("__real_pthread_create");
extern "C" decltype(pthread_create) WrappedCreate __asm__("__wrap_pthread_create");

int WrappedCreate(pthread_t* thread, const pthread_attr_t* attributes, void* (*main)(void*),
                  void* argument) noexcept {
  return refuse_threads ? EAGAIN : RealCreate(thread, attributes, main, argument);
}

namespace cohort::internal {
namespace {

using Works = std::vector<std::shared_ptr<Work>>;

Instant Later() { return Now() + absl::Seconds(60); }

// Counts the threads that have called Enter, until each has ended.
struct ThreadCount {
  static absl::Status Enter() {
    thread_local const ThreadCount counted;
    return absl::OkStatus();
  }
  ThreadCount() {
    ++made;
    ++alive;
  }
  ~ThreadCount() { --alive; }

  static inline std::atomic<int> made = 0;
  static inline std::atomic<int> alive = 0;
};

std::function<absl::Status()> WaitingFor(const std::shared_ptr<Signal>& signal) {
  return [signal] {
    signal->WaitPast(0);
    return absl::OkStatus();
  };
}

TEST(WorkerPool, GivesTheStatusAndDropsCapturesBeforeWorkIsDone) {
  const auto capture = std::make_shared<int>();
  const auto work = WorkerPool().Start("failing", [capture] { return absl::AbortedError("no"); });
  ASSERT_TRUE(work->Wait(Later()));
  EXPECT_EQ(work->status(), absl::AbortedError("no"));
  EXPECT_EQ(capture.use_count(), 1);
}

TEST(WorkerPool, StacksHoldSixteenMegabytes) {
  size_t bytes = 0;
  const auto work = WorkerPool().Start("measuring", [&] {
    pthread_attr_t attributes;
    pthread_getattr_np(pthread_self(), &attributes);
    pthread_attr_getstacksize(&attributes, &bytes);
    pthread_attr_destroy(&attributes);
    return absl::OkStatus();
  });
  ASSERT_TRUE(work->Wait(Later()));
  EXPECT_GE(bytes, size_t{16} << 20);
}

TEST(WorkerPool, ExceedsItsBoundOnlyForStallsAndLeavesNoThread) {
  constexpr int kBound = 2;
  WorkerPool pool(std::make_shared<Signal>(), kBound);
  for (int cycle = 0; cycle < 3; ++cycle) {
    const int before = ThreadCount::made;
    const Instant began = Now();
    {
      const WorkerPool::Hold hold(pool);
      Works works(2000);
      for (auto& work : works) work = pool.Start("counting", ThreadCount::Enter);
      for (const auto& work : works) ASSERT_TRUE(work->Wait(Later()));
      EXPECT_GT(ThreadCount::alive, 0);
    }
    EXPECT_LE(ThreadCount::made - before, kBound * (1 + (Now() - began) / timing::kWorkerStall));
    EXPECT_EQ(ThreadCount::alive, 0);
  }
}

TEST(WorkerPool, WithoutAHoldTheThreadEndsWithTheHandle) {
  WorkerPool pool;
  EXPECT_TRUE(pool.Start("counting", ThreadCount::Enter)->Wait(Later()));
  EXPECT_EQ(ThreadCount::alive, 0);
}

TEST(WorkerPool, WorkThatWaitsForWorkBehindItEnds) {
  WorkerPool pool(std::make_shared<Signal>(), 2);
  const auto last_ran = std::make_shared<Signal>();
  Works works(7);
  for (auto& work : works) work = pool.Start("waiting", WaitingFor(last_ran));
  works.push_back(pool.Start("the last", [last_ran] {
    last_ran->Notify();
    return absl::OkStatus();
  }));
  for (const auto& work : works) EXPECT_TRUE(work->Wait(Later()));
}

TEST(WorkerPool, WorkAtOnceHasAThreadWhateverTheBound) {
  WorkerPool pool(std::make_shared<Signal>(), 1);
  const auto go = std::make_shared<Signal>();
  Works works(8);
  for (auto& work : works) work = pool.Start("waiting", WaitingFor(go), WorkerPool::kAtOnce);
  for (const auto& work : works) EXPECT_FALSE(work->Withdraw());
  EXPECT_FALSE(works[0]->Wait(Now() + absl::Milliseconds(1)));
  go->Notify();
  for (const auto& work : works) EXPECT_TRUE(work->Wait(Later()));
}

TEST(WorkerPool, WorkWaitsOutAShortageOfThreads) {
  refuse_threads = true;
  WorkerPool pool;
  const auto waits = pool.Start("waiting", absl::OkStatus);
  const auto withdrawn = pool.Start("withdrawn", absl::OkStatus);
  EXPECT_FALSE(waits->Wait(Now() + absl::Milliseconds(20)));
  EXPECT_TRUE(absl::IsResourceExhausted(pool.shortage()));
  EXPECT_TRUE(withdrawn->Withdraw());
  EXPECT_EQ(withdrawn->status(), pool.shortage());
  EXPECT_TRUE(pool.Start("here", absl::OkStatus, WorkerPool::kOnThisThread)->done());

  refuse_threads = false;
  ASSERT_TRUE(waits->Wait(Later()));
  EXPECT_TRUE(waits->status().ok());
  EXPECT_TRUE(pool.shortage().ok());
}

}  // namespace
}  // namespace cohort::internal
