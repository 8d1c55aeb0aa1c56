// c10d's collectives on a Cohort group. Whatever only moves data moves it as bytes.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "channel.h"
#include "reduction.h"

namespace cohort::pytorch {

// Whoever has the registry, and so makes and releases groups.
class Owner {
 public:
  virtual ~Owner() = default;

  virtual void Shutdown() = 0;
  virtual void Abort() = 0;
  virtual void SetTimeout(std::chrono::milliseconds timeout) = 0;
  // Makes the group's communicator now, if it is lazy.
  virtual void Connect() = 0;
  // Makes a group of this rank and a peer, which stays the owner's.
  virtual const cohort_group* Pair(int peer) = 0;
  // Makes a group of some of the members, of which this rank is one.
  virtual c10::intrusive_ptr<c10d::Backend> Split(const std::vector<int>& ranks,
                                                  std::chrono::milliseconds timeout) = 0;
};

class Backend : public c10d::Backend {
 public:
  using TensorLists = std::vector<Tensors>;

  Backend(std::shared_ptr<Channel> channel, std::shared_ptr<Owner> owner)
      : c10d::Backend(channel->info().rank, channel->info().size),
        channel_(std::move(channel)),
        owner_(std::move(owner)) {}

  const std::string getBackendName() const override { return "cohort"; }
  bool supportsCoalescing() const override { return true; }
  bool supportsSplitting() const override { return true; }
  // Calls are not numbered, but the wrapper for TORCH_DISTRIBUTED_DEBUG=DETAIL needs an answer.
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return 0; }

  c10::intrusive_ptr<Options> getBackendOptions() override {
    return c10::make_intrusive<Options>(getBackendName());
  }

  void setTimeout(std::chrono::milliseconds timeout) override { LiveOwner()->SetTimeout(timeout); }

  // Lifecycle.

  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>&,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override {
    if (std::find(ranks.begin(), ranks.end(), rank_) == ranks.end()) return nullptr;
    return LiveOwner()->Split(ranks, options->timeout);
  }

  void eagerConnectSingleDevice(at::Device device) override {
    CheckDevice(device);
    LiveOwner()->Connect();
  }

  void shutdown() override {
    if (const auto owner = FindOwner()) owner->Shutdown();
  }

  void abort() override {
    if (const auto owner = FindOwner()) owner->Abort();
  }

  // The owner is about to release the groups, in good order or not.
  void Close(bool orderly) {
    std::shared_ptr<Owner> owner;  // Goes after the lock, as it needs the GIL.
    {
      std::lock_guard lock(mutex_);
      owner.swap(owner_);
      if (!orderly) return;
      channel_->ExpectRelease();
      for (const auto& [peer, pair] : pairs_) pair->ExpectRelease();
    }
    SendPostponed();
  }

