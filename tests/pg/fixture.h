#pragma once

#include <mpi.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "gpu/device.h"
#include "pg/mpi.h"
#include "pg/registry.h"
#include "tests/sim/control.h"
#include "tests/support/mpi_main.h"

// Starts a registry over the first `ranks` ranks. The others have nothing to do in this case.
#define START(ranks, ...)                                         \
  if (Size() < (ranks)) GTEST_SKIP() << "needs " #ranks " ranks"; \
  if (!Start(ranks __VA_OPT__(, ) __VA_ARGS__)) return

#define EXPECT_CLEAN(...) EXPECT_TRUE(::cohort::test::Clean(__VA_ARGS__))

namespace cohort::test {

// Clean, and not forced.
testing::AssertionResult Clean(const Report& report);

// The two layouts of docs/benchmarks.md are this on 4 ranks, and this with ep 2 on 8.
inline LayoutConfig TwoByTwo() { return {.tp = 2, .pp = 2, .etp = 1}; }

// Short enough to wait for, and long enough for ranks that share two cores to meet.
inline constexpr absl::Duration kShortDeadline = absl::Seconds(2);

// On the simulator, every case must leave the process and the switch holding nothing.
class RegistryTest : public testing::Test {
 protected:
  static constexpr size_t kBufferBytes = 2 << 20;

  void TearDown() override;

  // False on a rank that takes no part, and after a failure.
  bool Start(int ranks, Options options = {});
  std::unique_ptr<Registry> NewRegistry(Options options = {});
  void Restart(Options options);

  // Among the ranks that take part.
  void Meet() const;
  int SumOverRanks(int mine) const;

  Group Find(std::string_view name) const { return registry_->Find(name).value_or(Group()); }
  int Held(std::string_view kind) const {
    return registry_->Inventory().Count(kind, Report::kHeld);
  }
  bool on_gpu() const { return device_ != nullptr; }
  const gpu::Driver& driver() const { return device_->driver(); }
  Stream stream() const { return stream_.get(); }
  int NcclVersion() const;

  // Memory of the registry's backend.
  std::byte* in() const { return on_gpu() ? device_memory_.get() : host_memory_.get(); }
  std::byte* out() const { return in() + kBufferBytes; }
  void Copy(void* to, const void* from, size_t bytes) const;

  template <typename T>
  void Write(void* to, const std::vector<T>& values) const {
    Copy(to, values.data(), values.size() * sizeof(T));
  }
  template <typename T>
  std::vector<T> Read(const void* from, size_t count) const {
    std::vector<T> values(count);
    Copy(values.data(), from, count * sizeof(T));
    return values;
  }

  // All-reduces one bit for each rank, so that any wrong member shows.
  testing::AssertionResult Sums(const Group& group) const;
  testing::AssertionResult AllSum() const;
  // Queues an all-reduce that is large enough for 8 members to bind NVLS's data buffer.
  absl::Status LargeSum(const Group& group) const;

  struct Captured {
    CUgraph graph = nullptr;
    CUgraphExec executable = nullptr;
  };
  Captured Capture(const std::function<void()>& body) const;
  void Free(const Captured& captured) const;

  // Whether it came true within a generous time.
  static bool Eventually(const std::function<bool()>& condition);

  MPI_Comm comm_ = MPI_COMM_NULL;
  std::unique_ptr<Registry> registry_;
  std::shared_ptr<const gpu::Device> device_;
  // For cases in which NCCL itself must lose slots.
  int slots_lost_ = 0;

 private:
  gpu::Stream stream_;
  gpu::DeviceMemory device_memory_;
  std::unique_ptr<std::byte[]> host_memory_;
};

}  // namespace cohort::test
