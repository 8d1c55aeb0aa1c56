// Group's methods: checks, then the communicator. A group of one member needs none.
#include "pg/group.h"

#include <cstring>

#include "absl/base/no_destructor.h"
#include "gpu/capture.h"
#include "pg/core/creation.h"
#include "pg/core/errors.h"
#include "pg/core/hot_path.h"
#include "pg/core/lifecycle.h"
#include "pg/core/nccl_communicator.h"
#include "pg/core/process.h"
#include "pg/core/slots.h"

namespace cohort {
namespace {

using internal::Link;
using internal::Operation;

COHORT_COLD absl::Status EmptyHandle() {
  return internal::StaleError("the group handle is empty; get one from a registry");
}

absl::Status Usable(const std::shared_ptr<internal::GroupState>& state) {
  if (state == nullptr) return EmptyHandle();
  if (state->link->spec.backend == Backend::kNccl && internal::ProcessIsExiting()) {
    return internal::TooLateForCuda();
  }
  return state->Awake();
}

absl::Status CopyAlone(const gpu::Device* device, void* to, const void* from, size_t bytes,
                       Stream stream) {
  if (to == from || bytes == 0) return absl::OkStatus();
  if (device == nullptr) {
    std::memmove(to, from, bytes);
    return absl::OkStatus();
  }
  const gpu::ScopedContext current(*device);
  return COHORT_CU(device->driver(), cuMemcpyAsync, gpu::Address(to), gpu::Address(from), bytes,
                   stream);
}

[[gnu::noinline]] absl::Status RunAlone(const Link& link, const Operation& operation) {
  const std::shared_ptr<const gpu::Device> device = link.device();
  if (device == nullptr && link.spec.backend == Backend::kNccl) {
    return internal::StaleError("the group is stale: it has been released; find it again");
  }
  if (operation.kind == Operation::kBarrier && device != nullptr) {
    const gpu::ScopedContext current(*device);
    COHORT_ASSIGN_OR_RETURN(const bool capturing, gpu::IsCapturing(*device, operation.stream));
    if (capturing) return internal::BarrierInCapture();
    return COHORT_CU(device->driver(), cuStreamSynchronize, operation.stream);
  }
  // The n-th send meets the n-th receive; Check has seen that there are as many of each.
  const Transfer* send = operation.transfers.begin();
  for (const Transfer& receive : operation.transfers) {
    if (receive.direction != Transfer::kReceive) continue;
    while (send->direction != Transfer::kSend) ++send;
    const size_t bytes = receive.count * SizeOf(receive.type);
    if (bytes != send->count * SizeOf(send->type)) {
      return absl::InvalidArgumentError("a send and its receive differ in size; make them equal");
    }
    COHORT_RETURN_IF_ERROR(
        CopyAlone(device.get(), receive.buffer, send++->buffer, bytes, operation.stream));
  }
  return CopyAlone(device.get(), operation.out, operation.in,
                   operation.OutCount(0, 1) * SizeOf(operation.type), operation.stream);
}

// A lazy group cannot be made inside a capture, and only the call's own stream tells of this one.
absl::Status CheckNotCapturing(const internal::GroupState& group, Stream stream) {
  const std::shared_ptr<const gpu::Device> device = group.link->device();
  if (device == nullptr) return absl::OkStatus();
  const gpu::ScopedContext current(*device);
  COHORT_ASSIGN_OR_RETURN(const bool capturing, gpu::IsCapturing(*device, stream));
  if (!capturing) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("\"", group.name(),
                   "\" would have to be made inside a graph capture; call WarmUp before it"));
}

COHORT_COLD absl::StatusOr<std::shared_ptr<internal::Communicator>> MadeForFirstUse(
    const internal::GroupState& group, Stream stream) {
  COHORT_RETURN_IF_ERROR(CheckNotCapturing(group, stream));
  return internal::CommunicatorOf(group);
}

COHORT_COLD absl::Status Refused(const internal::GroupState& group, const Operation& operation,
                                 const absl::Status& why) {
  return internal::Reworded(absl::StrCat(NameOf(operation.kind), " on \"", group.name(), "\": "),
                            why);
}

COHORT_COLD absl::Status Explained(const internal::GroupState& group, const absl::Status& failure) {
  const std::shared_ptr<internal::Core> core = group.core.lock();
  return core && internal::BindFailureOf(failure) ? internal::WithSlotHolders(*core, failure)
                                                  : failure;
}

COHORT_HOT [[gnu::noinline]] absl::Status Run(const std::shared_ptr<internal::GroupState>& state,
                                              const Operation& operation) {
  COHORT_RETURN_IF_ERROR(Usable(state));
  const Link& link = *state->link;
  if (const absl::Status bad = operation.Check(link.spec.rank, link.spec.members.size());
      !bad.ok()) {
    return Refused(*state, operation, bad);
  }
  if (link.alone()) return RunAlone(link, operation);
  std::shared_ptr<internal::Communicator> communicator = link.communicator();
  if (communicator == nullptr) {
    COHORT_ASSIGN_OR_RETURN(communicator, MadeForFirstUse(*state, operation.stream));
  }
  const absl::Status status = communicator->Run(operation, state->deadline_nanos);
  return status.ok() ? absl::OkStatus() : Explained(*state, status);
}

}  // namespace

