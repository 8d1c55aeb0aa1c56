// Monotonic time. Every deadline and every wait is measured on it, so that setting the system's
// clock can neither stretch one nor cut one short. absl::Time is only for stamps that people read.
#pragma once

#include <compare>
#include <cstdint>
#include <ctime>

#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace cohort::internal {

// A moment on a monotonic clock. It does not convert to or from absl::Time. Arithmetic saturates
// at Never and LongAgo.
class Instant {
 public:
  constexpr Instant() = default;
  static constexpr Instant FromNanos(int64_t nanos) { return Instant(nanos); }
  static constexpr Instant Never() { return Instant(INT64_MAX); }
  static constexpr Instant LongAgo() { return Instant(INT64_MIN); }

  // Since the clock's own start, which means nothing on another machine.
  constexpr int64_t nanos() const { return nanos_; }

  friend constexpr auto operator<=>(Instant, Instant) = default;
  friend Instant operator+(Instant instant, absl::Duration duration);
  friend Instant operator-(Instant instant, absl::Duration duration) { return instant + -duration; }
  friend absl::Duration operator-(Instant later, Instant earlier);

 private:
  constexpr explicit Instant(int64_t nanos) : nanos_(nanos) {}

  int64_t nanos_ = 0;
};

// The system's monotonic clock. Inline, since every collective reads it.
inline Instant Now() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return Instant::FromNanos(now.tv_sec * 1'000'000'000 + now.tv_nsec);
}

// The wall time of Instant(), by the system's clock as it is set now. For stamps in dumps.
absl::Time WallTimeAtZero();

// Time, for code that must both read it and sleep, so that a test can supply its own. State
// machines need less: they are given the instant with each step.
class Clock {
 public:
  static Clock& System();

  virtual ~Clock() = default;
  virtual Instant Now() const = 0;
  virtual void SleepFor(absl::Duration duration) = 0;
};

// Paces a poll of something that cannot wake us, such as MPI or a CUDA event. It yields at first,
// then sleeps a small share of the time spent so far, so it adds little delay and little load.
class Backoff {
 public:
  explicit Backoff(Clock& clock = Clock::System()) : clock_(&clock), start_(clock.Now()) {}

  void Pause();

 private:
  Clock* clock_;
  Instant start_;
};

}  // namespace cohort::internal
