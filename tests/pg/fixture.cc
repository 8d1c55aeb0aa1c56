#include "tests/pg/fixture.h"

#include <cstring>

#include "gpu/nccl.h"

namespace cohort::test {
namespace {

// Sleeps while it waits, for machines with fewer cores than ranks.
void Finish(MPI_Request& request) {
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), done == 0;) {
    absl::SleepFor(absl::Microseconds(200));
  }
}

}  // namespace

testing::AssertionResult Clean(const Report& report) {
  return testing::AssertionResult(report.clean() && report.forced.ok()) << report.ToString();
}

std::unique_ptr<Registry> RegistryTest::NewRegistry(Options options) {
  if (options.deadline == Options().deadline) options.deadline = absl::Seconds(60);
  Meet();
  auto registry = Registry::Create(MpiBootstrap(comm_), std::move(options));
  EXPECT_OK(registry);
  return registry.ok() ? *std::move(registry) : nullptr;
}

void RegistryTest::Restart(Options options) {
  registry_.reset();
  registry_ = NewRegistry(std::move(options));
}

bool RegistryTest::Start(int ranks, Options options) {
  MPI_Comm_split(MPI_COMM_WORLD, Rank() < ranks ? 0 : MPI_UNDEFINED, Rank(), &comm_);
  if (comm_ == MPI_COMM_NULL) return false;
  if (OnRealGpu()) {
    // Open for good, and beforehand: making a context takes a real GPU longer than a short
    // deadline.
    [[maybe_unused]] static const auto* const opened = new auto(gpu::Device::Open(0));
    EXPECT_OK(gpu::Nccl::Load());
  }
  registry_ = NewRegistry(std::move(options));
  if (registry_ == nullptr) return false;
  EXPECT_EQ(registry_->info().backend,
            platform() == Platform::kHost ? Backend::kHost : Backend::kNccl);
  if (registry_->info().backend == Backend::kHost) {
    host_memory_ = std::make_unique<std::byte[]>(2 * kBufferBytes);
    return true;
  }
  device_ = gpu::Device::Open(registry_->info().device).value();
  EXPECT_OK(COHORT_CU(driver(), cuCtxSetCurrent, device_->context()));
  stream_ = gpu::MakeStream(device_).value();
  device_memory_ = gpu::MakeDeviceMemory(device_, 2 * kBufferBytes).value();
  return true;
}

void RegistryTest::TearDown() {
  if (simulated()) sim::SetFaults("");
  registry_.reset();
  device_memory_.reset();
  stream_.reset();
  if (on_gpu()) driver().cuCtxSetCurrent(nullptr);
  device_.reset();
  if (comm_ != MPI_COMM_NULL) MPI_Comm_free(&comm_);
  if (!simulated()) return;
  sim::ForgetIds();
  if (slots_lost_ == 0) {
    Eventually([] { return sim::LiveObjects().empty(); });
    EXPECT_EQ(sim::LiveObjects(), (std::map<std::string, int64_t>()));
  }
  Barrier();
  if (Rank() == 0) {
    EXPECT_LE(sim::SlotsInUse(), slots_lost_);
  }
  Barrier();
  sim::SetSlots(128);
}

void RegistryTest::Meet() const { SumOverRanks(0); }

int RegistryTest::SumOverRanks(int mine) const {
  MPI_Request request = MPI_REQUEST_NULL;
  int sum = 0;
  MPI_Iallreduce(&mine, &sum, 1, MPI_INT, MPI_SUM, comm_, &request);
  Finish(request);
  return sum;
}

int RegistryTest::NcclVersion() const { return on_gpu() ? (*gpu::Nccl::Load())->version : 0; }

void RegistryTest::Copy(void* to, const void* from, size_t bytes) const {
  if (bytes == 0) return;
  if (!on_gpu()) {
    std::memcpy(to, from, bytes);
    return;
  }
  EXPECT_OK(
      COHORT_CU(driver(), cuMemcpyAsync, gpu::Address(to), gpu::Address(from), bytes, stream()));
  EXPECT_OK(COHORT_CU(driver(), cuStreamSynchronize, stream()));
}

testing::AssertionResult RegistryTest::Sums(const Group& group) const {
  const int64_t mine = int64_t{1} << Rank();
  int64_t got = 0;
  absl::Status status;
  if (group.backend() == Backend::kHost) {
    status = group.AllReduce(&mine, &got, 1, kInt64, kSum);
  } else {
    Write(in(), std::vector{mine});
    status = group.AllReduce(in(), out(), 1, kInt64, kSum, stream());
    got = Read<int64_t>(out(), 1)[0];
  }
  int64_t expected = 0;
  for (const int member : group.members().ToVector()) expected += int64_t{1} << member;
  return testing::AssertionResult(status.ok() && got == expected)
         << group.name() << " gave " << got << ", not " << expected << ": " << status;
}

testing::AssertionResult RegistryTest::AllSum() const {
  const std::vector<Group> groups = registry_->groups();
  for (const Group& group : groups) {
    if (testing::AssertionResult sums = Sums(group); !sums) return sums;
  }
  return testing::AssertionResult(!groups.empty()) << groups.size() << " groups";
}

absl::Status RegistryTest::LargeSum(const Group& group) const {
  return group.AllReduce(in(), out(), kBufferBytes / 8, kInt64, kMax, stream());
}

RegistryTest::Captured RegistryTest::Capture(const std::function<void()>& body) const {
  Captured captured;
  EXPECT_OK(COHORT_CU(driver(), cuStreamBeginCapture, stream(), CU_STREAM_CAPTURE_MODE_GLOBAL));
  body();
  EXPECT_OK(COHORT_CU(driver(), cuStreamEndCapture, stream(), &captured.graph));
  EXPECT_OK(
      COHORT_CU(driver(), cuGraphInstantiateWithFlags, &captured.executable, captured.graph, 0));
  return captured;
}

void RegistryTest::Free(const Captured& captured) const {
  EXPECT_OK(COHORT_CU(driver(), cuGraphExecDestroy, captured.executable));
  EXPECT_OK(COHORT_CU(driver(), cuGraphDestroy, captured.graph));
}

bool RegistryTest::Eventually(const std::function<bool()>& condition) {
  for (const absl::Time until = absl::Now() + absl::Seconds(15); absl::Now() < until;) {
    if (condition()) return true;
    absl::SleepFor(absl::Milliseconds(2));
  }
  return false;
}

}  // namespace cohort::test
