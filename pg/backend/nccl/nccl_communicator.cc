#include "pg/backend/nccl/nccl_communicator.h"

#include <algorithm>

#include "base/hot_path.h"
#include "nvls/budget.h"
#include "pg/backend/nccl/nccl_options.h"
#include "pg/coordination/errors.h"

namespace cohort::internal {

NcclCommunicator::NcclCommunicator(CommunicatorSpec spec, std::shared_ptr<gpu::NcclDevice> gpu,
                                   NcclSettings settings, std::unique_ptr<nvls::Account> account,
                                   std::shared_ptr<NcclCommunicator> parent)
    : Communicator(std::move(spec), /*calls_mpi=*/false),
      SlotHolder(std::move(account), settings.multicast.local_members),
      nccl_(gpu->nccl()),
      settings_(settings),
      parent_(std::move(parent)),
      log_name_(this->spec().options.name.empty() ? name() : this->spec().options.name),
      gpu_(std::move(gpu)),
      weak_gpu_(gpu_),
      barrier_word_(gpu_->NextScratchWord()) {
  if (settings_.multicast.borrows) {
    BorrowFrom(*parent_, nvls::CommunicatorSlots(nccl_.version, local_members()));
  }
}

absl::StatusOr<std::string> NcclCommunicator::MakeId() {
  ncclUniqueId id;
  begun_ = true;  // First, since a rollback may pass while the call is stuck.
  const absl::Status status = failed() ? failure() : COHORT_NCCL(nccl(), ncclGetUniqueId, &id);
  begun_ = status.ok();
  COHORT_RETURN_IF_ERROR(status);
  return std::string(id.internal, sizeof id.internal);
}

absl::Status NcclCommunicator::Adopt() {
  std::atomic_ref(handle_).store(reinterpret_cast<ncclComm_t>(*spec().borrowed));
  int size = 0;
  int rank = 0;
  int device = 0;
  COHORT_RETURN_IF_ERROR(COHORT_NCCL(nccl(), ncclCommCount, handle(), &size));
  COHORT_RETURN_IF_ERROR(COHORT_NCCL(nccl(), ncclCommUserRank, handle(), &rank));
  COHORT_RETURN_IF_ERROR(COHORT_NCCL(nccl(), ncclCommCuDevice, handle(), &device));
  if (size == spec().members.size() && rank == spec().rank && device == gpu_->device()->handle()) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat("the communicator has this process as rank ", rank, " of ", size, " on device ",
                   device, ", not rank ", spec().rank, " of ", spec().members.size(), " on device ",
                   gpu_->device()->ordinal(), kBorrowAdvice));
}

absl::Status NcclCommunicator::DoCreate(const std::vector<std::string>& ids) {
  for (gpu::Event& event : events_) {
    COHORT_ASSIGN_OR_RETURN(event, gpu::MakeEvent(gpu_->device()));
  }
  if (spec().borrowed) return Adopt();

  gpu::NcclConfig config;
  config.blocking = settings_.nonblocking ? 0 : 1;
  COHORT_RETURN_IF_ERROR(ApplyOptions(spec().options, nccl().version, config));
  config.comm_name = log_name_.c_str();
  if (settings_.multicast.denied) config.nvls_host_mode = config.kNvlsOff;
  if (spec().is_parent) config.split_share = 1;
  std::vector<ncclUniqueId> unique_ids(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    ids[i].copy(unique_ids[i].internal, sizeof unique_ids[i].internal);
  }

  begun_ = true;
  const int size = spec().members.size();
  const witness::ThreadMark marked(mark());
  const absl::Status status =
      Finished(parent_ ? parent_->Split(spec().members[0], spec().rank, &handle_, config.get())
               : ids.size() == 1
                   ? COHORT_NCCL(nccl(), ncclCommInitRankConfig, &handle_, size, unique_ids[0],
                                 spec().rank, config.get())
                   : COHORT_NCCL(nccl(), ncclCommInitRankScalable, &handle_, size, spec().rank,
                                 static_cast<int>(ids.size()), unique_ids.data(), config.get()));
  if (!status.ok()) return DiagnosedOwnBind(status);
  created_ = true;
  if (!settings_.nonblocking && size > 1) {
    rehearsal_.emplace(nccl(), gpu_->device(), handle(), barrier_word_, gpu_->idle_stream(),
                       settings_.rehearsal);
  }
  const MutexLock lock(check_mutex_);
  checkable_ = !failed();
  return absl::OkStatus();
}

