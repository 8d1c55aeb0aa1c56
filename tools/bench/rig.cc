#include "tools/bench/rig.h"

#include <mpi.h>

#include <future>
#include <iostream>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "pg/mpi.h"
#include "tools/output.h"

namespace cohort::tools {
namespace {

// Sleeps, so that a rank that is done takes no core from one that is still being timed.
void Await(MPI_Request& request) {
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), done == 0;) {
    absl::SleepFor(absl::Microseconds(50));
  }
}

// Cohort's own timeout says more, and comes at most 2 s after the deadline.
absl::Duration StepLimit(const BenchOptions& options) {
  return std::min(options.deadline, absl::Hours(24)) + absl::Seconds(3);
}

template <typename T>
void Combine(T* values, size_t count, MPI_Datatype type, MPI_Op op) {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallreduce(MPI_IN_PLACE, values, static_cast<int>(count), type, op, MPI_COMM_WORLD, &request);
  Await(request);
}

std::string Broadcast(std::string text, int root) {
  int length = static_cast<int>(text.size());
  MPI_Bcast(&length, 1, MPI_INT, root, MPI_COMM_WORLD);
  text.resize(length);
  MPI_Bcast(text.data(), length, MPI_CHAR, root, MPI_COMM_WORLD);
  return text;
}

// The first rank's failure; a timeout only if there is no other, as it tends to follow from one.
absl::Status Agree(const absl::Status& status, int rank, int size) {
  int first = status.ok() ? 2 * size : absl::IsDeadlineExceeded(status) ? size + rank : rank;
  Combine(&first, 1, MPI_INT, MPI_MIN);
  if (first == 2 * size) return absl::OkStatus();
  const int root = first % size;
  int code = status.raw_code();
  MPI_Bcast(&code, 1, MPI_INT, root, MPI_COMM_WORLD);
  return {static_cast<absl::StatusCode>(code),
          Broadcast(absl::StrCat("rank ", rank, ": ", status.message()), root)};
}

absl::Status OpenDevice(Rig& rig, std::optional<int> chosen, int local_rank, int local_size) {
  int threads = 0;
  MPI_Query_thread(&threads);
  if (threads != MPI_THREAD_MULTIPLE) {
    return absl::FailedPreconditionError("this MPI lacks MPI_THREAD_MULTIPLE");
  }
  COHORT_ASSIGN_OR_RETURN(const gpu::Driver* driver, gpu::Driver::Load());
  COHORT_ASSIGN_OR_RETURN(rig.nccl, gpu::Nccl::Load());
  int devices = 0;
  COHORT_RETURN_IF_ERROR(COHORT_CU(*driver, cuDeviceGetCount, &devices));
  if (devices == 0) {
    return absl::FailedPreconditionError("the driver shows no GPU; check CUDA_VISIBLE_DEVICES");
  }
  if (!chosen && local_size > devices) {
    return absl::InvalidArgumentError(absl::StrCat(
        local_size, " ranks have ", devices, " GPUs; start fewer ranks, or pass --share_gpu"));
  }
  rig.ranks_per_device = (local_size + devices - 1) / devices;
  COHORT_ASSIGN_OR_RETURN(rig.device, gpu::Device::Open(chosen.value_or(local_rank)));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Rig> Rig::Open(BenchOptions options, internal::Layout layout, const MpiJob& job) {
  Rig rig = {std::move(options), std::move(layout)};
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
  COHORT_RETURN_IF_ERROR(
      Agree(OpenDevice(rig, job.device(), local_rank, local_size), rig.rank, rig.size));
  return rig;
}

absl::StatusOr<Rig::Measured> Rig::Measure(std::function<absl::StatusOr<Values>()> step) const {
  std::packaged_task<absl::StatusOr<Values>()> task([step = std::move(step), gpu = device] {
    const gpu::ScopedContext context(*gpu);
    MPI_Barrier(MPI_COMM_WORLD);
    return step();
  });
  auto future = task.get_future();
  std::thread thread(std::move(task));
  const absl::Duration limit = StepLimit(options);
  absl::StatusOr<Values> values = absl::DeadlineExceededError(
      absl::StrCat("no end after ", absl::FormatDuration(limit), "; see --deadline"));
  if (future.wait_for(absl::ToChronoMilliseconds(limit)) == std::future_status::ready) {
    values = future.get();
    thread.join();
  } else {
    thread.detach();
  }
  const Fuse fuse = MeetingFuse(options);
  COHORT_RETURN_IF_ERROR(Agree(values.status(), rank, size));
  Measured measured = {*values, *values};
  if (values->empty()) return measured;
  Combine(measured.most.data(), values->size(), MPI_DOUBLE, MPI_MAX);
  Combine(measured.mean.data(), values->size(), MPI_DOUBLE, MPI_SUM);
  for (double& sum : measured.mean) sum /= size;
  return measured;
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

std::string FromFirstRank(std::string text) { return Broadcast(std::move(text), 0); }

void SetAside(std::shared_ptr<void> object) { new std::shared_ptr<void>(std::move(object)); }

}  // namespace cohort::tools
