// How long each side takes to make, use and destroy a layout's groups, and what it holds for them.

#include <mpi.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <future>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tools/bench/sections.h"
#include "tools/bench/sides.h"
#include "tools/common/output.h"

namespace cohort::tools {
namespace {

using Values = Rig::Values;
using enum Comparison::Bound;

// A side, and how one repetition of it is timed.
struct Entry {
  std::string name;
  std::shared_ptr<Side> side;
  std::vector<std::string> figures;  // What follows the name, for each value of a repetition.
  std::function<absl::StatusOr<Values>()> repetition;
  bool failed = false;
};

std::vector<std::string> Phases() { return {"", ": create", ": use", ": destroy"}; }

// In the order of Phases.
absl::StatusOr<Values> TimeCycle(Side& side, absl::FunctionRef<absl::Status()> use_groups) {
  Stopwatch watch;
  COHORT_RETURN_IF_ERROR(side.Create());
  const double create = watch.Lap();
  COHORT_RETURN_IF_ERROR(use_groups());
  const double use = watch.Lap();
  COHORT_RETURN_IF_ERROR(side.Destroy());
  const double destroy = watch.Lap();
  return Values{create + use + destroy, create, use, destroy};
}

Entry Cold(std::string name, const std::shared_ptr<Side>& side) {
  return {std::move(name), side, Phases(),
          [side] { return TimeCycle(*side, [&] { return side->Use(); }); }};
}

Entry Warm(const Rig& rig) {
  const auto side = std::make_shared<CohortSide>(rig, Options{.warm = true});
  std::vector<std::string> figures = Phases();
  for (const std::string& phase : Phases()) figures.push_back(", lanes at once" + phase);
  return {"warm", side, figures, [side]() -> absl::StatusOr<Values> {
            Values times;
            for (const bool own_streams : {false, true}) {
              MPI_Barrier(MPI_COMM_WORLD);
              COHORT_ASSIGN_OR_RETURN(const Values cycle,
                                      TimeCycle(*side, [&] { return side->Use(own_streams); }));
              times.insert(times.end(), cycle.begin(), cycle.end());
            }
            return times;
          }};
}

Entry Kept(const Rig& rig) {
  const auto side = std::make_shared<CohortSide>(rig, Options{.keep_idle = 64});
  return {"kept",
          side,
          {"", ": create", ": use", ": recycle", ": without the use"},
          [side]() -> absl::StatusOr<Values> {
            Stopwatch watch;
            COHORT_RETURN_IF_ERROR(side->Create());
            const double create = watch.Lap();
            COHORT_RETURN_IF_ERROR(side->Use());
            const double use = watch.Lap();
            MPI_Barrier(MPI_COMM_WORLD);  // Or the wait for a peer's use would count.
            watch.Lap();
            const Report report = side->registry().Recycle();
            const double recycle = watch.Lap();
            COHORT_RETURN_IF_ERROR(CohortSide::StatusOf(report));
            if (report.Count("communicator", Report::kReleased) > 0) {
              return absl::ResourceExhaustedError(
                  "Recycle did not keep every communicator, so the next cycle would not be a kept "
                  "one; GPU memory or slots are short, so run fewer --sides at once");
            }
            return Values{create + use + recycle, create, use, recycle, create + recycle};
          }};
}

// Of the whole device, for each rank on it, once all ranks have come this far.
absl::StatusOr<double> MibInUse(const Rig& rig) {
  size_t free = 0, total = 0;
  MPI_Barrier(MPI_COMM_WORLD);
  COHORT_RETURN_IF_ERROR(COHORT_CU(rig.device->driver(), cuMemGetInfo, &free, &total));
  MPI_Barrier(MPI_COMM_WORLD);
  return static_cast<double>(total - free) / (1 << 20) / rig.ranks_per_device;
}

constexpr const char* kMemoryFigure = "memory given back";

Entry Sleeping(const Rig& rig) {
  const auto side = std::make_shared<CohortSide>(rig, Options());
  std::vector<Registry::SuspendMode> modes = {Registry::kReleaseCommunicators};
  if (gpu::nccl::kSuspend.In(rig.nccl->version)) modes.push_back(Registry::kKeepCommunicators);
  std::vector<std::string> figures;
  for (const Registry::SuspendMode mode : modes) {
    const char* const way = mode == Registry::kKeepCommunicators ? ", by NCCL: " : ", by release: ";
    for (const char* what : {"suspend", "resume", "the first use", kMemoryFigure}) {
      figures.push_back(absl::StrCat(way, what));
    }
  }
  return {"sleep", side, figures, [&rig, side, modes]() -> absl::StatusOr<Values> {
            COHORT_RETURN_IF_ERROR(side->Create());
            COHORT_RETURN_IF_ERROR(side->Use());
            Values values;
            for (const Registry::SuspendMode mode : modes) {
              COHORT_ASSIGN_OR_RETURN(const double awake, MibInUse(rig));
              Stopwatch watch;
              COHORT_ASSIGN_OR_RETURN(const Report report, side->registry().Suspend(mode));
              values.push_back(watch.Lap());
              COHORT_RETURN_IF_ERROR(CohortSide::StatusOf(report));
              COHORT_ASSIGN_OR_RETURN(const double asleep, MibInUse(rig));
              watch.Lap();
              COHORT_RETURN_IF_ERROR(side->registry().Resume());
              values.push_back(watch.Lap());
              COHORT_RETURN_IF_ERROR(side->Use());
              values.insert(values.end(), {watch.Lap(), awake - asleep});
            }
            COHORT_RETURN_IF_ERROR(side->Destroy());
            return values;
          }};
}

// Only cycles that start while a teardown is under way count, and none is left for the next side.
Entry Background(const Rig& rig) {
  const auto side = std::make_shared<CohortSide>(rig, Options());
  return {"background", side, Phases(),
          [side, burst = rig.options.burst]() -> absl::StatusOr<Values> {
            std::vector<std::shared_future<Report>> reports;
            double create = 0, use = 0, destroy = 0;
            Stopwatch watch;
            for (int cycle = 0; cycle <= burst; ++cycle) {
              const double share = cycle == 0 ? 0 : 1.0 / burst;
              COHORT_RETURN_IF_ERROR(side->Create());
              create += share * watch.Lap();
              COHORT_RETURN_IF_ERROR(side->Use());
              use += share * watch.Lap();
              reports.push_back(side->registry().DestroyInBackground());
              destroy += share * watch.Lap();
            }
            for (const auto& report : reports) {
              COHORT_RETURN_IF_ERROR(CohortSide::StatusOf(report.get()));
            }
            return Values{create + use + destroy, create, use, destroy};
          }};
}

// The other layout is pure data parallelism, or pure tensor parallelism if that is the first.
LayoutConfig OtherLayout(const Rig& rig) {
  const LayoutConfig& first = rig.layout.config();
  return {.tp = first.tp * first.pp * first.cp * first.ep == 1 ? rig.size : 1};
}

Entry Reconfiguring(const Rig& rig) {
  const auto side = std::make_shared<CohortSide>(rig, Options{.keep_idle = 64});
  const auto change = [side](const LayoutConfig& layout, Values& times) -> absl::Status {
    Stopwatch watch;
    COHORT_ASSIGN_OR_RETURN(const Report report, side->registry().Reconfigure(layout));
    const double call = watch.Lap();
    COHORT_RETURN_IF_ERROR(side->Use());
    const double use = watch.Lap();
    COHORT_RETURN_IF_ERROR(side->Use(/*own_streams=*/true));
    times.insert(times.end(), {call, call + use, call + watch.Lap()});
    return CohortSide::StatusOf(report);
  };
  return {"reconfigure",
          side,
          {": same layout", ": same layout, with a use", ": same layout, lanes at once",
           ": kept layout", ": kept layout, with a use", ": kept layout, lanes at once"},
          [&rig, side, change]() -> absl::StatusOr<Values> {
            if (side->registry().groups().empty()) COHORT_RETURN_IF_ERROR(side->Create());
            Values times, untimed;
            COHORT_RETURN_IF_ERROR(change(rig.layout.config(), times));
            COHORT_RETURN_IF_ERROR(change(OtherLayout(rig), untimed));
            COHORT_RETURN_IF_ERROR(change(rig.layout.config(), times));
            return times;
          }};
}

Entry NewEntry(const Rig& rig, const std::string& name) {
  if (name == "background") return Background(rig);
  if (name == "warm") return Warm(rig);
  if (name == "kept") return Kept(rig);
  if (name == "sleep") return Sleeping(rig);
  if (name == "reconfigure") return Reconfiguring(rig);
  if (name == "raw-in-turn") return Cold(name, NewRawSide(rig, RawWay::kInTurn));
  if (name == "raw-grouped") return Cold(name, NewRawSide(rig, RawWay::kGrouped));
  if (name == "raw-single") return Cold(name, NewRawSide(rig, RawWay::kSingle));
  if (name == "pytorch") return Cold(name, NewPyTorchSide(rig, PyTorchWay::kNewGroup));
  if (name == "pytorch-async") return Cold(name, NewPyTorchSide(rig, PyTorchWay::kAsync));
  if (name == "pytorch-split") return Cold(name, NewPyTorchSide(rig, PyTorchWay::kSplit));
  const Sharing sharing = name == "sharing-all" ? Sharing::kAll : Sharing::kLanes;
  return Cold(name, std::make_shared<CohortSide>(rig, Options{.sharing = sharing}));
}

std::function<absl::Status()> MakeAndUse(const std::shared_ptr<Side>& side) {
  return [side] {
    COHORT_RETURN_IF_ERROR(side->Create());
    return side->Use();
  };
}

bool HasFootprint(const std::string& name) {
  return name == "cohort" || name == "sharing-all" || name == "pytorch" || name == "pytorch-split";
}

absl::StatusOr<double> CountEntries(pid_t pid, const char* folder) {
  const std::string path = absl::StrCat("/proc/", pid, "/", folder);
  std::error_code error;
  const std::filesystem::directory_iterator entries(path, error);
  if (error) return absl::ErrnoToStatus(error.value(), path);
  return std::ranges::distance(entries);
}

constexpr std::array<std::pair<const char*, const char*>, 3> kHeld = {
    {{"GPU memory", "MiB"}, {"descriptors", ""}, {"threads", ""}}};

// In the order of kHeld. Only differences mean anything.
absl::StatusOr<Values> Held(const Rig& rig, pid_t pid) {
  COHORT_ASSIGN_OR_RETURN(const double memory, MibInUse(rig));
  COHORT_ASSIGN_OR_RETURN(const double descriptors, CountEntries(pid, "fd"));
  COHORT_ASSIGN_OR_RETURN(const double threads, CountEntries(pid, "task"));
  return Values{memory, descriptors, threads};
}

class Contest {
 public:
  Contest(const Rig& rig, const Lifecycle& wanted) : rig_(rig), wanted_(wanted) {
    for (const std::string& name : SideNames()) {
      if (std::ranges::count(rig.options.sides, name) == 0) continue;
      if (wanted.cycles || HasFootprint(name)) entries_.push_back(NewEntry(rig, name));
    }
  }