absl::Status NcclCommunicator::Split(int color, int key, ncclComm_t* child, ncclConfig_t* config) {
  const MutexLock lock(call_mutex_);
  if (failed()) return failure();
  COHORT_RETURN_IF_ERROR(Ready());
  return COHORT_NCCL(nccl(), ncclCommSplit, handle(), color, key, child, config);
}

absl::Status NcclCommunicator::InFamilyTurn(absl::FunctionRef<absl::Status()> calls) const {
  if (parent_ == nullptr) return calls();
  const MutexLock lock(parent_->call_mutex_);
  return calls();
}

// NCCL's words do not tell which CUDA call failed, and say "out of memory" for a lack of slots. So
// go by its result code, and ask the driver for one slot ourselves.
absl::Status NcclCommunicator::Diagnosed(const absl::Status& status) const {
  const bool hidden = rehearsal_ && rehearsal_->found_hidden_failure();
  if (status.ok() || !settings_.multicast.binds || failed() ||
      (!hidden && gpu::NcclCode(status) != ncclUnhandledCudaError)) {
    return status;
  }
  const nvls::BindFailure found = nvls::ProbeSlots(gpu_->device(), 1).failure;
  const nvls::BindFailure failure =
      found == nvls::BindFailure::kNone ? nvls::BindFailure::kUnknown : found;
  return nvls::WithBindFailure(
      failure,
      Annotate(absl::StrCat(hidden || failure != nvls::BindFailure::kUnknown
                                ? "NCCL could not bind NVLS multicast memory: "
                                : "a CUDA call failed inside NCCL, perhaps one for NVLS. If so, ",
                            nvls::Explain(failure), " ("),
               status, ")"));
}