bool Group::stale() const { return state_ == nullptr || state_->phase() == State::Phase::kGone; }

const std::string& Group::name() const {
  static const absl::NoDestructor<std::string> kNone;
  return state_ ? state_->name() : *kNone;
}

const Members& Group::members() const {
  static const absl::NoDestructor<Members> kNone;
  return state_ ? state_->members() : *kNone;
}

int Group::rank() const { return state_ ? state_->link->spec.rank : -1; }
int Group::next() const { return state_ ? members()[(rank() + 1) % size()] : -1; }
int Group::previous() const { return state_ ? members()[(rank() + size() - 1) % size()] : -1; }
Backend Group::backend() const { return state_ ? state_->link->spec.backend : Backend::kAuto; }
bool Group::nvls() const { return !stale() && state_->link->binds_multicast; }

COHORT_HOT_ENTRY absl::Status Group::AllReduce(const void* in, void* out, size_t count,
                                               DataType type, ReduceOp op, Stream stream) const {
  return Run(state_, {.kind = Operation::kAllReduce,
                      .in = in,
                      .out = out,
                      .count = count,
                      .type = type,
                      .op = op,
                      .stream = stream});
}

COHORT_HOT_ENTRY absl::Status Group::AllGather(const void* in, void* out, size_t count,
                                               DataType type, Stream stream) const {
  return Run(state_, {.kind = Operation::kAllGather,
                      .in = in,
                      .out = out,
                      .count = count,
                      .type = type,
                      .stream = stream});
}

COHORT_HOT_ENTRY absl::Status Group::ReduceScatter(const void* in, void* out, size_t count,
                                                   DataType type, ReduceOp op,
                                                   Stream stream) const {
  return Run(state_, {.kind = Operation::kReduceScatter,
                      .in = in,
                      .out = out,
                      .count = count,
                      .type = type,
                      .op = op,
                      .stream = stream});
}

COHORT_HOT_ENTRY absl::Status Group::Broadcast(void* buffer, size_t count, DataType type, int root,
                                               Stream stream) const {
  return Run(state_, {.kind = Operation::kBroadcast,
                      .in = buffer,
                      .out = buffer,
                      .count = count,
                      .type = type,
                      .root = root,
                      .stream = stream});
}

COHORT_HOT_ENTRY absl::Status Group::Reduce(const void* in, void* out, size_t count, DataType type,
                                            ReduceOp op, int root, Stream stream) const {
  return Run(state_, {.kind = Operation::kReduce,
                      .in = in,
                      .out = out,
                      .count = count,
                      .type = type,
                      .op = op,
                      .root = root,
                      .stream = stream});
}

COHORT_HOT_ENTRY absl::Status Group::AllToAll(const void* in, void* out, size_t count,
                                              DataType type, Stream stream) const {
  return Run(state_, {.kind = Operation::kAllToAll,
                      .in = in,
                      .out = out,
                      .count = count,
                      .type = type,
                      .stream = stream});
}

