// A registry's NVLS paths, and the faults of NCCL's that lie on them. The same cases run on the
// simulator and, with real NCCL, on the emulated switch. No kernel runs there, so only the
// simulator checks values.
#include <cstdlib>
#include <vector>

#include "gpu/nccl.h"
#include "nvls/budget.h"
#include "tests/pg/fixture.h"
#include "tests/support/pool.h"

namespace cohort::test {
namespace {

class Multicast : public RegistryTest {
 protected:
  // Enough for 8 members to tune an all-reduce to NVLS.
  static constexpr size_t kLarge = (2 << 20) / sizeof(int32_t);

  void SetUp() override {
    Barrier();
    before_ = pool::SlotsInUse();
    Barrier();
  }

  void TearDown() override {
    pool::SetFaults("");
    registry_.reset();
    for (void* buffer : buffers_) EXPECT_OK(COHORT_NCCL(nccl(), ncclMemFree, buffer));
    RegistryTest::TearDown();
    Barrier();
    if (slots_lost_ == 0) {
      EXPECT_EQ(pool::SlotsInUse(), before_);
    }
    pool::SetSlots(128);
  }

  static Options Verifying(Options options = {}) {
    options.nvls.verify = true;
    return options;
  }

  static const gpu::Nccl& nccl() { return **gpu::Nccl::Load(); }
  static bool Has(const gpu::NcclTrait& trait) { return trait.In(nccl().version); }
  static int Own() { return nvls::CommunicatorSlots(nccl().version, 8); }
  static int EachBuffer() { return nvls::RegisteredBufferSlots(nccl().version, 8); }

  // Taken since the case began, once all ranks have come this far.
  int Slots() const {
    Meet();
    const int slots = pool::SlotsInUse() - before_;
    Meet();
    return slots;
  }

  void LeaveSlots(int count) const {
    Meet();
    if (Rank() == 0) pool::SetSlots(pool::SlotsInUse() + count);
    Meet();
  }

  Group All() {
    return registry_->NewGroup(Members::Range(0, registry_->info().size).ToVector())
        .value_or(Group());
  }

  int32_t* Allocate(size_t count) {
    EXPECT_OK(COHORT_NCCL(nccl(), ncclMemAlloc, &buffers_.emplace_back(), count * sizeof(int32_t)));
    return static_cast<int32_t*>(buffers_.back());
  }

  absl::Status Register(const Group& group, int32_t* buffer, size_t count) {
    return registry_->RegisterBuffer({group}, buffer, count * sizeof(int32_t)).status();
  }

  void ExpectSum(const Group& group, int32_t* from, int32_t* to) const {
    Write(from, std::vector<int32_t>(kLarge, 1));
    EXPECT_OK(group.AllReduce(from, to, kLarge, kInt32, kSum, stream()));
    const std::vector<int32_t> sums = Read<int32_t>(to, kLarge);
    if (simulated()) {
      EXPECT_EQ(std::ranges::count(sums, group.size()), kLarge);
    }
  }

  void ExpectVerifiedClean(const Report& report, int slots_left = 0) const {
    EXPECT_TRUE(report.clean()) << report.ToString();
    EXPECT_EQ(report.verified, absl::OkStatus());
    EXPECT_EQ(Slots(), slots_left);
  }

  absl::StatusOr<Report> SumInARegisteredBufferAndDestroy() {
    int32_t* const buffer = Allocate(kLarge);
    const Group group = All();
    COHORT_RETURN_IF_ERROR(Register(group, buffer, kLarge));
    ExpectSum(group, buffer, buffer);
    Report report = registry_->Destroy();
    ExpectVerifiedClean(report);
    return report;
  }

  static int Stranded(const Report& report) {
    int slots = 0;
    for (const Report::Item& item : report.items) {
      if (item.kind == "multicast-slot" && item.outcome == Report::kStranded) slots += item.slots;
    }
    return slots;
  }

