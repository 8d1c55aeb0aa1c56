// What Cohort relies on in NCCL. The same cases run on the simulator, on a GPU and on the switch.
#include <atomic>
#include <numeric>

#include "tests/contract/rig.h"

namespace cohort::test {
namespace {

class NcclContract : public Rig {
 protected:
  // Each rank gives its rank plus one, as `encode` writes it.
  template <typename T>
  void CheckReductions(
      ncclComm_t comm, ncclDataType_t type, T (*encode)(int) = [](int n) { return T(n); }) {
    int product = 1;
    for (int n = 1; n <= Size(); ++n) product *= n;
    const std::pair<ncclRedOp_t, int> cases[] = {
        {ncclSum, SumOfRanks()}, {ncclProd, product}, {ncclMax, Size()}, {ncclMin, 1}};
    const auto reduce = [&](ncclRedOp_t op, int value) {
      Write(in_.get(), std::vector<T>(3, encode(value)));
      NCCL(ncclAllReduce, in_.get(), out_.get(), 3, type, op, comm, stream());
      return Read<T>(out_.get(), 3);
    };
    for (const auto& [op, expected] : cases) {
      EXPECT_TRUE(reduce(op, Rank() + 1) == std::vector<T>(3, encode(expected)))
          << "type " << type << ", reduction " << op;
    }
    EXPECT_TRUE(reduce(ncclAvg, 2 * (Rank() + 1)) == std::vector<T>(3, encode(Size() + 1)))
        << "average of type " << type;
  }

  static std::vector<int> Counting(int first, size_t count) {
    std::vector<int> values(count);
    std::iota(values.begin(), values.end(), first);
    return values;
  }

  // A socket tells its other end when it closes. Over NVLink nothing does.
  static bool ReportsLostPeers() { return std::getenv("NCCL_HOSTID") != nullptr; }

  // Leaves all ranks but the last in a kernel that waits for it.
  ncclComm_t StuckKernel() {
    ncclComm_t comm = Init();
    EXPECT_EQ(Sum(comm), SumOfRanks());
    Barrier();
    if (!Last()) {
      EXPECT_EQ(StartSum(comm), ncclSuccess);
      Linger();
      EXPECT_EQ(cu_->cuStreamQuery(stream()), CUDA_ERROR_NOT_READY);
      EXPECT_EQ(State(comm), ncclSuccess) << "a peer that is only frozen raises no error";
    }
    Barrier();
    return comm;
  }

