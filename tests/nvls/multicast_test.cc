// Symmetric memory, the probe and the witness, against a driver. Suites whose names begin with
// "Simulated" need the simulator's faults; the rest run on a GPU and on the switch too.

#include <cupti_callbacks.h>
#include <mpi.h>
#include <unistd.h>

#include <future>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "gpu/library.h"
#include "gpu/nccl.h"
#include "nvls/capability.h"
#include "nvls/descriptor_channel.h"
#include "nvls/holdings.h"
#include "nvls/symmetric.h"
#include "tests/sim/control.h"
#include "tests/support/mpi_main.h"
#include "tests/support/pool.h"
#include "witness/driver_tally.h"
#include "witness/witness.h"

namespace cohort::nvls {
namespace {

using witness::DriverCounts;
using witness::kResources;
using witness::Resource;
using witness::Snapshot;
using witness::Witness;

namespace pool = test::pool;
namespace sim = test::sim;
using test::Fails;
using test::Rank;
using test::Size;

constexpr size_t kBytes = 4096;
constexpr int kSlotsOfASwitch = 128;

// Runs steps in place, and exchanges over MPI.
class MpiPeers : public Peers {
 public:
  explicit MpiPeers(MPI_Comm members = MPI_COMM_WORLD) : members_(members) {
    MPI_Comm_rank(members, &rank_);
    MPI_Comm_size(members, &size_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  internal::Instant deadline() const override { return internal::Now() + absl::Seconds(30); }
  absl::Status Run(std::function<absl::Status()> step) override { return step(); }

  absl::StatusOr<std::vector<std::string>> Exchange(absl::StatusOr<std::string> mine) override {
    struct Message {
      absl::StatusCode code;
      size_t size;
      char text[1024];
    };
    Message message = {mine.status().code(), 0, {}};
    message.size = (mine.ok() ? *mine : mine.status().message()).copy(message.text, 1024);
    std::vector<Message> all(size_);
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Iallgather(&message, sizeof(message), MPI_BYTE, all.data(), sizeof(message), MPI_BYTE,
                   members_, &request);
    for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), done == 0;) usleep(100);
    std::vector<std::string> values;
    for (const Message& each : all) {
      values.emplace_back(each.text, each.size);
      if (each.code != absl::StatusCode::kOk) return absl::Status(each.code, values.back());
    }
    return values;
  }

 private:
  MPI_Comm members_;
  int rank_ = 0;
  int size_ = 0;
};

// Makes the last member seem to be on a host of its own.
class DistantPeers : public MpiPeers {
  absl::StatusOr<std::vector<std::string>> Exchange(absl::StatusOr<std::string> mine) override {
    if (mine.ok() && rank() == size() - 1) {
      absl::StrReplaceAll({{DescriptorChannel::Reach(), "elsewhere"}}, &*mine);
    }
    return MpiPeers::Exchange(std::move(mine));
  }
};

class OnDevice : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK_AND_ASSIGN(const gpu::Driver* loaded, gpu::Driver::Load());
    ASSERT_OK(COHORT_CU(*loaded, cuDeviceGetCount, &devices_));
    ASSERT_OK_AND_ASSIGN(device_, gpu::Device::Open(Rank() % devices_));
    current_.emplace(*device_);
    ASSERT_OK_AND_ASSIGN(stream_, gpu::MakeStream(device_));
    witness_.emplace(device_);
    ASSERT_OK(witness_->Take()[Resource::kAllocations]);
  }

  void TearDown() override {
    if (!pool::Present()) return;
    pool::SetFaults("");
    test::Barrier();
    EXPECT_EQ(pool::SlotsInUse(), 0);
    EXPECT_EQ(pool::ObjectsAlive().value_or(0), 0);
    pool::SetSlots(kSlotsOfASwitch);
    test::Barrier();
  }

  const gpu::Driver& driver() const { return device_->driver(); }
  int64_t Count(Resource resource) const { return witness_->Take()[resource].value_or(-1); }

  // Names the driver's resources that were made since the witness was, and are still held.
  std::string Held() const {
    const Snapshot snapshot = witness_->Take();
    std::string held;
    for (size_t i = 0; i < DriverCounts().size(); ++i) {
      const int64_t count = snapshot[kResources[i].resource].value_or(-1);
      if (count != 0 && !kResources[i].cumulative) {
        absl::StrAppend(&held, kResources[i].name, "=", count, " ");
      }
    }
    return held;
  }

