// Recycle, and the later groups that take over what it has left idle.
#include <map>

#include "tests/pg/fixture.h"

namespace cohort::test {
namespace {

using Anywhere = RegistryTest;
using Simulated = RegistryTest;

int Idle(const Report& report) { return report.Count("communicator", Report::kIdle); }
int64_t Creations() { return sim::Calls("ncclCommInitRankConfig"); }

TEST_F(Anywhere, RecycleEndsHandlesAndDependentsAndInitializeTakesTheCommunicators) {
  START(4, {.sharing = Sharing::kAll, .keep_idle = 8});
  ASSERT_OK(registry_->Initialize(TwoByTwo()));
  const Group old = Find(kTensor);
  const intptr_t handle = old.native()->handle;
  ASSERT_OK_AND_ASSIGN(const Attachment attached, registry_->AttachCallback({old}, absl::OkStatus));
  if (on_gpu()) {
    EXPECT_OK(old.stream());
  }
  const Report report = registry_->Recycle();
  EXPECT_CLEAN(report);
  EXPECT_EQ(Idle(report), 3);
  EXPECT_TRUE(old.stale() && attached.stale());
  EXPECT_EQ(registry_->Inventory().items.size(), 3);

  ASSERT_OK(registry_->Initialize(TwoByTwo()));
  EXPECT_EQ(Find(kTensor).native()->handle, handle);
  EXPECT_TRUE(AllSum());
  EXPECT_EQ(Idle(registry_->RecycleInBackground().get()), 3);
  ASSERT_OK(registry_->Initialize({.tp = 4}));
  EXPECT_EQ(Idle(registry_->Inventory()), 2);
  EXPECT_TRUE(AllSum());
  EXPECT_CLEAN(registry_->Recycle());
  const Report last = registry_->Destroy();
  EXPECT_CLEAN(last);
  EXPECT_EQ(last.Count("communicator", Report::kReleased), 3);
  EXPECT_TRUE(registry_->Inventory().items.empty());
}

// Another of the same members would have to connect again for this group's kind of traffic.
TEST_F(Anywhere, EachGroupGetsItsOwnIdleCommunicatorBack) {
  START(4, {.sharing = Sharing::kNone, .keep_idle = 16});
  const auto handles = [&] {
    std::map<std::string, intptr_t> by_name;
    for (const Group& group : registry_->groups()) {
      if (group.size() > 1) by_name[group.name()] = group.native()->handle;
    }
    return by_name;
  };
  ASSERT_OK(registry_->Initialize(TwoByTwo()));
  const auto first = handles();
  EXPECT_CLEAN(registry_->Recycle());
  ASSERT_OK(registry_->Initialize(TwoByTwo()));
  EXPECT_EQ(handles(), first);
  const Group tensor = Find(kTensor);
  const std::vector<int> pair = tensor.ranks();
  EXPECT_CLEAN(registry_->Recycle());
  for (const char* name : {"tp-cp", "tp", "expert-dp"}) {
    ASSERT_OK_AND_ASSIGN(const Group group, registry_->NewGroup(pair, {.name = name}));
    EXPECT_EQ(group.native()->handle, first.at(name)) << name;
  }
}

TEST_F(Anywhere, AFurtherGroupTakesAnIdleCommunicatorOfItsMembersAndOrder) {
  START(3, {.keep_idle = 4});
  if (Rank() == 2) return;  // Recycling needs the members alone.
  ASSERT_OK_AND_ASSIGN(const Group first, registry_->NewGroup({0, 1}, {.name = "first"}));
  const intptr_t handle = first.native()->handle;
  EXPECT_EQ(Idle(registry_->Recycle({first})), 1);
  ASSERT_OK_AND_ASSIGN(const Group reversed, registry_->NewGroup({1, 0}, {.keep_order = true}));
  ASSERT_OK_AND_ASSIGN(const Group second, registry_->NewGroup({0, 1}, {.name = "second"}));
  ASSERT_OK_AND_ASSIGN(const Group third, registry_->NewGroup({0, 1}, {.name = "third"}));
  EXPECT_NE(reversed.native()->handle, handle);
  EXPECT_EQ(second.native()->handle, handle);
  EXPECT_NE(third.native()->handle, handle);
  EXPECT_TRUE(AllSum());
  EXPECT_CLEAN(registry_->Release({second}));
  EXPECT_EQ(registry_->Inventory().Count("communicator", Report::kHeld), 2);
}

// Only the first and last stage have an embedding group, so ranks hold different numbers.
TEST_F(Simulated, RecycleStaysWithinItsBoundOverChangingLayouts) {
  START(4, {.keep_idle = 3});
  const LayoutConfig layouts[] = {{.pp = 4}, {.tp = 2}, TwoByTwo(),
                                  {.pp = 4}, {.ep = 2}, {.pp = 4}};
  for (const LayoutConfig& layout : layouts) {
    ASSERT_OK(registry_->Initialize(layout));
    EXPECT_TRUE(AllSum());
    const Report report = registry_->Recycle();
    EXPECT_CLEAN(report);
    EXPECT_LE(Idle(report), 3);
    EXPECT_GT(SumOverRanks(Idle(report)), 0);
    EXPECT_EQ(sim::LiveCommunicators(), Idle(report));
  }
}

TEST_F(Simulated, ADeferredGroupTakesOneAtItsFirstUseOrAtWarmUp) {
  START(4, {.lazy = true, .keep_idle = 2});
  const std::vector<int> pair = {Rank() / 2 * 2, Rank() / 2 * 2 + 1};
  int64_t made = 0;
  for (int cycle = 0; cycle < 4; ++cycle) {
    const GroupSpec spec = {.name = absl::StrCat("cycle ", cycle), .deferred = true};
    ASSERT_OK_AND_ASSIGN(const Group used, registry_->NewGroup(pair, spec));
    ASSERT_OK_AND_ASSIGN(const Group world, registry_->NewGroup({0, 1, 2, 3}, spec));
    EXPECT_OK(used.stream());
    if (cycle == 2) {
      EXPECT_OK(registry_->WarmUp());
    }
    EXPECT_TRUE(AllSum());
    ASSERT_OK_AND_ASSIGN(const Group unused, registry_->NewGroup(pair, spec));
    const Report report = registry_->Recycle({unused, used, world});
    EXPECT_CLEAN(report);
    EXPECT_EQ(Idle(report), 2);
    EXPECT_EQ(registry_->Inventory().items.size(), 2);
    if (cycle == 0) made = Creations();
  }
  EXPECT_EQ(Creations(), made);
  EXPECT_CLEAN(registry_->Destroy());
}

TEST_F(Simulated, TheLongestIdleMakesWayIfAllItsMembersAreThere) {
  START(3, {.keep_idle = 1});
  const auto recycle = [&](const std::vector<int>& members, const std::string& name) {
    if (std::ranges::count(members, Rank()) == 0) return;
    ASSERT_OK_AND_ASSIGN(const Group group, registry_->NewGroup(members, {.name = name}));
    EXPECT_CLEAN(registry_->Recycle({group}));
  };
  recycle({0, 1}, "pair");
  recycle({0, 1, 2}, "all");
  recycle({1, 2}, "other pair");
  const Report held = registry_->Inventory();
  ASSERT_EQ(held.items.size(), 1);
  EXPECT_EQ(held.items[0].name, "all");
}

TEST_F(Simulated, ASendThatNobodyReceivedDoesNotReachTheNextGroup) {
  START(2, {.keep_idle = 2});
  for (const int receives : {2, 1}) {
    ASSERT_OK_AND_ASSIGN(const Group pair, registry_->NewGroup({0, 1}));
    for (int i = 0; i < (Rank() == 0 ? 2 : receives); ++i) {
      EXPECT_OK(Rank() == 0 ? pair.Send(in(), 1, kInt8, 1, stream())
                            : pair.Receive(in(), 1, kInt8, 0, stream()));
    }
    const Report report = registry_->Recycle();
    EXPECT_CLEAN(report);
    EXPECT_EQ(Idle(report), receives == 2 ? 1 : 0);
  }
}

// Small, so that it ends on real NCCL although the peer never joins it.
TEST_F(OnNccl, ASendThatNobodyReceivedDoesNotReachTheNextLayout) {
  START(2);
  enum Way { kWarm, kKept, kReconfigured };
  for (const Way way : {kWarm, kKept, kReconfigured}) {
    Restart({.keep_idle = 8, .warm = way == kWarm});
    const auto pass = [&](int value) {
      Write(in(), std::vector{Rank() == 0 ? value : 0});
      EXPECT_OK(Rank() == 0 ? Find(kTensor).Send(in(), 1, kInt32, 1, stream())
                            : Find(kTensor).Receive(in(), 1, kInt32, 0, stream()));
      return Read<int>(in(), 1)[0];
    };
    ASSERT_OK(registry_->Initialize({.tp = 2}));
    EXPECT_EQ(pass(1), 1);
    if (Rank() == 0) pass(2);
    if (way == kReconfigured) {
      ASSERT_OK(registry_->Reconfigure({.tp = 2}));
    } else {
      const Report report = way == kWarm ? registry_->Destroy() : registry_->Recycle();
      EXPECT_TRUE(report.clean()) << report.ToString();
      EXPECT_EQ(Mentions(report.forced.ToString(), {"never received"}), way == kWarm);
      ASSERT_OK(registry_->Initialize({.tp = 2}));
    }
    EXPECT_EQ(pass(3), 3) << way;
  }
}

TEST_F(Simulated, IdleCommunicatorsThatAreAsleepYieldToAResumeThatLacksMemory) {
  START(4, {.keep_idle = 8});
  ASSERT_OK(registry_->Initialize(TwoByTwo()));
  EXPECT_CLEAN(registry_->Recycle());
  ASSERT_OK(registry_->Initialize({.tp = 4}));
  ASSERT_GT(Idle(registry_->Inventory()), 0);
  ASSERT_OK(registry_->Suspend(Registry::kReleaseCommunicators));
  sim::SetFaults("call=ncclCommInitRankConfig,nth=1,action=error:1");
  EXPECT_OK(registry_->Resume());
  EXPECT_EQ(Idle(registry_->Inventory()), 0);
  EXPECT_TRUE(AllSum());
}

TEST_F(Simulated, NobodyTakesAnIdleCommunicatorThatOneMemberHasAborted) {
  START(4, {.keep_idle = 8});
  for (const bool by_layout : {true, false}) {
    ASSERT_OK(registry_->Initialize(TwoByTwo()));
    EXPECT_CLEAN(registry_->Recycle());
    if (Rank() == 3) registry_->Abort();
    EXPECT_OK(by_layout ? registry_->Initialize(TwoByTwo())
                        : registry_->NewGroup({0, 1, 2, 3}).status());
    EXPECT_TRUE(AllSum());
    const Report report = registry_->Destroy();
    EXPECT_TRUE(report.clean()) << report.ToString();
    EXPECT_TRUE(!by_layout || report.forced.ok()) << report.forced;
    registry_->Abort();
    Meet();
  }
}

TEST_F(Simulated, RecycleDoesNotWaitForAPeerThatAbortsOrDestroys) {
  START(2, {.keep_idle = 8});
  for (const bool aborts : {true, false}) {
    for (const int odd : {0, 1}) {
      ASSERT_OK(registry_->Initialize({.tp = 2}));
      const Report report = Rank() != odd ? registry_->Recycle()
                            : aborts      ? registry_->Abort()
                                          : registry_->Destroy();
      EXPECT_TRUE(report.clean()) << report.ToString();
      EXPECT_TRUE(Fails(report.forced, {aborts ? "Abort was called" : "ranks disagree"}));
      EXPECT_TRUE(registry_->Inventory().items.empty());
      Meet();
    }
  }
}

TEST_F(Simulated, IdleCommunicatorsYieldTheirSlots) {
  START(4, {.keep_idle = 8, .nvls = {.slots = 4}});
  const GroupSpec other = {.options = {.max_ctas = 4}};
  ASSERT_OK_AND_ASSIGN(const Group first, registry_->NewGroup({0, 1, 2, 3}));
  ASSERT_OK_AND_ASSIGN(const Group second, registry_->NewGroup({0, 1, 2, 3}));
  EXPECT_EQ(Idle(registry_->Recycle({first, second})), 1);  // Half of the budget.
  ASSERT_OK(registry_->NewGroup({0, 1, 2, 3}, other));
  EXPECT_EQ(Idle(registry_->Inventory()), 1);
  ASSERT_OK_AND_ASSIGN(const Group needy, registry_->NewGroup({0, 1, 2, 3}, other));
  EXPECT_TRUE(needy.nvls());
  EXPECT_EQ(Idle(registry_->Inventory()), 0);
}

TEST_F(Simulated, IdleCommunicatorsYieldTheirMemory) {
  START(2, {.keep_idle = 8});
  ASSERT_OK(registry_->NewGroup({0, 1}));
  EXPECT_EQ(Idle(registry_->Recycle()), 1);
  sim::SetFaults("call=cuMemCreate,ranks=1,nth=1,action=error:2");
  ASSERT_OK(registry_->NewGroup({0, 1}, {.options = {.max_ctas = 4}}));
  EXPECT_EQ(Idle(registry_->Inventory()), 0);
  EXPECT_TRUE(AllSum());

  size_t free = 0;
  size_t total = 0;
  EXPECT_OK(COHORT_CU(driver(), cuMemGetInfo, &free, &total));
  const auto ballast = gpu::MakeDeviceMemory(device_, Rank() == 0 ? free - total / 20 : 1);
  ASSERT_OK(ballast);
  const Report report = registry_->Recycle();
  // Nothing is stranded but what NCCL keeps of the creation that failed above.
  EXPECT_EQ(std::ranges::count(report.items, Report::kStranded, &Report::Item::outcome),
            Rank() == 1 ? 2 : 1);
  EXPECT_EQ(report.Count("nccl-bootstrap", Report::kStranded), 1);
  EXPECT_EQ(report.Count("multicast-slot", Report::kStranded), Rank() == 1 ? 1 : 0);
  EXPECT_OK(report.error);
  EXPECT_OK(report.forced);
  EXPECT_EQ(report.Count("communicator", Report::kReleased), 1);
  EXPECT_EQ(Idle(report), 0);
}

}  // namespace
}  // namespace cohort::test
