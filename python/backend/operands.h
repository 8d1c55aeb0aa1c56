// A call's tensors as Cohort takes them, and the checks on them.
#pragma once

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>
#include <c10/core/GradMode.h>

#include <utility>
#include <vector>

namespace cohort::pytorch {

using Tensors = std::vector<at::Tensor>;

inline void CheckDevice(c10::Device given, c10::Device group) {
  if (given == group || (given.is_cpu() && group.is_cpu())) return;
  const char* advice =
      group.is_cpu() ? "it is on the host backend, so pass CPU tensors"
      : given.is_cuda()
          ? "a process uses one GPU, so give init_process_group this one as device_id, or call "
            "torch.cuda.set_device before it"
          : "move the tensor there, or use \"cpu:gloo,cuda:cohort\" for both kinds of tensor";
  TORCH_CHECK_VALUE(false, "cohort: the group runs on ", group, ", not ", given, "; ", advice);
}

// Elements travel in their logical order, so ranks need not agree on strides. A tensor that lies
// otherwise in memory goes through a copy.
class Operands {
 public:
  explicit Operands(c10::Device device) : device_(device) {}

  // These give the tensor whose memory the call must use.
  at::Tensor Read(const at::Tensor& tensor) {
    inputs_.push_back(Placed(tensor));
    return IsPlain(tensor) ? tensor : Keep(PlainCopy(tensor));
  }

  at::Tensor Write(const at::Tensor& tensor) {
    outputs_.push_back(Placed(tensor));
    if (IsPlain(tensor)) return tensor;
    return WriteVia(tensor, at::empty(tensor.sizes(), tensor.options()));
  }

  at::Tensor Update(const at::Tensor& tensor) {
    TORCH_CHECK_VALUE(Placed(tensor).is_non_overlapping_and_dense(),
                      "cohort: the tensor has gaps or overlaps; pass a contiguous one");
    inputs_.push_back(tensor);
    outputs_.push_back(tensor);
    return IsPlain(tensor) ? tensor : WriteVia(tensor, PlainCopy(tensor));
  }

  // The tensors are written as the pieces of the result, one after another.
  at::Tensor WriteJoined(const Tensors& tensors) {
    int64_t total = 0;
    for (const at::Tensor& tensor : tensors) total += Placed(tensor).numel();
    at::Tensor joined = at::empty({total}, tensors[0].options());
    int64_t start = 0;
    for (const at::Tensor& tensor : tensors) {
      outputs_.push_back(tensor);
      WriteVia(tensor, joined.narrow(0, start, tensor.numel()).view(tensor.sizes()));
      start += tensor.numel();
    }
    return joined;
  }

  // Keeps a further tensor alive for as long as the call may use it.
  at::Tensor Keep(at::Tensor tensor) { return others_.emplace_back(std::move(tensor)); }

  // Call it after the collective, on its stream.
  void CopyBack() const {
    const c10::NoGradGuard no_grad;
    for (const auto& [tensor, plain] : copies_) tensor.copy_(plain, /*non_blocking=*/true);
  }

  const Tensors& inputs() const { return inputs_; }
  const Tensors& outputs() const { return outputs_; }

  // All that the call touches on the device.
  Tensors All() const {
    Tensors all = inputs_;
    all.insert(all.end(), outputs_.begin(), outputs_.end());
    for (const at::Tensor& tensor : others_) {
      if (tensor.device() == device_) all.push_back(tensor);
    }
    return all;
  }

 private:
  static bool IsPlain(const at::Tensor& tensor) {
    return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
  }

  static at::Tensor PlainCopy(const at::Tensor& tensor) {
    const c10::NoGradGuard no_grad;
    return at::empty(tensor.sizes(), tensor.options()).copy_(tensor);
  }

  at::Tensor WriteVia(const at::Tensor& tensor, at::Tensor plain) {
    at::assert_no_internal_overlap(tensor);
    copies_.emplace_back(tensor, plain);
    return Keep(std::move(plain));
  }

  void Placed(at::Tensor&&) const = delete;
  const at::Tensor& Placed(const at::Tensor& tensor) const {
    CheckDevice(tensor.device(), device_);
    TORCH_CHECK_VALUE(tensor.layout() == at::kStrided, "cohort: tensors must not be sparse");
    return tensor;
  }

  c10::Device device_;
  Tensors inputs_;
  Tensors outputs_;
  Tensors others_;
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
};

inline void CheckSameType(const at::Tensor& a, const at::Tensor& b) {
  TORCH_CHECK_TYPE(a.scalar_type() == b.scalar_type(), "cohort: tensors of ", a.scalar_type(),
                   " and ", b.scalar_type(), " are mixed; use one type");
}

inline bool SameSizes(const Tensors& tensors) {
  return std::all_of(tensors.begin(), tensors.end(),
                     [&](const at::Tensor& each) { return each.numel() == tensors[0].numel(); });
}

template <typename T>
const T& One(const std::vector<T>& list) {
  TORCH_CHECK_VALUE(list.size() == 1, "cohort: expected one tensor or list, not ", list.size());
  return list[0];
}

}  // namespace cohort::pytorch
