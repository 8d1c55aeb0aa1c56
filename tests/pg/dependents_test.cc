// What hangs on groups, and the multicast budget.
#include <atomic>
#include <future>
#include <random>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "gpu/nccl.h"
#include "nvls/budget.h"
#include "tests/pg/fixture.h"
#include "topology/domain.h"

namespace cohort::test {
namespace {

using Anywhere = RegistryTest;
using Simulated = RegistryTest;
using OnNccl = RegistryTest;

std::vector<std::string> KindsOf(const Report& report) {
  std::vector<std::string> kinds;
  for (const Report::Item& item : report.items) {
    if (kinds.empty() || kinds.back() != item.kind) kinds.push_back(item.kind);
  }
  return kinds;
}

TEST_F(OnNccl, AGraphIsFreedBeforeBothItsCommunicators) {
  START(4, {.sharing = Sharing::kAll});
  ASSERT_OK(registry_->Initialize(TwoByTwo()));
  const Group tp = Find(kTensor);
  const Group pp = Find(kPipeline);
  ASSERT_OK(registry_->WarmUp());
  const Captured captured = Capture([&] {
    EXPECT_OK(tp.AllReduce(in(), out(), 1, kInt32, kSum, stream()));
    EXPECT_OK(Find(kData).AllReduce(out(), in() + 4, 1, kInt32, kSum, stream()));
    EXPECT_OK(pp.AllReduce(in() + 4, out(), 1, kInt32, kSum, stream()));
  });
  ASSERT_OK_AND_ASSIGN(const Attachment graph,
                       registry_->AttachGraph({tp, pp}, captured.graph, captured.executable));
  EXPECT_TRUE(Fails(registry_->AttachGraph({tp}, captured.graph, nullptr), {"attached before"}));
  for (int step = 1; step <= 3; ++step) {
    Write(in(), std::vector{step << Rank()});
    EXPECT_OK(COHORT_CU(driver(), cuGraphLaunch, captured.executable, stream()));
    EXPECT_EQ(Read<int>(out(), 1)[0], step * 15);
  }
  EXPECT_OK(COHORT_CU(driver(), cuGraphLaunch, captured.executable, stream()));  // Still running.
  const Report report = registry_->Destroy();
  EXPECT_CLEAN(report);
  EXPECT_EQ(KindsOf(report), (std::vector<std::string>{"graph", "communicator", "group"}));
  EXPECT_TRUE(graph.stale());
  EXPECT_TRUE(registry_->Release(graph).items.empty());
}

TEST_F(OnNccl, AGraphCapturedBehindOurBackIsNamedInTime) {
  START(2, {.sharing = Sharing::kAll, .deadline = kShortDeadline, .connect = true});
  for (const bool through_raw_handle : {false, true}) {
    ASSERT_OK(registry_->Initialize({.tp = 2}));
    const Group tp = Find(kTensor);
    ncclComm_t raw = through_raw_handle ? *tp.nccl() : nullptr;
    const Captured captured = Capture([&] {
      EXPECT_OK(raw ? COHORT_NCCL(**gpu::Nccl::Load(), ncclAllReduce, in(), out(), 1, ncclInt8,
                                  ncclSum, raw, stream())
                    : tp.AllReduce(in(), out(), 1, kInt8, kSum, stream()));
    });
    Meet();
    const Report report = registry_->Destroy();
    EXPECT_FALSE(report.clean());
    EXPECT_TRUE(
        Mentions(report.ToString(), {"stranded communicator", "CUDA graph", "AttachGraph"}));
    Free(captured);
    EXPECT_TRUE(Eventually([&] { return registry_->Inventory().items.empty(); }));
    Meet();
  }
}

TEST_F(OnNccl, NothingThatWouldBreakACaptureHappensInsideOne) {
  START(2, {.sharing = Sharing::kAll, .lazy = true});
  ASSERT_OK(registry_->Initialize({.tp = 2}));
  const Group tp = Find(kTensor);
  const auto sum = [&] { return tp.AllReduce(in(), out(), 1, kInt8, kSum, stream()); };
  Free(Capture([&] { EXPECT_TRUE(Fails(sum(), {"made inside a graph capture", "WarmUp"})); }));
  ASSERT_OK(registry_->WarmUp());
  Free(Capture([&] {
    EXPECT_OK(sum());
    EXPECT_TRUE(Fails(tp.Barrier(stream()), {"cannot capture"}));
    EXPECT_TRUE(Fails(registry_->Destroy().error, {"Destroy was refused", "being captured"}));
    EXPECT_TRUE(Fails(registry_->NewGroup({0, 1}), {"being captured"}));
    EXPECT_OK(tp.AgreeOnReplay(1));
    absl::SleepFor(
        absl::Milliseconds(250));  // The watchdog looks at the warm-up's event meanwhile.
  }));
  EXPECT_TRUE(Sums(tp));
  EXPECT_CLEAN(registry_->Destroy());
}

TEST_F(Anywhere, ACallbackRunsOnceWhileItsGroupStillWorks) {
  START(4, {.sharing = Sharing::kAll});
  const std::vector<int> pair = {Rank() & 2, Rank() | 1};
  const std::function<Report(const Group&, const Attachment&)> endings[] = {
      [&](auto&, auto&) { return registry_->Destroy(); },
      [&](auto& group, auto&) { return registry_->Release({group}); },
      [&](auto&, auto& attachment) { return registry_->Release(attachment); },
      [&](auto&, auto&) { return registry_->Abort(); }};
  for (const auto& end : endings) {
    ASSERT_OK_AND_ASSIGN(const Group tp, registry_->NewGroup(pair));
    EXPECT_TRUE(Sums(tp));
    std::string order;
    ASSERT_OK(registry_->AttachCallback({tp}, [&] {
      order += "older ";
      return absl::OkStatus();
    }));
    ASSERT_OK_AND_ASSIGN(const Attachment newer, registry_->AttachCallback({tp, tp}, [&] {
      order += "newer ";
      EXPECT_TRUE(Fails(registry_->Destroy().error, {"inside a release callback"}));
      const absl::Status status = tp.Barrier(stream());
      absl::SleepFor(absl::Milliseconds(50));  // An abort does not wait for the peer's barrier.
      return status;
    }));
    Meet();
    const Report report = end(tp, newer);
    EXPECT_TRUE(report.clean()) << report.ToString();
    EXPECT_TRUE(newer.stale());
    EXPECT_CLEAN(registry_->Destroy());
    EXPECT_EQ(order, "newer older ");
  }
}

TEST_F(Anywhere, ACallbackCanFindItsGroupsAndCannotForceTheTeardown) {
  START(2, {.sharing = Sharing::kAll});
  ASSERT_OK(registry_->Initialize({.tp = 2}));
  const Group tp = Find(kTensor);
  ASSERT_OK(registry_->AttachCallback({tp}, [&] {
    EXPECT_EQ(Find(kTensor), tp);
    EXPECT_OK(registry_->Find(tp.members()));
    for (const absl::Time until = absl::Now() + absl::Milliseconds(50); absl::Now() < until;) {
      EXPECT_TRUE(Fails(registry_->Abort().error, {"inside a release callback"}));
    }
    return absl::OkStatus();
  }));
  EXPECT_CLEAN(registry_->Destroy());
}

TEST_F(Anywhere, ACallbackCanEndAnotherRegistry) {
  START(2);
  std::unique_ptr<Registry> inner = NewRegistry();
  ASSERT_OK_AND_ASSIGN(const Group outer_pair, registry_->NewGroup({0, 1}));
  ASSERT_OK_AND_ASSIGN(const Group inner_pair, inner->NewGroup({0, 1}));
  ASSERT_OK(registry_->AttachCallback({outer_pair}, [&] {
    inner.reset();
    return absl::OkStatus();
  }));
  EXPECT_CLEAN(registry_->Destroy());
  EXPECT_TRUE(inner_pair.stale());
}

TEST_F(Anywhere, GroupsOfOneNameAgreeOnReplayApartAndByTheirOwnDeadlines) {
  START(2);
  ASSERT_OK_AND_ASSIGN(const Group a, registry_->NewGroup({0, 1}));
  ASSERT_OK_AND_ASSIGN(const Group b, registry_->NewGroup({0, 1}));
  const auto agree = [&](const Group& group) {
    EXPECT_EQ(group.AgreeOnReplay(group == a ? 1 : 2).value_or(0), group == a ? 1 : 2);
  };
  const int64_t rounds = registry_->traffic().rounds;
  auto first = std::async([&] { agree(Rank() == 0 ? a : b); });
  EXPECT_TRUE(Eventually([&] { return registry_->traffic().rounds > rounds; }));
  agree(Rank() == 0 ? b : a);
  first.get();

  if (Rank() == 0) {
    ASSERT_OK(a.SetCollectiveDeadline(absl::Milliseconds(1)));
    auto alone = std::async([&] { return a.AgreeOnReplay(1).status(); });
    EXPECT_EQ(alone.wait_for(std::chrono::seconds(15)), std::future_status::ready);
    EXPECT_TRUE(Fails(alone.get(), {"DEADLINE_EXCEEDED"}));
  }
  Meet();
}

TEST_F(Simulated, RanksMayRegisterAWindowWithDifferentNumbersOfGroups) {
  START(3, {.deadline = absl::Seconds(10)});
  std::vector<Group> pairs;
  for (const int end : {0, 2}) {
    if (Rank() == 2 - end) continue;
    ASSERT_OK_AND_ASSIGN(pairs.emplace_back(), registry_->NewGroup({1, end}));
  }
  ASSERT_OK_AND_ASSIGN(const Group world, registry_->Default());
  ASSERT_OK_AND_ASSIGN(const SymmetricBuffer memory, registry_->AllocateSymmetric(world, 4096));
  ASSERT_OK_AND_ASSIGN(const SymmetricBuffer::View view, memory.view());
  EXPECT_TRUE(
      Fails(registry_->RegisterWindow(pairs, Rank() == 2 ? nullptr : view.local, view.bytes),
            {"rank 2", "null"}));
  EXPECT_OK(registry_->RegisterWindow(pairs, view.local, view.bytes));
  EXPECT_EQ(Held("window"), pairs.size());
  EXPECT_CLEAN(registry_->Destroy());
}

TEST_F(Anywhere, TeardownCarriesOnPastACallbackThatFailsOrThrows) {
  START(2);
  ASSERT_OK_AND_ASSIGN(const Group pair, registry_->NewGroup({0, 1}));
  ASSERT_OK(registry_->AttachCallback(
      {pair}, []() -> absl::Status { throw std::runtime_error("thrown"); }));
  ASSERT_OK(
      registry_->AttachCallback({pair}, [] { return absl::DataLossError("returned"); }, "cache"));
  const Report report = registry_->Destroy();
  EXPECT_TRUE(Fails(report.error, {"DATA_LOSS", "callback \"cache\": returned"}));
  EXPECT_TRUE(Mentions(report.items[1].detail, {"thrown"}));
  EXPECT_EQ(report.Count("communicator", Report::kReleased), 1);
  EXPECT_TRUE(IsStale(registry_->AttachCallback({pair}, absl::OkStatus).status()));
}

TEST_F(OnNccl, SymmetricMemoryIsSharedRegisteredAndFreedInOrder) {
  START(2, {.sharing = Sharing::kAll});
  for (const int ending : {0, 1, 2}) {
    ASSERT_OK(registry_->Initialize({.tp = 2}));
    const Group tp = Find(kTensor);
    EXPECT_TRUE(
        Fails(registry_->AllocateSymmetric(tp, 100 + Rank()), {"size in bytes is 100 on rank 0"}));
    ASSERT_OK_AND_ASSIGN(const SymmetricBuffer memory, registry_->AllocateSymmetric(tp, 4096));
    ASSERT_OK_AND_ASSIGN(const SymmetricBuffer::View view, memory.view());
    EXPECT_EQ(view.multicast != nullptr, registry_->info().nvls.ok());
    Write(view.local, std::vector{40 + Rank()});
    EXPECT_OK(tp.Barrier(stream()));
    EXPECT_EQ(Read<int>(view.peers[1 - Rank()], 1)[0], 41 - Rank());
    ASSERT_OK_AND_ASSIGN(const Attachment buffer,
                         registry_->RegisterBuffer({tp, Find("etp")}, view.local, view.bytes));
    ASSERT_OK_AND_ASSIGN(const Attachment window,
                         registry_->RegisterWindow({tp}, view.local, view.bytes));
    EXPECT_OK(tp.AllReduce(view.local, view.local, 1, kInt32, kSum, stream()));
    EXPECT_EQ(Read<int>(view.local, 1)[0], 81);
    Meet();

    const Report report = ending == 0   ? registry_->Destroy()
                          : ending == 1 ? registry_->Abort()
                                        : registry_->Release(memory);
    EXPECT_TRUE(report.clean()) << report.ToString();
    EXPECT_EQ(KindsOf(report),
              (ending == 2 ? std::vector<std::string>{"window", "buffer", "symmetric-memory"}
                           : std::vector<std::string>{"window", "buffer", "communicator",
                                                      "symmetric-memory", "group"}));
    EXPECT_TRUE(buffer.stale() && window.stale() && IsStale(memory.view().status()));
    if (simulated()) {
      EXPECT_FALSE(sim::LiveObjects().contains("registrations") ||
                   sim::LiveObjects().contains("windows"));
    }
  }
}

// The GPU is stuck, so the buffer's release gets on only after the communicator's has ended.
TEST_F(Simulated, ALateBufferCountsAsReleasedOnlyIfItsCommunicatorWasFreed) {
  START(2, {.sharing = Sharing::kAll, .deadline = kShortDeadline});
  for (const bool freed : {true, false}) {
    ASSERT_OK(registry_->Initialize({.tp = 2}));
    ASSERT_OK_AND_ASSIGN(const ncclComm_t raw, Find(kTensor).nccl());
    ASSERT_OK(registry_->RegisterBuffer({Find(kTensor)}, in(), 64));
    Meet();
    sim::SetFaults(absl::StrCat("call=cuCtxSynchronize,action=hang",
                                freed ? "" : ";call=ncclCommAbort,action=error:2"));
    EXPECT_EQ(registry_->Abort().Count("buffer", Report::kStranded), 1);
    sim::ReleaseHangs();
    sim::SetFaults("");
    EXPECT_TRUE(Eventually([&] {
      return !absl::StrContains(registry_->Inventory().ToString(), "did not end in time");
    }));
    EXPECT_EQ(sim::LiveObjects().contains("registrations"), !freed);
    EXPECT_EQ(registry_->Inventory().Count("buffer", Report::kStranded), freed ? 0 : 1);
    if (!freed) {
      EXPECT_OK(COHORT_NCCL(**gpu::Nccl::Load(), ncclCommAbort, raw));
    }
    Meet();
  }
}

TEST_F(Simulated, AWindowThatNcclFinishesAfterAnAbortIsReleased) {
  START(3, {.nonblocking = true});
  ASSERT_OK_AND_ASSIGN(const Group group, registry_->NewGroup({0, 1, 2}));
  ASSERT_OK_AND_ASSIGN(const SymmetricBuffer buffer, registry_->AllocateSymmetric(group, 4096));
  Meet();
  sim::SetFaults("call=cuMulticastBindMem,action=delay:500");
  const std::jthread aborter([&] {
    EXPECT_TRUE(Eventually([] { return sim::FaultsFired() > 0; }));
    Meet();
    const Report report = registry_->Abort();
    EXPECT_TRUE(report.clean()) << report.ToString();
  });
  registry_->RegisterWindow({group}, buffer.view()->local, 4096).IgnoreError();
}  // The fixture sees that the window's hold on the memory has gone.

TEST_F(Simulated, WhatAStagingPoolCouldNotFreeIsFreedByTheNextTeardown) {
  START(1);
  for (const char* call : {"cuMemFreeHost", "cuEventDestroy"}) {
    const auto before = sim::LiveObjects();
    ASSERT_OK_AND_ASSIGN(const Staging staging, registry_->NewStaging(1 << 20));
    EXPECT_OK(staging.Copy(out(), call, 4, stream()));
    sim::SetFaults(absl::StrCat("call=", call, ",action=error:2"));
    for (int i = 0; i < 2; ++i) {
      EXPECT_EQ(registry_->Destroy().Count("staging", Report::kStranded), 1) << call;
    }
    sim::SetFaults("");
    EXPECT_TRUE(registry_->Destroy().clean());
    EXPECT_EQ(sim::LiveObjects(), before) << call;
  }
}

TEST_F(OnNccl, DestroyDrainsTheStagingPool) {
  START(1);
  ASSERT_OK_AND_ASSIGN(const Staging staging, registry_->NewStaging(1 << 20));
  for (int i = 0; i < 8; ++i) EXPECT_OK(staging.Copy(out() + 4 * i, &i, 4, stream()));
  const Report report = registry_->Destroy();
  EXPECT_CLEAN(report);
  EXPECT_EQ(report.Count("staging", Report::kReleased), 1);
  EXPECT_EQ(Read<int>(out(), 8), Members::Range(0, 8).ToVector());
  EXPECT_TRUE(IsStale(staging.Copy(out(), in(), 4, stream())));
}

// A graph holds a collective of a padded size, so it never matches the eager one of a peer.
class Replay : public RegistryTest {
 protected:
  static constexpr int kEagerCount = 3;

