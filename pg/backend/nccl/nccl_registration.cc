#include <algorithm>

#include "nvls/holdings.h"
#include "pg/backend/nccl/nccl_communicator.h"
#include "pg/coordination/errors.h"

namespace cohort::internal {

class NcclCommunicator::NcclRegistration : public Registration {
 public:
  NcclRegistration(std::shared_ptr<NcclCommunicator> owner, bool window, void* buffer, size_t bytes,
                   const Site& site)
      : Registration({.stage = ReleasePolicy::kDependent,
                      .used_by_kernels = true,
                      .drains_device = window,
                      .pins_communicator = true},
                     window ? "window" : "buffer", owner->name(), site.text),
        owner_(std::move(owner)),
        window_(window),
        buffer_(buffer),
        bytes_(bytes) {}

  absl::Status Check() const override {
    if (buffer_ == nullptr || bytes_ == 0) {
      return absl::InvalidArgumentError(
          "the buffer to register is null or empty; pass GPU memory and its size");
    }
    // Among NVLink peers NCCL needs more of a window than over a network, and fails on each rank
    // apart.
    if (!window_ || !owner_->settings_.rehearsal.windows_are_fast) return absl::OkStatus();
    const std::optional<nvls::Allocation> whole = Allocation();
    if (!whole) {
      return absl::InvalidArgumentError(
          "a window among NVLink peers cannot be on cudaMalloc's memory; take it from "
          "AllocateSymmetric, ncclMemAlloc or cuMemCreate");
    }
    const size_t offset = static_cast<std::byte*>(buffer_) - whole->start;
    if (offset % NCCL_WIN_REQUIRED_ALIGNMENT == 0) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat(
        "the window starts ", offset, " bytes into its allocation; make that a multiple of ",
        NCCL_WIN_REQUIRED_ALIGNMENT));
  }

  absl::Status Register() override {
    const gpu::Nccl& nccl = owner_->nccl();
    absl::Status status = owner_->InTurn([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(owner_->call_mutex_) {
      if (released_) return absl::CancelledError("it was released before it was made");
      if (declined()) return absl::OkStatus();
      // A window registers its memory as a buffer too, and takes this registration for that.
      const size_t bytes = BytesToRegister();
      if (!window_ || bytes != bytes_) {
        COHORT_RETURN_IF_ERROR(
            COHORT_NCCL(nccl, ncclCommRegister, owner_->handle(), buffer_, bytes, &buffer_handle_));
      }
      if (auto& rehearsal = owner_->rehearsal_) {
        rehearsal->Add(this, buffer_, bytes, /*window=*/false);
        if (window_) rehearsal->Add(this, buffer_, bytes_, /*window=*/true);
      }
      if (!window_) return absl::OkStatus();
      return COHORT_NCCL(nccl, ncclCommWindowRegister, owner_->handle(), buffer_, bytes_,
                         &window_handle_, NCCL_WIN_COLL_SYMMETRIC);
    });
    if (!window_) return status;
    const MutexLock lock(owner_->call_mutex_);
    return owner_->handle() == nullptr ? status : owner_->Diagnosed(status);
  }

  // NCCL may register without giving a handle, where it would gain nothing.
  absl::Status Release(bool forced) override {
    // NCCL's thread may yet make a window that was given up on, and write its handle here.
    if (forced && window_ && owner_->settings_.nonblocking && owner_->failed() && !owner_->live()) {
      owner_->stopped_.WaitPast(0);
    }
    // An abort skips the drain, and unmapping memory under a kernel would fault the whole context.
    if (const auto gpu = forced ? owner_->weak_gpu_.lock() : nullptr) gpu->Quiesce().IgnoreError();
    const gpu::Nccl& nccl = owner_->nccl();
    absl::Status status = owner_->InTurn([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(owner_->call_mutex_) {
      released_ = true;
      if (owner_->rehearsal_) owner_->rehearsal_->Remove(this);
      if (window_handle_) {
        COHORT_RETURN_IF_ERROR(
            COHORT_NCCL(nccl, ncclCommWindowDeregister, owner_->handle(), window_handle_));
      }
      if (!buffer_handle_) return absl::OkStatus();
      return COHORT_NCCL(nccl, ncclCommDeregister, owner_->handle(), buffer_handle_);
    });
    if (!IsStale(status)) return status;
    // Freeing a communicator takes its buffers along, but not its windows' hold on their memory.
    const MutexLock lock(owner_->call_mutex_);
    if (window_handle_ != nullptr) return status;
    if (buffer_handle_ == nullptr || owner_->freed_) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "it stays registered until its communicator is freed, which Cohort could not do");
  }

  void Describe(Report::Item& item) const override {
    item.bytes = bytes_;
    if (declined()) item.detail = absl::StrCat("not registered, since ", why_declined());
  }

 private:
  bool guarded() const { return owner_->settings_.rehearsal.guards_buffers; }
  std::string_view why_declined() const { return owner_->settings_.declines_buffers; }
  bool declined() const { return !window_ && !why_declined().empty(); }

  std::optional<nvls::Allocation> Allocation() const {
    const auto gpu = owner_->weak_gpu_.lock();
    if (gpu == nullptr) return std::nullopt;
    const gpu::ScopedContext current(*gpu->device());
    return nvls::AllocationAt(*gpu->device(), buffer_);
  }

  // A capture registers a whole allocation. If a shorter registration starts at the same address,
  // NCCL mixes the two up, and loses a slot in each captured all-reduce.
  size_t BytesToRegister() const {
    const auto whole = guarded() ? Allocation() : std::nullopt;
    return whole && whole->start == buffer_ ? std::max(whole->bytes, bytes_) : bytes_;
  }

  const std::shared_ptr<NcclCommunicator> owner_;
  const bool window_;
  void* const buffer_;
  const size_t bytes_;
  bool released_ ABSL_GUARDED_BY(owner_->call_mutex_) = false;
  void* buffer_handle_ ABSL_GUARDED_BY(owner_->call_mutex_) = nullptr;
  ncclWindow_t window_handle_ ABSL_GUARDED_BY(owner_->call_mutex_) = nullptr;
};

std::shared_ptr<Registration> NcclCommunicator::NewRegistration(Registration::Kind kind,
                                                                void* buffer, size_t bytes,
                                                                const Site& site) {
  return std::make_shared<NcclRegistration>(
      std::shared_ptr<NcclCommunicator>(shared_from_this(), this), kind == Registration::kWindow,
      buffer, bytes, site);
}

}  // namespace cohort::internal
