#include <gtest/gtest.h>

#include <stdexcept>
#include <thread>
#include <type_traits>

#include "absl/strings/cord.h"
#include "base/deadline.h"
#include "base/mutex.h"
#include "base/status.h"
#include "base/wire.h"

namespace cohort::internal {
namespace {

static_assert(!std::is_convertible_v<absl::Time, Instant>);
static_assert(!std::is_convertible_v<Instant, absl::Time>);

class FakeClock : public Clock {
 public:
  Instant Now() const override { return now_; }
  void SleepFor(absl::Duration duration) override { now_ = now_ + duration; }

 private:
  Instant now_;
};

TEST(Instant, ArithmeticSaturates) {
  const Instant start = Instant::FromNanos(5);
  EXPECT_EQ((start + absl::Seconds(1)) - start, absl::Seconds(1));
  EXPECT_EQ(start + absl::InfiniteDuration(), Instant::Never());
  EXPECT_EQ(start + absl::Hours(24 * 365 * 1000), Instant::Never());
  EXPECT_EQ(start - absl::InfiniteDuration(), Instant::LongAgo());
  EXPECT_EQ(Instant::Never() - absl::Seconds(1), Instant::Never());
  EXPECT_EQ(Instant::Never() - start, absl::InfiniteDuration());
  EXPECT_EQ(start - Instant::Never(), -absl::InfiniteDuration());
}

TEST(Backoff, SleepsASixteenthOfTheWaitAndAtMostTwoMilliseconds) {
  FakeClock clock;
  Backoff backoff(clock);
  clock.SleepFor(absl::Milliseconds(16));
  backoff.Pause();
  EXPECT_EQ(clock.Now() - Instant(), absl::Milliseconds(17));
  clock.SleepFor(absl::Milliseconds(983));
  backoff.Pause();
  EXPECT_EQ(clock.Now() - Instant(), absl::Milliseconds(1002));
}

TEST(Deadline, MomentsAreInOrderAndEndWithinTwoSeconds) {
  for (const absl::Duration timeout : {absl::Milliseconds(1), absl::Seconds(4), absl::Hours(1)}) {
    const Deadline deadline(Instant(), timeout);
    EXPECT_LT(deadline.began(), deadline.work());
    EXPECT_LT(deadline.work(), deadline.vote());
    EXPECT_EQ(deadline.vote(), Instant() + timeout);
    EXPECT_LT(deadline.vote(), deadline.roll_call());
    EXPECT_EQ(deadline.GiveUpFrom(deadline.roll_call()), deadline.roll_call());
    EXPECT_EQ(deadline.AbortFrom(deadline.roll_call()), deadline.abort());
    EXPECT_LT(deadline.abort(), deadline.vote() + absl::Seconds(2));
  }
}

TEST(Deadline, AnEndlessTimeoutStillBoundsAnAbort) {
  const Deadline deadline(Instant(), absl::InfiniteDuration());
  EXPECT_EQ(deadline.work(), Instant::Never());
  EXPECT_EQ(deadline.AbortFrom(Instant()), Instant() + timing::kLongestAbort);
}

TEST(Signal, WakesAWaiterOrTimesOut) {
  Signal signal;
  const Instant until = Now() + absl::Milliseconds(5);
  EXPECT_FALSE(signal.WaitPast(0, until));
  EXPECT_GE(Now(), until);
  EXPECT_FALSE(signal.WaitPast(0, Instant::LongAgo()));
  const std::jthread notifier([&] { signal.Notify(); });
  EXPECT_TRUE(signal.WaitPast(0));
}

TEST(Status, AnnotateKeepsTheCodeAndPayloads) {
  absl::Status status = absl::NotFoundError("b");
  status.SetPayload("key", absl::Cord("value"));
  const absl::Status annotated = Annotate("a", status, "c");
  EXPECT_TRUE(absl::IsNotFound(annotated));
  EXPECT_EQ(annotated.message(), "abc");
  EXPECT_EQ(annotated.GetPayload("key"), "value");
  EXPECT_TRUE(Annotate("a", absl::OkStatus()).ok());
}

TEST(Status, AnExceptionBecomesAStatus) {
  EXPECT_EQ(CatchingExceptions([]() -> absl::Status { throw std::runtime_error("boom"); }),
            absl::InternalError("an exception was thrown: boom"));
}

TEST(Wire, ValuesComeBackAndATruncatedMessageReadsAsEmpty) {
  absl::Status status = absl::AbortedError("why");
  status.SetPayload("key", absl::Cord("value"));
  const std::string text("a\0b", 3);
  const std::string bytes = Writer().Int(INT64_MIN).Int(INT64_MAX).Text(text).Status(status).Take();
  Reader reader(bytes);
  EXPECT_EQ(reader.Int(), INT64_MIN);
  EXPECT_EQ(reader.Int(), INT64_MAX);
  EXPECT_EQ(reader.Text(), text);
  EXPECT_EQ(reader.Status(), status);
  EXPECT_FALSE(reader.more());
  EXPECT_EQ(reader.Int(), 0);
  EXPECT_EQ(reader.Text(), "");
}

}  // namespace
}  // namespace cohort::internal
