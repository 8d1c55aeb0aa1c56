#include "tests/support/mpi_main.h"

#include <mpi.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <string>

#include "gpu/driver.h"

namespace cohort::test {
namespace {

std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// Keeps the ranks in step, skips GPU tests without a GPU, and prints failures with their rank.
class Listener : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo&) override {
    Barrier();
    if (const std::string why = Environment("COHORT_TEST_SKIP"); !why.empty()) GTEST_SKIP() << why;
    if (platform() != Platform::kGpu) return;
    if (const auto driver = gpu::Driver::Load(); !driver.ok()) {
      GTEST_SKIP() << "needs a GPU: " << driver.status().message();
    }
  }

  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (!result.failed()) return;
    if (Rank() != 0) std::cout << "[rank " << Rank() << "] " << result << '\n' << std::flush;
  }
};

}  // namespace

int Rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

int Size() {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  return size;
}

void Barrier() {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), done == 0;) usleep(200);
}

Platform platform() {
  const std::string on = Environment("COHORT_TEST_ON");
  if (on == "switch") return Platform::kSwitch;
  return on == "sim" ? Platform::kSimulator : on == "gpu" ? Platform::kGpu : Platform::kHost;
}

bool OnRealGpu() { return platform() == Platform::kGpu || platform() == Platform::kSwitch; }

}  // namespace cohort::test

int main(int argc, char** argv) {
  namespace test = cohort::test;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // So that a hang shows where it is.
  const bool funneled = test::Environment("COHORT_TEST_MPI_THREADS") == "funneled";
  int provided = 0;
  MPI_Init_thread(&argc, &argv, funneled ? MPI_THREAD_FUNNELED : MPI_THREAD_MULTIPLE, &provided);
  if (test::platform() == test::Platform::kGpu) {
    // Ranks may share one GPU only if NCCL takes each for a host of its own.
    int devices = 0;
    if (const auto driver = cohort::gpu::Driver::Load(); driver.ok()) {
      (*driver)->cuDeviceGetCount(&devices);
    }
    if (devices < test::Size()) {
      setenv("NCCL_HOSTID", ("host" + std::to_string(test::Rank())).c_str(), 1);
      setenv("NCCL_SOCKET_IFNAME", "lo", 1);
      setenv("NCCL_IB_DISABLE", "1", 1);
    }
  }
  testing::InitGoogleTest(&argc, argv);
  testing::TestEventListeners& listeners = testing::UnitTest::GetInstance()->listeners();
  if (test::Rank() != 0) {
    delete listeners.Release(listeners.default_result_printer());
    delete listeners.Release(listeners.default_xml_generator());
  }
  listeners.Append(new test::Listener);
  const int failed = RUN_ALL_TESTS();
  const bool ran_none = testing::UnitTest::GetInstance()->test_to_run_count() == 0;
  test::Barrier();
  MPI_Finalize();
  return failed != 0 || ran_none ? 1 : 0;
}
