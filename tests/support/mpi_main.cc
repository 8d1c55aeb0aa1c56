#include "tests/support/mpi_main.h"

#include <mpi.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <string>

#include "absl/strings/string_view.h"
#include "gpu/driver.h"

namespace cohort::test {
namespace {

// Keeps the ranks in step, skips GPU tests without a GPU, and prints failures with their rank.
class Listener : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo&) override {
    Barrier();
    if (const std::string why = WhyNotHere(); !why.empty()) GTEST_SKIP() << why;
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

}  // namespace cohort::test

int main(int argc, char** argv) {
  namespace test = cohort::test;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // So that a hang shows where it is.
  const bool funneled =
      absl::NullSafeStringView(std::getenv("COHORT_TEST_MPI_THREADS")) == "funneled";
  int provided = 0;
  MPI_Init_thread(&argc, &argv, funneled ? MPI_THREAD_FUNNELED : MPI_THREAD_MULTIPLE, &provided);
  if (test::platform() == test::Platform::kGpu) {
    int devices = 0;
    if (const auto driver = cohort::gpu::Driver::Load(); driver.ok()) {
      (*driver)->cuDeviceGetCount(&devices);
    }
    if (devices < test::Size()) test::PassForAHost(test::Rank());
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