  void Prepare() {
    ASSERT_OK(registry_->Initialize({.ep = 4}));
    experts_ = Find(kExpert);
    for (const int count : {4, 8}) {
      const Captured captured = Capture(
          [&] { EXPECT_OK(experts_.AllReduce(in(), out(), count, kInt32, kSum, stream())); });
      ASSERT_OK(registry_->AttachGraph({experts_}, captured.graph, captured.executable));
      graphs_[count] = captured.executable;
    }
  }

  absl::Status Step(std::optional<int64_t> size) {
    Write(in(), std::vector(8, Rank() + 1));
    return size ? COHORT_CU(driver(), cuGraphLaunch, graphs_[*size], stream())
                : experts_.AllReduce(in(), out(), kEagerCount, kInt32, kSum, stream());
  }

  Group experts_;
  std::map<int64_t, CUgraphExec> graphs_;
};

TEST_F(Replay, EveryMixOfStatesReachesOneAnswer) {
  START(4, {.sharing = Sharing::kAll, .connect = true});
  Prepare();
  const std::optional<int64_t> states[] = {std::nullopt, 4, 8};
  for (int mix = 0; mix < 81; ++mix) {
    const int digits[] = {mix % 3, mix / 3 % 3, mix / 9 % 3, mix / 27};
    const auto [least, most] = std::ranges::minmax(digits);
    ASSERT_OK_AND_ASSIGN(const std::optional<int64_t> agreed,
                         experts_.AgreeOnReplay(states[digits[Rank()]]));
    ASSERT_EQ(agreed, states[least == 0 ? 0 : most]);
    ASSERT_OK(Step(agreed));
    EXPECT_EQ(Read<int>(out(), 1)[0], 10);
  }
}

using SimulatedReplay = Replay;

TEST_F(SimulatedReplay, WithoutTheAgreementAMixHangs) {
  START(4, {.sharing = Sharing::kAll, .deadline = kShortDeadline, .connect = true});
  Prepare();
  ASSERT_OK(Step(Rank() == 0 ? std::nullopt : std::optional(4)));
  const Report report = registry_->Destroy();
  EXPECT_TRUE(Fails(report.forced, {"DEADLINE_EXCEEDED"}));
  EXPECT_TRUE(report.clean()) << report.ToString();
}

// These run on each NCCL version that differs in its slots.
class Slots : public RegistryTest {
 protected:
  bool can_deny() const { return gpu::nccl::kNoCache.In(NcclVersion()); }

