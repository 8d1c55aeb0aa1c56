// Commits the fault that its argument names, between MPI_Init and MPI_Finalize, to show that the
// suppressions hide none of ours.
#include <mpi.h>

#include <atomic>
#include <climits>
#include <memory>
#include <string_view>
#include <thread>

#include "absl/status/status.h"

namespace {

// NOLINTBEGIN(clang-analyzer-*)
void PlantedLeak() {
  // On a thread that ends, so that no stale pointer to it stays on a stack.
  std::thread([] { [[maybe_unused]] const auto* lost = new auto(absl::AbortedError("")); }).join();
}

int PlantedUseAfterFree() {
  auto owner = std::make_unique<int>(1);
  const int* volatile stale = owner.get();
  owner.reset();
  return *stale;
}

int PlantedOverflow(int positive) { return INT_MAX + positive; }
// NOLINTEND(clang-analyzer-*)

void PlantedRace() {
  absl::Status shared;
  std::atomic<bool> written = false;
  std::thread other([&] {
    shared = absl::OkStatus();
    written.store(true, std::memory_order_relaxed);
  });
  while (!written.load(std::memory_order_relaxed)) std::this_thread::yield();
  shared.Update(absl::AbortedError("raced"));
  other.join();
}

}  // namespace

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  const std::string_view fault = argc > 1 ? argv[1] : "";
  if (fault == "leak") PlantedLeak();
  if (fault == "use-after-free") PlantedUseAfterFree();
  if (fault == "overflow") PlantedOverflow(argc);
  if (fault == "race") PlantedRace();
  MPI_Finalize();
}