  // Starts every side and runs it once, since a first cycle loads code and fills pools.
  void WarmUp(Section& section) {
    ForEach(section, [&](Entry& entry) -> absl::Status {
      COHORT_RETURN_IF_ERROR(entry.side->Start(entry.side));
      section.notes.push_back(absl::StrCat(entry.name, ": ", entry.side->Describe(), "."));
      COHORT_ASSIGN_OR_RETURN(const auto times, rig_.Measure(entry.repetition));
      rig_.Progress(absl::StrFormat("warm-up %s: %.1f ms", entry.name, times.most[0]));
      return absl::OkStatus();
    });
  }

  void Time(Section& section) {
    for (int turn = 1; turn <= rig_.options.repetitions; ++turn) {
      ForEach(section, [&](Entry& entry) -> absl::Status {
        COHORT_ASSIGN_OR_RETURN(const auto times, rig_.Measure(entry.repetition));
        for (size_t i = 0; i < entry.figures.size(); ++i) {
          section.Add(entry.name + entry.figures[i],
                      entry.figures[i].ends_with(kMemoryFigure) ? "MiB" : "ms", times.most[i]);
        }
        rig_.Progress(absl::StrFormat("%d/%d %s: %.1f ms", turn, rig_.options.repetitions,
                                      entry.name, times.most[0]));
        return absl::OkStatus();
      });
    }
    TimeSecondUse(section);
    const auto faster = [&](const std::string& side, const std::string& other, double on_four,
                            double on_eight) {
      section.Compare(absl::StrCat(other, " / ", side), other, side, kAtLeast,
                      Target(on_four, on_eight));
    };
    faster("cohort", "raw-in-turn", 2, 1.2);
    faster("sharing-all", "raw-in-turn", 4, 0);
    section.Compare("cohort / raw-grouped", "cohort", "raw-grouped", kAtMost, Target(1.1, 1.1));
    section.Compare("cohort / raw-single", "cohort", "raw-single", kAtMost, {});
    faster("cohort", "pytorch", rig_.on_switch ? 2.9 : 3, rig_.on_switch ? 2.7 : 1.6);
    faster("warm", "pytorch", rig_.on_switch ? 12 : 10, rig_.on_switch ? 5 : 6);
    faster("warm, lanes at once", "pytorch-async", 0, 0);
    faster("kept: without the use", "pytorch", 200, 200);
    faster("cohort", "pytorch-split", 1, 1);
    faster("sharing-all", "pytorch", 0, 0);
    faster("background", "pytorch", 4, 2);
    for (const std::string layout : {"reconfigure: same layout", "reconfigure: kept layout"}) {
      faster(layout, "pytorch", 100, 100);
      faster(layout + ", with a use", "pytorch", 20, 20);
      faster(layout + ", lanes at once", "pytorch-async", 20, 20);
    }
  }

