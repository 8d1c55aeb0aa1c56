// Making, finding, using and destroying groups. `Anywhere` cases run on the host backend, the
// simulator and real NCCL; `Simulated` ones look at the NCCL boundary.
#include <atomic>
#include <iostream>
#include <numeric>
#include <thread>

#include "absl/strings/str_cat.h"
#include "gpu/nccl.h"
#include "tests/pg/fixture.h"

namespace cohort::test {
namespace {

using Anywhere = RegistryTest;
using Simulated = RegistryTest;
using Large = RegistryTest;

std::vector<int> Upto(int count) { return Members::Range(0, count).ToVector(); }

TEST_F(Anywhere, MakesEveryGroupOfALayout) {
  START(4);
  LayoutConfig layout = TwoByTwo();
  layout.cpu_twins = true;
  ASSERT_OK(registry_->Initialize(layout));
  const Group tp = Find(kTensor);
  const Group pp = Find(kPipeline);
  EXPECT_EQ(tp.members().ToVector(), (std::vector{Rank() & 2, (Rank() & 2) + 1}));
  EXPECT_EQ(tp.rank(), Rank() & 1);
  EXPECT_EQ(pp.next(), Rank() ^ 2);
  EXPECT_EQ(pp.previous(), Rank() ^ 2);
  EXPECT_EQ(Find("gtp-dp"), Find(kData));
  EXPECT_EQ(Find("expert-dp-cpu").backend(), Backend::kHost);
  EXPECT_EQ(registry_->Find(Members::Range(0, 4))->name(), "tp-pp");
  EXPECT_EQ(registry_->Find("position-embedding").ok(), Rank() < 2);
  EXPECT_TRUE(Fails(registry_->Find("tensor"), {"NOT_FOUND", "\"tensor\"", "tp-pp"}));
  EXPECT_TRUE(AllSum());

  const size_t groups = registry_->groups().size();
  const Report report = registry_->Destroy();
  EXPECT_CLEAN(report);
  EXPECT_EQ(report.Count("group", Report::kReleased), groups);
  EXPECT_EQ(report.Count("communicator", Report::kReleased), 6);
  EXPECT_TRUE(
      Mentions(report.ToJson(), {"\"format_version\": 1", "registry_test.cc:", "tp-dp-cp"}));
  EXPECT_TRUE(registry_->Inventory().items.empty());
  // A second one has nothing to do, so one rank may make it alone.
  if (Rank() == 1) {
    EXPECT_TRUE(registry_->Destroy().items.empty());
  }
}

TEST_F(Simulated, SharingDecidesHowManyCommunicatorsThereAre) {
  START(4);
  for (const auto& [sharing, count] :
       {std::pair(Sharing::kLanes, 5), {Sharing::kAll, 3}, {Sharing::kNone, 11}}) {
    Restart({.sharing = sharing});
    ASSERT_OK(registry_->Initialize(TwoByTwo()));
    EXPECT_EQ(sim::LiveCommunicators(), count);
    EXPECT_TRUE(AllSum());
  }
  registry_.reset();  // The destructor destroys.
  EXPECT_EQ(sim::LiveCommunicators(), 0);
}

TEST_F(Anywhere, GroupOptionsKeepGroupsApart) {
  START(2);
  LayoutConfig layout = {.tp = 2};
  layout.group_options["tp"] = {.min_ctas = 1,
                                .max_ctas = 2,
                                .cga_cluster_size = 1,
                                .net_name = "socket",
                                .high_priority_stream = true,
                                .name = "</script><b>"};
  ASSERT_OK(registry_->Initialize(layout));
  EXPECT_NE(Find("tp").native()->handle, Find("tp-pp").native()->handle);
  EXPECT_EQ(Find("etp").native()->handle, Find("tp-pp").native()->handle);
  EXPECT_TRUE(Sums(Find("tp")));
  EXPECT_EQ(Find("tp").stream().ok(), on_gpu());
  if (simulated()) {
    EXPECT_TRUE(sim::InjectAsyncError("</script><b>", ncclSuccess));
  }
  EXPECT_CLEAN(registry_->Destroy());
}

TEST_F(Anywhere, AHandleOfAnEarlierLifetimeIsStale) {
  START(2, {.sharing = Sharing::kAll});
  ASSERT_OK(registry_->Initialize({.tp = 2}));
  const Group old = Find(kTensor);
  EXPECT_CLEAN(registry_->Destroy());
  ASSERT_OK(registry_->Initialize({.tp = 2}));
  EXPECT_TRUE(old.stale());
  EXPECT_TRUE(IsStale(old.Barrier()));
  EXPECT_TRUE(Fails(old.native(), {"\"tp\" is stale", "Destroy"}));
  EXPECT_NE(old, Find(kTensor));
  const Group current = *registry_->Find(old.members());
  EXPECT_TRUE(Sums(current));
  registry_.reset();
  EXPECT_TRUE(IsStale(current.Barrier()));
  EXPECT_TRUE(IsStale(current.AgreeOnReplay(1).status()));
  EXPECT_EQ(current.size(), 2);
  EXPECT_TRUE(IsStale(Group().Barrier()));
}

TEST_F(Anywhere, DestroySparesTheDefaultGroupAndBorrowedCommunicators) {
  START(2, {.sharing = Sharing::kAll});
  const std::unique_ptr<Registry> lender = NewRegistry();
  ASSERT_OK_AND_ASSIGN(const Group theirs, lender->NewGroup({0, 1}));
  ASSERT_OK_AND_ASSIGN(const NativeCommunicator native, theirs.native());
  EXPECT_TRUE(Fails(registry_->Borrow(native, {Rank()}, "wrong"), {"of 2", "not rank 0 of 1"}));
  ASSERT_OK_AND_ASSIGN(const Group borrowed, registry_->Borrow(native, {0, 1}, "lent"));
  ASSERT_OK_AND_ASSIGN(const Group world, registry_->Default());
  ASSERT_OK(registry_->Initialize({.tp = 2}));
  ASSERT_OK_AND_ASSIGN(const Group further, registry_->NewGroup({1, 0}, {.name = "further"}));
  EXPECT_EQ(Find("further"), further);
  EXPECT_TRUE(Fails(registry_->Release({theirs}).error, {"another registry"}));
  EXPECT_TRUE(Fails(registry_->Release({Find(kTensor)}).error, {"part of the layout"}));

  const Report report = registry_->Destroy();
  EXPECT_CLEAN(report);
  EXPECT_EQ(report.Count("communicator", Report::kReleased), 2);
  EXPECT_EQ(report.Count("group", Report::kHeld), 2);
  EXPECT_TRUE(further.stale());
  EXPECT_EQ(*registry_->Default(), world);
  EXPECT_TRUE(Sums(world));
  EXPECT_TRUE(Sums(borrowed));
  registry_.reset();
  EXPECT_TRUE(world.stale());
  EXPECT_TRUE(Sums(theirs));
}

TEST_F(Anywhere, RawHandlesWorkEvenForOneMember) {
  START(2, {.sharing = Sharing::kAll});
  ASSERT_OK(registry_->Initialize({.tp = 2}));
  EXPECT_EQ(Held("communicator"), 1);
  for (const Group& group : {Find(kTensor), Find(kData)}) {
    Write(in(), std::vector{1});
    if (on_gpu()) {
      ASSERT_OK_AND_ASSIGN(ncclComm_t comm, group.nccl());
      EXPECT_OK(COHORT_NCCL(**gpu::Nccl::Load(), ncclAllReduce, in(), out(), 1, ncclInt32, ncclSum,
                            comm, stream()));
      EXPECT_TRUE(Fails(MpiCommOf(group), {"NCCL backend"}));
    } else {
      ASSERT_OK_AND_ASSIGN(MPI_Comm comm, MpiCommOf(group));
      MPI_Allreduce(in(), out(), 1, MPI_INT, MPI_SUM, comm);
      EXPECT_TRUE(Fails(group.nccl(), {"host backend"}));
    }
    EXPECT_EQ(Read<int>(out(), 1)[0], group.size());
  }
  EXPECT_EQ(registry_->Destroy().Count("communicator", Report::kReleased), 2);
}

TEST_F(Anywhere, BadInputFailsOnEveryRankAndLosesNothing) {
  START(4, {.sharing = Sharing::kAll});
  EXPECT_TRUE(Fails(registry_->Initialize({.tp = 3}), {"INVALID_ARGUMENT", "dense-size"}));
  EXPECT_TRUE(Fails(registry_->Initialize({.tp = Rank() == 2 ? 0 : 2}), {"rank 2", "tp"}));
  EXPECT_TRUE(Fails(registry_->Initialize({.world = 8}), {"world of 8", "there are 4"}));
  EXPECT_TRUE(Fails(registry_->Initialize({}, Members::Range(-1, 5)), {"ranks of this registry"}));
  EXPECT_TRUE(Fails(registry_->NewGroup({Rank(), 9}), {"no rank 9"}));
  EXPECT_TRUE(Fails(registry_->NewGroup({Rank() ^ 1}), {"not among"}));
  EXPECT_TRUE(Fails(registry_->NewGroup({}), {"not among"}));
  EXPECT_TRUE(Fails(registry_->NewGroup(Upto(4), {.options = {.net_name = "modem"}}), {"modem"}));
  EXPECT_TRUE(Fails(Registry::Create(MpiBootstrap(comm_), {.keep_idle = Rank() == 1 ? -1 : 0}),
                    {"rank 1", "keep_idle is -1"}));
  EXPECT_TRUE(Fails(Registry::Create(MpiBootstrap(MPI_COMM_NULL)), {"MPI_COMM_NULL"}));
  EXPECT_TRUE(Fails(Registry::Create(nullptr), {"bootstrap"}));
  EXPECT_TRUE(registry_->Inventory().items.empty());

  ASSERT_OK(registry_->Initialize({.tp = 4}));
  EXPECT_TRUE(Fails(registry_->Initialize({.tp = 4}), {"FAILED_PRECONDITION", "Destroy first"}));
  const Group tp = Find(kTensor);
  EXPECT_TRUE(Fails(tp.Broadcast(in(), 1, kInt8, 4), {"broadcast on \"tp\"", "root 4"}));
  EXPECT_TRUE(Fails(tp.AllReduce(nullptr, out(), 1, kInt8, kSum), {"null"}));
  EXPECT_TRUE(Fails(tp.AllGather(in(), out(), -1, kInt8), {"limit"}));
  EXPECT_TRUE(Fails(tp.Send(in(), 1, kInt8, tp.rank()), {"itself"}));
  EXPECT_TRUE(Fails(tp.AllToAll(in(), {1}, out(), {1}, kInt8), {"give 4"}));
  EXPECT_TRUE(Sums(tp));
  EXPECT_CLEAN(registry_->Destroy());
}

TEST_F(Simulated, RanksThatWouldShareAGpuAreToldWhatToDo) {
  START(2);
  EXPECT_EQ(registry_->info().device, Rank());
  EXPECT_TRUE(Fails(Registry::Create(MpiBootstrap(comm_), {.device = 3}),
                    {"ranks 0-1 would share one GPU", "--share_gpu"}));
  EXPECT_TRUE(Fails(Registry::Create(MpiBootstrap(comm_), {.device = 99}), {"device is 99"}));
}

// Whole numbers that every type holds exactly, in that type's bytes.
std::vector<std::byte> Encode(DataType type, const std::vector<int>& values) {
  std::vector<std::byte> bytes;
  for (const int value : values) {
    const uint32_t single = std::bit_cast<uint32_t>(static_cast<float>(value));
    const uint64_t bits = type == kFloat64    ? std::bit_cast<uint64_t>(static_cast<double>(value))
                          : type == kFloat32  ? single
                          : type == kBfloat16 ? single >> 16
                          : type == kFloat16  ? (single >> 13) - (112 << 10)
                                              : value;
    for (size_t i = 0; i < SizeOf(type); ++i)
      bytes.push_back(static_cast<std::byte>(bits >> 8 * i));
  }
  return bytes;
}

TEST_F(Anywhere, ReducesEveryTypeWithEveryOperation) {
  START(4);
  ASSERT_OK_AND_ASSIGN(const Group group, registry_->NewGroup(Upto(4)));
  const int mine[] = {1, 2, 4, 5};
  const int results[] = {12, 40, 1, 5, 3};
  for (int type = kInt8; type <= kFloat64; ++type) {
    for (int op = kSum; op <= kAverage; ++op) {
      const auto as = static_cast<DataType>(type);
      Write(in(), Encode(as, {mine[Rank()], mine[3 - Rank()]}));
      EXPECT_OK(group.AllReduce(in(), in(), 2, as, static_cast<ReduceOp>(op), stream()));
      EXPECT_EQ(Read<std::byte>(in(), 2 * SizeOf(as)), Encode(as, {results[op], results[op]}))
          << "type " << type << ", operation " << op;
    }
  }
}

TEST_F(Anywhere, EveryCollectiveMovesTheRightData) {
  START(4);
  // Rank 0 is alone, and the others' places differ from their ranks.
  ASSERT_OK_AND_ASSIGN(const Group group,
                       registry_->NewGroup(Rank() == 0 ? std::vector{0} : std::vector{3, 1, 2}));
  const int me = group.rank();
  const int n = group.size();
  const int root = n - 1;
  const auto each = [&](const std::function<int(int)>& value) {
    std::vector<int> values(n);
    for (int i = 0; i < n; ++i) values[i] = value(i);
    return values;
  };
  const int tens = 10 * n * (n - 1) / 2;
  Write(in(), each([&](int i) { return 10 * me + i; }));

  EXPECT_OK(group.AllGather(in(), out(), 1, kInt32, stream()));
  EXPECT_EQ(Read<int>(out(), n), each([](int i) { return 10 * i; }));
  EXPECT_OK(group.ReduceScatter(in(), out(), 1, kInt32, kSum, stream()));
  EXPECT_EQ(Read<int>(out(), 1)[0], tens + n * me);
  EXPECT_OK(group.Reduce(in(), me == root ? out() : nullptr, n, kInt32, kSum, root, stream()));
  if (me == root) {
    EXPECT_EQ(Read<int>(out(), n), each([&](int i) { return tens + n * i; }));
  }
  EXPECT_OK(group.AllToAll(in(), out(), 1, kInt32, stream()));
  EXPECT_EQ(Read<int>(out(), n), each([&](int i) { return 10 * i + me; }));

  const Transfer ring[] = {{Transfer::kReceive, out(), 1, kInt32, (me + n - 1) % n},
                           {Transfer::kSend, in(), 1, kInt32, (me + 1) % n}};
  EXPECT_OK(group.Batch(ring, stream()));
  EXPECT_EQ(Read<int>(out(), 1)[0], 10 * ((me + n - 1) % n));
  if (n > 1 && me == 0) {
    EXPECT_OK(group.Send(in(), 2, kInt32, root, stream()));
  } else if (n > 1 && me == root) {
    EXPECT_OK(group.Receive(out(), 2, kInt32, 0, stream()));
    EXPECT_EQ(Read<int>(out(), 2), (std::vector{0, 1}));
  }
  EXPECT_OK(group.Broadcast(in(), n, kInt32, root, stream()));
  EXPECT_EQ(Read<int>(in(), n), each([&](int i) { return 10 * root + i; }));

  // Member i sends member j as many elements as j's place, so some pieces are empty.
  std::vector<size_t> to(n);
  std::iota(to.begin(), to.end(), 0);
  const std::vector<size_t> from(n, me);
  std::vector<int> sent;
  std::vector<int> expected;
  for (int i = 0; i < n; ++i) {
    sent.insert(sent.end(), i, 10 * me + i);
    expected.insert(expected.end(), me, 10 * i + me);
  }
  Write(in(), sent);
  EXPECT_OK(group.AllToAll(in(), to, out(), from, kInt32, stream()));
  EXPECT_EQ(Read<int>(out(), expected.size()), expected);

  // Nobody leaves the barrier before the last member has come. Ranks share this machine's clock.
  if (me == root) absl::SleepFor(absl::Milliseconds(50));
  const int64_t came = absl::GetCurrentTimeNanos();
  EXPECT_OK(group.Barrier(stream()));
  const int64_t left = absl::GetCurrentTimeNanos();
  Write(in(), std::vector{came});
  EXPECT_OK(group.AllReduce(in(), in(), 1, kInt64, kMax, stream()));
  EXPECT_GE(left, Read<int64_t>(in(), 1)[0]);
}

TEST_F(Large, TeardownDoesNotDependOnTheOrderOfMaking) {
  START(8, {.sharing = Sharing::kAll});
  for (int position = 0; position < 3; ++position) {
    for (int step = 0; step < 3; ++step) {
      if (step == position && Rank() < 5) {
        ASSERT_OK(registry_->NewGroup(Upto(5), {.name = "partial"}));
      }
      if (step == 0) {
        ASSERT_OK(registry_->Initialize({.tp = 2, .pp = 4}));
      } else if (step == 1) {
        ASSERT_OK(registry_->NewGroup({Rank() % 4, Rank() % 4 + 4}));
      }
    }
    EXPECT_TRUE(AllSum());
    EXPECT_CLEAN(registry_->Destroy());
    EXPECT_TRUE(registry_->Inventory().items.empty());
  }
}

TEST_F(Anywhere, InitializeStraightAfterDestroy) {
  START(4, {.sharing = Sharing::kAll});
  if (simulated()) sim::SetFaults("call=ncclCommDestroy,ranks=3,action=delay:20");
  for (int cycle = 0; cycle < 20; ++cycle) {
    ASSERT_OK(registry_->Initialize({.tp = 4}));
    const Group tp = Find(kTensor);
    Write(in(), std::vector{cycle});
    EXPECT_OK(tp.AllGather(in(), out(), 1, kInt32, stream()));
    EXPECT_EQ(Read<int>(out(), 4), std::vector(4, cycle));
    ASSERT_OK(registry_->AttachCallback({tp}, [] {
      if (Rank() == 3) absl::SleepFor(absl::Milliseconds(10));
      return absl::OkStatus();
    }));
    EXPECT_CLEAN(registry_->Destroy());
  }
}

TEST_F(Large, AskingAgainInALaneSharesOneCommunicator) {
  START(8);
  std::vector<Group> groups;
  for (int i = 0; i < 32; ++i) {
    ASSERT_OK_AND_ASSIGN(groups.emplace_back(), registry_->NewGroup(Upto(8), {.lane = "model"}));
  }
  EXPECT_EQ(Held("communicator"), 1);
  EXPECT_EQ(registry_->Release({groups[0]}).Count("communicator", Report::kReleased), 0);
  EXPECT_TRUE(IsStale(groups[0].Barrier()));
  EXPECT_TRUE(Sums(groups[31]));
  ASSERT_OK(registry_->NewGroup(Upto(8)));  // Without a lane it is exclusive.
  EXPECT_EQ(Held("communicator"), 2);
  EXPECT_EQ(registry_->Release(groups).Count("communicator", Report::kReleased), 1);
}

TEST_F(Large, WhatSomeRanksHoldDoesNotSplitACreation) {
  START(8);
  const std::vector<int> pair = {Rank() & ~1, Rank() | 1};
  const GroupSpec in_lane = {.name = "pair", .lane = "pairs"};
  ASSERT_OK_AND_ASSIGN(const Group first, registry_->NewGroup(pair, in_lane));
  if (Rank() < 4) {
    EXPECT_CLEAN(registry_->Release({first}));
    ASSERT_OK(registry_->NewGroup(Upto(4)));
    ASSERT_OK(registry_->NewGroup(pair, in_lane));
  }
  ASSERT_OK_AND_ASSIGN(const Group again, registry_->NewGroup(pair, in_lane));
  EXPECT_TRUE(Sums(again));
  EXPECT_EQ(Held("communicator"), Rank() < 4 ? 2 : 1);

  // Now one member of each pair holds a communicator to offer, and the other does not.
  if (Rank() % 2 == 0) registry_->Abort();
  ASSERT_OK_AND_ASSIGN(const Group fresh, registry_->NewGroup(pair, in_lane));
  EXPECT_TRUE(Sums(fresh));
  EXPECT_TRUE(registry_->Destroy().clean());
}

class Scaling : public RegistryTest, public testing::WithParamInterface<int> {};

TEST_P(Scaling, CallsAndRoundsDoNotGrowWithTheWorld) {
  setenv("NCCL_HOSTID", absl::StrCat("node", Rank() / 8).c_str(), 1);
  START(GetParam());
  const int64_t inits = sim::Calls("ncclCommInitRankConfig");
  const Registry::Traffic before = registry_->traffic();
  ASSERT_OK(registry_->Initialize({.tp = 2, .pp = 2}));
  EXPECT_EQ(sim::Calls("ncclCommInitRankConfig") - inits, 8);
  EXPECT_EQ(registry_->traffic().rounds - before.rounds, 5);
  const Registry::Traffic after = registry_->traffic();
  int64_t spent[] = {after.messages - before.messages, after.bytes - before.bytes};
  MPI_Allreduce(MPI_IN_PLACE, spent, 2, MPI_INT64_T, MPI_MAX, comm_);
  if (Rank() == 0) std::cout << spent[0] << " messages and " << spent[1] << " bytes at most\n";
  EXPECT_TRUE(Sums(Find(kData)));
  for (const Report::Item& item : registry_->Destroy().items) {
    if (item.kind != "communicator") continue;
    EXPECT_GT(item.made_in, absl::ZeroDuration());
    EXPECT_FALSE(item.groups.empty());
  }
}
INSTANTIATE_TEST_SUITE_P(Ranks, Scaling, testing::Values(8, 16, 32));

TEST_F(Simulated, EveryCreationIsMatchedByARelease) {
  START(8);
  for (const LayoutConfig& layout : {LayoutConfig(), LayoutConfig{.tp = 2, .pp = 2}}) {
    const int64_t made = sim::Calls("ncclCommInitRankConfig");
    const int64_t destroyed = sim::Calls("ncclCommDestroy");
    const auto baseline = sim::LiveObjects();
    for (int cycle = 0; cycle < 50; ++cycle) {
      ASSERT_OK(registry_->Initialize(layout));
      EXPECT_TRUE(Sums(Find(kData)));
      EXPECT_CLEAN(registry_->Destroy());
      ASSERT_EQ(sim::LiveObjects(), baseline);
    }
    EXPECT_GE(sim::Calls("ncclCommInitRankConfig") - made, 50);
    EXPECT_EQ(sim::Calls("ncclCommInitRankConfig") - made,
              sim::Calls("ncclCommDestroy") - destroyed);
  }
}

using Threads = RegistryTest;

TEST_F(Threads, UseLookupAndTeardownMayOverlap) {
  START(2);
  for (int cycle = 0; cycle < 5; ++cycle) {
    ASSERT_OK(registry_->Initialize({.tp = 2}));
    const Group tp = Find(kTensor);
    const Group shares_with_tp = Find("etp");
    const Group alone = Find(kData);
    std::atomic<bool> destroyed = false;
    std::thread onlooker([&] {
      while (!destroyed) {
        const absl::Status status = alone.AllReduce(in(), in(), 1, kInt8, kSum, stream());
        EXPECT_TRUE(status.ok() || IsStale(status)) << status;
        registry_->Find(kTensor).IgnoreError();
        EXPECT_TRUE(registry_->Inventory().clean());
        EXPECT_FALSE(registry_->Dump().empty());
        absl::SleepFor(absl::Milliseconds(1));
      }
    });
    // Equal calls may come in any order, so these two need only take turns.
    std::thread other([&] {
      for (int i = 0; i < 10; ++i) EXPECT_OK(shares_with_tp.Barrier(stream()));
    });
    for (int i = 0; i < 10; ++i) EXPECT_OK(tp.Barrier(stream()));
    other.join();
    std::thread second_destroy([&] { EXPECT_CLEAN(registry_->Destroy()); });
    EXPECT_CLEAN(registry_->Destroy());
    second_destroy.join();
    destroyed = true;
    onlooker.join();
    EXPECT_TRUE(tp.stale());
  }
}

}  // namespace
}  // namespace cohort::test
