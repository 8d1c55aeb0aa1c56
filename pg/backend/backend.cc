#include "pg/backend/backend.h"

#include <cstring>

#include "base/status.h"
#include "nvls/account.h"

namespace cohort::internal {
namespace {

// Stands in while a registry has no backend: before start-up has chosen one, and after its end.
class NoBackend : public CollectiveBackend {
  std::shared_ptr<Communicator> NewCommunicator(const CommunicatorSpec&, const MulticastPlan&,
                                                std::shared_ptr<Communicator>) override {
    return nullptr;
  }
};

}  // namespace

std::unique_ptr<nvls::Account> CollectiveBackend::NewAccount() const { return nullptr; }

absl::Status CollectiveBackend::Copy(void* to, const void* from, size_t bytes,
                                     Stream /*stream*/) const {
  std::memmove(to, from, bytes);
  return absl::OkStatus();
}

absl::Status CollectiveBackend::RunAlone(const Operation& operation) const {
  if (operation.kind == Operation::kBarrier) return BarrierAlone(operation.stream);
  const auto copy = [&](void* to, const void* from, size_t bytes) {
    return to == from || bytes == 0 ? absl::OkStatus() : Copy(to, from, bytes, operation.stream);
  };
  // The n-th send meets the n-th receive; Check has seen that there are as many of each.
  const Transfer* send = operation.transfers.begin();
  for (const Transfer& receive : operation.transfers) {
    if (receive.direction != Transfer::kReceive) continue;
    while (send->direction != Transfer::kSend) ++send;
    const size_t bytes = receive.count * SizeOf(receive.type);
    if (bytes != send->count * SizeOf(send->type)) {
      return absl::InvalidArgumentError("a send and its receive differ in size; make them equal");
    }
    COHORT_RETURN_IF_ERROR(copy(receive.buffer, send++->buffer, bytes));
  }
  return copy(operation.out, operation.in, operation.OutCount(0, 1) * SizeOf(operation.type));
}

Backends::Backends(std::shared_ptr<CollectiveBackend> host)
    : host_(std::move(host)), fallback_(host_ ? host_ : std::make_shared<NoBackend>()) {}

std::shared_ptr<CollectiveBackend> Backends::primary() const {
  const MutexLock lock(mutex_);
  return gpu_ ? gpu_ : fallback_;
}

std::shared_ptr<CollectiveBackend> Backends::Of(Backend backend) const {
  const MutexLock lock(mutex_);
  return backend == Backend::kHost ? host_ : backend == Backend::kNccl ? gpu_ : nullptr;
}

void Backends::UseGpu(std::shared_ptr<CollectiveBackend> gpu) {
  const MutexLock lock(mutex_);
  gpu_ = std::move(gpu);
}

std::shared_ptr<CollectiveBackend> Backends::Drop() {
  const MutexLock lock(mutex_);
  return std::move(gpu_);
}

}  // namespace cohort::internal
