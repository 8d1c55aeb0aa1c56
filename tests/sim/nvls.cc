#include "tests/sim/nvls.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "tests/sim/communicator.h"

namespace cohort::test::model {
namespace {

constexpr size_t kPageBytes = 4096;
constexpr size_t kCreditBytes = kGranularity;
constexpr size_t kDataBytes = 16 * kGranularity;
constexpr size_t kMergedBytes = size_t{1} << 40;
constexpr CUmemAllocationHandleType kByDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

bool Merged() { return Version() >= 23200; }

ncclResult_t BindFailure(size_t size, CUresult result) {
  return Warn(ncclUnhandledCudaError,
              "Failed to bind NVLink SHARP (NVLS) Multicast memory of size " +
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
    const CUmemGenericAllocationHandle group = own.handle ? own.handle : nvls.own_->credits.handle;
    if (bound.size != 0) cuMulticastUnbind(group, nvls.device_, bound.address, bound.size);
    nvls.Release(own);
  }

  Nvls& nvls;
  const Range range;
  bool unsupported = false;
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
    SIM_TRY(CheckCuda(cuMulticastCreate(&group.handle, &properties)));
    int descriptor = -1;
    SIM_TRY(CheckCuda(cuMemExportToShareableHandle(&descriptor, group.handle, kByDescriptor, 0)));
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
    SIM_TRY(CheckCuda(result));
  }
  SIM_TRY(CheckCuda(cuMulticastAddDevice(group.handle, device_)));
  return channel_.Step(Channel::kHost, Hash("devices added"));
}

// Binds credits or data, with each version's way of failing.
ncclResult_t Nvls::BindOwn(Multicast& group, size_t offset, size_t size) {
  Buffer memory;
  SIM_TRY(CheckCuda(memory.Allocate(device_, size)));
  const CUresult result = cuMulticastBindMem(group.handle, offset, memory.handle, 0, size, 0);
  if (result == CUDA_SUCCESS) {
    group.slices.push_back({offset, memory});
    return group.mapped ? ncclSuccess : CheckCuda(group.Map(device_, size));
  }
  memory.Release();
  transport_ = false;
  if (Version() < 23100) group = {};    // The handle leaks.
  own_->forgotten = Version() < 22902;  // So do the credits, if they are bound.
  if (Version() < 22902 && Parameter("NCCL_NVLS_ENABLE", 2) != 1) {
    multimem_ = false;
    return ncclSuccess;
  }
  return BindFailure(size, result);
}

CUresult Nvls::Release(Multicast& group) const {
  for (Multicast::Slice& slice : std::exchange(group.slices, {})) {
    SIM_TRY(cuMulticastUnbind(group.handle, device_, slice.offset, slice.memory.size));
    SIM_TRY(slice.memory.Release());
  }
  return group.Release();
}

void Nvls::Borrow(const Nvls& parent) {
  if (!parent.transport_) return;
  own_ = parent.own_;
  ++own_->users;
}

ncclResult_t Nvls::SetUp(int rank, int size, std::vector<int> local, bool transport,
                         bool multimem) {
  all_local_ = std::ssize(local) == size;
  rank_ = rank;
  local_ = std::move(local);
  transport_ = transport;
  multimem_ = multimem;
  if (!transport_ || in_use()) return ncclSuccess;
  own_->next_slice = kCreditBytes + kDataBytes;
  SIM_TRY(Create(own_->credits, Merged() ? kMergedBytes : kCreditBytes));
  return BindOwn(own_->credits, 0, kCreditBytes);
}

size_t Nvls::bytes() const {
  const size_t slices = own_->credits.slices.size() + own_->data.slices.size();
  return (slices > 0 ? kCreditBytes : 0) + (slices > 1 ? kDataBytes : 0);
}

// As real NCCL chooses on the emulated switch. Six and seven members are a guess.
bool Nvls::Wins(size_t bytes) const {
  if (!transport_ || NvlsIsExcluded()) return false;
  const size_t from_mib = local_.size() < 8 ? 4 : 2;
  return NvlsIsForced() || (local_.size() > 4 && bytes >= from_mib << 20);
}

// A rank whose credits failed unseen skips this. Its peers take its next barrier for theirs, and
// then wait in the driver for its device, where no abort reaches them.
ncclResult_t Nvls::BindDataInInit() {
  std::vector<uint64_t> all;
  SIM_TRY(channel_.Exchange(Hash("has credits"), transport_, all));
  if (!transport_ || std::ranges::all_of(local_, [&](int peer) { return all[peer] != 0; })) {
    return BindData();
  }
  const CUmulticastObjectProp properties = {static_cast<unsigned>(local_.size()), kDataBytes,
                                            kByDescriptor, 0};
  SIM_TRY(CheckCuda(cuMulticastCreate(&own_->data.handle, &properties)));
  SIM_TRY(CheckCuda(cuMulticastAddDevice(own_->data.handle, device_)));
  return BindOwn(own_->data, 0, kDataBytes);
}

ncclResult_t Nvls::BindData() {
  if (!transport_ || own_->data_bound) return ncclSuccess;
  own_->data_bound = true;
  if (Merged()) return BindOwn(own_->credits, kCreditBytes, kDataBytes);
  SIM_TRY(Create(own_->data, kDataBytes));
  return BindOwn(own_->data, 0, kDataBytes);
}

// Of those that hold the range, the one that starts first.
std::shared_ptr<Nvls::Registration> Nvls::Find(Range range, bool create) {
  const std::lock_guard lock(mutex_);
  std::erase_if(registrations_, [](const auto& registration) { return registration.expired(); });
  std::shared_ptr<Registration> found;
  for (const auto& each : registrations_) {
    std::shared_ptr<Registration> one = each.lock();
    if (!one || !one->range.Contains(range.address, range.size)) continue;
    if (!found || one->range.address < found->range.address) found = std::move(one);
  }
  if (found || !create) return found;
  const CUdeviceptr begin = range.address / kPageBytes * kPageBytes;
  const CUdeviceptr end = (range.address + range.size + kPageBytes - 1) / kPageBytes * kPageBytes;
  found = std::make_shared<Registration>(*this, Range{begin, end - begin});
  registrations_.push_back(found);
  return found;
}

// A bind that fails on any rank makes all fall back quietly. Before 2.32, NCCL does not look
// whether the registration is bound already, and loses the object that it had.
ncclResult_t Nvls::BindRegistered(Range range, bool& bound) {
  Registration& registration = *Find(range, /*create=*/false);
  registration.unsupported = registration.range.address % kGranularity != 0;
  std::vector<uint64_t> all;
  SIM_TRY(channel_.Exchange(Hash("buffer size"),
                            registration.unsupported ? 0 : RoundUp(registration.range.size), all));
  const Range slice = {Merged() ? own_->next_slice : 0, *std::ranges::min_element(all)};
  if (slice.size == 0) return ncclSuccess;
  own_->next_slice += slice.size;
  if (const Range old = Merged() ? std::exchange(registration.bound, {}) : Range(); old.size != 0) {
    cuMulticastUnbind(own_->credits.handle, device_, old.address, old.size);
  }
  Multicast own;
  if (!Merged()) SIM_TRY(Create(own, slice.size));
  const CUmemGenericAllocationHandle group = Merged() ? own_->credits.handle : own.handle;
  const CUresult result =
      cuMulticastBindAddr(group, slice.address, registration.range.address, slice.size, 0);
  SIM_TRY(channel_.Exchange(Hash("buffer bound"), result, all));
  bound = *std::ranges::max_element(all) == CUDA_SUCCESS;
  if (!bound) {
    if (result == CUDA_SUCCESS) cuMulticastUnbind(group, device_, slice.address, slice.size);
    return CheckCuda(Release(own));
  }
  registration.own = own;
  registration.bound = slice;
  return Merged() ? ncclSuccess : CheckCuda(registration.own.Map(device_, slice.size));
}

ncclResult_t Nvls::BindBuffers(Range in, Range out, bool capturing,
                               std::vector<std::shared_ptr<Registration>>& used, bool& bound) {
  enum Vote { kInUnbound = 1, kOutUnbound = 2, kUnfit = 4 };
  if (spans_nodes_) return ncclSuccess;
  // A graph registers the whole allocation.
  const bool for_graph = capturing && Parameter("NCCL_GRAPH_REGISTER", 1) != 0;
  const auto find = [&](Range range) {
    return Find(for_graph ? MappingAt(range.address).value_or(range) : range, for_graph);
  };
  const std::shared_ptr<Registration> source = find(in), target = find(out);
  if (!source || !target) return ncclSuccess;
  const bool unfit = source->unsupported || target->unsupported || !MappingAt(in.address) ||
                     !MappingAt(out.address);
  std::vector<uint64_t> all;
  SIM_TRY(channel_.Exchange(Hash("buffers"),
                            (source->bound.size == 0 ? kInUnbound : 0) |
                                (target->bound.size == 0 ? kOutUnbound : 0) | (unfit ? kUnfit : 0),
                            all));
  uint64_t votes = 0;
  for (const uint64_t vote : all) votes |= vote;
  bound = (votes & kUnfit) == 0;
  if (bound && (votes & kInUnbound)) SIM_TRY(BindRegistered(in, bound));
  if (bound && (votes & kOutUnbound)) SIM_TRY(BindRegistered(out, bound));
  if (bound && for_graph) used.insert(used.end(), {source, target});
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

// A window is a registration too, and no more than that unless NVLink joins all ranks.
ncclResult_t Nvls::RegisterWindow(Range range, bool symmetric, ncclWindow_t* window) {
  std::shared_ptr<Registration> registration = Find(range, /*create=*/true);
  CUmemGenericAllocationHandle memory = 0;
  Range bound;
  const bool mapped =
      all_local_ && Parameter("NCCL_WIN_ENABLE", 1) != 0 && Parameter("NCCL_CUMEM_ENABLE", 1) != 0;
  if (mapped) {
    const std::optional<Range> whole = MappingAt(range.address);
    if (!whole) return CheckCuda(CUDA_ERROR_INVALID_VALUE);
    if ((range.address - whole->address) % NCCL_WIN_REQUIRED_ALIGNMENT != 0) {
      return Warn(ncclInvalidArgument, "Window address must be suitably aligned.");
    }
    SIM_TRY(channel_.Step(Channel::kHost, Hash("window")));
    const bool multicast = multimem_ && (symmetric || Version() < 22800);
    if (multicast && for_windows_.handle == 0) SIM_TRY(Create(for_windows_, kMergedBytes));
    SIM_TRY(
        CheckCuda(cuMemRetainAllocationHandle(&memory, reinterpret_cast<void*>(range.address))));
    bound = {next_window_, multicast ? whole->size : 0};
    next_window_ += bound.size;
    if (const CUresult result = multicast ? cuMulticastBindMem(for_windows_.handle, bound.address,
                                                               memory, 0, bound.size, 0)
                                          : CUDA_SUCCESS) {
      cuMemRelease(memory);
      return CheckCuda(result);
    }
  }
  *window = NewHandle<ncclWindow_t>();
  const std::lock_guard lock(mutex_);
  Window& made = windows_[*window];
  made.memory = memory;
  made.symmetric = mapped && symmetric ? range : Range();
  made.bound = bound;
  made.registration = std::move(registration);
  return ncclSuccess;
}

bool Nvls::InWindow(Range range) {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(windows_, [&](const auto& window) {
    return window.second.symmetric.Contains(range.address, range.size);
  });
}

ncclResult_t Nvls::DeregisterWindow(ncclWindow_t window) {
  const std::lock_guard lock(mutex_);
  const auto taken = windows_.extract(window);
  if (taken.empty()) {
    Misuse("ncclCommWindowDeregister of a window that is already released, or another's");
  }
  if (const Range bound = taken.mapped().bound; bound.size != 0) {
    SIM_TRY(CheckCuda(cuMulticastUnbind(for_windows_.handle, device_, bound.address, bound.size)));
  }
  return taken.mapped().memory ? CheckCuda(cuMemRelease(taken.mapped().memory)) : ncclSuccess;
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
  if (--own_->users > 0 || own_->forgotten) return;
  Release(own_->data);
  Release(own_->credits);
}

extern "C" {

ncclResult_t ncclMemAlloc(void** pointer, size_t size) {
  SIM_TRY(Admit(__func__));
  const InsideNccl inside;
  const CUdevice device = StartRuntime();
  Buffer buffer;
  SIM_TRY(CheckCuda(Parameter("NCCL_CUMEM_ENABLE", 1) != 0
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
  if (buffer.handle == 0) return CheckCuda(cuMemFree(buffer.address));
  SIM_TRY(CheckCuda(cuMemRetainAllocationHandle(&buffer.handle, pointer)));
  SIM_TRY(CheckCuda(cuMemRelease(buffer.handle)));
  return CheckCuda(buffer.Release());
}

}  // extern "C"
}  // namespace cohort::test::model
