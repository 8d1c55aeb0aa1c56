#include <dlfcn.h>
#include <pthread.h>

#include <set>

#include "absl/time/clock.h"
#include "tests/pg/parts.h"

namespace {

std::atomic<bool> no_threads = false;

}  // namespace

// Takes the C library's place in this program, so that a test can run out of threads.
extern "C" int pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                              void* (*run)(void*), void* argument) noexcept {
  static const auto real =
      reinterpret_cast<decltype(&pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"));
  return no_threads ? EAGAIN : real(thread, attributes, run, argument);
}

namespace cohort::internal {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class LoggingCommunicator : public test::Shell {
 public:
  explicit LoggingCommunicator(Log& log)
      : Shell({.name = "comm", .site = "", .members = Members::Range(0, 1)}, false), log_(log) {}

  bool needs_finalize() const override { return true; }
  absl::Status Finalize() override { return Did("finalize", finalize_gives); }
  absl::Status Release(bool /*forced*/) override { return Did("destroy"); }
  absl::Status Abort(const Signal& may_free) override {
    stopped.Notify();
    may_free.WaitPast(0);
    return Did("free");
  }

  absl::Status finalize_gives;
  Signal stopped;

 private:
  absl::Status Did(const char* what, absl::Status status = absl::OkStatus()) {
    log_.Add(what);
    return status;
  }

  Log& log_;
};

class TeardownTest : public testing::Test {
 protected:
  void TearDown() override { no_threads = false; }

  void Add(const std::string& name, ReleasePolicy policy, const Task& also = nullptr) {
    EXPECT_OK(parts_.ledger->Enrol(std::make_shared<Thing>(name, policy, [=, this] {
      absl::Status status = also ? also() : absl::OkStatus();
      log_.Add(name);
      return status;
    })));
  }

  // One of each stage, enrolled out of order.
  void AddOneOfEach() {
    Add("handle", {});
    Add("memory", {.stage = ReleasePolicy::kMemory});
    Add("older", {.stage = ReleasePolicy::kDependent});
    EXPECT_OK(parts_.ledger->Enrol<Communicator>(communicator_));
    Add("newer", {.stage = ReleasePolicy::kDependent});
  }

  Report End(const absl::Status& forced = {}, absl::Duration timeout = absl::Minutes(1)) {
    return parts_.releaser.Run(*parts_.Begin(timeout),
                               {.claimed = parts_.ledger->ClaimAll(), .forced = forced});
  }

  Log log_;
  const std::shared_ptr<LoggingCommunicator> communicator_ =
      std::make_shared<LoggingCommunicator>(log_);
  test::MemoryNetwork network_{1, /*thread_safe=*/true};
  Parts parts_{network_.TransportOf(0)};
};

TEST_F(TeardownTest, InGoodOrderItGoesByStageAndNewestFirst) {
  AddOneOfEach();
  const Report report = End();
  EXPECT_THAT(log_.Take(),
              ElementsAre("newer", "older", "finalize", "destroy", "memory", "handle"));
  EXPECT_OK(report.forced);
  EXPECT_EQ(report.Count("thing", Report::kReleased), 4);
  EXPECT_THAT(parts_.ledger->Inventory(), IsEmpty());
}

TEST_F(TeardownTest, ByForceWhatKernelsUseGoesAfterTheyStopAndBeforeTheFree) {
  AddOneOfEach();
  Add("buffer", {.stage = ReleasePolicy::kDependent, .used_by_kernels = true}, [&] {
    EXPECT_TRUE(communicator_->stopped.WaitPast(0, Now() + absl::Seconds(1)));
    return absl::OkStatus();
  });
  const Report report = End(absl::AbortedError("a test"));
  EXPECT_THAT(log_.Take(), ElementsAre("newer", "older", "buffer", "free", "memory", "handle"));
  EXPECT_EQ(report.Count("thing", Report::kAborted), 5);
}

TEST_F(TeardownTest, AFailedFinalizeTurnsItIntoAnAbortThatTakesWhatWasSpared) {
  AddOneOfEach();
  const Resources claimed = parts_.ledger->ClaimAll();
  Add("spared", {});
  communicator_->finalize_gives = absl::InternalError("no");
  const Report report = parts_.releaser.Run(
      *parts_.Begin(), {.claimed = claimed, .spared = AsResources(parts_.ledger->Live<Thing>())});
  EXPECT_THAT(log_.Take(),
              ElementsAre("newer", "older", "finalize", "free", "memory", "spared", "handle"));
  EXPECT_TRUE(absl::IsInternal(report.forced));
  EXPECT_TRUE(report.clean());
}

TEST_F(TeardownTest, OnlyACallsFirstAbortGetsTimeBeyondItsDeadline) {
  const Deadline passed(Now() - absl::Minutes(1), absl::Seconds(1));
  const auto call = parts_.gate.Begin("a test", passed, Call::kAbort).value();
  AddOneOfEach();
  const Instant began = Now();
  const Report first = parts_.releaser.Run(
      *call, {.claimed = parts_.ledger->ClaimAll(), .forced = absl::AbortedError("a test")});
  const Instant granted = call->abort_deadline();
  EXPECT_EQ(first.Count("thing", Report::kAborted), 4);
  EXPECT_GE(granted - began, timing::kShortestAbort);
  absl::SleepFor(absl::Milliseconds(1));
  EXPECT_EQ(call->BeginAbort(), granted);
}

TEST_F(TeardownTest, ThePolicyDecidesWhatAFailedReleaseLeaves) {
  const Task fail = [] { return absl::InternalError("no"); };
  Add("callback", {.stage = ReleasePolicy::kDependent, .gone_after_error = true}, fail);
  Add("memory", {.stage = ReleasePolicy::kMemory, .repeatable = true}, fail);
  EXPECT_FALSE(End().error.ok());
  End();
  EXPECT_THAT(log_.Take(), ElementsAre("callback", "memory"));
  ASSERT_EQ(parts_.ledger->Inventory().size(), 1);
  EXPECT_EQ(parts_.ledger->Inventory()[0].name, "memory");
}

TEST_F(TeardownTest, WhatFoundNoMemoryIsTriedAgainOnlyIfItIsRepeatable) {
  bool short_of_memory = true;
  const Task release = [&] {
    return short_of_memory ? absl::ResourceExhaustedError("out of memory") : absl::OkStatus();
  };
  Add("once", {.stage = ReleasePolicy::kMemory}, release);
  Add("again", {.stage = ReleasePolicy::kMemory, .repeatable = true}, release);
  EXPECT_EQ(End().Count("thing", Report::kStranded), 2);
  log_.Take();
  short_of_memory = false;
  EXPECT_EQ(End().Count("thing", Report::kAborted), 1);
  EXPECT_THAT(log_.Take(), ElementsAre("again"));
}

TEST_F(TeardownTest, WhatFoundNoThreadIsReleasedByTheNextTeardownOfEitherKind) {
  for (const absl::Status& next : {absl::OkStatus(), absl::AbortedError("a test")}) {
    Add("memory", {.stage = ReleasePolicy::kMemory});
    EXPECT_OK(parts_.ledger->Enrol<Communicator>(std::make_shared<LoggingCommunicator>(log_)));
    Add("dependent", {.stage = ReleasePolicy::kDependent});
    no_threads = true;
    const Report starved = End({}, absl::Milliseconds(100));
    no_threads = false;
    EXPECT_THAT(starved.forced.message(), HasSubstr("cannot start a thread"));
    EXPECT_EQ(starved.Count("thing", Report::kStranded), 2);
    EXPECT_EQ(starved.Count("communicator", Report::kStranded), 1);
    EXPECT_THAT(log_.Take(), IsEmpty());

    const Report later = End(next);
    EXPECT_THAT(log_.Take(), ElementsAre("dependent", "free", "memory"));
    EXPECT_EQ(later.items.size(), 3);
    EXPECT_TRUE(later.clean()) << later.ToString();
    EXPECT_THAT(parts_.ledger->Inventory(), IsEmpty());
  }
}

TEST_F(TeardownTest, ABackgroundTeardownEndsHandlesAtOnceAndFreesLater) {
  Signal go;
  Add("handle", {});
  Add("memory", {.stage = ReleasePolicy::kMemory}, [&] {
    go.WaitPast(0);
    return absl::OkStatus();
  });
  const std::shared_future<Report> report =
      parts_.releaser.RunInBackground(*parts_.Begin(), {.claimed = parts_.ledger->ClaimAll()});
  EXPECT_THAT(log_.Take(), ElementsAre("handle"));
  EXPECT_EQ(parts_.ledger->Inventory().at(0).outcome, Report::kReleasing);
  go.Notify();
  EXPECT_EQ(report.get().Count("thing", Report::kReleased), 2);
  parts_.releaser.JoinBackground(Instant::Never());
}

// Workers are replaced only when they stall, so many short releases share them.
TEST_F(TeardownTest, ManyReleasesShareThreads) {
  constexpr int kThings = 2000;
  for (int i = 0; i < kThings; ++i) {
    Add("memory", {.stage = ReleasePolicy::kMemory}, [&] {
      log_.Add(std::to_string(gettid()));
      return absl::OkStatus();
    });
  }
  EXPECT_EQ(End().Count("thing", Report::kReleased), kThings);
  const std::vector<std::string> lines = log_.Take();
  EXPECT_LT(std::set(lines.begin(), lines.end()).size(), kThings / 2);
}

}  // namespace
}  // namespace cohort::internal
