// Warm cycles: layouts whose communicators are split from a parent for each lane.
#include "tests/pg/fixture.h"

namespace cohort::test {
namespace {

using OnNccl = RegistryTest;
using Simulated = RegistryTest;

int Parents(const Report& report) {
  return std::ranges::count_if(report.items, [](const Report::Item& item) {
    return item.name.starts_with("parent:") && item.outcome == Report::kHeld;
  });
}

bool IsChild(const Report& report, const std::string& group) {
  return std::ranges::any_of(report.items, [&](const Report::Item& item) {
    return item.kind == "communicator" && std::ranges::count(item.groups, group) > 0 &&
           item.detail.find("a child of") != std::string::npos;
  });
}

TEST_F(OnNccl, WarmCyclesDestroyEveryChildAndSpareTheParents) {
  START(4, {.warm = true});
  const LayoutConfig layouts[] = {TwoByTwo(), {.pp = 4}, {.tp = 4}, {.ep = 2}};
  for (const LayoutConfig& layout : layouts) {
    ASSERT_OK(registry_->Initialize(layout));
    EXPECT_TRUE(AllSum());
    EXPECT_TRUE(IsChild(registry_->Inventory(), "tp-pp") || Find("tp-pp").size() == 1);
    ASSERT_OK(registry_->Reconfigure({.tp = 2}));
    EXPECT_TRUE(AllSum());
    const Report report = registry_->Destroy();
    EXPECT_CLEAN(report);
    EXPECT_GT(Parents(report), 0);
    EXPECT_EQ(registry_->Inventory().items.size(), Parents(report));
  }
}

TEST_F(Simulated, AWarmCycleMakesNothingByIdOnceItsParentsStand) {
  START(4, {.connect = true, .warm = true});
  int64_t made = 0;
  for (int cycle = 0; cycle < 3; ++cycle) {
    ASSERT_OK(registry_->Initialize(TwoByTwo()));
    EXPECT_OK(registry_->WarmUp());
    EXPECT_TRUE(AllSum());
    if (cycle == 0) made = sim::Calls("ncclCommInitRankConfig");
    registry_->DestroyInBackground();
  }
  EXPECT_EQ(sim::Calls("ncclCommInitRankConfig"), made);
  const Report report = registry_->Destroy();
  EXPECT_EQ(sim::LiveCommunicators(), Parents(report));
  const int64_t aborts = sim::Calls("ncclCommAbort");
  registry_.reset();
  EXPECT_EQ(sim::Calls("ncclCommAbort"), aborts);
}

TEST_F(Simulated, WhatCannotBeAChildIsMadeOnItsOwn) {
  START(4, {.warm = true});
  LayoutConfig layout = TwoByTwo();
  layout.group_options["tp"].max_ctas = 4;
  layout.cpu_twins = true;
  ASSERT_OK(registry_->Initialize(layout));
  ASSERT_OK(registry_->NewGroup({0, 1, 2, 3}, {.name = "further"}));
  EXPECT_TRUE(AllSum());
  const Report held = registry_->Inventory();
  EXPECT_TRUE(IsChild(held, "pp"));
  EXPECT_FALSE(IsChild(held, "tp") || IsChild(held, "further"));
  for (const Options& options : {Options{.nonblocking = true, .warm = true},
                                 {.lazy = true, .warm = true},
                                 {.sharing = Sharing::kNone, .warm = true}}) {
    Restart(options);
    ASSERT_OK(registry_->Initialize(TwoByTwo()));
    EXPECT_TRUE(AllSum());
    EXPECT_EQ(Parents(registry_->Inventory()), 0);
  }
}

TEST_F(Simulated, AFamilyAbortsTogetherAndTheNextInitializeMakesANewOne) {
  START(4, {.on_fault = [](const absl::Status&) {}, .warm = true});
  ASSERT_OK(registry_->Initialize(TwoByTwo()));
  if (Rank() == 1) {
    EXPECT_TRUE(sim::InjectAsyncError("pp"));
  }
  const Report report = registry_->Destroy();
  EXPECT_TRUE(report.clean() && !report.forced.ok()) << report.ToString();
  EXPECT_EQ(sim::LiveCommunicators(), 0);

  // One rank alone loses its parents, between cycles.
  for (const bool aborts : {true, false}) {
    ASSERT_OK(registry_->Initialize(TwoByTwo()));
    EXPECT_TRUE(AllSum());
    EXPECT_CLEAN(registry_->Destroy());
    if (Rank() == 2 && aborts) registry_->Abort();
  }
}

TEST_F(Simulated, AForcedReleaseOfOneChildEndsItsSiblingsToo) {
  START(2, {.on_fault = [](const absl::Status&) {}, .warm = true});
  ASSERT_OK(registry_->Initialize({.tp = 2}));
  ASSERT_OK_AND_ASSIGN(const Group sharer, registry_->NewGroup({0, 1}, {.lane = "gradients"}));
  ASSERT_OK(registry_->Reconfigure({.pp = 2}));
  ASSERT_OK_AND_ASSIGN(const Group apart, registry_->NewGroup({0, 1}, {.lane = "pipeline"}));
  ASSERT_OK(registry_->Reconfigure({.tp = 2}));
  const Group sibling = Find(kTensor);
  EXPECT_TRUE(sim::InjectAsyncError("pp"));
  EXPECT_FALSE(registry_->Release({apart}).forced.ok());
  EXPECT_TRUE(sibling.stale());
  EXPECT_EQ(Parents(registry_->Inventory()), 0);
  EXPECT_TRUE(Sums(sharer));  // It is no child.
}

TEST_F(Simulated, AFailedOrStuckSplitLeavesNoCommunicator) {
  START(4, {.warm = true});
  sim::SetFaults("call=ncclCommSplit,ranks=2,nth=2,action=error:2");
  EXPECT_TRUE(Fails(registry_->Initialize(TwoByTwo()), {"failed on rank 2", "ncclCommSplit"}));
  EXPECT_EQ(sim::LiveCommunicators(), 0);
  sim::SetFaults("");
  ASSERT_OK(registry_->Initialize(TwoByTwo()));
  const Report report = registry_->Destroy();
  EXPECT_OK(report.forced);
  for (const Report::Item& item : report.items) {
    if (item.outcome != Report::kStranded) continue;
    EXPECT_EQ(item.kind, "nccl-bootstrap");  // Which NCCL may keep of any failed creation.
  }

  sim::SetFaults("call=ncclCommSplit,ranks=1,nth=1,action=hang");
  {
    const ScopedDeadline deadline(kShortDeadline);
    EXPECT_TRUE(Fails(registry_->Initialize(TwoByTwo()), {"timed out", "splitting"}));
  }
  sim::ReleaseHangs();
  EXPECT_TRUE(Eventually([] { return sim::LiveCommunicators() == 0; }));
  ASSERT_OK(registry_->Initialize(TwoByTwo()));
  EXPECT_TRUE(AllSum());
}

TEST_F(Simulated, RanksThatGetNoChildOutliveASplitThatFails) {
  START(4, {.warm = true});
  const LayoutConfig layout = {.pp = 4};  // Ranks 1 and 2 are in no embedding group.
  ASSERT_OK(registry_->Initialize(layout));
  EXPECT_EQ(sim::LiveCommunicators(), Held("communicator"));
  EXPECT_EQ(registry_->Inventory().ToString().find("filler"), std::string::npos);
  EXPECT_CLEAN(registry_->Destroy());

  // Rank 0 stays away from every split, so that the others are aborted while they wait for it.
  sim::SetFaults("call=ncclCommSplit,ranks=0,action=hang");
  {
    const ScopedDeadline deadline(kShortDeadline);
    EXPECT_TRUE(Fails(registry_->Initialize(layout), {"timed out", "splitting"}));
  }
  sim::ReleaseHangs();
  EXPECT_TRUE(Eventually([] { return sim::LiveCommunicators() == 0; }));
}

TEST_F(OnNccl, AFamilySleepsOnlyByRelease) {
  START(4, {.warm = true});
  ASSERT_OK(registry_->Initialize({.pp = 4}));
  EXPECT_FALSE(registry_->Suspend(Registry::kKeepCommunicators).ok());
  ASSERT_OK(registry_->Suspend(Registry::kReleaseCommunicators, {"pp"}));
  EXPECT_GT(Parents(registry_->Inventory()), 0);
  ASSERT_OK(registry_->Resume());
  ASSERT_OK(registry_->Suspend(Registry::kReleaseCommunicators));
  EXPECT_EQ(Held("communicator"), 0);
  ASSERT_OK(registry_->Resume());
  EXPECT_TRUE(AllSum());
  EXPECT_TRUE(IsChild(registry_->Inventory(), "pp"));
  ASSERT_OK(registry_->Suspend(Registry::kReleaseCommunicators));
  EXPECT_CLEAN(registry_->Destroy());  // While the parents are asleep.
  ASSERT_OK(registry_->Initialize({.tp = 4}));
  EXPECT_TRUE(AllSum());
}

TEST_F(Simulated, AnIdleChildStaysInItsLane) {
  START(2, {.keep_idle = 8, .warm = true});
  ASSERT_OK(registry_->Initialize({.tp = 2}));
  const intptr_t child = Find(kTensor).native()->handle;
  EXPECT_CLEAN(registry_->Recycle());
  ASSERT_OK_AND_ASSIGN(const Group exclusive, registry_->NewGroup({0, 1}));
  EXPECT_NE(exclusive.native()->handle, child);
  ASSERT_OK(registry_->Initialize({.tp = 2}));
  EXPECT_EQ(Find(kTensor).native()->handle, child);
  EXPECT_TRUE(AllSum());
}

}  // namespace
}  // namespace cohort::test
