#pragma once

#include <array>
#include <charconv>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <utility>

// What the injected library writes and cohort-watch reads: for each process a file that holds a
// Header and then Records. It is up to date after each event, so it survives any end of the
// process.
namespace cohort::tools::watch {

inline constexpr char kFolderVariable[] = "COHORT_WATCH_FOLDER";
// Unless it is empty, CUPTI is left alone.
inline constexpr char kNoDriverVariable[] = "COHORT_WATCH_NO_DRIVER";
// Added to the name of a file that missed an event.
inline constexpr char kIncompleteSuffix[] = ".incomplete";

enum Gauge {
  kCommunicators,
  kMulticastObjects,
  kMulticastBindings,
  kDriverMemory,
  kPinnedMemory,
  kGaugeCount,
};
using Levels = std::array<int64_t, kGaugeCount>;

struct Header {
  static constexpr uint64_t kFormat = 0x636f686f72740001;

  uint64_t format = kFormat;
  int64_t pid = 0;
  int32_t rank = -1;  // Unless a launcher gave one.
  int32_t ranks = 0;
  std::array<char, 64> program = {};
  std::array<char, 512> driver_problem = {};  // Empty if the driver's calls are seen.
};

// An event, merged with the driver's events that follow it closely.
struct Record {
  enum Kind : int64_t { kDriver, kMulticastMade, kMade, kDestroyed };

  int64_t nanoseconds = 0;
  Kind kind = kDriver;
  int64_t shape = 0;  // Of a communicator that was made: equal when a group is made again.
  int64_t bindings_made = 0;
  Levels low = {};
  Levels high = {};
  Levels last = {};
};

// A clock that all processes of a machine share.
inline int64_t Nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// This process's rank and the job's size, as its launcher gave them, or {-1, 0}.
inline std::pair<int, int> LauncherRank() {
  const auto number = [](const char* variable) {
    const char* const text = std::getenv(variable);
    int value = -1;
    if (text != nullptr) std::from_chars(text, text + std::strlen(text), value);
    return value;
  };
  for (const auto& [rank, size] : {std::pair{"RANK", "WORLD_SIZE"},
                                   {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                   {"PMI_RANK", "PMI_SIZE"},
                                   {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}}) {
    if (number(rank) >= 0 && number(size) > number(rank)) return {number(rank), number(size)};
  }
  return {-1, 0};
}

}  // namespace cohort::tools::watch
