#include "gpu/staging.h"

#include <condition_variable>
#include <cstring>
#include <thread>

#include "absl/time/clock.h"
#include "tests/sim/control.h"
#include "tests/support/mpi_main.h"
#include "witness/witness.h"

namespace cohort::gpu {
namespace {

using test::Fails;
using Bytes = std::vector<char>;

constexpr size_t kPart = 256 << 10;
constexpr int kParts = 4;

internal::Instant Later() { return internal::Now() + absl::Seconds(30); }
internal::Instant Soon() { return internal::Now() + absl::Milliseconds(20); }

class Staging : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK_AND_ASSIGN(device_, Device::Open(0));
    current_.emplace(*device_);
    ASSERT_OK_AND_ASSIGN(stream_, MakeStream(device_));
    ASSERT_OK_AND_ASSIGN(memory_, MakeDeviceMemory(device_, kParts * kPart));
    witness_.emplace();
  }

  void TearDown() override {
    if (stream_ == nullptr) return;
    Resume();
    EXPECT_OK(COHORT_CU(driver(), cuStreamSynchronize, stream_.get()));
    EXPECT_EQ(PinnedBytes(), 0);
  }

  const Driver& driver() const { return device_->driver(); }
  std::byte* Part(int part) const { return memory_.get() + part * kPart; }
  int64_t PinnedBytes() const {
    return witness_->Take()[witness::Resource::kPinnedBytes].value_or(-1);
  }

  // Keeps the stream from running what is queued from now on, like a long kernel.
  void Stall() {
    const auto wait = [](void* self) {
      auto& test = *static_cast<Staging*>(self);
      std::unique_lock lock(test.mutex_);
      EXPECT_TRUE(test.changed_.wait_for(lock, std::chrono::seconds(10), [&] {
        return test.resumed_;
      })) << "something waited for the stream";
    };
    ASSERT_OK(COHORT_CU(driver(), cuLaunchHostFunc, stream_.get(), wait, this));
  }

  void Resume() {
    const std::lock_guard lock(mutex_);
    resumed_ = true;
    changed_.notify_all();
  }

  Bytes Read(const std::byte* memory, size_t size) {
    Bytes bytes(size);
    EXPECT_OK(COHORT_CU(driver(), cuMemcpyAsync, Address(bytes.data()), Address(memory), size,
                        stream_.get()));
    EXPECT_OK(COHORT_CU(driver(), cuStreamSynchronize, stream_.get()));
    return bytes;
  }

  // Queues a different value for each part on a stalled stream, and counts those that arrive.
  int PartsThatArrive(const std::function<absl::Status(std::byte*, const Bytes&)>& copy) {
    Stall();
    for (int part = 0; part < kParts; ++part) EXPECT_OK(copy(Part(part), Bytes(kPart, 1 + part)));
    Resume();
    int right = 0;
    for (int part = 0; part < kParts; ++part) {
      right += Read(Part(part), kPart) == Bytes(kPart, 1 + part) ? 1 : 0;
    }
    return right;
  }

  std::shared_ptr<const Device> device_;
  std::optional<ScopedContext> current_;
  Stream stream_;
  DeviceMemory memory_;
  std::optional<witness::Witness> witness_;

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool resumed_ = false;
};

using SimulatedStaging = Staging;

TEST_F(Staging, ControlReusingOnePinnedBufferGivesWrongData) {
  void* pinned = nullptr;
  ASSERT_OK(COHORT_CU(driver(), cuMemHostAlloc, &pinned, kPart, 0));
  const auto naive = [&](std::byte* destination, const Bytes& source) {
    std::memcpy(pinned, source.data(), kPart);
    return COHORT_CU(driver(), cuMemcpyAsync, Address(destination), Address(pinned), kPart,
                     stream_.get());
  };
  EXPECT_EQ(PartsThatArrive(naive), 1);
  EXPECT_OK(COHORT_CU(driver(), cuMemFreeHost, pinned));
}

TEST_F(Staging, ThePoolGivesRightDataWithoutWaitingForTheStream) {
  StagingPool pool(device_, kParts * kPart);
  const auto pooled = [&](std::byte* destination, const Bytes& source) {
    return pool.Copy(destination, source.data(), kPart, stream_.get(), Later());
  };
  EXPECT_EQ(PartsThatArrive(pooled), kParts);
  EXPECT_EQ(PinnedBytes(), pool.bytes());
}

