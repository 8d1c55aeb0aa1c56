#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "pg/c_api.h"

namespace cohort::internal {

// Calls into the caller's code, unless cohort_stop_callbacks has been, and frees the error.
absl::Status CallBack(absl::FunctionRef<cohort_error*()> callback);

}  // namespace cohort::internal
