// What only the simulator can show: multicast slots, NCCL's versions, faults and the controls.
#include <dirent.h>

#include "tests/contract/rig.h"
#include "tests/sim/control.h"

namespace cohort::test {
namespace {

constexpr size_t kLarge = 1 << 19;  // Integers in an all-reduce that 8 ranks tune to NVLS.

int Entries(const char* folder) {
  DIR* listing = opendir(folder);
  int count = 0;
  while (readdir(listing) != nullptr) ++count;
  closedir(listing);
  return count;
}

class Model : public Rig {
 protected:
  void SetUp() override {
    Rig::SetUp();
    slots_before_ = sim::SlotsInUse();
    live_before_ = sim::LiveObjects();
    sim::SetSlots(128);
    Barrier();
  }

  void TearDown() override {
    sim::SetFaults("");
    Rig::TearDown();
  }

  int version() const { return nccl_->version; }
  int SlotsOfACommunicator() const { return version() >= 23200 ? 1 : 2; }

  // Taken since the case began, once all ranks have come this far.
  int Slots() const {
    Barrier();
    const int slots = sim::SlotsInUse() - slots_before_;
    Barrier();
    return slots;
  }

  void LeaveSlots(int count) const {
    sim::SetSlots(slots_before_ + count);
    Barrier();
  }

  int64_t Gained(const std::string& kind) { return sim::LiveObjects()[kind] - live_before_[kind]; }

  void* Allocate() {
    void* buffer = nullptr;
    NCCL(ncclMemAlloc, &buffer, kLarge * sizeof(int));
    return buffer;
  }

  void SumInto(ncclComm_t comm, void* in, void* out) {
    NCCL(ncclAllReduce, in, out, kLarge, ncclInt32, ncclSum, comm, stream());
  }

