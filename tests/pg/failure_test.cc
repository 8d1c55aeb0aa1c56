// Deadlines, agreement, abort and recovery.
#include <atomic>
#include <fstream>
#include <future>
#include <random>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "tests/pg/fixture.h"

namespace cohort::test {
namespace {

using Anywhere = RegistryTest;
using Simulated = RegistryTest;
using OnNccl = RegistryTest;
using Threads = RegistryTest;

// Every communicator is gone, though NCCL or MPI may have kept what they cannot give back.
testing::AssertionResult HoldsNoCommunicator(const Registry& registry) {
  const Report held = registry.Inventory();
  for (const Report::Item& item : held.items) {
    if (item.kind != "nccl-bootstrap" && !item.kind.starts_with("mpi-")) {
      return testing::AssertionFailure() << held.ToString();
    }
  }
  return testing::AssertionResult(platform() != Platform::kSimulator ||
                                  sim::LiveCommunicators() == 0);
}

TEST_F(Anywhere, RanksThatDisagreeOnTheLayoutAllFailFirst) {
  START(4);
  const int64_t ids = simulated() ? sim::Calls("ncclGetUniqueId") : 0;
  const LayoutConfig layout = Rank() == 3 ? LayoutConfig{.tp = 4} : LayoutConfig{.tp = 2, .pp = 2};
  EXPECT_TRUE(
      Fails(registry_->Initialize(layout),
            {"INVALID_ARGUMENT", "tp is 2 on ranks 0-2 but 4 on rank 3", "pp is 1 on rank 3"}));
  EXPECT_EQ(simulated() ? sim::Calls("ncclGetUniqueId") : 0, ids);
  EXPECT_TRUE(Fails(Registry::Create(MpiBootstrap(comm_), {.lazy = Rank() == 0}),
                    {"lazy is off on ranks 1-3 but on on rank 0"}));
  EXPECT_TRUE(Fails(registry_->NewGroup({0, 1, 2, 3}, {.lane = Rank() == 1 ? "a" : ""}),
                    {"lane is a on rank 1"}));
}

TEST_F(OnNccl, SettingsThatMustMatchAreCompared) {
  START(2, {.sharing = Sharing::kAll});
  if (Rank() == 1) setenv("NCCL_CUMEM_ENABLE", "0", 1);
  EXPECT_TRUE(
      Fails(registry_->Initialize({}), {"NCCL_CUMEM_ENABLE is 0 on rank 1 but unset on rank 0"}));
  unsetenv("NCCL_CUMEM_ENABLE");
  if (Rank() == 1) setenv("NCCL_DEBUG", "NONE", 1);
  EXPECT_OK(registry_->Initialize({}));
  unsetenv("NCCL_DEBUG");
}

TEST_F(Simulated, SettingsInNcclsFilesCountToo) {
  const std::string path = absl::StrCat(testing::TempDir(), "/nccl.conf.", Rank());
  std::ofstream(path) << "#NCCL_PROTO=LL" << Rank()
                      << "\nNCCL_NVLS_ENABLE=0\nNCCL_ALGO=" << (Rank() == 0 ? "Tree" : "Ring")
                      << "\nNCCL_BUFFSIZE=65536";
  setenv("NCCL_CONF_FILE", path.c_str(), 1);
  const absl::Cleanup restore = [] {
    for (const char* name : {"NCCL_CONF_FILE", "NCCL_ALGO", "NCCL_BUFFSIZE"}) unsetenv(name);
  };
  START(2, {.sharing = Sharing::kAll});
  EXPECT_TRUE(Fails(registry_->info().nvls, {"NCCL_NVLS_ENABLE=0"}));
  EXPECT_TRUE(Fails(registry_->Initialize({}), {"NCCL_ALGO is Ring on rank 1 but Tree on rank 0"}));
  EXPECT_CLEAN(registry_->Destroy());
  if (Rank() == 1) setenv("NCCL_ALGO", "Tree", 1);
  // As NCCL does on a rank that has made a communicator before its peers.
  if (Rank() == 0) setenv("NCCL_BUFFSIZE", "65536", 1);
  EXPECT_OK(registry_->Initialize({}));
}

TEST_F(Simulated, ChangingTheEnvironmentNeedsNoCacheWhichMayStandInNcclsFile) {
  const std::string path = absl::StrCat(testing::TempDir(), "/nccl.conf.", Rank());
  setenv("NCCL_CONF_FILE", path.c_str(), 1);
  const absl::Cleanup restore = [] { unsetenv("NCCL_CONF_FILE"); };
  const auto create = [&](const char* uncached, Backend backend) {
    std::ofstream(path) << "NCCL_NO_CACHE=" << uncached << '\n';
    Options options = {.backend = backend};
    options.nvls.change_environment = true;
    return Registry::Create(MpiBootstrap(MPI_COMM_WORLD), options).status();
  };
  EXPECT_OK(create("NCCL_ALGO,NCCL_NVLS_ENABLE", Backend::kNccl));
  EXPECT_TRUE(Fails(create(Rank() == 1 ? "NCCL_ALGO" : "ALL", Backend::kNccl),
                    {"rank 1", "NCCL_NO_CACHE=NCCL_NVLS_ENABLE"}));
  EXPECT_OK(create("", Backend::kHost));
}

TEST_F(Anywhere, RanksInDifferentCallsAreToldSoLongBeforeTheDeadline) {
  START(4, {.sharing = Sharing::kAll});
  EXPECT_TRUE(
      Fails(Rank() == 2 ? registry_->NewGroup({0, 1, 2, 3}).status() : registry_->Initialize({}),
            {"the call is Initialize on ranks 0-1, 3 but NewGroup on rank 2"}));
  for (const int odd_one : {0, 3}) {
    ASSERT_OK(registry_->Initialize({}));
    if (Rank() == odd_one) {
      EXPECT_TRUE(Fails(registry_->Destroy().forced, {"ranks disagree", "Destroy", "WarmUp"}));
    } else {
      EXPECT_TRUE(Fails(registry_->WarmUp(), {"ranks disagree", "Destroy", "WarmUp"}));
      EXPECT_TRUE(Fails(registry_->Destroy().forced, {"ranks disagree"}));
    }
    EXPECT_TRUE(HoldsNoCommunicator(*registry_));
    Meet();
  }
}

TEST_F(Anywhere, ARankThatNeverJoinsIsNamedAndTheNextCallWorks) {
  START(4, {.sharing = Sharing::kAll, .deadline = kShortDeadline});
  for (const int absent : {0, 3}) {
    if (Rank() != absent) {
      const absl::Status status = registry_->Initialize({});
      EXPECT_TRUE(
          Fails(status, {"DEADLINE_EXCEEDED", absl::StrCat("rank ", absent, " did not arrive")}));
      EXPECT_EQ(AbsentRanks(status), Members::Range(absent, 1));
    }
    Meet();
    ASSERT_OK(registry_->Initialize({}));
    EXPECT_TRUE(Sums(Find(kData)));
    EXPECT_CLEAN(registry_->Destroy());
    Meet();
  }
}

// The news of its leaving passes only through ranks that come later, some after those behind them.
TEST_F(Anywhere, ACallThatOneRankEnteredAndAbortedDoesNotFailTheNext) {
  START(4, {.sharing = Sharing::kAll, .deadline = absl::Seconds(10)});
  for (const bool replay : {false, true}) {
    ASSERT_OK(registry_->Initialize({}));
    if (Rank() == 3) {
      const int64_t rounds = registry_->traffic().rounds;
      auto waiting = std::async(
          [&] { return replay ? Find(kData).AgreeOnReplay(99).status() : registry_->WarmUp(); });
      EXPECT_TRUE(Eventually([&] { return registry_->traffic().rounds > rounds; }));
      registry_->Abort();
      EXPECT_FALSE(waiting.get().ok());
    }
    Meet();
    registry_->Abort();
    ASSERT_OK(registry_->Initialize({}));
    ASSERT_OK_AND_ASSIGN(const std::optional<int64_t> size, Find(kData).AgreeOnReplay(Rank()));
    EXPECT_EQ(size, 3);
    EXPECT_CLEAN(registry_->Destroy());
  }
}

TEST_F(Anywhere, CreateWorksAgainAfterARankStayedAwayFromOne) {
  START(3);
  int token = 0;
  if (Rank() == 2) {
    for (const int other : {0, 1}) MPI_Recv(&token, 1, MPI_INT, other, 0, comm_, MPI_STATUS_IGNORE);
  } else {
    EXPECT_TRUE(Fails(Registry::Create(MpiBootstrap(comm_), {.deadline = absl::Milliseconds(100)}),
                      {"timed out duplicating"}));
    MPI_Send(&token, 1, MPI_INT, 2, 0, comm_);
  }

  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_OK(Registry::Create(MpiBootstrap(comm_), {.deadline = absl::Minutes(1)}));
  }
}

TEST_F(Simulated, AFailureInAnyCreationRollsBackOnAll) {
  START(4);
  for (int k = 1; k <= 5; ++k) {
    sim::SetFaults(absl::StrCat("call=ncclCommInitRankConfig,ranks=2,nth=", k, ",action=error:2"));
    EXPECT_TRUE(
        Fails(registry_->Initialize(TwoByTwo()), {"failed on rank 2", "ncclCommInitRankConfig"}));
    EXPECT_TRUE(HoldsNoCommunicator(*registry_));
    sim::SetFaults("");
    ASSERT_OK(registry_->Initialize(TwoByTwo()));
    EXPECT_TRUE(AllSum());
    EXPECT_OK(registry_->Destroy().forced);
  }
}

TEST_F(Simulated, AThreadThatNeverReturnsIsReportedAsStranded) {
  START(2, {.sharing = Sharing::kAll, .deadline = kShortDeadline});
  ASSERT_OK(registry_->Initialize({}));
  sim::SetFaults("call=ncclCommFinalize,ranks=1,action=hang");
  const Report report = registry_->Destroy();
  EXPECT_TRUE(Fails(report.forced, {"DEADLINE_EXCEEDED", "finalizing"}));
  if (Rank() == 1) {
    EXPECT_FALSE(report.clean());
    EXPECT_EQ(report.Count("communicator", Report::kStranded), 1);
    EXPECT_EQ(report.Count("thread", Report::kStranded), 1);
    EXPECT_EQ(sim::LiveCommunicators(), 1);
  }
  sim::ReleaseHangs();
  EXPECT_TRUE(Eventually([&] { return registry_->Inventory().items.empty(); }));
}

TEST_F(Simulated, AReleaseThatFailsIsNeverCalledClean) {
  START(2);
  ASSERT_OK(registry_->Initialize({.tp = 2}));
  ASSERT_OK_AND_ASSIGN(const Stream own, Find(kTensor).stream());
  sim::SetFaults("call=cuStreamDestroy,action=error:1");
  sim::StartLog();
  const Report report = registry_->Destroy();
  sim::SetFaults("");
  EXPECT_TRUE(Fails(report.error, {"releasing stream", "cuStreamDestroy"}));
  EXPECT_EQ(report.Count("stream", Report::kStranded), 1);
  EXPECT_EQ(report.Count("communicator", Report::kReleased), 2);
  EXPECT_FALSE(registry_->Inventory().clean());
  EXPECT_OK(COHORT_CU(driver(), cuStreamDestroy, own));
  // All communicators were finalized before any was destroyed.
  std::string order;
  for (const sim::Call& call : sim::StopLog()) {
    if (call.function == "ncclCommFinalize") order += 'F';
    if (call.function == "ncclCommDestroy") order += 'D';
  }
  EXPECT_EQ(order, "FFDD");
}

TEST_F(Simulated, AbortWorksEvenIfNcclRefusesAGroup) {
  START(2);
  ASSERT_OK(registry_->Initialize({.tp = 2}));
  Meet();
  sim::SetFaults("call=ncclGroupStart,action=error:3");
  EXPECT_TRUE(registry_->Abort().clean());
  EXPECT_GT(sim::FaultsFired(), 0);
  EXPECT_EQ(sim::LiveCommunicators(), 0);
}

TEST_F(Simulated, ARegistryGivesBackItsDevicesContext) {
  START(1);
  const auto references = [] {
    return sim::Calls("cuDevicePrimaryCtxRetain") - sim::Calls("cuDevicePrimaryCtxRelease");
  };
  const int64_t before = references();
  std::unique_ptr<Registry> another = NewRegistry();
  EXPECT_GT(references(), before);
  another.reset();
  EXPECT_EQ(references(), before);
}

TEST_F(OnNccl, AbortEndsCrossedTransfersWhicheverGroupCameFirst) {
  START(3);
  for (const bool a_first : {true, false}) {
    Group a;
    Group b;
    for (const bool make_a : {a_first, !a_first}) {
      if (Rank() == (make_a ? 2 : 0)) continue;
      ASSERT_OK_AND_ASSIGN((make_a ? a : b), registry_->NewGroup({make_a ? 0 : 2, 1}));
    }
    for (const Group& pair : {a, b}) {
      if (pair.stale()) continue;
      const int peer = 1 - pair.rank();
      EXPECT_OK(pair.Batch(
          {{Transfer::kSend, in(), 1, kInt8, peer}, {Transfer::kReceive, out(), 1, kInt8, peer}},
          stream()));
    }
    EXPECT_OK(COHORT_CU(driver(), cuStreamSynchronize, stream()));
    if (Rank() == 1) {
      EXPECT_OK(a.Receive(out(), 1, kInt8, 0, stream()));
      EXPECT_OK(b.Send(in(), kBufferBytes, kInt8, 1, stream()));
      EXPECT_EQ(driver().cuStreamQuery(stream()), CUDA_ERROR_NOT_READY);
    }
    Meet();
    const Report report = registry_->Abort();
    EXPECT_TRUE(report.clean()) << report.ToString();
    EXPECT_EQ(report.Count("communicator", Report::kAborted), Rank() == 1 ? 2 : 1);
    EXPECT_OK(COHORT_CU(driver(), cuStreamSynchronize, stream()));
    Meet();
  }
}

TEST_F(OnNccl, APeerHasGoneAndAGraphIsAlive) {
  START(2, {.sharing = Sharing::kAll, .deadline = kShortDeadline, .connect = true});
  ASSERT_OK(registry_->Initialize({.tp = 2}));
  const Group tp = Find(kTensor);
  const Captured captured =
      Capture([&] { EXPECT_OK(tp.AllReduce(in(), out(), 1, kInt8, kSum, stream())); });
  ASSERT_OK(registry_->AttachGraph({tp}, captured.graph, captured.executable));
  if (Rank() == 0) {
    const Report report = registry_->Destroy();
    EXPECT_TRUE(Fails(report.forced, {"rank 1 did not arrive"}));
    EXPECT_TRUE(report.clean()) << report.ToString();
    EXPECT_EQ(report.items[0].kind, "graph");
    EXPECT_EQ(report.Count("communicator", Report::kAborted), 1);
  }
  Meet();
}

TEST_F(Anywhere, APeersAbortTurnsDestroyIntoAnAbortAtOnce) {
  START(4, {.sharing = Sharing::kAll});
  ASSERT_OK(registry_->Initialize({}));
  ASSERT_OK_AND_ASSIGN(const Group world, registry_->Default());
  Meet();
  const Report report = Rank() == 2 ? registry_->Abort("the loss is NaN") : registry_->Destroy();
  EXPECT_TRUE(Fails(report.forced, {"ABORTED", "rank 2, the loss is NaN"}));
  EXPECT_TRUE(report.clean()) << report.ToString();
  EXPECT_EQ(world.stale(), Rank() == 2);
  ASSERT_OK(registry_->Initialize({}));
  EXPECT_TRUE(Sums(Find(kData)));
}

TEST_F(Anywhere, ADefaultGroupThatOneRankAbortedIsMadeAgainByAll) {
  START(3, {.sharing = Sharing::kAll, .deadline = absl::Seconds(10)});
  ASSERT_OK_AND_ASSIGN(const Group old, registry_->Default());
  Meet();
  if (Rank() == 2) registry_->Abort();
  ASSERT_OK(registry_->Initialize({}));
  ASSERT_EQ(SumOverRanks(old.stale()), 3);
  ASSERT_OK_AND_ASSIGN(const Group world, registry_->Default());
  EXPECT_TRUE(Sums(world));
}

TEST_F(Anywhere, TheDefaultGroupOfSomeRanksIsNotTakenForThatOfAll) {
  START(3, {.sharing = Sharing::kAll, .deadline = absl::Seconds(10)});
  Group pair;
  if (Rank() < 2) {
    ASSERT_OK(registry_->Initialize({}, Members::Range(0, 2)));
    ASSERT_OK_AND_ASSIGN(pair, registry_->Default());
    EXPECT_CLEAN(registry_->Destroy());
  }
  ASSERT_OK(registry_->Initialize({}));
  ASSERT_OK_AND_ASSIGN(const Group world, registry_->Default());
  ASSERT_EQ(world.size(), 3);
  EXPECT_TRUE(Sums(world));
  EXPECT_TRUE(Rank() == 2 || Sums(pair));
}

TEST_F(Anywhere, CallsOverALayoutThatOneRankAbortedFailAtOnce) {
  START(3, {.sharing = Sharing::kAll, .deadline = absl::Seconds(10), .lazy = true});
  ASSERT_OK(registry_->Initialize({}));
  Meet();
  if (Rank() == 2) registry_->Abort();
  for (const absl::Status& status :
       {registry_->WarmUp(), registry_->Suspend(Registry::kReleaseCommunicators).status(),
        registry_->Resume()}) {
    EXPECT_TRUE(Fails(status, {"the live layout", "aborted) on rank 2"}));
  }
}

TEST_F(Simulated, SurvivorsShrinkAndOnlyEverAbortTheParent) {
  START(3);
  ASSERT_OK_AND_ASSIGN(const Group parent, registry_->NewGroup({0, 1, 2}, {.name = "parent"}));
  EXPECT_TRUE(Sums(parent));
  Meet();
  if (Rank() == 2) {
    registry_->Abort();
    return;
  }
  sim::StartLog();
  ASSERT_OK_AND_ASSIGN(const Group shrunk, registry_->Shrink(parent, Members::Range(2, 1)));
  std::vector<std::string> endings;
  for (const sim::Call& call : sim::StopLog()) {
    if (call.function == "ncclCommAbort" || call.function == "ncclCommFinalize" ||
        call.function == "ncclCommDestroy") {
      endings.push_back(call.function);
    }
  }
  EXPECT_EQ(endings, std::vector<std::string>{"ncclCommAbort"});
  EXPECT_TRUE(parent.stale());
  EXPECT_EQ(shrunk.members(), Members::Range(0, 2));
  EXPECT_TRUE(Sums(shrunk));
  EXPECT_CLEAN(registry_->Destroy());
}

TEST_F(Anywhere, ShrinkKeepsTheGroupsThatHoldNoLostRank) {
  START(4, {.sharing = Sharing::kAll});
  ASSERT_OK(registry_->Initialize({.tp = 2}));
  const Group tp = Find(kTensor);
  if (Rank() != 3) {
    ASSERT_OK_AND_ASSIGN(const Group rest, registry_->Shrink(Find("tp-dp"), Members::Range(3, 1)));
    EXPECT_TRUE(Sums(rest));
    EXPECT_EQ(Find("tp-dp"), rest);
    EXPECT_EQ(tp.stale(), Rank() == 2);
    EXPECT_TRUE(tp.stale() || Sums(tp));
  }
  Meet();
  EXPECT_TRUE(Fails(registry_->Destroy().forced, {"rank 3 for lost"}));
  EXPECT_TRUE(HoldsNoCommunicator(*registry_));
}

class Recovery : public RegistryTest, public testing::WithParamInterface<bool> {};

// Rank 2 waits inside the pair's first collective, which is a call that only Abort can end.
TEST_P(Recovery, AbortFreesAStuckThreadAndSurvivorsRebuild) {
  START(4, {.sharing = Sharing::kAll, .nonblocking = GetParam()});
  for (int recovery = 0; recovery < 2; ++recovery) {
    ASSERT_OK(registry_->Initialize({.tp = 4}));
    ASSERT_OK_AND_ASSIGN(const Group pair, registry_->NewGroup({Rank() & 2, Rank() | 1}));
    Meet();
    if (Rank() != 3) {
      std::future<absl::Status> waiting = std::async([&] { return pair.Barrier(stream()); });
      if (Rank() == 2) {
        EXPECT_EQ(waiting.wait_for(std::chrono::milliseconds(300)), std::future_status::timeout);
      } else {
        waiting.wait();
      }
      const Report report = registry_->Abort("rank 3 is lost");
      EXPECT_EQ(report.Count("communicator", Report::kAborted), 2) << report.ToString();
      EXPECT_TRUE(Rank() == 2 ? Fails(waiting.get(), {"ABORTED", "rank 3 is lost"})
                              : testing::AssertionResult(waiting.get().ok()));
      EXPECT_TRUE(HoldsNoCommunicator(*registry_));
      ASSERT_OK(registry_->Initialize({.tp = 3}, Members::Range(0, 3)));
      EXPECT_TRUE(Sums(Find(kTensor)));
      EXPECT_OK(registry_->RollCall());
      EXPECT_OK(registry_->Destroy().forced);
    }
    Meet();
    registry_->Abort();
  }
}
INSTANTIATE_TEST_SUITE_P(Nonblocking, Recovery, testing::Bool());

TEST_F(Simulated, TeardownOnANewThreadTouchesNoOtherDevice) {
  START(2);
  ASSERT_OK(registry_->Initialize({.tp = 2}));
  EXPECT_TRUE(AllSum());
  std::thread([&] {
    EXPECT_OK(Find(kTensor).Barrier());
    EXPECT_CLEAN(registry_->Destroy());
    CUcontext current = device_->context();
    driver().cuCtxGetCurrent(&current);
    EXPECT_EQ(current, nullptr);
  }).join();
  unsigned flags = 0;
  int active = 0;
  EXPECT_OK(COHORT_CU(driver(), cuDevicePrimaryCtxGetState, 1 - Rank(), &flags, &active));
  EXPECT_EQ(active, 0);
}

TEST_F(OnNccl, TheWatchdogAbortsAnOverdueCollective) {
  START(2, {.sharing = Sharing::kAll, .collective_deadline = absl::Seconds(1)});
  for (const bool connected : {true, false}) {
    ASSERT_OK(registry_->Initialize({.tp = 2}));
    const Group tp = Find(kTensor);
    Meet();
    if (connected) {
      EXPECT_TRUE(Sums(tp));
    }
    if (Rank() == 0) {
      // Unconnected it is the calling thread that waits, and otherwise the stream.
      EXPECT_EQ(tp.AllReduce(in(), out(), 1, kInt64, kSum, stream()).ok(), connected);
      EXPECT_OK(COHORT_CU(driver(), cuStreamSynchronize, stream()));
      EXPECT_TRUE(Eventually([&] { return tp.stale(); }));
      EXPECT_TRUE(Fails(tp.Barrier(), {"stale", "all-reduce", "not done within 1s"}));
      EXPECT_TRUE(Mentions(registry_->Dump(), {"\"collectives\": ", "not done within"}));
    }
    Meet();
    const Report report = registry_->Destroy();
    EXPECT_TRUE(report.clean()) << report.ToString();
    EXPECT_FALSE(report.forced.ok());
    EXPECT_EQ(report.Count("communicator", Report::kAborted), 1);
  }
}

TEST_F(Simulated, ABackgroundTeardownTellsWhatTheWatchdogAborted) {
  START(2);
  ASSERT_OK_AND_ASSIGN(const Group pair, registry_->NewGroup({0, 1}, {.name = "pair"}));
  Meet();
  EXPECT_TRUE(sim::InjectAsyncError("pair"));
  EXPECT_TRUE(Eventually([&] { return pair.stale(); }));
  const Report report = registry_->DestroyInBackground().get();
  EXPECT_TRUE(Fails(report.forced, {"\"pair\""}));
  EXPECT_EQ(report.Count("communicator", Report::kAborted), 1);
}

TEST_F(OnNccl, AnOverdueBarrierLeavesNoKernelBehind) {
  START(2, {.collective_deadline = absl::Seconds(1)});
  ASSERT_OK_AND_ASSIGN(const Group pair, registry_->NewGroup({0, 1}));
  EXPECT_TRUE(Sums(pair));
  if (Rank() == 0) {
    EXPECT_TRUE(Fails(pair.Barrier(stream()), {"DEADLINE_EXCEEDED", "barrier"}));
    EXPECT_OK(COHORT_CU(driver(), cuStreamSynchronize, stream()));
  }
  Meet();
}

TEST_F(Anywhere, AbortFreesAThreadThatWaitsToAgreeOnReplay) {
  START(2);
  ASSERT_OK_AND_ASSIGN(const Group pair, registry_->NewGroup({0, 1}));
  if (Rank() == 0) {
    auto waiting = std::async([&] { return pair.AgreeOnReplay(1).status(); });
    EXPECT_EQ(waiting.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
    registry_->Abort();
    EXPECT_FALSE(absl::IsDeadlineExceeded(waiting.get()));
  }
  Meet();
}

TEST_F(Simulated, TheWatchdogTellsTheHandlerOnceAndDestroyAborts) {
  std::atomic<int> faults = 0;
  START(2, {.on_fault = [&](const absl::Status& fault) {
          EXPECT_TRUE(Fails(fault, {"rank 1", "\"pair\""}));
          ++faults;
        }});
  ASSERT_OK_AND_ASSIGN(const Group pair, registry_->NewGroup({0, 1}, {.name = "pair"}));
  if (Rank() == 1) {
    EXPECT_TRUE(sim::InjectAsyncError("pair"));
    EXPECT_TRUE(Eventually([&] { return faults == 1; }));
    absl::SleepFor(absl::Milliseconds(250));
    EXPECT_FALSE(pair.stale());
    EXPECT_FALSE(pair.Barrier().ok());
  }
  const Report report = registry_->Destroy();
  EXPECT_TRUE(Fails(report.forced, {"rank 1"}));
  EXPECT_EQ(report.Count("communicator", Report::kAborted), 1);
  registry_.reset();
  EXPECT_EQ(faults, Rank());
}

TEST_F(Anywhere, AHostCollectiveThatTimesOutLeavesTheCallersBufferAlone) {
  START(2, {.collective_deadline = absl::Milliseconds(300)});
  ASSERT_OK_AND_ASSIGN(const Group pair, registry_->NewGroup({0, 1}, {.cpu = true}));
  int value = 1;
  if (Rank() == 0) {
    EXPECT_TRUE(Fails(pair.Receive(&value, 1, kInt32, 1), {"DEADLINE_EXCEEDED", "300ms"}));
  }
  Meet();
  if (const int late = 7; Rank() == 1) {
    EXPECT_OK(pair.Send(&late, 1, kInt32, 0));
  }
  Meet();
  const Report report = registry_->Release({pair});
  EXPECT_EQ(value, 1);
  EXPECT_TRUE(report.clean());
}

// Open MPI would give them to the next communicator, which gets the freed one's context.
TEST_F(Anywhere, LateMessagesNeverReachALaterRegistryOrGroup) {
  START(2);
  for (int cycle = 0; cycle < 20; ++cycle) {
    ASSERT_OK_AND_ASSIGN(const Group pair, registry_->NewGroup({0, 1}, {.cpu = true}));
    int value = cycle;
    EXPECT_OK(Rank() == 1 ? pair.Send(&value, 1, kInt32, 0) : pair.Receive(&value, 1, kInt32, 1));
    EXPECT_EQ(value, cycle);
    if (Rank() == 1) {
      absl::SleepFor(absl::Milliseconds(2));
      EXPECT_OK(pair.Send(&(value = -1), 1, kInt32, 0));
    }
    registry_->Abort();
    if (cycle % 2 == 0) Restart({});
  }
}

using Funneled = RegistryTest;

TEST_F(Funneled, AbortOnAnotherThreadLeavesMpiToTheNextCall) {
  START(2, {.sharing = Sharing::kAll});
  ASSERT_OK(registry_->Initialize({.tp = 2}));
  const Group tp = Find(kTensor);
  std::thread([&] {
    EXPECT_EQ(registry_->Abort().Count("communicator", Report::kStranded), 1);
  }).join();
  EXPECT_TRUE(tp.stale());
  registry_->Destroy();
  EXPECT_TRUE(HoldsNoCommunicator(*registry_));
}

// Each rank's threads start in another order, and two of them share a group.
TEST_F(Threads, FirstUsesOfLazyGroupsComeInAnyOrder) {
  START(3, {.deadline = absl::Seconds(30), .lazy = true});
  for (const absl::Duration gap : {absl::ZeroDuration(), absl::Milliseconds(150)}) {
    std::vector<Group> groups(3);
    for (Group& group : groups) {
      ASSERT_OK_AND_ASSIGN(group, registry_->NewGroup({0, 1, 2}, {.name = "namesake"}));
    }
    {
      std::vector<std::jthread> threads;
      for (int i = 0; i < 4; ++i) {
        threads.emplace_back([group = groups[(Rank() + i) % 3]] { EXPECT_OK(group.native()); });
        absl::SleepFor(gap);
      }
    }
    for (const Group& group : groups) EXPECT_TRUE(Sums(group));
    EXPECT_EQ(registry_->Destroy().Count("communicator", Report::kReleased), 3);
  }
}

// For ThreadSanitizer and the simulator's misuse checks, which are the real assertions here.
TEST_F(Threads, AbortRacesWithCreationUseAndDestroy) {
  START(2);
  std::mt19937 random(Rank() + 1);
  for (int round = 0; round < 30; ++round) {
    Restart({.deadline = absl::Seconds(5), .nonblocking = round % 3 == 0, .lazy = round % 4 == 1});
    const absl::Duration delay = absl::Microseconds(random() % (500 << round % 8));
    std::thread aborter([&] {
      absl::SleepFor(delay);
      if (Rank() == round % 2) registry_->Abort();
    });
    if (registry_->Initialize({.tp = 2}).ok()) {
      const Group tp = Find(kTensor);
      registry_->AttachCallback({tp}, [] { return absl::OkStatus(); }).IgnoreError();
      for (int i = 0; i < 3 && tp.Barrier(stream()).ok();) ++i;
    }
    registry_->Destroy();
    aborter.join();
    // A slow thread is set aside, and cleans up when it gets on.
    EXPECT_TRUE(Eventually([&] {
      registry_->Abort();
      return static_cast<bool>(HoldsNoCommunicator(*registry_));
    })) << "round "
        << round << ": " << registry_->Inventory().ToString();
  }
}

TEST_F(Simulated, AnAbortFreesNothingUnderItsOwnSlowLookAtTheWork) {
  START(2);
  ASSERT_OK(registry_->Initialize({.tp = 2}));
  EXPECT_TRUE(AllSum());
  Meet();
  sim::SetFaults("call=cuEventQuery,action=delay:400");
  const Report report = registry_->Abort();
  EXPECT_TRUE(report.clean()) << report.ToString();
}

}  // namespace
}  // namespace cohort::test