 private:
  int before_ = 0;
  std::vector<void*> buffers_;
};

TEST_F(Multicast, WarmChildrenUseTheirParentsSlotsWhichGoWithTheFamily) {
  START(8, Verifying({.sharing = Sharing::kAll, .warm = true}));
  int32_t* const buffer = Allocate(2 * kLarge);
  int32_t* const registered = Allocate(2 * kLarge);
  for (const bool aborts : {false, false, true}) {
    ASSERT_OK(registry_->Initialize({.tp = 8}));
    const Group tp = Find(kTensor);
    EXPECT_TRUE(tp.nvls());
    ExpectSum(tp, buffer, buffer + kLarge);  // The child binds the parent's data.
    EXPECT_EQ(Slots(), Own());
    int leased = 0;
    for (const Report::Item& item : registry_->Inventory().items) leased += item.slots;
    EXPECT_EQ(leased, Own());
    ASSERT_OK(Register(tp, registered, 2 * kLarge));
    ExpectSum(tp, registered, registered);
    Meet();
    ExpectVerifiedClean(aborts ? registry_->Abort() : registry_->Destroy(), aborts ? 0 : Own());
  }
}

TEST_F(Multicast, RecycleKeepsACommunicatorsOwnSlotsAlone) {
  START(8, Verifying({.keep_idle = 1}));
  int32_t* const buffer = Allocate(2 * kLarge);
  int32_t* const registered = Allocate(kLarge);
  for (int cycle = 0; cycle < 2; ++cycle) {
    const Group group = All();
    ExpectSum(group, buffer, buffer + kLarge);
    ASSERT_OK(Register(group, registered, kLarge));
    ExpectSum(group, registered, registered);
    ExpectVerifiedClean(registry_->Recycle(), Own());
  }
  ExpectVerifiedClean(registry_->Destroy());
}

TEST_F(Multicast, AnAllReduceWithinOneRegisteredBufferLosesNoSlot) {
  START(8, Verifying());
  int32_t* const buffer = Allocate(2 * kLarge);
  for (int32_t* const to : {buffer, buffer + kLarge}) {
    const Group group = All();
    ASSERT_OK(Register(group, buffer, 2 * kLarge));
    EXPECT_OK(group.AllReduce(buffer, to, 1, kInt32, kSum, stream()));  // Not yet tuned to NVLS.
    for (int i = 0; i < 2; ++i) ExpectSum(group, buffer, to);
    EXPECT_EQ(Slots(), Has(gpu::nccl::kOneMulticastObject) ? 1 : Own() + EachBuffer());
    ExpectVerifiedClean(registry_->Destroy());
  }
}

TEST_F(Multicast, ABufferCanComeAndGoWhileItsGroupLives) {
  START(8, Verifying());
  int32_t* const buffer = Allocate(kLarge);
  const Group group = All();
  for (int i = 0; i < 3; ++i) {
    ASSERT_OK_AND_ASSIGN(const Attachment registered,
                         registry_->RegisterBuffer({group}, buffer, kLarge * sizeof(int32_t)));
    ExpectSum(group, buffer, buffer);
    ExpectVerifiedClean(registry_->Release(registered), Own());
  }
}

TEST_F(Multicast, ACapturedAllReduceWithinOneAllocationLosesNoSlot) {
  START(8, Verifying({.connect = true}));
  int32_t* const buffer = Allocate(3 * kLarge);
  for (const size_t registered : {size_t{0}, kLarge, 3 * kLarge}) {
    const Group group = All();
    if (registered > 0) {
      ASSERT_OK(Register(group, buffer, registered));
    }
    const Captured captured = Capture([&] {
      for (int i = 0; i < 2; ++i) {
        EXPECT_OK(group.AllReduce(buffer, buffer, kLarge, kInt32, kSum, stream()));
      }
    });
    ASSERT_OK(registry_->AttachGraph({group}, captured.graph, captured.executable));
    EXPECT_EQ(Slots(), Own() + EachBuffer());
    Write(buffer, std::vector<int32_t>(kLarge, 1));
    EXPECT_OK(COHORT_CU(driver(), cuGraphLaunch, captured.executable, stream()));
    EXPECT_EQ(Read<int32_t>(buffer, 1)[0], simulated() ? 64 : 1);
    ExpectVerifiedClean(registry_->Destroy());
  }
}

TEST_F(Multicast, ACaptureOfMemoryThatNcclCannotBindTakesNoSlot) {
  START(8, Verifying({.connect = true}));
  const Group group = All();
  // One member has memory that could be bound. Before 2.28.7, NCCL itself would hang on that.
  const bool copes = !Has(gpu::nccl::kKeepsObjectOfUnfitCapture);
  const bool fit = Rank() == 3 && copes;
  void* const buffer = fit ? static_cast<void*>(Allocate(kLarge)) : in();
  Free(
      Capture([&] { EXPECT_OK(group.AllReduce(buffer, buffer, kLarge, kInt32, kSum, stream())); }));
  EXPECT_EQ(Slots(), Own());
  const Report report = registry_->Destroy();
  if (copes) return ExpectVerifiedClean(report);
  EXPECT_GT(Stranded(report), 0) << "NCCL keeps the objects that it could not bind";
  EXPECT_EQ(Slots(), 0);
}

TEST_F(Multicast, WindowsAndSymmetricMemoryGiveBackAllThatTheyBind) {
  START(8, Verifying());
  const Group group = All();
  ASSERT_OK_AND_ASSIGN(const SymmetricBuffer memory,
                       registry_->AllocateSymmetric(group, kLarge * sizeof(int32_t)));
  auto* const buffer = static_cast<int32_t*>(memory.view()->local);
  ASSERT_OK(registry_->RegisterWindow({group}, buffer, kLarge * sizeof(int32_t)));
  EXPECT_EQ(Slots(), 3) << "the credits, the memory and the windows";
  // Windows have no kernel for integers, so NCCL treats this one as a registered buffer.
  ExpectSum(group, buffer, buffer);
  ExpectVerifiedClean(registry_->Destroy());
}

TEST_F(Multicast, AWindowOnUnfitMemoryIsRefusedAndCostsNoGroup) {
  START(4, Verifying());
  const Group group = All();
  int32_t* const fit = Allocate(kLarge);
  EXPECT_TRUE(
      Fails(registry_->RegisterWindow({group}, Rank() == 2 ? static_cast<void*>(in()) : fit, 4096),
            {"INVALID_ARGUMENT", "rank 2", "cudaMalloc"}));
  EXPECT_TRUE(Fails(registry_->RegisterWindow({group}, fit + 64, 4096),
                    {"INVALID_ARGUMENT", "256 bytes", "4096"}));
  EXPECT_OK(registry_->RegisterWindow({group}, fit + 1024, 4096));
  ExpectVerifiedClean(registry_->Destroy());
}

TEST_F(Multicast, WarmUpBindsWhatALargeCollectiveWouldAndOnlyThat) {
  START(8, Verifying());
  const Group group = All();
  EXPECT_OK(group.Barrier(stream()));
  EXPECT_EQ(Slots(), 1);
  ASSERT_OK(registry_->NewGroup(Members::Range(Rank() & 4, 4).ToVector()));
  ASSERT_OK(registry_->WarmUp());
  EXPECT_EQ(Slots(), Own() + 2) << "four members are never tuned to NVLS";
  ExpectVerifiedClean(registry_->Destroy());
}

TEST_F(Multicast, EveryWayToEndAGroupGivesItsSlotsBack) {
  START(8, Verifying({.sharing = Sharing::kAll}));
  int32_t* const buffer = Allocate(kLarge);
  const auto use = [&] {
    ASSERT_OK(Register(Find(kTensor), buffer, kLarge));
    ExpectSum(Find(kTensor), buffer, buffer);
  };
  ASSERT_OK(registry_->Initialize({.tp = 8}));
  EXPECT_OK(LargeSum(Find(kTensor)));
  ExpectVerifiedClean(registry_->Suspend(Registry::kReleaseCommunicators).value_or(Report()));
  ASSERT_OK(registry_->Resume());
  use();
  ExpectVerifiedClean(
      registry_->Reconfigure({.pp = 8, .embedding_ranks = [](auto all) { return all; }})
          .value_or(Report()),
      Own());
  ASSERT_OK(registry_->Reconfigure({.tp = 8}));
  use();
  ExpectVerifiedClean(registry_->DestroyInBackground().get());
  ASSERT_OK(registry_->Initialize({.tp = 8}));
  use();
  Meet();
  ExpectVerifiedClean(registry_->Abort());
}

TEST_F(Multicast, ASuspendedGroupIsResumedSoThatNcclFreesIt) {
  START(4, Verifying({.connect = true}));
  if (!Has(gpu::nccl::kSuspend)) GTEST_SKIP() << "this NCCL cannot suspend";
  All();
  ASSERT_OK(registry_->Suspend(Registry::kKeepCommunicators));
  ExpectVerifiedClean(registry_->Destroy());
}

TEST_F(Multicast, WhatOthersInTheProcessBindIsNotCounted) {
  START(4, Verifying());
  All();
  const std::unique_ptr<Registry> other = NewRegistry(Verifying());
  ASSERT_OK(other->Default());
  const std::unique_ptr<Registry> unverified = NewRegistry();
  ASSERT_OK(unverified->Default());
  ExpectVerifiedClean(registry_->Destroy(), 2);
  EXPECT_EQ(unverified->Destroy().verified, std::nullopt);
}

TEST_F(Multicast, ACallersOwnNcclGroupLaunchesNoRehearsal) {
  START(8, Verifying());
  const Group group = All();
  Write(in(), std::vector<int32_t>(kLarge, 1));
  ASSERT_OK(COHORT_NCCL(nccl(), ncclGroupStart));
  EXPECT_OK(group.AllReduce(in(), in(), kLarge, kInt32, kSum, stream()));
  ASSERT_OK(COHORT_NCCL(nccl(), ncclGroupEnd));
  EXPECT_EQ(Read<int32_t>(in(), 1)[0], simulated() ? 8 : 1);
  ExpectVerifiedClean(registry_->Destroy());
}

TEST_F(Multicast, ANonblockingGroupLeavesABufferUnregisteredAndSaysSo) {
  START(8, Verifying({.nonblocking = true}));
  ASSERT_OK_AND_ASSIGN(const Report report, SumInARegisteredBufferAndDestroy());
  EXPECT_EQ(report.items[0].detail.starts_with("not registered"),
            Has(gpu::nccl::kBindsBufferTwice));
}

TEST_F(Multicast, WhereFaultsAreContainedABufferIsLeftUnregistered) {
  START(8, Verifying({.contain_faults = true}));
  ASSERT_OK_AND_ASSIGN(const Report report, SumInARegisteredBufferAndDestroy());
  EXPECT_TRUE(Mentions(report.items[0].detail, {"not registered", "abort"}));
}

TEST_F(Multicast, AMinimumOfCtasNeedsNoMaximum) {
  START(2);
  EXPECT_OK(registry_->NewGroup({0, 1}, {.options = {.min_ctas = 2}}));
}

TEST_F(Multicast, GroupsThatProbeAtOnceLeaveRoomForOneAnother) {
  START(8);
  pool::ResetPeak();
  const int before = pool::SlotsInUse();
  Meet();
  if (Rank() < 4) {
    ASSERT_OK(registry_->NewGroup({0, 1, 2, 3}));
  }
  Meet();
  EXPECT_EQ(pool::PeakSlots() - before, 16) << "half the domain probes half of 32";
}

// Cases in which NCCL loses slots, or objects without one, until the process ends.
class LostSlots : public Multicast {
 protected:
  LostSlots() { slots_lost_ = 128; }
};

TEST_F(LostSlots, ARawHandlesInPlaceAllReduceLosesOneAndTheReportIsUnchecked) {
  START(8, Verifying());
  int32_t* const buffer = Allocate(kLarge);
  const Group group = All();
  ASSERT_OK(Register(group, buffer, kLarge));
  ASSERT_OK_AND_ASSIGN(ncclComm_t comm, group.nccl());
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  ASSERT_OK(COHORT_NCCL(nccl(), ncclGroupStart));
  EXPECT_OK(COHORT_NCCL(nccl(), ncclAllReduce, buffer, buffer, kLarge, ncclInt32, ncclSum, comm,
                        stream()));
  ASSERT_OK(COHORT_NCCL(nccl(), ncclGroupSimulateEnd, &info));
  const Report report = registry_->Destroy();
  if (!Has(gpu::nccl::kBindsBufferTwice)) return ExpectVerifiedClean(report);
  EXPECT_EQ(Slots(), 1);
  EXPECT_TRUE(Mentions(report.ToString(), {"unchecked", "1 multicast object(s)", "raw handle"}));
  EXPECT_TRUE(Mentions(report.ToJson(), {"can lose multicast slots unseen"}));
}

TEST_F(LostSlots, MembersThatDifferInWhetherTheyReduceInPlaceStayInStep) {
  START(8, Verifying());
  int32_t* const first = Allocate(kLarge);
  int32_t* const second = Allocate(kLarge);
  const Group group = All();
  ASSERT_OK(Register(group, first, kLarge));
  ASSERT_OK(Register(group, second, kLarge));
  ExpectSum(group, first, Rank() % 2 == 0 ? first : second);
  EXPECT_OK(group.Barrier(stream()));
  // NCCL binds the outputs together, and so the even members' input a second time.
  const Report report = registry_->Destroy();
  EXPECT_OK(report.forced);
  EXPECT_EQ(SumOverRanks(Stranded(report)) > 0, Slots() > 0);
}

TEST_F(LostSlots, AFreeThatNcclSaysHasWorkedIsCheckedOnlyOnRequest) {
  START(4);
  for (const bool verify : {false, true}) {
    Restart({.nvls = {.probe = false, .verify = verify}});
    All();
    pool::SetFaults("call=cuMulticastUnbind,ranks=1,nth=1,action=error:999");
    const Report report = registry_->Destroy();
    pool::SetFaults("");
    EXPECT_EQ(Slots(), verify ? 2 : 1);
    EXPECT_EQ(report.clean(), !verify || Rank() != 1) << report.ToString();
    if (report.clean()) continue;
    EXPECT_TRUE(Mentions(report.ToString(), {"1 multicast object(s) with 1 binding(s)"}));
  }
}

TEST_F(LostSlots, OneThatAWarmChildLosesIsReportedThoughItsParentStays) {
  START(8, Verifying({.sharing = Sharing::kAll, .warm = true}));
  if (!simulated()) GTEST_SKIP() << "the switch cannot make an unmap fail";
  if (Has(gpu::nccl::kOneMulticastObject)) GTEST_SKIP() << "a buffer needs no slot of its own";
  int32_t* const buffer = Allocate(kLarge);
  ASSERT_OK(registry_->Initialize({.tp = 8}));
  ASSERT_OK(Register(Find(kTensor), buffer, kLarge));
  ExpectSum(Find(kTensor), buffer, buffer);
  pool::SetFaults("call=cuMemUnmap,ranks=1,nth=1,action=error:999");
  const Report report = registry_->Destroy();
  pool::SetFaults("");
  EXPECT_EQ(Slots(), Own() + 1);
  EXPECT_EQ(Stranded(report), Rank() == 1 ? 1 : 0) << report.ToString();
}

TEST_F(LostSlots, ALateBindThatFailsIsAnErrorAndWhatNcclKeepsIsReported) {
  START(8);
  if (Has(gpu::nccl::kOneMulticastObject)) GTEST_SKIP() << "its data needs no slot of its own";
  for (const bool verify : {false, true}) {
    const int before = Slots();
    pool::SetSlots(128);
    Restart({.nvls = {.verify = verify}});
    const Group group = All();
    LeaveSlots(0);
    EXPECT_TRUE(Fails(LargeSum(group), {"could not bind", "multicast slots are exhausted"}));
    Meet();
    const Report report = registry_->Destroy();
    const int credits = Has(gpu::nccl::kFailedBindKeepsCredits) ? 1 : 0;
    EXPECT_EQ(Slots() - before, credits);
    // What the watchdog aborted is stranded in the same report.
    EXPECT_EQ(Stranded(report), credits + (Has(gpu::nccl::kFailedBindKeepsObject) ? 1 : 0))
        << report.ToString();
  }
}

TEST_F(LostSlots, AFailureThatNcclHidesAtCreationIsFoundByTheDriversCount) {
  START(4, {.nvls = {.probe = false, .verify = true}});
  if (!Has(gpu::nccl::kHidesFailedBind)) GTEST_SKIP() << "this NCCL hides none";
  LeaveSlots(0);
  EXPECT_FALSE(All().stale());
  EXPECT_EQ(Stranded(registry_->Destroy()), 1);
}

TEST_F(LostSlots, APassingFaultIsRetriedWhicheverCallItStrikes) {
  START(4, {.nvls = {.probe = false}});
  for (const char* fault : {"call=cuMulticastCreate,ranks=0,nth=1,action=error:802",
                            "call=cuMulticastAddDevice,nth=1,action=error:401"}) {
    pool::SetFaults(fault);
    Meet();
    const absl::StatusOr<Group> group = registry_->NewGroup({0, 1, 2, 3});
    ASSERT_OK(group) << fault;
    EXPECT_TRUE(group->nvls());
    registry_->Destroy();
  }
}

TEST_F(LostSlots, AWindowThatFindsNoSlotIsToldSo) {
  START(4, {.nvls = {.probe = false}});
  if (Has(gpu::nccl::kOneMulticastObject)) GTEST_SKIP() << "its window's failure is not known";
  const Group group = All();
  LeaveSlots(0);
  EXPECT_TRUE(Fails(registry_->RegisterWindow({group}, Allocate(kLarge), 4096),
                    {"could not bind", "multicast slots are exhausted"}));
}

TEST_F(LostSlots, AbortingASuspendedGroupReportsWhatNcclKeeps) {
  START(4, {.connect = true});
  if (!Has(gpu::nccl::kSuspend)) GTEST_SKIP() << "this NCCL cannot suspend";
  All();
  ASSERT_OK(registry_->Suspend(Registry::kKeepCommunicators));
  const Report report = registry_->Abort();
  EXPECT_EQ(Slots(), 1);
  EXPECT_GE(Stranded(report), 1);
  EXPECT_TRUE(Mentions(report.ToString(), {"aborted while suspended"}));
}

// Each of these changes its process for good, and needs settings of its own; see BUILD.
using Alone = LostSlots;

TEST_F(Alone, OneRanksHiddenFailureStrandsItsPeersInTheDriver) {
  START(4);
  All();  // NCCL's first communicator can take longer than the deadline below.
  Restart({.deadline = absl::Seconds(simulated() ? 3 : 8), .nvls = {.probe = false}});
  pool::SetFaults("call=cuMulticastBindMem,ranks=2,nth=1,action=error:2");
  Meet();
  EXPECT_TRUE(Fails(registry_->NewGroup({0, 1, 2, 3}), {"DEADLINE_EXCEEDED", "making"}));
  EXPECT_GE(SumOverRanks(registry_->Destroy().Count("thread", Report::kStranded)), 3);
}

TEST_F(Alone, AWindowsKernelThatIgnoresTheAbortIsNamed) {
  START(4, {.deadline = kShortDeadline});
  const Group group = All();
  ASSERT_OK_AND_ASSIGN(const SymmetricBuffer memory, registry_->AllocateSymmetric(group, 4096));
  void* const buffer = memory.view()->local;
  ASSERT_OK(registry_->RegisterWindow({group}, buffer, 4096));
  ASSERT_OK(registry_->WarmUp());
  if (Rank() != 0) {
    EXPECT_OK(group.AllReduce(buffer, buffer, 16, kFloat32, kSum, stream()));
  }
  const Report report = registry_->Destroy();
  if (Rank() != 0) {
    EXPECT_EQ(report.clean(), !Has(gpu::nccl::kWindowKernelsIgnoreAbort)) << report.ToString();
    EXPECT_EQ(report.clean(), report.ToString().find("NCCL_WIN_ENABLE=0") == std::string::npos);
  }
  Meet();
  sim::StopCommunicators();
  EXPECT_TRUE(Eventually([] { return sim::LiveCommunicators() == 0; }));
}

TEST_F(Alone, TheNetworkPluginOutlastsEveryRegistry) {
  START(2);
  for (int i = 0; i < 3; ++i) {
    All();
    EXPECT_CLEAN(registry_->Destroy());
    if (i == 1) Restart({});
  }
  EXPECT_GE(sim::Calls("useNetPlugin"), 3);
  EXPECT_EQ(sim::Calls("useBuiltInNet"), 0);
  EXPECT_EQ(sim::LiveCommunicators(), Has(gpu::nccl::kForgetsNetPlugin) ? 1 : 0);
}

TEST_F(Alone, ABarrierWhoseLateBindFailsIsAnError) {
  START(4);
  const Group group = All();
  LeaveSlots(0);
  EXPECT_TRUE(Fails(group.Barrier(stream()), {"could not bind"}));
  Meet();
  EXPECT_GT(Stranded(registry_->Destroy()), 0);
}

// Two nodes of four ranks, which one NVLink fabric joins.
TEST_F(Alone, ARackIsOneDomainWhoseGroupsCanBeMadeInAnyOrder) {
  START(8, {.nvls = {.reserve = 128, .refuse_when_short = true, .probe = false}});
  if (Rank() % 4 == 0) {
    ASSERT_OK_AND_ASSIGN(const Group across, registry_->NewGroup({0, 4}));
    EXPECT_TRUE(across.nvls()) << "its two members are in one domain";
    EXPECT_TRUE(Sums(across));
  }
  ASSERT_OK_AND_ASSIGN(const Group node,
                       registry_->NewGroup(Members::Range(Rank() & 4, 4).ToVector()));
  EXPECT_TRUE(Sums(node));
  EXPECT_OK(registry_->Initialize({.tp = 8})) << "a rack has room beside a reserve of 128";
  EXPECT_CLEAN(registry_->Destroy());
}

}  // namespace
}  // namespace cohort::test
