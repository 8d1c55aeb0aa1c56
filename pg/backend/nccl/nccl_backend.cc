#include "pg/backend/nccl/nccl_backend.h"

#include "gpu/nvml.h"
#include "nvls/budget.h"
#include "pg/backend/nccl/nccl_communicator.h"
#include "pg/coordination/ballot.h"
#include "witness/driver_tap.h"

namespace cohort::internal {
namespace {

class NcclBackend : public CollectiveBackend {
 public:
  NcclBackend(std::shared_ptr<gpu::NcclDevice> gpu, const Options& options,
              gpu::NcclEnvironment environment)
      : gpu_(std::move(gpu)),
        version_(gpu_->nccl().version),
        environment_(std::move(environment)),
        nonblocking_(options.nonblocking),
        watch_streams_(options.watch_streams),
        contain_faults_(options.contain_faults),
        may_change_environment_(options.nvls.change_environment),
        tap_(options.nvls.verify && nvls::MulticastSupport(*gpu_->device()).ok()
                 ? std::make_shared<witness::DriverTap>()
                 : nullptr) {}

  std::shared_ptr<Communicator> NewCommunicator(const CommunicatorSpec& spec,
                                                const MulticastPlan& plan,
                                                std::shared_ptr<Communicator> parent) override {
    const auto is_off = [&](const char* name) { return environment_.Number(name) == 0; };
    const bool connects_in_init = is_off("NCCL_RUNTIME_CONNECT") || is_off("NCCL_CUMEM_ENABLE");
    const NcclSettings settings = {
        .nonblocking = Nonblocking(),
        .watch_streams = watch_streams_,
        .connects_in_init = connects_in_init,
        .declines_buffers = plan.anywhere ? WhyNoBuffers() : "",
        .multicast = plan,
        .rehearsal = {.guards_late_bind = plan.anywhere && !connects_in_init &&
                                          gpu::nccl::kHidesFailedBind.In(version_),
                      .guards_buffers = plan.anywhere && gpu::nccl::kBindsBufferTwice.In(version_),
                      .graphs_register = !is_off("NCCL_GRAPH_REGISTER"),
                      .windows_are_fast = plan.local_members == spec.members.size() &&
                                          environment_.Number("NCCL_P2P_DISABLE") != 1 &&
                                          !is_off("NCCL_WIN_ENABLE") &&
                                          !is_off("NCCL_CUMEM_ENABLE")}};
    return std::make_shared<NcclCommunicator>(spec, gpu_, settings, NewAccount(),
                                              std::static_pointer_cast<NcclCommunicator>(parent));
  }

  // A nonblocking split that is cut short hands over its child later, when nobody is left to free
  // it.
  bool can_split() const override { return !Nonblocking(); }
  bool creates_by_id() const override { return true; }

  void AddSettings(Ballot& ballot) const override {
    for (const char* name : gpu::kSharedSettings) {
      if (const auto value = environment_.Get(name)) ballot.Require(name, *value);
    }
    if (!environment_.Get("NCCL_COMM_ID")) return;
    ballot.Fail(absl::FailedPreconditionError(
                    "NCCL_COMM_ID is set, which gives all communicators one address; unset it"),
                0);
  }

  absl::Status CanSuspend() const override {
    if (gpu::nccl::kSuspend.In(version_)) return absl::OkStatus();
    return absl::UnimplementedError(
        absl::StrCat("suspending is unsupported in NCCL ", gpu::NcclVersionText(version_),
                     "; use 2.29.7 or later, or kReleaseCommunicators"));
  }

  std::shared_ptr<const gpu::Device> device() const override { return gpu_->device(); }

  absl::Status OnDevice(absl::FunctionRef<absl::Status()> work) const override {
    const gpu::ScopedContext current(*gpu_->device());
    const gpu::ScopedRelaxedCapture relaxed(*gpu_->device());
    return work();
  }

  absl::Status Quiesce() const override { return gpu_->Quiesce(); }

  absl::StatusOr<bool> StreamDone(Stream stream) const override {
    const CUresult result = driver().cuStreamQuery(stream);
    if (result == CUDA_ERROR_NOT_READY) return false;
    COHORT_RETURN_IF_ERROR(driver().Check(result, "cuStreamQuery"));
    return true;
  }

