// The collectives and transfers, and the kernels that move their data.
#include <algorithm>
#include <csignal>
#include <cstring>
#include <type_traits>

#include "tests/sim/communicator.h"

namespace cohort::test::model {
namespace {

constexpr size_t kOneStepBytes = 4096;  // Up to here each rank reduces everything itself.
constexpr size_t kWidths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

size_t Bytes(const Operation& operation) { return operation.count * kWidths[operation.type]; }
bool IsTransfer(const Operation& operation) { return operation.kind >= Operation::kSend; }

bool IsFloat(ncclDataType_t type) { return type >= ncclFloat16; }

bool NvlsCanDo(const Operation& operation) {
  return operation.kind == Operation::kAllReduce && Bytes(operation) > 0 && !operation.factor &&
         operation.reduction != ncclProd && operation.reduction != ncclAvg &&
         operation.type > ncclUint8 &&
         (operation.reduction == ncclSum ||
          (operation.type != ncclFloat32 && operation.type != ncclFloat64));
}

Range RangeOf(const void* buffer, const Operation& operation) {
  return {reinterpret_cast<CUdeviceptr>(buffer), Bytes(operation)};
}

// Whether it runs on NCCL's kernels for symmetric windows.
bool OnWindows(Communicator& self, const Operation& operation) {
  return operation.kind == Operation::kAllReduce && operation.reduction == ncclSum &&
         !operation.factor && IsFloat(operation.type) && operation.type != ncclFloat64 &&
         self.nvls.InWindow(RangeOf(operation.in, operation)) &&
         self.nvls.InWindow(RangeOf(operation.out, operation));
}

// Sums and products are formed in Wide, in which integers wrap. The sanitizers see the copies to
// and from the caller's buffers, and would only slow this loop.
template <typename T, typename Wide>
__attribute__((no_sanitize("address", "thread", "undefined"))) void ReduceAs(
    ncclRedOp_t reduction, const char* const* inputs, int ranks, size_t bytes, char* output) {
  using Value = std::conditional_t<std::is_integral_v<T>, T, Wide>;
  for (size_t i = 0; i < bytes / sizeof(T); ++i) {
    Value all = static_cast<Value>(reinterpret_cast<const T*>(inputs[0])[i]);
    for (int rank = 1; rank < ranks; ++rank) {
      const Value one = static_cast<Value>(reinterpret_cast<const T*>(inputs[rank])[i]);
      all = reduction == ncclMax    ? (one > all ? one : all)
            : reduction == ncclMin  ? (one < all ? one : all)
            : reduction == ncclProd ? static_cast<Value>(Wide(all) * Wide(one))
                                    : static_cast<Value>(Wide(all) + Wide(one));
    }
    reinterpret_cast<T*>(output)[i] = T(reduction == ncclAvg ? Value(all / ranks) : all);
  }
}

constexpr decltype(&ReduceAs<float, float>) kByType[] = {
    ReduceAs<int8_t, uint64_t>,     ReduceAs<uint8_t, uint64_t>,    ReduceAs<int32_t, uint64_t>,
    ReduceAs<uint32_t, uint64_t>,   ReduceAs<int64_t, uint64_t>,    ReduceAs<uint64_t, uint64_t>,
    ReduceAs<__half, float>,        ReduceAs<float, float>,         ReduceAs<double, double>,
    ReduceAs<__nv_bfloat16, float>, ReduceAs<__nv_fp8_e4m3, float>, ReduceAs<__nv_fp8_e5m2, float>};

// Multiplies each element by the factor.
void Scale(const Factor& factor, char* data, size_t bytes) {
  const void* value = factor.on_device != nullptr ? factor.on_device : &factor.on_host;
  for (char* element = data; element < data + bytes; element += kWidths[factor.type]) {
    const char* both[] = {element, static_cast<const char*>(value)};
    kByType[factor.type](ncclProd, both, 2, kWidths[factor.type], element);
  }
}

// Reduces one stretch of all inboxes into the outbox, which nobody reads until the next step.
void Reduce(const Communicator& self, const Operation& operation, size_t offset, size_t bytes) {
  std::vector<const char*> inputs(self.size);
  for (int rank = 0; rank < self.size; ++rank) inputs[rank] = self.channel.Inbox(rank) + offset;
  kByType[operation.type](operation.reduction, inputs.data(), self.size, bytes,
                          self.channel.Outbox());
}

// Moves `bytes` of a collective, from `done` on.
ncclResult_t RunPart(Communicator& self, const Operation& operation, size_t done, size_t bytes) {
  Channel& channel = self.channel;
  const size_t total = Bytes(operation);
  const uint64_t tag = Mix(Mix(total, operation.peer),
                           operation.kind << 16 | operation.type << 8 | operation.reduction);
  // A kernel that is stopped while it waits runs on, and leaves junk for a local peer that is late.
  const auto step = [&] {
    if (channel.StopsNow(Channel::kKernel)) return ncclInternalError;
    const ncclResult_t result = channel.Step(Channel::kKernel, tag);
    if (result != ncclSuccess && !channel.on_network()) std::memset(channel.Posted(), 0, bytes);
    return result;
  };
  const auto post = [&](size_t at, size_t from) {
    std::memcpy(channel.Outbox() + at, static_cast<const char*>(operation.in) + from + done, bytes);
    if (operation.factor) Scale(*operation.factor, channel.Outbox() + at, bytes);
  };
  const auto deliver = [&](size_t at, const char* from, size_t size) {
    if (operation.kind == Operation::kReduce && operation.peer != self.rank) return;
    std::memcpy(static_cast<char*>(operation.out) + done + at, from, size);
  };

  if (operation.kind == Operation::kReduceScatter) {
    for (int rank = 0; rank < self.size; ++rank) post(rank * bytes, rank * total);
  } else if (operation.kind != Operation::kBroadcast || operation.peer == self.rank) {
    post(0, 0);
  }
  SIM_TRY(step());
  if (operation.kind == Operation::kBroadcast) {
    deliver(0, channel.Inbox(operation.peer), bytes);
  } else if (operation.kind == Operation::kAllGather) {
    for (int rank = 0; rank < self.size; ++rank) deliver(rank * total, channel.Inbox(rank), bytes);
  } else if (operation.kind == Operation::kReduceScatter || bytes <= kOneStepBytes) {
    Reduce(self, operation, operation.kind == Operation::kReduceScatter ? self.rank * bytes : 0,
           bytes);
    deliver(0, channel.Outbox(), bytes);
  } else {
    const auto start = [&](int rank) {
      return rank == self.size ? bytes : bytes / 8 * rank / self.size * 8;
    };
    Reduce(self, operation, start(self.rank), start(self.rank + 1) - start(self.rank));
    SIM_TRY(step());
    for (int rank = 0; rank < self.size; ++rank) {
      deliver(start(rank), channel.Inbox(rank), start(rank + 1) - start(rank));
    }
  }
  return ncclSuccess;
}

ncclResult_t RunCollective(Communicator& self, const Operation& operation) {
  const size_t total = Bytes(operation);
  const size_t part = operation.kind == Operation::kReduceScatter
                          ? Channel::kBoxBytes / self.size / 8 * 8
                          : Channel::kBoxBytes;
  for (size_t done = 0; done < total; done += part) {
    SIM_TRY(RunPart(self, operation, done, std::min(part, total - done)));
  }
  return ncclSuccess;
}

struct Transfer {
  const Operation* operation;
  Channel::Mailbox* mailbox;
  char* mail;
  size_t done = 0;
};

std::vector<Transfer> Transfers(const Communicator& self,
                                const std::vector<Operation>& operations) {
  std::vector<Transfer> transfers;
  for (const Operation& operation : operations) {
    if (!IsTransfer(operation)) continue;
    const int from = operation.kind == Operation::kSend ? self.rank : operation.peer;
    const int to = operation.kind == Operation::kSend ? operation.peer : self.rank;
    transfers.push_back({&operation, &self.channel.mailbox(from, to), self.channel.Mail(from, to)});
  }
  return transfers;
}

// Moves one message if it can. A receive of another size than the send never can.
bool Advance(Transfer& transfer) {
  const Operation& operation = *transfer.operation;
  const bool send = operation.kind == Operation::kSend;
  const size_t total = Bytes(operation);
  if (transfer.mailbox->full == send || (!send && transfer.mailbox->total != total)) return false;
  const size_t bytes = std::min(Channel::kMailBytes, total - transfer.done);
  if (send) {
    std::memcpy(transfer.mail, static_cast<const char*>(operation.in) + transfer.done, bytes);
    transfer.mailbox->total = total;
  } else {
    std::memcpy(static_cast<char*>(operation.out) + transfer.done, transfer.mail, bytes);
  }
  transfer.done += bytes;
  transfer.mailbox->full = send;
  return true;
}

// All transfers of a kernel advance together, and those that share a mailbox in order.
ncclResult_t RunTransfers(Communicator& self, std::vector<Transfer> open) {
  const auto advance = [&] {
    bool advanced = false;
    for (auto transfer = open.begin(); transfer != open.end(); ++transfer) {
      const bool queued = std::any_of(open.begin(), transfer, [&](const Transfer& other) {
        return other.mailbox == transfer->mailbox &&
               other.operation->kind == transfer->operation->kind;
      });
      if (!queued) advanced |= Advance(*transfer);
    }
    return advanced;
  };
  const auto lost = [&](bool probe) {
    return std::ranges::any_of(
        open, [&](const Transfer& t) { return self.channel.IsLost(t.operation->peer, probe); });
  };
  while (std::erase_if(open, [](const Transfer& t) { return t.done == Bytes(*t.operation); }),
         !open.empty()) {
    SIM_TRY(self.channel.Wait(Channel::kKernel, advance, lost));
    self.channel.Ring();
  }
  return ncclSuccess;
}

ncclResult_t ConnectTransfers(Communicator& self, const std::vector<Transfer>& transfers) {
  bool news = false;
  for (const Transfer& transfer : transfers) {
    const bool send = transfer.operation->kind == Operation::kSend;
    news |= !(send ? transfer.mailbox->has_sender : transfer.mailbox->has_receiver).exchange(true);
  }
  if (!news) return ncclSuccess;
  self.channel.Ring();
  for (const Transfer& transfer : transfers) {
    SIM_TRY(self.channel.Wait(
        Channel::kHost,
        [&] { return transfer.mailbox->has_sender && transfer.mailbox->has_receiver; },
        [&](bool probe) { return self.channel.IsLost(transfer.operation->peer, probe); }));
  }
  return self.AllocateBuffers();
}

// One launch's work. Held by a graph, it keeps the communicator from being finalized.
class Kernel {
 public:
  Kernel(std::shared_ptr<Communicator> communicator, std::vector<Operation> operations)
      : communicator_(std::move(communicator)), operations_(std::move(operations)) {
    for (const Operation& operation : operations_) captured_ |= IsCapturing(operation.stream);
    const std::lock_guard lock(communicator_->mutex);
    communicator_->graphs += captured_;
  }

