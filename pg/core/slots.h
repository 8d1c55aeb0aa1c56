#pragma once

#include <set>
#include <string>
#include <vector>

#include "pg/core/entries.h"
#include "pg/core/session.h"

namespace cohort::internal {

// How many of the members are in this rank's NVLink domain.
int LocalMembers(const Core& core, const Members& members);

// Whether this NCCL, with these options, can make a communicator without NVLS.
bool CanDenyNvls(const Core& core);

// What this rank may still take of its domain's budget without asking anyone.
double FreeSlotShare(Core& core);

struct SlotRequest {
  std::string name;  // Requests of one name, on all ranks, are granted or denied together.
  Members members;
  int slots = 0;  // In this domain.
  int priority = 0;
};

// Decides, alike on all of the meeting's members, which requests get their slots, and gives the
// names that do not. Without `may_deny`, all must fit. It takes rounds only where NVLS works, and
// ends with a vote. Charge what was granted to the ledger straight after.
absl::StatusOr<std::set<std::string>> ReserveSlots(Session& session,
                                                   const std::shared_ptr<Meeting>& meeting,
                                                   const std::vector<SlotRequest>& requests,
                                                   int keep_free, bool may_deny);

// ReserveSlots for new links, which it then marks and charges.
absl::Status GrantNvls(Session& session, const std::shared_ptr<Meeting>& meeting,
                       const Links& links, int keep_free);

// Adds who holds slots on this rank, and what to do about it.
absl::Status WithSlotHolders(Core& core, const absl::Status& status);

}  // namespace cohort::internal
