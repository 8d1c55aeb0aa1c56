#include "tests/sim/nvls.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "tests/sim/communicator.h"

namespace cohort::test::model {
namespace {

constexpr size_t kCreditBytes = kGranularity;
constexpr size_t kDataBytes = 16 * kGranularity;
constexpr size_t kMergedBytes = size_t{1} << 40;
constexpr CUmemAllocationHandleType kByDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

bool Merged() { return Version() >= 23200; }

ncclResult_t Check(CUresult result) { return CheckCuda("transport/nvls.cc", result); }

ncclResult_t BindFailure(const char* file, size_t size, CUresult result) {
  return Warn(ncclUnhandledCudaError,
              std::string(file) + ": Failed to bind NVLink SHARP (NVLS) Multicast memory of size " +
                  std::to_string(size) + " : CUDA error " + CudaErrorText(result) + ".");
}

CUdeviceptr Address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

// What ncclMemAlloc has handed out.
struct UserBuffers {
  std::mutex mutex;
  std::map<CUdeviceptr, Buffer> live;
};

}  // namespace

CUresult Buffer::Allocate(CUdevice device, size_t bytes, bool accessible) {
  CUmemAllocationProp properties = {};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, {device}};
  properties.requestedHandleTypes = kByDescriptor;
  SIM_TRY(cuMemCreate(&handle, bytes, &properties, 0));
  const CUresult result = Map(device, bytes, accessible);
  if (result != CUDA_SUCCESS) Release();
  return result;
}

CUresult Buffer::Map(CUdevice device, size_t bytes, bool accessible) {
  size = bytes;
  SIM_TRY(cuMemAddressReserve(&address, size, kGranularity, 0, 0));
  SIM_TRY(cuMemMap(address, size, 0, handle, 0));
  mapped = true;
  const CUmemAccessDesc access = {
      {CU_MEM_LOCATION_TYPE_DEVICE, {device}},
      accessible ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE};
  return cuMemSetAccess(address, size, &access, 1);
}

CUresult Buffer::Release() {
  const Buffer old = std::exchange(*this, {});
  if (old.mapped) SIM_TRY(cuMemUnmap(old.address, old.size));
  if (old.address) SIM_TRY(cuMemAddressFree(old.address, old.size));
  return old.handle ? cuMemRelease(old.handle) : CUDA_SUCCESS;
}

// It goes with its last handle or graph, which the communicator outlives.
struct Nvls::Registration {
  Registration(Nvls& owner, Range where) : nvls(owner), range(where) {}
  ~Registration() {
    const InsideNccl inside;
    const CUmemGenericAllocationHandle group = own.handle ? own.handle : nvls.credits_.handle;
    if (bound.size != 0) cuMulticastUnbind(group, nvls.device_, bound.address, bound.size);
    nvls.Release(own);
  }

  Nvls& nvls;
  const Range range;
  bool tried = false;
  Multicast own;
  Range bound;
  Counted counted{"registrations"};
};

// The first local rank makes the object, and nobody goes on until all have added their device.
ncclResult_t Nvls::Create(Multicast& group, size_t size) {
  uint64_t id = 0;
  if (rank_ == local_[0]) {
    const CUmulticastObjectProp properties = {static_cast<unsigned>(local_.size()), size,
                                              kByDescriptor, 0};
    SIM_TRY(Check(cuMulticastCreate(&group.handle, &properties)));
    int descriptor = -1;
    SIM_TRY(Check(cuMemExportToShareableHandle(&descriptor, group.handle, kByDescriptor, 0)));
    id = Hold::Import(descriptor)->id();
    close(descriptor);
  }
  std::vector<uint64_t> ids;
  SIM_TRY(channel_.Exchange(Hash("multicast"), id, ids));
  if (rank_ != local_[0]) {
    const std::unique_ptr<Hold> made = Hold::Find(ids[local_[0]]);
    if (!made) return ncclRemoteError;
    const intptr_t descriptor = made->Export();
    const CUresult result = cuMemImportFromShareableHandle(
        &group.handle, reinterpret_cast<void*>(descriptor), kByDescriptor);
    close(descriptor);
    SIM_TRY(Check(result));
  }
  SIM_TRY(Check(cuMulticastAddDevice(group.handle, device_)));
  return channel_.Step(Channel::kHost, Hash("devices added"));
}

