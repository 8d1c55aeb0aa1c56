#include "gpu/device.h"

namespace cohort::gpu {

absl::StatusOr<std::shared_ptr<const Device>> Device::Open(int ordinal) {
  COHORT_ASSIGN_OR_RETURN(const Driver* driver, Driver::Load());
  CUdevice handle = 0;
  COHORT_RETURN_IF_ERROR(COHORT_CU(*driver, cuDeviceGet, &handle, ordinal));
  CUcontext context = nullptr;
  COHORT_RETURN_IF_ERROR(COHORT_CU(*driver, cuDevicePrimaryCtxRetain, &context, handle));
  return std::shared_ptr<const Device>(new Device(*driver, ordinal, handle, context));
}

Device::~Device() { driver_.cuDevicePrimaryCtxRelease(handle_); }

ScopedRelaxedCapture::ScopedRelaxedCapture(const Device& device) : device_(device) {
  device.driver().cuThreadExchangeStreamCaptureMode(&mode_);
}

ScopedRelaxedCapture::~ScopedRelaxedCapture() {
  device_.driver().cuThreadExchangeStreamCaptureMode(&mode_);
}

void Releaser::operator()(CUstream stream) const {
  const ScopedContext current(*device);
  device->driver().cuStreamDestroy(stream);
}

void Releaser::operator()(CUevent event) const {
  const ScopedContext current(*device);
  device->driver().cuEventDestroy(event);
}

void Releaser::operator()(std::byte* device_memory) const {
  const ScopedContext current(*device);
  device->driver().cuMemFree(Address(device_memory));
}

absl::StatusOr<Stream> MakeStream(const std::shared_ptr<const Device>& device, bool high_priority) {
  const ScopedContext current(*device);
  int low = 0;
  int high = 0;
  COHORT_RETURN_IF_ERROR(COHORT_CU(device->driver(), cuCtxGetStreamPriorityRange, &low, &high));
  CUstream stream = nullptr;
  COHORT_RETURN_IF_ERROR(COHORT_CU(device->driver(), cuStreamCreateWithPriority, &stream,
                                   CU_STREAM_NON_BLOCKING, high_priority ? high : low));
  return Stream(stream, {device});
}

absl::StatusOr<Event> MakeEvent(const std::shared_ptr<const Device>& device) {
  const ScopedContext current(*device);
  CUevent event = nullptr;
  COHORT_RETURN_IF_ERROR(
      COHORT_CU(device->driver(), cuEventCreate, &event, CU_EVENT_DISABLE_TIMING));
  return Event(event, {device});
}

absl::StatusOr<DeviceMemory> MakeDeviceMemory(const std::shared_ptr<const Device>& device,
                                              size_t bytes) {
  const ScopedContext current(*device);
  CUdeviceptr address = 0;
  COHORT_RETURN_IF_ERROR(COHORT_CU(device->driver(), cuMemAlloc, &address, bytes));
  return DeviceMemory(reinterpret_cast<std::byte*>(address), {device});
}

}  // namespace cohort::gpu
