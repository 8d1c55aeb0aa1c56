#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace cohort::nvls {

// No call tells a pool's size. These are users' reports, for 8 H200s and for a rack of 72 GPUs.
inline constexpr int kDefaultSlots = 128;
inline constexpr int kDefaultRackSlots = 1024;

// The multicast slots that one communicator takes in an NVLink domain that holds `local_members`
// of its members, once it has run a collective tuned to NVLS.
int CommunicatorSlots(int nccl_version, int local_members);

// The further slots that its first window takes.
int WindowSlots(int nccl_version, int local_members);

// The further slots that each registered buffer takes, at most.
int RegisteredBufferSlots(int nccl_version, int local_members);

// What all communicators of one name ask of an NVLink domain.
struct Demand {
  std::string name;
  int slots = 0;
  int local_members = 0;  // Of the largest of them: NVLS gains more the more GPUs it serves.
  int priority = 0;       // Negative never wants NVLS.
};

// Adds one communicator to the demand of its name. One that takes no slots is left out.
void AddDemand(std::vector<Demand>& demands, int nccl_version, std::string_view name,
               int local_members, int priority);

struct Grant {
  std::set<std::string> without_nvls;  // The names that must be made without it.
  int slots = 0;                       // What the others take.
};

// Fits demands into `available` slots: by priority, then local members, then name. The same input,
// in any order, gives the same answer. Unless `may_deny`, all must fit, those of negative priority
// too: the ResourceExhausted error says how many multicast slots are needed, by whom, and what
// would fit.
absl::StatusOr<Grant> Decide(std::vector<Demand> demands, int available, bool may_deny);

}  // namespace cohort::nvls
