#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "gpu/device.h"

namespace cohort::tools::stress {

// Says why a --leak kind does not exist here, if so. `device` is null on the host backend.
absl::Status CheckLeakKind(std::string_view kind, const gpu::Device* device);

// Makes one resource of the kind and forgets it, without the library and without any other rank.
// The device must be current.
absl::Status Leak(std::string_view kind, const gpu::Device* device);

// The MPI communicators that this process has made and not freed, whoever asked for them. They are
// too small to show in the heap, so they are counted through MPI's profiling interface.
int64_t LiveMpiCommunicators();

}  // namespace cohort::tools::stress