  // Adds the phases of the three ways to cycle from their traces, and writes the cold one if asked.
  void Trace(Section& section) {
    ForEach(section, [&](Entry& entry) -> absl::Status {
      const bool cold = entry.name == "cohort";
      if (rig_.rank != 0 || !(cold || entry.name == "warm" || entry.name == "kept")) {
        return absl::OkStatus();
      }
      const std::string trace = static_cast<CohortSide&>(*entry.side).registry().Trace();
      for (auto& [name, samples] : SpansOf(trace)) {
        section.figures.push_back(
            {absl::StrCat(entry.name, ", traced: ", name), "ms", std::move(samples)});
      }
      if (!cold || rig_.options.trace.empty()) return absl::OkStatus();
      const absl::Status written = WriteReport(rig_.options.trace, trace);
      if (!written.ok()) section.failed.emplace_back("--trace", written);
      return absl::OkStatus();
    });
  }

  void Weigh(Section& section) {
    ForEach(section, [&](Entry& entry) -> absl::Status {
      if (!HasFootprint(entry.name)) return absl::OkStatus();
      const auto held = [&rig = rig_, side = entry.side] { return Held(rig, side->pid()); };
      COHORT_ASSIGN_OR_RETURN(const auto before, rig_.Measure(held));
      COHORT_RETURN_IF_ERROR(rig_.Run(MakeAndUse(entry.side)));
      COHORT_ASSIGN_OR_RETURN(const auto during, rig_.Measure(held));
      for (size_t i = 0; i < kHeld.size(); ++i) {
        section.Add(absl::StrCat(entry.name, ": ", kHeld[i].first), kHeld[i].second,
                    during.mean[i] - before.mean[i]);
      }
      return rig_.Run([side = entry.side] { return side->Destroy(); });
    });
    for (const auto& [what, unit] : kHeld) {
      section.Compare(absl::StrCat("cohort / pytorch: ", what), absl::StrCat("cohort: ", what),
                      absl::StrCat("pytorch: ", what), kAtMost, Target(0.5, 0.6));
    }
  }