  void Fill(void* memory, unsigned char value) {
    EXPECT_OK(
        COHORT_CU(driver(), cuMemsetD8Async, gpu::Address(memory), value, kBytes, stream_.get()));
    EXPECT_OK(COHORT_CU(driver(), cuStreamSynchronize, stream_.get()));
  }

  int LastByte(void* memory) {
    unsigned char value = 0;
    EXPECT_OK(COHORT_CU(driver(), cuMemcpyAsync, gpu::Address(&value),
                        gpu::Address(memory) + kBytes - 1, 1, stream_.get()));
    EXPECT_OK(COHORT_CU(driver(), cuStreamSynchronize, stream_.get()));
    return value;
  }

  void ExpectToReadOneAnother(const SymmetricMemory& memory) {
    ASSERT_EQ(memory.peers().size(), Size());
    Fill(memory.peers()[Rank()], 10 + Rank());
    test::Barrier();
    for (int peer = 0; peer < Size(); ++peer) EXPECT_EQ(LastByte(memory.peers()[peer]), 10 + peer);
    test::Barrier();
  }

  // Makes a communicator, runs an all-reduce large enough for NVLS and destroys it.
  void CycleNccl(const std::function<void(ncclComm_t)>& while_live) {
    constexpr size_t kLarge = 8 << 20;
    ASSERT_OK_AND_ASSIGN(const gpu::Nccl* nccl, gpu::Nccl::Load());
    ncclUniqueId id = {};
    if (Rank() == 0) {
      EXPECT_OK(COHORT_NCCL(*nccl, ncclGetUniqueId, &id));
    }
    ASSERT_OK_AND_ASSIGN(const auto ids, world_.Exchange(std::string(id.internal, sizeof(id))));
    ids[0].copy(id.internal, sizeof(id));
    ncclComm_t communicator = nullptr;
    gpu::NcclConfig config;
    ASSERT_OK(COHORT_NCCL(*nccl, ncclCommInitRankConfig, &communicator, Size(), id, Rank(),
                          config.get()));
    ASSERT_OK_AND_ASSIGN(const gpu::DeviceMemory data, gpu::MakeDeviceMemory(device_, kLarge));
    EXPECT_OK(COHORT_NCCL(*nccl, ncclAllReduce, data.get(), data.get(), kLarge / sizeof(float),
                          ncclFloat, ncclSum, communicator, stream_.get()));
    EXPECT_OK(COHORT_CU(driver(), cuStreamSynchronize, stream_.get()));
    while_live(communicator);
    EXPECT_OK(COHORT_NCCL(*nccl, ncclCommDestroy, communicator));
  }

  // NCCL keeps some of what its first communicator makes.
  void WarmUpNccl() {
    CycleNccl([](ncclComm_t) {});
    witness_.emplace(device_);
  }

  int devices_ = 0;
  std::shared_ptr<const gpu::Device> device_;
  std::optional<gpu::ScopedContext> current_;
  gpu::Stream stream_;
  std::optional<Witness> witness_;
  MpiPeers world_;
};

using Witnessing = OnDevice;
using Symmetric = OnDevice;

// For cases that change the pool, which only the simulator and the switch allow.
class Slots : public OnDevice {
 protected:
  void SetUp() override {
    if (!pool::Present()) GTEST_SKIP() << "needs the simulator or the switch";
    OnDevice::SetUp();
  }
};

using SimulatedSymmetric = OnDevice;
using SimulatedProbe = OnDevice;

TEST_F(Witnessing, SeesNcclsAllocationsAndFindsThemBalanced) {
  WarmUpNccl();
  CycleNccl([&](ncclComm_t) {
    EXPECT_GT(Count(Resource::kAllocations), 0);
    EXPECT_GT(Count(Resource::kMappedBytes), 0);
  });
  EXPECT_EQ(Held(), "");
}

