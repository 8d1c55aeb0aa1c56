// How NCCL takes and returns multicast slots. The same cases run on the simulator and on the
// switch, with NCCL_NVLS_ENABLE=1, without which NCCL before 2.29 hides a failed bind.
#include "tests/contract/rig.h"
#include "tests/support/pool.h"

namespace cohort::test {
namespace {

class NvlsContract : public Rig {
 protected:
  static constexpr int kPool = 6;

  void SetUp() override {
    Rig::SetUp();
    pool::SetSlots(kPool);
    ASSERT_EQ(Slots(), 0);
  }

  // Once all ranks have come this far.
  static int Slots() {
    Barrier();
    const int slots = pool::SlotsInUse();
    Barrier();
    return slots;
  }
};

// NCCL tries this with any buffer of a captured collective, and counts on the refusal.
TEST_F(NvlsContract, PlainMemoryCannotBeBoundByAddress) {
  constexpr size_t kUnit = 2 << 20;
  const CUmulticastObjectProp properties = {2, kUnit, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0};
  CUmemGenericAllocationHandle object = 0;
  CUdevice second = 0;
  void* shareable = nullptr;
  NCCL(ncclMemAlloc, &shareable, kUnit);
  CU(cuDeviceGet, &second, device_->ordinal() + 1);
  CU(cuMulticastCreate, &object, &properties);
  for (const CUdevice member : {device_->handle(), second})
    CU(cuMulticastAddDevice, object, member);
  EXPECT_EQ(cu_->cuMulticastBindAddr(object, 0, gpu::Address(in_.get()), kUnit, 0),
            CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(Slots(), 0);
  CU(cuMulticastBindAddr, object, 0, gpu::Address(shareable), kUnit, 0);
  EXPECT_EQ(Slots(), Size());
  CU(cuMulticastUnbind, object, device_->handle(), 0, kUnit);
  CU(cuMemRelease, object);
  NCCL(ncclMemFree, shareable);
}

TEST_F(NvlsContract, InitTakesASlotThatFinalizeKeepsAndDestroyReturns) {
  ncclComm_t comm = Init();
  EXPECT_EQ(Slots(), 1);
  EXPECT_EQ(Sum(comm), SumOfRanks());
  NCCL(ncclCommFinalize, comm);
  EXPECT_EQ(Slots(), 1);
  NCCL(ncclCommDestroy, comm);
  EXPECT_EQ(Slots(), 0);
}

TEST_F(NvlsContract, AChildOfAllItsParentsRanksSharesItsSlot) {
  ncclComm_t parent = Init({.split_share = 1});
  ncclComm_t whole = nullptr;
  ncclComm_t part = nullptr;
  gpu::NcclConfig config;
  NCCL(ncclCommSplit, parent, 0, 0, &whole, config.get());
  EXPECT_EQ(Slots(), 1);
  NCCL(ncclCommSplit, parent, Last() ? NCCL_SPLIT_NOCOLOR : 0, 0, &part, config.get());
  EXPECT_EQ(Slots(), 2);
  NCCL(ncclCommDestroy, part);
  NCCL(ncclCommDestroy, parent);
  EXPECT_EQ(Slots(), 1);
  NCCL(ncclCommDestroy, whole);
  EXPECT_EQ(Slots(), 0);
}

TEST_F(NvlsContract, ASlotReturnsWhenTheLastMemberAborts) {
  ncclComm_t comm = Init();
  Barrier();
  if (!Last()) NCCL(ncclCommAbort, comm);
  EXPECT_EQ(Slots(), 1);
  if (Last()) NCCL(ncclCommAbort, comm);
  EXPECT_EQ(Slots(), 0);
}

TEST_F(NvlsContract, WindowsShareOneSlotThatOutlivesThem) {
  ncclComm_t comm = Init();
  void* buffers[2] = {};
  ncclWindow_t windows[2] = {};
  for (int i = 0; i < 2; ++i) {
    NCCL(ncclMemAlloc, &buffers[i], kBufferBytes);
    NCCL(ncclCommWindowRegister, comm, buffers[i], kBufferBytes, &windows[i],
         NCCL_WIN_COLL_SYMMETRIC);
    EXPECT_EQ(Slots(), 2);
  }
  // NCCL has a multicast kernel for this, which the switch must steer it away from.
  Write(buffers[0], std::vector{Rank()});
  NCCL(ncclAllGather, buffers[0], buffers[1], 1, ncclInt32, comm, stream());
  EXPECT_EQ(Read<int>(buffers[1], Size()).back(), Size() - 1);
  for (ncclWindow_t window : windows) NCCL(ncclCommWindowDeregister, comm, window);
  EXPECT_EQ(Slots(), 2);
  NCCL(ncclCommDestroy, comm);
  EXPECT_EQ(Slots(), 0);
  for (void* buffer : buffers) NCCL(ncclMemFree, buffer);
}

TEST_F(NvlsContract, DestroyedCommunicatorsOutlastThePool) {
  for (int cycle = 0; cycle <= kPool; ++cycle) {
    ncclComm_t comm = Init();
    NCCL(ncclCommDestroy, comm);
  }
  EXPECT_EQ(Slots(), 0);
}

// The bug that Cohort exists to prevent. Each cycle makes a communicator, uses it and forgets it.
TEST_F(NvlsContract, DroppedCommunicatorsEmptyThePoolAndNcclBlamesMemory) {
  std::vector<ncclComm_t> dropped;
  ncclResult_t result = ncclSuccess;
  while (dropped.size() <= kPool && (result = TryInit(dropped.emplace_back())) == ncclSuccess) {
    EXPECT_EQ(Sum(dropped.back()), SumOfRanks());
  }
  const absl::Status error = nccl_->Check(result, "ncclCommInitRankConfig");
  if (Rank() == 0) std::cout << "Cycle " << dropped.size() << ": " << error << '\n';
  EXPECT_EQ(dropped.size(), kPool + 1);
  EXPECT_EQ(result, ncclUnhandledCudaError);
  EXPECT_TRUE(Fails(error, {"Failed to bind NVLink SHARP (NVLS) Multicast memory",
                            "CUDA error 2 'out of memory'"}));
  EXPECT_EQ(Slots(), kPool);

  for (ncclComm_t comm : dropped) NCCL(ncclCommAbort, comm);
  EXPECT_EQ(Slots(), 0);
}

// For eight ranks, and an NCCL that may choose NVLS. No kernel is launched.
class NvlsTuning : public NvlsContract {
 protected:
  static constexpr size_t kLarge = 8 << 20;

  void SetUp() override {
    NvlsContract::SetUp();
    for (void*& buffer : buffers_) NCCL(ncclMemAlloc, &buffer, kLarge);
  }

  void TearDown() override {
    for (void* buffer : buffers_) NCCL(ncclMemFree, buffer);
    NvlsContract::TearDown();
  }

  void AllReduce(ncclComm_t comm, const void* in, void* out, size_t bytes = kLarge) {
    NCCL(ncclAllReduce, in, out, bytes / sizeof(int), ncclInt32, ncclSum, comm, stream());
  }

  void Rehearse(ncclComm_t comm, const void* in, void* out, size_t bytes = kLarge) {
    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
    NCCL(ncclGroupStart);
    AllReduce(comm, in, out, bytes);
    NCCL(ncclGroupSimulateEnd, &info);
  }

  void* buffers_[2] = {};
};

TEST_F(NvlsTuning, DataIsBoundAtTheFirstAllReduceOfTwoMebibytes) {
  ncclComm_t comm = Init();
  Rehearse(comm, buffers_[0], buffers_[1], 1 << 20);
  EXPECT_EQ(Slots(), 1);
  Rehearse(comm, buffers_[0], buffers_[1], 2 << 20);
  EXPECT_EQ(Slots(), 2);
  NCCL(ncclCommDestroy, comm);
  EXPECT_EQ(Slots(), 0);
}

// The second way loses a slot for good, so this is the suite's last case.
TEST_F(NvlsTuning, ARegisteredBufferLosesASlotIfItsFirstUseIsInPlace) {
  for (const bool in_place : {false, true}) {
    SCOPED_TRACE(in_place);
    ncclComm_t comm = Init();
    void* handles[2] = {};
    for (int i = 0; i < 2; ++i) NCCL(ncclCommRegister, comm, buffers_[i], kLarge, &handles[i]);
    EXPECT_EQ(Slots(), 1);
    Rehearse(comm, buffers_[0], buffers_[in_place ? 0 : 1]);
    Rehearse(comm, buffers_[0], buffers_[0]);
    EXPECT_EQ(Slots(), 3) << "credits and two for the buffers, which need no data object";
    for (void* handle : handles) NCCL(ncclCommDeregister, comm, handle);
    EXPECT_EQ(Slots(), in_place ? 2 : 1);
    NCCL(ncclCommDestroy, comm);
    EXPECT_EQ(Slots(), in_place ? 1 : 0);
  }
}

// The same, but kernels are launched, and on the switch skipped.
using NvlsCapture = NvlsTuning;

TEST_F(NvlsCapture, ACaptureRegistersItsBuffersAndLosesASlotIfItIsInPlace) {
  for (const bool in_place : {false, true}) {
    SCOPED_TRACE(in_place);
    ncclComm_t comm = Init();
    AllReduce(comm, buffers_[0], buffers_[1]);
    CU(cuStreamSynchronize, stream());
    EXPECT_EQ(Slots(), 2);
    CUgraph graph = Capture([&] { AllReduce(comm, buffers_[0], buffers_[in_place ? 0 : 1]); });
    EXPECT_EQ(Slots(), 4);
    CU(cuGraphDestroy, graph);
    NCCL(ncclCommDestroy, comm);
    EXPECT_EQ(Slots(), in_place ? 1 : 0);
  }
}

}  // namespace
}  // namespace cohort::test
