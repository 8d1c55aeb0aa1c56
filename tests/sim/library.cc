// The stand-in NCCL's version, settings, error texts and profiler plugin.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

#include "tests/sim/communicator.h"

namespace cohort::test::model {
namespace {

struct Library {
  std::mutex mutex;
  std::map<std::string, int64_t, std::less<>> parameters;
  std::string last_error;
  int net_plugin_users = 0;
  bool net_plugin_forgotten = false;
};

std::string Environment(const char* name) {
  const char* text = std::getenv(name);
  return text ? text : "";
}

// The layout of ncclProfiler_v4_t and ncclProfiler_v5_t, which differ in init's arguments.
struct Plugin {
  using Logger = void (*)(int level, unsigned long flags, const char* file, int line,
                          const char* format, ...);

  const char* name;
  union {
    ncclResult_t (*init_v4)(void** context, int* events, const char* name, uint64_t id, int nodes,
                            int ranks, int rank, Logger logger);
    ncclResult_t (*init_v5)(void** context, uint64_t id, int* events, const char* name, int nodes,
                            int ranks, int rank, Logger logger);
  };
  void* event_functions[3];
  ncclResult_t (*finalize)(void* context);
};

void Ignore(int, unsigned long, const char*, int, const char*, ...) {}

struct Profiler {
  Profiler() {
    const std::string name = Environment("NCCL_PROFILER_PLUGIN");
    if (name.empty() || name == "none") return;
    void* library = dlopen(name.c_str(), RTLD_NOW);
    if (!library) library = dlopen(("libnccl-profiler-" + name + ".so").c_str(), RTLD_NOW);
    if (!library) return;
    if (Version() >= 22800) plugin = static_cast<Plugin*>(dlsym(library, "ncclProfiler_v5"));
    v5 = plugin != nullptr;
    if (!v5) plugin = static_cast<Plugin*>(dlsym(library, "ncclProfiler_v4"));
  }

  const Plugin* plugin = nullptr;
  bool v5 = false;
};

}  // namespace

int Version() {
  static const int version = [] {
    const std::string text = Environment("SIM_NCCL_VERSION");
    if (text.empty()) return 22809;
    int major = 0, minor = 0, patch = 0;
    // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): two digits cannot overflow.
    if (std::sscanf(text.c_str(), "%2d.%2d.%2d", &major, &minor, &patch) < 2) {
      BadSetting("SIM_NCCL_VERSION must look like 2.28.9, not \"" + text + "\"");
    }
    return major * 10000 + minor * 100 + patch;
  }();
  return version;
}

int64_t Parameter(const char* name, int64_t fallback) {
  static const std::string& uncached = *new std::string(
      Version() >= 22907 ? "," + Environment("NCCL_NO_CACHE") + "," : std::string());
  const auto listed = [](const std::string& word) {
    return uncached.find("," + word + ",") != std::string::npos;
  };
  Library& library = Immortal<Library>();
  const std::lock_guard lock(library.mutex);
  if (const auto known = library.parameters.find(name); known != library.parameters.end()) {
    return known->second;
  }
  const std::string text = Environment(name);
  char* end = nullptr;
  int64_t value = std::strtoll(text.c_str(), &end, 0);
  if (end == text.c_str()) value = fallback;
  if (!listed(name) && !listed("ALL")) library.parameters[name] = value;
  return value;
}

ncclResult_t Warn(ncclResult_t result, const std::string& text) {
  if (std::getenv("NCCL_DEBUG")) std::fprintf(stderr, "NCCL WARN %s\n", text.c_str());
  const std::lock_guard lock(Immortal<Library>().mutex);
  Immortal<Library>().last_error = text;
  return result;
}

std::string CudaErrorText(CUresult result) {
  const char* text = result == CUDA_ERROR_OUT_OF_MEMORY      ? "out of memory"
                     : result == CUDA_ERROR_SYSTEM_NOT_READY ? "system not yet initialized"
                     : result == CUDA_ERROR_ILLEGAL_STATE
                         ? "the operation cannot be performed in the present state"
                         : nullptr;
  if (text == nullptr) cuGetErrorName(result, &text);
  return std::to_string(result) + " '" + (text ? text : "unknown error") + "'";
}

// Like NCCL's, the text names no file.
ncclResult_t CheckCuda(CUresult result) {
  if (result == CUDA_SUCCESS) return ncclSuccess;
  return Warn(ncclUnhandledCudaError, "Cuda failure " + CudaErrorText(result));
}

bool NvlsIsExcluded() {
  const std::string names = Environment("NCCL_ALGO");
  return !names.empty() && names.starts_with('^') == (names.find("NVLS") != names.npos);
}

bool NvlsIsForced() {
  const std::string names = Environment("NCCL_ALGO");
  return names.starts_with("NVLS") && names.find("Ring") == names.npos;
}

bool UseNetPlugin() {
  const std::string name = Environment("NCCL_NET_PLUGIN");
  if (name.empty() || name == "none") return false;
  Library& library = Immortal<Library>();
  const std::lock_guard lock(library.mutex);
  Enter(library.net_plugin_forgotten ? "useBuiltInNet" : "useNetPlugin");
  library.net_plugin_users += library.net_plugin_forgotten ? 0 : 1;
  return !library.net_plugin_forgotten;
}

void DropNetPlugin() {
  const bool forgets =
      Version() >= 22803 && Version() < 23003 && Parameter("NCCL_NET_PLUGIN_REF_COUNT", 0) == 0;
  Library& library = Immortal<Library>();
  const std::lock_guard lock(library.mutex);
  library.net_plugin_forgotten = --library.net_plugin_users == 0 && forgets;
}

void StartProfiler(Communicator& self, int nodes) {
  Profiler& profiler = Immortal<Profiler>();
  if (profiler.plugin == nullptr) return;
  const char* name = self.config.name.empty() ? nullptr : self.config.name.c_str();
  int events = 0;
  void* context = nullptr;
  const ncclResult_t result = profiler.v5
                                  ? profiler.plugin->init_v5(&context, self.key, &events, name,
                                                             nodes, self.size, self.rank, Ignore)
                                  : profiler.plugin->init_v4(&context, &events, name, self.key,
                                                             nodes, self.size, self.rank, Ignore);
  if (result == ncclSuccess) self.profiler_context = context;
}

void StopProfiler(const Communicator& self) {
  if (self.profiler_context) Immortal<Profiler>().plugin->finalize(self.profiler_context);
}

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  SIM_TRY(Admit(__func__));
  *version = Version();
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  static constexpr const char* kTexts[] = {
      "no error",
      "unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
      "unhandled system error (run with NCCL_DEBUG=INFO for details)",
      "internal error",
      "invalid argument (run with NCCL_DEBUG=WARN for details)",
      "invalid usage (run with NCCL_DEBUG=WARN for details)",
      "remote process exited or there was a network error",
      "NCCL operation in progress"};
  return static_cast<size_t>(result) < std::size(kTexts) ? kTexts[result] : "unknown result code";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  thread_local char copy[256];
  const std::lock_guard lock(Immortal<Library>().mutex);
  std::snprintf(copy, sizeof(copy), "%s", Immortal<Library>().last_error.c_str());
  return copy;
}

}  // extern "C"
}  // namespace cohort::test::model
