// Further groups in the caller's order, by color and key, and many at once.
#include "tests/pg/fixture.h"

namespace cohort::test {
namespace {

using Anywhere = RegistryTest;
using OnNccl = RegistryTest;

class Ordered : public RegistryTest {
 protected:
  // The registry ranks in the order in which an all-gather delivers them.
  std::vector<int> Gathered(const Group& group) const {
    Write(in(), std::vector{Rank()});
    EXPECT_OK(group.AllGather(in(), out(), 1, kInt32, stream()));
    return Read<int>(out(), group.size());
  }
};

TEST_F(Ordered, AGroupKeepsTheCallersOrderOnlyIfAsked) {
  START(4);
  const std::vector<int> order = {3, 1, 2, 0};
  ASSERT_OK_AND_ASSIGN(const Group sorted, registry_->NewGroup(order, {.lane = "a"}));
  ASSERT_OK_AND_ASSIGN(const Group kept,
                       registry_->NewGroup(order, {.lane = "a", .keep_order = true}));
  EXPECT_EQ(Gathered(sorted), (std::vector{0, 1, 2, 3}));
  EXPECT_EQ(Gathered(kept), order);
  EXPECT_EQ(kept.ranks(), order);
  EXPECT_EQ(kept.members(), sorted.members());
  EXPECT_EQ(order[kept.rank()], Rank());
  EXPECT_EQ(kept.next(), order[(kept.rank() + 1) % 4]);
  EXPECT_EQ(kept.previous(), order[(kept.rank() + 3) % 4]);

  ASSERT_OK_AND_ASSIGN(const Group lent, registry_->BorrowInOrder(*kept.native(), order, "lent"));
  EXPECT_EQ(Gathered(lent), order);
  EXPECT_CLEAN(registry_->Release({lent}));
  if (Rank() == 0) {
    EXPECT_TRUE(Fails(registry_->Borrow(*kept.native(), order, "lent"), {"BorrowInOrder"}));
  }
  EXPECT_TRUE(Fails(registry_->NewGroup(order, {.keep_order = Rank() == 0}),
                    {"order is 3,1,2,0 on rank 0 but ascending"}));
  if (Rank() == 2) {
    registry_->Abort();
    return;
  }
  ASSERT_OK_AND_ASSIGN(const Group shrunk, registry_->Shrink(kept, Members::Range(2, 1)));
  EXPECT_EQ(Gathered(shrunk), (std::vector{3, 1, 0}));
}

TEST_F(Ordered, SplitGoesByColorThenKeyThenTheParentsOrder) {
  START(4);
  ASSERT_OK_AND_ASSIGN(const Group parent, registry_->NewGroup({2, 3, 0, 1}, {.keep_order = true}));
  ASSERT_OK_AND_ASSIGN(const auto by_key, registry_->Split(parent, Rank() / 2, -Rank()));
  EXPECT_EQ(Gathered(*by_key), (Rank() < 2 ? std::vector{1, 0} : std::vector{3, 2}));
  ASSERT_OK_AND_ASSIGN(const auto tied, registry_->Split(parent, Rank() == 3 ? -1 : 7, 0));
  ASSERT_EQ(tied.has_value(), Rank() != 3);
  EXPECT_TRUE(Fails(registry_->Split(parent, 0, 0, {.name = Rank() == 0 ? "a" : "b"}),
                    {"the group's name is a on rank 0"}));
  EXPECT_CLEAN(registry_->Release({parent}));
  if (tied) {
    EXPECT_EQ(Gathered(*tied), (std::vector{2, 0, 1}));
    EXPECT_CLEAN(registry_->Release({*tied}));
  }
  EXPECT_TRUE(IsStale(registry_->Split(parent, 0, 0).status()));
  EXPECT_CLEAN(registry_->Destroy());
}

TEST_F(Anywhere, NewGroupsTakesTheRoundsOfOneAndMakesAllOrNone) {
  START(4);
  const auto rounds = [&] { return registry_->traffic().rounds; };
  int64_t before = rounds();
  ASSERT_OK(registry_->NewGroup({0, 1, 2, 3}));
  const int64_t of_one = rounds() - before;
  std::vector<GroupRequest> requests = {{{0, 1}, {.name = "row", .lane = "a"}},
                                        {{2, 3}, {.name = "row", .lane = "a"}},
                                        {{2, 0}, {.name = "column", .keep_order = true}},
                                        {{3, 1}, {.name = "column", .keep_order = true}},
                                        {{0, 1}, {.name = "row", .lane = "a"}}};
  before = rounds();
  ASSERT_OK_AND_ASSIGN(const std::vector<Group> mine, registry_->NewGroups(requests));
  EXPECT_EQ(rounds() - before, of_one);
  ASSERT_EQ(mine.size(), Rank() < 2 ? 3 : 2);
  EXPECT_EQ(mine[1].ranks(), (std::vector{Rank() % 2 + 2, Rank() % 2}));
  EXPECT_EQ(Held("communicator"), 3);
  EXPECT_TRUE(AllSum());
  EXPECT_CLEAN(registry_->Release({mine[1]}));  // With its own members alone.

  const size_t held = registry_->Inventory().items.size();
  if (Rank() == 3) requests[0].spec.lane = "b";
  EXPECT_TRUE(Fails(registry_->NewGroups(requests), {"the list of requests", "on rank 3"}));
  requests[1].members = {2, 9};
  EXPECT_TRUE(Fails(registry_->NewGroups(requests), {"request 1", "no rank 9"}));
  EXPECT_EQ(registry_->Inventory().items.size(), held);
  ASSERT_OK_AND_ASSIGN(const std::vector<Group> some, registry_->NewGroups({{{0, 1}}}));
  EXPECT_EQ(some.size(), Rank() < 2 ? 1 : 0);
}

TEST_F(OnNccl, SymmetricMemoryAndDeferredGroupsFollowTheCallersOrder) {
  START(2, {.lazy = true});
  ASSERT_OK_AND_ASSIGN(const std::vector<Group> groups,
                       registry_->NewGroups({{{1, 0}, {.deferred = true, .keep_order = true}},
                                             {{0, 1}, {.name = "named at once"}}}));
  ASSERT_EQ(groups.size(), 2);
  EXPECT_EQ(groups[0].rank(), 1 - Rank());
  EXPECT_TRUE(AllSum());
  ASSERT_OK_AND_ASSIGN(const SymmetricBuffer memory, registry_->AllocateSymmetric(groups[0], 4096));
  ASSERT_OK_AND_ASSIGN(const SymmetricBuffer::View view, memory.view());
  Write(view.local, std::vector{Rank()});
  Meet();
  EXPECT_EQ(Read<int>(view.peers[0], 1), std::vector{1});
  Meet();
}

}  // namespace
}  // namespace cohort::test