  void Stop(Section& section) {
    ForEach(section,
            [&](Entry& entry) { return rig_.Run([side = entry.side] { return side->Stop(); }); });
  }

 private:
  // The floor under a Reconfigure with a use: that use alone, on communicators that are connected.
  void TimeSecondUse(Section& section) {
    ForEach(section, [&](Entry& entry) -> absl::Status {
      if (entry.name != "raw-in-turn") return absl::OkStatus();
      COHORT_RETURN_IF_ERROR(rig_.Run(MakeAndUse(entry.side)));
      const auto use = [side = entry.side]() -> absl::StatusOr<Values> {
        Stopwatch watch;
        COHORT_RETURN_IF_ERROR(side->Use());
        return Values{watch.Lap()};
      };
      for (int turn = 0; turn < rig_.options.repetitions; ++turn) {
        COHORT_ASSIGN_OR_RETURN(const auto time, rig_.Measure(use));
        section.Add("raw-in-turn: a second use", "ms", time.most[0]);
      }
      return rig_.Run([side = entry.side] { return side->Destroy(); });
    });
  }

  // Zero stands for no target.
  std::optional<double> Target(double on_four, double on_eight) const {
    const double target = wanted_.standard_ranks == 4   ? on_four
                          : wanted_.standard_ranks == 8 ? on_eight
                                                        : 0;
    return target > 0 ? std::optional(target) : std::nullopt;
  }

