#include "witness/driver_tally.h"

#include <cupti.h>

#include <optional>
#include <set>

#include "witness/thread_mark.h"

namespace cohort::witness {
namespace {

std::optional<Resource> BytesOf(Resource resource) {
  switch (resource) {
    case Resource::kMulticastBindings:
      return Resource::kMulticastBoundBytes;
    case Resource::kAllocations:
      return Resource::kAllocationBytes;
    case Resource::kDeviceAllocations:
      return Resource::kDeviceAllocationBytes;
    case Resource::kPinnedAllocations:
      return Resource::kPinnedBytes;
    case Resource::kMappings:
      return Resource::kMappedBytes;
    case Resource::kReservations:
      return Resource::kReservedBytes;
    default:
      return std::nullopt;
  }
}

template <typename Table>
void EraseOldest(Table& table, uint64_t key) {
  const auto entry = table.lower_bound(key);
  if (entry != table.end() && entry->first == key) table.erase(entry);
}

uint64_t Key(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

}  // namespace

// One thing that the driver holds, counted for as long as anything refers to it. That mirrors the
// driver: memory outlives its released handle while it is mapped or bound.
class DriverTally::Held {
 public:
  Held(DriverCounts& counts, Resource resource, int64_t bytes, const void* made_in)
      : context(made_in), counts_(counts), resource_(resource), bytes_(bytes) {
    Count(+1);
  }
  ~Held() { Count(-1); }
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;

  Resource resource() const { return resource_; }
  int64_t bytes() const { return bytes_; }

  // An imported handle shows its kind and size only when it is used.
  void Become(Resource resource, int64_t bytes) {
    Count(-1);
    resource_ = resource;
    bytes_ = bytes;
    Count(+1);
  }

  const void* const context;
  MulticastObject origin;
  std::shared_ptr<Held> target;  // Of a mapping or a binding.
  Table bindings;                // Of a multicast object, by offset. They end with it.

 private:
  int64_t& At(Resource resource) { return counts_[static_cast<size_t>(resource)]; }

  void Count(int sign) {
    At(resource_) += sign;
    if (const std::optional<Resource> bytes = BytesOf(resource_)) At(*bytes) += sign * bytes_;
    if (resource_ == Resource::kMulticastBindings) {
      ++At(sign > 0 ? Resource::kBindingsMade : Resource::kBindingsFreed);
    }
  }

