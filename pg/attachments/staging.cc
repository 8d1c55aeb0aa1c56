#include "gpu/staging.h"

#include "pg/attachments/attachments.h"

namespace cohort {
namespace internal {
namespace {

class StagingEntry : public Resource {
 public:
  StagingEntry(std::shared_ptr<gpu::StagingPool> pool, absl::Duration patience, const Site& site)
      : Resource({.stage = ReleasePolicy::kMemory, .repeatable = true}, "staging", "staging",
                 site.text),
        patience_(patience),
        pool_(std::move(pool)) {}

  absl::Status Copy(void* destination, const void* source, size_t bytes, Stream stream) const {
    if (ProcessIsExiting()) return TooLateForCuda();
    const std::shared_ptr<gpu::StagingPool> staging = pool();
    COHORT_RETURN_IF_ERROR(Usable());
    if (staging == nullptr) return StaleError("the staging pool is stale: it has been released");
    return staging->Copy(destination, source, bytes, stream, Now() + patience_);
  }

  // With no deadline of its own: if the teardown gives up, this thread frees the buffers later.
  absl::Status Release(bool /*forced*/) override {
    COHORT_RETURN_IF_ERROR(pool()->Drain(Instant::Never()));
    const MutexLock lock(mutex_);
    pool_.reset();
    return absl::OkStatus();
  }

  void Describe(Report::Item& item) const override {
    if (const auto staging = pool()) item.bytes = staging->bytes();
  }

 private:
  std::shared_ptr<gpu::StagingPool> pool() const {
    const MutexLock lock(mutex_);
    return pool_;
  }

  const absl::Duration patience_;
  mutable Mutex mutex_;
  std::shared_ptr<gpu::StagingPool> pool_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<Resources> NewStaging(Call& call, size_t capacity, absl::Duration patience,
                                     const Site& site) {
  const std::shared_ptr<const gpu::Device> device = call.backends().primary()->device();
  if (device == nullptr) return NeedsNccl("a staging pool");
  if (capacity == 0) return absl::InvalidArgumentError("a staging pool of 0 bytes; give it room");
  const auto staging = std::make_shared<StagingEntry>(
      std::make_shared<gpu::StagingPool>(device, capacity), patience, site);
  COHORT_RETURN_IF_ERROR(call.ledger().Enrol(staging));
  return Resources{staging};
}

Resources StagingPools(const Ledger& ledger) { return AsResources(ledger.Live<StagingEntry>()); }

}  // namespace internal

absl::Status Staging::Copy(void* destination, const void* source, size_t bytes,
                           Stream stream) const {
  COHORT_ASSIGN_OR_RETURN(const auto* staging, internal::PartOf<internal::StagingEntry>(*this));
  return staging->Copy(destination, source, bytes, stream);
}

}  // namespace cohort
