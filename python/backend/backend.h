// c10d's collectives on a Cohort group. Whatever only moves data moves it as bytes.
#pragma once

#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "lifecycle.h"
#include "reduction.h"

namespace cohort::pytorch {

class Backend : public Lifecycle {
 public:
  using TensorLists = std::vector<Tensors>;
  using OpType = c10d::OpType;

  using Lifecycle::Lifecycle;

  bool supportsCoalescing() const override { return true; }

  // Reductions.

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    One(tensors);
    return AllReduce({OpType::ALLREDUCE, "all_reduce", "allreduce"}, tensors, options);
  }

  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return AllReduce({OpType::ALLREDUCE_COALESCED, "allreduce_coalesced", "allreduce_coalesced"},
                     tensors, options);
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    Operands operands(device());
    const at::Tensor tensor = operands.Update(One(tensors));
    const Reduction how(tensor, options.reduceOp, operands);
    const int root = Member(options.rootRank);
    return Launch(
        {{OpType::REDUCE, "reduce", "reduce"}, options.asyncOp}, operands,
        [&](cohort_stream stream) { how.Reduce(*channel(), tensor, tensor, root, stream); });
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return ReduceScatter(
        {OpType::_REDUCE_SCATTER_BASE, "_reduce_scatter_base", "_reduce_scatter_base"}, {output},
        {input}, options);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    constexpr const char* kName = "reduce_scatter_tensor_coalesced";
    return ReduceScatter({OpType::_REDUCE_SCATTER_BASE, kName, kName}, outputs, inputs, options);
  }

  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& lists,
                         const c10d::ReduceScatterOptions& options) override {
    constexpr Kind kKind = {OpType::REDUCE_SCATTER, "reduce_scatter", "reduce_scatter"};
    const c10::NoGradGuard no_grad;
    Tensors inputs = One(lists);
    CheckList(inputs, One(outputs));
    if (SameSizes(inputs)) {
      for (at::Tensor& input : inputs) input = input.reshape(-1);
      return ReduceScatter(kKind, outputs, {at::cat(inputs)}, options);
    }
    Operands operands(device());
    for (at::Tensor& input : inputs) input = operands.Read(input);
    const at::Tensor output = operands.Write(outputs[0]);
    const Reduction how(output, options.reduceOp, operands);
    const Description description =
        Recorded({kKind, options.asyncOp}, ByRoots("_reduce_oop", inputs, "REDUCE_SCATTER"));
    return Launch(description, operands, [&](cohort_stream stream) {
      for (int root = 0; root < size_; ++root) {
        how.Reduce(*channel(), inputs[root], output, root, stream);
      }
    });
  }

  // Gathering and scattering.

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    Operands operands(device());
    const at::Tensor tensor = operands.Update(One(tensors));
    const int root = Member(options.rootRank);
    return Launch({{OpType::BROADCAST, "broadcast", "broadcast"}, options.asyncOp}, operands,
                  [&](cohort_stream stream) { Broadcast(tensor, root, stream); });
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return AllGather({OpType::_ALLGATHER_BASE, "_all_gather_base", "_allgather_base"}, {output},
                     {input}, options);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return AllGather({OpType::_ALLGATHER_BASE, "all_gather_into_tensor_coalesced",
                      "allgather_into_tensor_coalesced"},
                     outputs, inputs, options);
  }

  WorkPtr allgather(TensorLists& lists, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    const Tensors& outputs = One(lists);
    CheckList(outputs, One(inputs));
    Operands operands(device());
    const at::Tensor input = operands.Read(inputs[0]);
    const at::Tensor joined = operands.WriteJoined(outputs);
    Step even = {"all_gather", ShapesOf(input), ShapesOf(input)};
    even.outputs[0].sizes.insert(even.outputs[0].sizes.begin(), size_);
    const Description description = Recorded(
        {{OpType::ALLGATHER, "all_gather", "all_gather"}, options.asyncOp},
        SameSizes(outputs) ? Steps{even} : ByRoots("_broadcast_oop", outputs, "ALLGATHER"));
    return Launch(description, operands, [&](cohort_stream stream) {
      if (SameSizes(outputs)) return Gather(input, joined, stream);
      int64_t start = 0;
      for (int root = 0; root < size_; ++root) {
        const at::Tensor piece = joined.narrow(0, start, outputs[root].numel());
        if (root == rank_) piece.copy_(input.view(-1));
        Broadcast(piece, root, stream);
        start += piece.numel();
      }
    });
  }

  WorkPtr gather(TensorLists& lists, Tensors& inputs, const c10d::GatherOptions& options) override {
    Tensors sent(size_), received(size_);
    sent[Member(options.rootRank)] = One(inputs);
    if (options.rootRank == rank_) CheckList(received = One(lists), inputs[0]);
    return Exchange({{OpType::GATHER, "gather", "gather"}, options.asyncOp}, sent, received);
  }

  // NOLINTNEXTLINE(modernize-use-override): older versions of PyTorch lack it.
  virtual WorkPtr gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                     const c10d::GatherOptions& options) {
    TensorLists lists;
    if (options.rootRank == rank_) {
      CheckShards({output}, {input});
      TORCH_CHECK_VALUE(output.is_contiguous(), "cohort: the output must be contiguous");
      lists.push_back(output.detach().view({size_, input.numel()}).unbind());
    }
    Tensors inputs = {input};
    return gather(lists, inputs, options);
  }

  WorkPtr scatter(Tensors& outputs, TensorLists& lists,
                  const c10d::ScatterOptions& options) override {
    Tensors sent(size_), received(size_);
    received[Member(options.rootRank)] = One(outputs);
    if (options.rootRank == rank_) CheckList(sent = One(lists), outputs[0]);
    return Exchange({{OpType::SCATTER, "scatter", "scatter"}, options.asyncOp}, sent, received);
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    TORCH_CHECK_VALUE(static_cast<int>(inputs.size()) == size_,
                      "cohort: give an input for each member");
    CheckList(outputs, inputs[rank_]);
    CheckList(inputs, outputs[rank_]);
    return Exchange({{OpType::ALLTOALL, "all_to_all", "all_to_all"}, options.asyncOp}, inputs,
                    outputs);
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_rows,
                        std::vector<int64_t>& input_rows,
                        const c10d::AllToAllOptions& options) override {
    CheckSameType(output, input);
    Operands operands(device());
    const at::Tensor from = operands.Read(input), to = operands.Write(output);
    const std::vector<size_t> sent = Pieces(from, input_rows), received = Pieces(to, output_rows);
    TORCH_CHECK_VALUE(sent[rank_] == received[rank_], "cohort: this rank sends itself ",
                      sent[rank_], " bytes but expects ", received[rank_]);
    const bool even = input_rows.empty() && output_rows.empty();
    const Kind kind = {OpType::ALLTOALL_BASE, "all_to_all", even ? "all_to_all" : "all_to_allv"};
    // Pieces go out while others come in, so one buffer cannot hold both.
    const at::Tensor source = at::get_overlap_status(from, to) == at::MemOverlapStatus::No
                                  ? from
                                  : operands.Keep(from.detach().clone());
    Channel::Needs needs = 0;
    for (int peer = 0; peer < size_; ++peer) {
      if (sent[peer] > 0) needs |= Channel::OfPeer(peer, COHORT_SEND);
      if (received[peer] > 0) needs |= Channel::OfPeer(peer, COHORT_RECEIVE);
    }
    // Always the general form, since one member's pieces may be equal while another's are not.
    return Launch(
        {kind, options.asyncOp, input_rows, output_rows}, operands, [&](cohort_stream stream) {
          channel()->Run(Channel::Call::kSend, needs, [&](const cohort_group* group) {
            return cohort_all_to_all_v(group, source.data_ptr(), sent.data(), to.data_ptr(),
                                       received.data(), COHORT_UINT8, stream);
          });
        });
  }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    constexpr Kind kKind = {OpType::BARRIER, "all_reduce_barrier", "barrier"};
    Operands operands(device());
    if (device().is_cpu() || !options.asyncOp) {
      const Shape token = {{1}, at::kFloat};
      return Launch(Recorded({kKind, false}, {{kKind.title, {token}, {token}}}), operands,
                    [&](cohort_stream stream) {
                      channel()->Run(Channel::Call::kBarrier, 0, [&](const cohort_group* group) {
                        return cohort_barrier(group, stream);
                      });
                    });
    }
    const at::Tensor token =
        operands.Update(at::zeros({1}, at::TensorOptions(device()).dtype(at::kFloat)));
    const Reduction sum(token, c10d::ReduceOp::SUM, operands);
    auto work = Launch({kKind, true}, operands,
                       [&](cohort_stream stream) { sum.AllReduce(*channel(), token, stream); });
    work->BlockHostInWait();
    return work;
  }

  // Point to point. Tags are ignored, as by the NCCL backend.

  WorkPtr send(Tensors& tensors, int peer, int) override {
    return Transfer({OpType::SEND, "send", "send"}, COHORT_SEND, One(tensors), Member(peer));
  }

  WorkPtr recv(Tensors& tensors, int peer, int) override {
    return Transfer({OpType::RECV, "recv", "recv"}, COHORT_RECEIVE, One(tensors), Member(peer));
  }

  void startCoalescing() override {
    const std::lock_guard lock(batch_mutex_);
    batch_.emplace(device());
    batch_steps_.clear();
  }

  // Collectives since the start are queued already, and this work follows them on the stream.
  WorkPtr endCoalescing() override {
    std::unique_lock lock(batch_mutex_);
    TORCH_CHECK(batch_, "cohort: endCoalescing needs a startCoalescing before it");
    const Messages messages = *std::exchange(batch_, std::nullopt);
    Steps steps = std::exchange(batch_steps_, {});
    lock.unlock();
    if (!steps.empty()) steps.push_back({"coalesced"});
    return Launch(Recorded({{OpType::COALESCED, "coalesced", "coalesced"}, true}, std::move(steps)),
                  messages.operands,
                  [&](cohort_stream stream) { messages.Run(*channel(), stream); });
  }

 private:
  c10::Device device() const { return channel()->device(); }

  static Description Recorded(Description description, Steps steps) {
    description.steps = std::move(steps);
    return description;
  }

  // Pieces of unequal sizes take a call for each root, which is how PyTorch's analyzer knows them.
  static Steps ByRoots(const char* title, const Tensors& pieces, const char* whole) {
    Steps steps;
    for (const at::Tensor& piece : pieces) steps.push_back(InPlace(title, piece));
    steps.push_back({c10::str(whole, "_coalesced")});
    return steps;
  }

  WorkPtr AllReduce(const Kind& kind, const Tensors& tensors,
                    const c10d::AllreduceOptions& options) {
    Operands operands(device());
    std::vector<std::pair<at::Tensor, Reduction>> parts;
    for (const at::Tensor& tensor : tensors) {
      const at::Tensor plain = operands.Update(tensor);
      parts.emplace_back(plain, Reduction(plain, options.reduceOp, operands));
    }
    return Launch({kind, options.asyncOp}, operands, [&](cohort_stream stream) {
      for (const auto& [tensor, how] : parts) how.AllReduce(*channel(), tensor, stream);
    });
  }

  WorkPtr ReduceScatter(const Kind& kind, Tensors outputs, Tensors inputs,
                        const c10d::ReduceScatterOptions& options) {
    CheckShards(inputs, outputs);
    Operands operands(device());
    std::vector<Reduction> how;
    for (size_t i = 0; i < inputs.size(); ++i) {
      inputs[i] = operands.Read(inputs[i]);
      outputs[i] = operands.Write(outputs[i]);
      how.emplace_back(inputs[i], options.reduceOp, operands);
      if (Misplaced(outputs[i], inputs[i])) inputs[i] = operands.Keep(inputs[i].detach().clone());
    }
    return Launch({kind, options.asyncOp}, operands, [&](cohort_stream stream) {
      for (size_t i = 0; i < inputs.size(); ++i) {
        how[i].ReduceScatter(*channel(), inputs[i], outputs[i], stream);
      }
    });
  }

  WorkPtr AllGather(const Kind& kind, Tensors outputs, Tensors inputs,
                    const c10d::AllgatherOptions& options) {
    CheckShards(outputs, inputs);
    Operands operands(device());
    for (size_t i = 0; i < inputs.size(); ++i) {
      inputs[i] = operands.Read(inputs[i]);
      outputs[i] = operands.Write(outputs[i]);
      if (Misplaced(inputs[i], outputs[i])) inputs[i] = operands.Keep(inputs[i].detach().clone());
    }
    return Launch({kind, options.asyncOp}, operands, [&](cohort_stream stream) {
      for (size_t i = 0; i < inputs.size(); ++i) Gather(inputs[i], outputs[i], stream);
    });
  }

  // NCCL works in place only where the shard is this rank's own part of the whole.
  bool Misplaced(const at::Tensor& shard, const at::Tensor& whole) const {
    const char* own = static_cast<const char*>(whole.data_ptr()) + rank_ * shard.nbytes();
    return shard.data_ptr() != own &&
           at::get_overlap_status(shard, whole) != at::MemOverlapStatus::No;
  }

  void Gather(const at::Tensor& input, const at::Tensor& output, cohort_stream stream) {
    channel()->Run(Channel::Call::kAllGather, Channel::OfSize(output.nbytes()),
                   [&](const cohort_group* group) {
                     return cohort_all_gather(group, input.data_ptr(), output.data_ptr(),
                                              input.nbytes(), COHORT_UINT8, stream);
                   });
  }

  void Broadcast(const at::Tensor& tensor, int root, cohort_stream stream) {
    channel()->Run(Channel::Call::kBroadcast, Channel::OfSize(tensor.nbytes()),
                   [&](const cohort_group* group) {
                     return cohort_broadcast(group, tensor.data_ptr(), tensor.nbytes(),
                                             COHORT_UINT8, root, stream);
                   });
  }

  // A tensor to and from each member, where it is defined.
  WorkPtr Exchange(const Description& description, const Tensors& sent, const Tensors& received) {
    Messages messages(device());
    at::Tensor own_from, own_to;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_ && sent[peer].defined()) {
        own_from = messages.operands.Read(sent[peer]);
        own_to = messages.operands.Write(received[peer]);
        continue;
      }
      if (sent[peer].defined()) messages.Add(COHORT_SEND, sent[peer], peer);
      if (received[peer].defined()) messages.Add(COHORT_RECEIVE, received[peer], peer);
    }
    return Launch(description, messages.operands, [&](cohort_stream stream) {
      if (own_from.defined()) own_to.copy_(own_from.view(own_to.sizes()), /*non_blocking=*/true);
      messages.Run(*channel(), stream);
    });
  }

  WorkPtr Transfer(const Kind& kind, cohort_direction direction, const at::Tensor& tensor,
                   int peer) {
    if (const std::lock_guard lock(batch_mutex_); batch_) {
      batch_->Add(direction, tensor, peer);
      batch_steps_.push_back(TransferStep(direction, tensor, rank_, peer));
      return c10::make_intrusive<Work>(kind.type, Tensors());  // The batch's work is what counts.
    }
    if (device().is_cpu()) {
      return c10::make_intrusive<Work>(kind.type, Tensors{tensor},
                                       Postpone(direction, tensor, peer));
    }
    TORCH_CHECK_VALUE(peer != rank_, "cohort: send to the rank itself with batch_isend_irecv");
    Messages message(device());
    message.Add(direction, tensor, peer > rank_ ? 1 : 0);
    return Launch(
        Recorded({kind, true}, {TransferStep(direction, tensor, rank_, peer)}), message.operands,
        [&](cohort_stream stream) { message.Run(*PairWith(peer), stream); }, peer);
  }

  // Checks of arguments.

  int Member(int64_t rank) const {
    TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "cohort: a group of ", size_, " has no rank ",
                      rank);
    return static_cast<int>(rank);
  }

  // A tensor for each member, of which this rank's is as large as `own`.
  void CheckList(const Tensors& list, const at::Tensor& own) const {
    TORCH_CHECK_VALUE(static_cast<int>(list.size()) == size_, "cohort: the list has ", list.size(),
                      " tensors for ", size_, " members");
    for (const at::Tensor& tensor : list) CheckSameType(tensor, own);
    TORCH_CHECK_VALUE(list[rank_].numel() == own.numel(),
                      "cohort: this rank's place in the list has ", list[rank_].numel(),
                      " elements, and its tensor ", own.numel());
  }

  void CheckShards(const Tensors& wholes, const Tensors& shards) const {
    TORCH_CHECK_VALUE(wholes.size() == shards.size(), "cohort: give an output for each input");
    for (size_t i = 0; i < wholes.size(); ++i) {
      CheckSameType(wholes[i], shards[i]);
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

  std::mutex batch_mutex_;
  std::optional<Messages> batch_;
  Steps batch_steps_;
};

}  // namespace cohort::pytorch
