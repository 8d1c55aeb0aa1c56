// Faults that stay in their group, and what a registry tells of them.

#include <atomic>
#include <fstream>
#include <mutex>

#include "base/json.h"
#include "tests/pg/store/forked.h"

namespace cohort::test {
namespace {

constexpr absl::Duration kBrief = absl::Milliseconds(500);

// Ranks 0 and 1 are a sound replica. Each has a group across with a rank that never comes.
class Containment : public ForkedTest {
 protected:
  void Run(
      Options options, const std::function<void(Registry&)>& body,
      const std::function<void()>& meanwhile = [] {}) {
    RunRanks(4, {}, [&](int rank) {
      options.device = TakeGpu(rank);
      ASSERT_OK_AND_ASSIGN(const auto registry,
                           Registry::Create(StoreBootstrap(store_, rank, 4), options));
      ASSERT_OK(registry->Initialize({.tp = 2}));
      replica_ = *registry->Find(kTensor);
      across_ = *registry->Find(kData);
      ExpectSum(*registry, replica_, rank < 2 ? 3 : 7);
      ExpectSum(*registry, across_, rank % 2 == 0 ? 4 : 6);
      ASSERT_OK(across_.SetCollectiveDeadline(kBrief));
      Barrier("connected", 4);
      rank < 2 ? body(*registry) : meanwhile();
      Barrier("done", 4);
      const Report report = registry->Destroy();
      EXPECT_TRUE(report.clean()) << report.ToString();
      EXPECT_FALSE(report.forced.ok());
    });
  }

  static void AwaitStale(const Group& group) {
    while (!group.stale()) usleep(1000);
  }

