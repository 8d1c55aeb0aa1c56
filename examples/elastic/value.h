// One number in GPU memory, which stands for a model's tensors.
#pragma once

#include <cstdint>
#include <memory>

#include "gpu/device.h"

class Value {
 public:
  static absl::StatusOr<Value> On(int ordinal) {
    Value value;
    COHORT_ASSIGN_OR_RETURN(value.device_, cohort::gpu::Device::Open(ordinal));
    COHORT_ASSIGN_OR_RETURN(value.memory_, cohort::gpu::MakeDeviceMemory(value.device_, 8));
    return value;
  }

  void* data() const { return memory_.get(); }
  absl::Status Set(int64_t number) const { return Copy(data(), &number); }
  absl::StatusOr<int64_t> Get() const {
    int64_t number = 0;
    COHORT_RETURN_IF_ERROR(Copy(&number, data()));
    return number;
  }

 private:
  absl::Status Copy(void* to, void* from) const {
    const cohort::gpu::ScopedContext current(*device_);
    COHORT_RETURN_IF_ERROR(COHORT_CU(device_->driver(), cuMemcpyAsync, cohort::gpu::Address(to),
                                     cohort::gpu::Address(from), 8, nullptr));
    return COHORT_CU(device_->driver(), cuStreamSynchronize, nullptr);
  }

  std::shared_ptr<const cohort::gpu::Device> device_;
  cohort::gpu::DeviceMemory memory_;
};
