// usage: simulate FIRST_SEED COUNT [changes]
// Runs the scenarios of those seeds, of calls or else of changes of ranks.
// With a count of 1 it tells the scenario's course.
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "tests/coordination/changes.h"

int main(int argc, char** argv) {
  using namespace cohort::test;  // NOLINT(google-build-using-namespace)
  uint64_t first = 0;
  uint64_t count = 0;
  const bool changes = argc == 4 && std::string_view(argv[3]) == "changes";
  if (argc != (changes ? 4 : 3) || !absl::SimpleAtoi(argv[1], &first) ||
      !absl::SimpleAtoi(argv[2], &count)) {
    std::cerr << "usage: simulate FIRST_SEED COUNT [changes]\n";
    return 2;
  }
  Outcome total;
  int64_t huge = 0;
  int64_t violations = 0;
  for (uint64_t seed = first; seed - first < count; ++seed) {
    const Scenario scenario = changes ? Scenario::OfChanges(seed) : Scenario::FromSeed(seed);
    if (count == 1) std::cout << scenario.ToString() << "\n";
    const Outcome outcome = (changes ? SimulateChanges : Simulate)(
        scenario, PlantedBug::kNone, count == 1 ? &std::cout : nullptr);
    total.calls += outcome.calls;
    total.verdicts += outcome.verdicts;
    total.views += outcome.views;
    huge += scenario.size == 4096;
    if (!outcome.violated) continue;
    ++violations;
    std::cout << absl::StrFormat("VIOLATION: %s; replay it with ./run simulate%s --seed=%d\n",
                                 outcome.violation, changes ? " --changes" : "", seed);
  }
  std::cout << absl::StrFormat(
      "simulated seeds %d to %d (%d with 4096 ranks): %d calls, %d namings of ranks, %d changes "
      "of view, %d violations\n",
      first, first + count - 1, huge, total.calls, total.verdicts, total.views, violations);
  return violations == 0 ? 0 : 1;
}
