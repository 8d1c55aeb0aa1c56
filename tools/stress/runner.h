#pragma once

#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "absl/status/statusor.h"
#include "pg/registry.h"
#include "tools/common/job.h"
#include "tools/common/mailbox.h"
#include "tools/stress/cycle.h"
#include "tools/stress/record.h"
#include "tools/stress/settings.h"
#include "topology/layout.h"
#include "witness/witness.h"

namespace cohort::tools::stress {

// One rank's run: checks the settings, makes the registry, runs the cycles and samples after each.
// All that it finds goes to the recorder.
class Runner {
 public:
  Runner(const Settings& settings, const Job& job, Mailbox& mailbox, Recorder& recorder)
      : settings_(settings),
        job_(job),
        recorder_(recorder),
        lockstep_(mailbox, job, std::bind_front(&Runner::AwaitRank, this)) {}

  // Returns with the registry gone.
  void Run();

  // Writes the dump, once, and aborts the registry if there is one. Safe on any thread.
  void Abort();

 private:
  // Ends at the deadline, or when the run halts.
  absl::Status AwaitRank(int from, absl::FunctionRef<bool()> arrived);
  // These tell the recorder of a usage error themselves.
  absl::StatusOr<internal::Layout> Agree();
  absl::Status Open();
  absl::StatusOr<Platform> Survey(const gpu::Device* device);
  absl::Status Refuse(const absl::Status& error);

  absl::Status RunCycles(const internal::Layout& layout);
  // Runs the cycles that are left, and any extra ones.
  absl::Status RunToEnd(Cycle& cycle, const witness::Witness& witness, const gpu::Device* device);
  // Runs cycles until `last` are done. Gives false if the ranks agreed to stop before.
  absl::StatusOr<bool> RunUntil(int64_t last, Cycle& cycle, const witness::Witness& witness,
                                const gpu::Device* device);
  void Sample(const witness::Witness& witness);

  // In spares.cc.
  void Hear(const Event& event);
  bool HasLostAMember();
  // These two give false if this rank has nothing more to do.
  absl::StatusOr<bool> StandBy();
  absl::StatusOr<bool> Recover(const absl::Status& failure);
  void TakePlace(const Registry::Change& change);
  // Brings the ranks to one cycle again, and records the recovery.
  absl::Status Resume(Cycle& cycle);

  const Settings& settings_;
  const Job& job_;
  Recorder& recorder_;
  Lockstep lockstep_;
  int cycles_done_ = 0;
  bool extended_ = false;
  std::vector<int> places_;  // Empty until the cycles begin, and without spares.
  std::set<int> unrecovered_;
  Instant last_seen_ = Instant::Never();  // Of those.

  std::mutex mutex_;  // Run takes it to change registry_, and Abort to use it.
  std::unique_ptr<Registry> registry_;
  bool dumped_ = false;
};

}  // namespace cohort::tools::stress