  // A side that fails drops out, and the others go on.
  void ForEach(Section& section, const std::function<absl::Status(Entry&)>& action) {
    for (Entry& entry : entries_) {
      if (entry.failed) continue;
      const absl::Status status = action(entry);
      if (status.ok()) continue;
      entry.failed = true;
      rig_.Progress(absl::StrCat(entry.name, " drops out: ", status.message()));
      if (absl::IsUnimplemented(status)) {
        section.skipped.emplace_back(entry.name, status);
      } else {
        section.failed.emplace_back(entry.name, status);
        SetAside(entry.side);
      }
    }
  }

  const Rig& rig_;
  const Lifecycle wanted_;
  std::vector<Entry> entries_;
};

}  // namespace

std::vector<std::string> SideNames() {
  return {"cohort",      "sharing-all",   "warm",         "kept",        "background",
          "reconfigure", "sleep",         "raw-in-turn",  "raw-grouped", "raw-single",
          "pytorch",     "pytorch-async", "pytorch-split"};
}

void MeasureLifecycle(const Rig& rig, const Lifecycle& wanted,
                      const std::function<void(Section)>& publish) {
  Section cycles = {"cycles",
                    "A cycle: create, one all-reduce on each group of several members, destroy",
                    {"The sides take turns. Each time is the slowest rank's, so parts need not add "
                     "up. Counts and traced phases are rank 0's, the latter with the warm-up."}};
  Section footprint = {"footprint",
                       "Held for the groups",
                       {"By a rank on average: after their use, less before their making. GPU "
                        "memory is the device's, divided among the ranks on it."}};
  Contest contest(rig, wanted);
  contest.WarmUp(wanted.cycles ? cycles : footprint);
  if (wanted.cycles) {
    contest.Time(cycles);
    contest.Trace(cycles);
    if (!wanted.footprint) contest.Stop(cycles);
    publish(std::move(cycles));
  }
  if (wanted.footprint) {
    contest.Weigh(footprint);
    contest.Stop(footprint);
    publish(std::move(footprint));
  }
}

}  // namespace cohort::tools