  absl::StatusOr<double> FreeShare() const override {
    size_t free = 0;
    size_t total = 0;
    COHORT_RETURN_IF_ERROR(COHORT_CU(driver(), cuMemGetInfo, &free, &total));
    return static_cast<double>(free) / static_cast<double>(total);
  }

  bool Capturing() const override { return gpu_->Capturing(); }

  absl::StatusOr<bool> Capturing(Stream stream) const override {
    const gpu::ScopedContext current(*gpu_->device());
    return gpu::IsCapturing(*gpu_->device(), stream);
  }

  int Slots(SlotUse use, int local_members) const override {
    return use == kCommunicator ? nvls::CommunicatorSlots(version_, local_members)
           : use == kWindows    ? nvls::WindowSlots(version_, local_members)
                                : nvls::RegisteredBufferSlots(version_, local_members);
  }

  Denial nvls_denial() const override {
    if (gpu::nccl::kNvlsHostMode.In(version_)) return Denial::kByConfig;
    return gpu::nccl::kNoCache.In(version_) && may_change_environment_ ? Denial::kByEnvironment
                                                                       : Denial::kImpossible;
  }

  void ProbeSlots(int wanted, nvls::Probe& probe) const override {
    probe = nvls::ProbeSlots(gpu_->device(), wanted);
  }

  absl::Status Verifiable() const override {
    return tap_ && !tap_->problem().empty() ? absl::UnavailableError(tap_->problem())
                                            : absl::OkStatus();
  }

  std::unique_ptr<nvls::Account> NewAccount() const override {
    return tap_ && tap_->problem().empty() ? std::make_unique<nvls::Account>(tap_) : nullptr;
  }

 private:
  const gpu::Driver& driver() const { return gpu_->device()->driver(); }
  // The variable beats the config.
  bool Nonblocking() const {
    return environment_.Number("NCCL_COMM_BLOCKING").value_or(!nonblocking_) == 0;
  }

  // Why a communicator that may use NVLS should register no buffer, or empty.
  std::string_view WhyNoBuffers() const {
    if (Nonblocking() && gpu::nccl::kBindsBufferTwice.In(version_)) {
      return "NCCL could lose a multicast slot for it on a nonblocking communicator";
    }
    if (contain_faults_ && gpu::nccl::kRegisteredCallsIgnoreAbort.In(version_)) {
      return "no abort could free a thread from NCCL's collectives on it, and faults are contained";
    }
    return "";
  }

  absl::Status Copy(void* to, const void* from, size_t bytes, Stream stream) const override {
    const gpu::ScopedContext current(*gpu_->device());
    return COHORT_CU(driver(), cuMemcpyAsync, gpu::Address(to), gpu::Address(from), bytes, stream);
  }

  absl::Status BarrierAlone(Stream stream) const override {
    const gpu::ScopedContext current(*gpu_->device());
    COHORT_ASSIGN_OR_RETURN(const bool capturing, Capturing(stream));
    return capturing ? BarrierInCapture() : COHORT_CU(driver(), cuStreamSynchronize, stream);
  }

  const std::shared_ptr<gpu::NcclDevice> gpu_;
  const int version_;
  const gpu::NcclEnvironment environment_;
  const bool nonblocking_;
  const bool watch_streams_;
  const bool contain_faults_;
  const bool may_change_environment_;
  // Under the option nvls.verify, where the GPU can bind multicast memory.
  const std::shared_ptr<const witness::DriverTap> tap_;
};

}  // namespace

absl::StatusOr<OpenedGpu> OpenNcclBackend(int ordinal, const Options& options,
                                          const gpu::NcclEnvironment& environment) {
  COHORT_ASSIGN_OR_RETURN(const std::shared_ptr<gpu::NcclDevice> gpu,
                          gpu::NcclDevice::Open(ordinal, options.streams, environment));
  return OpenedGpu{.backend = std::make_shared<NcclBackend>(gpu, options, environment),
                   .name = gpu->name(),
                   .uuid = gpu->uuid(),
                   .nccl_version = gpu::NcclVersionText(gpu->nccl().version),
                   .nvls = nvls::NvlsSupport(*gpu->device(), environment),
                   .fabric = gpu::FabricOf(*gpu->device(), environment)};
}

}  // namespace cohort::internal
