// The ways to avoid paying for a whole cycle: reconfigure, background teardown, laziness and sleep.
#include "gpu/nccl.h"
#include "tests/pg/fixture.h"

namespace cohort::test {
namespace {

using Anywhere = RegistryTest;
using Simulated = RegistryTest;
using OnNccl = RegistryTest;

int Released(const Report& report) { return report.Count("communicator", Report::kReleased); }

TEST_F(Anywhere, ReconfigureKeepsTheCommunicatorsThatPersist) {
  START(4, {.sharing = Sharing::kAll});
  ASSERT_OK(registry_->Initialize(TwoByTwo()));
  const Group old = Find("tp-pp");
  const intptr_t handle = old.native()->handle;
  ASSERT_OK_AND_ASSIGN(const Group further, registry_->NewGroup({Rank()}));
  ASSERT_OK_AND_ASSIGN(const Attachment attached, registry_->AttachCallback({old}, absl::OkStatus));

  EXPECT_TRUE(Fails(registry_->Reconfigure({.tp = 3}), {"dense-size"}));
  EXPECT_TRUE(Fails(registry_->Reconfigure({.tp = Rank() == 0 ? 4 : 2}), {"ranks disagree"}));
  EXPECT_TRUE(Sums(old));

  ASSERT_OK_AND_ASSIGN(const Report same, registry_->Reconfigure(TwoByTwo()));
  EXPECT_CLEAN(same);
  EXPECT_EQ(Released(same), 0);
  EXPECT_TRUE(old.stale() && attached.stale() && !further.stale());
  ASSERT_OK_AND_ASSIGN(const Report other, registry_->Reconfigure({.tp = 4}));
  EXPECT_EQ(Released(other), 2);
  EXPECT_EQ(Find(kTensor).native()->handle, handle);
  EXPECT_TRUE(AllSum());
  EXPECT_EQ(Released(registry_->Destroy()), 1);
}

TEST_F(Simulated, AlternatingLayoutsReuseIdleCommunicators) {
  START(4, {.keep_idle = 8});
  ASSERT_OK(registry_->Initialize(TwoByTwo()));
  ASSERT_OK_AND_ASSIGN(const Report report, registry_->Reconfigure({.tp = 4}));
  EXPECT_EQ(report.Count("communicator", Report::kIdle), 4);
  const int64_t made = sim::Calls("ncclCommInitRankConfig");
  for (int i = 0; i < 4; ++i) {
    ASSERT_OK(registry_->Reconfigure(i % 2 == 0 ? TwoByTwo() : LayoutConfig{.tp = 4}));
    EXPECT_TRUE(AllSum());
  }
  EXPECT_EQ(sim::Calls("ncclCommInitRankConfig"), made);
  EXPECT_EQ(Released(registry_->Destroy()), 6);
}

// Only the first and last stage have an embedding group, so ranks hold different numbers.
TEST_F(Simulated, AllRanksDropTheSameIdleCommunicators) {
  START(4, {.keep_idle = 1});
  const LayoutConfig layouts[] = {{.pp = 4}, {.tp = 2}, TwoByTwo(),
                                  {.pp = 4}, {.ep = 2}, {.pp = 4}};
  for (const LayoutConfig& layout : layouts) {
    ASSERT_OK_AND_ASSIGN(const Report report, registry_->Reconfigure(layout));
    EXPECT_CLEAN(report);
    EXPECT_LE(report.Count("communicator", Report::kIdle), 1);
    EXPECT_TRUE(AllSum());
  }
}

TEST_F(Simulated, ReconfigureKeepsNothingUnsoundAndLeavesNoLayoutAfterAFailure) {
  START(2, {.on_fault = [](const absl::Status&) {}});
  ASSERT_OK(registry_->Initialize({.tp = 2}));
  if (Rank() == 1) {
    EXPECT_TRUE(sim::InjectAsyncError("tp-pp"));
  }
  ASSERT_OK_AND_ASSIGN(const Report report, registry_->Reconfigure({.tp = 2}));
  EXPECT_EQ(report.Count("communicator", Report::kAborted), 2);
  EXPECT_TRUE(AllSum());

  sim::SetFaults("call=ncclCommInitRankConfig,ranks=0,action=error:2");
  EXPECT_TRUE(Fails(registry_->Reconfigure({.ep = 2}), {"failed on rank 0"}));
  EXPECT_TRUE(registry_->groups().empty());
  EXPECT_EQ(sim::LiveCommunicators(), 0);
  sim::SetFaults("");
  EXPECT_OK(registry_->Initialize({}));
}

TEST_F(Anywhere, BackgroundTeardownGivesItsReportLater) {
  START(2, {.sharing = Sharing::kAll, .max_background = 2});
  std::vector<std::shared_future<Report>> reports;
  for (int cycle = 0; cycle < 4; ++cycle) {
    ASSERT_OK(registry_->Initialize({.tp = 2}));
    const Group tp = Find(kTensor);
    EXPECT_TRUE(Sums(tp));
    reports.push_back(registry_->DestroyInBackground());
    EXPECT_TRUE(tp.stale());
    EXPECT_LE(registry_->Inventory().Count("communicator", Report::kReleasing), 2);
  }
  EXPECT_TRUE(registry_->Destroy().items.empty());
  for (const auto& report : reports) {
    ASSERT_EQ(report.wait_for(std::chrono::seconds(0)), std::future_status::ready);
    EXPECT_CLEAN(report.get());
    EXPECT_EQ(Released(report.get()), 1);
  }
}

TEST_F(Simulated, BackgroundTeardownReturnsBeforeNcclDoesAndIsBounded) {
  START(2, {.sharing = Sharing::kAll, .max_background = 1});
  ASSERT_OK(registry_->Initialize({}));
  ASSERT_OK_AND_ASSIGN(const SymmetricBuffer memory,
                       registry_->AllocateSymmetric(Find(kData), 4096));
  sim::SetFaults("call=ncclCommDestroy,nth=1,action=hang");
  const std::shared_future<Report> first = registry_->DestroyInBackground();
  EXPECT_TRUE(memory.stale());
  ASSERT_OK(registry_->Initialize({}));
  EXPECT_EQ(registry_->Inventory().Count("communicator", Report::kReleasing), 1);
  auto second = std::async([&] { return registry_->DestroyInBackground(); });
  EXPECT_EQ(second.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  EXPECT_TRUE(Eventually([] { return sim::FaultsFired() == 1; }));
  sim::ReleaseHangs();
  EXPECT_CLEAN(first.get());
  EXPECT_CLEAN(second.get().get());
}

TEST_F(Anywhere, ALazyGroupCostsNothingAndItsFirstUseInvolvesItsMembersAlone) {
  START(4, {.lazy = true});
  ASSERT_OK(registry_->Initialize(TwoByTwo()));
  EXPECT_EQ(Held("communicator"), 0);
  if (Rank() < 2) {
    EXPECT_TRUE(Sums(Find(kTensor)));
    EXPECT_TRUE(Sums(Find("tp-dp")));
  }
  Meet();
  const Report report = registry_->Destroy();
  EXPECT_CLEAN(report);
  EXPECT_EQ(Released(report), Rank() < 2 ? 1 : 0);
}

TEST_F(Simulated, WarmUpCoversGroupsThatSomeMembersHaveUsedAndNoneBeyondTheLayout) {
  START(4);
  ASSERT_OK_AND_ASSIGN(const Group world, registry_->Default());
  if (Rank() < 3) {
    ASSERT_OK(registry_->Initialize({.pp = 3}, Members::Range(0, 3)));
    if (Rank() < 2) {
      EXPECT_OK(Find(kPipeline).Batch(
          {{Rank() == 0 ? Transfer::kSend : Transfer::kReceive, in(), 1, kInt8, 1 - Rank()}},
          stream()));
    }
    EXPECT_OK(registry_->WarmUp());
    EXPECT_OK(registry_->Suspend(Registry::kReleaseCommunicators));
    EXPECT_CLEAN(registry_->Destroy());
  }
  EXPECT_TRUE(Sums(world));
}

// These run on NCCL versions with and without its own suspend.
class Sleep : public RegistryTest {
 protected:
  bool native() const { return gpu::nccl::kSuspend.In(NcclVersion()); }

  size_t FreeMemory() const {
    size_t free = 0;
    size_t total = 0;
    EXPECT_OK(COHORT_CU(driver(), cuMemGetInfo, &free, &total));
    return free;
  }
};

TEST_F(Sleep, MemoryFallsOnEachSuspendAndDoesNotCreep) {
  START(8);
  ASSERT_OK(registry_->Initialize({.tp = 2, .pp = 2}));
  const std::vector<Group> groups = registry_->groups();
  for (const Group& group : groups) EXPECT_TRUE(Sums(group));
  const size_t awake = FreeMemory();
  for (int i = 0; i < 20; ++i) {
    ASSERT_OK(registry_->Suspend(native() && i % 2 == 0 ? Registry::kKeepCommunicators
                                                        : Registry::kReleaseCommunicators));
    EXPECT_GT(FreeMemory(), awake);
    EXPECT_TRUE(Fails(groups[1].Barrier(), {"asleep", "Resume"}));
    ASSERT_OK(registry_->Resume());
    for (const Group& group : groups) EXPECT_TRUE(Sums(group));
    EXPECT_EQ(FreeMemory(), awake);
  }
}

TEST_F(Sleep, EachCommunicatorIsSuspendedOnce) {
  START(2, {.sharing = Sharing::kAll});
  ASSERT_OK(registry_->Initialize({.tp = 2, .ep = 2, .etp = 1}));
  const int64_t suspends = sim::Calls("ncclCommSuspend");
  const int64_t resumes = sim::Calls("ncclCommResume");
  const absl::StatusOr<Report> report =
      registry_->Suspend(Registry::kKeepCommunicators, {"tp", "ep"});
  if (native()) {
    EXPECT_EQ(report->Count("communicator", Report::kAsleep), 1);
    EXPECT_OK(registry_->Suspend(Registry::kKeepCommunicators));
    EXPECT_OK(registry_->Resume());
    EXPECT_EQ(sim::Calls("ncclCommSuspend") - suspends, 1);
    EXPECT_EQ(sim::Calls("ncclCommResume") - resumes, 1);
  } else {
    EXPECT_TRUE(Fails(report, {"UNIMPLEMENTED", "unsupported in NCCL 2.28"}));
  }
  EXPECT_TRUE(AllSum());
}

TEST_F(Sleep, TheReportTellsWhetherSlotsAreStillBound) {
  START(4);
  ASSERT_OK_AND_ASSIGN(const Group group, registry_->NewGroup({0, 1, 2, 3}));
  EXPECT_OK(LargeSum(group));
  if (native()) {
    ASSERT_OK_AND_ASSIGN(const Report kept, registry_->Suspend(Registry::kKeepCommunicators));
    ASSERT_EQ(kept.items[0].outcome, Report::kAsleep);
    EXPECT_GT(kept.items[0].slots, 0);
    EXPECT_EQ(kept.items[0].slots, sim::SlotsInUse());
    EXPECT_GT(kept.items[0].bytes, 0);
    ASSERT_OK(registry_->Resume());
  }
  ASSERT_OK_AND_ASSIGN(const Report released, registry_->Suspend(Registry::kReleaseCommunicators));
  EXPECT_EQ(Released(released), 1);
  Meet();
  EXPECT_EQ(sim::SlotsInUse(), 0);
  EXPECT_CLEAN(registry_->Destroy());  // While asleep.
}

TEST_F(OnNccl, NothingIsMadeAgainBehindARawHandleOrAGraph) {
  START(2, {.connect = true});
  ASSERT_OK_AND_ASSIGN(const Group raw, registry_->NewGroup({0, 1}, {.name = "raw"}));
  ASSERT_OK_AND_ASSIGN(const Group graphed, registry_->NewGroup({0, 1}, {.name = "graphed"}));
  if (Rank() == 1) {
    EXPECT_OK(raw.nccl());
  }
  const Captured captured =
      Capture([&] { EXPECT_OK(graphed.AllReduce(in(), out(), 1, kInt8, kSum, stream())); });
  ASSERT_OK_AND_ASSIGN(const Attachment graph,
                       registry_->AttachGraph({graphed}, captured.graph, captured.executable));
  const auto suspend = [&](const std::string& name) {
    return registry_->Suspend(Registry::kReleaseCommunicators, {name});
  };
  EXPECT_TRUE(Fails(suspend("raw"), {"rank 1", "raw handle"}));
  EXPECT_TRUE(Fails(suspend("graphed"), {"CUDA graph"}));
  EXPECT_TRUE(Fails(suspend("nobody"), {"NOT_FOUND"}));
  EXPECT_CLEAN(registry_->Release(graph));
  ASSERT_OK(suspend("graphed"));
  EXPECT_TRUE(Sums(raw));
  ASSERT_OK(registry_->Resume());
  EXPECT_TRUE(Sums(graphed));
}

}  // namespace
}  // namespace cohort::test