TEST_F(Witnessing, SeesAPlantedLeakOfEachKindButNothingOlderThanItself) {
  constexpr size_t kSize = 2 << 20;
  Holdings held(device_);
  ASSERT_OK_AND_ASSIGN(const auto properties, MemoryProperties(*device_));
  ASSERT_OK_AND_ASSIGN(const Handle handle, held.CreateMemory(kSize, properties));
  ASSERT_OK(held.Map(handle, kSize, kSize));
  ASSERT_OK_AND_ASSIGN(gpu::DeviceMemory memory, gpu::MakeDeviceMemory(device_, 1000));
  void* pinned = nullptr;
  ASSERT_OK(COHORT_CU(driver(), cuMemHostAlloc, &pinned, 500, 0));
  EXPECT_EQ(Held(),
            "allocations=1 allocation_bytes=2097152 device_allocations=1 "
            "device_allocation_bytes=1000 pinned_allocations=1 pinned_bytes=500 mappings=1 "
            "mapped_bytes=2097152 reservations=1 reserved_bytes=2097152 ");
  EXPECT_GE(Count(Resource::kGpuMemoryBytes), kSize);
  {
    const Witness later;
    EXPECT_OK(held.Release());
    EXPECT_EQ(later.Take()[Resource::kAllocations].value_or(-1), 0);
    EXPECT_EQ(later.Take()[Resource::kMappedBytes].value_or(-1), 0);
  }
  memory.reset();
  EXPECT_OK(COHORT_CU(driver(), cuMemFreeHost, pinned));
  EXPECT_EQ(Held(), "");
}

TEST_F(Witnessing, LeavesCuptiToAProfilerAndSaysWhenOneHasIt) {
  witness_.reset();
  const absl::StatusOr<gpu::Library> cupti = gpu::Library::Open("libcupti.so.13");
  if (!cupti.ok()) GTEST_SKIP() << cupti.status();
  decltype(&cuptiSubscribe) subscribe = nullptr;
  decltype(&cuptiUnsubscribe) unsubscribe = nullptr;
  cupti->Bind<CUPTI_ERROR_UNKNOWN>("cuptiSubscribe", subscribe);
  cupti->Bind<CUPTI_ERROR_UNKNOWN>("cuptiUnsubscribe", unsubscribe);
  CUpti_SubscriberHandle profiler = nullptr;
  const auto ignore = [](void*, CUpti_CallbackDomain, CUpti_CallbackId, const void*) {};
  ASSERT_EQ(subscribe(&profiler, ignore, nullptr), CUPTI_SUCCESS);
  const Snapshot snapshot = Witness(device_).Take();
  EXPECT_TRUE(Fails(snapshot[Resource::kMulticastObjects], {"taken by a profiler"}));
  EXPECT_OK(snapshot[Resource::kGpuMemoryBytes]);
  EXPECT_EQ(unsubscribe(profiler), CUPTI_SUCCESS);
}

TEST_F(Witnessing, GivesCuptiBackWhenItRefusesACallback) {
  if (test::platform() != test::Platform::kSimulator) GTEST_SKIP() << "needs the simulator";
  witness_.reset();
  setenv("SIM_CUPTI_REFUSES", "1", 1);
  EXPECT_TRUE(Fails(Witness(device_).Take()[Resource::kMulticastObjects], {"cuptiEnableCallback"}));
  unsetenv("SIM_CUPTI_REFUSES");
  EXPECT_OK(Witness(device_).Take()[Resource::kMulticastObjects]);
}

TEST_F(Symmetric, MembersReadOneAnothersMemoryAndReleaseAllOfIt) {
  int64_t descriptors = 0;
  for (int cycle = 0; cycle < 3; ++cycle) {
    descriptors = Count(Resource::kDescriptors);
    SymmetricMemory memory(device_);
    ASSERT_OK(memory.Allocate(world_, kBytes, /*multicast=*/false));
    EXPECT_GE(memory.bytes(), kBytes);
    EXPECT_EQ(memory.multicast(), nullptr);
    EXPECT_EQ(Count(Resource::kAllocationBytes), Size() * memory.bytes());
    ExpectToReadOneAnother(memory);
    EXPECT_TRUE(Fails(memory.Allocate(world_, kBytes, false), {"allocates once"}));
    if (cycle == 0) continue;  // Left to the destructor.
    EXPECT_OK(memory.Release());
    EXPECT_EQ(Held(), "");
    EXPECT_OK(memory.Release());
  }
  EXPECT_EQ(Count(Resource::kDescriptors), descriptors);
}

TEST_F(Symmetric, IsFitForRegistration) {
  CycleNccl([&](ncclComm_t communicator) {
    const gpu::Nccl& nccl = **gpu::Nccl::Load();
    SymmetricMemory memory(device_);
    ASSERT_OK(memory.Allocate(world_, kBytes, false));
    void* handle = nullptr;
    ASSERT_OK(COHORT_NCCL(nccl, ncclCommRegister, communicator, memory.peers()[Rank()],
                          memory.bytes(), &handle));
    EXPECT_OK(COHORT_NCCL(nccl, ncclCommDeregister, communicator, handle));
  });
}

