#pragma once

#include <cuda.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

// What the files of the stand-in driver offer one another, NCCL and CUPTI.
namespace cohort::test::model {

#define SIM_TRY(...)                                        \
  do {                                                      \
    if (const auto failure = (__VA_ARGS__)) return failure; \
  } while (false)

// device.cc

enum Needs { kNothing, kInit, kContext };
// Enter(), and the checks that most driver calls start with.
CUresult Admit(const char* symbol, Needs needs);
#define SIM_ADMIT(needs) SIM_TRY(Admit(__func__, needs))

bool IsDevice(CUdevice device);
int WorldGpuOf(CUdevice device);
bool HasMulticast();
bool HasFabric();
int Clique();  // Of the NVLink fabric that joins this node to others; 0 if there is none.
CUdevice CurrentDevice();  // -1 without a context.
// What the CUDA runtime does inside NCCL: it retains the current context for good, and on a thread
// with none it takes device 0. Gives -1 if there is no device.
CUdevice StartRuntime();

// Runs code of the caller's on a thread of the driver's, where CUDA calls are not permitted.
void RunHostFunction(CUhostFn function, void* argument);

// Tells CUPTI that a call starts or, with a result, ends.
using Tracer = void (*)(const char* symbol, uint32_t id, const void* parameters,
                        const CUresult* result, CUcontext context, uint64_t* correlation);
void SetTracer(Tracer tracer);
void Trace(const char* symbol, uint32_t id, const void* parameters, const CUresult* result,
           uint64_t* correlation);

// streams.cc

using Work = std::function<void()>;
// Called each time the work is fed to a stream: once, or at every launch of the graph that
// captured it. It must not call the driver.
using Node = std::function<Work()>;

// Runs a node on the first stream, after what all of them hold and before what they get next.
CUresult Launch(CUdevice device, const std::vector<CUstream>& streams, const Node& node);
bool IsCapturing(CUstream stream);
CUresult WaitForStream(CUstream stream);
void WaitForDevice(CUdevice device);
// Fails, and invalidates the captures, if they forbid this thread a call that may synchronize.
CUresult CheckUnsafeCall();
void StartLegacyStream(CUdevice device);
void StopLegacyStream(CUdevice device);
void StartCallbackThread();

// memory.cc

inline constexpr size_t kGranularity = size_t{2} << 20;
inline size_t RoundUp(size_t size) { return (size + kGranularity - 1) & ~(kGranularity - 1); }

struct Range {
  bool Contains(CUdeviceptr begin, size_t bytes) const {
    return begin >= address && begin + bytes <= address + size;
  }

  CUdeviceptr address = 0;
  size_t size = 0;
};
// The mapping of cuMemCreate's memory that holds an address.
std::optional<Range> MappingAt(CUdeviceptr address);

}  // namespace cohort::test::model
