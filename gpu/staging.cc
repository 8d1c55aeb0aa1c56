#include "gpu/staging.h"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace cohort::gpu {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kLargestBlock = 4 << 20;
constexpr size_t kFewestBlocks = 4;  // So that one can fill while others are read.

size_t BlockBytes(size_t capacity) {
  return capacity < kFewestBlocks ? capacity : std::min(capacity / kFewestBlocks, kLargestBlock);
}

// Events cannot be waited for with a deadline, so waits poll.
bool Pause(internal::Instant deadline) {
  if (internal::Now() >= deadline) return false;
  absl::SleepFor(absl::Microseconds(100));
  return true;
}

}  // namespace

StagingPool::StagingPool(std::shared_ptr<const Device> device, size_t capacity)
    : device_(std::move(device)), capacity_(capacity), block_bytes_(BlockBytes(capacity)) {}

StagingPool::~StagingPool() { Drain(internal::Now()).IgnoreError(); }

absl::StatusOr<bool> StagingPool::Reclaim() {
  const Driver& driver = device_->driver();
  bool all_idle = true;
  for (Block& block : blocks_) {
    while (!block.copies.empty()) {
      const CUresult result = driver.cuEventQuery(block.copies.front().get());
      if (result == CUDA_ERROR_NOT_READY) break;
      COHORT_RETURN_IF_ERROR(driver.Check(result, "cuEventQuery"));
      spare_events_.push_back(std::move(block.copies.front()));
      block.copies.pop_front();
    }
    if (block.copies.empty()) block.used = 0;
    all_idle &= block.copies.empty();
  }
  return all_idle;
}

absl::StatusOr<StagingPool::Block*> StagingPool::FindRoom(size_t bytes) {
  COHORT_RETURN_IF_ERROR(Reclaim().status());
  for (Block& block : blocks_) {
    if (!block.lost && block.used + bytes <= block_bytes_) return &block;
  }
  if (bytes_ + block_bytes_ > capacity_) return nullptr;
  void* memory = nullptr;
  COHORT_RETURN_IF_ERROR(COHORT_CU(device_->driver(), cuMemHostAlloc, &memory, block_bytes_, 0));
  bytes_ += block_bytes_;
  Block& block = blocks_.emplace_back();
  block.memory = static_cast<std::byte*>(memory);
  return &block;
}

absl::Status StagingPool::Enqueue(Block& block, CUdeviceptr destination, const std::byte* source,
                                  size_t bytes, CUstream stream) {
  const Driver& driver = device_->driver();
  if (spare_events_.empty()) {
    COHORT_ASSIGN_OR_RETURN(Event event, MakeEvent(device_));
    spare_events_.push_back(std::move(event));
  }
  std::byte* const buffer = block.memory + block.used;
  std::memcpy(buffer, source, bytes);
  COHORT_RETURN_IF_ERROR(
      COHORT_CU(driver, cuMemcpyAsync, destination, Address(buffer), bytes, stream));
  absl::Status recorded = COHORT_CU(driver, cuEventRecord, spare_events_.back().get(), stream);
  if (!recorded.ok()) {
    block.lost = true;
    return recorded;
  }
  block.used += (bytes + kAlignment - 1) / kAlignment * kAlignment;
  block.copies.push_back(std::move(spare_events_.back()));
  spare_events_.pop_back();
  return absl::OkStatus();
}

absl::Status StagingPool::Copy(void* destination, const void* source, size_t bytes, CUstream stream,
                               internal::Instant deadline) {
  if (bytes == 0) return absl::OkStatus();
  if (destination == nullptr || source == nullptr) {
    return absl::InvalidArgumentError("a staged copy needs a source and a destination, not null");
  }
  if (capacity_ == 0) {
    return absl::FailedPreconditionError("the staging pool has a capacity of 0 bytes; raise it");
  }
  const ScopedContext current(*device_);
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  COHORT_RETURN_IF_ERROR(COHORT_CU(device_->driver(), cuStreamIsCapturing, stream, &capture));
  if (capture != CU_STREAM_CAPTURE_STATUS_NONE) {
    return absl::FailedPreconditionError(
        "a staged copy cannot be part of a graph capture, since a replay would read a buffer that "
        "has been reused; copy before the capture, or before each replay");
  }
  const ScopedRelaxedCapture relaxed(*device_);

  size_t done = 0;
  do {
    if (!mutex_.try_lock()) continue;
    const internal::MutexLock lock(mutex_, std::adopt_lock);
    if (draining_) {
      return absl::FailedPreconditionError("the staging pool was drained and takes no more copies");
    }
    while (done < bytes) {
      const size_t part = std::min(bytes - done, block_bytes_);
      COHORT_ASSIGN_OR_RETURN(Block * block, FindRoom(part));
      if (block == nullptr) break;
      COHORT_RETURN_IF_ERROR(Enqueue(*block, Address(destination) + done,
                                     static_cast<const std::byte*>(source) + done, part, stream));
      done += part;
    }
    if (done == bytes) return absl::OkStatus();
  } while (Pause(deadline));
  return absl::DeadlineExceededError(absl::StrCat(
      "the staging pool's ", capacity_, " bytes were still being read by earlier copies, with ",
      done, " of ", bytes, " bytes queued; see what holds up their stream, or raise the capacity"));
}

absl::Status StagingPool::Drain(internal::Instant deadline) {
  const ScopedContext current(*device_);
  const ScopedRelaxedCapture relaxed(*device_);
  do {
    if (!mutex_.try_lock()) continue;
    const internal::MutexLock lock(mutex_, std::adopt_lock);
    draining_ = true;
    COHORT_ASSIGN_OR_RETURN(const bool all_idle, Reclaim());
    if (!all_idle) continue;
    // What cannot be freed stays, so that a later call tries again and never claims success.
    absl::Status status;
    const auto freed = [&](const absl::Status& result) {
      status.Update(result);
      return result.ok();
    };
    std::erase_if(blocks_, [&](const Block& block) {
      return freed(block.lost ? absl::InternalError(
                                    "a staging buffer stays allocated: cuEventRecord failed after "
                                    "its copy was queued, so nothing tells when that copy has run")
                              : COHORT_CU(device_->driver(), cuMemFreeHost, block.memory));
    });
    bytes_ = blocks_.size() * block_bytes_;
    for (Event& event : spare_events_) {
      if (freed(COHORT_CU(device_->driver(), cuEventDestroy, event.get())))
        std::ignore = event.release();
    }
    std::erase(spare_events_, nullptr);
    return status;
  } while (Pause(deadline));
  return absl::DeadlineExceededError(
      absl::StrCat("staged copies had not run by the deadline, so ", bytes(),
                   " bytes of pinned memory stay allocated; see what holds up their stream"));
}

}  // namespace cohort::gpu