// Binds credits or data, with each version's way of failing.
ncclResult_t Nvls::BindOwn(Multicast& group, size_t offset, size_t size) {
  Buffer memory;
  SIM_TRY(Check(memory.Allocate(device_, size)));
  const CUresult result = cuMulticastBindMem(group.handle, offset, memory.handle, 0, size, 0);
  if (result == CUDA_SUCCESS) {
    group.slices.push_back({offset, memory});
    return group.mapped ? ncclSuccess : Check(group.Map(device_, size));
  }
  memory.Release();
  transport_ = false;
  if (Version() < 23100) group = {};  // The handle leaks.
  if (Version() < 22902 && Parameter("NCCL_NVLS_ENABLE", 2) != 1) {
    multimem_ = false;
    forgotten_ = true;  // So do the credits, if they are bound.
    return ncclSuccess;
  }
  return BindFailure("transport/nvls.cc", size, result);
}

CUresult Nvls::Release(Multicast& group) const {
  for (Multicast::Slice& slice : std::exchange(group.slices, {})) {
    SIM_TRY(cuMulticastUnbind(group.handle, device_, slice.offset, slice.memory.size));
    SIM_TRY(slice.memory.Release());
  }
  return group.Release();
}

ncclResult_t Nvls::SetUp(int rank, std::vector<int> local, bool transport, bool multimem) {
  rank_ = rank;
  local_ = std::move(local);
  transport_ = transport;
  multimem_ = multimem;
  next_slice_ = kCreditBytes + kDataBytes;
  if (!transport_) return ncclSuccess;
  SIM_TRY(Create(credits_, Merged() ? kMergedBytes : kCreditBytes));
  return BindOwn(credits_, 0, kCreditBytes);
}

size_t Nvls::bytes() const {
  const size_t slices = credits_.slices.size() + data_.slices.size();
  return (slices > 0 ? kCreditBytes : 0) + (slices > 1 ? kDataBytes : 0);
}

ncclResult_t Nvls::BindData() {
  if (!transport_ || data_bound_) return ncclSuccess;
  data_bound_ = true;
  if (Merged()) return BindOwn(credits_, kCreditBytes, kDataBytes);
  SIM_TRY(Create(data_, kDataBytes));
  return BindOwn(data_, 0, kDataBytes);
}

std::shared_ptr<Nvls::Registration> Nvls::Find(Range range, bool create) {
  const std::lock_guard lock(mutex_);
  std::erase_if(registrations_, [](const auto& registration) { return registration.expired(); });
  for (const auto& each : registrations_) {
    std::shared_ptr<Registration> registration = each.lock();
    if (registration && registration->range.Contains(range.address, range.size))
      return registration;
  }
  if (!create) return nullptr;
  auto registration = std::make_shared<Registration>(*this, range);
  registrations_.push_back(registration);
  return registration;
}

// A bind that fails on any rank makes all fall back quietly.
ncclResult_t Nvls::BindRegistered(Registration& registration) {
  if (std::exchange(registration.tried, true)) return ncclSuccess;
  const Range whole = *MappingAt(registration.range.address);
  std::vector<uint64_t> all;
  SIM_TRY(channel_.Exchange(Hash("buffer size"), whole.size, all));
  const Range slice = {Merged() ? next_slice_ : 0, *std::ranges::min_element(all)};
  next_slice_ += slice.size;
  if (!Merged()) SIM_TRY(Create(registration.own, slice.size));
  const CUmemGenericAllocationHandle group = Merged() ? credits_.handle : registration.own.handle;
  const CUresult result = cuMulticastBindAddr(group, slice.address, whole.address, slice.size, 0);
  if (result == CUDA_SUCCESS) registration.bound = slice;
  SIM_TRY(channel_.Exchange(Hash("buffer bound"), result, all));
  if (*std::ranges::max_element(all) == CUDA_SUCCESS) {
    return Merged() ? ncclSuccess : Check(registration.own.Map(device_, slice.size));
  }
  registration.bound = {};
  if (result == CUDA_SUCCESS) cuMulticastUnbind(group, device_, slice.address, slice.size);
  return Check(Release(registration.own));
}

ncclResult_t Nvls::BindBuffers(Range in, Range out, bool capturing,
                               std::vector<std::shared_ptr<Registration>>& used) {
  if (!transport_ || !MappingAt(in.address) || !MappingAt(out.address)) return ncclSuccess;
  const bool create = capturing && Parameter("NCCL_GRAPH_REGISTER", 1) != 0;
  const std::shared_ptr<Registration> both[] = {Find(in, create), Find(out, create)};
  if (!both[0] || !both[1]) return ncclSuccess;
  for (const std::shared_ptr<Registration>& registration : both) {
    SIM_TRY(BindRegistered(*registration));
    if (capturing) used.push_back(registration);
  }
  return ncclSuccess;
}

