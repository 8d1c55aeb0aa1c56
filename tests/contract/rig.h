#pragma once

#include <mpi.h>
#include <unistd.h>

#include <chrono>
#include <future>
#include <thread>
#include <vector>

#include "gpu/device.h"
#include "gpu/nccl.h"
#include "tests/support/mpi_main.h"

// A failure that leaves the case running, so that this rank still meets its peers.
#define CU(function, ...)                              \
  do {                                                 \
    EXPECT_OK(COHORT_CU(*cu_, function, __VA_ARGS__)); \
  } while (false)
#define NCCL(function, ...)                                \
  do {                                                     \
    EXPECT_OK(COHORT_NCCL(*nccl_, function, __VA_ARGS__)); \
  } while (false)

namespace cohort::test {

// Gives each case of raw driver and NCCL calls a device, a stream and a time limit.
class Rig : public testing::Test {
 protected:
  static constexpr size_t kBufferBytes = 4 << 20;

  void SetUp() override {
    // SIGALRM ends the job, so a call that hangs fails the run in the case that was printed last.
    alarm(OnRealGpu() ? 60 : 120);
    ASSERT_OK_AND_ASSIGN(cu_, gpu::Driver::Load());
    ASSERT_OK_AND_ASSIGN(nccl_, gpu::Nccl::Load());
    int devices = 0;
    CU(cuDeviceGetCount, &devices);
    // Open for good: making a context anew takes a real GPU most of a second.
    static const auto* const opened = new auto(gpu::Device::Open(Rank() % devices));
    ASSERT_OK_AND_ASSIGN(device_, *opened);
    CU(cuCtxSetCurrent, device_->context());
    ASSERT_OK_AND_ASSIGN(stream_, gpu::MakeStream(device_));
    ASSERT_OK_AND_ASSIGN(in_, gpu::MakeDeviceMemory(device_, kBufferBytes));
    ASSERT_OK_AND_ASSIGN(out_, gpu::MakeDeviceMemory(device_, kBufferBytes));
  }

  void TearDown() override {
    in_.reset();
    out_.reset();
    Barrier();
    alarm(0);
  }

  CUstream stream() const { return stream_.get(); }
  static bool Last() { return Rank() == Size() - 1; }
  static int SumOfRanks(int ranks = Size()) { return ranks * (ranks + 1) / 2; }

  ncclUniqueId SharedId(int maker = 0) {
    ncclUniqueId id = {};
    if (Rank() == maker) NCCL(ncclGetUniqueId, &id);
    MPI_Bcast(&id, sizeof(id), MPI_BYTE, maker, MPI_COMM_WORLD);
    Barrier();
    return id;
  }

  ncclResult_t TryInit(ncclComm_t& comm, gpu::NcclConfig config = {}) {
    return nccl_->ncclCommInitRankConfig(&comm, Size(), SharedId(), Rank(), config.get());
  }

  // A communicator of all ranks.
  ncclComm_t Init(gpu::NcclConfig config = {}) {
    ncclComm_t comm = nullptr;
    EXPECT_OK(nccl_->Check(TryInit(comm, config), "ncclCommInitRankConfig"));
    return comm;
  }

  template <typename T>
  void Write(void* to, const std::vector<T>& values) {
    CU(cuMemcpyAsync, gpu::Address(to), gpu::Address(values.data()), values.size() * sizeof(T),
       stream());
    CU(cuStreamSynchronize, stream());
  }

  template <typename T>
  std::vector<T> Read(const void* from, size_t count) {
    std::vector<T> values(count);
    CU(cuMemcpyAsync, gpu::Address(values.data()), gpu::Address(from), count * sizeof(T), stream());
    CU(cuStreamSynchronize, stream());
    return values;
  }

  ncclResult_t StartSum(ncclComm_t comm, size_t count = 1) {
    return nccl_->ncclAllReduce(in_.get(), out_.get(), count, ncclInt32, ncclSum, comm, stream());
  }

  // The sum over the members of one more than their world rank.
  int Sum(ncclComm_t comm, size_t count = 1) {
    Write(in_.get(), std::vector{Rank() + 1});
    EXPECT_OK(nccl_->Check(StartSum(comm, count), "ncclAllReduce"));
    EXPECT_EQ(Settled(comm), ncclSuccess);
    return Read<int>(out_.get(), 1)[0];
  }

  ncclResult_t State(ncclComm_t comm) {
    ncclResult_t state = ncclSuccess;
    NCCL(ncclCommGetAsyncError, comm, &state);
    return state;
  }

  ncclResult_t Settled(ncclComm_t comm) {
    Eventually([&] { return State(comm) != ncclInProgress; });
    return State(comm);
  }

  template <typename Body>
  CUgraph Capture(Body body, CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL) {
    CUgraph graph = nullptr;
    CU(cuStreamBeginCapture, stream(), mode);
    body();
    CU(cuStreamEndCapture, stream(), &graph);
    return graph;
  }

  // Starts a call on a thread that has the context.
  std::future<int> Spawn(const std::function<int()>& call) {
    return std::async(std::launch::async, [this, call] {
      const gpu::ScopedContext current(*device_);
      return call();
    });
  }

  // Long enough for something that is not stuck to finish, most of the time.
  static void Linger() { usleep(OnRealGpu() ? 400'000 : 30'000); }

  static bool Stuck(const std::future<int>& call) {
    Linger();
    return call.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  }

  static bool Eventually(const std::function<bool()>& condition, int milliseconds = 10'000) {
    for (; milliseconds > 0 && !condition(); --milliseconds) usleep(1000);
    return condition();
  }

  const gpu::Driver* cu_ = nullptr;
  const gpu::Nccl* nccl_ = nullptr;
  std::shared_ptr<const gpu::Device> device_;
  gpu::Stream stream_;
  gpu::DeviceMemory in_;
  gpu::DeviceMemory out_;
};

}  // namespace cohort::test
