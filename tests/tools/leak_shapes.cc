// Preloaded into cohort-stress, it leaks in shapes that --leak has not. It strikes as the witness
// lists the descriptors, which is once a cycle.
// LEAK="fd|heap|mmap|unjoined FIRST LAST EVERY BYTES" gives the kind, the cycles and the amount.

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

#include <cstdlib>
#include <sstream>
#include <string>

namespace {

void* volatile leaked;

void Strike(int cycle) {
  std::string kind;
  int first = 0;
  int last = 0;
  int every = 1;
  size_t bytes = 0;
  std::istringstream(std::getenv("LEAK")) >> kind >> first >> last >> every >> bytes;
  if (cycle < first || cycle > last || (cycle - first) % every != 0) return;
  if (kind == "fd") open("/dev/null", O_RDONLY);
  if (kind == "heap") leaked = std::malloc(bytes);
  if (kind == "mmap") leaked = mmap(nullptr, bytes, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pthread_t thread = {}; kind == "unjoined") {
    pthread_create(&thread, nullptr, [](void* nothing) { return nothing; }, nullptr);
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
DIR* opendir(const char* path) {
  static int cycle = 0;
  if (std::string_view(path) == "/proc/self/fd") Strike(++cycle);
  return reinterpret_cast<decltype(&opendir)>(dlsym(RTLD_NEXT, "opendir"))(path);
}
