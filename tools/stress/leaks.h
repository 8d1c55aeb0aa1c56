#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "gpu/device.h"
#include "tools/common/mailbox.h"

namespace cohort::tools::stress {

// Says why a --leak kind does not exist here, if so. `device` is null on the host backend.
absl::Status CheckLeakKind(std::string_view kind, const gpu::Device* device, int ranks);

// Makes one resource of the kind and forgets it, without the library. Only kRegistrationLeak
// involves other ranks. The device must be current.
absl::Status Leak(std::string_view kind, const gpu::Device* device, Lockstep& lockstep);

}  // namespace cohort::tools::stress
