#include "tests/coordination/simulation.h"

#include "tests/coordination/changes.h"
#include "tests/support/matchers.h"

namespace cohort::test {
namespace {

TEST(Simulation, ThousandsOfScenariosKeepEveryPromise) {
  Outcome total;
  for (uint64_t seed = 1; seed <= 4000; ++seed) {
    const Outcome outcome = Simulate(Scenario::FromSeed(seed));
    EXPECT_EQ(outcome.violation, "") << "seed " << seed;
    total.verdicts += outcome.verdicts;
    total.views += outcome.views;
  }
  EXPECT_GT(total.verdicts, 1000);
  EXPECT_GT(total.views, 100);
}

TEST(Simulation, ASeedReplaysExactly) {
  const auto digest = [](uint64_t seed) { return Simulate(Scenario::FromSeed(seed)).digest; };
  for (uint64_t seed = 1; seed <= 50; ++seed) EXPECT_EQ(digest(seed), digest(seed));
  EXPECT_NE(digest(1), digest(2));
}

class Planted : public testing::TestWithParam<std::pair<PlantedBug, Check>> {};

TEST_P(Planted, TripsItsCheck) {
  const auto [bug, check] = GetParam();
  for (uint64_t seed = 1; seed < 20'000; ++seed) {
    if (Simulate(Scenario::FromSeed(seed), bug).violated == check) return;
  }
  FAIL() << "no scenario noticed it";
}
INSTANTIATE_TEST_SUITE_P(
    Bug, Planted,
    testing::Values(std::pair(PlantedBug::kClockStepsBack, Check::kEndsInTime),
                    std::pair(PlantedBug::kLooksNotTaken, Check::kNoLiveRankNamed),
                    std::pair(PlantedBug::kNoQuorum, Check::kOneView),
                    std::pair(PlantedBug::kRendezvousKept, Check::kNothingLeft),
                    std::pair(PlantedBug::kLooksNotTaken, Check::kPromise)));

TEST(Changes, ThousandsOfScenariosKeepEveryPromise) {
  Outcome total;
  for (uint64_t seed = 1; seed <= 3000; ++seed) {
    const Outcome outcome = SimulateChanges(Scenario::OfChanges(seed));
    EXPECT_EQ(outcome.violation, "") << "seed " << seed;
    total.verdicts += outcome.verdicts;
    total.views += outcome.views;
  }
  EXPECT_GT(total.verdicts, 2000);
  EXPECT_GT(total.views, 2000);
}

class PlantedInChanges : public Planted {};

TEST_P(PlantedInChanges, TripsItsCheck) {
  const auto [bug, check] = GetParam();
  for (uint64_t seed = 1; seed < 5000; ++seed) {
    if (SimulateChanges(Scenario::OfChanges(seed), bug).violated == check) return;
  }
  FAIL() << "no scenario noticed it";
}
INSTANTIATE_TEST_SUITE_P(Bug, PlantedInChanges,
                         testing::Values(std::pair(PlantedBug::kNoSummons, Check::kEndsInTime),
                                         std::pair(PlantedBug::kLooksNotTaken,
                                                   Check::kNoLiveRankNamed),
                                         std::pair(PlantedBug::kNoQuorum, Check::kOneView),
                                         std::pair(PlantedBug::kClockStepsBack, Check::kPromise)));

// A run of 8, as when a node goes.
Outcome LoseANode(int size) {
  Scenario scenario{.size = size,
                    .timeout = absl::Minutes(10),
                    .store_call = std::vector(size, absl::ZeroDuration()),
                    .promise = Scenario::kRecovery,
                    .spares = 8};
  for (int rank = 8; rank < 16; ++rank) {
    scenario.faults.push_back({Fault::kDie, rank, -1, Instant() + absl::Seconds(2)});
  }
  return SimulateChanges(scenario);
}

TEST(Changes, ALostNodeIsNamedInTimeAtACostThatHardlyGrowsWithTheJob) {
  const Outcome small = LoseANode(32);
  const Outcome large = LoseANode(1024);
  EXPECT_EQ(small.violation, "");
  EXPECT_EQ(large.violation, "");
  EXPECT_LT(large.most_messages, 3 * small.most_messages);
}

Scenario RollCallWithout(const std::vector<int>& lost, int size, int call_millis, int seconds) {
  Scenario scenario{.size = size,
                    .timeout = absl::Seconds(seconds),
                    .store_call = std::vector(size, absl::Milliseconds(call_millis)),
                    .starts_with_roll_call = true,
                    .promise = Scenario::kExactNames};
  for (const int rank : lost) scenario.faults.push_back({Fault::kDie, rank, 0});
  return scenario;
}

TEST(RollCall, TheBusiestRanksMessagesGrowWithTheTreesDepthAlone) {
  const Outcome small = Simulate(RollCallWithout({0, 17}, 64, 1, 4));
  const Outcome large = Simulate(RollCallWithout({0, 17}, 4096, 1, 4));
  EXPECT_EQ(small.violation, "");
  EXPECT_EQ(large.violation, "");
  EXPECT_LT(large.most_messages, 3 * small.most_messages);  // It is twice as deep.
}

TEST(RollCall, NamesAnyOneOrTwoOfEightAtFiftyMillisecondsACall) {
  for (int first = 0; first < 8; ++first) {
    for (int second = first; second < 8; ++second) {
      EXPECT_EQ(Simulate(RollCallWithout({first, second}, 8, 50, 6)).violation, "");
    }
  }
}

TEST(RollCall, OnAStoreThatIsTooSlowSaysSoAndNamesNobody) {
  Scenario scenario = RollCallWithout({7}, 8, 400, 5);
  scenario.promise = Scenario::kNothingMore;
  const Outcome outcome = Simulate(scenario);
  EXPECT_EQ(outcome.violation, "");
  EXPECT_EQ(outcome.verdicts, 0);
  EXPECT_TRUE(Mentions(outcome.first_error, {"names nobody", "the store is slow, at 400 ms"}));
}

TEST(Recovery, SurvivesASecondLossAtAnyOfItsPackets) {
  for (int packets = 0; packets < 120; ++packets) {
    for (const int second : {0, 1}) {
      const Scenario scenario{.size = 7,
                              .timeout = absl::Seconds(1),
                              .store_call = std::vector(7, absl::ZeroDuration()),
                              .recoveries = 4,
                              .faults = {{Fault::kDie, 4, 0}, {Fault::kDie, second, packets}},
                              .promise = Scenario::kRecovery};
      EXPECT_EQ(Simulate(scenario).violation, "") << scenario.ToString();
    }
  }
}

}  // namespace
}  // namespace cohort::test
