#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/clock.h"
#include "gpu/device.h"
#include "gpu/nccl.h"
#include "gpu/nccl_settings.h"
#include "pg/registry.h"
#include "tools/common/mailbox.h"
#include "tools/common/mpi_job.h"
#include "topology/layout.h"

namespace cohort::tools {

// What the flags choose.
struct BenchOptions {
  std::vector<std::string> sides;
  int repetitions = 5;
  int burst = 3;
  absl::Duration budget = absl::Seconds(2);
  int max_mib = 256;
  int channels = 2;
  std::string python = "python3";
  std::string trace;
  absl::Duration deadline = absl::Seconds(60);
  bool share_gpu = false;
  bool quiet = false;
};

class Stopwatch {
 public:
  // The milliseconds since the last lap, or the start.
  double Lap() {
    const internal::Instant before = std::exchange(last_, internal::Now());
    return absl::ToDoubleMilliseconds(last_ - before);
  }

 private:
  internal::Instant last_ = internal::Now();
};

// What every measurement on the GPU needs. Whatever takes a step is collective over all ranks.
struct Rig {
  using Values = std::vector<double>;
  struct Measured {
    Values most;  // Of each value, over the ranks.
    Values mean;
  };

  // Gives every rank the same failure.
  static absl::StatusOr<Rig> Open(BenchOptions options, internal::Layout layout, const MpiJob& job,
                                  const Lockstep& lockstep);

  // Starts `step` on all ranks at once, with the device current, and gives all the same outcome. A
  // step that hangs is left behind on its thread, so it must own whatever it uses.
  absl::StatusOr<Measured> Measure(std::function<absl::StatusOr<Values>()> step) const;
  absl::Status Run(std::function<absl::Status()> step) const;

  // For use inside a step.
  absl::StatusOr<std::unique_ptr<Registry>> NewRegistry(Options registry_options) const;
  absl::Status Synchronize(Stream stream) const;

  // A line on standard error from the first rank.
  void Progress(const std::string& line) const;

  BenchOptions options;
  internal::Layout layout;
  const Lockstep& lockstep;
  int rank = 0;
  int size = 1;
  int ranks_per_device = 1;
  bool one_machine = true;
  bool on_switch = false;  // Under cohort-switch.
  std::shared_ptr<const gpu::Device> device = {};
  const gpu::Nccl* nccl = nullptr;
  gpu::NcclEnvironment nccl_environment = {};
};

// Hold one around MPI calls outside a step, or a frozen rank would keep the others there.
Fuse MeetingFuse(const BenchOptions& options);

// The wait of a Lockstep that never gives up, and so needs a MeetingFuse.
absl::Status AwaitRank(int from, absl::FunctionRef<bool()> arrived);

// Keeps an object that has failed from ever being destroyed, which might hang.
void SetAside(std::shared_ptr<void> object);

}  // namespace cohort::tools
