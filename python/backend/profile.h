// The events that PyTorch's profiler gets from the NCCL backend, under the same names, so that
// tools which read traces need no change.
#pragma once

#include <ATen/record_function.h>

#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>
#include <tuple>
#include <vector>

#include "work.h"

namespace cohort::pytorch {

struct Kind {
  c10d::OpType type;
  const char* title;  // Of its own event, after "nccl:".
  const char* name;   // In record_param_comms.
};

// One call, as a trace tells of it.
struct Description {
  Kind kind;
  bool async;
  std::vector<int64_t> input_splits = {};
  std::vector<int64_t> output_splits = {};
  // For the flight recorder, unless it is one entry with the call's title and operands.
  std::optional<Steps> steps = {};
};

inline int64_t Elements(const Tensors& tensors) {
  int64_t count = 0;
  for (const at::Tensor& tensor : tensors) count += tensor.numel();
  return count;
}

// The distance between neighbours, or -1 if it varies.
inline int StrideOf(const cohort_group_info& info) {
  const int stride = info.size > 1 ? info.members[1] - info.members[0] : 0;
  for (int i = 2; i < info.size; ++i) {
    if (info.members[i] - info.members[i - 1] != stride) return -1;
  }
  return stride;
}

// `sequence` is the call's number in its group, and whether it counts among the point-to-point
// ones.
inline void Profiled(const Description& call, const Operands& operands, const Channel& channel,
                     const std::tuple<std::string, std::string>& group_name,
                     const std::tuple<int64_t, bool>& sequence, c10::function_ref<void()> run) {
  const cohort_group_info& info = channel.info();
  const Tensors &inputs = operands.inputs(), &outputs = operands.outputs();
  const Tensors& typed = inputs.empty() ? outputs : inputs;
  const int stride = StrideOf(info);
  RECORD_PARAM_COMMS_DATA(sequence, group_name, inputs, outputs, info.rank, call.kind.name,
                          Elements(inputs), Elements(outputs),
                          typed.empty() ? at::kByte : typed[0].scalar_type(), call.input_splits,
                          call.output_splits, stride < 0 ? -1 : info.members[0], stride, info.size);
  at::RecordFunction event(at::RecordScope::USER_SCOPE);
  const std::vector<c10::IValue> shown(typed.begin(), typed.end());
  if (event.isActive()) {
    event.before(c10::str(channel.device().is_cpu() ? "cohort:" : "nccl:", call.kind.title),
                 c10::ArrayRef<const c10::IValue>(shown.data(), shown.size()));
  }
  run();
}

}  // namespace cohort::pytorch
