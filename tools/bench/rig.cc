#include "tools/bench/rig.h"

#include <dlfcn.h>
#include <mpi.h>

#include <cmath>
#include <iostream>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "pg/mpi.h"
#include "tools/common/output.h"
#include "tools/switch/node.h"

namespace cohort::tools {
namespace {

// Cohort's own timeout says more, and comes at most 2 s after the deadline.
absl::Duration StepLimit(const BenchOptions& options) {
  return std::min(options.deadline, absl::Hours(24)) + absl::Seconds(3);
}

// The most and the mean of all ranks' values, or the first rank's failure. That is a timeout only
// if there is no other, as it tends to follow from one.
absl::StatusOr<Rig::Measured> Combine(const Rig& rig, const absl::StatusOr<Rig::Values>& mine) {
  const Json outcome = {mine.status().code(), mine.status().message(),
                        mine.value_or(Rig::Values())};
  COHORT_ASSIGN_OR_RETURN(const Json all, rig.lockstep.Union({{absl::StrCat(rig.rank), outcome}}));
  absl::Status timeout;
  Rig::Measured measured;
  for (int rank = 0; rank < rig.size; ++rank) {
    const auto [code, message, values] =
        all[absl::StrCat(rank)].get<std::tuple<absl::StatusCode, std::string, Rig::Values>>();
    absl::Status status(code, absl::StrCat("rank ", rank, ": ", message));
    if (!status.ok() && !absl::IsDeadlineExceeded(status)) return status;
    timeout.Update(status);
    measured.most.resize(values.size(), -HUGE_VAL);
    measured.mean.resize(values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      measured.most[i] = std::max(measured.most[i], values[i]);
      measured.mean[i] += values[i] / rig.size;
    }
  }
  COHORT_RETURN_IF_ERROR(timeout);
  return measured;
}

absl::Status OpenDevice(Rig& rig, std::optional<int> chosen, int local_rank, int local_size) {
  COHORT_ASSIGN_OR_RETURN(const gpu::Driver* driver, gpu::Driver::Load());
  COHORT_ASSIGN_OR_RETURN(rig.nccl, gpu::Nccl::Load());
  int devices = 0;
  COHORT_RETURN_IF_ERROR(COHORT_CU(*driver, cuDeviceGetCount, &devices));
  if (devices == 0) {
    return absl::FailedPreconditionError("the driver shows no GPU; check CUDA_VISIBLE_DEVICES");
  }
  if (!chosen && local_size > devices) {
    return Usage(local_size, " ranks have ", devices,
                 " GPUs; start fewer ranks, or pass --share_gpu");
  }
  rig.ranks_per_device = (local_size + devices - 1) / devices;
  COHORT_ASSIGN_OR_RETURN(rig.device, gpu::Device::Open(chosen.value_or(local_rank)));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Rig> Rig::Open(BenchOptions options, internal::Layout layout, const MpiJob& job,
                              const Lockstep& lockstep) {
  Rig rig = {std::move(options), std::move(layout), lockstep};
  const Fuse fuse("Opening the GPUs", TimeToStart(rig.options.deadline));
  rig.rank = job.rank();
  rig.size = job.size();
  rig.nccl_environment = gpu::NcclEnvironment::Read();
  MPI_Comm node = MPI_COMM_NULL;
  int local_rank = 0, local_size = 0;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rig.rank, MPI_INFO_NULL, &node);
  MPI_Comm_rank(node, &local_rank);
  MPI_Comm_size(node, &local_size);
  MPI_Comm_free(&node);
  rig.one_machine = local_size == rig.size;
  const absl::Status opened = OpenDevice(rig, job.device(), local_rank, local_size);
  COHORT_RETURN_IF_ERROR(
      Combine(rig, opened.ok() ? absl::StatusOr<Values>(Values()) : opened).status());
  rig.on_switch = dlopen(nvswitch::kRealDriver, RTLD_NOW | RTLD_NOLOAD) != nullptr;
  if (rig.on_switch) rig.ranks_per_device = rig.size;
  return rig;
}

absl::StatusOr<Rig::Measured> Rig::Measure(std::function<absl::StatusOr<Values>()> step) const {
  const auto values = std::make_shared<absl::StatusOr<Values>>();
  const absl::Duration limit = StepLimit(options);
  const bool in_time = RunWithin(limit, [values, step = std::move(step), gpu = device] {
    const gpu::ScopedContext context(*gpu);
    MPI_Barrier(MPI_COMM_WORLD);
    *values = step();
  });
  const std::string late =
      absl::StrCat("no end after ", absl::FormatDuration(limit), "; see --deadline");
  const Fuse fuse = MeetingFuse(options);
  return Combine(*this, in_time ? *values : absl::DeadlineExceededError(late));
}

absl::Status Rig::Run(std::function<absl::Status()> step) const {
  return Measure([step = std::move(step)]() -> absl::StatusOr<Values> {
           COHORT_RETURN_IF_ERROR(step());
           return Values();
         })
      .status();
}

absl::StatusOr<std::unique_ptr<Registry>> Rig::NewRegistry(Options registry_options) const {
  registry_options.backend = Backend::kNccl;
  registry_options.device = device->ordinal();
  registry_options.deadline = options.deadline;
  return Registry::Create(MpiBootstrap(MPI_COMM_WORLD), std::move(registry_options));
}

absl::Status Rig::Synchronize(Stream stream) const {
  return COHORT_CU(device->driver(), cuStreamSynchronize, stream);
}

void Rig::Progress(const std::string& line) const {
  if (rank == 0 && !options.quiet) std::cerr << EscapeTerminal(line) + "\n";
}

// A sound peer may be a whole step behind.
Fuse MeetingFuse(const BenchOptions& options) {
  return {"A meeting of the ranks", 2 * StepLimit(options)};
}

// Sleeps, so that a rank that is done takes no core from one that is still being timed.
absl::Status AwaitRank(int /*from*/, absl::FunctionRef<bool()> arrived) {
  while (!arrived()) absl::SleepFor(absl::Microseconds(50));
  return absl::OkStatus();
}

void SetAside(std::shared_ptr<void> object) { new std::shared_ptr<void>(std::move(object)); }

}  // namespace cohort::tools
