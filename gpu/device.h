#pragma once

#include <cstddef>
#include <memory>

#include "gpu/driver.h"

namespace cohort::gpu {

// One GPU and a reference on its primary context, the one that the CUDA runtime uses too. Whatever
// lives in the context shares ownership, so the context goes last. Safe on any thread.
class Device {
 public:
  static absl::StatusOr<std::shared_ptr<const Device>> Open(int ordinal);
  ~Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  const Driver& driver() const { return driver_; }
  int ordinal() const { return ordinal_; }
  CUdevice handle() const { return handle_; }
  CUcontext context() const { return context_; }

 private:
  Device(const Driver& driver, int ordinal, CUdevice handle, CUcontext context)
      : driver_(driver), ordinal_(ordinal), handle_(handle), context_(context) {}

  const Driver& driver_;
  const int ordinal_;
  const CUdevice handle_;
  const CUcontext context_;
};

// Makes the device current on this thread, then puts back what was current, which may be nothing.
// Every CUDA and NCCL call needs one: without it NCCL would make a context on device 0.
class ScopedContext {
 public:
  explicit ScopedContext(const Device& device) : device_(device) {
    device.driver().cuCtxGetCurrent(&previous_);
    if (previous_ != device.context()) device.driver().cuCtxSetCurrent(device.context());
  }
  ~ScopedContext() {
    if (previous_ != device_.context()) device_.driver().cuCtxSetCurrent(previous_);
  }
  ScopedContext(const ScopedContext&) = delete;
  ScopedContext& operator=(const ScopedContext&) = delete;

 private:
  const Device& device_;
  CUcontext previous_ = nullptr;
};

// Keeps this thread's CUDA calls from invalidating a graph capture, on this thread or another.
class ScopedRelaxedCapture {
 public:
  explicit ScopedRelaxedCapture(const Device& device);
  ~ScopedRelaxedCapture();
  ScopedRelaxedCapture(const ScopedRelaxedCapture&) = delete;
  ScopedRelaxedCapture& operator=(const ScopedRelaxedCapture&) = delete;

 private:
  const Device& device_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// Gives back what the Make functions below hand out, from any thread.
struct Releaser {
  void operator()(CUstream stream) const;
  void operator()(CUevent event) const;
  void operator()(std::byte* device_memory) const;

  std::shared_ptr<const Device> device;
};

using Stream = std::unique_ptr<CUstream_st, Releaser>;
using Event = std::unique_ptr<CUevent_st, Releaser>;
// Freeing it waits for all work on the device.
using DeviceMemory = std::unique_ptr<std::byte, Releaser>;

// A stream that does not synchronize with the legacy default stream.
absl::StatusOr<Stream> MakeStream(const std::shared_ptr<const Device>& device,
                                  bool high_priority = false);
// An event without timing.
absl::StatusOr<Event> MakeEvent(const std::shared_ptr<const Device>& device);
absl::StatusOr<DeviceMemory> MakeDeviceMemory(const std::shared_ptr<const Device>& device,
                                              size_t bytes);

inline CUdeviceptr Address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace cohort::gpu