TEST_F(Symmetric, OneMemberNeedsNoMulticast) {
  MpiPeers alone(MPI_COMM_SELF);
  SymmetricMemory memory(device_);
  ASSERT_OK(memory.Allocate(alone, kBytes, /*multicast=*/true));
  Fill(memory.peers().at(0), 7);
  EXPECT_EQ(LastByte(memory.peers()[0]), 7);
  EXPECT_EQ(memory.multicast(), nullptr);
}

TEST_F(Symmetric, BadRequestsAreRefusedOnAll) {
  EXPECT_TRUE(Fails(SymmetricMemory(device_).Allocate(world_, Rank() == 1 ? 8 : 16, false),
                    {"INVALID_ARGUMENT", "member 0 asks for 16 bytes", "member 1 for 8 bytes"}));
  for (const size_t bytes : {size_t{0}, SIZE_MAX}) {
    EXPECT_TRUE(Fails(SymmetricMemory(device_).Allocate(world_, bytes, false), {"a size of"}));
  }
  if (test::platform() != test::Platform::kSwitch) {  // There, any ordinal is a rank's own GPU.
    ASSERT_OK_AND_ASSIGN(const auto first, gpu::Device::Open(0));
    EXPECT_TRUE(Fails(SymmetricMemory(first).Allocate(world_, kBytes, true),
                      {MulticastSupport(*first).ok() ? "share one" : "no multicast support"}));
  }
  EXPECT_EQ(Held(), "");
}

TEST_F(Symmetric, MembersOnOtherHostsShareOverTheFabricOrAreRefused) {
  DistantPeers distant;
  SymmetricMemory memory(device_);
  const absl::Status status = memory.Allocate(distant, kBytes, /*multicast=*/sim::Loaded());
  if (sim::Loaded()) {
    EXPECT_EQ(status.ok(), std::getenv("SIM_FABRIC") != nullptr) << status;
  }
  if (status.ok()) {
    ExpectToReadOneAnother(memory);
  } else {
    EXPECT_TRUE(Fails(status, {"cannot share memory", "on elsewhere", "IMEX"}));
  }
  EXPECT_OK(memory.Release());
  EXPECT_EQ(Held(), "");
}

// The tests for NVSwitch hardware.
class Multicast : public OnDevice {
 protected:
  void SetUp() override {
    ASSERT_NO_FATAL_FAILURE(OnDevice::SetUp());
    absl::Status support = NvlsSupport(*device_, gpu::NcclEnvironment::Read());
    if (support.ok() && devices_ < Size()) support = absl::UnavailableError("ranks share a GPU");
    support = world_.Exchange(support.ok() ? absl::StatusOr<std::string>("") : support).status();
    if (!support.ok()) GTEST_SKIP() << "no multicast binding was checked: " << support.message();
  }
};

TEST_F(Multicast, NcclsBindingsAreMadeAndFreed) {
  WarmUpNccl();
  CycleNccl([&](ncclComm_t) { EXPECT_GT(Count(Resource::kMulticastBindings), 0); });
  EXPECT_EQ(Held(), "");
}

TEST_F(Multicast, BindingsAreMadeAndFreed) {
  // More than a switch has slots: had they only seemed to be freed, this would run out.
  const int cycles = kSlotsOfASwitch + 8;
  for (int cycle = 0; cycle < cycles; ++cycle) {
    SymmetricMemory memory(device_);
    ASSERT_OK(memory.Allocate(world_, kBytes, /*multicast=*/true)) << "cycle " << cycle;
    if (cycle > 0) continue;
    EXPECT_NE(memory.multicast(), nullptr);
    EXPECT_EQ(Count(Resource::kMulticastObjects), 1);
    EXPECT_EQ(Count(Resource::kMulticastBoundBytes), memory.bytes());
    ExpectToReadOneAnother(memory);
  }
  EXPECT_EQ(Held(), "");
  EXPECT_EQ(Count(Resource::kBindingsFreed), cycles);
}

// Each fault that can strike the driver calls of `action`, but for those that only set the scene.
std::vector<std::string> FaultsOf(const std::function<void()>& action) {
  const std::set<std::string> scenery = {"cuCtxGetCurrent", "cuCtxSetCurrent",
                                         "cuThreadExchangeStreamCaptureMode"};
  sim::StartLog();
  action();
  std::map<std::string, int> seen;
  std::vector<std::string> faults;
  for (const sim::Call& call : sim::StopLog()) {
    if (scenery.contains(call.function)) continue;
    faults.push_back(
        absl::StrCat("call=", call.function, ",nth=", ++seen[call.function], ",action=error:999"));
  }
  return faults;
}

