#include "gpu/nccl_device.h"

#include <algorithm>

#include "absl/base/no_destructor.h"
#include "absl/strings/match.h"

namespace cohort::gpu {
namespace {

constexpr size_t kScratchWords = 1024;

// The device of the communicator that keeps the network plugin loaded.
struct PluginKeeper {
  internal::Mutex mutex;
  std::shared_ptr<const Device> device ABSL_GUARDED_BY(mutex);
};

}  // namespace

absl::StatusOr<int> CountNcclDevices() {
  COHORT_ASSIGN_OR_RETURN(const Driver* driver, Driver::Load());
  int count = 0;
  COHORT_RETURN_IF_ERROR(COHORT_CU(*driver, cuDeviceGetCount, &count));
  if (count == 0) return absl::UnavailableError("no GPU is visible; check CUDA_VISIBLE_DEVICES");
  COHORT_RETURN_IF_ERROR(Nccl::Load().status());
  return count;
}

absl::StatusOr<std::shared_ptr<NcclDevice>> NcclDevice::Open(int ordinal,
                                                             std::vector<CUstream> streams,
                                                             const NcclEnvironment& environment) {
  std::shared_ptr<NcclDevice> gpu(new NcclDevice);
  gpu->streams_ = std::move(streams);
  COHORT_ASSIGN_OR_RETURN(gpu->nccl_, Nccl::Load());
  COHORT_ASSIGN_OR_RETURN(gpu->device_, Device::Open(ordinal));
  COHORT_ASSIGN_OR_RETURN(gpu->captures_, CaptureProbe::Create(gpu->device_));
  COHORT_ASSIGN_OR_RETURN(gpu->idle_stream_, MakeStream(gpu->device_));
  COHORT_ASSIGN_OR_RETURN(gpu->scratch_,
                          MakeDeviceMemory(gpu->device_, kScratchWords * sizeof(uint32_t)));
  const Device& device = *gpu->device_;
  char name[128] = {};
  CUuuid uuid = {};
  COHORT_RETURN_IF_ERROR(
      COHORT_CU(device.driver(), cuDeviceGetName, name, sizeof name - 1, device.handle()));
  COHORT_RETURN_IF_ERROR(COHORT_CU(device.driver(), cuDeviceGetUuid, &uuid, device.handle()));
  gpu->name_ = name;
  gpu->uuid_.assign(uuid.bytes, sizeof uuid.bytes);
  COHORT_RETURN_IF_ERROR(gpu->KeepNetPlugin(environment));
  return gpu;
}

// Where NCCL would forget NCCL_NET_PLUGIN with its last communicator, makes one of a single member
// that stays until the process ends.
absl::Status NcclDevice::KeepNetPlugin(const NcclEnvironment& environment) const {
  const std::string plugin = environment.Get("NCCL_NET_PLUGIN").value_or("");
  if (!nccl::kForgetsNetPlugin.In(nccl_->version) || plugin.empty() ||
      absl::EqualsIgnoreCase(plugin, "none") ||
      environment.Number("NCCL_NET_PLUGIN_REF_COUNT").value_or(0) > 0) {
    return absl::OkStatus();
  }
  static absl::NoDestructor<PluginKeeper> instance;
  PluginKeeper& keeper = *instance;
  const internal::MutexLock lock(keeper.mutex);
  if (keeper.device != nullptr) return absl::OkStatus();
  const ScopedContext current(*device_);
  ncclUniqueId id;
  COHORT_RETURN_IF_ERROR(COHORT_NCCL(*nccl_, ncclGetUniqueId, &id));
  NcclConfig config = {.blocking = 1, .min_ctas = 1, .max_ctas = 1, .comm_name = "net-plugin"};
  ncclComm_t comm = nullptr;
  absl::Status status = COHORT_NCCL(*nccl_, ncclCommInitRankConfig, &comm, 1, id, 0, config.get());
  if (status.ok()) {
    keeper.device = device_;
  } else {
    nccl_->ncclCommAbort(comm);
  }
  return status;
}

std::byte* NcclDevice::NextScratchWord() {
  return scratch_.get() + next_word_++ % kScratchWords * sizeof(uint32_t);
}

absl::Status NcclDevice::Quiesce() const {
  if (streams_.empty()) return COHORT_CU(device_->driver(), cuCtxSynchronize);
  for (CUstream stream : streams_) {
    COHORT_RETURN_IF_ERROR(COHORT_CU(device_->driver(), cuStreamSynchronize, stream));
  }
  return absl::OkStatus();
}

bool NcclDevice::Capturing() const {
  const ScopedContext current(*device_);
  return captures_->Capturing() || std::ranges::any_of(streams_, [&](CUstream stream) {
           return IsCapturing(*device_, stream).value_or(false);
         });
}

}  // namespace cohort::gpu
