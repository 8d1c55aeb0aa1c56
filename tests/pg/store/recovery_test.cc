// Recovery by hand, with RollCall and Initialize.

#include <atomic>
#include <csignal>

#include "tests/pg/store/forked.h"

namespace cohort::test {
namespace {

constexpr int kRanks = 4;

class RecoveryTest : public ForkedTest {
 protected:
  absl::StatusOr<std::unique_ptr<Registry>> Create(int rank, int seconds = 4) const {
    return Registry::Create(StoreBootstrap(store_, rank, kRanks),
                            {.device = rank, .deadline = absl::Seconds(seconds)});
  }

  static void RunRanks(int victim, const std::function<void(int rank)>& body) {
    ForkedTest::RunRanks(kRanks, {victim}, body);
  }

  // Kills the victim once every rank has got here.
  void Kill(int victim, int rank) const {
    ASSERT_OK(store_->Add("arrived", 1));
    if (rank != victim) return;
    while (*store_->Add("arrived", 0) < kRanks) usleep(1000);
    ASSERT_OK(store_->Delete("arrived"));
    raise(SIGKILL);
  }

  void ExpectOnlyInboxOf(int rank) const {
    EXPECT_FALSE(backing_->Keys().empty());
    for (const auto& [key, value] : backing_->Keys()) {
      EXPECT_TRUE(Mentions(key, {"/inbox/" + std::to_string(rank)}));
    }
  }
};

TEST_F(RecoveryTest, RegistriesComeAndGoAndLeaveNoKey) {
  RunRanks(-1, [&](int rank) {
    for (int life = 0; life < 2; ++life) {
      ASSERT_OK_AND_ASSIGN(const auto registry, Create(rank));
      ASSERT_OK(registry->Initialize({.tp = 2}));
      ExpectSum(*registry, registry->Find(kTensor), rank < 2 ? 3 : 7);
      const Report report = registry->Destroy();
      EXPECT_TRUE(report.clean() && report.forced.ok()) << report.ToString();
    }
  });
  EXPECT_TRUE(backing_->Keys().empty());
}

TEST_F(RecoveryTest, SurvivorsOfRankZeroMakeANewLayout) {
  RunRanks(0, [&](int rank) {
    ASSERT_OK_AND_ASSIGN(const auto registry, Create(rank));
    ASSERT_OK(registry->Initialize({.tp = 2}));
    ExpectSum(*registry, registry->Find("tp-dp"), 10);
    Kill(0, rank);

    const absl::Status roll = registry->RollCall();
    ASSERT_EQ(AbsentRanks(roll).ToVector(), std::vector{0}) << roll;
    EXPECT_TRUE(registry->Abort("a rank is lost").clean());
    ASSERT_OK(registry->Initialize({.tp = 3}, Members::Range(1, 3)));
    ExpectSum(*registry, registry->Find(kTensor), 9);
    const Report report = registry->Destroy();
    EXPECT_TRUE(report.clean() && report.forced.ok()) << report.ToString();
  });
  ExpectOnlyInboxOf(0);
}

TEST_F(RecoveryTest, SurvivorsAbortAndThenShrinkAGroup) {
  RunRanks(2, [&](int rank) {
    ASSERT_OK_AND_ASSIGN(const auto registry, Create(rank));
    ASSERT_OK_AND_ASSIGN(const Group all, registry->Default());
    ExpectSum(*registry, all, 10);
    Kill(2, rank);

    EXPECT_TRUE(registry->Abort("a rank is lost").clean());
    const absl::Status roll = registry->RollCall();
    ASSERT_EQ(AbsentRanks(roll).ToVector(), std::vector{2}) << roll;
    ExpectSum(*registry, registry->Shrink(all, AbsentRanks(roll)), 7);
    const Report report = registry->Destroy();
    EXPECT_TRUE(report.clean() && report.forced.ok()) << report.ToString();
  });
  ExpectOnlyInboxOf(2);
}

// Rank 3 stays away. Rank 0 hands the new layout's last result to rank 1, and dies before rank 2
// has it, so the two hold different views when they call the roll.
TEST_F(RecoveryTest, ALossAmidTheCommitDoesNotSplitTheSurvivors) {
  RunRanks(0, [&](int rank) {
    std::atomic<int> results = 0;
    std::atomic<int> fatal = -1;
    store_->before_set = [&](const std::string& value) {
      if (rank == 0 && Mentions(value, {"Initialize"}) && ++results == fatal) raise(SIGKILL);
    };
    ASSERT_OK_AND_ASSIGN(const auto registry, Create(rank, 3));
    if (rank != 3) {  // A rehearsal, to count the results that rank 0 hands out.
      ASSERT_OK(registry->Initialize({}, Members::Range(0, 3)));
      registry->Destroy();
    }
    const int rehearsed = results;
    Barrier("rehearsed", kRanks);
    ASSERT_OK(registry->Initialize({}));
    registry->Destroy();
    results = 0;
    fatal = rehearsed;
    if (rank == 3) return;

    EXPECT_EQ(registry->Initialize({}, Members::Range(0, 3)).ok(), rank == 1);
    registry->Abort();
    Barrier("failed", 2);
    EXPECT_EQ(AbsentRanks(registry->RollCall()).ToString(), "0");
    ASSERT_OK(registry->Initialize({}, Members::Range(1, 2)));
    ExpectSum(*registry, registry->Find(kData), 5);
  });
}

}  // namespace
}  // namespace cohort::test
