// Meshes in a registry, and NCCL's settings for their groups.
#include "pg/backend/nccl/nccl_options.h"
#include "tests/pg/fixture.h"

namespace cohort::test {
namespace {

using Anywhere = RegistryTest;
using Simulated = RegistryTest;
using Large = RegistryTest;

LayoutConfig Square() { return {.mesh = {{"row", 2}, {"col", -1}}, .groups = {"row+col"}}; }

TEST_F(Anywhere, MakesEveryGroupOfAMesh) {
  START(4);
  EXPECT_TRUE(Fails(registry_->mesh(), {"Initialize"}));
  ASSERT_OK(registry_->Initialize(Square()));
  EXPECT_EQ(Find("row").members().ToVector(), (std::vector{Rank() & 1, (Rank() & 1) + 2}));
  EXPECT_EQ(Find("col").members(), Members::Range(Rank() & 2, 2));
  EXPECT_EQ(Find("col+row"), Find("row+col"));
  EXPECT_TRUE(Fails(registry_->Find(kTensor), {"row, col, row+col"}));
  EXPECT_EQ(*registry_->mesh()->CoordinatesOf(Rank()), (std::vector{Rank() / 2, Rank() % 2}));
  EXPECT_TRUE(AllSum());
  EXPECT_CLEAN(registry_->Destroy());
}

TEST_F(Anywhere, AMeshAndMegatronsLayoutKeepEachOthersCommunicators) {
  START(4);
  ASSERT_OK(registry_->Initialize(Square()));
  const Group old = Find("row");
  const auto handle = old.native()->handle;
  ASSERT_OK(registry_->Reconfigure({.pp = 2}));
  EXPECT_TRUE(old.stale());
  EXPECT_TRUE(std::ranges::any_of(registry_->groups(), [&](const Group& group) {
    return group.size() > 1 && group.native()->handle == handle;
  }));
  EXPECT_TRUE(AllSum());
  ASSERT_OK(registry_->Reconfigure(Square()));
  EXPECT_TRUE(AllSum());
  EXPECT_CLEAN(registry_->Destroy());
}

TEST_F(Anywhere, AMeshThatIsBadOrDiffersOnOneRankIsRefusedOnAll) {
  START(4);
  const auto on_last = [&](const LayoutConfig& other) { return Rank() == 3 ? other : Square(); };
  EXPECT_TRUE(
      Fails(registry_->Initialize(on_last({.mesh = {{"row", 3}}})), {"mesh-size", "row 4"}));
  LayoutConfig turned = Square();
  std::swap(turned.mesh[0], turned.mesh[1]);
  EXPECT_TRUE(Fails(registry_->Initialize(on_last(turned)), {"row:2,col:2", "col:2,row:2"}));
  EXPECT_FALSE(registry_->Initialize(on_last({.tp = 2})).ok());
  EXPECT_TRUE(registry_->groups().empty());
}

TEST_F(Large, AMeshTakesTheRoundsOfAnyLayout) {
  START(8);
  const auto rounds = [&](const LayoutConfig& layout) {
    const int64_t before = registry_->traffic().rounds;
    EXPECT_OK(registry_->Initialize(layout));
    const int64_t taken = registry_->traffic().rounds - before;
    EXPECT_TRUE(AllSum());
    EXPECT_CLEAN(registry_->Destroy());
    return taken;
  };
  const int64_t usual = rounds({.tp = 2});
  EXPECT_LE(rounds({.mesh = {{"x", 2}, {"y", 2}, {"z", 2}}, .groups = {"x+y", "x+z", "y+z"}}),
            usual);
}

TEST_F(Large, AMeshLiesOverAListOfRanks) {
  START(8);
  const Members ranks = *Members::Of({1, 2, 5, 7});
  if (ranks.Contains(Rank())) {
    ASSERT_OK(registry_->Initialize(Square(), ranks));
    EXPECT_EQ(*registry_->mesh()->Neighbor(2, "row", 1), 7);
    EXPECT_EQ(Find("row").members(), registry_->mesh()->Submesh("row", Rank())->ranks());
    EXPECT_TRUE(AllSum());
    EXPECT_CLEAN(registry_->Destroy());
  }
  Meet();
}

TEST_F(Simulated, AnOptionThatThisNcclLacksIsRefusedOnEveryRank) {
  START(4);
  LayoutConfig layout = Square();
  layout.group_options["row"] = {.max_p2p_peers = 2};
  EXPECT_TRUE(Fails(registry_->Initialize(layout), {"max_p2p_peers=2", "2.30.3 or later"}));
  EXPECT_EQ(sim::LiveCommunicators(), 0);
  layout.group_options["row"] = {.cta_policy = 1, .traffic_class = 96};
  ASSERT_OK(registry_->Initialize(layout));
  EXPECT_TRUE(AllSum());
}

TEST_F(Simulated, EachOptionReachesItsFieldOfNcclsConfig) {
  GroupOptions options = {.cta_policy = NCCL_CTA_POLICY_ZERO,
                          .traffic_class = 96,
                          .nvls_ctas = 8,
                          .n_channels_per_net_peer = 4,
                          .nvlink_centric_sched = 1};
  gpu::NcclConfig ours;
  EXPECT_TRUE(Fails(internal::ApplyOptions(options, 22707, ours), {"cta_policy=2", "2.28.3"}));
  EXPECT_OK(internal::ApplyOptions({.cta_policy = NCCL_CTA_POLICY_EFFICIENCY}, 22707, ours));
  ASSERT_OK(internal::ApplyOptions(options, 22803, ours));
  const ncclConfig_t& config = *ours.get();
  EXPECT_EQ(
      (std::vector{config.CTAPolicy, config.trafficClass, config.nvlsCTAs,
                   config.nChannelsPerNetPeer, config.nvlinkCentricSched, config.shrinkShare}),
      (std::vector{2, 96, 8, 4, 1, NCCL_CONFIG_UNDEF_INT}));
}

}  // namespace
}  // namespace cohort::test
