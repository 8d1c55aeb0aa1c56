// PyTorch's element types and reductions in Cohort's terms.
#pragma once

#include <cohort/c_api.h>

#include <torch/csrc/distributed/c10d/Types.hpp>

namespace cohort::pytorch {

class Reduction {
 public:
  Reduction(const at::Tensor& tensor, const c10d::ReduceOp& how) {
    switch (how.op_) {
      case c10d::ReduceOp::PREMUL_SUM:
        factor_ = how.supplement_;
        TORCH_CHECK_VALUE(factor_, "cohort: PREMUL_SUM needs a factor");
        [[fallthrough]];
      case c10d::ReduceOp::SUM:
        op = COHORT_SUM;
        break;
      case c10d::ReduceOp::AVG:
        op = COHORT_AVERAGE;
        break;
      case c10d::ReduceOp::PRODUCT:
        op = COHORT_PRODUCT;
        break;
      case c10d::ReduceOp::MIN:
        op = COHORT_MIN;
        break;
      case c10d::ReduceOp::MAX:
        op = COHORT_MAX;
        break;
      default:
        TORCH_CHECK_VALUE(false, "cohort: like NCCL, it has no bitwise reductions; use MIN or MAX");
    }
    if (tensor.is_complex()) {
      TORCH_CHECK_VALUE(op == COHORT_SUM || op == COHORT_AVERAGE,
                        "cohort: complex tensors can only be summed or averaged");
      parts_ = 2;
    }
    if (tensor.scalar_type() == at::kBool) {
      TORCH_CHECK_TYPE(op != COHORT_AVERAGE, "cohort: booleans cannot be averaged");
      if (op == COHORT_SUM) op = COHORT_MAX;  // A sum of bytes would not stay 0 or 1.
    }
    type = TypeOf(c10::toRealValueType(tensor.scalar_type()));
  }

  size_t Count(const at::Tensor& tensor) const { return tensor.numel() * parts_; }

  // What this rank contributes. Call it on the stream of the collective.
  at::Tensor Operand(const at::Tensor& tensor) const {
    if (!factor_) return tensor;
    const auto& factor = static_cast<const c10d::NCCLPreMulSumSupplement&>(*factor_);
    at::Tensor copy = tensor.clone();  // With the same order in memory.
    return factor.tensor_factor.defined() ? copy.mul_(factor.tensor_factor.view({}))
                                          : copy.mul_(factor.double_factor);
  }

  cohort_data_type type;
  cohort_reduce_op op;

 private:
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
      default:
        TORCH_CHECK_TYPE(false, "cohort: tensors of ", type, " cannot be reduced; convert them");
    }
  }

  c10::intrusive_ptr<c10d::_SupplementBase> factor_;
  size_t parts_ = 1;
};

}  // namespace cohort::pytorch
