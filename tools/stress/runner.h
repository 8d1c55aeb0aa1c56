#pragma once

#include <memory>
#include <mutex>

#include "absl/status/statusor.h"
#include "nvls/witness.h"
#include "pg/registry.h"
#include "tools/mpi_job.h"
#include "tools/stress/mailbox.h"
#include "tools/stress/record.h"
#include "tools/stress/settings.h"
#include "topology/layout.h"

namespace cohort::tools::stress {

// One rank's run: checks the settings, makes the registry, runs the cycles and samples after each.
// All that it finds goes to the recorder.
class Runner {
 public:
  Runner(const Settings& settings, const MpiJob& job, Mailbox& mailbox, Recorder& recorder)
      : settings_(settings),
        job_(job),
        recorder_(recorder),
        lockstep_(mailbox, recorder, job.rank(), job.size(), settings.options.deadline) {}

  // Returns with the registry gone.
  void Run();

  // Writes the dump, once, and aborts the registry if there is one. Safe on any thread.
  void Abort();

 private:
  // These tell the recorder of a usage error themselves.
  absl::StatusOr<internal::Layout> Agree();
  absl::Status Open();
  absl::StatusOr<Platform> Survey(const gpu::Device* device);
  absl::Status Refuse(const absl::Status& error);

  absl::Status RunCycles(const internal::Layout& layout);
  void Sample(const nvls::Witness& witness);

  const Settings& settings_;
  const MpiJob& job_;
  Recorder& recorder_;
  Lockstep lockstep_;

  std::mutex mutex_;  // Run takes it to change registry_, and Abort to use it.
  std::unique_ptr<Registry> registry_;
  bool dumped_ = false;
};

}  // namespace cohort::tools::stress
