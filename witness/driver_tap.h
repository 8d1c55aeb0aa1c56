#pragma once

#include <functional>
#include <string>
#include <utility>

#include "witness/driver_tally.h"

namespace cohort::witness {

// Tallies this process's driver calls, through CUPTI, for as long as it lives. All taps share the
// one subscription that CUPTI allows. COHORT_CUPTI names the library to load, or is "none".
// It needs no library but the standard one, so that it can be injected into any program.
class DriverTap {
 public:
  // Runs inside a driver call that changed the counts, one at a time. It must not call the driver.
  using Listener = std::function<void(const DriverCounts&)>;

  DriverTap() : DriverTap(nullptr, false) {}
  // For a library that the driver has injected while it starts, and that must not call it.
  explicit DriverTap(Listener listener) : DriverTap(std::move(listener), true) {}
  ~DriverTap();
  DriverTap(const DriverTap&) = delete;
  DriverTap& operator=(const DriverTap&) = delete;

  // Why it sees nothing. Empty if it works.
  const std::string& problem() const { return problem_; }
  DriverCounts counts() const;
  std::vector<MulticastObject> multicast_objects() const;

 private:
  class Subscription;

  DriverTap(Listener listener, bool injected);

  const Listener listener_;
  DriverTally tally_;
  std::string problem_;
};

}  // namespace cohort::witness