  ~Kernel() {
    registrations_.clear();
    const std::lock_guard lock(communicator_->mutex);
    communicator_->graphs -= captured_;
    communicator_->changed.notify_all();
  }

  ncclResult_t Connect(float* microseconds) {
    Communicator& self = *communicator_;
    SIM_TRY(ConnectTransfers(self, Transfers(self, operations_)));
    for (const Operation& operation : operations_) {
      if (IsTransfer(operation)) continue;
      SIM_TRY(self.Connect());
      const bool nvls =
          NvlsCanDo(operation) && !OnWindows(self, operation) && self.nvls.Wins(Bytes(operation));
      if (microseconds != nullptr) *microseconds = 10 + Bytes(operation) / (nvls ? 2e5F : 1e5F);
      if (!nvls) continue;
      bool bound = false;
      SIM_TRY(self.nvls.BindBuffers(RangeOf(operation.in, operation),
                                    RangeOf(operation.out, operation), captured_, registrations_,
                                    bound));
      if (!bound) SIM_TRY(self.nvls.BindData());
      // After a hidden failure, NCCL divides the work among no channels.
      if (microseconds == nullptr && !self.nvls.Wins(Bytes(operation))) std::raise(SIGFPE);
    }
    return ncclSuccess;
  }

  // A communicator's kernels run in the order in which they were fed, on whatever streams.
  void Run(uint64_t turn) {
    Communicator& self = *communicator_;
    std::unique_lock lock(self.mutex);
    self.changed.wait(lock, [&] { return self.kernels_done == turn; });
    lock.unlock();
    if (self.kernel_failed) {
      self.channel.Wait(Channel::kKernel, [] { return false; });
    } else {
      self.kernel_failed = RunAll() != ncclSuccess;
    }
    lock.lock();
    ++self.kernels_done;
    self.changed.notify_all();
  }

