#include "base/clock.h"

#include <algorithm>
#include <thread>

#include "absl/base/no_destructor.h"

namespace cohort::internal {
namespace {

class SystemClock final : public Clock {
 public:
  Instant Now() const override { return internal::Now(); }
  void SleepFor(absl::Duration duration) override { absl::SleepFor(duration); }
};

bool IsFinite(Instant instant) {
  return instant != Instant::Never() && instant != Instant::LongAgo();
}

}  // namespace

Instant operator+(Instant instant, absl::Duration duration) {
  if (!IsFinite(instant)) return instant;
  const Instant step(absl::ToInt64Nanoseconds(duration));  // The conversion saturates.
  int64_t sum = 0;
  if (IsFinite(step) && !__builtin_add_overflow(instant.nanos_, step.nanos_, &sum)) {
    return Instant(sum);
  }
  return step.nanos_ > 0 ? Instant::Never() : Instant::LongAgo();
}

absl::Duration operator-(Instant later, Instant earlier) {
  if (later == earlier) return absl::ZeroDuration();
  int64_t nanos = 0;
  if (IsFinite(later) && IsFinite(earlier) &&
      !__builtin_sub_overflow(later.nanos_, earlier.nanos_, &nanos)) {
    return absl::Nanoseconds(nanos);
  }
  return later > earlier ? absl::InfiniteDuration() : -absl::InfiniteDuration();
}

absl::Time WallTimeAtZero() { return absl::Now() - (Now() - Instant()); }

Clock& Clock::System() {
  static absl::NoDestructor<SystemClock> clock;
  return *clock;
}

void Backoff::Pause() {
  const absl::Duration spent = clock_->Now() - start_;
  if (spent < absl::Microseconds(500)) {
    std::this_thread::yield();
  } else {
    clock_->SleepFor(std::min(spent / 16, absl::Milliseconds(2)));
  }
}

}  // namespace cohort::internal
