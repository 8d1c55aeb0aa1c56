#pragma once

#include <cstdint>

#include "absl/status/statusor.h"

namespace cohort::witness {

// A process's memory, in bytes, in parts that grow for different reasons. Resident memory would not
// do for a leak check: it also grows as malloc's arenas fill with blocks that were freed.
struct ProcessMemory {
  int64_t heap_in_use = 0;
  int64_t heap_free = 0;  // What malloc keeps for later.
  int64_t stacks = 0;     // With those of threads that nobody joined, and glibc's spare ones.
  int64_t mapped = 0;     // All else that may be accessed, touched or not.
};

// Unavailable unless glibc's malloc is in use, since another's pools look like any other mapping.
absl::StatusOr<ProcessMemory> ReadProcessMemory();

// The shared-memory segments that the process has mapped, named or not, each once.
absl::StatusOr<int64_t> CountSharedMemorySegments();

}  // namespace cohort::witness