  // Aborts in two steps, between which the stuck call must return with an error.
  void AbortUnder(std::future<int>& call, ncclComm_t comm) {
    NCCL(ncclGroupStart);
    NCCL(ncclCommAbort, comm);
    EXPECT_NE(call.get(), ncclSuccess);
    NCCL(ncclGroupEnd);
  }
};

TEST_F(NcclContract, ReducesEveryType) {
  ncclComm_t comm = Init();
  CheckReductions<int8_t>(comm, ncclInt8);
  CheckReductions<uint8_t>(comm, ncclUint8);
  CheckReductions<int32_t>(comm, ncclInt32);
  CheckReductions<uint32_t>(comm, ncclUint32);
  CheckReductions<int64_t>(comm, ncclInt64);
  CheckReductions<uint64_t>(comm, ncclUint64);
  CheckReductions<float>(comm, ncclFloat32);
  CheckReductions<double>(comm, ncclFloat64);
  CheckReductions<uint16_t>(comm, ncclFloat16, [](int n) { return __half_raw(__half(n)).x; });
  CheckReductions<uint16_t>(comm, ncclBfloat16,
                            [](int n) { return __nv_bfloat16_raw(__nv_bfloat16(n)).x; });
  NCCL(ncclCommDestroy, comm);
}

TEST_F(NcclContract, MultipliesEachInputByItsRanksFactor) {
  ncclComm_t comm = Init();
  float factor = Rank() + 1;
  Write(in_.get(), std::vector{2.0F, factor});
  for (const bool on_device : {false, true}) {
    ncclRedOp_t op = ncclSum;
    void* value = on_device ? static_cast<void*>(in_.get() + sizeof factor) : &factor;
    NCCL(ncclRedOpCreatePreMulSum, &op, value, ncclFloat32,
         on_device ? ncclScalarDevice : ncclScalarHostImmediate, comm);
    NCCL(ncclAllReduce, in_.get(), out_.get(), 1, ncclFloat32, op, comm, stream());
    NCCL(ncclRedOpDestroy, op, comm);
    EXPECT_EQ(Read<float>(out_.get(), 1)[0], 2 * SumOfRanks());
  }
  NCCL(ncclCommDestroy, comm);
}

TEST_F(NcclContract, MovesDataInEachCollective) {
  ncclComm_t comm = Init();
  const int n = Size(), root = n - 1;
  for (const int count : {3, 40'001}) {
    SCOPED_TRACE(count);
    Write(in_.get(), Counting(Rank() * count, count * n));
    std::vector<int> sums(count * n);
    for (int i = 0; i < count * n; ++i) sums[i] = n * i + count * SumOfRanks(n - 1);
    const auto share = [&](int rank) {
      return std::vector(sums.begin() + rank * count, sums.begin() + (rank + 1) * count);
    };

    NCCL(ncclAllReduce, in_.get(), out_.get(), count * n, ncclInt32, ncclSum, comm, stream());
    EXPECT_TRUE(Read<int>(out_.get(), count * n) == sums);
    NCCL(ncclAllGather, in_.get(), out_.get(), count, ncclInt32, comm, stream());
    EXPECT_TRUE(Read<int>(out_.get(), count * n) == Counting(0, count * n));
    NCCL(ncclReduceScatter, in_.get(), out_.get(), count, ncclInt32, ncclSum, comm, stream());
    EXPECT_TRUE(Read<int>(out_.get(), count) == share(Rank()));
    NCCL(ncclBroadcast, in_.get(), out_.get(), count, ncclInt32, root, comm, stream());
    EXPECT_TRUE(Read<int>(out_.get(), count) == Counting(root * count, count));
    NCCL(ncclReduce, in_.get(), out_.get(), count, ncclInt32, ncclSum, root, comm, stream());
    EXPECT_TRUE(Read<int>(out_.get(), count) ==
                (Last() ? share(0) : Counting(root * count, count)));

    NCCL(ncclGroupStart);
    for (int peer = 0; peer < n; ++peer) {
      NCCL(ncclSend, in_.get(), count, ncclInt32, peer, comm, stream());
      NCCL(ncclRecv, out_.get() + peer * count * sizeof(int), count, ncclInt32, peer, comm,
           stream());
    }
    NCCL(ncclGroupEnd);
    EXPECT_TRUE(Read<int>(out_.get(), count * n) == Counting(0, count * n));
  }
  NCCL(ncclCommDestroy, comm);
}

TEST_F(NcclContract, MakesAndEndsSeveralInOneGroup) {
  const ncclUniqueId plain = SharedId();
  ncclUniqueId several[] = {SharedId(0), SharedId(2)};
  ncclComm_t comms[2] = {};
  gpu::NcclConfig config;
  NCCL(ncclGroupStart);
  NCCL(ncclCommInitRankConfig, &comms[0], Size(), plain, Rank(), config.get());
  NCCL(ncclCommInitRankScalable, &comms[1], Size(), Rank(), 2, several, config.get());
  EXPECT_NE(comms[0], nullptr) << "the handle is written before anything waits";
  NCCL(ncclGroupEnd);
  for (ncclComm_t comm : comms) {
    int size = 0, rank = 0, device = 0;
    NCCL(ncclCommCount, comm, &size);
    NCCL(ncclCommUserRank, comm, &rank);
    NCCL(ncclCommCuDevice, comm, &device);
    EXPECT_EQ(std::tuple(size, rank, device), std::tuple(Size(), Rank(), device_->handle()));
    EXPECT_EQ(Sum(comm), SumOfRanks());
  }
  for (const auto end : {nccl_->ncclCommFinalize, nccl_->ncclCommDestroy}) {
    NCCL(ncclGroupStart);
    for (ncclComm_t comm : comms) EXPECT_EQ(end(comm), ncclSuccess);
    NCCL(ncclGroupEnd);
  }
}

TEST_F(NcclContract, GroupedAbortFreesAThreadStuckInInit) {
  if (Rank() != 0) return;
  ncclUniqueId id;
  NCCL(ncclGetUniqueId, &id);
  ncclComm_t comm = nullptr;
  gpu::NcclConfig config;
  auto init = Spawn([&] { return nccl_->ncclCommInitRankConfig(&comm, 2, id, 0, config.get()); });
  ASSERT_TRUE(Eventually([&] { return std::atomic_ref(comm).load() != nullptr; }));
  EXPECT_TRUE(Stuck(init));
  AbortUnder(init, comm);
  EXPECT_NE(comm, nullptr);
}

TEST_F(NcclContract, GroupedAbortFreesAThreadStuckInTheFirstCollective) {
  ncclComm_t comm = Init();
  if (Rank() == 0) {
    auto connect = Spawn([&] { return StartSum(comm); });
    EXPECT_TRUE(Stuck(connect));
    AbortUnder(connect, comm);
  }
  Barrier();
  if (Rank() != 0) NCCL(ncclCommAbort, comm);
}

TEST_F(NcclContract, GroupedAbortFreesAThreadStuckInTheFirstReceive) {
  ncclComm_t comm = Init();
  if (Rank() == 0) {
    auto connect =
        Spawn([&] { return nccl_->ncclRecv(out_.get(), 1, ncclInt32, 1, comm, stream()); });
    EXPECT_TRUE(Stuck(connect));
    AbortUnder(connect, comm);
  }
  Barrier();
  if (Rank() != 0) NCCL(ncclCommAbort, comm);
}

TEST_F(NcclContract, GroupedAbortEndsAStuckKernelBeforeTheGroupEnds) {
  ncclComm_t comm = StuckKernel();
  NCCL(ncclGroupStart);
  NCCL(ncclCommAbort, comm);
  EXPECT_TRUE(Eventually([&] { return cu_->cuStreamQuery(stream()) == CUDA_SUCCESS; }));
  Barrier();
  NCCL(ncclGroupEnd);

  comm = Init();
  EXPECT_EQ(Sum(comm), SumOfRanks());
  NCCL(ncclCommDestroy, comm);
}

TEST_F(NcclContract, OnlyOverSocketsAPeerThatAbortsGivesAnErrorThatRulesOutShrink) {
  ncclComm_t comm = StuckKernel();
  if (Last()) NCCL(ncclCommAbort, comm);
  Barrier();
  int noticed = !Last() && Eventually([&] { return State(comm) == ncclRemoteError; }, 1000);
  if (noticed) {
    int lost = Size() - 1;
    ncclComm_t child = nullptr;
    EXPECT_EQ(nccl_->ncclCommShrink(comm, &lost, 1, &child, nullptr, NCCL_SHRINK_ABORT),
              ncclRemoteError);
  }
  MPI_Allreduce(MPI_IN_PLACE, &noticed, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  EXPECT_EQ(noticed > 0, ReportsLostPeers());
  if (!Last()) NCCL(ncclCommAbort, comm);
}

TEST_F(NcclContract, SplitGoesByColorAndKeyAndAChildOutlivesItsParent) {
  ncclComm_t parent = Init({.split_share = 1});
  for (int cycle = 0; cycle < 2; ++cycle) {
    ncclComm_t child = nullptr;
    gpu::NcclConfig config;
    NCCL(ncclCommSplit, parent, Last() ? NCCL_SPLIT_NOCOLOR : 3, -Rank(), &child, config.get());
    ASSERT_EQ(child == nullptr, Last());
    if (child != nullptr) {
      int rank = -1;
      NCCL(ncclCommUserRank, child, &rank);
      EXPECT_EQ(rank, Size() - 2 - Rank());
      EXPECT_EQ(Sum(child), SumOfRanks(Size() - 1));
      NCCL(ncclCommFinalize, child);
    }
    if (cycle == 1) NCCL(ncclCommFinalize, parent);
    Barrier();
    if (cycle == 1) NCCL(ncclCommDestroy, parent);
    NCCL(ncclCommDestroy, child);
  }
}

TEST_F(NcclContract, AParentsAbortEndsASplitThatWaitsForAPeer) {
  ncclComm_t parent = Init({.split_share = 1});
  ncclComm_t child = nullptr;
  if (!Last()) {
    std::future<int> call =
        Spawn([&] { return nccl_->ncclCommSplit(parent, 0, 0, &child, nullptr); });
    EXPECT_TRUE(Stuck(call));
    AbortUnder(call, parent);
    NCCL(ncclCommAbort, child);
  }
  Barrier();
  if (Last()) NCCL(ncclCommAbort, parent);
}

TEST_F(NcclContract, ShrinkWithAbortWorksUnderAStuckKernel) {
  ncclComm_t parent = StuckKernel();
  if (!Last()) {
    int lost = Size() - 1;
    ncclComm_t child = nullptr;
    gpu::NcclConfig config;
    NCCL(ncclCommShrink, parent, &lost, 1, &child, config.get(), NCCL_SHRINK_ABORT);
    EXPECT_EQ(Sum(child), SumOfRanks(Size() - 1));
    NCCL(ncclCommDestroy, child);
  }
  Barrier();
  NCCL(ncclCommAbort, parent);
}

TEST_F(NcclContract, ALiveGraphBlocksFinalizeUntilItsExecutableIsGoneToo) {
  ncclComm_t comm = Init();
  EXPECT_EQ(Sum(comm), SumOfRanks());
  CUgraph graph = Capture([&] { EXPECT_EQ(StartSum(comm), ncclSuccess); });
  CUgraphExec executable = nullptr;
  CU(cuGraphInstantiateWithFlags, &executable, graph, 0);
  for (const int value : {5, 7}) {
    Write(in_.get(), std::vector{value});
    CU(cuGraphLaunch, executable, stream());
    EXPECT_EQ(Read<int>(out_.get(), 1)[0], value * Size());
  }
  CU(cuGraphDestroy, graph);
  auto finalize = Spawn([&] { return nccl_->ncclCommFinalize(comm); });
  EXPECT_TRUE(Stuck(finalize));
  CU(cuGraphExecDestroy, executable);
  EXPECT_EQ(finalize.get(), ncclSuccess);
  EXPECT_EQ(nccl_->ncclCommFinalize(comm), ncclInvalidArgument);
  NCCL(ncclCommDestroy, comm);
}

TEST_F(NcclContract, ALiveGraphBlocksAbort) {
  ncclComm_t comm = Init();
  EXPECT_EQ(Sum(comm), SumOfRanks());
  CUgraph graph = Capture([&] { EXPECT_EQ(StartSum(comm), ncclSuccess); });
  Barrier();
  auto abort = Spawn([&] { return nccl_->ncclCommAbort(comm); });
  Linger();  // A real abort takes 500 ms anyway.
  EXPECT_TRUE(Stuck(abort));
  CU(cuGraphDestroy, graph);
  EXPECT_EQ(abort.get(), ncclSuccess);
}

TEST_F(NcclContract, NonblockingCallsAreInProgressUntilThePeersCome) {
  const ncclUniqueId id = SharedId();
  ncclComm_t comm = nullptr;
  gpu::NcclConfig config = {.blocking = 0};
  const auto with_the_last_rank_late = [&](const std::function<ncclResult_t()>& call) {
    if (Last()) Barrier();
    EXPECT_EQ(call(), ncclInProgress);
    if (!Last()) {
      Linger();
      EXPECT_EQ(State(comm), ncclInProgress);
      Barrier();
    }
    EXPECT_EQ(Settled(comm), ncclSuccess);
  };
  with_the_last_rank_late(
      [&] { return nccl_->ncclCommInitRankConfig(&comm, Size(), id, Rank(), config.get()); });
  Write(in_.get(), std::vector{Rank() + 1});
  with_the_last_rank_late([&] { return StartSum(comm); });
  EXPECT_EQ(Read<int>(out_.get(), 1)[0], SumOfRanks());
  NCCL(ncclCommFinalize, comm);
  EXPECT_EQ(Settled(comm), ncclSuccess);
  EXPECT_EQ(nccl_->ncclCommDestroy(comm), ncclSuccess);
}

TEST_F(NcclContract, AbortEndsANonblockingCallInProgress) {
  ncclComm_t comm = Init({.blocking = 0});
  EXPECT_EQ(Settled(comm), ncclSuccess);
  if (Rank() == 0) {
    EXPECT_EQ(StartSum(comm), ncclInProgress);
    Linger();
    EXPECT_EQ(State(comm), ncclInProgress);
    EXPECT_EQ(nccl_->ncclCommAbort(comm), ncclSuccess);
  }
  Barrier();
  if (Rank() != 0) NCCL(ncclCommAbort, comm);
}

TEST_F(NcclContract, RegisteredBuffersAndWindowsCarryData) {
  ncclComm_t comm = Init();
  constexpr size_t kCount = 1 << 18;
  void* buffer = nullptr;
  NCCL(ncclMemAlloc, &buffer, kCount * sizeof(int));
  const auto check_sum = [&] {
    Write(buffer, std::vector<int>(kCount, Rank() + 1));
    NCCL(ncclAllReduce, buffer, buffer, kCount, ncclInt32, ncclSum, comm, stream());
    EXPECT_TRUE(Read<int>(buffer, kCount) == std::vector<int>(kCount, SumOfRanks()));
  };
  void* registration = nullptr;
  NCCL(ncclCommRegister, comm, buffer, kCount * sizeof(int), &registration);
  check_sum();
  NCCL(ncclCommDeregister, comm, registration);
  ncclWindow_t window = nullptr;
  NCCL(ncclCommWindowRegister, comm, buffer, kCount * sizeof(int), &window,
       NCCL_WIN_COLL_SYMMETRIC);
  check_sum();
  NCCL(ncclCommWindowDeregister, comm, window);
  NCCL(ncclCommDestroy, comm);
  NCCL(ncclMemFree, buffer);
}

TEST_F(NcclContract, SuspendAndResumeWorkFromTheirVersionOn) {
  ncclComm_t comm = Init();
  EXPECT_EQ(Sum(comm), SumOfRanks());
  const ncclResult_t result = nccl_->ncclCommSuspend(comm, gpu::Nccl::kSuspendMemory);
  EXPECT_EQ(result, gpu::nccl::kSuspend.In(nccl_->version) ? ncclSuccess : ncclInvalidUsage);
  if (result == ncclSuccess) {
    uint64_t suspended = 0;
    NCCL(ncclCommMemStats, comm, gpu::Nccl::kIsSuspended, &suspended);
    EXPECT_EQ(suspended, 1);
    NCCL(ncclCommResume, comm);
  }
  EXPECT_EQ(Sum(comm), SumOfRanks());
  NCCL(ncclCommDestroy, comm);
}

}  // namespace
}  // namespace cohort::test
