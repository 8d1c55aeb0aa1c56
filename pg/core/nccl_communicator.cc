// An NCCL communicator's life. Its collectives are in nccl_collectives.cc.
#include "pg/core/nccl_communicator.h"

#include <cstring>

#include "absl/strings/cord.h"
#include "absl/strings/match.h"
#include "pg/core/errors.h"
#include "pg/core/hot_path.h"
#include "pg/core/wire.h"

namespace cohort::internal {
namespace {

constexpr std::string_view kBindPayload = "cohort/bind-failure";

// Their owners would destroy them too, but could not tell of a failure.
absl::Status DestroyEvents(std::array<gpu::Event, 2>& events) {
  absl::Status status;
  for (gpu::Event& event : events) {
    if (event == nullptr) continue;
    const gpu::Driver& driver = event.get_deleter().device->driver();
    status.Update(COHORT_CU(driver, cuEventDestroy, event.release()));
  }
  return status;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Gpu>> Gpu::Open(int ordinal, std::vector<Stream> streams) {
  auto gpu = std::make_shared<Gpu>();
  gpu->streams = std::move(streams);
  COHORT_ASSIGN_OR_RETURN(gpu->nccl, gpu::Nccl::Load());
  COHORT_ASSIGN_OR_RETURN(gpu->device, gpu::Device::Open(ordinal));
  COHORT_ASSIGN_OR_RETURN(gpu->captures, gpu::CaptureProbe::Create(gpu->device));
  COHORT_ASSIGN_OR_RETURN(gpu->barrier_words,
                          gpu::MakeDeviceMemory(gpu->device, kBarrierWords * sizeof(uint32_t)));
  return gpu;
}

absl::Status Gpu::Quiesce() const {
  if (streams.empty()) return COHORT_CU(device->driver(), cuCtxSynchronize);
  for (Stream stream : streams) {
    COHORT_RETURN_IF_ERROR(COHORT_CU(device->driver(), cuStreamSynchronize, stream));
  }
  return absl::OkStatus();
}

std::optional<nvls::BindFailure> BindFailureOf(const absl::Status& status) {
  const std::optional<absl::Cord> payload = status.GetPayload(kBindPayload);
  if (!payload) return std::nullopt;
  return static_cast<nvls::BindFailure>(Reader(std::string(*payload)).Int());
}

NcclCommunicator::NcclCommunicator(CommunicatorSpec spec, std::shared_ptr<Gpu> gpu,
                                   NcclSettings settings)
    : Communicator(std::move(spec)),
      nccl_(*gpu->nccl),
      settings_(settings),
      log_name_(this->spec().options.name.empty() ? name() : this->spec().options.name),
      gpu_(std::move(gpu)),
      barrier_word_(gpu_->barrier_words.get() +
                    gpu_->next_barrier_word++ % Gpu::kBarrierWords * sizeof(uint32_t)) {}

absl::StatusOr<std::string> NcclCommunicator::MakeId() {
  ncclUniqueId id;
  begun_ = true;  // First, since a rollback may pass while the call is stuck.
  const absl::Status status = failed() ? failure() : COHORT_NCCL(nccl(), ncclGetUniqueId, &id);
  begun_ = status.ok();
  COHORT_RETURN_IF_ERROR(status);
  return std::string(id.internal, sizeof id.internal);
}

absl::Status NcclCommunicator::MakeEvents() {
  for (gpu::Event& event : events_) {
    COHORT_ASSIGN_OR_RETURN(event, gpu::MakeEvent(gpu_->device));
  }
  return absl::OkStatus();
}

absl::Status NcclCommunicator::DoCreate(const std::vector<std::string>& ids) {
  COHORT_RETURN_IF_ERROR(MakeEvents());
  if (spec().borrowed) {
    std::atomic_ref(handle_).store(reinterpret_cast<ncclComm_t>(*spec().borrowed));
    int size = 0;
    int rank = 0;
    int device = 0;
    COHORT_RETURN_IF_ERROR(COHORT_NCCL(nccl(), ncclCommCount, handle(), &size));
    COHORT_RETURN_IF_ERROR(COHORT_NCCL(nccl(), ncclCommUserRank, handle(), &rank));
    COHORT_RETURN_IF_ERROR(COHORT_NCCL(nccl(), ncclCommCuDevice, handle(), &device));
    if (size == spec().members.size() && rank == spec().rank && device == gpu_->device->ordinal()) {
      return absl::OkStatus();
    }
    return absl::InvalidArgumentError(absl::StrCat(
        "the communicator has this process as rank ", rank, " of ", size, " on device ", device,
        ", not rank ", spec().rank, " of ", spec().members.size(), " on device ",
        gpu_->device->ordinal(), "; list its members as ascending registry ranks"));
  }

  const GroupOptions& options = spec().options;
  gpu::NcclConfig config;
  config.blocking = settings_.nonblocking ? 0 : 1;
  config.min_ctas = options.min_ctas.value_or(config.kUnset);
  config.max_ctas = options.max_ctas.value_or(config.kUnset);
  config.cga_cluster_size = options.cga_cluster_size.value_or(config.kUnset);
  config.net_name = options.net_name.empty() ? nullptr : options.net_name.c_str();
  config.comm_name = log_name_.c_str();
  if (options.sharp) config.collnet_enable = 1;
  if (settings_.deny_nvls) config.nvls_host_mode = config.kNvlsOff;
  std::vector<ncclUniqueId> unique_ids(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    ids[i].copy(unique_ids[i].internal, sizeof unique_ids[i].internal);
  }

  begun_ = true;
  const int size = spec().members.size();
  const absl::Status status = Finished(
      ids.size() == 1 ? COHORT_NCCL(nccl(), ncclCommInitRankConfig, &handle_, size, unique_ids[0],
                                    spec().rank, config.get())
                      : COHORT_NCCL(nccl(), ncclCommInitRankScalable, &handle_, size, spec().rank,
                                    static_cast<int>(ids.size()), unique_ids.data(), config.get()));
  if (!status.ok()) return Diagnosed(status);
  created_ = true;
  const std::lock_guard lock(check_mutex_);
  checkable_ = !failed();
  return absl::OkStatus();
}

absl::Status NcclCommunicator::Diagnosed(const absl::Status& status) {
  const std::string_view text = status.message();
  if (!settings_.binds_multicast || failed() ||
      !(absl::StrContainsIgnoreCase(text, "nvls") || absl::StrContains(text, "multicast"))) {
    return status;
  }
  bind_failed_ = true;
  // NCCL's text says "out of memory" whatever the cause, so ask the driver for one slot ourselves.
  const nvls::BindFailure found = nvls::ProbeSlots(gpu_->device, 1).failure;
  const nvls::BindFailure failure =
      found == nvls::BindFailure::kNone ? nvls::BindFailure::kUnknown : found;
  absl::Status diagnosed = Reworded(
      absl::StrCat("NCCL could not bind NVLS multicast memory: ", nvls::Explain(failure), " ("),
      status, ")");
  diagnosed.SetPayload(kBindPayload, absl::Cord(Writer().Int(static_cast<int>(failure)).Take()));
  return diagnosed;
}

absl::StatusOr<ncclResult_t> NcclCommunicator::AsyncState() const {
  ncclResult_t state = ncclSuccess;
  COHORT_RETURN_IF_ERROR(COHORT_NCCL(nccl(), ncclCommGetAsyncError, handle(), &state));
  COHORT_RETURN_IF_ERROR(nccl().Check(state, "work in the background"));
  return state;
}

absl::Status NcclCommunicator::Finished(absl::Status status) {
  // How a borrowed communicator was configured is unknown.
  if (!status.ok() || !(settings_.nonblocking || spec().borrowed)) return status;
  return AwaitCall();
}

COHORT_COLD absl::Status NcclCommunicator::AwaitCall() {
  for (Backoff backoff; !failed(); backoff.Pause()) {
    COHORT_ASSIGN_OR_RETURN(const ncclResult_t state, AsyncState());
    if (state == ncclSuccess) return absl::OkStatus();
  }
  return failure();
}

COHORT_HOT absl::Status NcclCommunicator::Ready() const {
  if (handle() == nullptr || finalized_) return Gone();
  return asleep_ ? Asleep() : absl::OkStatus();
}

COHORT_COLD absl::Status NcclCommunicator::Asleep() const {
  return absl::FailedPreconditionError(absl::StrCat("\"", name(), "\" is asleep; call Resume"));
}

absl::Status NcclCommunicator::Call(
    absl::FunctionRef<absl::Status(const gpu::Nccl&, ncclComm_t)> call) {
  const std::lock_guard lock(call_mutex_);
  if (handle() == nullptr) return Gone();
  const absl::Status status = call(nccl(), handle());
  return failed() ? status : Diagnosed(Finished(status));
}

absl::Status NcclCommunicator::Suspend() {
  COHORT_RETURN_IF_ERROR(Call([&](const gpu::Nccl& api, ncclComm_t comm) {
    asleep_ = true;
    return COHORT_NCCL(api, ncclCommSuspend, comm, gpu::Nccl::kSuspendMemory);
  }));
  return Call([&](const gpu::Nccl& api, ncclComm_t comm) {
    uint64_t bytes = 0;
    COHORT_RETURN_IF_ERROR(
        COHORT_NCCL(api, ncclCommMemStats, comm, gpu::Nccl::kPersistentBytes, &bytes));
    sleeping_bytes_ = bytes;
    return absl::OkStatus();
  });
}

absl::Status NcclCommunicator::Resume() {
  COHORT_RETURN_IF_ERROR(Call([](const gpu::Nccl& api, ncclComm_t comm) {
    return COHORT_NCCL(api, ncclCommResume, comm);
  }));
  asleep_ = false;
  return absl::OkStatus();
}

bool NcclCommunicator::HasUnseenWork() const {
  return exposed() || graphs_.ever() || unwatched_work_;
}

absl::StatusOr<bool> NcclCommunicator::Reached(const gpu::Event& event) const {
  const gpu::Driver& driver = gpu_->device->driver();
  const CUresult result = driver.cuEventQuery(event.get());
  if (result == CUDA_ERROR_NOT_READY) return false;
  COHORT_RETURN_IF_ERROR(driver.Check(result, "cuEventQuery"));
  return true;
}

absl::StatusOr<bool> NcclCommunicator::QueuedWorkDone() {
  if (handle() == nullptr) return true;
  if (!spec().borrowed) {  // The caller may have destroyed that by now.
    COHORT_ASSIGN_OR_RETURN(const ncclResult_t state, AsyncState());
    if (state != ncclSuccess) return false;
  }
  COHORT_ASSIGN_OR_RETURN(const bool first, Reached(events_[0]));
  return first ? Reached(events_[1]) : false;
}

absl::Status NcclCommunicator::Check(absl::Time now) {
  const std::lock_guard lock(check_mutex_);
  if (!checkable_) return absl::OkStatus();
  // After a call that failed or gave up, a kernel may be left that only an abort can end.
  const absl::Status fault = failed() ? failure() : FindFault(now);
  checkable_ = fault.ok();
  return fault;
}

absl::Status NcclCommunicator::FindFault(absl::Time now) {
  const absl::Duration limit = deadline();
  if (const std::optional<absl::Time> began = call_began(); began && now - *began > limit) {
    return Overdue();
  }
  // Asking a nonblocking communicator completes its pending call, which must not happen twice at
  // once; the thread that is inside asks for itself.
  if (std::unique_lock call(call_mutex_, std::defer_lock);
      !settings_.nonblocking || call.try_lock()) {
    COHORT_RETURN_IF_ERROR(Reworded(absl::StrCat("after ", history()->DescribeLast(), ", "),
                                    AsyncState().status(), "; a peer may be lost"));
  }
  if (timing_since_) {
    COHORT_ASSIGN_OR_RETURN(const bool reached, Reached(events_[1 - current_event_]));
    if (!reached) return now - *timing_since_ > limit ? Overdue() : absl::OkStatus();
    timing_since_.reset();
  }
  if (const int64_t recorded = events_recorded_; recorded != events_timed_) {
    events_timed_ = recorded;
    current_event_ ^= 1;
    timing_since_ = now;
  }
  return absl::OkStatus();
}

void NcclCommunicator::StopChecks() {
  const std::lock_guard lock(check_mutex_);
  checkable_ = false;
}

void NcclCommunicator::Forget() {
  std::atomic_ref(handle_).store(nullptr);
  events_ = {};
  gpu_.reset();
}

absl::Status NcclCommunicator::Finalize() {
  StopChecks();
  const std::lock_guard lock(call_mutex_);
  if (failed()) return failure();
  finalized_ = true;
  if (spec().borrowed) return absl::OkStatus();
  return Finished(COHORT_NCCL(nccl(), ncclCommFinalize, handle()));
}

absl::Status NcclCommunicator::Release(bool /*forced*/) {
  const std::lock_guard lock(call_mutex_);
  absl::Status status =
      spec().borrowed ? absl::OkStatus() : COHORT_NCCL(nccl(), ncclCommDestroy, handle());
  freed_ = !spec().borrowed && status.ok();
  status.Update(DestroyEvents(events_));
  Forget();
  return status;
}

// A plain ncclCommAbort would free the communicator under a thread that is blocked in a call on it.
// Inside a group it only raises the abort flag, which makes that thread and any kernel give up, and
// the freeing waits for ncclGroupEnd. So we end the group once the thread has left.
absl::Status NcclCommunicator::Abort(const Signal& may_free) {
  StopChecks();
  std::unique_lock call(call_mutex_, std::defer_lock);
  if (settings_.nonblocking || spec().borrowed) call.lock();
  for (Backoff backoff; !call && handle() == nullptr && !call.try_lock();) backoff.Pause();
  ncclComm_t comm = spec().borrowed ? nullptr : handle();

  absl::Status status;
  const bool grouped = comm != nullptr && COHORT_NCCL(nccl(), ncclGroupStart).ok();
  if (grouped) status = COHORT_NCCL(nccl(), ncclCommAbort, comm);
  if (call) call.unlock();
  may_free.WaitPast(0);
  call.lock();
  if (grouped) {
    status.Update(COHORT_NCCL(nccl(), ncclGroupEnd));
  } else if (comm != nullptr) {
    status = COHORT_NCCL(nccl(), ncclCommAbort, comm);
  }
  freed_ = comm != nullptr && status.ok();
  status.Update(DestroyEvents(events_));
  Forget();
  return status;
}

std::optional<std::pair<std::string, std::string>> NcclCommunicator::Residue() const {
  if (!begun_ || created_) return std::nullopt;
  return {{"nccl-bootstrap",
           "its creation was cut short. If that was before all members had met, NCCL keeps a few "
           "sockets and a thread until the process ends"}};
}

void NcclCommunicator::Describe(Report::Item& item) const {
  Communicator::Describe(item);
  if (!asleep_) return;
  item.outcome = Report::kAsleep;
  item.bytes = sleeping_bytes_;
}

}  // namespace cohort::internal
