#pragma once

#include <cstddef>
#include <memory>

#include "absl/time/time.h"
#include "gpu/device.h"

namespace cohort::gpu {

// Pinned host buffers for asynchronous copies to the device. A buffer is reused or freed only
// once the copy that reads it has run, which events tell: no stream is synchronized. Thread-safe.
class StagingPool {
 public:
  // Holds at most `capacity` bytes, allocated as needed.
  StagingPool(std::shared_ptr<const Device> device, size_t capacity);
  // Frees idle buffers. One that a copy still reads is left allocated.
  ~StagingPool();

  // Copies `source` into a pinned buffer and queues its copy to the device; the caller may reuse
  // `source` at once. When the pool is full it waits, until `deadline`, for an earlier copy.
  // Refused during graph capture, since a replay would read a buffer that has been reused.
  absl::Status Copy(void* destination, const void* source, size_t bytes, CUstream stream,
                    absl::Time deadline);

  // Refuses further copies, waits for those under way and frees all buffers. Can be repeated.
  absl::Status Drain(absl::Time deadline);

  size_t bytes() const;  // Now allocated.
};

}  // namespace cohort::gpu
