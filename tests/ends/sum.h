#pragma once

#include "absl/strings/str_cat.h"
#include "gpu/device.h"
#include "pg/registry.h"

namespace cohort::test {

// Sums rank + 1 over the group, on either backend. An error unless the sum is right.
inline absl::Status CheckSum(const Registry& registry, const Group& group) {
  int64_t value = registry.info().rank + 1;
  if (group.backend() == Backend::kHost) {
    COHORT_RETURN_IF_ERROR(group.AllReduce(&value, &value, 1, kInt64, kSum));
  } else {
    COHORT_ASSIGN_OR_RETURN(const auto device, gpu::Device::Open(registry.info().device));
    COHORT_ASSIGN_OR_RETURN(const gpu::Stream stream, gpu::MakeStream(device));
    COHORT_ASSIGN_OR_RETURN(const gpu::DeviceMemory word, gpu::MakeDeviceMemory(device, 8));
    const gpu::ScopedContext current(*device);
    const auto copy = [&](void* to, const void* from) {
      COHORT_RETURN_IF_ERROR(COHORT_CU(device->driver(), cuMemcpyAsync, gpu::Address(to),
                                       gpu::Address(from), sizeof value, stream.get()));
      return COHORT_CU(device->driver(), cuStreamSynchronize, stream.get());
    };
    COHORT_RETURN_IF_ERROR(copy(word.get(), &value));
    COHORT_RETURN_IF_ERROR(group.AllReduce(word.get(), word.get(), 1, kInt64, kSum, stream.get()));
    COHORT_RETURN_IF_ERROR(group.Barrier(stream.get()));
    COHORT_RETURN_IF_ERROR(copy(&value, word.get()));
  }
  int64_t expected = 0;
  for (const int member : group.members().ToVector()) expected += member + 1;
  if (value == expected) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("the sum is ", value, ", not ", expected));
}

}  // namespace cohort::test