  DriverCounts& counts_;
  Resource resource_;
  int64_t bytes_;
};

std::shared_ptr<DriverTally::Held> DriverTally::Hold(Resource resource, int64_t bytes,
                                                     const void* context) {
  return std::make_shared<Held>(counts_, resource, bytes, context);
}

std::shared_ptr<DriverTally::Held> DriverTally::HoldMarked(Resource resource) {
  std::shared_ptr<Held> held = Hold(resource, 0);
  held->origin = {.number = ++held_so_far_, .mark = ThreadMark::Current()};
  return held;
}

std::vector<MulticastObject> DriverTally::multicast_objects() const {
  std::set<const Held*> all;
  for (const auto& [handle, held] : handles_) all.insert(held.get());
  for (const auto& [address, mapping] : mappings_) all.insert(mapping->target.get());
  std::vector<MulticastObject> objects;
  for (const Held* held : all) {
    if (held == nullptr || held->resource() != Resource::kMulticastObjects) continue;
    objects.emplace_back(held->origin).bindings = static_cast<int>(held->bindings.size());
  }
  return objects;
}

std::shared_ptr<DriverTally::Held> DriverTally::Handle(uint64_t handle) const {
  const auto [first, last] = handles_.equal_range(handle);
  return first == last ? nullptr : std::prev(last)->second;
}

std::shared_ptr<DriverTally::Held> DriverTally::MappedAt(uint64_t address) const {
  const auto after = mappings_.upper_bound(address);
  if (after == mappings_.begin()) return nullptr;
  const auto& [start, mapping] = *std::prev(after);
  return address < start + mapping->bytes() ? mapping->target : nullptr;
}

void DriverTally::Map(uint64_t address, int64_t bytes, uint64_t handle) {
  Held& mapping = *mappings_.emplace(address, Hold(Resource::kMappings, bytes))->second;
  mapping.target = Handle(handle);
  if (mapping.target != nullptr && mapping.target->bytes() < bytes) {
    mapping.target->Become(mapping.target->resource(), bytes);
  }
}

void DriverTally::Bind(uint64_t multicast, uint64_t offset, int64_t bytes,
                       std::shared_ptr<Held> memory) {
  const std::shared_ptr<Held> object = Handle(multicast);
  if (object == nullptr) return;
  object->Become(Resource::kMulticastObjects, 0);
  object->bindings.emplace(offset, Hold(Resource::kMulticastBindings, bytes))->second->target =
      std::move(memory);
}

// What each call does to the tables, with its parameters as `p`.
// clang-format off
#define COHORT_TALLIED_CALLS(X)                                                                    \
  X(cuMemCreate, handles_.emplace(*p.handle, Hold(Resource::kAllocations, p.size)))                \
  X(cuMemImportFromShareableHandle,                                                                \
    handles_.emplace(*p.handle, HoldMarked(Resource::kAllocations)))                               \
  X(cuMemRetainAllocationHandle,                                                                   \
    if (auto held = MappedAt(Key(p.addr))) handles_.emplace(*p.handle, std::move(held)))           \
  X(cuMemRelease, EraseOldest(handles_, p.handle))                                                 \
  X(cuMemAddressReserve, reservations_.emplace(*p.ptr, Hold(Resource::kReservations, p.size)))     \
  X(cuMemAddressFree, EraseOldest(reservations_, p.ptr))                                           \
  X(cuMemMap, Map(p.ptr, p.size, p.handle))                                                        \
  X(cuMemUnmap,                                                                                    \
    mappings_.erase(mappings_.lower_bound(p.ptr), mappings_.lower_bound(p.ptr + p.size)))          \
  X(cuMulticastCreate, handles_.emplace(*p.mcHandle, HoldMarked(Resource::kMulticastObjects)))     \
  X(cuMulticastAddDevice,                                                                          \
    if (auto held = Handle(p.mcHandle)) held->Become(Resource::kMulticastObjects, 0))              \
  X(cuMulticastBindMem, Bind(p.mcHandle, p.mcOffset, p.size, Handle(p.memHandle)))                 \
  X(cuMulticastBindAddr, Bind(p.mcHandle, p.mcOffset, p.size, MappedAt(p.memptr)))                 \
  X(cuMulticastUnbind,                                                                             \
    if (auto held = Handle(p.mcHandle)) EraseOldest(held->bindings, p.mcOffset))                   \
  X(cuMemAlloc_v2, device_memory(*p.dptr, p.bytesize))                                             \
  X(cuMemAllocPitch_v2, device_memory(*p.dptr, *p.pPitch * p.Height))                              \
  X(cuMemAllocManaged, device_memory(*p.dptr, p.bytesize))                                         \
  X(cuMemFree_v2, EraseOldest(device_memory_, p.dptr))                                             \
  X(cuMemHostAlloc, pinned_memory(*p.pp, p.bytesize))                                              \
  X(cuMemAllocHost_v2, pinned_memory(*p.pp, p.bytesize))                                           \
  X(cuMemFreeHost, EraseOldest(pinned_memory_, Key(p.p)))
// clang-format on

std::span<const uint32_t> DriverTally::Calls() {
#define COHORT_CALL_ID(name, effect) CUPTI_DRIVER_TRACE_CBID_##name,
  static constexpr uint32_t kCalls[] = {COHORT_TALLIED_CALLS(COHORT_CALL_ID)};
#undef COHORT_CALL_ID
  return kCalls;
}

void DriverTally::Record(uint32_t call, const void* parameters, const void* context) {
  const auto device_memory = [&](CUdeviceptr address, int64_t bytes) {
    if (address == 0) return;
    device_memory_.emplace(address, Hold(Resource::kDeviceAllocations, bytes, context));
  };
  const auto pinned_memory = [&](const void* address, int64_t bytes) {
    if (address == nullptr) return;
    pinned_memory_.emplace(Key(address), Hold(Resource::kPinnedAllocations, bytes, context));
  };
  switch (call) {
#define COHORT_CALL_CASE(name, effect)                              \
  case CUPTI_DRIVER_TRACE_CBID_##name: {                            \
    const auto& p = *static_cast<const name##_params*>(parameters); \
    effect;                                                         \
    break;                                                          \
  }
    COHORT_TALLIED_CALLS(COHORT_CALL_CASE)
#undef COHORT_CALL_CASE
    default:
      break;
  }
}

void DriverTally::RecordEnd(const void* context) {
  for (Table* table : {&device_memory_, &pinned_memory_}) {
    std::erase_if(*table, [&](const auto& entry) { return entry.second->context == context; });
  }
}

}  // namespace cohort::witness
