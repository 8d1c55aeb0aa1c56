#include "tools/switch/process.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <set>

namespace cohort::tools::nvswitch {
namespace {

constexpr int kRefusedStatus = 3;
// The guard rests on how these versions choose their kernels.
constexpr int kOldestNccl = 22700;
constexpr int kNewestNccl = 23099;

Dl_info Locate(const void* address) {
  Dl_info info = {};
  if (dladdr(address, &info) == 0 || info.dli_fname == nullptr) info.dli_fname = "";
  return info;
}

void Say(std::string_view message) {
  std::fprintf(stderr, "cohort-switch: %s\n", std::string(message).c_str());
}

}  // namespace

const std::string& NodeFolder() {
  static const std::string* const folder = [] {
    const std::string path = Locate(reinterpret_cast<const void*>(&Locate)).dli_fname;
    return new std::string(path, 0, path.rfind('/') + 1);
  }();
  return *folder;
}

Pool& NodePool() {
  static Pool* const pool = [] {
    const std::string path = NodeFolder() + kPoolFile;
    if (std::unique_ptr<Pool> opened = Pool::Open(path)) return opened.release();
    Say("cannot open " + path + " (" + std::strerror(errno) +
        "); a process must not outlive the command, or change its user");
    _exit(kRefusedStatus);
  }();
  return *pool;
}

void Refuse(std::string_view why) {
  struct Said {
    std::mutex mutex;
    std::set<std::string> messages;
  };
  NodePool().NoteRefusal(why);
  Said& said = Immortal<Said>();
  const std::lock_guard lock(said.mutex);
  if (said.messages.emplace(why).second) Say(why);
}

void RefuseAndExit(std::string_view why) {
  Refuse(why);
  _exit(kRefusedStatus);
}

void* FindLoaded(const char* library, const char* symbol) {
  void* const handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return nullptr;
  void* const function = dlsym(handle, symbol);
  dlclose(handle);
  return function;
}

int NcclVersionAt(const void* address) {
  const Dl_info caller = Locate(address);
  void* const get_version = FindLoaded(caller.dli_fname, "ncclGetVersion");
  if (get_version == nullptr || Locate(get_version).dli_fbase != caller.dli_fbase) return 0;
  int version = 0;
  reinterpret_cast<int (*)(int*)>(get_version)(&version);
  if (version < kOldestNccl || version > kNewestNccl) {
    RefuseAndExit(std::string(caller.dli_fname) + " is NCCL " + std::to_string(version / 10000) +
                  "." + std::to_string(version / 100 % 100) + "." + std::to_string(version % 100) +
                  ", and the switch serves 2.27 to 2.30; put one of those in LD_LIBRARY_PATH");
  }
  return version;
}

bool IsNvidiaLibrary(const void* address) {
  std::string_view name = Locate(address).dli_fname;
  name.remove_prefix(name.rfind('/') + 1);
  return name.starts_with("libcu") || name.starts_with("libnv");
}

}  // namespace cohort::tools::nvswitch