 private:
  ncclResult_t RunAll() {
    if (communicator_->channel.stopped()) return ncclInternalError;
    for (const Operation& operation : operations_) {
      if (IsTransfer(operation)) continue;
      communicator_->channel.SetDeaf(Version() < 22907 && OnWindows(*communicator_, operation));
      const ncclResult_t result = RunCollective(*communicator_, operation);
      communicator_->channel.SetDeaf(false);
      SIM_TRY(result);
    }
    return RunTransfers(*communicator_, Transfers(*communicator_, operations_));
  }

  const std::shared_ptr<Communicator> communicator_;
  const std::vector<Operation> operations_;
  bool captured_ = false;
  std::vector<std::shared_ptr<Nvls::Registration>> registrations_;
};

ncclResult_t Check(const Visit& self, const Operation& operation) {
  SIM_TRY(self.error());
  SIM_TRY(self->EnsureReady());
  if (self->suspended) return Warn(ncclInvalidUsage, "The communicator is suspended.");
  if (self->finalized) Misuse("work on a communicator after ncclCommFinalize");
  if (static_cast<size_t>(operation.type) >= std::size(kWidths) || operation.reduction > ncclAvg ||
      operation.peer < 0 || operation.peer >= self->size) {
    return Warn(ncclInvalidArgument, "Invalid type, reduction, root or peer.");
  }
  return ncclSuccess;
}

ncclResult_t Enqueue(const char* symbol, ncclComm_t handle, Operation operation) {
  const Visit self(symbol, handle);
  if (!self.error() && self->factors.contains(operation.reduction) &&
      self->factors[operation.reduction].type == operation.type) {
    operation.factor = self->factors[std::exchange(operation.reduction, ncclSum)];
  }
  StartGroup();
  const ncclResult_t error = Check(self, operation);
  return EndGroup(error ? error : Queue(*self, operation));
}

}  // namespace

ncclResult_t Prepare(const std::shared_ptr<Communicator>& communicator,
                     const std::vector<Operation>& operations, Node& node, float* microseconds) {
  const auto kernel = std::make_shared<Kernel>(communicator, operations);
  SIM_TRY(kernel->Connect(microseconds));
  if (microseconds != nullptr) return ncclSuccess;
  node = [kernel, self = communicator.get()]() -> Work {
    return [kernel, turn = self->kernels_fed++] { kernel->Run(turn); };
  };
  return ncclSuccess;
}

extern "C" {

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* reduction, void* value, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  const Visit self(__func__, comm);
  SIM_TRY(self.error());
  const int number = self->factors.empty() ? ncclNumOps : self->factors.rbegin()->first + 1;
  Factor& factor = self->factors[number] = {type};
  if (residence == ncclScalarDevice) {
    factor.on_device = value;
  } else {
    std::memcpy(&factor.on_host, value, kWidths[type]);
  }
  *reduction = static_cast<ncclRedOp_t>(number);
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t reduction, ncclComm_t comm) {
  const Visit self(__func__, comm);
  SIM_TRY(self.error());
  return self->factors.erase(reduction) > 0 ? ncclSuccess
                                            : Warn(ncclInvalidArgument, "Unknown reduction.");
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return Enqueue(__func__, comm,
                 {Operation::kAllReduce, in, out, count, type, stream, 0, reduction});
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return Enqueue(__func__, comm, {Operation::kAllGather, in, out, count, type, stream});
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return Enqueue(__func__, comm,
                 {Operation::kReduceScatter, in, out, count, type, stream, 0, reduction});
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return Enqueue(__func__, comm, {Operation::kBroadcast, in, out, count, type, stream, root});
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t reduction, int root, ncclComm_t comm, cudaStream_t stream) {
  return Enqueue(__func__, comm,
                 {Operation::kReduce, in, out, count, type, stream, root, reduction});
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return Enqueue(__func__, comm, {Operation::kSend, in, nullptr, count, type, stream, peer});
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return Enqueue(__func__, comm, {Operation::kReceive, nullptr, out, count, type, stream, peer});
}

}  // extern "C"
}  // namespace cohort::test::model
