// For jobs of forked processes, with a real store and no MPI. Only the children touch the driver.
#pragma once

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <functional>

#include "absl/time/clock.h"
#include "gpu/device.h"
#include "pg/registry.h"
#include "pg/store.h"
#include "tests/pg/store/backing.h"
#include "tests/sim/control.h"
#include "tests/support/matchers.h"
#include "tests/support/platform.h"

namespace cohort::test {

// Shows each value before it is set, and can be slow.
class TappedStore : public KeyValueStore {
 public:
  explicit TappedStore(std::shared_ptr<KeyValueStore> store) : store_(std::move(store)) {}

  absl::Status Set(const std::string& key, const std::string& value) override {
    if (before_set) before_set(value);
    return Slowly().Set(key, value);
  }
  absl::StatusOr<std::optional<std::string>> Get(const std::string& key) override {
    return Slowly().Get(key);
  }
  absl::StatusOr<int64_t> Add(const std::string& key, int64_t amount) override {
    return Slowly().Add(key, amount);
  }
  absl::Status Delete(const std::string& key) override { return Slowly().Delete(key); }

  std::function<void(const std::string& value)> before_set;
  absl::Duration latency;  // Of each call.

 private:
  KeyValueStore& Slowly() const {
    absl::SleepFor(latency);
    return *store_;
  }

  const std::shared_ptr<KeyValueStore> store_;
};

// One int on a registry's GPU, with a stream of its own.
class Number {
 public:
  explicit Number(const Registry& registry)
      : device_(*gpu::Device::Open(registry.info().device)),
        memory_(*gpu::MakeDeviceMemory(device_, sizeof(int))),
        stream_(*gpu::MakeStream(device_)) {}

  absl::Status QueueSum(const Group& group) {
    return group.AllReduce(memory_.get(), memory_.get(), 1, kInt32, kSum, stream());
  }
  absl::StatusOr<int> Sum(const Group& group, int value) {
    COHORT_RETURN_IF_ERROR(Copy(memory_.get(), &value));
    COHORT_RETURN_IF_ERROR(QueueSum(group));
    COHORT_RETURN_IF_ERROR(group.Synchronize(stream()));
    COHORT_RETURN_IF_ERROR(Copy(&value, memory_.get()));
    return value;
  }
  Stream stream() const { return stream_.get(); }

 private:
  absl::Status Copy(void* to, void* from) {
    const gpu::ScopedContext context(*device_);
    COHORT_RETURN_IF_ERROR(COHORT_CU(device_->driver(), cuMemcpyAsync, gpu::Address(to),
                                     gpu::Address(from), sizeof(int), stream()));
    return COHORT_CU(device_->driver(), cuStreamSynchronize, stream());
  }

  const std::shared_ptr<const gpu::Device> device_;
  const gpu::DeviceMemory memory_;
  const gpu::Stream stream_;
};

// Of rank + 1 over the group.
inline void ExpectSum(const Registry& registry, const absl::StatusOr<Group>& group, int expected) {
  ASSERT_OK(group);
  ASSERT_OK_AND_ASSIGN(const int sum, Number(registry).Sum(*group, registry.info().rank + 1));
  EXPECT_EQ(sum, expected);
}

class ForkedTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!OnRealGpu()) return;
    const pid_t probe = fork();
    if (probe == 0) _exit(WhyNotHere().empty() ? 0 : 1);
    if (StatusOf(probe) != 0) GTEST_SKIP() << "needs a GPU, and for the switch a Hopper";
  }

  // Options::device for a process that stands for that GPU. Call it before the driver starts.
  static int TakeGpu(int gpu) {
    if (platform() == Platform::kSwitch) setenv("LOCAL_RANK", std::to_string(gpu).c_str(), 1);
    if (platform() != Platform::kGpu) return gpu;
    PassForAHost(gpu);
    return 0;
  }

  // The simulator's count. Real NCCL tells none, so there this checks nothing.
  static void ExpectNoCommunicator() {
    if (simulated()) {
      EXPECT_EQ(sim::LiveCommunicators(), 0);
    }
  }

  // The process must pass, and end with no communicator.
  static pid_t Spawn(const std::function<void()>& body) {
    const pid_t child = fork();
    if (child != 0) return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    body();
    ExpectNoCommunicator();
    std::fflush(nullptr);
    _exit(HasFailure() ? 1 : 0);
  }

  static int StatusOf(pid_t child) {
    int status = -1;
    waitpid(child, &status, 0);
    return status;
  }

  // Runs each rank in a process of its own. The victims must be killed.
  static void RunRanks(int ranks, const std::vector<int>& victims,
                       const std::function<void(int rank)>& body) {
    std::vector<pid_t> children(ranks);
    for (int rank = 0; rank < ranks; ++rank) children[rank] = Spawn([&] { body(rank); });
    for (int rank = 0; rank < ranks; ++rank) {
      EXPECT_EQ(StatusOf(children[rank]), std::ranges::count(victims, rank) ? SIGKILL : 0)
          << "rank " << rank;
    }
  }

  void Barrier(const std::string& name, int ranks) const {
    ASSERT_OK(store_->Add(name, 1));
    Await(name, ranks);
  }
  void Await(const std::string& name, int count) const {
    while (*store_->Add(name, 0) < count) usleep(1000);
  }

  const std::unique_ptr<Backing> backing_ = Backing::Chosen();
  const std::shared_ptr<TappedStore> store_ = std::make_shared<TappedStore>(backing_->Open());
};

}  // namespace cohort::test
