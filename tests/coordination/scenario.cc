#include "tests/coordination/scenario.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace cohort::test {
namespace {

constexpr uint64_t kOneHugeIn = 25'000;

absl::Duration Millis(int count) { return absl::Milliseconds(count); }

// Single ranks, or a run of them as when a node goes. The first ranks lead, so they go most often.
void KillFromTheStart(Scenario& scenario, Random& random, int most) {
  const int count = 1 + random.Below(most);
  const int first = random.OneIn(2) ? 0 : random.Below(scenario.size - count + 1);
  const bool scattered = random.OneIn(2);
  for (int i = 0; i < count; ++i) {
    scenario.faults.push_back({Fault::kDie, scattered ? random.Below(scenario.size) : first + i});
  }
}

void MakeRollCall(Scenario& scenario, Random& random) {
  scenario.promise = Scenario::kExactNames;
  scenario.starts_with_roll_call = true;
  const bool huge = scenario.size > 64;
  const absl::Duration call = huge              ? Millis(1)
                              : random.OneIn(3) ? Millis(50)
                                                : random.UpTo(Millis(50));
  scenario.store_call.assign(scenario.size, call);
  scenario.timeout = absl::Seconds(huge                  ? 4
                                   : scenario.size <= 8  ? 6
                                   : scenario.size <= 16 ? 9
                                                         : 15);
  if (!huge && random.OneIn(4)) {
    for (absl::Duration& one : scenario.store_call) one = random.OneIn(2) ? call : call / 50;
    scenario.timeout *= 2;
  }
  scenario.skew = random.UpTo(scenario.timeout / 8);
  KillFromTheStart(scenario, random, huge ? 32 : std::min(scenario.size - 1, 8));
}

void MakeRecovery(Scenario& scenario, Random& random) {
  scenario.promise = Scenario::kRecovery;
  scenario.size = std::max(scenario.size, 5);
  scenario.timeout = absl::Seconds(1);
  scenario.store_call.assign(scenario.size, random.OneIn(4) ? Millis(1) : Millis(0));
  scenario.delay = random.UpTo(Millis(2));
  scenario.recoveries = 8;
  for (int deaths = 1 + random.Below(2); deaths > 0; --deaths) {
    scenario.faults.push_back({Fault::kDie, random.OneIn(3) ? 0 : random.Below(scenario.size),
                               random.Below(12 << random.Below(4))});
  }
}

void MakeStorm(Scenario& scenario, Random& random) {
  scenario.timeout = Millis(200) + random.UpTo(Millis(random.OneIn(8) ? 6000 : 1500));
  const bool store = random.OneIn(2);
  const absl::Duration call = Millis(1) + random.UpTo(Millis(random.OneIn(8) ? 400 : 15));
  // With a deadline that is only just long enough, queues are longest against the answer bound.
  if (store && random.OneIn(8)) scenario.timeout = call * (50 + random.Below(70));
  scenario.store_call.assign(scenario.size, store ? call : Millis(0));
  scenario.delay = store ? Millis(0) : random.UpTo(Millis(random.OneIn(4) ? 50 : 2));
  scenario.skew = random.UpTo(scenario.timeout / (random.OneIn(4) ? 1 : 16));
  scenario.starts_with_roll_call = random.OneIn(4);
  scenario.recoveries = random.Below(4);
  for (int faults = random.Below(5); faults > 0; --faults) {
    auto kind = static_cast<Fault::Kind>(random.Below(Fault::kPartition + 1));
    if (!store && (kind == Fault::kStall || kind == Fault::kStallAll)) kind = Fault::kPartition;
    if (store && kind == Fault::kPartition) kind = Fault::kStall;
    scenario.faults.push_back({kind, random.OneIn(4) ? 0 : random.Below(scenario.size),
                               random.OneIn(3) ? -1 : random.Below(6 << random.Below(4)),
                               Instant() + random.UpTo(2 * scenario.timeout),
                               random.UpTo(scenario.timeout * (1 << random.Below(4)) / 2)});
  }
}

}  // namespace

Scenario Scenario::FromSeed(uint64_t seed) {
  Random random(seed);
  Scenario scenario{.seed = seed};
  if (seed % kOneHugeIn == 0) {
    scenario.size = 4096;
    MakeRollCall(scenario, random);
    return scenario;
  }
  scenario.size = 2 + random.Below(random.OneIn(200) ? 63 : random.OneIn(20) ? 15 : 6);
  const int kind = random.Below(10);
  (kind == 0 ? MakeRollCall : kind <= 2 ? MakeRecovery : MakeStorm)(scenario, random);
  return scenario;
}

// Faults follow one another closely, so that many strike during a change.
Scenario Scenario::OfChanges(uint64_t seed) {
  Random random(seed);
  const int founders = 2 + random.Below(random.OneIn(500) ? 63 : random.OneIn(20) ? 15 : 5);
  Scenario scenario{.seed = seed,
                    .timeout = absl::Minutes(10),
                    .joiners = random.OneIn(3) ? 1 + random.Below(2) : 0,
                    .spares = random.Below(std::min(founders, 3)),
                    .takes_all = random.OneIn(4)};
  scenario.size = founders + scenario.joiners;
  const bool store = random.OneIn(16);
  scenario.store_call.assign(scenario.size, store ? Millis(1) + random.UpTo(Millis(9)) : Millis(0));
  scenario.delay = store ? Millis(0) : random.UpTo(Millis(random.OneIn(4) ? 50 : 2));
  const bool calm = random.OneIn(3);
  if (calm) scenario.promise = Scenario::kRecovery;
  Instant at = Instant() + random.UpTo(Millis(300));
  for (int rank = founders; rank < scenario.size; ++rank) {
    scenario.faults.push_back({Fault::kJoin, rank, -1, at + random.UpTo(Millis(1500))});
  }
  for (int faults = 1 + random.Below(3); faults > 0; --faults) {
    const Fault::Kind weather[] = {Fault::kFreeze, store ? Fault::kStall : Fault::kPartition,
                                   store ? Fault::kStallAll : Fault::kPartition};
    const Fault::Kind kind = !calm && random.OneIn(2) ? weather[random.Below(3)]
                             : random.OneIn(4)        ? Fault::kLeave
                                                      : Fault::kDie;
    scenario.faults.push_back({kind, random.OneIn(4) ? 0 : random.Below(scenario.size), -1, at,
                               random.UpTo(Millis(random.OneIn(2) ? 1400 : 3000))});
    at = at + random.UpTo(Millis(random.OneIn(3) ? 100 : 2000));
  }
  return scenario;
}

std::string Scenario::ToString() const {
  constexpr const char* kKinds[] = {
      "dies",           "freezes",      "stalls",           "comes late",           "aborts",
      "fails its work", "works slowly", "stalls the store", "is the first cut off", "leaves",
      "joins"};
  std::string text = absl::StrCat("seed ", seed, ": ", size, " ranks, a deadline of ",
                                  absl::FormatDuration(timeout), ", store calls of up to ",
                                  absl::FormatDuration(std::ranges::max(store_call)));
  if (joiners + spares > 0) absl::StrAppend(&text, ", ", joiners, " to join, ", spares, " spare");
  for (const Fault& fault : faults) {
    absl::StrAppend(&text, "\n  rank ", fault.rank, " ", kKinds[fault.kind],
                    fault.after_packets >= 0
                        ? absl::StrCat(" after ", fault.after_packets, " packets")
                        : " at " + absl::FormatDuration(fault.at - Instant()),
                    ", for ", absl::FormatDuration(fault.length));
  }
  return text;
}

}  // namespace cohort::test
