// A libnvidia-ml.so.1 of a machine with one GPU.
#include <cstring>

namespace {

constexpr int kInvalidArgument = 2;
constexpr int kNotFound = 6;
constexpr char kGpu = 0;  // Its address is the handle.

int Found(bool found, const void** device) {
  *device = &kGpu;
  return found ? 0 : kNotFound;
}

}  // namespace

extern "C" {

int nvmlDeviceGetCount_v2(unsigned* count) { return *count = 1, 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, const void** device) {
  return Found(index == 0, device);
}

int nvmlDeviceGetHandleByUUID(const char* uuid, const void** device) {
  return Found(std::strlen(uuid) == 40, device);
}

int nvmlDeviceGetCudaComputeCapability(const void* device, int* major, int* minor) {
  *major = 9;
  *minor = 0;
  return device == &kGpu ? 0 : kInvalidArgument;
}

int nvmlDeviceGetTemperature(const void* device, int, unsigned* degrees) {
  *degrees = 37;
  return device == &kGpu ? 0 : kInvalidArgument;
}

}  // extern "C"