std::string CallOf(const std::string& fault) { return fault.substr(5, fault.find(',') - 5); }

TEST_F(SimulatedSymmetric, AFailureAtAnyCallOnAnyRankStrandsNothing) {
  const int64_t descriptors = Count(Resource::kDescriptors);
  const auto objects = sim::LiveObjects();
  std::vector<std::string> faults;
  {
    SymmetricMemory memory(device_);
    faults = FaultsOf([&] { ASSERT_OK(memory.Allocate(world_, kBytes, true)); });
  }
  EXPECT_GE(faults.size(), 25);
  for (int victim = 0; victim < Size(); ++victim) {
    for (size_t i = 0;; ++i) {
      const std::string fault = world_.Exchange(i < faults.size() ? faults[i] : "")->at(victim);
      if (fault.empty()) break;
      SCOPED_TRACE(absl::StrCat(fault, " on rank ", victim));
      sim::SetFaults(Rank() == victim ? fault : "");
      SymmetricMemory memory(device_);
      EXPECT_TRUE(Fails(memory.Allocate(world_, kBytes, true), {CallOf(fault), "(999)"}));
      EXPECT_OK(memory.Release());
      EXPECT_EQ(Held(), "");
      EXPECT_EQ(Count(Resource::kDescriptors), descriptors);
      EXPECT_EQ(sim::LiveObjects(), objects);
    }
  }
}

TEST_F(SimulatedSymmetric, ReleaseUnbindsUnmapsAndFreesInOrder) {
  SymmetricMemory memory(device_);
  ASSERT_OK(memory.Allocate(world_, kBytes, true));
  std::string calls;
  for (const std::string& call : FaultsOf([&] { EXPECT_OK(memory.Release()); })) {
    absl::StrAppend(&calls, CallOf(call), " ");
  }
  EXPECT_TRUE(calls.starts_with("cuMulticastUnbind cuMemUnmap cuMemAddressFree ")) << calls;
  EXPECT_TRUE(calls.ends_with("cuMemUnmap cuMemAddressFree cuMemRelease ")) << calls;
}

TEST_F(SimulatedSymmetric, ReleaseCarriesOnPastAnError) {
  SymmetricMemory memory(device_);
  ASSERT_OK(memory.Allocate(world_, kBytes, true));
  sim::SetFaults("call=cuMulticastUnbind,action=error:999");
  EXPECT_TRUE(Fails(memory.Release(), {"cuMulticastUnbind"}));
  EXPECT_EQ(Held(), "");
}

TEST_F(Slots, BindFailuresAreToldTruthfully) {
  const auto allocate = [&](const std::string& faults) {
    pool::SetFaults(Rank() == 1 ? faults : "");
    return SymmetricMemory(device_).Allocate(world_, kBytes, true);
  };
  const std::string bind = "call=cuMulticastBindMem,action=error:";
  EXPECT_TRUE(Fails(allocate(bind + "802"), {"UNAVAILABLE", "fabric is not ready"}));
  EXPECT_TRUE(Fails(allocate(bind + "401"), {"UNAVAILABLE", "Fabric Manager"}));
  if (test::platform() == test::Platform::kSimulator) {
    EXPECT_TRUE(Fails(allocate(bind + "2;call=cuMemGetInfo,action=error:999"), {"cannot be told"}));
    EXPECT_TRUE(Fails(allocate("call=cuMemCreate,action=error:2"), {"memory is really short"}));
  }
  test::Barrier();
  pool::SetSlots(1);
  SymmetricMemory holder(device_);
  pool::SetFaults("");
  ASSERT_OK(holder.Allocate(world_, kBytes, true));
  EXPECT_TRUE(Fails(allocate(""), {"RESOURCE_EXHAUSTED", "multicast slots are exhausted"}));
  EXPECT_OK(holder.Release());
  EXPECT_OK(allocate(""));
}

// On member 1, gives up waiting for a step that hangs, as the registry does at its deadline.
class ImpatientPeers : public MpiPeers {
 public:
  absl::Status Run(std::function<absl::Status()> step) override {
    abandoned = std::async(std::launch::async, std::move(step));
    while (abandoned.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
      if (sim::FaultsFired() > 0) return absl::DeadlineExceededError("too slow");
    }
    return abandoned.get();
  }

