// What a Group adds to a collective.

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "tools/bench/sections.h"
#include "tools/bench/stage.h"

namespace cohort::tools {
namespace {

using Values = Rig::Values;
using enum Comparison::Bound;

// A sample of each way: the group's, then raw NCCL's.
using Pair = std::array<double, 2>;

constexpr int kFewestPairs = 6;

absl::Status AllReduce(const Rig& rig, const Stage& stage, bool raw, size_t bytes) {
  void* const buffer = stage.tracks[0].memory.get();
  const Stream stream = stage.tracks[0].stream.get();
  const size_t count = bytes / sizeof(float);
  return raw ? COHORT_NCCL(*rig.nccl, ncclAllReduce, buffer, buffer, count, ncclFloat32, ncclSum,
                           stage.raw, stream)
             : stage.groups[0].AllReduce(buffer, buffer, count, kFloat32, kSum, stream);
}

struct Batch {
  double first;  // Microseconds in the first call, which follows a wait for the GPU.
  double total;  // Milliseconds until all had run.
  double spent;  // The same with what is not timed.
};

absl::StatusOr<Batch> TimeBatch(const Rig& rig, const std::shared_ptr<Stage>& stage, bool raw,
                                size_t bytes, int calls) {
  const auto step = [=, &rig]() -> absl::StatusOr<Values> {
    Stopwatch spent;
    const Stream stream = stage->tracks[0].stream.get();
    // A step's thread is new, and its first call sets up what CUDA and NCCL keep for each.
    COHORT_RETURN_IF_ERROR(AllReduce(rig, *stage, raw, sizeof(float)));
    COHORT_RETURN_IF_ERROR(rig.Synchronize(stream));
    Stopwatch watch;
    COHORT_RETURN_IF_ERROR(AllReduce(rig, *stage, raw, bytes));
    const double first = watch.Lap();
    for (int i = 1; i < calls; ++i) COHORT_RETURN_IF_ERROR(AllReduce(rig, *stage, raw, bytes));
    COHORT_RETURN_IF_ERROR(rig.Synchronize(stream));
    return Values{first * 1000, first + watch.Lap(), spent.Lap()};
  };
  COHORT_ASSIGN_OR_RETURN(const Rig::Measured measured, rig.Measure(step));
  return Batch{measured.mean[0], measured.most[1], measured.most[2]};
}

// Microseconds in each call while the host runs ahead of the GPU, as it does in training.
absl::StatusOr<std::vector<Pair>> TimeQueueing(const Rig& rig, const std::shared_ptr<Stage>& stage,
                                               size_t bytes, int count) {
  const auto step = [=, &rig]() -> absl::StatusOr<Values> {
    constexpr int kWarmingCalls = 8;
    for (int i = 0; i < kWarmingCalls; ++i) {
      COHORT_RETURN_IF_ERROR(AllReduce(rig, *stage, i % 2 != 0, sizeof(float)));
    }
    Values times(size_t{2} * count);
    Stopwatch watch;
    for (int pair = 0; pair < count; ++pair) {
      for (const int raw : {pair % 2, 1 - pair % 2}) {
        COHORT_RETURN_IF_ERROR(AllReduce(rig, *stage, raw != 0, bytes));
        times[2 * pair + raw] = watch.Lap() * 1000;
      }
    }
    COHORT_RETURN_IF_ERROR(rig.Synchronize(stage->tracks[0].stream.get()));
    return times;
  };
  COHORT_ASSIGN_OR_RETURN(const Rig::Measured measured, rig.Measure(step));
  std::vector<Pair> pairs;
  for (size_t i = 0; i < measured.mean.size(); i += 2) {
    pairs.push_back({measured.mean[i], measured.mean[i + 1]});
  }
  return pairs;
}

constexpr char kOnRatios[] =
    "Each ratio is the median over pairs in alternating order, with its 95% interval. A longer "
    "--budget narrows that.";

// The ratio within a pair cancels whatever drifts.
void Compare(Section& section, const std::string& label, const std::string& what,
             const std::string& unit, const std::vector<Pair>& pairs, Comparison::Bound bound) {
  Values ratios;
  for (const auto& [group, raw] : pairs) {
    section.Add(absl::StrCat(label, ": group ", what), unit, group);
    section.Add(absl::StrCat(label, ": raw ", what), unit, raw);
    ratios.push_back(group / raw);
  }
  section.comparisons.push_back({absl::StrCat(label, ": ", what, ", group / raw"), Median(ratios),
                                 bound, bound == kAtMost ? 1.02 : 0.98, MedianInterval(ratios)});
}

absl::Status CompareAtSize(const Rig& rig, const std::shared_ptr<Stage>& stage, size_t bytes,
                           const std::string& label, Section& section, bool host_time = true) {
  constexpr int kMostPairs = 2000;
  // Any more, and a call may have to wait for room in NCCL's queues.
  constexpr double kMostQueued = 128;
  constexpr double kBatchMilliseconds = 10;
  // The first call at a size may connect another algorithm.
  COHORT_RETURN_IF_ERROR(TimeBatch(rig, stage, true, bytes, 1).status());
  COHORT_ASSIGN_OR_RETURN(const Batch one, TimeBatch(rig, stage, false, bytes, 1));
  const int calls = static_cast<int>(std::clamp(kBatchMilliseconds / one.total, 1.0, kMostQueued));
  const double budget = absl::ToDoubleMilliseconds(rig.options.budget);

  std::vector<Pair> after_wait, bandwidth;
  double left = budget;
  for (int pair = 0; pair < kMostPairs && (pair < kFewestPairs || left > 0); ++pair) {
    after_wait.emplace_back();
    bandwidth.emplace_back();
    for (const int raw : {pair % 2, 1 - pair % 2}) {
      COHORT_ASSIGN_OR_RETURN(const Batch batch, TimeBatch(rig, stage, raw != 0, bytes, calls));
      after_wait.back()[raw] = batch.first;
      bandwidth.back()[raw] = static_cast<double>(bytes) * calls / batch.total / 1000;
      // The ranks must stop together, so they go by a time that they have agreed on.
      left -= batch.spent;
    }
  }
  Compare(section, label, "bandwidth", "MB/s", bandwidth, kAtLeast);
  if (!host_time) return absl::OkStatus();
  const double fitting = std::clamp(budget / one.total, 2.0 * kFewestPairs, kMostQueued);
  COHORT_ASSIGN_OR_RETURN(const std::vector<Pair> queued,
                          TimeQueueing(rig, stage, bytes, static_cast<int>(fitting / 2)));
  Compare(section, label, "host time in a row", "us", queued, kAtMost);
  Compare(section, label, "host time after a wait", "us", after_wait, kAtMost);
  rig.Progress(absl::StrCat(label, ": ", bandwidth.size(), " pairs of batches"));
  return absl::OkStatus();
}

}  // namespace

Section MeasureCollectives(const Rig& rig) {
  Section section = {
      "collectives",
      "An all-reduce over all ranks, through a Group and by raw NCCL on the same communicator",
      {"Watched is the default; unwatched has Options::watch_streams off.", kOnRatios,
       "A call after a wait for the GPU finds the processor's caches cold; calls in a row do "
       "not."}};
  const size_t most = rig.options.max_mib * kMib;
  for (const bool watch : {true, false}) {
    const std::string name = watch ? "watched" : "unwatched";
    OnStage(rig, section, name, [&](const std::shared_ptr<Stage>& stage) -> absl::Status {
      const auto start = [&rig, stage, watch, most]() -> absl::Status {
        COHORT_ASSIGN_OR_RETURN(stage->registry, rig.NewRegistry({.watch_streams = watch}));
        COHORT_ASSIGN_OR_RETURN(stage->groups[0], stage->registry->Default());
        COHORT_ASSIGN_OR_RETURN(stage->raw, stage->groups[0].nccl());
        return stage->tracks[0].Start(rig, most);
      };
      COHORT_RETURN_IF_ERROR(rig.Run(start));
      for (const size_t bytes : {size_t{4}, size_t{4096}, kMib / 4, 16 * kMib, most}) {
        const size_t size = std::min(bytes, most);
        COHORT_RETURN_IF_ERROR(
            CompareAtSize(rig, stage, size, absl::StrCat(SizeText(size), ", ", name), section));
        if (size == most) break;
      }
      return absl::OkStatus();
    });
  }
  return section;
}

Section MeasureChild(const Rig& rig) {
  Section section = {
      "child",
      "An all-reduce over all ranks, on a warm child and by raw NCCL on a communicator of its own",
      {kOnRatios}};
  const size_t most = rig.options.max_mib * kMib;
  OnStage(rig, section, "warm child", [&](const std::shared_ptr<Stage>& stage) -> absl::Status {
    const auto start = [&rig, stage, most]() -> absl::Status {
      COHORT_ASSIGN_OR_RETURN(stage->registry, rig.NewRegistry({.warm = true}));
      COHORT_RETURN_IF_ERROR(stage->registry->Initialize({.tp = rig.size}));
      COHORT_ASSIGN_OR_RETURN(stage->groups[0], stage->registry->Find(kTensor));
      COHORT_ASSIGN_OR_RETURN(stage->groups[1], stage->registry->Default());
      COHORT_ASSIGN_OR_RETURN(stage->raw, stage->groups[1].nccl());
      return stage->tracks[0].Start(rig, most);
    };
    COHORT_RETURN_IF_ERROR(rig.Run(start));
    return CompareAtSize(rig, stage, most, SizeText(most) + ", warm child", section,
                         /*host_time=*/false);
  });
  return section;
}

}  // namespace cohort::tools
