#pragma once

#include <array>
#include <cstdio>
#include <string>

// The emulated node, and the folder through which cohort-switch describes it to every process.
namespace cohort::tools::nvswitch {

inline constexpr int kGpus = 8;
inline constexpr int kFirstBus = 0xa0;

inline std::string BusId(int gpu) {
  std::array<char, 24> text = {};
  std::snprintf(text.data(), text.size(), "0000:%02x:00.0", kFirstBus + gpu);
  return text.data();
}

// The folder comes first in LD_LIBRARY_PATH. It holds links to the stand-ins under NVIDIA's names,
// and links to NVIDIA's libraries under the names by which the stand-ins depend on them. So the
// loader finds in the real library whatever a stand-in does not define.
inline constexpr char kRealDriver[] = "libcohort-switch-real-cuda.so";
inline constexpr char kRealNvml[] = "libcohort-switch-real-nvml.so";
inline constexpr char kPoolFile[] = "pool";
inline constexpr char kLogFile[] = "log";  // A link, if a log is wanted.

// Holds the user's own COHORT_CUPTI, whose place the stand-in takes.
inline constexpr char kCuptiVariable[] = "COHORT_SWITCH_CUPTI";

// What becomes of NCCL's kernels. NCCL may choose NVLS only if they do not run.
enum class Kernels { kRun, kRefuse, kSkip };

struct NodeSettings {
  Kernels kernels = Kernels::kRun;
  std::array<char, 48> uuid = {};  // Of the real GPU, as NVML writes it.
  std::array<char, 4096> faults = {};
};

}  // namespace cohort::tools::nvswitch