  // The opt-in that NCCL 2.29.7 to 2.31 need.
  static Options With(NvlsOptions nvls) {
    nvls.change_environment = std::getenv("NCCL_NO_CACHE") != nullptr;
    return {.nvls = std::move(nvls)};
  }

  int BindAll() {
    for (const Group& group : registry_->groups()) EXPECT_OK(LargeSum(group));
    EXPECT_OK(COHORT_CU(driver(), cuStreamSynchronize, stream()));
    Meet();
    const int slots = sim::SlotsInUse();
    Meet();
    return slots;
  }

  int Predict(LayoutConfig config, bool warm = false) const {
    config.world = 8;
    int slots = 0;
    for (const auto& use : UseOfDomain(*internal::Layout::Create(config), Sharing::kLanes,
                                       Members::Range(0, 8), warm)) {
      slots += nvls::CommunicatorSlots(NcclVersion(), use.local_members);
    }
    return slots;
  }
};

TEST_F(Slots, ThePredictionIsThePeakAndFitsExactly) {
  START(8);
  std::mt19937 random(NcclVersion());
  for (int tried = 0; tried < 3;) {
    const auto size = [&] { return 1 << random() % 3; };
    LayoutConfig layout = {
        .world = 8, .tp = size(), .pp = size(), .cp = size(), .ep = size(), .etp = 1};
    if (!internal::Layout::Create(layout).ok()) continue;
    ++tried;
    const int predicted = Predict(layout);
    Restart(With({.slots = predicted - 1, .refuse_when_short = true, .probe = false}));
    EXPECT_TRUE(Fails(registry_->Initialize(layout),
                      {"RESOURCE_EXHAUSTED", absl::StrCat(predicted, " multicast slots")}));
    Restart(With({.slots = predicted, .refuse_when_short = true, .probe = false}));
    sim::ResetPeak();
    Meet();
    ASSERT_OK(registry_->Initialize(layout));
    EXPECT_EQ(BindAll(), predicted);
    EXPECT_CLEAN(registry_->Destroy());
    Meet();
    EXPECT_EQ(sim::PeakSlots(), predicted);
  }
}

TEST_F(Slots, ThePredictionHoldsForWarmCycles) {
  START(8);
  for (const LayoutConfig& layout :
       {LayoutConfig{.tp = 8}, {.tp = 2, .pp = 4}, {.tp = 4, .ep = 2}}) {
    const int predicted = Predict(layout, /*warm=*/true);
    Options options = With({.slots = predicted, .refuse_when_short = true, .probe = false});
    options.warm = true;
    Restart(options);
    for (int cycle = 0; cycle < 2; ++cycle) {
      ASSERT_OK(registry_->Initialize(layout));
      EXPECT_EQ(BindAll(), predicted);
      EXPECT_CLEAN(registry_->Destroy());
    }
  }
}

TEST_F(Slots, FourSlotsGiveALayoutWithoutNvlsOrARefusalInThoseWords) {
  START(8, With({}));
  sim::SetSlots(4);
  LayoutConfig layout = {.tp = 4};
  layout.group_options["tp"].nvls_priority = 1;
  const absl::Status status = registry_->Initialize(layout);
  if (can_deny()) {
    ASSERT_OK(status);
    EXPECT_TRUE(Find(kTensor).nvls());
    EXPECT_FALSE(Find(kData).nvls());
    EXPECT_LE(BindAll(), 4);
    EXPECT_TRUE(AllSum());
  } else {
    EXPECT_TRUE(
        Fails(status, {"RESOURCE_EXHAUSTED", "only 4 multicast objects", "multicast slots"}));
    EXPECT_EQ(status.message().find("out of memory"), std::string::npos);
  }
  EXPECT_CLEAN(registry_->Destroy());
}

TEST_F(Slots, GroupsPastTheLimitLoseNvlsOrAreRefusedAndAReleaseMakesRoom) {
  START(8, With({}));
  sim::SetSlots(6);
  const std::vector<int> all = Members::Range(0, 8).ToVector();
  const int fit = 6 / nvls::CommunicatorSlots(NcclVersion(), 8);
  std::vector<Group> groups;
  for (int i = 0; i < fit; ++i) {
    ASSERT_OK_AND_ASSIGN(groups.emplace_back(),
                         registry_->NewGroup(all, {.name = absl::StrCat("early", i)}));
    EXPECT_TRUE(groups.back().nvls());
  }
  const absl::StatusOr<Group> extra = registry_->NewGroup(all);
  EXPECT_TRUE(can_deny() ? testing::AssertionResult(extra.ok() && !extra->nvls())
                         : Fails(extra, {"RESOURCE_EXHAUSTED", "multicast slots", "\"early0\""}));
  EXPECT_EQ(BindAll(), 6);
  EXPECT_TRUE(AllSum());
  EXPECT_CLEAN(registry_->Release({groups[0]}));
  ASSERT_OK_AND_ASSIGN(const Group next, registry_->NewGroup(all));
  EXPECT_TRUE(next.nvls());
  EXPECT_EQ(BindAll(), 6);
}

TEST_F(Slots, ALayoutLeavesTheReserveForFurtherGroups) {
  START(8);
  const int layout = Predict({.tp = 8});
  const int one_group = nvls::CommunicatorSlots(NcclVersion(), 4);
  Restart(With({.slots = layout + 1, .reserve = 2, .refuse_when_short = true}));
  EXPECT_TRUE(Fails(registry_->Initialize({.tp = 8}), {"RESOURCE_EXHAUSTED"}));
  Restart(
      With({.slots = layout + 2 * one_group, .reserve = 2 * one_group, .refuse_when_short = true}));
  ASSERT_OK(registry_->Initialize({.tp = 8}));
  // The two halves never hear of each other, and still stay within the budget together.
  const std::vector<int> half = Members::Range(Rank() & 4, 4).ToVector();
  EXPECT_OK(registry_->NewGroup(half));
  EXPECT_TRUE(Fails(registry_->NewGroup(half), {"RESOURCE_EXHAUSTED"}));
  EXPECT_EQ(BindAll(), layout + 2 * one_group);
}

TEST_F(Slots, BackgroundTeardownsAndIdleCommunicatorsCountUntilTheyAreGone) {
  START(8);
  const int budget = std::max(Predict({.tp = 8}), Predict({.tp = 4}));
  sim::SetSlots(budget);
  Options options = With({.slots = budget, .refuse_when_short = true});
  options.keep_idle = 8;
  Restart(options);
  sim::SetFaults("call=ncclCommDestroy,action=delay:200");
  ASSERT_OK(registry_->Initialize({.tp = 4}));
  BindAll();
  const std::shared_future<Report> earlier = registry_->DestroyInBackground();
  ASSERT_OK(registry_->Initialize({.tp = 8}));
  EXPECT_EQ(earlier.wait_for(std::chrono::seconds(0)), std::future_status::ready);
  BindAll();
  ASSERT_OK(registry_->Reconfigure({.tp = 4}));
  EXPECT_EQ(BindAll(), Predict({.tp = 4}));
}

// On versions that report a failed bind. Each lets NCCL lose slots, so each has a process to
// itself.
using FailedBind = Slots;

TEST_F(FailedBind, APassingFaultIsRetriedAndALostSlotIsReported) {
  START(4, With({.probe = false}));
  slots_lost_ = 1;
  sim::SetFaults("call=cuMulticastBindMem,ranks=1,nth=1,action=error:802");
  ASSERT_OK_AND_ASSIGN(const Group group, registry_->NewGroup({0, 1, 2, 3}));
  EXPECT_TRUE(group.nvls());
  EXPECT_TRUE(Sums(group));
  const int reported =
      SumOverRanks(registry_->Destroy().Count("multicast-slot", Report::kStranded));
  EXPECT_EQ(reported > 0, sim::SlotsInUse() > 0);
  EXPECT_EQ(reported > 0, NcclVersion() < 23100);
}

TEST_F(FailedBind, IsCalledWhatItIs) {
  START(4, With({.refuse_when_short = true, .probe = false}));
  slots_lost_ = 128;
  sim::SetFaults("call=cuMulticastBindMem,action=error:802");
  EXPECT_TRUE(Fails(registry_->NewGroup({0, 1, 2, 3}), {"could not bind", "Fabric Manager"}));
  sim::SetFaults("");
  sim::SetSlots(0);
  Meet();
  EXPECT_TRUE(Fails(registry_->NewGroup({0, 1, 2, 3}),
                    {"could not bind", "multicast slots", "this registry holds"}));
  Restart(With({.probe = false}));
  ASSERT_OK_AND_ASSIGN(const Group without, registry_->NewGroup({0, 1, 2, 3}));
  EXPECT_FALSE(without.nvls());
  EXPECT_TRUE(Sums(without));
}

using Soak = Slots;

// The loop that runs a raw program out of slots in tests/sim/model_test.cc.
TEST_F(Soak, ThePoolIsBackAtItsBaselineAfterEachOf500Cycles) {
  START(8, {.sharing = Sharing::kAll});
  for (int cycle = 0; cycle < 500; ++cycle) {
    ASSERT_OK(registry_->Initialize({.tp = 4}));
    if (cycle % 50 == 0) {
      ASSERT_EQ(BindAll(), 8) << "credits for seven communicators, and data for the largest";
    }
    ASSERT_GT(sim::SlotsInUse(), 0);
    ASSERT_TRUE(Clean(registry_->Destroy()));
    Meet();
    ASSERT_EQ(sim::SlotsInUse(), 0);
    Meet();
  }
}

}  // namespace
}  // namespace cohort::test
