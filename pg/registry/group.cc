// Group's methods: checks, then the communicator. A group of one member needs none.
#include "pg/group.h"

#include "absl/base/no_destructor.h"
#include "nvls/capability.h"
#include "pg/attachments/attachments.h"
#include "pg/registry/completion.h"
#include "pg/registry/impl.h"

namespace cohort {
namespace {

using internal::Operation;

COHORT_COLD absl::Status EmptyHandle() {
  return internal::StaleError("the group handle is empty; get one from a registry");
}

absl::Status Usable(const std::shared_ptr<internal::GroupState>& state) {
  if (state == nullptr) return EmptyHandle();
  if (state->fork_depth != internal::ForkDepth()) return internal::BelongsToParent();
  if (state->shared->on_gpu() && internal::ProcessIsExiting()) return internal::TooLateForCuda();
  return state->Awake();
}

absl::StatusOr<std::shared_ptr<Handles::Owner>> OwnerOf(const internal::GroupState& group) {
  if (std::shared_ptr<Handles::Owner> owner = group.owner.lock()) return owner;
  return internal::StaleError(
      "the group is stale: its registry has been destroyed; create another");
}

absl::StatusOr<std::shared_ptr<internal::CollectiveBackend>> BackendOf(
    const internal::GroupState& group) {
  if (auto backend = group.shared->backend()) return backend;
  return internal::StaleError("the group is stale: it has been released; find it again");
}

[[gnu::noinline]] absl::Status RunAlone(const internal::GroupState& group,
                                        const Operation& operation) {
  COHORT_ASSIGN_OR_RETURN(const auto backend, BackendOf(group));
  return backend->RunAlone(operation);
}

// Makes it if the group is lazy or has one member.
absl::StatusOr<std::shared_ptr<internal::Communicator>> CommunicatorOf(
    const internal::GroupState& group) {
  COHORT_ASSIGN_OR_RETURN(const auto owner, OwnerOf(group));
  return owner->CommunicatorOf(group, owner->NewDeadline());
}

COHORT_COLD absl::StatusOr<std::shared_ptr<internal::Communicator>> MadeForFirstUse(
    const internal::GroupState& group, Stream stream) {
  COHORT_ASSIGN_OR_RETURN(const auto backend, BackendOf(group));
  // Only the collective's own stream tells of this capture.
  COHORT_ASSIGN_OR_RETURN(const bool capturing, backend->Capturing(stream));
  if (!capturing) return CommunicatorOf(group);
  return absl::FailedPreconditionError(
      absl::StrCat("\"", group.name(),
                   "\" would have to be made inside a graph capture; call WarmUp before it"));
}

COHORT_COLD absl::Status RefusedOperation(const internal::GroupState& group,
                                          const Operation& operation, const absl::Status& why) {
  return internal::Annotate(absl::StrCat(NameOf(operation.kind), " on \"", group.name(), "\": "),
                            why);
}

// Every error that a caller gets from a group's work passes through here.
COHORT_COLD absl::Status Failed(const std::shared_ptr<internal::GroupState>& group,
                                const absl::Status& failure) {
  const bool usable =
      group && group->fork_depth == internal::ForkDepth() && !internal::ProcessIsExiting();
  const std::shared_ptr<Handles::Owner> owner = usable ? group->owner.lock() : nullptr;
  if (owner == nullptr) return failure;
  absl::Status explained =
      nvls::BindFailureOf(failure) ? owner->budget().WithHolders(failure) : failure;
  owner->faults().BeforeTelling(*group);
  return explained;
}

COHORT_HOT [[gnu::noinline]] absl::Status Run(const std::shared_ptr<internal::GroupState>& state,
                                              const Operation& operation) {
  if (const absl::Status unusable = Usable(state); !unusable.ok()) return Failed(state, unusable);
  const internal::SharedCommunicator& shared = *state->shared;
  if (const absl::Status bad = operation.Check(shared.spec().rank, shared.spec().members.size());
      !bad.ok()) {
    return RefusedOperation(*state, operation, bad);
  }
  if (shared.alone() && operation.factor == nullptr) return RunAlone(*state, operation);
  std::shared_ptr<internal::Communicator> communicator = shared.communicator();
  if (communicator == nullptr) {
    COHORT_ASSIGN_OR_RETURN(communicator, MadeForFirstUse(*state, operation.stream));
  }
  const absl::Status status =
      communicator->Run(operation, state->deadline_nanos, state->fence.get());
  return status.ok() ? absl::OkStatus() : Failed(state, status);
}

absl::Status RunScaled(const std::shared_ptr<internal::GroupState>& state, Operation::Kind kind,
                       const void* in, void* out, size_t count, DataType type, const Factor& factor,
                       int root, Stream stream) {
  const Operation operation = {.kind = kind,
                               .in = in,
                               .out = out,
                               .count = count,
                               .type = type,
                               .root = root,
                               .stream = stream,
                               .factor = &factor};
  COHORT_RETURN_IF_ERROR(Usable(state));
  if (!state->shared->on_gpu()) {
    return RefusedOperation(
        *state, operation,
        absl::UnimplementedError("the host backend takes no factor; multiply first"));
  }
  if (factor.value == nullptr) {
    return RefusedOperation(
        *state, operation,
        absl::InvalidArgumentError("the factor is null; point it at one element"));
  }
  return Run(state, operation);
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

int Group::rank() const { return state_ ? state_->shared->spec().rank : -1; }
std::vector<int> Group::ranks() const {
  return state_ ? state_->shared->spec().Ranks() : std::vector<int>();
}
int Group::next() const {
  return state_ ? state_->shared->spec().RankAt((rank() + 1) % size()) : -1;
}
int Group::previous() const {
  return state_ ? state_->shared->spec().RankAt((rank() + size() - 1) % size()) : -1;
}
Backend Group::backend() const { return state_ ? state_->shared->spec().backend : Backend::kAuto; }
bool Group::nvls() const { return !stale() && state_->shared->binds_multicast(); }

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

absl::Status Group::AllReduce(const void* in, void* out, size_t count, DataType type, Factor factor,
                              Stream stream) const {
  return RunScaled(state_, Operation::kAllReduce, in, out, count, type, factor, 0, stream);
}

absl::Status Group::ReduceScatter(const void* in, void* out, size_t count, DataType type,
                                  Factor factor, Stream stream) const {
  return RunScaled(state_, Operation::kReduceScatter, in, out, count, type, factor, 0, stream);
}

absl::Status Group::Reduce(const void* in, void* out, size_t count, DataType type, Factor factor,
                           int root, Stream stream) const {
  return RunScaled(state_, Operation::kReduce, in, out, count, type, factor, root, stream);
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

absl::Status Group::Synchronize(Stream stream) const {
  const absl::Status status = [&] {
    COHORT_RETURN_IF_ERROR(Usable(state_));
    COHORT_ASSIGN_OR_RETURN(const auto backend, BackendOf(*state_));
    COHORT_RETURN_IF_ERROR(AwaitWork(*state_, *backend, stream));
    COHORT_ASSIGN_OR_RETURN(const auto owner, OwnerOf(*state_));
    return owner->CheckNotCutShort(*state_);
  }();
  return status.ok() ? status : Failed(state_, status);
}

absl::StatusOr<bool> Group::Finished() const {
  if (state_ && state_->fence && stale()) state_->fence->Lower(state_->shared.get());
  COHORT_RETURN_IF_ERROR(Usable(state_));
  COHORT_ASSIGN_OR_RETURN(const auto backend, BackendOf(*state_));
  return WorkIsFinished(*state_, *backend);
}

absl::StatusOr<std::optional<int64_t>> Group::AgreeOnReplay(std::optional<int64_t> size) const {
  COHORT_RETURN_IF_ERROR(Usable(state_));
  COHORT_ASSIGN_OR_RETURN(const auto owner, OwnerOf(*state_));
  return owner->AgreeOnReplay(*state_, size);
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
  COHORT_ASSIGN_OR_RETURN(const auto communicator, CommunicatorOf(*state_));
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
  if (state_ == nullptr) return EmptyHandle();
  if (!state_->shared->on_gpu()) return internal::NeedsNccl("a stream");
  if (internal::ProcessIsExiting()) return internal::TooLateForCuda();
  COHORT_RETURN_IF_ERROR(state_->Usable());
  COHORT_ASSIGN_OR_RETURN(const auto owner, OwnerOf(*state_));
  return StreamOf(owner->ledger(), *state_);
}

}  // namespace cohort
