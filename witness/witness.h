#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "gpu/device.h"
#include "witness/resource.h"

namespace cohort::witness {

class DriverTap;

// What was held at one moment: for each resource a value, or the reason why there is none.
class Snapshot {
 public:
  const absl::StatusOr<int64_t>& operator[](Resource resource) const {
    return counts_[static_cast<size_t>(resource)];
  }
  absl::StatusOr<int64_t>& operator[](Resource resource) {
    return counts_[static_cast<size_t>(resource)];
  }

 private:
  std::array<absl::StatusOr<int64_t>, kResources.size()> counts_;
};

// Counts what the driver and the process really hold, whoever asked for it. The driver's counts
// come from CUPTI's callbacks and cover what was made since the witness was: older handles are
// ignored. CUPTI takes one subscriber a process, which all witnesses share and the last one gives
// up for profilers. With no GPU, or no CUPTI, the remaining counts still work. Thread-safe.
class Witness {
 public:
  // GPU memory in use is read from `device`, and is unavailable without one.
  explicit Witness(std::shared_ptr<const gpu::Device> device = nullptr);
  ~Witness();
  Witness(const Witness&) = delete;
  Witness& operator=(const Witness&) = delete;

  // Takes a few milliseconds. Threads that are already exiting are not counted. Whoever keeps
  // snapshots should reserve the room first, or their own heap use reads as growth.
  Snapshot Take() const;

  // That one count, at no cost. Zero where it is unavailable.
  int64_t BindingsMade() const;

 private:
  const std::shared_ptr<const gpu::Device> device_;
  const std::unique_ptr<DriverTap> tap_;
};

}  // namespace cohort::witness
