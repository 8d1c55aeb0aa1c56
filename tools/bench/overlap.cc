// Whether work on different lanes overlaps.

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "tools/bench/sections.h"
#include "tools/bench/stage.h"

namespace cohort::tools {
namespace {

using Values = Rig::Values;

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

std::string ChannelSettings(const Rig& rig) {
  std::string text =
      absl::StrCat("Both groups have min_ctas = max_ctas = ", rig.options.channels, ".");
  for (const char* name : {"NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_MIN_CTAS",
                           "NCCL_MAX_CTAS", "CUDA_DEVICE_MAX_CONNECTIONS"}) {
    absl::StrAppend(&text, " ", name, " is ", rig.nccl_environment.Get(name).value_or("unset"),
                    ".");
  }
  return text;
}

}  // namespace

Section MeasureOverlap(const Rig& rig) {
  Section section = {"overlap",
                     "An all-gather beside compute, and beside an all-reduce on another lane",
                     {"Overlap is the share of the shorter work that is hidden: 1 is all of it. On "
                      "one stream it should be near 0. Compute is a device fill.",
                      ChannelSettings(rig)}};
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
