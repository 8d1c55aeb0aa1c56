// A trainer of two ranks sends its weights to an inference engine, which may be killed and started
// again. The group between the two jobs has a registry of its own, so it cannot harm the trainer's.
// With COHORT_STORE set, start `weight-sync trainer 0`, `weight-sync trainer 1` and
// `weight-sync engine`.

#include <cohort/cohort.h>

#include <cstdlib>
#include <iostream>

#include "absl/time/clock.h"
#include "examples/elastic/value.h"

namespace {

using cohort::Registry;

constexpr int kLastVersion = 10;
constexpr int kEngineGpu = 2;

absl::StatusOr<std::unique_ptr<Registry>> Meet(const char* prefix, int rank, int device) {
  const std::string_view address = absl::NullSafeStringView(std::getenv("COHORT_STORE"));
  COHORT_ASSIGN_OR_RETURN(auto store, cohort::OpenStore(address));
  return Registry::Create(cohort::StoreBootstrap(std::move(store), rank, 2, prefix),
                          {.device = device, .watch_ranks = true});
}

// From rank 0 of the link, which is the trainer's.
absl::Status Transfer(Registry& link, const Value& weights) {
  COHORT_ASSIGN_OR_RETURN(const cohort::Group both, link.Default());
  COHORT_RETURN_IF_ERROR(both.Broadcast(weights.data(), 1, cohort::kInt64, /*root=*/0));
  return both.Barrier();
}

absl::Status Publish(std::unique_ptr<Registry>& link, const Value& weights) {
  while (true) {
    if (link == nullptr) {
      COHORT_ASSIGN_OR_RETURN(link, Meet("sync", /*rank=*/0, /*device=*/0));
    }
    const absl::Status sent = Transfer(*link, weights);
    if (sent.ok()) return absl::OkStatus();
    std::cout << "the engine is gone: " << sent.message() << '\n';
    link->Abort();
    link.reset();
  }
}

absl::Status Train(int rank) {
  COHORT_ASSIGN_OR_RETURN(const auto job, Meet("trainer", rank, /*device=*/rank));
  COHORT_ASSIGN_OR_RETURN(const cohort::Group data, job->Default());
  COHORT_ASSIGN_OR_RETURN(const Value weights, Value::On(rank));
  std::unique_ptr<Registry> link;
  for (int version = 1; version <= kLastVersion; ++version) {
    absl::SleepFor(absl::Milliseconds(100));  // Training.
    COHORT_RETURN_IF_ERROR(weights.Set(version));
    COHORT_RETURN_IF_ERROR(
        data.AllReduce(weights.data(), weights.data(), 1, cohort::kInt64, cohort::kAverage));
    COHORT_RETURN_IF_ERROR(data.Synchronize());
    if (rank == 0) COHORT_RETURN_IF_ERROR(Publish(link, weights));
    // Waits on the host. Freeing the link's communicator would wait for any kernel on its GPU.
    COHORT_RETURN_IF_ERROR(data.AgreeOnReplay(std::nullopt).status());
  }
  return absl::OkStatus();
}

absl::Status Serve() {
  COHORT_ASSIGN_OR_RETURN(const auto link, Meet("sync", /*rank=*/1, kEngineGpu));
  COHORT_ASSIGN_OR_RETURN(const Value weights, Value::On(kEngineGpu));
  for (int64_t version = 0; version < kLastVersion;) {
    COHORT_RETURN_IF_ERROR(Transfer(*link, weights));
    COHORT_ASSIGN_OR_RETURN(version, weights.Get());
    std::cout << "serving version " << version << '\n' << std::flush;
  }
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string_view> words(argv + 1, argv + argc);
  absl::Status status = absl::InvalidArgumentError("usage: weight-sync trainer 0|1, or engine");
  if (words.size() == 1 && words[0] == "engine") status = Serve();
  if (words.size() == 2 && words[0] == "trainer") status = Train(words[1] == "0" ? 0 : 1);
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