  Group replica_;
  Group across_;
};

TEST_F(Containment, WithoutTheOptionATimeoutEndsEveryGroup) {
  Run({}, [&](Registry& registry) {
    EXPECT_FALSE(Number(registry).Sum(across_, 1).ok());
    AwaitStale(replica_);
  });
}

TEST_F(Containment, ATimeoutEndsItsOwnCommunicatorAlone) {
  Run({.contain_faults = true}, [&](Registry& registry) {
    Number number(registry);
    EXPECT_TRUE(Fails(number.Sum(across_, 1), {"was not done within"}));
    EXPECT_TRUE(across_.stale());
    EXPECT_EQ(number.Sum(replica_, 1).value_or(0), 2);
  });
}

TEST_F(Containment, TheCallerGoesOnWhileTheAbortedCommunicatorIsFreed) {
  if (!simulated()) GTEST_SKIP() << "it holds the simulator's abort up";
  Run({.contain_faults = true}, [&](Registry& registry) {
    Number number(registry);
    sim::SetFaults("call=ncclGroupEnd,nth=1,action=hang");
    EXPECT_FALSE(number.Sum(across_, 1).ok());
    EXPECT_EQ(registry.Inventory().Count("communicator", Report::kReleasing), 1);
    while (sim::FaultsFired() == 0) usleep(1000);
    sim::ReleaseHangs();
    EXPECT_EQ(number.Sum(replica_, 1).value_or(0), 2);
    const Report report = registry.AbortGroups({});
    EXPECT_TRUE(report.clean()) << report.ToString();
    EXPECT_EQ(report.Count("communicator", Report::kAborted), 1);
  });
}

TEST_F(Containment, WorkThatIsQueuedBehindItFailsToo) {
  Run({.contain_faults = true}, [&](Registry& registry) {
    Number number(registry);
    EXPECT_OK(number.QueueSum(across_));
    EXPECT_OK(number.QueueSum(replica_));
    EXPECT_TRUE(Fails(replica_.Synchronize(number.stream()), {"was not done within"}));
    AwaitStale(replica_);
    EXPECT_TRUE(across_.stale());
  });
}

TEST_F(Containment, ACallerThatHasNotLookedIsRefusedOnce) {
  Run({.contain_faults = true}, [&](Registry& registry) {
    Number number(registry);
    EXPECT_OK(number.QueueSum(across_));
    AwaitStale(across_);
    EXPECT_TRUE(Fails(number.QueueSum(replica_), {"nothing was queued", "was not done within"}));
    EXPECT_EQ(number.Sum(replica_, 1).value_or(0), 2);
  });
}

TEST_F(Containment, ACallerThatBeforeAbortHasToldIsNotRefusedWhileTheAbortGoesOn) {
  Options options = {.contain_faults = true};
  options.before_abort = [](const absl::Status&, absl::Span<const Group>) {};
  Run(options, [&](Registry& registry) {
    Number number(registry), other(registry);
    std::atomic<bool> aborting = false;
    ASSERT_OK(registry.AttachCallback({across_}, [&] {
      aborting = true;
      return absl::OkStatus();
    }));
    if (simulated()) sim::SetFaults("call=ncclCommAbort,action=delay:300");
    EXPECT_OK(number.QueueSum(across_));
    while (!aborting) usleep(1000);
    EXPECT_OK(other.QueueSum(replica_));
    EXPECT_OK(replica_.Synchronize(other.stream()));
    AwaitStale(across_);
  });
}

TEST_F(Containment, AbortGroupsFreesAStuckCollectiveAndSparesTheRest) {
  Run({}, [&](Registry& registry) {
    Number number(registry);
    ASSERT_OK(across_.SetCollectiveDeadline(absl::Hours(1)));
    EXPECT_OK(number.QueueSum(across_));
    const Report report = registry.AbortGroups({across_}, "enough");
    EXPECT_TRUE(report.clean()) << report.ToString();
    EXPECT_EQ(report.Count("communicator", Report::kAborted), 1);
    EXPECT_TRUE(Fails(across_.Barrier(), {"stale", "enough"}));
    EXPECT_EQ(number.Sum(replica_, 1).value_or(0), 2);
  });
}

TEST_F(Containment, TheHookHearsOfCallsAndFaultsAndEveryRankWritesItsDump) {
  const Folder folder;
  std::mutex mutex;
  std::vector<Event> events;
  const auto path = [&](int rank) {
    return folder.path() + "/new/dump." + std::to_string(rank) + ".json";
  };
  const auto await_dumps = [&] {
    for (int rank = 0; rank < 4; ++rank) {
      while (access(path(rank).c_str(), F_OK) != 0) usleep(1000);
    }
  };
  const absl::Time start = absl::Now();
  Options options = {.dump_folder = folder.path() + "/new"};
  options.on_event = [&](const Event& event) {
    const std::lock_guard lock(mutex);
    events.push_back(event);
  };
  const auto fail = [&](Registry& registry) {
    EXPECT_FALSE(registry.NewGroup({7}, {.name = "odd"}).ok());
    EXPECT_FALSE(Number(registry).Sum(across_, 1).ok());
    await_dumps();
    const std::lock_guard lock(mutex);
    ASSERT_EQ(events.size(), 4);
    EXPECT_EQ(events[0].name + events[1].name, "CreateInitialize");
    EXPECT_OK(events[1].cause);
    EXPECT_GT(events[1].elapsed, absl::ZeroDuration());
    EXPECT_EQ(events[2].name + events[2].group, "NewGroupodd");
    EXPECT_TRUE(Fails(events[2].cause, {"no rank 7"}));
    EXPECT_EQ(events[3].name, "fault");
    EXPECT_TRUE(Mentions(events[3].group, {"dp"}));
    EXPECT_TRUE(Fails(events[3].cause, {"was not done within"}));
    EXPECT_GT(events[3].time, start);
  };
  Run(options, fail, await_dumps);
  for (int rank = 0; rank < 4; ++rank) {
    EXPECT_EQ(internal::Json::parse(std::ifstream(path(rank)))["rank"], rank);
  }
}

}  // namespace
}  // namespace cohort::test
