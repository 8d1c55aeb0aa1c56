// A libcuda.so.1 that adds to the simulator's what the switch needs of a real one. Its launches run
// nothing, and only note that they were reached. A kernel's handle is the address of its name.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <utility>

namespace {

constexpr int kInvalidValue = 1;
constexpr int kInvalidHandle = 400;
constexpr size_t kParameterBytes = 16;  // Each kernel has one.

const char* reached = "";

// A name that starts with K stands for a CUkernel, one with ? for neither it nor a CUfunction.
bool Is(bool library_kernel, const char* handle) {
  return *handle != '?' && (*handle == 'K') == library_kernel;
}

int Name(bool library_kernel, const char** name, const char* handle) {
  *name = handle;
  return Is(library_kernel, handle) ? 0 : kInvalidHandle;
}

int Parameter(bool library_kernel, const char* handle, size_t index, size_t* offset, size_t* size) {
  *offset = 0;
  *size = kParameterBytes;
  return !Is(library_kernel, handle) ? kInvalidHandle : index == 0 ? 0 : kInvalidValue;
}

template <typename... Arguments>
int Simulated(const char* symbol, Arguments... arguments) {
  void* const function = dlsym(dlopen("libsimulated-cuda.so", RTLD_NOW), symbol);
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

}  // namespace

extern "C" {

// The launch that was last reached since the last call of this.
const char* takeReached() { return std::exchange(reached, ""); }

#define LAUNCH(symbol) \
  int symbol() { return reached = #symbol, 0; }
#define LAUNCHES(symbol, suffix) LAUNCH(symbol) LAUNCH(symbol##suffix)
LAUNCHES(cuLaunchKernel, _ptsz)
LAUNCHES(cuLaunchKernelEx, _ptsz)
LAUNCHES(cuLaunchCooperativeKernel, _ptsz)
LAUNCHES(cuGraphAddKernelNode, _v2)
LAUNCHES(cuGraphKernelNodeSetParams, _v2)
LAUNCHES(cuGraphExecKernelNodeSetParams, _v2)
LAUNCHES(cuGraphAddNode, _v2)
LAUNCH(cuGraphNodeSetParams)
LAUNCH(cuGraphExecNodeSetParams)
LAUNCH(cuLaunchCooperativeKernelMultiDevice)
LAUNCH(cuLaunch)
LAUNCH(cuLaunchGrid)
LAUNCH(cuLaunchGridAsync)
LAUNCH(cuGraphLaunch_ptsz)
LAUNCH(cuLaunchOfTomorrow)

int cuFuncGetName(const char** name, const char* handle) { return Name(false, name, handle); }
int cuKernelGetName(const char** name, const char* handle) { return Name(true, name, handle); }
int cuFuncGetParamInfo(const char* handle, size_t index, size_t* offset, size_t* size) {
  return Parameter(false, handle, index, offset, size);
}
int cuKernelGetParamInfo(const char* handle, size_t index, size_t* offset, size_t* size) {
  return Parameter(true, handle, index, offset, size);
}

int cuDeviceGetPCIBusId(char* text, int size, int) {
  std::snprintf(text, size, "0000:01:00.0");
  return 0;
}

int cuDeviceGetUuid(void* uuid, int device) {
  return Simulated("cuDeviceGetUuid_v2", uuid, device);
}

// TEST_ATTRIBUTE_75=8 makes it an Ampere.
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  const int result = Simulated(__func__, value, attribute, device);
  const std::string variable = "TEST_ATTRIBUTE_" + std::to_string(attribute);
  if (const char* const text = std::getenv(variable.c_str()))
    *value = std::strtol(text, nullptr, 10);
  return result;
}

int cuGetProcAddress_v2(const char* name, void** function) {
  void* const self = dlopen("libcohort-switch-real-cuda.so", RTLD_NOW);
  *function = dlsym(self, (std::string(name) + "_v2").c_str());
  if (*function == nullptr) *function = dlsym(self, name);
  return 0;
}

}  // extern "C"
