#pragma once

#include <atomic>
#include <memory>

#include "base/mutex.h"
#include "gpu/device.h"

namespace cohort::gpu {

inline absl::StatusOr<bool> IsCapturing(const Device& device, CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  COHORT_RETURN_IF_ERROR(COHORT_CU(device.driver(), cuStreamIsCapturing, stream, &status));
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// Tells whether a capture that was once seen is still going on. CUDA can only be asked about a
// stream, and the caller may have destroyed the one that was seen. So a stream of our own joins the
// capture, adding no work to it, and is asked instead. Thread-safe.
class CaptureProbe {
 public:
  static absl::StatusOr<std::unique_ptr<CaptureProbe>> Create(
      const std::shared_ptr<const Device>& device);

  // `stream` must be capturing. The probe follows one capture at a time.
  absl::Status Follow(CUstream stream);
  // Also true while any stream that synchronizes with the legacy default stream captures.
  bool Capturing() const;

 private:
  CaptureProbe(Stream stream, Event event) : stream_(std::move(stream)), event_(std::move(event)) {}

  const Device& device() const { return *stream_.get_deleter().device; }

  internal::Mutex mutex_;
  Stream stream_;
  Event event_ ABSL_GUARDED_BY(mutex_);
};

// Counts graphs for as long as they, or executables made from them, exist.
class GraphCounter {
 public:
  // Counts the graph that `stream` is capturing; false if the last call counted it already. Calls
  // must take turns.
  absl::StatusOr<bool> Count(const Device& device, CUstream stream);
  // CUDA reports a graph's end a moment after it.
  int live() const { return *live_; }
  bool ever() const { return ever_; }

 private:
  const std::shared_ptr<std::atomic<int>> live_ = std::make_shared<std::atomic<int>>(0);
  std::atomic<bool> ever_ = false;
  cuuint64_t last_capture_ = 0;
};

}  // namespace cohort::gpu