void* Nvls::Register(Range range) {
  std::shared_ptr<Registration> registration = Find(range, /*create=*/true);
  const std::lock_guard lock(mutex_);
  return handles_.emplace(NewHandle<void*>(), std::move(registration)).first->first;
}

void Nvls::Deregister(void* handle) {
  const std::lock_guard lock(mutex_);
  if (handles_.erase(handle) == 0) {
    Misuse("ncclCommDeregister of a handle that is already released, or another communicator's");
  }
}

ncclResult_t Nvls::RegisterWindow(Range range, bool symmetric, ncclWindow_t* window) {
  const std::optional<Range> whole = MappingAt(range.address);
  if (!whole || (range.address - whole->address) % NCCL_WIN_REQUIRED_ALIGNMENT != 0) {
    return Warn(ncclInvalidArgument, "Window memory must come from cuMemCreate and be aligned.");
  }
  SIM_TRY(channel_.Step(Channel::kHost, Hash("window")));
  const bool multicast = multimem_ && (symmetric || Version() < 22800);
  if (multicast && for_windows_.handle == 0) SIM_TRY(Create(for_windows_, kMergedBytes));
  CUmemGenericAllocationHandle memory = 0;
  SIM_TRY(Check(cuMemRetainAllocationHandle(&memory, reinterpret_cast<void*>(range.address))));
  const Range bound = {next_window_, multicast ? whole->size : 0};
  next_window_ += bound.size;
  if (const CUresult result = multicast ? cuMulticastBindMem(for_windows_.handle, bound.address,
                                                             memory, 0, bound.size, 0)
                                        : CUDA_SUCCESS) {
    cuMemRelease(memory);
    return BindFailure("dev_runtime.cc", bound.size, result);
  }
  *window = NewHandle<ncclWindow_t>();
  const std::lock_guard lock(mutex_);
  windows_[*window].memory = memory;
  windows_[*window].bound = bound;
  return ncclSuccess;
}

ncclResult_t Nvls::DeregisterWindow(ncclWindow_t window) {
  const std::lock_guard lock(mutex_);
  const auto taken = windows_.extract(window);
  if (taken.empty()) {
    Misuse("ncclCommWindowDeregister of a window that is already released, or another's");
  }
  if (const Range bound = taken.mapped().bound; bound.size != 0) {
    SIM_TRY(Check(cuMulticastUnbind(for_windows_.handle, device_, bound.address, bound.size)));
  }
  return taken.mapped().memory ? Check(cuMemRelease(taken.mapped().memory)) : ncclSuccess;
}

void Nvls::Free() {
  const bool leaks_window_memory = Version() >= 22803 && Version() <= 22903;
  while (!windows_.empty()) {
    auto& [handle, window] = *windows_.begin();
    if (leaks_window_memory) window.memory = 0;
    DeregisterWindow(handle);
  }
  Release(for_windows_);
  handles_.clear();
  if (forgotten_) return;
  Release(data_);
  Release(credits_);
}

extern "C" {

ncclResult_t ncclMemAlloc(void** pointer, size_t size) {
  SIM_TRY(Admit(__func__));
  const InsideNccl inside;
  const CUdevice device = StartRuntime();
  Buffer buffer;
  SIM_TRY(CheckCuda("allocator.cc", Parameter("NCCL_CUMEM_ENABLE", 1) != 0
                                        ? buffer.Allocate(device, RoundUp(size), true)
                                        : cuMemAlloc(&buffer.address, size)));
  *pointer = reinterpret_cast<void*>(buffer.address);
  const std::lock_guard lock(Immortal<UserBuffers>().mutex);
  Immortal<UserBuffers>().live[buffer.address] = buffer;
  return ncclSuccess;
}

ncclResult_t ncclMemFree(void* pointer) {
  SIM_TRY(Admit(__func__));
  if (pointer == nullptr) return ncclSuccess;
  const InsideNccl inside;
  StartRuntime();
  std::unique_lock lock(Immortal<UserBuffers>().mutex);
  const auto taken = Immortal<UserBuffers>().live.extract(Address(pointer));
  lock.unlock();
  if (taken.empty()) Misuse("ncclMemFree of memory that is already free, or not from ncclMemAlloc");
  Buffer& buffer = taken.mapped();
  if (buffer.handle == 0) return CheckCuda("allocator.cc", cuMemFree(buffer.address));
  SIM_TRY(CheckCuda("allocator.cc", cuMemRetainAllocationHandle(&buffer.handle, pointer)));
  SIM_TRY(CheckCuda("allocator.cc", cuMemRelease(buffer.handle)));
  return CheckCuda("allocator.cc", buffer.Release());
}

}  // extern "C"
}  // namespace cohort::test::model
