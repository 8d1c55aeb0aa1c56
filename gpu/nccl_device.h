#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "gpu/capture.h"
#include "gpu/device.h"
#include "gpu/nccl.h"
#include "gpu/nccl_settings.h"

namespace cohort::gpu {

// The number of GPUs that this process sees, if it has NCCL too. Loading the two can block.
absl::StatusOr<int> CountNcclDevices();

// A device that is ready for NCCL, with what its communicators have in common. Thread-safe. Opening
// it can block, and its end waits for all work on the device.
class NcclDevice {
 public:
  // `streams` are all those on which the caller works, or none if they are not known.
  static absl::StatusOr<std::shared_ptr<NcclDevice>> Open(int ordinal,
                                                          std::vector<CUstream> streams,
                                                          const NcclEnvironment& environment);

  const std::shared_ptr<const Device>& device() const { return device_; }
  const Nccl& nccl() const { return *nccl_; }
  const std::string& name() const { return name_; }
  const std::string& uuid() const { return uuid_; }
  CaptureProbe& captures() const { return *captures_; }
  // For calls that need a stream, but queue nothing.
  CUstream idle_stream() const { return idle_stream_.get(); }
  // Four bytes of device memory whose value does not matter, as for a barrier to reduce. They come
  // from a common block, since freeing memory would make a release wait for the whole device.
  std::byte* NextScratchWord();

  // Waits for all work on the caller's streams, or on the whole device. Needs the device current.
  absl::Status Quiesce() const;
  // Whether a graph capture that can be known of is going on.
  bool Capturing() const;

 private:
  NcclDevice() = default;

  absl::Status KeepNetPlugin(const NcclEnvironment& environment) const;

  std::shared_ptr<const Device> device_;
  const Nccl* nccl_ = nullptr;
  std::string name_;
  std::string uuid_;
  std::vector<CUstream> streams_;
  std::unique_ptr<CaptureProbe> captures_;
  Stream idle_stream_;
  DeviceMemory scratch_;
  std::atomic<size_t> next_word_ = 0;
};

}  // namespace cohort::gpu
