#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "gpu/device.h"
#include "pg/registry.h"
#include "tools/common/mailbox.h"
#include "tools/stress/checker.h"
#include "tools/stress/record.h"
#include "tools/stress/settings.h"
#include "topology/layout.h"
#include "witness/witness.h"

namespace cohort::tools::stress {

// What the ledger lists after a teardown. All of it is marked as stranded, but for warm parents and
// idle communicators if the teardown `spares` those.
Report Leftovers(const Registry& registry, bool spares);

// What a layout must give one rank.
struct Expectation {
  Expectation(const internal::Layout& layout, int rank, Sharing sharing);

  LayoutConfig config;
  // Each group's name and members, in an order that all ranks share.
  std::vector<std::pair<std::string, std::vector<int>>> groups;
  // One group of each communicator with several members.
  std::vector<std::string> communicators;
};

// One cycle: Initialize, collectives, the workloads, and a teardown. It makes the same calls on all
// ranks. After an error, abort the registry before destroying this, which owns registered memory.
class Cycle {
 public:
  struct Parts {
    const Settings& settings;
    const std::vector<std::string>& workloads;  // Those that this backend can run.
    Registry& registry;
    std::shared_ptr<const gpu::Device> device;  // Current, or null on the host backend.
    Recorder& recorder;
    Lockstep& lockstep;
    const witness::Witness& witness;
  };

  static absl::StatusOr<std::unique_ptr<Cycle>> Create(const Parts& parts,
                                                       const internal::Layout& layout);
  ~Cycle();

  // `number` counts from 1.
  absl::Status Run(int number);
  // After a recovery: uses the groups that it has made, and ends them. Gives when all had worked.
  absl::StatusOr<Instant> Resume();

 private:
  Cycle(const Parts& parts, Expectation layout, Expectation other, size_t large_count,
        std::unique_ptr<Checker> checker);

  absl::Status Phase(std::string_view name, absl::FunctionRef<absl::Status()> body);
  absl::Status Initialize();
  // Looks up the registry's groups and compares their members.
  absl::Status Adopt(const Expectation& layout);
  const Subject* Find(std::string_view name) const;
  absl::Status UseGroups();
  absl::Status UseNvls();
  absl::Status UseCommunicators(const Expectation& layout);
  absl::Status Teardown(bool abort);
  // Destroy, or Recycle under --workload=kept.
  Report EndLayout();
  // Turns a teardown that failed into an error, and records what a good one left behind.
  absl::Status Audit(const Report& report, bool aborted = false);
  void ExpectStale(const std::vector<Subject>& subjects, std::string_view after);

  // In workloads.cc.
  absl::Status RunWorkload(std::string_view name);
  absl::Status Lazy();
  absl::Status Alternate(std::string_view way);
  absl::Status Collectives();
  absl::Status Background();
  absl::Status Reconfigure();
  absl::Status Suspend();
  absl::Status Register(bool window);
  absl::Status Symmetric();
  absl::Status Stage();
  absl::Status Graphs();
  // The group that gets buffers, windows and symmetric memory. Null outside the layout.
  const Subject* Carrier() const;
  // The first group that NCCL may run on NVLS, where it binds a registered buffer. Else the
  // carrier.
  const Subject* NvlsCarrier() const;
  absl::Status FreeRegistered();

  const Parts parts_;
  const Expectation layout_;
  const Expectation other_;   // For Reconfigure.
  const size_t large_count_;  // Of an all-reduce that is worth NVLS, where that works.
  const std::unique_ptr<Checker> checker_;

  int number_ = 0;
  std::vector<Subject> subjects_;
  std::vector<Attachment> attachments_;
  std::vector<void*> registered_;  // From ncclMemAlloc.
};

}  // namespace cohort::tools::stress