absl::Status NcclCommunicator::DiagnosedOwnBind(const absl::Status& status) {
  absl::Status diagnosed = Diagnosed(status);
  if (nvls::BindFailureOf(diagnosed)) bind_failed_ = true;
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

absl::Status NcclCommunicator::InTurn(absl::FunctionRef<absl::Status()> calls) {
  const MutexLock lock(call_mutex_);
  if (handle() == nullptr) return Gone();
  const witness::ThreadMark marked(mark());
  const absl::Status status = calls();
  return failed() ? status : Finished(status);
}

absl::Status NcclCommunicator::Connect(const std::function<void(Leftover)>& report) {
  std::shared_ptr<const gpu::Device> device;
  COHORT_RETURN_IF_ERROR(InTurn([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_) {
    device = gpu_->device();
    return rehearsal_ ? DiagnosedOwnBind(rehearsal_->WarmUp()) : absl::OkStatus();
  }));
  if (connected()) return absl::OkStatus();
  // NCCL's thread may launch a nonblocking call even after it was cut short, so that needs a stream
  // which outlives it: the default one.
  if (settings_.nonblocking) return Run({.kind = Operation::kBarrier});
  COHORT_ASSIGN_OR_RETURN(gpu::Stream stream, gpu::MakeStream(device));
  absl::Status status = Run({.kind = Operation::kBarrier, .stream = stream.get()});
  const absl::Status freed = COHORT_CU(device->driver(), cuStreamDestroy, stream.release());
  if (!freed.ok()) report({"stream", name(), std::string(freed.message())});
  return status;
}

intptr_t NcclCommunicator::DoExpose() {
  if (account() != nullptr) account()->Expose();
  return reinterpret_cast<intptr_t>(handle());
}

absl::Status NcclCommunicator::Suspend() {
  COHORT_RETURN_IF_ERROR(InTurn([&] {
    asleep_ = true;
    return COHORT_NCCL(nccl(), ncclCommSuspend, handle(), gpu::Nccl::kSuspendMemory);
  }));
  return InTurn([&] {
    uint64_t bytes = 0;
    COHORT_RETURN_IF_ERROR(
        COHORT_NCCL(nccl(), ncclCommMemStats, handle(), gpu::Nccl::kPersistentBytes, &bytes));
    sleeping_bytes_ = bytes;
    return absl::OkStatus();
  });
}

absl::Status NcclCommunicator::Resume() {
  COHORT_RETURN_IF_ERROR(InTurn([&] { return COHORT_NCCL(nccl(), ncclCommResume, handle()); }));
  asleep_ = false;
  return absl::OkStatus();
}

bool NcclCommunicator::HasUnfinishedWork() const {
  const MutexLock lock(events_mutex_);
  return in_call() || !std::ranges::all_of(events_, [&](const gpu::Event& event) {
           return event == nullptr || Reached(event).value_or(false);
         });
}

bool NcclCommunicator::HasUnseenWork() const {
  return exposed() || graphs_.ever() || unwatched_work_;
}

absl::StatusOr<bool> NcclCommunicator::Reached(const gpu::Event& event) const {
  const gpu::Driver& driver = gpu_->device()->driver();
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

absl::Status NcclCommunicator::Check(Instant now) {
  const MutexLock lock(check_mutex_);
  if (!checkable_) return absl::OkStatus();
  // After a call that failed or gave up, a kernel may be left that only an abort can end.
  const absl::Status fault = failed() ? failure() : FindFault(now);
  checkable_ = fault.ok();
  return fault;
}

absl::Status NcclCommunicator::FindFault(Instant now) {
  const absl::Duration limit = deadline();
  if (const std::optional<Instant> began = call_began(); began && now - *began > limit) {
    return Overdue();
  }
  // Asking a nonblocking communicator completes its pending call, which must not happen twice at
  // once; the thread that is inside asks for itself.
  absl::Status state;
  if (!settings_.nonblocking) {
    state = AsyncState().status();
  } else if (call_mutex_.try_lock()) {
    state = AsyncState().status();
    call_mutex_.unlock();
  }
  if (!state.ok()) {
    return Annotate(absl::StrCat("after ", history()->DescribeLast(), ", "), state,
                    "; a peer may be lost");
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
  const MutexLock lock(check_mutex_);
  checkable_ = false;
}

absl::Status NcclCommunicator::Forget(absl::Status status) {
  const MutexLock lock(events_mutex_);
  // By hand, since their owners could not tell of a failure.
  for (gpu::Event& event : events_) {
    if (event) status.Update(COHORT_CU(gpu_->device()->driver(), cuEventDestroy, event.release()));
  }
  if (rehearsal_) status.Update(rehearsal_->unmapped());
  std::atomic_ref(handle_).store(nullptr);
  events_ = {};
  rehearsal_.reset();
  gpu_.reset();
  return status;
}

absl::Status NcclCommunicator::Finalize() {
  StopChecks();
  const MutexLock lock(call_mutex_);
  if (failed()) return failure();
  finalized_ = true;
  if (spec().borrowed) return absl::OkStatus();
  if (asleep_ && gpu::nccl::kCannotFreeSuspended.In(nccl().version)) {
    COHORT_RETURN_IF_ERROR(Finished(COHORT_NCCL(nccl(), ncclCommResume, handle())));
    asleep_ = false;
  }
  return Finished(COHORT_NCCL(nccl(), ncclCommFinalize, handle()));
}

absl::Status NcclCommunicator::Release(bool /*forced*/) {
  const MutexLock lock(call_mutex_);
  absl::Status status = InFamilyTurn([&] {
    return spec().borrowed ? absl::OkStatus() : COHORT_NCCL(nccl(), ncclCommDestroy, handle());
  });
  freed_ = !spec().borrowed && status.ok();
  return Forget(std::move(status));
}

// A plain ncclCommAbort would free the communicator under a thread that is blocked in a call on it.
// Inside a group it only raises the abort flag, which makes that thread and any kernel give up, and
// the freeing waits for ncclGroupEnd. So we end the group once the thread has left.
absl::Status NcclCommunicator::Abort(const Signal& may_free) {
  StopChecks();
  ncclComm_t comm = nullptr;
  bool grouped = false;
  absl::Status status;
  const auto raise_flag = [&] {
    comm = spec().borrowed ? nullptr : handle();
    grouped = comm != nullptr && COHORT_NCCL(nccl(), ncclGroupStart).ok();
    if (grouped) status = COHORT_NCCL(nccl(), ncclCommAbort, comm);
  };
  if (settings_.nonblocking || spec().borrowed) {
    const MutexLock lock(call_mutex_);
    raise_flag();
  } else {
    // A creation that is running is about to write the handle. After Fail, no other can begin.
    for (Backoff backoff; handle() == nullptr; backoff.Pause()) {
      if (!call_mutex_.try_lock()) continue;
      call_mutex_.unlock();
      break;
    }
    raise_flag();
  }
  stopped_.Notify();
  may_free.WaitPast(0);
  const MutexLock lock(call_mutex_);
  if (grouped) {
    status.Update(InFamilyTurn([&] { return COHORT_NCCL(nccl(), ncclGroupEnd); }));
  } else if (comm != nullptr) {
    status = COHORT_NCCL(nccl(), ncclCommAbort, comm);
  }
  freed_ = comm != nullptr && status.ok();
  return Forget(std::move(status));
}

std::optional<Leftover> NcclCommunicator::Residue() const {
  if (FreedAsleep()) {
    return Leftover{
        "communicator", name(),
        absl::StrCat("it was aborted while suspended, and NCCL ",
                     gpu::NcclVersionText(nccl().version), " then frees only a part of it")};
  }
  if (!begun_ || created_) return std::nullopt;
  return Leftover{
      "nccl-bootstrap", name(),
      "its creation was cut short. If that was before all members had met, NCCL keeps a few "
      "sockets and a thread until the process ends"};
}

bool NcclCommunicator::FreedAsleep() const {
  return asleep_ && local_members() > 1 && (used() || exposed() || settings_.connects_in_init) &&
         gpu::nccl::kCannotFreeSuspended.In(nccl().version);
}

std::optional<nvls::SlotHolder::Loss> NcclCommunicator::KnownLoss() const {
  if (!settings_.multicast.binds) return std::nullopt;
  const int version = nccl().version;
  const std::string name = absl::StrCat("NCCL ", gpu::NcclVersionText(version));
  if (FreedAsleep()) {
    return Loss{nvls::CommunicatorSlots(version, local_members()) + (has_window_slot() ? 1 : 0),
                name +
                    " keeps the multicast objects of a communicator that is aborted while "
                    "suspended, until the process ends"};
  }
  if (!bind_failed_ || !gpu::nccl::kFailedBindKeepsObject.In(version)) return std::nullopt;
  const bool had_credits = created_ || settings_.connects_in_init;
  if (had_credits && gpu::nccl::kFailedBindKeepsCredits.In(version)) {
    return Loss{2, name +
                       " keeps the multicast object of a failed bind, and the one that was "
                       "bound before it, until the process ends"};
  }
  return Loss{1, name + " keeps the multicast object of a failed bind until the process ends"};
}

std::string NcclCommunicator::WhyStuck() const {
  const gpu::NcclTrait& trait = gpu::nccl::kWindowKernelsIgnoreAbort;
  if (Blocked() || !has_window_slot() || !settings_.rehearsal.windows_are_fast ||
      !trait.In(nccl().version)) {
    return Communicator::WhyStuck();
  }
  return absl::StrCat(Communicator::WhyStuck(), ". It has had a window, and NCCL ",
                      gpu::NcclVersionText(nccl().version), " has a fault: ", trait.fault, "; ",
                      trait.remedy);
}

void NcclCommunicator::Describe(Report::Item& item) const {
  Communicator::Describe(item);
  const bool unguarded = exposed() || (settings_.nonblocking && graphs_.ever());
  if (unguarded && settings_.multicast.binds && gpu::nccl::kBindsBufferTwice.In(nccl().version)) {
    absl::StrAppend(&item.detail, "; NCCL ", gpu::NcclVersionText(nccl().version),
                    " can lose multicast slots unseen in ",
                    exposed() ? "calls on its raw handle" : "its graphs");
  }
  if (!asleep_) return;
  item.outcome = Report::kAsleep;
  item.bytes = sleeping_bytes_;
}

}  // namespace cohort::internal
