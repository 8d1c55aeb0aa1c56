#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <utility>

#include "base/launcher.h"

// What the injected library writes and cohort-watch reads: for each process a file that holds a
// Header and then Records. It is up to date after each event, so it survives any end of the
// process.
namespace cohort::tools::watch {

inline constexpr char kFolderVariable[] = "COHORT_WATCH_FOLDER";
// Unless it is empty, CUPTI is left alone.
inline constexpr char kNoDriverVariable[] = "COHORT_WATCH_NO_DRIVER";
// An empty file in the folder. A process that cannot record an event removes it, which takes
// neither space nor a descriptor.
inline constexpr char kSeal[] = "/.complete";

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
  static constexpr uint64_t kFormat = 0x636f686f72740002;

  uint64_t format = kFormat;
  int64_t pid = 0;
  int32_t rank = -1;  // Unless a launcher gave one.
  int32_t ranks = 0;
  int64_t ranks_started = 0;  // By that launcher. Each machine has a torchrun of its own.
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
  const internal::Launcher* const launcher = internal::NearestLauncher();
  return launcher != nullptr ? std::pair(launcher->rank(), launcher->size()) : std::pair(-1, 0);
}

}  // namespace cohort::tools::watch
