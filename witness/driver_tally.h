#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "witness/resource.h"

namespace cohort::witness {

// By Resource: those that come from the driver's calls are its first.
using DriverCounts = std::array<int64_t, static_cast<size_t>(Resource::kBindingsFreed) + 1>;

struct MulticastObject {
  uint64_t number = 0;  // Later ones have higher numbers.
  uint32_t mark = 0;    // Of the thread that made or imported it; see ThreadMark.
  int bindings = 0;
};

// Follows successful driver calls to know what the driver holds. Handles that it did not see made
// are ignored. Not thread-safe.
class DriverTally {
 public:
  DriverTally() = default;
  DriverTally(const DriverTally&) = delete;
  DriverTally& operator=(const DriverTally&) = delete;

  // CUPTI's ids of the calls that Record needs.
  static std::span<const uint32_t> Calls();

  // `parameters` is CUPTI's structure for the call, after it returned.
  void Record(uint32_t call, const void* parameters, const void* context);

  // The end of a context frees what cuMemAlloc and cuMemHostAlloc made in it.
  void RecordEnd(const void* context);

  const DriverCounts& counts() const { return counts_; }
  std::vector<MulticastObject> multicast_objects() const;

 private:
  class Held;
  // Several entries under one key are references to one handle, or else a value that the driver
  // reused before the report of its release arrived. Either way the oldest goes first.
  using Table = std::multimap<uint64_t, std::shared_ptr<Held>>;

  std::shared_ptr<Held> Hold(Resource resource, int64_t bytes, const void* context = nullptr);
  // For a handle that is a multicast object, or may turn out to be one.
  std::shared_ptr<Held> HoldMarked(Resource resource);
  std::shared_ptr<Held> Handle(uint64_t handle) const;
  std::shared_ptr<Held> MappedAt(uint64_t address) const;
  void Map(uint64_t address, int64_t bytes, uint64_t handle);
  void Bind(uint64_t multicast, uint64_t offset, int64_t bytes, std::shared_ptr<Held> memory);

  DriverCounts counts_ = {};  // Outlives the tables, whose entries count themselves out.
  uint64_t held_so_far_ = 0;
  Table handles_;
  Table mappings_;
  Table reservations_;
  Table device_memory_;
  Table pinned_memory_;
};

}  // namespace cohort::witness