COHORT_HOT_ENTRY absl::Status Group::AllToAll(const void* in, absl::Span<const size_t> in_counts,
                                              void* out, absl::Span<const size_t> out_counts,
                                              DataType type, Stream stream) const {
  return Run(state_, {.kind = Operation::kAllToAll,
                      .in = in,
                      .out = out,
                      .type = type,
                      .uneven = true,
                      .in_counts = in_counts,
                      .out_counts = out_counts,
                      .stream = stream});
}

absl::Status Group::Send(const void* buffer, size_t count, DataType type, int peer,
                         Stream stream) const {
  return Batch({{Transfer::kSend, const_cast<void*>(buffer), count, type, peer}}, stream);
}

absl::Status Group::Receive(void* buffer, size_t count, DataType type, int peer,
                            Stream stream) const {
  return Batch({{Transfer::kReceive, buffer, count, type, peer}}, stream);
}

COHORT_HOT_ENTRY absl::Status Group::Batch(absl::Span<const Transfer> transfers,
                                           Stream stream) const {
  if (transfers.empty()) return Usable(state_);
  return Run(state_, {.kind = Operation::kBatch, .transfers = transfers, .stream = stream});
}

absl::Status Group::Barrier(Stream stream) const {
  return Run(state_, {.kind = Operation::kBarrier, .stream = stream});
}

absl::StatusOr<std::optional<int64_t>> Group::AgreeOnReplay(std::optional<int64_t> size) const {
  COHORT_RETURN_IF_ERROR(Usable(state_));
  const std::shared_ptr<internal::Core> core = state_->core.lock();
  if (core == nullptr)
    return internal::StaleError("the group's registry has been destroyed; create another");
  const int64_t nanos = state_->deadline_nanos;
  internal::Session session(
      *core, "AgreeOnReplay", internal::Session::kAside,
      nanos != 0 ? absl::Nanoseconds(nanos) : core->options.collective_deadline);
  COHORT_RETURN_IF_ERROR(session.refusal());
  session.EndWith(*state_);
  internal::Ballot ballot(core->info.rank);
  ballot.Max(size ? "size" : "eager", size.value_or(0));
  const auto meeting =
      session.Meet(members(), absl::StrCat("replay ", state_->namesake, " ", name()));
  COHORT_ASSIGN_OR_RETURN(const internal::Ballot all, session.Vote(meeting, std::move(ballot)));
  return all.MaxOf("eager") ? std::nullopt : all.MaxOf("size");
}

absl::Status Group::SetCollectiveDeadline(absl::Duration deadline) const {
  COHORT_RETURN_IF_ERROR(Usable(state_));
  if (deadline < absl::Nanoseconds(1)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the deadline of group \"", name(), "\" must be above zero"));
  }
  state_->deadline_nanos = absl::ToInt64Nanoseconds(deadline);
  return absl::OkStatus();
}

absl::StatusOr<NativeCommunicator> Group::native() const {
  COHORT_RETURN_IF_ERROR(Usable(state_));
  COHORT_ASSIGN_OR_RETURN(const auto communicator, internal::CommunicatorOf(*state_));
  COHORT_ASSIGN_OR_RETURN(const intptr_t handle, communicator->Expose());
  return NativeCommunicator{backend(), handle};
}

absl::StatusOr<ncclComm*> Group::nccl() const {
  COHORT_RETURN_IF_ERROR(Usable(state_));
  if (backend() != Backend::kNccl) {
    return absl::FailedPreconditionError(
        absl::StrCat("group \"", name(), "\" is on the host backend; ask MpiCommOf instead"));
  }
  COHORT_ASSIGN_OR_RETURN(const NativeCommunicator communicator, native());
  return reinterpret_cast<ncclComm*>(communicator.handle);
}

absl::StatusOr<Stream> Group::stream() const {
  return state_ != nullptr ? internal::StreamOf(*state_) : Usable(state_);
}

}  // namespace cohort
