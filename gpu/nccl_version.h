#pragma once

#include <string>

#include "absl/strings/str_cat.h"

namespace cohort::gpu {

// Versions at which NCCL changed, in ncclGetVersion's numbering.
inline constexpr int kNcclOldestSupported = 22703;
inline constexpr int kNcclSuspend = 22907;
inline constexpr int kNcclNoCache = 22907;
inline constexpr int kNcclNvlsHostMode = 23200;

// "2.28.9" for 22809.
inline std::string NcclVersionText(int version) {
  return absl::StrCat(version / 10000, ".", version / 100 % 100, ".", version % 100);
}

}  // namespace cohort::gpu
