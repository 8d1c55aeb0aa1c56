#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <memory>
#include <vector>

#include "absl/time/time.h"
#include "base/mutex.h"
#include "gpu/device.h"

namespace cohort::gpu {

// Pinned host buffers for asynchronous copies to the device. A buffer is reused or freed only
// once the copy that reads it has run, which events tell: no stream is synchronized. Thread-safe.
class StagingPool {
 public:
  // Holds at most `capacity` bytes, allocated as needed.
  StagingPool(std::shared_ptr<const Device> device, size_t capacity);
  // Frees the buffers, unless a copy is under way: then they are left allocated, since freeing
  // pinned memory waits for the device.
  ~StagingPool();

  // Copies `source` into a pinned buffer and queues its copy to the device; the caller may reuse
  // `source` at once. When the pool is full it waits, until `deadline`, for an earlier copy.
  // A large copy goes in parts, of which some may have been queued when it fails.
  // Refused during graph capture, since a replay would read a buffer that has been reused.
  absl::Status Copy(void* destination, const void* source, size_t bytes, CUstream stream,
                    internal::Instant deadline);

  // Refuses further copies, waits for those under way and frees all buffers. Can be repeated.
  absl::Status Drain(internal::Instant deadline);

  size_t bytes() const { return bytes_; }  // Allocated at present.

 private:
  // Filled from the front, and reused once all its copies have run. All have one size, so none is
  // ever freed to make room, which would wait for the device.
  struct Block {
    std::byte* memory = nullptr;
    size_t used = 0;
    std::deque<Event> copies;
    bool lost = false;  // It is read by a copy that has no event.
  };

  // These need the device current.
  absl::StatusOr<bool> Reclaim()
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);  // Whether all blocks are idle now.
  absl::StatusOr<Block*> FindRoom(size_t bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);  // Null if the pool is full.
  absl::Status Enqueue(Block& block, CUdeviceptr destination, const std::byte* source, size_t bytes,
                       CUstream stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<const Device> device_;
  const size_t capacity_;
  const size_t block_bytes_;
  std::atomic<size_t> bytes_ = 0;

  internal::Mutex mutex_;
  std::deque<Block> blocks_ ABSL_GUARDED_BY(mutex_);
  std::vector<Event> spare_events_ ABSL_GUARDED_BY(mutex_);
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace cohort::gpu