  int slots_before_ = 0;
  std::map<std::string, int64_t> live_before_;
};

using OriginalBug = Model;
using TwoNodes = Model;

// Each cycle makes three communicators, uses them and forgets them.
TEST_F(OriginalBug, DroppedCommunicatorsRunOutOfSlotsAndNcclBlamesMemory) {
  constexpr int kGroups = 3, kSlots = 128;
  std::vector<ncclComm_t> dropped;
  ncclResult_t result = ncclSuccess;
  int cycle = 0;
  while (result == ncclSuccess && ++cycle <= kSlots) {
    for (int i = 0; i < kGroups && result == ncclSuccess; ++i) {
      result = TryInit(dropped.emplace_back());
      if (result == ncclSuccess) result = StartSum(dropped.back(), kLarge);
    }
    CU(cuStreamSynchronize, stream());
  }
  EXPECT_EQ(cycle, kSlots / (kGroups * SlotsOfACommunicator()) + 1);
  EXPECT_TRUE(Fails(nccl_->Check(result, "NCCL"), {"NVLS", "out of memory"}));
  EXPECT_EQ(Slots(), kSlots);
  size_t free = 0, total = 0;
  CU(cuMemGetInfo, &free, &total);
  EXPECT_GT(free, total / 10 * 9);

  for (ncclComm_t comm : dropped) NCCL(ncclCommAbort, comm);
  EXPECT_EQ(Slots(), 0);
}

TEST_F(TwoNodes, EachHasItsOwnSlots) {
  ncclComm_t comm = Init();
  EXPECT_EQ(Sum(comm, kLarge), SumOfRanks());
  EXPECT_EQ(Slots(), SlotsOfACommunicator());
  if (Rank() < Size() / 2) sim::SetSlots(0);
  Barrier();

  const ncclUniqueId ids[] = {SharedId(0), SharedId(Size() / 2)};
  const int node = Rank() / (Size() / 2);
  ncclComm_t local = nullptr;
  EXPECT_EQ(
      nccl_->ncclCommInitRankConfig(&local, Size() / 2, ids[node], Rank() % (Size() / 2), nullptr),
      node == 0 ? ncclUnhandledCudaError : ncclSuccess);
  Barrier();
  NCCL(ncclCommAbort, local);
  NCCL(ncclCommDestroy, comm);
  EXPECT_EQ(Slots(), 0);
}

TEST_F(Model, CreditsComeAtInitAndDataAtTheFirstLargeAllReduce) {
  sim::ResetPeak();
  ncclComm_t comm = Init();
  EXPECT_EQ(Sum(comm, kLarge - 1), SumOfRanks());
  EXPECT_EQ(Slots(), 1);
  EXPECT_EQ(Sum(comm, kLarge), SumOfRanks());
  EXPECT_EQ(Gained("bindings"), 2);
  NCCL(ncclCommFinalize, comm);
  EXPECT_EQ(Slots(), SlotsOfACommunicator());
  NCCL(ncclCommDestroy, comm);
  EXPECT_EQ(Slots(), 0);
  EXPECT_EQ(sim::PeakSlots() - slots_before_, SlotsOfACommunicator());
}

TEST_F(Model, PairsUseMulticastOnlyFromTheirVersionOn) {
  const ncclUniqueId id = SharedId();
  ncclComm_t pair = nullptr;
  if (Rank() < 2) NCCL(ncclCommInitRankConfig, &pair, 2, id, Rank(), nullptr);
  EXPECT_EQ(Slots(), version() >= 22807 ? 1 : 0);
  NCCL(ncclCommDestroy, pair);
}

TEST_F(Model, BuffersGraphsAndWindowsTakeSlots) {
  ncclComm_t comm = Init();
  const int each = version() >= 23200 ? 0 : 1;
  void* buffers[] = {Allocate(), Allocate()};
  void* registrations[2] = {};
  for (int i = 0; i < 2; ++i) {
    NCCL(ncclCommRegister, comm, buffers[i], kLarge * sizeof(int), &registrations[i]);
  }
  EXPECT_EQ(Slots(), 1);
  SumInto(comm, buffers[0], buffers[1]);
  CU(cuStreamSynchronize, stream());
  EXPECT_EQ(Slots(), 1 + 2 * each) << "bound buffers need no data buffer";
  for (void* registration : registrations) NCCL(ncclCommDeregister, comm, registration);
  EXPECT_EQ(Slots(), 1);

  CUgraph graph = Capture([&] { SumInto(comm, buffers[0], buffers[1]); });
  EXPECT_EQ(Slots(), 1 + 2 * each);
  CU(cuGraphDestroy, graph);
  EXPECT_EQ(Slots(), 1);

  ncclWindow_t window = nullptr;
  NCCL(ncclCommWindowRegister, comm, buffers[0], kLarge, &window, NCCL_WIN_COLL_SYMMETRIC);
  NCCL(ncclCommWindowDeregister, comm, window);
  EXPECT_EQ(Slots(), 2);
  NCCL(ncclCommDestroy, comm);
  for (void* buffer : buffers) NCCL(ncclMemFree, buffer);
  EXPECT_EQ(Slots(), 0);
  EXPECT_EQ(Gained("allocations"), 0);
}

TEST_F(Model, AWindowLeftRegisteredLeaksItsMemoryInSomeVersions) {
  ncclComm_t comm = Init();
  void* buffer = Allocate();
  ncclWindow_t window = nullptr;
  NCCL(ncclCommWindowRegister, comm, buffer, kLarge, &window, NCCL_WIN_COLL_SYMMETRIC);
  NCCL(ncclCommDestroy, comm);
  NCCL(ncclMemFree, buffer);
  EXPECT_EQ(Slots(), 0);
  EXPECT_EQ(Gained("allocations"), version() >= 22803 && version() <= 22903 ? 1 : 0);
}

TEST_F(Model, AFailedBindIsQuietOrLoudAndLeaksByVersion) {
  if (version() >= 23200) {
    LeaveSlots(0);  // Its data needs no slot of its own.
    ncclComm_t comm = nullptr;
    EXPECT_EQ(TryInit(comm), ncclUnhandledCudaError);
    Barrier();
    NCCL(ncclCommAbort, comm);
    EXPECT_EQ(Gained("multicast objects"), 0);
    return;
  }
  const bool quiet = version() < 22902;
  LeaveSlots(1);
  ncclComm_t comm = Init();
  // A launch after a quiet failure would end the process.
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  NCCL(ncclGroupStart);
  EXPECT_EQ(StartSum(comm, kLarge), ncclSuccess);
  EXPECT_EQ(nccl_->ncclGroupSimulateEnd(&info), quiet ? ncclSuccess : ncclUnhandledCudaError);
  EXPECT_EQ(State(comm), ncclSuccess) << "a blocking communicator forgets failed calls";
  Barrier();
  NCCL(ncclCommAbort, comm);
  EXPECT_EQ(Slots(), quiet ? 1 : 0);
  EXPECT_EQ(Gained("multicast objects"), quiet ? 2 : version() < 23100 ? 1 : 0);
}

// The test's environment names NCCL_NVLS_ENABLE in NCCL_NO_CACHE.
TEST_F(Model, OneRankCanTurnNvlsOffWhereTheVersionAllows) {
  NCCL(ncclCommDestroy, Init());
  if (Last()) setenv("NCCL_NVLS_ENABLE", "0", 1);
  ncclComm_t comm = Init();
  unsetenv("NCCL_NVLS_ENABLE");
  EXPECT_EQ(Slots(), gpu::nccl::kNoCache.In(version()) ? 0 : 1);
  NCCL(ncclCommDestroy, comm);

  comm = Init({.nvls_host_mode = Last() ? gpu::NcclConfig::kNvlsOff : gpu::NcclConfig::kUnset});
  EXPECT_EQ(Slots(), gpu::nccl::kNvlsHostMode.In(version()) ? 0 : 1);
  NCCL(ncclCommDestroy, comm);
}

TEST_F(Model, FinalizeHasABarrierFromItsVersionOnAndDestroyAlwaysWaits) {
  ncclComm_t comm = Init();
  EXPECT_EQ(Sum(comm), SumOfRanks());
  if (Last()) {
    Barrier();
    NCCL(ncclCommDestroy, comm);
    return;
  }
  std::atomic<bool> finalized = false;
  auto end = Spawn([&] {
    NCCL(ncclCommFinalize, comm);
    finalized = true;
    return nccl_->ncclCommDestroy(comm);
  });
  if (version() < 23102) Eventually([&] { return finalized.load(); });
  EXPECT_TRUE(Stuck(end));
  EXPECT_EQ(finalized, version() < 23102);
  Barrier();
  EXPECT_EQ(end.get(), ncclSuccess);
}

TEST_F(Model, DestroyAfterAnErrorFreesNothingAndLeavesAGroupOpen) {
  ncclComm_t comm = Init({.comm_name = "tp"});
  EXPECT_FALSE(sim::InjectAsyncError("dp"));
  EXPECT_TRUE(sim::InjectAsyncError("tp"));
  EXPECT_EQ(nccl_->ncclCommDestroy(comm), ncclRemoteError);
  NCCL(ncclCommAbort, comm);
  const bool open = version() >= 22707;
  EXPECT_EQ(Gained("communicators"), open ? 1 : 0);
  EXPECT_EQ(nccl_->ncclGroupEnd(), open ? ncclSuccess : ncclInvalidUsage);
  EXPECT_EQ(Gained("communicators"), 0);
}

TEST_F(Model, SuspendFreesMemoryButNoSlot) {
  ncclComm_t comm = Init();
  EXPECT_EQ(Sum(comm, kLarge), SumOfRanks());
  size_t before = 0, after = 0, total = 0;
  uint64_t suspendable = 0;
  CU(cuMemGetInfo, &before, &total);
  if (gpu::nccl::kSuspend.In(version())) {
    NCCL(ncclCommMemStats, comm, gpu::Nccl::kSuspendableBytes, &suspendable);
    EXPECT_GT(suspendable, 0);
  }
  nccl_->ncclCommSuspend(comm, gpu::Nccl::kSuspendMemory);
  CU(cuMemGetInfo, &after, &total);
  EXPECT_EQ(after - before, suspendable);
  EXPECT_EQ(Slots(), SlotsOfACommunicator());
  NCCL(ncclCommDestroy, comm);
  EXPECT_EQ(Slots(), suspendable > 0 ? SlotsOfACommunicator() : 0) << "unless it resumes first";
}

TEST_F(Model, TwoRanksOnOneGpuAreRefused) {
  ASSERT_OK_AND_ASSIGN(const auto first, gpu::Device::Open(Rank() / 2 * 2));
  const gpu::ScopedContext current(*first);
  ncclComm_t comm = nullptr;
  EXPECT_EQ(TryInit(comm), ncclInvalidUsage);
  Barrier();
  EXPECT_EQ(Gained("communicators"), 1);
  NCCL(ncclCommAbort, comm);
}

TEST_F(Model, AnUnusedIdHoldsAThreadAndADescriptor) {
  const int descriptors = Entries("/proc/self/fd");
  ncclUniqueId id;
  NCCL(ncclGetUniqueId, &id);
  EXPECT_EQ(Gained("ids"), 1);
  EXPECT_EQ(Entries("/proc/self/fd"), descriptors + 1);
  ncclComm_t alone = nullptr;
  NCCL(ncclCommInitRankConfig, &alone, 1, id, 0, nullptr);
  NCCL(ncclCommDestroy, alone);
  EXPECT_EQ(Gained("ids"), 0);
  NCCL(ncclGetUniqueId, &id);
  sim::ForgetIds();
  EXPECT_EQ(Entries("/proc/self/fd"), descriptors);
}

TEST_F(Model, FaultsStrikeTheNthCallOnTheNamedRanks) {
  sim::SetFaults("call=cuMemGetInfo,ranks=1+3,nth=2,action=error:802");
  const int64_t calls = sim::Calls("cuMemGetInfo");
  size_t free = 0, total = 0;
  for (int nth = 1; nth <= 3; ++nth) {
    EXPECT_EQ(cu_->cuMemGetInfo(&free, &total),
              nth == 2 && Rank() < 4 && Rank() % 2 == 1 ? 802 : 0);
  }
  EXPECT_EQ(sim::FaultsFired(), Rank() < 4 ? Rank() % 2 : 0);
  EXPECT_EQ(sim::Calls("cuMemGetInfo"), calls + 3);

  ncclComm_t comm = Init({.comm_name = "pp"});
  sim::SetFaults("call=ncclCommDestroy,nth=1,action=error:2;call=ncclCommDestroy,action=hang");
  EXPECT_EQ(nccl_->ncclCommDestroy(comm), ncclSystemError);
  sim::StartLog();
  auto destroy = Spawn([&] { return nccl_->ncclCommDestroy(comm); });
  EXPECT_TRUE(Eventually([] { return sim::FaultsFired() == 2; }));
  EXPECT_TRUE(Stuck(destroy));
  EXPECT_EQ(Gained("communicators"), 1);
  sim::ReleaseHangs();
  EXPECT_EQ(destroy.get(), ncclSuccess);
  std::string log;
  for (const sim::Call& call : sim::StopLog()) {
    log += call.function + "(" + call.communicator + (call.from_nccl ? "NCCL) " : ") ");
  }
  EXPECT_TRUE(Mentions(log, {"ncclCommDestroy(pp) cuMulticastUnbind(NCCL)"}));
}

TEST_F(Model, CyclesLeaveNothingBehind) {
  const auto cycle = [&](bool abort) {
    ncclComm_t comm = Init();
    EXPECT_EQ(Sum(comm), SumOfRanks());
    Barrier();
    EXPECT_EQ((abort ? nccl_->ncclCommAbort : nccl_->ncclCommDestroy)(comm), ncclSuccess);
    Barrier();
  };
  const auto held = [] {
    const std::tuple counts(Entries("/proc/self/fd"), Entries(std::getenv("SIM_STATE")),
                            sim::LiveObjects());
    Barrier();
    return counts;
  };
  for (int i = 0; i < 4; ++i) cycle(i % 2);
  const auto before = held();
  const int threads = Entries("/proc/self/task");
  for (int i = 0; i < 20; ++i) cycle(i % 2);
  EXPECT_TRUE(held() == before);
  EXPECT_TRUE(Eventually([&] { return Entries("/proc/self/task") <= threads; }));
}

}  // namespace
}  // namespace cohort::test
