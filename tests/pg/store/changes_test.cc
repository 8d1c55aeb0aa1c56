// Losses, spares, joins and leaves. The deadline is the default, so no case relies on a timeout.

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <numeric>
#include <set>

#include "absl/strings/numbers.h"
#include "tests/pg/store/forked.h"
#include "tests/support/pool.h"
#include "witness/witness.h"

namespace cohort::test {
namespace {

using Ranks = std::vector<int>;

constexpr char kSecret[] = "open sesame";
constexpr int kJudgedKills = 20;  // Enough for the leak gate's rule.

// One collective on every group. An error ends it.
absl::Status Step(const Registry& registry) {
  Number number(registry);
  const std::vector<Group> groups = registry.groups();
  if (groups.empty()) return absl::NotFoundError("there is no group");
  for (const Group& group : groups) {
    COHORT_ASSIGN_OR_RETURN(const int sum, number.Sum(group, registry.info().rank + 1));
    const Ranks ranks = group.ranks();
    EXPECT_EQ(sum, std::accumulate(ranks.begin(), ranks.end(), group.size())) << group.name();
  }
  return registry.Find(kTensor).status();
}

// Counts the communicators that a registry makes from now on. Its own must all have been used.
class Creations {
 public:
  explicit Creations(const Registry& registry) : registry_(registry) {}

  int count() const {
    const int made = std::ranges::count_if(Communicators(),
                                           [&](const auto& one) { return !before_.contains(one); });
    if (simulated()) {
      EXPECT_EQ(Calls() - calls_, made);
    }
    return made;
  }
  int kept() const { return static_cast<int>(Communicators().size()) - count(); }

 private:
  // The nanoseconds that it took to make tell a communicator from its successor.
  using Identities = std::set<std::pair<std::string, absl::Duration>>;

  Identities Communicators() const {
    Identities all;
    for (const Report::Item& item : registry_.Inventory().items) {
      if (item.kind == "communicator") all.emplace(item.name, item.made_in);
    }
    return all;
  }
  static int64_t Calls() { return simulated() ? sim::Calls("ncclCommInitRankConfig") : 0; }

  const Registry& registry_;
  const Identities before_ = Communicators();
  const int64_t calls_ = Calls();
};

// The witness's counts that grow from one sample to the next, by the leak gate's rule.
std::vector<std::string_view> Growing(const std::vector<witness::Snapshot>& samples) {
  std::vector<std::string_view> growing;
  for (const witness::ResourceInfo& info : witness::kResources) {
    if (info.cumulative || !samples[0][info.resource].ok()) continue;
    std::vector<int64_t> series;
    series.reserve(samples.size());
    for (const witness::Snapshot& sample : samples) series.push_back(*sample[info.resource]);
    if (witness::JudgeGrowth(series, info.rule).verdict != witness::Growth::kFlat) {
      growing.push_back(info.name);
    }
  }
  return growing;
}

int SlotsInUse() { return platform() == Platform::kGpu ? 0 : pool::SlotsInUse(); }

class Changes : public ForkedTest {
 protected:
  std::unique_ptr<Registry> Create(int rank, int size, Options options) const {
    options.device = TakeGpu(rank);
    auto registry = Registry::Create(StoreBootstrap(store_, rank, size), std::move(options));
    EXPECT_OK(registry);
    if (!registry.ok()) _exit(1);
    return *std::move(registry);
  }

  absl::StatusOr<std::unique_ptr<Registry>> Join(int device, Options options = {}) const {
    options.device = TakeGpu(device);
    if (options.secret.empty()) options.secret = kSecret;
    return Registry::Create(JoinBootstrap(store_), std::move(options));
  }

  void KillAfterAStep(const Registry& registry, int victim) const {
    EXPECT_OK(Step(registry));
    Barrier("stepped", static_cast<int>(registry.places().size()));
    if (registry.info().rank == victim) raise(SIGKILL);
  }

  // In a child, since the simulator would take this process's later children for this process.
  static void ExpectEmptyPool() {
    EXPECT_EQ(StatusOf(Spawn([] { EXPECT_EQ(SlotsInUse(), 0); })), 0);
  }

