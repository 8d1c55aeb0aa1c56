#include "tools/switch/machine.h"

#include <array>
#include <csignal>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "gpu/driver.h"
#include "gpu/library.h"
#include "tools/switch/text.h"

namespace cohort::tools::nvswitch {
namespace {

constexpr int kHopper = 9;
constexpr int kOldestDriver = 12040;  // The first to tell a kernel's parameters.

std::string NvmlUuid(const CUuuid& uuid) {
  std::string text = absl::BytesToHexString({uuid.bytes, sizeof(uuid.bytes)});
  for (const int at : {20, 16, 12, 8}) text.insert(at, "-");
  return "GPU-" + text;
}

absl::Status CheckGpu(const gpu::Driver& driver, CUdevice device, const std::string& name) {
  int major = 0;
  int mode = 0;
  COHORT_RETURN_IF_ERROR(COHORT_CU(driver, cuDeviceGetAttribute, &major,
                                   CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
  COHORT_RETURN_IF_ERROR(
      COHORT_CU(driver, cuDeviceGetAttribute, &mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, device));
  std::string problem;
  if (major != kHopper) {
    problem = absl::StrCat("has compute capability ", major,
                           ", and the switch needs a Hopper GPU (9), such as an H100 or H200");
  } else if (name.find("MIG") != name.npos) {
    problem = "is a MIG instance, and the switch needs a whole GPU";
  } else if (mode != CU_COMPUTEMODE_DEFAULT) {
    problem = "is in a compute mode in which processes cannot share it";
  } else if (driver.version < kOldestDriver) {
    problem = "needs a driver for CUDA 12.4 or later";
  }
  if (problem.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat("the first GPU (", name, ") ", problem));
}

}  // namespace

absl::StatusOr<Machine> Inspect() {
  // The driver's threads inherit this mask, and so leave signals to the main thread.
  sigset_t all;
  sigset_t original;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &original);
  const absl::Cleanup unblock = [&] { pthread_sigmask(SIG_SETMASK, &original, nullptr); };

  COHORT_ASSIGN_OR_RETURN(const gpu::Library cuda, gpu::Library::Open("libcuda.so.1"));
  if (cuda.Find("cohortSwitchGpu") != nullptr) {
    return absl::FailedPreconditionError("this command runs under cohort-switch already");
  }
  COHORT_ASSIGN_OR_RETURN(const gpu::Driver* driver, gpu::Driver::Load());
  CUdevice device = 0;
  CUuuid uuid = {};
  std::array<char, 128> name = {};
  COHORT_RETURN_IF_ERROR(COHORT_CU(*driver, cuDeviceGet, &device, 0));
  COHORT_RETURN_IF_ERROR(COHORT_CU(*driver, cuDeviceGetName, name.data(), name.size() - 1, device));
  COHORT_RETURN_IF_ERROR(COHORT_CU(*driver, cuDeviceGetUuid, &uuid, device));
  COHORT_RETURN_IF_ERROR(CheckGpu(*driver, device, name.data()));
  COHORT_ASSIGN_OR_RETURN(const gpu::Library nvml, gpu::Library::Open("libnvidia-ml.so.1"));
  const std::string visible = Variable("CUDA_VISIBLE_DEVICES");
  return Machine{.gpu = name.data(),
                 .uuid = NvmlUuid(uuid),
                 .visible = visible.empty() ? "0" : visible.substr(0, visible.find(',')),
                 .driver = std::filesystem::absolute(cuda.path()),
                 .nvml = std::filesystem::absolute(nvml.path())};
}

}  // namespace cohort::tools::nvswitch
