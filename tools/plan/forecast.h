#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "nvls/budget.h"
#include "topology/config.h"
#include "topology/layout.h"

namespace cohort::tools {

// Up to this many ranks every NVLink domain is examined; above it, an even sample.
inline constexpr int kMaxExaminedRanks = 131072;

// Ranks fill the nodes in order, one to a GPU.
struct Machine {
  int gpus_per_node = 8;
  int gpus_per_domain = 8;  // Of NVLink.
  int nccl_version = 22809;
  int slots = nvls::kDefaultSlots;         // In each domain; 0 means no multicast.
  std::optional<int> memory_budget_mib{};  // For communicators, on each GPU.
};

struct Extent {
  int least = 0;
  int most = 0;

  void Include(int value);
  std::string ToString() const;  // Such as "4" or "4-6".
};

// All groups of one kind or CPU twin.
struct KindForecast {
  std::string name;
  std::string label;  // GroupOptions::name.
  std::string lane;
  int groups = 0;
  Extent size = {};
  Extent nodes = {};
  int crossing_nodes = 0;  // Groups.
  int crossing_domains = 0;
  std::set<std::string> communicators = {};  // Those that serve its groups of several members.
};

// What a layout would take on a machine. Amounts are those of the worst rank or domain.
struct Forecast {
  Machine machine;
  Sharing sharing = Sharing::kLanes;
  bool warm = false;
  int nodes = 0;
  int domains = 0;
  int domains_examined = 0;
  std::vector<KindForecast> kinds = {};
  int groups = 0;         // On a GPU, of several members.
  int communicators = 0;  // Likewise.
  std::vector<nvls::Demand> demands = {};
  int slots = 0;
  std::set<std::string> without_nvls = {};
  int64_t gpu_memory_mib = 0;
  int64_t host_memory_mib = 0;
  int descriptors = 0;
  int threads = 0;
  std::vector<std::string> warnings = {};
};

Forecast MakeForecast(const internal::Layout& layout, Sharing sharing, bool warm,
                      const Machine& machine);

// How many blocks of `block` ranks, such as nodes, hold the ranks, which must ascend.
int BlocksSpanned(const std::vector<int>& ranks, int block);

}  // namespace cohort::tools
