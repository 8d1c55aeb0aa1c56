// What hangs on groups, one kind of resource to a file. pg/registry.h has the contracts. Each
// function gives the parts of an attachment.
#pragma once

#include "pg/coordination/errors.h"
#include "pg/lifecycle/multicast_budget.h"

namespace cohort {

class Attachment::State {
 public:
  std::weak_ptr<Handles::Owner> owner;
  internal::Resources parts;  // Never empty.
};

namespace internal {

absl::StatusOr<Resources> AttachGraph(Call& call, const GroupStates& groups, CUgraph_st* graph,
                                      CUgraphExec_st* executable, std::string name,
                                      const Site& site);
absl::StatusOr<Resources> AttachCallback(Call& call, const GroupStates& groups, Task release,
                                         std::string name, const Site& site);

// The groups must be on the GPU, and their communicators must have been made.
absl::StatusOr<Resources> RegisterBuffer(Call& call, MulticastBudget& budget, Releaser& releaser,
                                         const GroupStates& groups, void* buffer, size_t bytes,
                                         const Site& site);
absl::StatusOr<Resources> RegisterWindow(Call& call, MulticastBudget& budget, Releaser& releaser,
                                         const GroupStates& groups, void* buffer, size_t bytes,
                                         const Site& site);

absl::StatusOr<Resources> AllocateSymmetric(Call& call, MulticastBudget& budget, Releaser& releaser,
                                            const std::shared_ptr<GroupState>& group, size_t bytes,
                                            const Site& site);
// The symmetric memory that holds the address, if any does.
Resources SymmetricMemoryAt(const Ledger& ledger, const void* address);

// `patience` is how long a copy may wait for room.
absl::StatusOr<Resources> NewStaging(Call& call, size_t capacity, absl::Duration patience,
                                     const Site& site);
Resources StagingPools(const Ledger& ledger);

// The stream of the group's communicator, which is made and enrolled the first time. Takes no turn.
absl::StatusOr<Stream> StreamOf(Ledger& ledger, const GroupState& group);

absl::Status NeedsNccl(std::string_view what);

// The live resource behind a handle of one part.
template <typename Part>
absl::StatusOr<const Part*> PartOf(const Attachment& handle) {
  const Handles::AttachmentState* state = Handles::StateOf(handle);
  if (state == nullptr || !state->parts[0]->Is<Part>()) {
    return StaleError("the handle is empty; get one from a registry");
  }
  COHORT_RETURN_IF_ERROR(state->parts[0]->Usable());
  return static_cast<const Part*>(state->parts[0].get());
}

}  // namespace internal
}  // namespace cohort
