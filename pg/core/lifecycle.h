#pragma once

#include <future>
#include <memory>

#include "pg/core/core.h"
#include "pg/core/entries.h"

// What Registry's methods do, by the file that does it. See pg/registry.h for the contracts.
namespace cohort::internal {

using GroupStates = std::vector<std::shared_ptr<GroupState>>;

// startup.cc
absl::Status Start(Core& core, std::shared_ptr<Transport> transport);

// layouts.cc
absl::Status Initialize(Core& core, LayoutConfig config, const Members& ranks, const Site& site);
absl::StatusOr<Report> Reconfigure(Core& core, LayoutConfig config, const Site& site);

// groups.cc
absl::StatusOr<Group> NewGroup(Core& core, absl::Span<const int> members, const GroupSpec& spec,
                               const Site& site);
absl::StatusOr<Group> DefaultGroup(Core& core, const Site& site);
absl::StatusOr<Group> Borrow(Core& core, NativeCommunicator native, absl::Span<const int> members,
                             std::string name, const Site& site);
absl::StatusOr<Group> Shrink(Core& core, const GroupState& group, const Members& lost,
                             const Site& site);
absl::Status WarmUp(Core& core);
absl::Status RollCall(Core& core);

// endings.cc
Report Refused(const absl::Status& why);
Report Destroy(Core& core);
std::shared_future<Report> DestroyInBackground(Core& core);
Report Release(Core& core, const Resources& resources);
Report Abort(Core& core, const absl::Status& cause);
// The same, but the next Destroy or Abort gives the report.
void AbortUnasked(Core& core, const absl::Status& fault);
// Winds up the running lifecycle call and background teardowns, before CUDA unloads.
void JoinAtExit(Core& core);
// The registry's own end.
void Close(Core& core, bool unwinding);

// sleep.cc
absl::StatusOr<Report> Suspend(Core& core, Registry::SuspendMode mode,
                               absl::Span<const std::string> names);
absl::Status Resume(Core& core);

// dependents.cc; each gives the parts of an attachment.
absl::StatusOr<Resources> AttachGraph(Core& core, const GroupStates& groups, CUgraph graph,
                                      CUgraphExec executable, std::string name, const Site& site);
absl::StatusOr<Resources> AttachCallback(Core& core, const GroupStates& groups,
                                         std::function<absl::Status()> release, std::string name,
                                         const Site& site);
absl::StatusOr<Resources> RegisterBuffer(Core& core, const GroupStates& groups, void* buffer,
                                         size_t bytes, const Site& site);
absl::StatusOr<Resources> RegisterWindow(Core& core, const GroupStates& groups, void* buffer,
                                         size_t bytes, const Site& site);

// memory.cc
absl::StatusOr<Resources> AllocateSymmetric(Core& core, const std::shared_ptr<GroupState>& group,
                                            size_t bytes, const Site& site);
absl::StatusOr<Resources> NewStaging(Core& core, size_t capacity, const Site& site);
absl::StatusOr<Stream> StreamOf(const GroupState& group);
// The symmetric memory that holds the address, if any does.
Resources MemoryAt(const Core& core, const void* address);

}  // namespace cohort::internal
