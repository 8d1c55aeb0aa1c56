// PyTorch's element types and reductions in Cohort's terms, and the calls that reduce.
#pragma once

#include <cohort/c_api.h>

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "channel.h"
#include "operands.h"

namespace cohort::pytorch {

class Reduction {
 public:
  Reduction(const at::Tensor& tensor, const c10d::ReduceOp& how, Operands& operands) {
    switch (how.op_) {
      case c10d::ReduceOp::PREMUL_SUM:
        factor_ = operands.Keep(FactorOf(how, tensor));
        [[fallthrough]];
      case c10d::ReduceOp::SUM:
        op_ = COHORT_SUM;
        break;
      case c10d::ReduceOp::AVG:
        op_ = COHORT_AVERAGE;
        break;
      case c10d::ReduceOp::PRODUCT:
        op_ = COHORT_PRODUCT;
        break;
      case c10d::ReduceOp::MIN:
        op_ = COHORT_MIN;
        break;
      case c10d::ReduceOp::MAX:
        op_ = COHORT_MAX;
        break;
      default:
        TORCH_CHECK_VALUE(false, "cohort: like NCCL, it has no bitwise reductions; use MIN or MAX");
    }
    if (tensor.is_complex()) {
      TORCH_CHECK_VALUE(op_ == COHORT_SUM || op_ == COHORT_AVERAGE,
                        "cohort: complex tensors can only be summed or averaged");
      parts_ = 2;
    }
    if (tensor.scalar_type() == at::kBool) {
      TORCH_CHECK_TYPE(op_ != COHORT_AVERAGE, "cohort: booleans cannot be averaged");
      if (op_ == COHORT_SUM) op_ = COHORT_MAX;  // A sum of bytes would not stay 0 or 1.
    }
    type_ = TypeOf(c10::toRealValueType(tensor.scalar_type()));
  }

  // These take plain tensors, and run on the current stream, which `stream` is.

  void AllReduce(Channel& channel, const at::Tensor& tensor, cohort_stream stream) const {
    void* data = Operand(channel, tensor, tensor).data_ptr();
    const size_t count = Count(tensor);
    const cohort_factor factor = Factor(channel);
    channel.Run(Channel::Call::kAllReduce, Channel::OfSize(tensor.nbytes()),
                [&](const cohort_group* group) {
                  return factor.value != nullptr
                             ? cohort_all_reduce_scaled(group, data, data, count, type_, &factor,
                                                        stream)
                             : cohort_all_reduce(group, data, data, count, type_, op_, stream);
                });
  }

  // Only the root writes to `output`.
  void Reduce(Channel& channel, const at::Tensor& input, const at::Tensor& output, int root,
              cohort_stream stream) const {
    const bool is_root = root == channel.info().rank;
    const at::Tensor operand = Operand(channel, input, is_root ? output : at::Tensor());
    const void* in = operand.data_ptr();
    void* out = is_root ? output.data_ptr() : operand.data_ptr();
    const size_t count = Count(input);
    const cohort_factor factor = Factor(channel);
    channel.Run(
        Channel::Call::kReduce, Channel::OfSize(input.nbytes()), [&](const cohort_group* group) {
          return factor.value != nullptr
                     ? cohort_reduce_scaled(group, in, out, count, type_, &factor, root, stream)
                     : cohort_reduce(group, in, out, count, type_, op_, root, stream);
        });
  }

  void ReduceScatter(Channel& channel, const at::Tensor& input, const at::Tensor& output,
                     cohort_stream stream) const {
    const bool alone = channel.info().size == 1;
    const at::Tensor operand = Operand(channel, input, alone ? output : at::Tensor());
    const void* in = operand.data_ptr();
    void* out = output.data_ptr();
    const size_t count = Count(output);
    const cohort_factor factor = Factor(channel);
    channel.Run(Channel::Call::kReduceScatter, Channel::OfSize(input.nbytes()),
                [&](const cohort_group* group) {
                  return factor.value != nullptr
                             ? cohort_reduce_scatter_scaled(group, in, out, count, type_, &factor,
                                                            stream)
                             : cohort_reduce_scatter(group, in, out, count, type_, op_, stream);
                });
  }

 private:
  size_t Count(const at::Tensor& tensor) const { return tensor.numel() * parts_; }

  // NCCL multiplies as it reads. The host backend cannot, and a group of one has no communicator.
  static bool NcclScales(const Channel& channel) {
    return !channel.device().is_cpu() && channel.info().size > 1;
  }

  // Its value is null unless NCCL is to apply it.
  cohort_factor Factor(const Channel& channel) const {
    if (!factor_.defined() || !NcclScales(channel)) return {};
    return {sizeof(cohort_factor), factor_.data_ptr(), !factor_.is_cpu(), {}};
  }

  // What this rank hands over. A product goes into `room`, if that is defined.
  at::Tensor Operand(const Channel& channel, const at::Tensor& input,
                     const at::Tensor& room) const {
    if (!factor_.defined() || NcclScales(channel)) return input;
    if (!room.defined()) return input * factor_;
    if (room.data_ptr() == input.data_ptr()) return input.mul_(factor_);
    at::Tensor product = room.view(input.sizes());
    return at::mul_out(product, input, factor_);
  }

  // One element of the tensor's type, on the host or on the tensor's device.
  static at::Tensor FactorOf(const c10d::ReduceOp& how, const at::Tensor& tensor) {
    TORCH_CHECK_VALUE(how.supplement_, "cohort: PREMUL_SUM needs a factor");
    const at::ScalarType type = c10::toRealValueType(tensor.scalar_type());
    TORCH_CHECK_TYPE(c10::isFloatingType(type) && !c10::isFloat8Type(type),
                     "cohort: PREMUL_SUM needs floats of 16 bits or more, not ", type);
    const auto& given = static_cast<const c10d::NCCLPreMulSumSupplement&>(*how.supplement_);
    if (!given.tensor_factor.defined()) {
      return at::scalar_tensor(given.double_factor, at::TensorOptions(at::kCPU).dtype(type));
    }
    const at::Tensor factor = given.tensor_factor.detach().squeeze();
    return factor.to(factor.is_cpu() ? factor.device() : tensor.device(), type);
  }

  static cohort_data_type TypeOf(at::ScalarType type) {
    switch (type) {
      case at::kChar:
        return COHORT_INT8;
      case at::kBool:
      case at::kByte:
        return COHORT_UINT8;
      case at::kInt:
        return COHORT_INT32;
      case at::kUInt32:
        return COHORT_UINT32;
      case at::kLong:
        return COHORT_INT64;
      case at::kUInt64:
        return COHORT_UINT64;
      case at::kHalf:
        return COHORT_FLOAT16;
      case at::kBFloat16:
        return COHORT_BFLOAT16;
      case at::kFloat:
        return COHORT_FLOAT32;
      case at::kDouble:
        return COHORT_FLOAT64;
      case at::kFloat8_e4m3fn:
        return COHORT_FLOAT8_E4M3;
      case at::kFloat8_e5m2:
        return COHORT_FLOAT8_E5M2;
      default:
        TORCH_CHECK_TYPE(false, "cohort: tensors of ", type, " cannot be reduced; convert them");
    }
  }

  cohort_data_type type_;
  cohort_reduce_op op_;
  at::Tensor factor_;  // Of PREMUL_SUM.
  size_t parts_ = 1;
};

}  // namespace cohort::pytorch