  // Reductions.

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    One(tensors);
    return AllReduce(c10d::OpType::ALLREDUCE, tensors, options);
  }

  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return AllReduce(c10d::OpType::ALLREDUCE_COALESCED, tensors, options);
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    const at::Tensor& tensor = Dense(One(tensors));
    const Reduction how(tensor, options.reduceOp);
    return Launch(c10d::OpType::REDUCE, options.asyncOp, tensors, {}, [&](cohort_stream stream) {
      Reduce(tensor, tensor, how, options.rootRank, stream);
    });
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return ReduceScatter(c10d::OpType::_REDUCE_SCATTER_BASE, {output}, {input}, options);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return ReduceScatter(c10d::OpType::COALESCED, outputs, inputs, options);
  }

  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& lists,
                         const c10d::ReduceScatterOptions& options) override {
    const c10::NoGradGuard no_grad;
    const at::Tensor& output = Contiguous(One(outputs));
    Tensors inputs = ForEachMember(One(lists), output);
    if (SameSizes(inputs)) {
      for (at::Tensor& input : inputs) input = input.reshape(-1);
      return ReduceScatter(c10d::OpType::REDUCE_SCATTER, outputs, {at::cat(inputs)}, options);
    }
    for (at::Tensor& input : inputs) input = input.contiguous();
    const Reduction how(output, options.reduceOp);
    return Launch(
        c10d::OpType::REDUCE_SCATTER, options.asyncOp, outputs, inputs, [&](cohort_stream stream) {
          for (int root = 0; root < size_; ++root) {
            Reduce(inputs[root], root == rank_ ? output : inputs[root], how, root, stream);
          }
        });
  }

  // Gathering and scattering.

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const at::Tensor& tensor = Dense(One(tensors));
    return Launch(c10d::OpType::BROADCAST, options.asyncOp, tensors, {},
                  [&](cohort_stream stream) { Broadcast(tensor, options.rootRank, stream); });
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return AllGather(c10d::OpType::_ALLGATHER_BASE, {output}, {input}, options);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return AllGather(c10d::OpType::COALESCED, outputs, inputs, options);
  }

  WorkPtr allgather(TensorLists& lists, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    const c10::NoGradGuard no_grad;
    const at::Tensor input = Placed(One(inputs)).contiguous();
    const Tensors& outputs = ForEachMember(One(lists), input);
    std::vector<int64_t> counts;
    int64_t total = 0;
    for (const at::Tensor& output : outputs) total += counts.emplace_back(output.numel());
    const at::Tensor flat = at::empty({total}, input.options());
    const Tensors pieces = flat.split_with_sizes(counts);
    return Launch(c10d::OpType::ALLGATHER, options.asyncOp, outputs, {input, flat},
                  [&](cohort_stream stream) {
                    if (SameSizes(outputs)) {
                      Check(cohort_all_gather(group(), input.data_ptr(), flat.data_ptr(),
                                              input.nbytes(), COHORT_UINT8, stream));
                    } else {
                      pieces[rank_].copy_(input.view(-1));
                      for (int root = 0; root < size_; ++root)
                        Broadcast(pieces[root], root, stream);
                    }
                    for (int i = 0; i < size_; ++i) Copy(pieces[i], outputs[i]);
                  });
  }

  WorkPtr gather(TensorLists& lists, Tensors& inputs, const c10d::GatherOptions& options) override {
    const at::Tensor& input = Contiguous(One(inputs));
    Tensors sent(size_), received(size_);
    sent[Member(options.rootRank)] = input;
    if (options.rootRank == rank_) received = ForEachMember(One(lists), input);
    return Exchange(c10d::OpType::GATHER, options.asyncOp, sent, received);
  }

  WorkPtr scatter(Tensors& outputs, TensorLists& lists,
                  const c10d::ScatterOptions& options) override {
    const at::Tensor& output = Contiguous(One(outputs));
    Tensors sent(size_), received(size_);
    received[Member(options.rootRank)] = output;
    if (options.rootRank == rank_) sent = ForEachMember(One(lists), output);
    return Exchange(c10d::OpType::SCATTER, options.asyncOp, sent, received);
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    TORCH_CHECK_VALUE(static_cast<int>(inputs.size()) == size_,
                      "cohort: give an input for each member");
    return Exchange(c10d::OpType::ALLTOALL, options.asyncOp, inputs,
                    ForEachMember(outputs, inputs[rank_]));
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_rows,
                        std::vector<int64_t>& input_rows,
                        const c10d::AllToAllOptions& options) override {
    SameType(Contiguous(output), Contiguous(input));
    const std::vector<size_t> sent = Pieces(input, input_rows);
    const std::vector<size_t> received = Pieces(output, output_rows);
    TORCH_CHECK_VALUE(sent[rank_] == received[rank_], "cohort: this rank sends itself ",
                      sent[rank_], " bytes but expects ", received[rank_]);
    // Always the general form, since one member's pieces may be equal while another's are not.
    return Launch(
        c10d::OpType::ALLTOALL_BASE, options.asyncOp, {output}, {input}, [&](cohort_stream stream) {
          Check(cohort_all_to_all_v(group(), Apart(input, output).data_ptr(), sent.data(),
                                    output.data_ptr(), received.data(), COHORT_UINT8, stream));
        });
  }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    const c10::Device device = channel_->device();
    if (device.is_cpu() || !options.asyncOp) {
      return Launch(c10d::OpType::BARRIER, false, {}, {},
                    [&](cohort_stream stream) { Check(cohort_barrier(group(), stream)); });
    }
    const at::Tensor token = at::zeros({1}, at::TensorOptions(device).dtype(at::kFloat));
    auto work = Launch(c10d::OpType::BARRIER, true, {token}, {}, [&](cohort_stream stream) {
      Check(cohort_all_reduce(group(), token.data_ptr(), token.data_ptr(), 1, COHORT_FLOAT32,
                              COHORT_SUM, stream));
    });
    work->BlockHostInWait();
    return work;
  }

  // Point to point. Tags are ignored, as by the NCCL backend.

  WorkPtr send(Tensors& tensors, int peer, int) override {
    return Transfer(COHORT_SEND, Dense(One(tensors)), Member(peer));
  }

  WorkPtr recv(Tensors& tensors, int peer, int) override {
    return Transfer(COHORT_RECEIVE, Dense(One(tensors)), Member(peer));
  }

  void startCoalescing() override {
    std::lock_guard lock(mutex_);
    batch_.emplace();
  }

  // Collectives since the start are queued already, and this work follows them on the stream.
  WorkPtr endCoalescing() override {
    std::unique_lock lock(mutex_);
    TORCH_CHECK(batch_, "cohort: endCoalescing needs a startCoalescing before it");
    const Messages messages = *std::exchange(batch_, std::nullopt);
    lock.unlock();
    return Launch(c10d::OpType::COALESCED, true, messages.tensors, {},
                  [&](cohort_stream stream) { messages.Run(*channel_, stream); });
  }

 private:
  const cohort_group* group() const { return channel_->group(); }

  std::shared_ptr<Owner> FindOwner() {
    std::lock_guard lock(mutex_);
    return owner_;
  }

  std::shared_ptr<Owner> LiveOwner() {
    auto owner = FindOwner();
    TORCH_CHECK_WITH(DistBackendError, owner, "cohort: this process group has been destroyed");
    return owner;
  }

  void SendPostponed() {
    if (!channel_->device().is_cpu()) return;
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Postponed> postponed = postponed_;
    lock.unlock();
    if (postponed) postponed->RunIfSending();
  }

  c10::intrusive_ptr<Work> Launch(c10d::OpType type, bool async, Tensors outputs, Tensors used,
                                  c10::function_ref<void(cohort_stream)> call) {
    SendPostponed();
    return Work::Launch(channel_, type, async, std::move(outputs), std::move(used), call);
  }

  WorkPtr AllReduce(c10d::OpType type, const Tensors& tensors,
                    const c10d::AllreduceOptions& options) {
    std::vector<Reduction> how;
    for (const at::Tensor& tensor : tensors) how.emplace_back(Dense(tensor), options.reduceOp);
    return Launch(type, options.asyncOp, tensors, {}, [&](cohort_stream stream) {
      for (size_t i = 0; i < tensors.size(); ++i) {
        Check(cohort_all_reduce(group(), how[i].Operand(tensors[i]).data_ptr(),
                                tensors[i].data_ptr(), how[i].Count(tensors[i]), how[i].type,
                                how[i].op, stream));
      }
    });
  }

  WorkPtr ReduceScatter(c10d::OpType type, const Tensors& outputs, const Tensors& inputs,
                        const c10d::ReduceScatterOptions& options) {
    CheckShards(inputs, outputs);
    std::vector<Reduction> how;
    for (const at::Tensor& input : inputs) how.emplace_back(input, options.reduceOp);
    return Launch(type, options.asyncOp, outputs, inputs, [&](cohort_stream stream) {
      for (size_t i = 0; i < inputs.size(); ++i) {
        const at::Tensor input = Apart(how[i].Operand(inputs[i]), outputs[i]);
        Check(cohort_reduce_scatter(group(), input.data_ptr(), outputs[i].data_ptr(),
                                    how[i].Count(outputs[i]), how[i].type, how[i].op, stream));
      }
    });
  }

  WorkPtr AllGather(c10d::OpType type, const Tensors& outputs, const Tensors& inputs,
                    const c10d::AllgatherOptions& options) {
    CheckShards(outputs, inputs);
    return Launch(type, options.asyncOp, outputs, inputs, [&](cohort_stream stream) {
      for (size_t i = 0; i < inputs.size(); ++i) {
        Check(cohort_all_gather(group(), Apart(inputs[i], outputs[i]).data_ptr(),
                                outputs[i].data_ptr(), inputs[i].nbytes(), COHORT_UINT8, stream));
      }
    });
  }

  void Reduce(const at::Tensor& input, const at::Tensor& output, const Reduction& how, int64_t root,
              cohort_stream stream) {
    Check(cohort_reduce(group(), how.Operand(input).data_ptr(), output.data_ptr(), how.Count(input),
                        how.type, how.op, Member(root), stream));
  }

  void Broadcast(const at::Tensor& tensor, int64_t root, cohort_stream stream) {
    Check(cohort_broadcast(group(), tensor.data_ptr(), tensor.nbytes(), COHORT_UINT8, Member(root),
                           stream));
  }

  // A tensor to and from each member, where it is defined.
  WorkPtr Exchange(c10d::OpType type, bool async, const Tensors& sent, const Tensors& received) {
    Messages messages;
    Tensors inputs, outputs;
    for (int peer = 0; peer < size_; ++peer) {
      if (sent[peer].defined()) {
        inputs.push_back(Contiguous(sent[peer]));
        if (peer != rank_) messages.Add(COHORT_SEND, sent[peer], peer);
      }
      if (received[peer].defined()) {
        outputs.push_back(Contiguous(received[peer]));
        if (peer != rank_) messages.Add(COHORT_RECEIVE, received[peer], peer);
      }
    }
    return Launch(type, async, outputs, inputs, [&](cohort_stream stream) {
      if (sent[rank_].defined()) Copy(sent[rank_], received[rank_]);
      messages.Run(*channel_, stream);
    });
  }

  WorkPtr Transfer(cohort_direction direction, const at::Tensor& tensor, int peer) {
    const auto type = direction == COHORT_SEND ? c10d::OpType::SEND : c10d::OpType::RECV;
    std::unique_lock lock(mutex_);
    if (batch_) {
      batch_->Add(direction, tensor, peer);
      return c10::make_intrusive<Work>(type, Tensors());  // The batch's work is what counts.
    }
    if (channel_->device().is_cpu()) {
      while (!postponed_ || !postponed_->Add(direction, tensor, peer)) {
        postponed_ = std::make_shared<Postponed>(channel_);
      }
      return c10::make_intrusive<Work>(type, Tensors{tensor}, postponed_);
    }
    // As with the NCCL backend, each pair has a communicator and a stream of its own. So a message
    // waits neither for other members nor behind one that is stuck on another peer.
    TORCH_CHECK_VALUE(peer != rank_, "cohort: send to the rank itself with batch_isend_irecv");
    if (pairs_.count(peer) == 0) {
      lock.unlock();
      auto pair = std::make_shared<Channel>(LiveOwner()->Pair(peer), channel_->device(),
                                            channel_->high_priority());
      lock.lock();
      pairs_.emplace(peer, std::move(pair));
    }
    const std::shared_ptr<Channel> pair = pairs_.at(peer);
    lock.unlock();
    Messages message;
    message.Add(direction, tensor, peer > rank_ ? 1 : 0);
    return Work::Launch(pair, type, true, {tensor}, {},
                        [&](cohort_stream stream) { message.Run(*pair, stream); });
  }

  // NCCL can gather and scatter within one buffer. MPI cannot.
  at::Tensor Apart(const at::Tensor& input, const at::Tensor& output) const {
    return input.is_cpu() && input.is_alias_of(output) ? input.clone() : input;
  }

  static void Copy(const at::Tensor& from, const at::Tensor& to) {
    to.copy_(from.view(to.sizes()), /*non_blocking=*/true);
  }

  // Checks of arguments. Those that return something return their argument, so no temporary.
  void Placed(at::Tensor&&) const = delete;
  void Dense(at::Tensor&&) const = delete;
  void Contiguous(at::Tensor&&) const = delete;
  void ForEachMember(Tensors&&, const at::Tensor&) const = delete;

  template <typename T>
  static const T& One(const std::vector<T>& list) {
    TORCH_CHECK_VALUE(list.size() == 1, "cohort: expected one tensor or list, not ", list.size());
    return list[0];
  }

  int Member(int64_t rank) const {
    TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "cohort: a group of ", size_, " has no rank ",
                      rank);
    return static_cast<int>(rank);
  }

  void CheckDevice(c10::Device device) const {
    TORCH_CHECK_VALUE(
        device == channel_->device() || (device.is_cpu() && channel_->device().is_cpu()),
        "cohort: the group runs on ", channel_->device(), ", not ", device,
        "; call torch.cuda.set_device before init_process_group, and use "
        "\"cpu:gloo,cuda:cohort\" for both kinds of tensor");
  }

  const at::Tensor& Placed(const at::Tensor& tensor) const {
    CheckDevice(tensor.device());
    TORCH_CHECK_VALUE(tensor.layout() == at::kStrided, "cohort: tensors must not be sparse");
    return tensor;
  }

  const at::Tensor& Dense(const at::Tensor& tensor) const {
    TORCH_CHECK_VALUE(Placed(tensor).is_non_overlapping_and_dense(),
                      "cohort: the tensor has gaps or overlaps; pass a contiguous one");
    return tensor;
  }

  const at::Tensor& Contiguous(const at::Tensor& tensor) const {
    TORCH_CHECK_VALUE(Placed(tensor).is_contiguous(), "cohort: the tensor must be contiguous");
    return tensor;
  }

  static void SameType(const at::Tensor& a, const at::Tensor& b) {
    TORCH_CHECK_TYPE(a.scalar_type() == b.scalar_type(), "cohort: tensors of ", a.scalar_type(),
                     " and ", b.scalar_type(), " are mixed; use one type");
  }

  static bool SameSizes(const Tensors& tensors) {
    return std::all_of(tensors.begin(), tensors.end(),
                       [&](const at::Tensor& each) { return each.numel() == tensors[0].numel(); });
  }

  // A tensor for each member, of which this rank's is as large as `own`.
  const Tensors& ForEachMember(const Tensors& list, const at::Tensor& own) const {
    TORCH_CHECK_VALUE(static_cast<int>(list.size()) == size_, "cohort: the list has ", list.size(),
                      " tensors for ", size_, " members");
    for (const at::Tensor& tensor : list) SameType(Placed(tensor), own);
    TORCH_CHECK_VALUE(list[rank_].numel() == own.numel(),
                      "cohort: this rank's place in the list has ", list[rank_].numel(),
                      " elements, and its tensor ", own.numel());
    return list;
  }

  void CheckShards(const Tensors& wholes, const Tensors& shards) const {
    TORCH_CHECK_VALUE(wholes.size() == shards.size(), "cohort: give an output for each input");
    for (size_t i = 0; i < wholes.size(); ++i) {
      SameType(Contiguous(wholes[i]), Contiguous(shards[i]));
      TORCH_CHECK_VALUE(wholes[i].numel() == shards[i].numel() * size_, "cohort: ", size_,
                        " pieces of ", shards[i].numel(), " elements do not make a tensor of ",
                        wholes[i].numel());
    }
  }

  // The bytes for each member, from their rows. No rows means equal shares.
  std::vector<size_t> Pieces(const at::Tensor& tensor, const std::vector<int64_t>& rows) const {
    c10d::checkSplitSizes(rows, tensor, size_);
    std::vector<size_t> bytes(size_, tensor.nbytes() / size_);
    const size_t row = tensor.size(0) == 0 ? 0 : tensor.nbytes() / tensor.size(0);
    for (size_t i = 0; i < rows.size(); ++i) {
      TORCH_CHECK_VALUE(rows[i] >= 0, "cohort: a split size is negative");
      bytes[i] = rows[i] * row;
    }
    return bytes;
  }

  const std::shared_ptr<Channel> channel_;
  std::mutex mutex_;
  std::shared_ptr<Owner> owner_;  // Null once closed.
  std::map<int, std::shared_ptr<Channel>> pairs_;
  std::optional<Messages> batch_;
  std::shared_ptr<Postponed> postponed_;
};

}  // namespace cohort::pytorch
