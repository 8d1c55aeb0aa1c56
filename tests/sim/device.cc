// The driver's start, its devices and their primary contexts.
#include <dlfcn.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "tests/sim/driver.h"
#include "tests/sim/process.h"
#include "tests/sim/world.h"

namespace cohort::test::model {
namespace {

struct Context {
  std::atomic<int> references = 0;
  bool held_by_runtime = false;
};

struct Devices {
  Devices() {
    const int count = Setting("SIM_GPUS", 8);
    if (count < 0 || count > kMaxGpus) BadSetting("SIM_GPUS must be 0 to 64");
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    for (int i = 0; visible == nullptr && i < count; ++i) gpus.push_back(WorldGpu(i));
    for (char* end = nullptr; visible != nullptr; visible = *end == ',' ? end + 1 : nullptr) {
      const int index = std::strtol(visible, &end, 10);
      if (end == visible || index < 0 || index >= count || gpus.size() == kMaxGpus) break;
      gpus.push_back(WorldGpu(index));
    }
  }

  std::vector<int> gpus;
  const bool multicast = Setting("SIM_MULTICAST", 1) != 0;
  const int clique = Setting("SIM_CLIQUE", 0);
  const bool fabric = Setting("SIM_FABRIC", 0) != 0 || clique != 0;
  std::recursive_mutex mutex;  // An injected library may call back into cuInit.
  Context contexts[kMaxGpus];
};

Devices& devices() { return Immortal<Devices>(); }

std::atomic<bool> initialized = false;
std::atomic<Tracer> tracer = nullptr;
thread_local Context* current = nullptr;
thread_local bool in_host_function = false;

void Inject() {
  const char* path = std::getenv("CUDA_INJECTION64_PATH");
  void* library = path && *path ? dlopen(path, RTLD_NOW) : nullptr;
  void* start = library ? dlsym(library, "InitializeInjection") : nullptr;
  if (start) reinterpret_cast<int (*)()>(start)();
}

CUresult Initialize() {
  const std::lock_guard lock(devices().mutex);
  if (devices().gpus.empty()) return CUDA_ERROR_NO_DEVICE;
  if (initialized.exchange(true)) return CUDA_SUCCESS;
  WatchForExit();
  StartCallbackThread();
  Inject();
  return CUDA_SUCCESS;
}

Context* Retain(CUdevice device) {
  const std::lock_guard lock(devices().mutex);
  Context& context = devices().contexts[device];
  if (context.references == 0) StartLegacyStream(device);
  ++context.references;
  return &context;
}

}  // namespace

CUresult Admit(const char* symbol, Needs needs) {
  SIM_TRY(static_cast<CUresult>(Enter(symbol)));
  if (needs == kNothing) return CUDA_SUCCESS;
  if (in_host_function) return CUDA_ERROR_NOT_PERMITTED;
  if (!initialized) return CUDA_ERROR_NOT_INITIALIZED;
  if (needs == kInit) return CUDA_SUCCESS;
  if (current == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  return current->references > 0 ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

bool IsDevice(CUdevice device) { return device >= 0 && device < std::ssize(devices().gpus); }
int WorldGpuOf(CUdevice device) { return devices().gpus[device]; }
bool HasMulticast() { return devices().multicast; }
bool HasFabric() { return devices().fabric; }
int Clique() { return devices().clique; }
CUdevice CurrentDevice() { return current ? current - devices().contexts : -1; }

CUdevice StartRuntime() {
  if (Initialize() != CUDA_SUCCESS) return -1;
  const std::lock_guard lock(devices().mutex);
  if (current == nullptr) current = &devices().contexts[0];
  if (!current->held_by_runtime) Retain(CurrentDevice())->held_by_runtime = true;
  return CurrentDevice();
}

void RunHostFunction(CUhostFn function, void* argument) {
  in_host_function = true;
  function(argument);
  in_host_function = false;
}

void SetTracer(Tracer function) { tracer = function; }

void Trace(const char* symbol, uint32_t id, const void* parameters, const CUresult* result,
           uint64_t* correlation) {
  if (const Tracer function = tracer) {
    function(symbol, id, parameters, result, reinterpret_cast<CUcontext>(current), correlation);
  }
}

extern "C" {

CUresult cuInit(unsigned flags) {
  SIM_ADMIT(kNothing);
  return flags == 0 ? Initialize() : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDriverGetVersion(int* version) {
  SIM_ADMIT(kNothing);
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
#define SIM_NAME(code)         \
  {                            \
    CUDA_##code, "CUDA_" #code \
  }
  // clang-format off
  static constexpr std::pair<CUresult, const char*> kNames[] = {
      SIM_NAME(SUCCESS), SIM_NAME(ERROR_INVALID_VALUE), SIM_NAME(ERROR_OUT_OF_MEMORY),
      SIM_NAME(ERROR_NOT_INITIALIZED), SIM_NAME(ERROR_DEINITIALIZED), SIM_NAME(ERROR_NO_DEVICE),
      SIM_NAME(ERROR_INVALID_DEVICE), SIM_NAME(ERROR_INVALID_CONTEXT), SIM_NAME(ERROR_NOT_READY),
      SIM_NAME(ERROR_OPERATING_SYSTEM), SIM_NAME(ERROR_INVALID_HANDLE), SIM_NAME(ERROR_UNKNOWN),
      SIM_NAME(ERROR_ILLEGAL_STATE), SIM_NAME(ERROR_ILLEGAL_ADDRESS), SIM_NAME(ERROR_LAUNCH_FAILED),
      SIM_NAME(ERROR_CONTEXT_IS_DESTROYED), SIM_NAME(ERROR_NOT_PERMITTED),
      SIM_NAME(ERROR_NOT_SUPPORTED), SIM_NAME(ERROR_SYSTEM_NOT_READY),
      SIM_NAME(ERROR_STREAM_CAPTURE_UNSUPPORTED), SIM_NAME(ERROR_STREAM_CAPTURE_INVALIDATED),
      SIM_NAME(ERROR_STREAM_CAPTURE_MERGE), SIM_NAME(ERROR_STREAM_CAPTURE_UNMATCHED),
      SIM_NAME(ERROR_STREAM_CAPTURE_UNJOINED), SIM_NAME(ERROR_STREAM_CAPTURE_ISOLATION),
      SIM_NAME(ERROR_STREAM_CAPTURE_IMPLICIT), SIM_NAME(ERROR_CAPTURED_EVENT),
      SIM_NAME(ERROR_STREAM_CAPTURE_WRONG_THREAD)};
  // clang-format on
#undef SIM_NAME
  *name = nullptr;
  for (const auto& [code, text] : kNames) {
    if (code == error) *name = text;
  }
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int* count) {
  SIM_ADMIT(kInit);
  *count = devices().gpus.size();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  SIM_ADMIT(kInit);
  if (!IsDevice(ordinal)) return CUDA_ERROR_INVALID_DEVICE;
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  SIM_ADMIT(kInit);
  if (!IsDevice(device)) return CUDA_ERROR_INVALID_DEVICE;
  std::snprintf(name, length, "Simulated GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* text, int length, CUdevice device) {
  SIM_ADMIT(kInit);
  if (!IsDevice(device)) return CUDA_ERROR_INVALID_DEVICE;
  std::snprintf(text, length, "0000:%02X:00.0", WorldGpuOf(device) % kMaxGpus + 1);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  SIM_ADMIT(kInit);
  if (!IsDevice(device)) return CUDA_ERROR_INVALID_DEVICE;
  const uint64_t halves[] = {Mix(WorldGpuOf(device), 0), Mix(WorldGpuOf(device), 1)};
  std::memcpy(uuid->bytes, halves, sizeof(halves));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  SIM_ADMIT(kInit);
  if (!IsDevice(device)) return CUDA_ERROR_INVALID_DEVICE;
  const std::pair<CUdevice_attribute, int> known[] = {
      {CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, HasMulticast()},
      {CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED, HasFabric()},
      {CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 1},
      {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1},
      {CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
      {CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, WorldGpuOf(device) % kMaxGpus + 1}};
  *value = 0;
  for (const auto& [which, answer] : known) {
    if (which == attribute) *value = answer;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  SIM_ADMIT(kInit);
  if (!IsDevice(device)) return CUDA_ERROR_INVALID_DEVICE;
  *context = reinterpret_cast<CUcontext>(Retain(device));
  return CUDA_SUCCESS;
}

// What the context holds outlives it here, so that a leak still shows.
CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  SIM_ADMIT(kInit);
  if (!IsDevice(device)) return CUDA_ERROR_INVALID_DEVICE;
  const std::lock_guard lock(devices().mutex);
  Context& context = devices().contexts[device];
  if (context.references == (context.held_by_runtime ? 1 : 0)) {
    Misuse("cuDevicePrimaryCtxRelease without a retain to match");
  }
  if (--context.references == 0) StopLegacyStream(device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  SIM_ADMIT(kInit);
  if (!IsDevice(device)) return CUDA_ERROR_INVALID_DEVICE;
  *flags = 0;
  *active = devices().contexts[device].references > 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  SIM_ADMIT(kInit);
  *context = reinterpret_cast<CUcontext>(current);
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  SIM_ADMIT(kInit);
  current = reinterpret_cast<Context*>(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  SIM_ADMIT(kContext);
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace cohort::test::model
