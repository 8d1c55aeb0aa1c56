#include "gpu/driver.h"

#include "absl/base/no_destructor.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "gpu/library.h"

namespace cohort::gpu {
namespace {

constexpr std::string_view kCodePayload = "cohort/cuda-result";

absl::StatusOr<Driver> LoadDriver() {
  COHORT_ASSIGN_OR_RETURN(const Library library, Library::Open("libcuda.so.1"));
  Driver driver;
#define COHORT_BIND(name) \
  library.Bind<CUDA_ERROR_NOT_SUPPORTED>(COHORT_SYMBOL_NAME(name), driver.name);
  COHORT_DRIVER_FUNCTIONS(COHORT_BIND)
  COHORT_BIND(cuStreamGetCaptureInfo_v2)
#undef COHORT_BIND
  driver.path = library.path();
  if (const absl::Status status = COHORT_CU(driver, cuInit, 0); !status.ok()) {
    return absl::UnavailableError(
        absl::StrCat(status.message(), "; check nvidia-smi and CUDA_VISIBLE_DEVICES"));
  }
  COHORT_RETURN_IF_ERROR(COHORT_CU(driver, cuDriverGetVersion, &driver.version));
  return driver;
}

absl::StatusCode StatusCodeOf(CUresult result) {
  switch (result) {
    case CUDA_ERROR_INVALID_VALUE:
    case CUDA_ERROR_INVALID_DEVICE:
      return absl::StatusCode::kInvalidArgument;
    case CUDA_ERROR_OUT_OF_MEMORY:
      return absl::StatusCode::kResourceExhausted;
    case CUDA_ERROR_NOT_PERMITTED:
      return absl::StatusCode::kPermissionDenied;
    case CUDA_ERROR_NOT_SUPPORTED:
      return absl::StatusCode::kUnimplemented;
    case CUDA_ERROR_NO_DEVICE:
    case CUDA_ERROR_SYSTEM_NOT_READY:
      return absl::StatusCode::kUnavailable;
    default:
      return absl::StatusCode::kInternal;
  }
}

}  // namespace

absl::StatusOr<const Driver*> Driver::Load() {
  // Never destroyed: a thread that was set aside may still use the table while the process exits.
  static const absl::NoDestructor<absl::StatusOr<Driver>> driver(LoadDriver());
  if (!driver->ok()) return driver->status();
  return &**driver;
}

absl::Status Driver::Error(CUresult result, const char* function) const {
  const char* name = nullptr;
  if (cuGetErrorName(result, &name) != CUDA_SUCCESS) name = "an unknown error";
  const int code = result;
  absl::Status status(StatusCodeOf(result),
                      absl::StrCat(function, " failed with ", name, " (", code, ")"));
  status.SetPayload(kCodePayload, absl::Cord(absl::StrCat(code)));
  return status;
}

std::optional<CUresult> DriverCode(const absl::Status& status) {
  const std::optional<int> code = NumberIn(status, kCodePayload);
  return code ? std::optional(static_cast<CUresult>(*code)) : std::nullopt;
}

}  // namespace cohort::gpu
