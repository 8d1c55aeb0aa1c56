#include "gpu/capture.h"

namespace cohort::gpu {

absl::StatusOr<std::unique_ptr<CaptureProbe>> CaptureProbe::Create(
    const std::shared_ptr<const Device>& device) {
  COHORT_ASSIGN_OR_RETURN(Stream stream, MakeStream(device));
  COHORT_ASSIGN_OR_RETURN(Event event, MakeEvent(device));
  return std::unique_ptr<CaptureProbe>(new CaptureProbe(std::move(stream), std::move(event)));
}

absl::Status CaptureProbe::Follow(CUstream stream) {
  const internal::MutexLock lock(mutex_);
  COHORT_ASSIGN_OR_RETURN(const bool following, IsCapturing(device(), stream_.get()));
  if (following) return absl::OkStatus();
  const Driver& driver = device().driver();
  // Fork and join at once, so that the capture can end without us.
  for (const auto& [from, to] : {std::pair(stream, stream_.get()), {stream_.get(), stream}}) {
    COHORT_RETURN_IF_ERROR(COHORT_CU(driver, cuEventRecord, event_.get(), from));
    COHORT_RETURN_IF_ERROR(COHORT_CU(driver, cuStreamWaitEvent, to, event_.get(), 0));
  }
  return absl::OkStatus();
}

bool CaptureProbe::Capturing() const {
  const ScopedContext current(device());
  return IsCapturing(device(), stream_.get()).value_or(false) ||
         DriverCode(IsCapturing(device(), CU_STREAM_LEGACY).status()) ==
             CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
}

absl::StatusOr<bool> GraphCounter::Count(const Device& device, CUstream stream) {
  const Driver& driver = device.driver();
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t capture = 0;
  CUgraph graph = nullptr;
  COHORT_RETURN_IF_ERROR(COHORT_CU(driver, cuStreamGetCaptureInfo_v2, stream, &status, &capture,
                                   &graph, nullptr, nullptr));
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) {
    return absl::FailedPreconditionError("the stream's capture has been invalidated; end it");
  }
  if (ever_ && capture == last_capture_) return false;

  using Token = std::shared_ptr<std::atomic<int>>;
  auto token = std::make_unique<Token>(live_);
  const auto ended = [](void* data) {
    const std::unique_ptr<Token> live(static_cast<Token*>(data));
    --**live;
  };
  CUuserObject object = nullptr;
  COHORT_RETURN_IF_ERROR(COHORT_CU(driver, cuUserObjectCreate, &object, token.get(), ended, 1,
                                   CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
  ++**token.release();
  const absl::Status retained =
      COHORT_CU(driver, cuGraphRetainUserObject, graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
  if (!retained.ok()) driver.cuUserObjectRelease(object, 1);
  COHORT_RETURN_IF_ERROR(retained);
  ever_ = true;
  last_capture_ = capture;
  return true;
}

}  // namespace cohort::gpu
