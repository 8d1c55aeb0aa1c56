#include "tests/support/platform.h"

#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "gpu/driver.h"

namespace cohort::test {

Platform platform() {
  const std::string_view on = absl::NullSafeStringView(std::getenv("COHORT_TEST_ON"));
  if (on == "switch") return Platform::kSwitch;
  return on == "sim" ? Platform::kSimulator : on == "gpu" ? Platform::kGpu : Platform::kHost;
}

std::string WhyNotHere() {
  if (const char* why = std::getenv("COHORT_TEST_SKIP")) return why;
  if (platform() != Platform::kGpu) return "";
  const auto driver = gpu::Driver::Load();
  return driver.ok() ? "" : absl::StrCat("needs a GPU: ", driver.status().message());
}

void PassForAHost(int rank) {
  setenv("NCCL_HOSTID", absl::StrCat("host", rank).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
}

}  // namespace cohort::test
