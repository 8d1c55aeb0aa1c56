#pragma once

#include <cuda.h>

#include <span>

namespace cohort::tools::nvswitch {

// This process's GPU on the node: its local rank, or without a launcher the first that is free.
// Ends the process if there is none for it.
int OwnGpu();

// The real cuMemSetAccess, for devices as this process sees them.
CUresult SetRealAccess(CUdeviceptr address, size_t size, std::span<const CUmemAccessDesc> access);

}  // namespace cohort::tools::nvswitch
