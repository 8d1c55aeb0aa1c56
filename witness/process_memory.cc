#include "witness/process_memory.h"

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <malloc.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <set>
#include <sstream>
#include <string>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "base/status.h"

namespace cohort::witness {
namespace {

constexpr uint64_t kLargestGuard = 64 << 10;
constexpr uint64_t kArenaAlignment = 64 << 20;  // Of both ends of each of its heaps.

// A line of /proc/self/maps.
struct Mapping {
  uint64_t size() const { return end - begin; }
  bool accessible() const { return !access.starts_with("---"); }
  bool anonymous() const { return inode == "0"; }

  uint64_t begin = 0;
  uint64_t end = 0;
  std::string access;
  std::string device;
  std::string inode;
  std::string name;  // Its first word.
};

absl::Status ForEachMapping(absl::FunctionRef<void(const Mapping&)> visit) {
  std::ifstream maps("/proc/self/maps");
  if (!maps) return absl::UnavailableError("cannot read /proc/self/maps");
  std::istringstream fields;
  for (std::string line; std::getline(maps, line);) {
    Mapping mapping;
    char dash = 0;
    uint64_t offset = 0;
    fields.clear();
    fields.str(line);
    fields >> std::hex >> mapping.begin >> dash >> mapping.end >> mapping.access >> offset >>
        mapping.device >> mapping.inode >> mapping.name;
    visit(mapping);
  }
  return absl::OkStatus();
}

// Whether it lies below a thread's stack. The unused end of a full arena looks much the same.
bool IsGuard(const Mapping& mapping, const Mapping& below) {
  const bool ends_arena = mapping.end % kArenaAlignment == 0 && below.begin % kArenaAlignment == 0;
  return mapping.anonymous() && !mapping.accessible() && mapping.size() <= kLargestGuard &&
         !ends_arena;
}

// The accessible bytes of all arenas. mallinfo2 leaves out what an arena has shrunk by.
absl::StatusOr<int64_t> ArenaBytes() {
  constexpr std::string_view kTotal = R"(<aspace type="mprotect" size=")";
  char* text = nullptr;
  size_t size = 0;
  const absl::Cleanup release = [&] { std::free(text); };
  std::FILE* const stream = open_memstream(&text, &size);
  if (stream == nullptr) return absl::ResourceExhaustedError("out of host memory");
  malloc_info(0, stream);
  std::fclose(stream);
  const size_t at = std::string_view(text, size).rfind(kTotal);
  if (at == std::string_view::npos) return absl::UnavailableError("malloc_info gave no total");
  return std::strtoll(text + at + kTotal.size(), nullptr, 10);
}

}  // namespace

absl::StatusOr<ProcessMemory> ReadProcessMemory() {
#if __GLIBC_PREREQ(2, 33)
  static const bool uses_glibc = [] {
    void* const libc = dlopen(LIBC_SO, RTLD_NOW | RTLD_NOLOAD);
    return libc != nullptr && dlsym(libc, "malloc") == dlsym(RTLD_DEFAULT, "malloc");
  }();
  if (!uses_glibc) {
    return absl::UnavailableError("a sanitizer or another allocator has replaced malloc");
  }
  // Malloc's share of the mappings is known only if it was the same before and after.
  ProcessMemory memory;
  for (int tries = 0; tries < 5; ++tries) {
    const struct mallinfo2 heap = mallinfo2();
    COHORT_ASSIGN_OR_RETURN(const int64_t arenas, ArenaBytes());
    memory = {.heap_in_use = static_cast<int64_t>(heap.uordblks + heap.hblkhd),
              .heap_free = static_cast<int64_t>(heap.fordblks),
              .mapped = -arenas - static_cast<int64_t>(heap.hblkhd)};
    Mapping below;
    bool guarded = false;
    COHORT_RETURN_IF_ERROR(ForEachMapping([&](const Mapping& mapping) {
      const bool stack = mapping.name == "[stack]" ||
                         (guarded && mapping.anonymous() && mapping.begin == below.end);
      if (mapping.accessible()) (stack ? memory.stacks : memory.mapped) += mapping.size();
      guarded = IsGuard(mapping, below);
      below = mapping;
    }));
    if (ArenaBytes().value_or(0) == arenas && mallinfo2().hblkhd == heap.hblkhd) break;
  }
  return memory;
#else
  return absl::UnavailableError("counting the heap needs glibc 2.33");
#endif
}

absl::StatusOr<int64_t> CountSharedMemorySegments() {
  std::set<std::pair<std::string, std::string>> segments;
  COHORT_RETURN_IF_ERROR(ForEachMapping([&](const Mapping& mapping) {
    for (const char* prefix : {"/dev/shm/", "/memfd:", "/SYSV"}) {
      if (mapping.name.starts_with(prefix)) segments.emplace(mapping.device, mapping.inode);
    }
  }));
  return std::ssize(segments);
}

}  // namespace cohort::witness
