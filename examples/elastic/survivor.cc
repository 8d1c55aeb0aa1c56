// A data-parallel trainer that survives a kill. Its last rank is a spare. Start five processes with
// RANK, WORLD_SIZE and COHORT_STORE set, and kill one.

#include <cohort/cohort.h>

#include <iostream>

#include "absl/time/clock.h"
#include "examples/elastic/value.h"

namespace {

constexpr int kSteps = 100;

struct Model {
  int64_t step = 0;
  int64_t weight = 0;
};

absl::StatusOr<int64_t> Reduce(const cohort::Registry& registry, const Value& value, int64_t mine,
                               cohort::ReduceOp op) {
  COHORT_ASSIGN_OR_RETURN(const cohort::Group data, registry.Find(cohort::kData));
  COHORT_RETURN_IF_ERROR(value.Set(mine));
  COHORT_RETURN_IF_ERROR(data.AllReduce(value.data(), value.data(), 1, cohort::kInt64, op));
  COHORT_RETURN_IF_ERROR(data.Synchronize());  // The result counts only if this is OK.
  return value.Get();
}

// A loss can leave ranks a step apart, and a spare has nothing. So all take the newest model first.
absl::Status Train(const cohort::Registry& registry, const Value& value, Model& model) {
  COHORT_ASSIGN_OR_RETURN(const int64_t step, Reduce(registry, value, model.step, cohort::kMax));
  const int64_t offer = model.step == step ? model.weight : INT64_MIN;
  COHORT_ASSIGN_OR_RETURN(const int64_t weight, Reduce(registry, value, offer, cohort::kMax));
  for (model = {step, weight}; model.step < kSteps; ++model.step) {
    absl::SleepFor(absl::Milliseconds(10));  // Forward and backward.
    COHORT_ASSIGN_OR_RETURN(const int64_t gradient,
                            Reduce(registry, value, model.step + 1, cohort::kAverage));
    model.weight += gradient;
    if (model.step % 20 == 0) std::cout << "step " << model.step << '\n' << std::flush;
  }
  return absl::OkStatus();
}

void Tell(const cohort::Registry::Change& change) {
  std::cout << "rank " << change.entered.ToString() << " has the place of rank "
            << change.lost.ToString() << '\n';
}

absl::Status Run() {
  COHORT_ASSIGN_OR_RETURN(cohort::Launch launch, cohort::EnvironmentBootstrap());
  COHORT_ASSIGN_OR_RETURN(const auto registry,
                          cohort::Registry::Create(std::move(launch.bootstrap), {.spares = 1}));
  COHORT_ASSIGN_OR_RETURN(const Value value, Value::On(registry->info().device));
  if (launch.rank < launch.size - 1) {
    COHORT_RETURN_IF_ERROR(registry->Initialize({}));
  } else {
    COHORT_ASSIGN_OR_RETURN(const cohort::Registry::Change change, registry->StandBy());
    if (!change.place) return absl::OkStatus();  // It was never needed.
    Tell(change);
  }

  Model model;
  while (!Train(*registry, value, model).ok()) {
    COHORT_ASSIGN_OR_RETURN(const cohort::Registry::Change change, registry->Recover());
    if (change.lost.empty()) return absl::InternalError("a step has failed, but no rank is lost");
    Tell(change);
  }
  std::cout << "done: weight " << model.weight << '\n';
  const cohort::Report report = registry->Destroy();
  return report.clean() ? absl::OkStatus() : absl::InternalError(report.ToString());
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
