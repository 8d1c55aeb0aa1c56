#include "base/hot_path.h"
#include "pg/backend/nccl/nccl_communicator.h"
#include "pg/coordination/errors.h"

namespace cohort::internal {
namespace {

ncclDataType_t NcclTypeOf(DataType type) {
  static constexpr ncclDataType_t kTypes[] = {
      ncclInt8,    ncclUint8,    ncclInt32,   ncclUint32,  ncclInt64,      ncclUint64,
      ncclFloat16, ncclBfloat16, ncclFloat32, ncclFloat64, ncclFloat8e4m3, ncclFloat8e5m2};
  return kTypes[type];
}

ncclRedOp_t NcclOpOf(ReduceOp op) {
  static constexpr ncclRedOp_t kOps[] = {ncclSum, ncclProd, ncclMin, ncclMax, ncclAvg};
  return kOps[op];
}

nvls::Collective CollectiveOf(const Operation& o) {
  using nvls::Collective;
  if (o.kind == Operation::kBarrier) {
    return {.kind = Collective::kAllReduce,
            .count = 1,
            .type = ncclUint32,
            .op = ncclMax,
            .stream = o.stream};
  }
  return {.kind = o.kind == Operation::kAllReduce       ? Collective::kAllReduce
                  : o.kind == Operation::kAllGather     ? Collective::kAllGather
                  : o.kind == Operation::kReduceScatter ? Collective::kReduceScatter
                                                        : Collective::kOther,
          .in = o.in,
          .out = o.out,
          .count = o.count,
          .type = NcclTypeOf(o.type),
          .op = NcclOpOf(o.op),
          .stream = o.stream,
          .element_bytes = SizeOf(o.type),
          .scaled = o.factor != nullptr};
}

}  // namespace

absl::Status BarrierInCapture() {
  return absl::FailedPreconditionError(
      "a barrier waits on the host, so a graph cannot capture it; capture an all-reduce instead");
}

COHORT_HOT absl::Status NcclCommunicator::DoRun(const Operation& operation) {
  const gpu::Device& device = *gpu_->device();
  const gpu::ScopedContext current(device);
  COHORT_ASSIGN_OR_RETURN(const bool capturing, gpu::IsCapturing(device, operation.stream));
  if (capturing) COHORT_RETURN_IF_ERROR(PrepareCapture(operation));
  history()->Add(operation, Instant::FromNanos(call_began_nanos()));

  const witness::ThreadMark marked(mark());
  absl::Status status = rehearsal_ && rehearsal_->Concerns(CollectiveOf(operation), capturing)
                            ? EnqueueRehearsed(operation, capturing)
                            : Finished(Enqueue(operation));
  if (status.ok() && !capturing) {
    if (settings_.watch_streams || operation.kind == Operation::kBarrier) {
      status = COHORT_CU(device.driver(), cuEventRecord, events_[current_event_].get(),
                         operation.stream);
      // No other thread writes it, and a locked increment would wait for the write to the GPU.
      events_recorded_.store(events_recorded_ + 1, std::memory_order_release);
    } else {
      unwatched_work_.store(true, std::memory_order_relaxed);
    }
    if (status.ok() && operation.kind == Operation::kBarrier) status = AwaitQueuedWork();
  }
  if (!status.ok() && !failed()) FailFromCall(status);
  return status;
}

// A blocking communicator does not remember that a call failed, yet only Abort can end it now.
COHORT_COLD void NcclCommunicator::FailFromCall(const absl::Status& status) {
  Fail(Annotate(absl::StrCat(history()->DescribeLast(), " failed: "), DiagnosedOwnBind(status),
                "; call Destroy or Abort, then make the group again"));
}

COHORT_COLD absl::Status NcclCommunicator::PrepareCapture(const Operation& operation) {
  if (operation.kind == Operation::kBarrier) return BarrierInCapture();
  if (!connected() && !exposed() && !(used() && operation.kind == Operation::kBatch)) {
    return absl::FailedPreconditionError(absl::StrCat(
        "\"", name(), "\" would have to connect inside a graph capture; call WarmUp before it"));
  }
  COHORT_ASSIGN_OR_RETURN(const bool is_new, graphs_.Count(*gpu_->device(), operation.stream));
  return is_new ? gpu_->captures().Follow(operation.stream) : absl::OkStatus();
}

[[gnu::noinline]] absl::Status NcclCommunicator::EnqueueRehearsed(const Operation& operation,
                                                                  bool capturing) {
  absl::Status status = rehearsal_->Before(CollectiveOf(operation), capturing);
  if (status.ok()) status = Enqueue(operation);
  status.Update(rehearsal_->After());
  return status;
}

absl::Status NcclCommunicator::Enqueue(const Operation& o) {
  return o.factor == nullptr ? Enqueue(o, NcclOpOf(o.op)) : EnqueueScaled(o);
}

// NCCL copies the reduction into the work, so it need not outlive the call.
[[gnu::noinline]] absl::Status NcclCommunicator::EnqueueScaled(const Operation& o) {
  ncclRedOp_t op = ncclSum;
  COHORT_RETURN_IF_ERROR(COHORT_NCCL(
      nccl(), ncclRedOpCreatePreMulSum, &op, const_cast<void*>(o.factor->value), NcclTypeOf(o.type),
      o.factor->on_device ? ncclScalarDevice : ncclScalarHostImmediate, handle()));
  absl::Status status = Enqueue(o, op);
  status.Update(COHORT_NCCL(nccl(), ncclRedOpDestroy, op, handle()));
  return status;
}

absl::Status NcclCommunicator::Enqueue(const Operation& o, ncclRedOp_t op) {
  const ncclDataType_t type = NcclTypeOf(o.type);
  ncclComm_t comm = handle();
  switch (o.kind) {
    case Operation::kAllReduce:
      return COHORT_NCCL(nccl(), ncclAllReduce, o.in, o.out, o.count, type, op, comm, o.stream);
    case Operation::kAllGather:
      return COHORT_NCCL(nccl(), ncclAllGather, o.in, o.out, o.count, type, comm, o.stream);
    case Operation::kReduceScatter:
      return COHORT_NCCL(nccl(), ncclReduceScatter, o.in, o.out, o.count, type, op, comm, o.stream);
    case Operation::kBroadcast:
      return COHORT_NCCL(nccl(), ncclBroadcast, o.in, o.out, o.count, type, o.root, comm, o.stream);
    case Operation::kReduce:
      return COHORT_NCCL(nccl(), ncclReduce, o.in, o.out, o.count, type, op, o.root, comm,
                         o.stream);
    case Operation::kBarrier:
      return COHORT_NCCL(nccl(), ncclAllReduce, barrier_word_, barrier_word_, 1, ncclUint32,
                         ncclMax, comm, o.stream);
    case Operation::kAllToAll:
    case Operation::kBatch:
      break;
  }
  COHORT_RETURN_IF_ERROR(COHORT_NCCL(nccl(), ncclGroupStart));
  absl::Status status = EnqueueTransfers(o);
  status.Update(COHORT_NCCL(nccl(), ncclGroupEnd));
  return status;
}

[[gnu::noinline]] absl::Status NcclCommunicator::EnqueueTransfers(const Operation& o) {
  ncclComm_t comm = handle();
  for (const Transfer& t : o.transfers) {
    const ncclDataType_t type = NcclTypeOf(t.type);
    COHORT_RETURN_IF_ERROR(
        t.direction == Transfer::kSend
            ? COHORT_NCCL(nccl(), ncclSend, t.buffer, t.count, type, t.peer, comm, o.stream)
            : COHORT_NCCL(nccl(), ncclRecv, t.buffer, t.count, type, t.peer, comm, o.stream));
  }
  if (o.kind != Operation::kAllToAll) return absl::OkStatus();
  const auto* in = static_cast<const std::byte*>(o.in);
  auto* out = static_cast<std::byte*>(o.out);
  for (int peer = 0; peer < spec().members.size(); ++peer) {
    if (const size_t count = o.CountTo(peer); count > 0) {
      COHORT_RETURN_IF_ERROR(
          COHORT_NCCL(nccl(), ncclSend, in, count, NcclTypeOf(o.type), peer, comm, o.stream));
      in += count * SizeOf(o.type);
    }
    if (const size_t count = o.CountFrom(peer); count > 0) {
      COHORT_RETURN_IF_ERROR(
          COHORT_NCCL(nccl(), ncclRecv, out, count, NcclTypeOf(o.type), peer, comm, o.stream));
      out += count * SizeOf(o.type);
    }
  }
  return absl::OkStatus();
}

COHORT_COLD absl::Status NcclCommunicator::AwaitQueuedWork() {
  const gpu::ScopedRelaxedCapture relaxed(*gpu_->device());
  for (Backoff backoff; !failed(); backoff.Pause()) {
    COHORT_ASSIGN_OR_RETURN(const bool done, QueuedWorkDone());
    if (done) return absl::OkStatus();
    if (const absl::Status late = CheckInTime(); !late.ok()) Fail(late);
  }
  return failure();
}

}  // namespace cohort::internal