TEST_F(Staging, AFullPoolAndADrainKeepTheirDeadlines) {
  StagingPool pool(device_, kPart);
  const Bytes source(kPart, 5);
  Stall();
  ASSERT_OK(pool.Copy(Part(0), source.data(), kPart, stream_.get(), Later()));
  EXPECT_TRUE(Fails(pool.Copy(Part(1), source.data(), 1, stream_.get(), Soon()),
                    {"DEADLINE_EXCEEDED", "raise the capacity"}));
  EXPECT_TRUE(Fails(pool.Drain(Soon()), {"DEADLINE_EXCEEDED", "stay allocated"}));
  EXPECT_EQ(PinnedBytes(), kPart);
  Resume();
  EXPECT_OK(pool.Drain(Later()));
  EXPECT_OK(pool.Drain(Later()));
  EXPECT_EQ(pool.bytes(), 0);
  EXPECT_TRUE(Read(Part(0), kPart) == source);
  EXPECT_TRUE(Fails(pool.Copy(Part(0), source.data(), 1, stream_.get(), Later()), {"drained"}));
}

TEST_F(Staging, ThreadsCopyMoreThanThePoolHolds) {
  StagingPool pool(device_, kPart / 3);
  Bytes source(kParts * kPart);
  for (size_t i = 0; i < source.size(); ++i) source[i] = static_cast<char>(i % 251);
  {
    std::vector<std::jthread> threads(kParts);
    for (int part = 0; part < kParts; ++part) {
      threads[part] = std::jthread([&, part] {
        const size_t head = 1 + 1000 * part;
        const char* const from = source.data() + part * kPart;
        EXPECT_OK(pool.Copy(Part(part), from, head, stream_.get(), Later()));
        EXPECT_OK(pool.Copy(Part(part) + head, from + head, kPart - head, stream_.get(), Later()));
      });
    }
  }
  EXPECT_LE(pool.bytes(), kPart / 3);
  EXPECT_TRUE(Read(Part(0), source.size()) == source);
}

TEST_F(Staging, IsRefusedDuringACaptureAndLeavesItValid) {
  StagingPool pool(device_, kPart);
  ASSERT_OK(
      COHORT_CU(driver(), cuStreamBeginCapture, stream_.get(), CU_STREAM_CAPTURE_MODE_GLOBAL));
  EXPECT_TRUE(Fails(pool.Copy(Part(0), "x", 1, stream_.get(), Later()), {"graph capture"}));
  CUgraph graph = nullptr;
  ASSERT_OK(COHORT_CU(driver(), cuStreamEndCapture, stream_.get(), &graph));
  EXPECT_OK(COHORT_CU(driver(), cuGraphDestroy, graph));
}

TEST_F(SimulatedStaging, AnEventEndsWithItsOwner) {
  const auto objects = test::sim::LiveObjects();
  ASSERT_OK_AND_ASSIGN(Event event, MakeEvent(device_));
  EXPECT_NE(test::sim::LiveObjects(), objects);
  event.reset();
  EXPECT_EQ(test::sim::LiveObjects(), objects);
}

TEST_F(SimulatedStaging, SurvivesAFailedCallAndGivesBackItsEvents) {
  const auto objects = test::sim::LiveObjects();
  for (const std::string call : {"cuMemHostAlloc", "cuEventCreate", "cuMemcpyAsync"}) {
    StagingPool pool(device_, kPart);
    test::sim::SetFaults("call=" + call + ",nth=1,action=error:2");
    EXPECT_TRUE(Fails(pool.Copy(Part(0), "x", 1, stream_.get(), Later()), {call}));
    test::sim::SetFaults("");
    EXPECT_OK(pool.Copy(Part(0), "y", 1, stream_.get(), Later()));
    EXPECT_OK(pool.Drain(Later()));
    EXPECT_EQ(Read(Part(0), 1), Bytes{'y'});
    EXPECT_EQ(test::sim::LiveObjects(), objects);
  }
}

}  // namespace
}  // namespace cohort::gpu
