#pragma once

#include <cuda.h>

#include <functional>

namespace cohort::tools::nvswitch {

// A call that the switch answers in the driver's place.
struct EmulatedCall {
  const char* name;
  unsigned cupti_id;
  const void* parameters;  // As CUPTI lays them out.
  bool by_nccl;
};

// Runs `body` unless a fault strikes first. Then logs the call, and tells CUPTI's subscriber.
CUresult Emulate(const EmulatedCall& call, const std::function<CUresult()>& body);

}  // namespace cohort::tools::nvswitch
