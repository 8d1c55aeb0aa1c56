#include "witness/witness.h"

#include <dirent.h>

#include <cerrno>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "witness/driver_tap.h"
#include "witness/process_memory.h"

namespace cohort::witness {
namespace {

absl::StatusOr<std::vector<std::string>> List(const char* folder) {
  DIR* const listing = opendir(folder);
  if (listing == nullptr) return absl::ErrnoToStatus(errno, absl::StrCat("cannot list ", folder));
  std::vector<std::string> names;
  while (const dirent* entry = readdir(listing)) {
    if (entry->d_name[0] != '.') names.emplace_back(entry->d_name);
  }
  closedir(listing);
  return names;
}

absl::StatusOr<int64_t> Descriptors() {
  COHORT_ASSIGN_OR_RETURN(const auto names, List("/proc/self/fd"));
  return std::ssize(names) - 1;  // One was the listing's own.
}

// A join returns while the kernel still lists the thread, by then marked as exiting.
bool IsExiting(const std::string& thread) {
  constexpr unsigned kExitingFlag = 4;  // PF_EXITING
  std::ifstream file("/proc/self/task/" + thread + "/stat");
  std::string text;
  if (!std::getline(file, text, '\0')) return true;
  std::istringstream fields(text.substr(text.rfind(')') + 1));  // The name may hold anything.
  char state = 0;
  int64_t skipped = 0;
  unsigned flags = 0;
  fields >> state >> skipped >> skipped >> skipped >> skipped >> skipped >> flags;
  return state == 'Z' || state == 'X' || (flags & kExitingFlag) != 0;
}

// Sandboxed kernels give no such mark, so this also reads until two counts agree.
absl::StatusOr<int64_t> Threads() {
  int64_t previous = -1;
  for (int tries = 0; tries < 10; ++tries) {
    COHORT_ASSIGN_OR_RETURN(const auto threads, List("/proc/self/task"));
    int64_t count = 0;
    for (const std::string& thread : threads) count += IsExiting(thread) ? 0 : 1;
    if (count == previous) break;
    previous = count;
    absl::SleepFor(absl::Microseconds(300));
  }
  return previous;
}

absl::StatusOr<int64_t> GpuMemoryBytes(const gpu::Device* device) {
  if (device == nullptr) return absl::UnavailableError("no GPU is in use");
  const gpu::ScopedContext current(*device);
  const gpu::ScopedRelaxedCapture relaxed(*device);
  size_t free = 0;
  size_t total = 0;
  COHORT_RETURN_IF_ERROR(COHORT_CU(device->driver(), cuMemGetInfo, &free, &total));
  return total - free;
}

}  // namespace

Witness::Witness(std::shared_ptr<const gpu::Device> device)
    : device_(std::move(device)), tap_(std::make_unique<DriverTap>()) {}

Witness::~Witness() = default;

int64_t Witness::BindingsMade() const {
  return tap_->counts()[static_cast<size_t>(Resource::kBindingsMade)];
}

Snapshot Witness::Take() const {
  Snapshot snapshot;
  snapshot[Resource::kThreads] = Threads();
  snapshot[Resource::kDescriptors] = Descriptors();
  // After the threads, whose count waits for those that are ending.
  const absl::StatusOr<ProcessMemory> memory = ReadProcessMemory();
  for (const auto& [resource, part] : {std::pair{Resource::kHeapBytes, &ProcessMemory::heap_in_use},
                                       {Resource::kHeapFreeBytes, &ProcessMemory::heap_free},
                                       {Resource::kStackBytes, &ProcessMemory::stacks},
                                       {Resource::kHostMappedBytes, &ProcessMemory::mapped}}) {
    snapshot[resource] = memory.ok() ? absl::StatusOr<int64_t>((*memory).*part) : memory.status();
  }
  snapshot[Resource::kSharedMemorySegments] = CountSharedMemorySegments();
  snapshot[Resource::kGpuMemoryBytes] = GpuMemoryBytes(device_.get());
  const DriverCounts counts = tap_->counts();
  const absl::Status blind = absl::UnavailableError(tap_->problem());
  for (size_t i = 0; i < counts.size(); ++i) {
    absl::StatusOr<int64_t>& count = snapshot[kResources[i].resource];
    if (tap_->problem().empty()) {
      count = counts[i];
    } else {
      count = blind;
    }
  }
  return snapshot;
}

}  // namespace cohort::witness
