#pragma once

#include <memory>
#include <optional>
#include <string>

#include "gpu/device.h"
#include "gpu/nccl_settings.h"

namespace cohort::nvls {

// OK if the device can bind multicast memory; otherwise why not and what would change that.
absl::Status MulticastSupport(const gpu::Device& device);

// OK if NCCL will use NVLS on the device: MulticastSupport, and no setting turns it off.
absl::Status NvlsSupport(const gpu::Device& device, const gpu::NcclEnvironment& environment);

// Why a multicast object could not be bound.
enum class BindFailure { kNone, kSlotsExhausted, kFabricNotReady, kOutOfMemory, kUnknown };

// Says what the failure is and what to do, in a sentence.
std::string Explain(BindFailure failure);

// What the error of a multicast call means. The driver says "out of memory" for any lack of
// resources, so the device's free memory tells the two apart: call it before releasing anything.
BindFailure Diagnose(const gpu::Device& device, const absl::Status& error);

// The error, explained: ResourceExhausted for slots or memory, Unavailable for the fabric.
absl::Status BindError(BindFailure failure, const absl::Status& error);

// Marks an error as one of a bind, in a way that reaches other ranks; and reads the mark.
absl::Status WithBindFailure(BindFailure failure, absl::Status error);
std::optional<BindFailure> BindFailureOf(const absl::Status& status);

struct Probe {
  int slots = 0;                             // How many could be bound at once.
  BindFailure failure = BindFailure::kNone;  // What stopped it short of the number wanted.
  absl::Status error;                        // The call behind `failure`.
  int lost = 0;  // How many may have stayed bound, if that is a DataLoss.
};

// Binds up to `wanted` small multicast objects at once and gives them all back, on every path. It
// needs no other process, but a second visible GPU, on which it makes no context; without one the
// failure is kUnknown. A driver call can block, so call it on a worker.
Probe ProbeSlots(const std::shared_ptr<const gpu::Device>& device, int wanted);

}  // namespace cohort::nvls
