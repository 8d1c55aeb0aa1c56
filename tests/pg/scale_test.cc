// The bootstrap's cost and its roll call at sizes that no mpirun on one machine reaches: each rank
// is a thread, and its messages go through memory. The communicators are empty shells.
#include <atomic>
#include <iostream>
#include <mutex>

#include "absl/strings/str_format.h"
#include "pg/registry.h"
#include "tests/pg/in_memory.h"
#include "tests/support/matchers.h"

namespace cohort::internal {
namespace {

void OnEachRank(int size, absl::Duration deadline, const std::function<void(Registry&)>& body) {
  // A bootstrap that is not thread-safe saves a thread for each communicator.
  test::WithRegistries(size, {.deadline = deadline}, /*thread_safe=*/false, body);
}

// What the busiest rank spends on one Initialize and Destroy.
Registry::Traffic CostOfACycle(int size) {
  std::mutex mutex;
  Registry::Traffic most;
  OnEachRank(size, absl::Minutes(1), [&](Registry& registry) {
    const Registry::Traffic before = registry.traffic();
    EXPECT_OK(registry.Initialize({.tp = 2, .pp = 2, .ep = 2, .etp = 1}));
    EXPECT_OK(registry.Destroy().forced);
    const Registry::Traffic after = registry.traffic();
    const std::lock_guard lock(mutex);
    most = {std::max(most.rounds, after.rounds - before.rounds),
            std::max(most.messages, after.messages - before.messages),
            std::max(most.bytes, after.bytes - before.bytes)};
  });
  std::cout << absl::StrFormat("%d ranks: %d rounds, %d messages, %d bytes\n", size, most.rounds,
                               most.messages, most.bytes);
  return most;
}

TEST(Scale, TheBusiestRanksTrafficDoesNotGrowWithTheWorld) {
  const Registry::Traffic small = CostOfACycle(8);
  const Registry::Traffic medium = CostOfACycle(64);
  const Registry::Traffic large = CostOfACycle(256);
  EXPECT_EQ(small.rounds, large.rounds);
  // A parent and four children, each way, in each round; and a first vote that came early.
  EXPECT_LE(large.messages, 10 * large.rounds + 4);
  EXPECT_LT(large.bytes, medium.bytes * 3 / 2);
}

// Ranks 0 and 1 are the root and an inner node of the tree, and would lead the roll call.
TEST(Scale, ARollCallNamesTheAbsentAndNotThoseBelowThem) {
  const Members absent = *Members::Of({0, 1, 17, 39});
  OnEachRank(40, absl::Seconds(3), [&](Registry& registry) {
    if (absent.Contains(registry.info().rank)) return;
    EXPECT_EQ(AbsentRanks(registry.RollCall()).ToString(), "0-1, 17, 39");
  });
}

TEST(Scale, ARankThatIsLateForTheRollLearnsThatItWasCountedLost) {
  std::atomic<int> called = 0;
  const auto await = [&, until = absl::Now() + absl::Minutes(1)](int ranks) {
    while (called < ranks && absl::Now() < until) absl::SleepFor(absl::Milliseconds(10));
  };
  OnEachRank(4, absl::Seconds(2), [&](Registry& registry) {
    const bool late = registry.info().rank == 3;
    if (late) await(3);
    EXPECT_EQ(AbsentRanks(registry.RollCall()).ToString(), "3");
    ++called;
    await(4);
  });
}

}  // namespace
}  // namespace cohort::internal
