// What a Group adds to a collective, and whether work on different lanes overlaps.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tools/bench/sections.h"
#include "tools/bench/sides.h"

namespace cohort::tools {
namespace {

using Values = Rig::Values;
using enum Comparison::Bound;

constexpr size_t kMib = size_t{1} << 20;

std::string SizeText(size_t bytes) {
  return bytes >= kMib   ? absl::StrCat(bytes / kMib, " MiB")
         : bytes >= 1024 ? absl::StrCat(bytes / 1024, " KiB")
                         : absl::StrCat(bytes, " B");
}

// A buffer of zeros, which stay zeros under any sum, and a stream to work on it.
struct Track {
  absl::Status Start(const Rig& rig, size_t bytes) {
    COHORT_ASSIGN_OR_RETURN(stream, gpu::MakeStream(rig.device));
    COHORT_ASSIGN_OR_RETURN(memory, gpu::MakeDeviceMemory(rig.device, bytes));
    COHORT_RETURN_IF_ERROR(COHORT_CU(rig.device->driver(), cuMemsetD8Async,
                                     gpu::Address(memory.get()), 0, bytes, stream.get()));
    return rig.Synchronize(stream.get());
  }

  gpu::DeviceMemory memory;
  gpu::Stream stream;
};

// What a section's steps share. A step that hangs keeps it alive.
struct Stage {
  std::array<Track, 3> tracks;
  std::unique_ptr<Registry> registry;
  std::array<Group, 2> groups;
  ncclComm_t raw = nullptr;
};

// Runs part of a section on a stage of its own, and notes a failure.
void OnStage(const Rig& rig, Section& section, const std::string& name,
             const std::function<absl::Status(const std::shared_ptr<Stage>&)>& body) {
  const auto stage = std::make_shared<Stage>();
  absl::Status status = body(stage);
  if (status.ok()) {
    status = rig.Run([stage] {
      stage->registry = nullptr;
      stage->tracks = {};
      return absl::OkStatus();
    });
  }
  if (status.ok()) return;
  section.failed.emplace_back(name, status);
  SetAside(stage);
}

struct Batch {
  double host;   // Microseconds in the median call.
  double total;  // Milliseconds until all had run.
  double spent;  // The same with what is not timed.
};

absl::StatusOr<Batch> TimeBatch(const Rig& rig, const std::shared_ptr<Stage>& stage, bool raw,
                                size_t bytes, int calls) {
  const auto step = [&rig, stage, raw, count = bytes / sizeof(float),
                     calls]() -> absl::StatusOr<Values> {
    Stopwatch spent;
    void* const buffer = stage->tracks[0].memory.get();
    const Stream stream = stage->tracks[0].stream.get();
    const auto call = [&](size_t elements) {
      return raw ? COHORT_NCCL(*rig.nccl, ncclAllReduce, buffer, buffer, elements, ncclFloat32,
                               ncclSum, stage->raw, stream)
                 : stage->groups[0].AllReduce(buffer, buffer, elements, kFloat32, kSum, stream);
    };
    // A step's thread is new, and its first call sets up what CUDA and NCCL keep for each.
    COHORT_RETURN_IF_ERROR(call(1));
    COHORT_RETURN_IF_ERROR(rig.Synchronize(stream));
    Values host(calls);
    Stopwatch whole, each;
    for (double& time : host) {
      COHORT_RETURN_IF_ERROR(call(count));
      time = each.Lap() * 1000;
    }
    COHORT_RETURN_IF_ERROR(rig.Synchronize(stream));
    const double total = whole.Lap();
    return Values{Median(std::move(host)), total, spent.Lap()};
  };
  COHORT_ASSIGN_OR_RETURN(const Rig::Measured measured, rig.Measure(step));
  return Batch{measured.mean[0], measured.most[1], measured.most[2]};
}

// Pairs of batches in alternating order. The ratio within a pair cancels whatever drifts.
absl::Status CompareAtSize(const Rig& rig, const std::shared_ptr<Stage>& stage, size_t bytes,
                           const std::string& label, Section& section) {
  constexpr int kFewestPairs = 6, kMostPairs = 2000;
  constexpr double kBatchMilliseconds = 10;
  // The first call at a size may connect another algorithm.
  COHORT_RETURN_IF_ERROR(TimeBatch(rig, stage, true, bytes, 1).status());
  COHORT_ASSIGN_OR_RETURN(const Batch one, TimeBatch(rig, stage, false, bytes, 1));
  const int calls = static_cast<int>(std::clamp(kBatchMilliseconds / one.total, 1.0, 128.0));

  Values host_ratios, bandwidth_ratios;
  double left = absl::ToDoubleMilliseconds(rig.options.budget);
  for (int pair = 0; pair < kMostPairs && (pair < kFewestPairs || left > 0); ++pair) {
    std::array<Batch, 2> batches = {};  // The group's, then raw NCCL's.
    for (const int raw : {pair % 2, 1 - pair % 2}) {
      COHORT_ASSIGN_OR_RETURN(batches[raw], TimeBatch(rig, stage, raw != 0, bytes, calls));
      const std::string name = absl::StrCat(label, raw != 0 ? ": raw " : ": group ");
      section.Add(name + "host time", "us", batches[raw].host);
      section.Add(name + "bandwidth", "MB/s",
                  static_cast<double>(bytes) * calls / batches[raw].total / 1000);
    }
    // The ranks must stop together, so they go by a time that they have agreed on.
    left -= batches[0].spent + batches[1].spent;
    host_ratios.push_back(batches[0].host / batches[1].host);
    bandwidth_ratios.push_back(batches[1].total / batches[0].total);
  }
  section.comparisons.push_back({label + ": host time, group / raw", Median(host_ratios), kAtMost,
                                 1.02, MedianInterval(host_ratios)});
  section.comparisons.push_back({label + ": bandwidth, group / raw", Median(bandwidth_ratios),
                                 kAtLeast, 0.98, MedianInterval(bandwidth_ratios)});
  rig.Progress(absl::StrFormat("%s: host time %.3f, bandwidth %.3f of raw NCCL's", label,
                               Median(host_ratios), Median(bandwidth_ratios)));
  return absl::OkStatus();
}

// The kinds of work that may overlap, each with a track of its own.
enum Work { kGather, kTraffic, kCompute };
constexpr std::array<const char*, 3> kWorkNames = {"all-gather", "all-reduce", "compute"};

struct Load {
  std::array<size_t, 3> bytes;
  std::array<int, 3> calls = {1, 1, 1};
};

absl::Status Enqueue(const Rig& rig, const Stage& stage, Work work, size_t bytes, Stream stream) {
  std::byte* const buffer = stage.tracks[work].memory.get();
  const size_t piece = bytes / rig.size;
  switch (work) {
    case kGather:
      return stage.groups[work].AllGather(buffer + piece * rig.rank, buffer, piece, kUint8, stream);
    case kTraffic:
      return stage.groups[work].AllReduce(buffer, buffer, bytes / 4, kFloat32, kSum, stream);
    case kCompute:
      break;
  }
  return COHORT_CU(rig.device->driver(), cuMemsetD8Async, gpu::Address(buffer), 0, bytes, stream);
}

// Milliseconds for the works, each on its own stream or all on one.
absl::StatusOr<double> TimeWorks(const Rig& rig, const std::shared_ptr<Stage>& stage,
                                 const Load& load, const std::vector<Work>& works,
                                 bool one_stream = false) {
  const auto step = [=, &rig]() -> absl::StatusOr<Values> {
    const auto stream = [&](Work work) {
      return stage->tracks[one_stream ? 0 : work].stream.get();
    };
    int most = 0;
    for (const Work work : works) most = std::max(most, load.calls[work]);
    Stopwatch watch;
    // Evenly mixed, since a call may wait for room behind earlier ones of its kind.
    std::array<int, 3> done = {};
    for (int turn = 1; turn <= most; ++turn) {
      for (const Work work : works) {
        if (done[work] * most >= turn * load.calls[work]) continue;
        ++done[work];
        COHORT_RETURN_IF_ERROR(Enqueue(rig, *stage, work, load.bytes[work], stream(work)));
      }
    }
    for (const Work work : works) COHORT_RETURN_IF_ERROR(rig.Synchronize(stream(work)));
    return Values{watch.Lap()};
  };
  COHORT_ASSIGN_OR_RETURN(const Rig::Measured measured, rig.Measure(step));
  return measured.most[0];
}

// Sets each work's number of calls so that all take about as long.
absl::Status Calibrate(const Rig& rig, const std::shared_ptr<Stage>& stage, Load& load) {
  const double goal = std::min(absl::ToDoubleMilliseconds(rig.options.budget) / 20, 1000.0);
  // The first pass warms up, the second guesses, and the third corrects for fixed costs.
  for (int pass = 0; pass < 3; ++pass) {
    for (const Work work : {kGather, kTraffic, kCompute}) {
      COHORT_ASSIGN_OR_RETURN(const double took, TimeWorks(rig, stage, load, {work}));
      if (pass == 0) continue;
      load.calls[work] =
          static_cast<int>(std::clamp(std::round(load.calls[work] * goal / took), 1.0, 20000.0));
    }
  }
  return absl::OkStatus();
}

absl::Status TimeOverlap(const Rig& rig, const std::shared_ptr<Stage>& stage, const Load& load,
                         Section& section) {
  const auto time = [&](const std::string& name, const std::vector<Work>& works,
                        bool one_stream = false) -> absl::Status {
    COHORT_ASSIGN_OR_RETURN(const double took, TimeWorks(rig, stage, load, works, one_stream));
    section.Add(name, "ms", took);
    return absl::OkStatus();
  };
  const auto with = [](Work work) { return absl::StrCat("all-gather with ", kWorkNames[work]); };
  const std::string control = ", on one stream";
  for (int turn = 0; turn < rig.options.repetitions; ++turn) {
    for (const Work work : {kGather, kTraffic, kCompute}) {
      COHORT_RETURN_IF_ERROR(time(kWorkNames[work], {work}));
    }
    for (const Work work : {kTraffic, kCompute}) {
      COHORT_RETURN_IF_ERROR(time(with(work), {kGather, work}));
      COHORT_RETURN_IF_ERROR(time(with(work) + control, {kGather, work}, true));
    }
  }
  for (const Work work : {kTraffic, kCompute}) {
    const double first = *section.MedianOf(kWorkNames[kGather]);
    const double second = *section.MedianOf(kWorkNames[work]);
    for (const std::string& name : {with(work), with(work) + control}) {
      section.comparisons.push_back(
          {"overlap: " + name,
           (first + second - *section.MedianOf(name)) / std::min(first, second)});
    }
  }
  return absl::OkStatus();
}

std::string ChannelSettings(int channels) {
  std::string text = absl::StrCat("Both groups have min_ctas = max_ctas = ", channels, ".");
  for (const char* name : {"NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_MIN_CTAS",
                           "NCCL_MAX_CTAS", "CUDA_DEVICE_MAX_CONNECTIONS"}) {
    const char* value = std::getenv(name);
    absl::StrAppend(&text, " ", name, " is ", value != nullptr ? value : "unset", ".");
  }
  return text;
}

}  // namespace

Section MeasureCollectives(const Rig& rig) {
  Section section = {
      "collectives",
      "An all-reduce over all ranks, through a Group and by raw NCCL on the same communicator",
      {"Watched is the default; unwatched has Options::watch_streams off. Each ratio is the median "
       "over pairs of batches, with its 95% interval. A longer --budget narrows that."}};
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

Section MeasureOverlap(const Rig& rig) {
  Section section = {"overlap",
                     "An all-gather beside compute, and beside an all-reduce on another lane",
                     {"Overlap is the share of the shorter work that is hidden: 1 is all of it. On "
                      "one stream it should be near 0. Compute is a device fill.",
                      ChannelSettings(rig.options.channels)}};
  const size_t most = rig.options.max_mib * kMib;
  Load load = {{std::min(8 * kMib, most), std::min(4 * kMib, most), most}};
  OnStage(rig, section, "overlap", [&](const std::shared_ptr<Stage>& stage) -> absl::Status {
    const auto start = [&rig, stage, load]() -> absl::Status {
      COHORT_ASSIGN_OR_RETURN(stage->registry, rig.NewRegistry({}));
      const std::vector<int> all = Members::Range(0, rig.size).ToVector();
      for (const Work work : {kGather, kTraffic}) {
        const GroupSpec spec = {
            .name = kWorkNames[work],
            .lane = work == kGather ? "weights" : "gradients",
            .options = {.min_ctas = rig.options.channels, .max_ctas = rig.options.channels}};
        COHORT_ASSIGN_OR_RETURN(stage->groups[work], stage->registry->NewGroup(all, spec));
      }
      for (const Work work : {kGather, kTraffic, kCompute}) {
        COHORT_RETURN_IF_ERROR(stage->tracks[work].Start(rig, load.bytes[work]));
      }
      return absl::OkStatus();
    };
    COHORT_RETURN_IF_ERROR(rig.Run(start));
    COHORT_RETURN_IF_ERROR(Calibrate(rig, stage, load));
    std::string calibrated = "Calibrated to";
    for (const Work work : {kGather, kTraffic, kCompute}) {
      absl::StrAppend(&calibrated, " ", load.calls[work], " x ", SizeText(load.bytes[work]), " of ",
                      kWorkNames[work], work == kCompute ? "." : ",");
    }
    section.notes.push_back(calibrated);
    return TimeOverlap(rig, stage, load, section);
  });
  return section;
}

}  // namespace cohort::tools
