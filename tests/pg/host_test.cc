// What is particular to the host backend: MPI's blocking creation, its contexts, and its counts.
#include <sys/wait.h>
#include <unistd.h>

#include <future>

#include "tests/pg/fixture.h"
#include "tests/pg/mpi_objects.h"

namespace cohort::test {
namespace {

using Anywhere = RegistryTest;

class Host : public RegistryTest {
 protected:
  // A roll call lets every rank free what has been waiting for its peers.
  bool AllFreed() {
    for (int i = 0; i < 100; ++i) {
      EXPECT_OK(registry_->RollCall());
      const bool freed = LiveMpiObjects() == 0 && registry_->Inventory().items.empty();
      if (SumOverRanks(freed ? 0 : 1) == 0) return true;
    }
    return false;
  }
};

// Needs MPI_THREAD_MULTIPLE.
using HostThreads = Host;

TEST_F(HostThreads, NobodyEntersMpisCreationAfterARankHasLeft) {
  START(2, {.deadline = absl::Seconds(10)});
  // Rank 1 is aborted after it has voted, while the vote's result is on its way from rank 0.
  for (const int vote : {1, 2}) {
    const int64_t rounds = registry_->traffic().rounds;
    if (Rank() == 0) mpi_send_to_delay = vote;
    auto made = std::async([&] { return registry_->Initialize({.tp = 2}); });
    if (Rank() == 1) {
      EXPECT_TRUE(Eventually([&] { return registry_->traffic().rounds >= rounds + vote; }));
      absl::SleepFor(absl::Milliseconds(100));
      registry_->Abort();
    }
    made.wait();
    EXPECT_EQ(registry_->Abort().Count("thread", Report::kStranded), 0);
    ASSERT_EQ(SumOverRanks(mpi_creations_running), 0);
    Restart({.deadline = absl::Seconds(10)});
  }
}

TEST_F(HostThreads, SurvivorsOfALossInsideMpisCreationMakeNewGroups) {
  START(4, {.deadline = kShortDeadline});
  mpi_creations_frozen = Rank() == 3;
  mpi_creation_tag = 1;  // Open MPI holds up the later creations whose tags are higher.
  EXPECT_FALSE(registry_->Initialize({.tp = 2}).ok());
  EXPECT_EQ(registry_->Inventory().Count("thread", Report::kStranded), 1);
  Meet();
  mpi_creation_tag = 0;
  if (Rank() < 3) {
    const ScopedDeadline ample(absl::Minutes(1));  // The frozen call keeps a core busy.
    EXPECT_OK(registry_->Initialize({}, Members::Range(0, 3)));
    EXPECT_TRUE(AllSum());
    EXPECT_OK(registry_->Destroy().forced);
  }
  Meet();
  mpi_creation_tag = 1;
  mpi_creations_frozen = false;
  EXPECT_TRUE(
      Eventually([&] { return registry_->Inventory().Count("thread", Report::kStranded) == 0; }));
  mpi_creation_tag = 0;
}

TEST_F(Host, AnAbortFreesCommunicatorsOnWhichACallWasGivenUp) {
  START(3, {.sharing = Sharing::kAll});
  ForgetMpiObjects();
  for (const bool collective : {false, true}) {
    for (const int callers : {1, 2}) {
      ASSERT_OK(registry_->Initialize({}));
      const Group all = Find(kData);
      EXPECT_TRUE(Sums(all));
      if (int value = 1; Rank() < callers) {
        EXPECT_OK(all.SetCollectiveDeadline(absl::Milliseconds(20)));
        EXPECT_TRUE(Fails(collective ? all.AllReduce(&value, &value, 1, kInt32, kSum)
                                     : all.Receive(&value, 1, kInt32, 2),
                          {"DEADLINE_EXCEEDED"}));
      }
      Meet();
      registry_->Abort();
      EXPECT_TRUE(AllFreed()) << registry_->Inventory().ToString();
    }
  }
}

TEST_F(Host, ACollectiveThatARankJoinsTooLateIsWoundUp) {
  START(2, {.sharing = Sharing::kAll, .collective_deadline = absl::Milliseconds(50)});
  ForgetMpiObjects();
  ASSERT_OK(registry_->Initialize({}));
  std::vector<int> values(1 << 16, 1);
  for (const int turn : {0, 1}) {
    if (Rank() == turn) {
      EXPECT_FALSE(Find(kData).AllReduce(&values[0], &values[0], values.size(), kInt32, kSum).ok());
    }
    Meet();
  }
  registry_->Abort();
  EXPECT_TRUE(AllFreed()) << registry_->Inventory().ToString();
  EXPECT_EQ(values, std::vector<int>(1 << 16, 1));
}

TEST_F(Host, AnAbortListsWhatWaitsForOtherMembers) {
  START(2, {.sharing = Sharing::kAll});
  for (const bool gave_up : {false, true}) {
    ForgetMpiObjects();
    ASSERT_OK(registry_->Initialize({}));
    Meet();
    if (Rank() == 0) {
      if (gave_up) {
        EXPECT_OK(Find(kData).SetCollectiveDeadline(absl::Milliseconds(20)));
        EXPECT_FALSE(Find(kData).Barrier().ok());
      }
      const Report aborted = registry_->Abort();
      EXPECT_EQ(aborted.clean(), !gave_up);
      EXPECT_EQ(LiveMpiObjects(), 1);
      for (const Report& report : {aborted, registry_->Inventory()}) {
        EXPECT_EQ(report.Count("mpi-communicator", Report::kReleasing), gave_up ? 0 : 1);
        EXPECT_EQ(report.Count("mpi-request", Report::kStranded), gave_up ? 1 : 0);
      }
    }
    Meet();
    registry_->Abort();
    EXPECT_TRUE(AllFreed()) << registry_->Inventory().ToString();
  }
}

TEST_F(Host, CallsThatDifferFailOnEveryMemberAndWriteNothing) {
  START(3);
  ASSERT_OK_AND_ASSIGN(const Group made, registry_->Default());
  // Its errors are fatal, as MPI's are by default.
  ASSERT_OK_AND_ASSIGN(const Group borrowed, registry_->Borrow(Native(comm_), {0, 1, 2}, "theirs"));
  const std::vector<int> in(3 << 16, 1);
  std::vector<int> out(in.size(), 7);
  const bool odd = Rank() == 1;
  for (const Group& group : {made, borrowed}) {
    // The last three are evenly spaced, so that a plain sum would take the middle one for right.
    for (const auto counts :
         {std::array<size_t, 3>{8, 2, 8}, {2, 1 << 16, 2}, {4, 0, 4}, {2, 5, 8}}) {
      const size_t n = counts[Rank()];
      for (const absl::Status& status : {group.AllReduce(&in[0], &out[0], n, kInt32, kSum),
                                         group.AllGather(&in[0], &out[0], n, kInt32),
                                         group.ReduceScatter(&in[0], &out[0], n, kInt32, kSum),
                                         group.Broadcast(&out[0], n, kInt32, 1),
                                         group.Reduce(&in[0], &out[0], n, kInt32, kSum, 0),
                                         group.AllToAll(&in[0], &out[0], n, kInt32)}) {
        EXPECT_TRUE(Fails(status, {"INVALID_ARGUMENT", group.name(), "counts", "differ"}));
      }
    }
    const size_t ones[] = {1, 1, 1};
    const size_t expected[] = {odd ? 2U : 1U, 1, 1};
    EXPECT_TRUE(Fails(group.AllToAll(&in[0], ones, &out[0], expected, kInt32), {"counts to send"}));
    EXPECT_TRUE(Fails(group.AllGather(&in[0], &out[0], 1, odd ? kInt64 : kInt32), {"data types"}));
    EXPECT_TRUE(
        Fails(group.AllReduce(&in[0], &out[0], 1, kInt32, odd ? kMax : kSum), {"reductions"}));
    EXPECT_TRUE(Fails(group.Broadcast(&out[0], 1, kInt32, odd ? 1 : 0), {"roots"}));
    EXPECT_TRUE(
        Fails(odd ? group.Barrier() : group.Broadcast(&out[0], 1, kInt32, 0), {"collectives"}));
    EXPECT_EQ(out, std::vector<int>(in.size(), 7));
    EXPECT_TRUE(Sums(group));
  }
}

TEST_F(Host, AReceiveOfAnotherSizeFailsAndWritesNothing) {
  START(2);
  ASSERT_OK_AND_ASSIGN(const Group made, registry_->Default());
  ASSERT_OK_AND_ASSIGN(const Group borrowed, registry_->Borrow(Native(comm_), {0, 1}, "theirs"));
  for (const Group& group : {made, borrowed}) {
    for (const size_t sent : {0, 3, 9, 1 << 20}) {
      std::vector<int8_t> first(Rank() == 0 ? sent : 8, Rank() == 0 ? 1 : 7);
      int second = Rank() == 0 ? 5 : 0;
      const auto way = Rank() == 0 ? Transfer::kSend : Transfer::kReceive;
      const absl::Status status = group.Batch({{way, first.data(), first.size(), kInt8, 1 - Rank()},
                                               {way, &second, 1, kInt32, 1 - Rank()}});
      if (Rank() == 0) {
        EXPECT_OK(status);
        continue;
      }
      EXPECT_TRUE(
          Fails(status, {"INVALID_ARGUMENT", absl::StrCat("sent ", sent, " bytes"), "of 8"}));
      EXPECT_EQ(first, std::vector<int8_t>(8, 7));
      EXPECT_EQ(second, 5);
    }
  }
}

TEST_F(Anywhere, AForkedChildsCollectivesAreRefused) {
  START(2);
  ASSERT_OK(registry_->Initialize({.tp = 2}));
  const Group groups[] = {Find(kTensor), Find(kData)};  // Of two members, and of one.
  const pid_t child = fork();
  if (child == 0) {
    bool refused = true;
    for (const Group& group : groups) {
      for (const absl::Status& status :
           {group.Barrier(), group.Send(in(), 1, kInt8, group.size() - 1 - group.rank()),
            group.native().status()}) {
        refused &= static_cast<bool>(Fails(status, {"FAILED_PRECONDITION", "forked"}));
      }
    }
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(AllSum());
}

}  // namespace
}  // namespace cohort::test
