#include "gpu/device.h"
#include "pg/attachments/attachments.h"

namespace cohort::internal {
namespace {

class StreamEntry : public Resource {
 public:
  StreamEntry(const SharedCommunicator& shared, gpu::Stream stream)
      : Resource({.stage = ReleasePolicy::kMemory, .repeatable = true}, "stream", shared.name(),
                 shared.site()),
        driver_(stream.get_deleter().device->driver()),
        handle_(stream.get()),
        owner_(std::move(stream)) {}

  Stream handle() const { return handle_; }

  // By hand, since its owner could not tell of a failure.
  absl::Status Release(bool /*forced*/) override {
    gpu::Stream owner = std::move(owner_);
    std::ignore = owner.release();
    return COHORT_CU(driver_, cuStreamDestroy, handle_);
  }

 private:
  const gpu::Driver& driver_;
  Stream handle_;
  gpu::Stream owner_;
};

}  // namespace

absl::StatusOr<Stream> StreamOf(Ledger& ledger, const GroupState& group) {
  SharedCommunicator& shared = *group.shared;
  return shared.stream([&]() -> absl::StatusOr<Stream> {
    const std::shared_ptr<CollectiveBackend> backend = shared.backend();
    if (backend == nullptr) return StaleError("the group is being released; find it again later");
    COHORT_ASSIGN_OR_RETURN(
        gpu::Stream stream,
        gpu::MakeStream(backend->device(), shared.spec().options.high_priority_stream));
    const auto entry = std::make_shared<StreamEntry>(shared, std::move(stream));
    COHORT_RETURN_IF_ERROR(ledger.Enrol(entry, {group.shared}));
    return entry->handle();
  });
}

}  // namespace cohort::internal