  std::future<absl::Status> abandoned;
};

TEST_F(SimulatedSymmetric, AStepThatOutlivesItsOwnerCleansUpAfterItself) {
  sim::SetFaults(Rank() == 1 ? "call=cuMulticastBindMem,action=hang" : "");
  {
    ImpatientPeers peers;
    EXPECT_TRUE(Fails(SymmetricMemory(device_).Allocate(peers, kBytes, true), {"too slow"}));
    EXPECT_EQ(Held().empty(), Rank() != 1);
    sim::ReleaseHangs();
  }
  EXPECT_EQ(Held(), "");
}

TEST_F(Slots, TheProbeFindsTheFreeOnes) {
  SymmetricMemory holder(device_);
  ASSERT_OK(holder.Allocate(world_, kBytes, true));
  if (Rank() == 0) {
    pool::SetSlots(6);
    const Probe enough = ProbeSlots(device_, 5);
    EXPECT_EQ(enough.slots, 5);
    EXPECT_EQ(enough.failure, BindFailure::kNone);
    const Probe too_many = ProbeSlots(device_, 100);
    EXPECT_EQ(too_many.slots, 5);
    EXPECT_EQ(too_many.failure, BindFailure::kSlotsExhausted);
    EXPECT_EQ(pool::SlotsInUse(), 1);
  }
  test::Barrier();
}

TEST_F(SimulatedProbe, StrandsNothingWhereverItFails) {
  if (Rank() != 0) return;
  int tried = 0;
  for (const std::string& fault : FaultsOf([&] { EXPECT_OK(ProbeSlots(device_, 2).error); })) {
    if (CallOf(fault) == "cuMulticastUnbind") break;  // The rest is release.
    SCOPED_TRACE(fault);
    sim::SetFaults(fault);
    const Probe probe = ProbeSlots(device_, 2);
    EXPECT_LT(probe.slots, 2);
    EXPECT_EQ(probe.failure, BindFailure::kUnknown);
    EXPECT_TRUE(Fails(probe.error, {CallOf(fault)}));
    EXPECT_EQ(Held(), "");
    EXPECT_EQ(sim::SlotsInUse(), 0);
    ++tried;
  }
  EXPECT_GE(tried, 15);
  sim::SetFaults("call=cuMemCreate,nth=2,action=error:2");
  EXPECT_EQ(ProbeSlots(device_, 2).failure, BindFailure::kOutOfMemory);
  sim::SetFaults("call=cuMulticastAddDevice,action=error:401");
  EXPECT_EQ(ProbeSlots(device_, 2).failure, BindFailure::kFabricNotReady);
}

TEST_F(SimulatedProbe, CountsEachSlotThatItMayNotHaveGivenBack) {
  if (Rank() != 0) return;
  sim::SetFaults("call=cuMulticastUnbind,action=error:3");
  const Probe probe = ProbeSlots(device_, 3);
  EXPECT_TRUE(absl::IsDataLoss(probe.error));
  EXPECT_EQ(probe.lost, 3);
}

TEST_F(SimulatedProbe, OutOfMemoryIsBelievedWhenMemoryIsShort) {
  if (Rank() != 0) return;
  const absl::Status error = driver().Error(CUDA_ERROR_OUT_OF_MEMORY, "cuMulticastBindMem");
  EXPECT_EQ(Diagnose(*device_, error), BindFailure::kSlotsExhausted);
  size_t free = 0;
  size_t total = 0;
  ASSERT_OK(COHORT_CU(driver(), cuMemGetInfo, &free, &total));
  Holdings hog(device_);
  ASSERT_OK(hog.CreateMemory((free >> 21 << 21) - (8 << 20), *MemoryProperties(*device_)));
  EXPECT_EQ(Diagnose(*device_, error), BindFailure::kOutOfMemory);
}

TEST_F(SimulatedProbe, ASettingCanTurnNvlsOff) {
  EXPECT_OK(NvlsSupport(*device_, gpu::NcclEnvironment::Read()));
  setenv("NCCL_NVLS_ENABLE", "0", 1);
  EXPECT_TRUE(Fails(NvlsSupport(*device_, gpu::NcclEnvironment::Read()), {"NCCL_NVLS_ENABLE=0"}));
  EXPECT_OK(MulticastSupport(*device_));
  unsetenv("NCCL_NVLS_ENABLE");
}

}  // namespace
}  // namespace cohort::nvls
