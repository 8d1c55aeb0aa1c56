// Times the lifecycle over MPI and on each store, and counts the store calls. It runs under mpirun,
// from ./run bootstrap-bench.

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <functional>

#include "absl/time/clock.h"
#include "base/clock.h"
#include "pg/mpi.h"
#include "pg/registry.h"
#include "tests/pg/store/backing.h"

namespace cohort::test {
namespace {

constexpr int kRepeats = 5;

std::atomic<int> store_calls = 0;

class CountedStore : public KeyValueStore {
 public:
  explicit CountedStore(std::shared_ptr<KeyValueStore> store) : store_(std::move(store)) {}

  absl::Status Set(const std::string& key, const std::string& value) override {
    return Counted().Set(key, value);
  }
  absl::StatusOr<std::optional<std::string>> Get(const std::string& key) override {
    return Counted().Get(key);
  }
  absl::StatusOr<int64_t> Add(const std::string& key, int64_t amount) override {
    return Counted().Add(key, amount);
  }
  absl::Status Delete(const std::string& key) override { return Counted().Delete(key); }

 private:
  KeyValueStore& Counted() {
    ++store_calls;
    return *store_;
  }

  const std::shared_ptr<KeyValueStore> store_;
};

// MPI's own barrier would spin, and take the cores from the ranks that are still working.
void Meet() {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  for (int done = 0; done == 0; absl::SleepFor(absl::Milliseconds(2))) {
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
  }
}

struct Cost {
  double milliseconds;  // Of the slowest rank.
  double calls;         // Of all ranks.
};

Cost Measure(const std::function<absl::Status()>& step) {
  Meet();
  const int before = store_calls;
  const internal::Instant start = internal::Now();
  if (const absl::Status status = step(); !status.ok()) {
    std::fprintf(stderr, "%s\n", status.ToString().c_str());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  Cost cost = {absl::ToDoubleMilliseconds(internal::Now() - start), 0};
  Meet();
  cost.calls = store_calls - before;
  MPI_Allreduce(MPI_IN_PLACE, &cost.milliseconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  MPI_Allreduce(MPI_IN_PLACE, &cost.calls, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  return cost;
}

// Over MPI if rank 0 gives no address.
void Compare(const char* name, std::string address, int rank, int size) {
  address.resize(1024);
  MPI_Bcast(address.data(), address.size(), MPI_CHAR, 0, MPI_COMM_WORLD);
  address.resize(address.find('\0'));
  std::unique_ptr<Registry> registry;
  const Cost create = Measure([&] {
    auto made = Registry::Create(
        address.empty()
            ? MpiBootstrap(MPI_COMM_WORLD)
            : StoreBootstrap(std::make_shared<CountedStore>(*OpenStore(address)), rank, size));
    if (!made.ok()) return made.status();
    registry = *std::move(made);
    return absl::OkStatus();
  });
  std::vector<Cost> initialize, destroy;
  for (int i = 0; i < kRepeats; ++i) {
    initialize.push_back(Measure([&] { return registry->Initialize({.tp = 2, .pp = 2}); }));
    destroy.push_back(Measure([&] {
      const Report report = registry->Destroy();
      return report.clean() ? report.forced : absl::InternalError(report.ToString());
    }));
  }
  const Cost idle = Measure([] {
    absl::SleepFor(absl::Seconds(1));
    return absl::OkStatus();
  });
  if (rank != 0) return;
  std::printf("| %s |", name);
  for (std::vector<Cost> costs : {{create}, initialize, destroy}) {
    std::ranges::sort(costs, {}, &Cost::milliseconds);
    const Cost median = costs[costs.size() / 2];
    std::printf(" %.0f ms, %.0f calls |", median.milliseconds, median.calls / size);
  }
  std::printf(" %.0f calls |\n", idle.calls / size);
  std::fflush(stdout);
}

}  // namespace
}  // namespace cohort::test

int main(int argc, char** argv) {
  using namespace cohort::test;
  int level = 0, rank = 0, size = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  std::optional<Folder> folder;
  std::optional<Valkey> valkey;
  if (rank == 0) {
    folder.emplace();
    valkey.emplace();
    std::printf("The slowest of %d ranks' time, and the mean of their store calls\n\n", size);
    std::printf("| Bootstrap | Create | Initialize | Destroy | An idle second |\n");
    std::printf("|---|---|---|---|---|\n");
  }
  Compare("MPI", "", rank, size);
  Compare("Folder", folder ? "file://" + folder->path() : "", rank, size);
  Compare("Valkey", valkey ? valkey->Address() : "", rank, size);
  Meet();
  MPI_Finalize();
}
