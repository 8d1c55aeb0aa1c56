#pragma once

#include <cohort/cohort.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "gpu/device.h"

namespace moe {

using Vector = std::vector<double>;

// Collectives on host vectors, whatever the backend: on NCCL they pass through GPU memory.
//
// After a failure every call does nothing and gives zeros of the right length, so the model's
// arithmetic needs no checks. Look at status() after each step.
class Wire {
 public:
  static absl::StatusOr<Wire> Create(cohort::Registry& registry);

  const absl::Status& status() const { return status_; }

  Vector Sum(const cohort::Group& group, const Vector& in);
  Vector AllGather(const cohort::Group& group, const Vector& in);
  Vector ReduceScatter(const cohort::Group& group, const Vector& in);
  // Sends in[i] to member i, and gives what each member sent here.
  std::vector<Vector> AllToAll(const cohort::Group& group, const std::vector<Vector>& in);
  // The same in one collective, when it is known how much each member will send.
  std::vector<Vector> AllToAll(const cohort::Group& group, const std::vector<Vector>& in,
                               const std::vector<size_t>& lengths);
  void Send(const cohort::Group& group, int peer, const Vector& in);
  Vector Receive(const cohort::Group& group, int peer, size_t length);

 private:
  using Call = absl::FunctionRef<absl::Status(const void* in, void* out, cohort::Stream stream)>;

  Vector Run(const cohort::Group& group, const Vector& in, size_t out_length, Call call);
  absl::Status RunOnDevice(const cohort::Group& group, const Vector& in, Vector& out, Call call);

  absl::Status status_;
  std::shared_ptr<const cohort::gpu::Device> device_;  // Null on the host backend.
  cohort::gpu::Stream stream_;
  cohort::gpu::DeviceMemory memory_;
  cohort::Staging staging_;
};

}  // namespace moe