  static void ExpectCleanEnd(Registry& registry) {
    EXPECT_OK(Step(registry));
    const Report report = registry.Destroy();
    EXPECT_TRUE(report.clean()) << report.ToString();
    EXPECT_OK(report.forced);
  }
};

class Losses : public Changes {
 protected:
  // Ranks 0 to 2 make a layout and lose rank 1. The others stand by.
  absl::StatusOr<Registry::Change> ReplaceRankOne(Registry& registry) const {
    if (registry.info().rank >= 3) return registry.StandBy();
    COHORT_RETURN_IF_ERROR(registry.Initialize({}));
    KillAfterAStep(registry, 1);
    return registry.Recover();
  }
};

class Joins : public Changes {};

TEST_F(Losses, ASpareTakesThePlaceAndOnlyTheLostRanksCommunicatorsAreMadeAgain) {
  RunRanks(5, {1}, [&](int rank) {
    const auto registry = Create(rank, 5, {.spares = 1});
    LayoutConfig layout = {.pp = 2, .group_options = {{"dp", {.max_ctas = 4}}}};
    layout.embedding_ranks = [](const Ranks& pipeline) { return Ranks{pipeline.back()}; };
    int bereaved = 0;
    std::optional<Creations> creations;
    EXPECT_EQ(registry->Trace().find(R"(making \"spare\")") != std::string::npos, rank == 4);
    ExpectNoCommunicator();
    if (rank == 4) {
      EXPECT_TRUE(Fails(registry->Initialize(layout), {"no place", "StandBy"}));
      EXPECT_TRUE(Fails(registry->Default(), {"no place"}));
    } else {
      ASSERT_OK(registry->Initialize(layout));
      for (const Report::Item& item : registry->Inventory().items) {
        bereaved += item.kind == "communicator" && registry->Find(item.name)->members().Contains(1);
      }
      EXPECT_OK(Step(*registry));
      creations.emplace(*registry);
      KillAfterAStep(*registry, 1);
    }
    ASSERT_OK_AND_ASSIGN(const auto change, rank == 4 ? registry->StandBy() : registry->Recover());
    EXPECT_EQ(change.places, Ranks({0, 4, 2, 3}));
    EXPECT_EQ(change.place, rank == 4 ? 1 : rank);
    EXPECT_EQ(change.lost.ToVector(), Ranks({1}));
    EXPECT_EQ(change.entered.ToVector(), Ranks({4}));
    EXPECT_TRUE(change.spares.empty());
    EXPECT_TRUE(change.report.clean()) << change.report.ToString();
    if (rank != 4) {
      EXPECT_EQ(creations->count(), bereaved);
      EXPECT_GT(creations->kept(), 0);
    }
    EXPECT_EQ(registry->Find(kPipeline)->ranks(),
              *change.place % 2 ? Ranks({4, 3}) : Ranks({0, 2}));
    EXPECT_EQ(registry->Find("embedding").ok(), *change.place >= 2);
    EXPECT_TRUE(Fails(registry->mesh(), {"places()"}));
    EXPECT_EQ(registry->Default()->ranks(), change.places);
    ExpectCleanEnd(*registry);
    ASSERT_OK(registry->Initialize({.tp = 2}));
    ExpectCleanEnd(*registry);
  });
  ExpectEmptyPool();
}

TEST_F(Losses, ASpareThatCannotMakeACommunicatorIsNotCountedOn) {
  if (!simulated()) GTEST_SKIP() << "it injects a fault";
  RunRanks(5, {1}, [&](int rank) {
    if (rank == 3) {
      sim::SetFaults("call=ncclCommInitRankConfig,action=error:1");
      const Options options = {.device = TakeGpu(rank), .spares = 2};
      EXPECT_TRUE(Fails(Registry::Create(StoreBootstrap(store_, rank, 5), options), {"spare"}));
      return ExpectNoCommunicator();
    }
    const auto registry = Create(rank, 5, {.spares = 2});
    ASSERT_OK_AND_ASSIGN(const auto change, ReplaceRankOne(*registry));
    EXPECT_EQ(change.places, Ranks({0, 4, 2}));
    ExpectCleanEnd(*registry);
  });
}

TEST_F(Losses, ARecoveryWaitsForASpareThatIsStillLoadingNccl) {
  if (!simulated()) GTEST_SKIP() << "it injects a delay";
  RunRanks(4, {1}, [&](int rank) {
    if (rank == 3) sim::SetFaults("call=ncclCommInitRankConfig,nth=1,action=delay:2000");
    const auto registry = Create(rank, 4, {.spares = 1});
    ASSERT_OK_AND_ASSIGN(const auto change, ReplaceRankOne(*registry));
    EXPECT_EQ(change.places, Ranks({0, 3, 2}));
    ExpectCleanEnd(*registry);
  });
}

TEST_F(Losses, RanksThatWaitInAnyGroupAreLetGo) {
  for (const bool warm : {false, true}) {
    RunRanks(7, {0}, [&](int rank) {
      const auto registry = Create(rank, 7, {.warm = warm, .spares = 1});
      if (rank < 6) {
        ASSERT_OK(registry->Initialize({.tp = 2}));
        for (int step = 0; Step(*registry).ok(); ++step) {
          if (rank == 0 && step == 2) raise(SIGKILL);
        }
      }
      ASSERT_OK_AND_ASSIGN(const auto change, rank < 6 ? registry->Recover() : registry->StandBy());
      EXPECT_EQ(change.places, Ranks({6, 1, 2, 3, 4, 5}));
      EXPECT_TRUE(change.report.clean()) << change.report.ToString();
      ExpectCleanEnd(*registry);
    });
    ExpectEmptyPool();
  }
}

TEST_F(Losses, OnASlowStoreOnlyTheDeadRankIsNamed) {
  store_->latency = absl::Milliseconds(10);
  RunRanks(4, {1}, [&](int rank) {
    const auto registry = Create(rank, 4, {.spares = 1});
    ASSERT_OK_AND_ASSIGN(const auto change, ReplaceRankOne(*registry));
    EXPECT_EQ(change.places, Ranks({0, 3, 2}));
    EXPECT_EQ(change.lost.ToString(), "1");
    ExpectCleanEnd(*registry);
  });
}

TEST_F(Losses, WorkThatAPeerNeverJoinedIsNotKept) {
  RunRanks(4, {}, [&](int rank) {
    const auto registry = Create(rank, 4, {.watch_ranks = true});
    ASSERT_OK(registry->Initialize({.tp = 2}));
    EXPECT_OK(Step(*registry));
    Number stray(*registry);
    if (rank == 0) {
      EXPECT_OK(stray.QueueSum(*registry->Find(kTensor)));
    }
    Barrier("queued", 4);
    const Creations creations(*registry);
    ASSERT_OK(registry->Recover());
    EXPECT_EQ(creations.count(), rank < 2 ? 1 : 0);
    ExpectCleanEnd(*registry);
  });
}

TEST_F(Losses, WithoutASpareTheCallerGivesASmallerLayout) {
  RunRanks(6, {1}, [&](int rank) {
    const auto registry = Create(rank, 6, {.watch_ranks = true});
    ASSERT_OK(registry->Initialize({.tp = 2}));
    KillAfterAStep(*registry, 1);
    const absl::Status meeting = registry->NewGroup({0, 1, 2, 3, 4, 5}).status();
    EXPECT_TRUE(Fails(meeting, {"UNAVAILABLE", "Recover"}));
    const absl::Status same = registry->Recover().status();
    EXPECT_TRUE(Fails(same, {"5 ranks for 6 places", "smaller layout"}));
    EXPECT_EQ(AbsentRanks(same).ToString(), "1");
    EXPECT_TRUE(Fails(Step(*registry), {"Recover"}));
    EXPECT_TRUE(Fails(registry->Recover(LayoutConfig{.tp = 2}), {"dense-size"}));
    ASSERT_OK_AND_ASSIGN(const auto change, registry->Recover(LayoutConfig{.world = 4, .tp = 2}));
    EXPECT_EQ(change.places, Ranks({0, 4, 2, 3}));
    if (rank != 5) return ExpectCleanEnd(*registry);
    ExpectNoCommunicator();
    ASSERT_OK_AND_ASSIGN(const auto end, registry->StandBy());
    EXPECT_EQ(end.place, std::nullopt);
    EXPECT_TRUE(end.lost.empty());
  });
}

TEST_F(Losses, ASecondLossDuringARecoveryIsPartOfIt) {
  // In the vote on what is sound, and in the first on the new layout.
  for (const std::string moment : {"sound ", "latest view"}) {
    RunRanks(6, {2, 3}, [&](int rank) {
      std::atomic<bool> armed = false;
      store_->before_set = [&](const std::string& value) {
        if (armed && Mentions(value, {moment})) raise(SIGKILL);
      };
      const auto registry = Create(rank, 6, {.spares = 2});
      if (rank < 4) {
        ASSERT_OK(registry->Initialize({.tp = 2}));
        KillAfterAStep(*registry, 2);
        armed = rank == 3;
      }
      ASSERT_OK_AND_ASSIGN(const auto change, rank < 4 ? registry->Recover() : registry->StandBy());
      EXPECT_EQ(change.places, Ranks({0, 1, 4, 5}));
      if (rank < 4) {
        EXPECT_EQ(change.lost.ToString(), Members::Range(2, 2).ToString());
      }
      ExpectCleanEnd(*registry);
    });
    ASSERT_OK(store_->Delete("stepped"));
  }
}

TEST_F(Losses, ABusyRankIsNotNamedAndAFrozenOneIsToldWhenItWakes) {
  const auto run = [&](int rank) {
    const auto registry = Create(rank, 4, {.spares = 1});
    if (rank < 3) {
      ASSERT_OK(registry->Initialize({}));
      if (rank == 1) sleep(2);
      EXPECT_OK(Step(*registry));
      Barrier("stepped", 3);
    }
    if (rank == 1) {
      raise(SIGSTOP);
      const absl::Status late = registry->Recover().status();
      EXPECT_TRUE(Fails(late, {"counted rank 1 as lost"}));
      EXPECT_TRUE(Fails(registry->Initialize({}), {}));
      EXPECT_TRUE(registry->Destroy().clean());
      return Barrier("told", 4);
    }
    if (rank < 3) {
      EXPECT_FALSE(Step(*registry).ok());
    }
    ASSERT_OK(rank < 3 ? registry->Recover() : registry->StandBy());
    Barrier("recovered", 3);
    Barrier("told", 4);
    EXPECT_FALSE(registry->Admit()->rebuilt);
    ExpectCleanEnd(*registry);
  };
  pid_t ranks[4];
  for (int rank = 0; rank < 4; ++rank) ranks[rank] = Spawn([&] { run(rank); });
  Await("recovered", 3);
  kill(ranks[1], SIGCONT);
  for (const pid_t rank : ranks) EXPECT_EQ(StatusOf(rank), 0);
}

TEST_F(Losses, AMinorityDoesNotGoOnUnlessItIsToldTo) {
  RunRanks(3, {0, 1}, [&](int rank) {
    const auto registry = Create(rank, 3, {.watch_ranks = true});
    ASSERT_OK(registry->Initialize({}));
    KillAfterAStep(*registry, rank < 2 ? rank : -1);
    EXPECT_TRUE(Fails(registry->Recover(LayoutConfig()), {"no majority"}));
    EXPECT_TRUE(registry->Destroy().clean());
    ASSERT_OK(registry->Initialize({}, Members::Range(2, 1)));
    ExpectCleanEnd(*registry);
  });
}

TEST_F(Losses, WithoutWatchingRecoverCallsTheRoll) {
  RunRanks(4, {0}, [&](int rank) {
    const auto registry = Create(rank, 4, {});
    EXPECT_TRUE(Fails(registry->Admit(), {"watch_ranks"}));
    ASSERT_OK(registry->Initialize({}));
    KillAfterAStep(*registry, 0);
    const ScopedDeadline deadline(absl::Seconds(5));
    ASSERT_OK_AND_ASSIGN(const auto change, registry->Recover(LayoutConfig()));
    EXPECT_EQ(change.places, Ranks({3, 1, 2}));
    EXPECT_EQ(change.lost.ToString(), "0");
    EXPECT_GT(change.report.Count("communicator", Report::kAborted), 0);
    ExpectCleanEnd(*registry);
  });
}

TEST_F(Joins, AJobGrowsAndShrinksInGoodOrderAndLeavesNoKey) {
  RunRanks(4, {}, [&](int index) {
    std::unique_ptr<Registry> registry;
    Registry::Change change;
    if (index < 2) {
      registry = Create(index, 2, {.secret = kSecret});
      ASSERT_OK(registry->Initialize({.tp = 2}));
      const Group tensor = *registry->Find(kTensor);
      while (change.spares.size() < 2) {
        ASSERT_OK_AND_ASSIGN(change, registry->Admit());
        usleep(10'000);
      }
      ExpectSum(*registry, tensor, 3);  // Spares have changed nothing.
      ASSERT_OK_AND_ASSIGN(change, registry->Admit(LayoutConfig{.tp = 2}));
      EXPECT_OK(change.report.forced);
    } else {
      ASSERT_OK_AND_ASSIGN(registry, Join(index));
      ASSERT_OK_AND_ASSIGN(change, registry->StandBy());
    }
    EXPECT_EQ(change.places, Ranks({0, 1, 2, 3}));
    EXPECT_OK(Step(*registry));
    ExpectSum(*registry, registry->NewGroup({0, 1, 2, 3}), 10);
    if (registry->info().rank == 0) {
      ASSERT_OK_AND_ASSIGN(const Report report, registry->Leave());
      EXPECT_OK(report.forced);
      ExpectNoCommunicator();
      EXPECT_TRUE(Fails(registry->NewGroup({0, 1}), {"has left"}));
      return;
    }
    EXPECT_TRUE(Fails(registry->Admit(), {"3 ranks for 4 places, without rank 0"}));
    EXPECT_OK(registry->Find(kTensor));
    ASSERT_OK_AND_ASSIGN(change, registry->Admit(LayoutConfig()));
    EXPECT_EQ(change.places, Ranks({3, 1, 2}));
    EXPECT_EQ(change.left.ToVector(), Ranks({0}));
    EXPECT_TRUE(change.lost.empty());
    EXPECT_OK(change.report.forced);
    ExpectCleanEnd(*registry);
  });
  for (const auto& [key, value] : backing_->Keys()) ADD_FAILURE() << key << " is left";
}

TEST_F(Joins, AProcessThatDoesNotFitIsToldWhyAndHarmsNobody) {
  RunRanks(3, {}, [&](int index) {
    if (index == 2) {
      EXPECT_TRUE(Fails(Join(2, {.secret = "guess"}), {"PERMISSION_DENIED", "secret"}));
      EXPECT_TRUE(Fails(Join(2, {.keep_idle = 3}), {"keep_idle is 0 on rank 0 but 3"}));
      EXPECT_TRUE(Fails(Join(1), {"would share GPU 1 with rank 1"}));
      EXPECT_TRUE(Fails(Registry::Create(JoinBootstrap(store_)), {"secret"}));
      const ScopedDeadline deadline(absl::Milliseconds(100));
      EXPECT_TRUE(Fails(Registry::Create(JoinBootstrap(store_, "other"), {.secret = kSecret}),
                        {"no job", "\"other\""}));
      ASSERT_OK(store_->Add("refused", 1));
      return;
    }
    store_->before_set = [](const std::string& value) { EXPECT_FALSE(Mentions(value, {kSecret})); };
    const auto registry = Create(index, 2, {.secret = kSecret});
    ASSERT_OK(registry->Initialize({}));
    const Group data = *registry->Find(kData);
    for (Number done(*registry); *done.Sum(data, *store_->Add("refused", 0) > 0) == 0;) {
      ASSERT_OK_AND_ASSIGN(const auto change, registry->Admit());
      EXPECT_FALSE(change.rebuilt);
      EXPECT_TRUE(change.spares.empty());
      usleep(10'000);
    }
    ExpectCleanEnd(*registry);
  });
}

TEST_F(Losses, ADescriptorThatEachKillLeftWouldShow) {
  RunRanks(1, {}, [](int) {
    const witness::Witness witness;
    std::vector<witness::Snapshot> samples;
    samples.reserve(kJudgedKills);
    while (samples.size() < kJudgedKills && dup(1) >= 0) samples.push_back(witness.Take());
    EXPECT_EQ(Growing(samples), std::vector<std::string_view>({"descriptors"}));
  });
}

// COHORT_TEST_KILLS sets how often. The process in the last place is killed and started again.
TEST_F(Losses, KillsAndRejoinsLeaveTheSurvivorsFlat) {
  int kills = simulated() ? 3 : kJudgedKills;
  if (const char* asked = std::getenv("COHORT_TEST_KILLS")) {
    ASSERT_TRUE(absl::SimpleAtoi(asked, &kills) && kills >= 2);
  }
  const auto survive = [&](int rank) {
    TakeGpu(rank);
    const witness::Witness witness;
    std::vector<witness::Snapshot> samples;
    samples.reserve(kills);
    const auto registry = Create(rank, 4, {.secret = kSecret});
    ASSERT_OK(registry->Initialize({.tp = 2}));
    std::optional<std::tuple<std::map<std::string, int64_t>, int, size_t, int64_t>> first;
    for (int round = 1; round <= kills; ++round) {
      EXPECT_OK(Step(*registry));
      Barrier("ready", 4 * round);
      if (rank == 3) raise(SIGKILL);
      EXPECT_FALSE(Step(*registry).ok());
      absl::StatusOr<Registry::Change> change;
      while (absl::IsFailedPrecondition((change = registry->Admit()).status())) usleep(10'000);
      ASSERT_OK(change);
      EXPECT_EQ(change->places, Ranks({0, 1, 2, 3 + round}));
      EXPECT_TRUE(change->report.clean()) << change->report.ToString();
      EXPECT_OK(Step(*registry));
      Barrier("recovered", 4 * round);
      const witness::Snapshot& counts = samples.emplace_back(witness.Take());
      EXPECT_EQ(SlotsInUse() > 0, platform() != Platform::kGpu);
      // Real NCCL starts threads that it keeps, so there the growth rule judges them.
      const std::tuple now(simulated() ? sim::LiveObjects() : std::map<std::string, int64_t>(),
                           SlotsInUse(), registry->Inventory().items.size(),
                           simulated() ? *counts[witness::Resource::kThreads] : 0);
      if (!first) first = now;
      EXPECT_EQ(now, *first) << "after kill " << round;
      Barrier("counted", 4 * round);
    }
    if (kills >= kJudgedKills) {
      EXPECT_EQ(Growing(samples), std::vector<std::string_view>());
    }
    // The flight recorder fills up with failed communicators, to its bound. The roster keeps a few
    // dozen bytes for each rank that has been.
    if (simulated()) {
      const auto heap = [&](int kill) { return *samples[kill - 1][witness::Resource::kHeapBytes]; };
      EXPECT_LT(heap(kills) - heap(2), 16'000 + std::min(2'500 * kills, 64'000) + 100 * kills);
    }
    ExpectCleanEnd(*registry);
  };
  pid_t ranks[4];
  for (int rank = 0; rank < 4; ++rank) ranks[rank] = Spawn([&] { survive(rank); });
  for (int round = 1; round <= kills; ++round) {
    ASSERT_EQ(StatusOf(ranks[3]), SIGKILL);
    ranks[3] = Spawn([&] {
      ASSERT_OK_AND_ASSIGN(const auto registry, Join(3));
      ASSERT_OK(registry->StandBy());
      EXPECT_OK(Step(*registry));
      Barrier("recovered", 4 * round);
      Barrier("counted", 4 * round);
      if (round == kills) return ExpectCleanEnd(*registry);
      EXPECT_OK(Step(*registry));
      Barrier("ready", 4 * (round + 1));
      raise(SIGKILL);
    });
  }
  for (const pid_t rank : ranks) EXPECT_EQ(StatusOf(rank), 0);
  ExpectEmptyPool();
}

}  // namespace
}  // namespace cohort::test
