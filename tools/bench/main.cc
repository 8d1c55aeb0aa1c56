// cohort-bench: Cohort against raw NCCL and PyTorch, in one run.

#include <malloc.h>
#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <iostream>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tools/bench/sections.h"
#include "tools/common/cli.h"
#include "tools/common/layout_flags.h"
#include "tools/common/mpi_job.h"
#include "tools/common/output.h"
#include "topology/plan.h"
#include "topology/version.h"

namespace cohort::tools {
namespace {

LayoutConfig StandardLayout(int ranks) {
  if (ranks % 4 != 0) return {.tp = ranks % 2 == 0 ? 2 : 1};
  return {.tp = 2, .pp = 2, .ep = ranks % 8 == 0 ? 2 : 1, .etp = 1};
}

double HeapKib() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<double>(heap.uordblks + heap.hblkhd) / 1024;
}

// `suffix` follows the names of the figures.
void MeasurePlans(const LayoutConfig& config, const std::string& suffix, Section& section) {
  constexpr int kSamples = 101;
  // Each is kept, or the next would be built from the allocator's cache, which counts as in use.
  std::vector<std::pair<internal::Layout, internal::Plan>> plans;
  plans.reserve(kSamples);
  for (int i = 0; i < kSamples; ++i) {
    const double before = HeapKib();
    Stopwatch watch;
    const auto layout = internal::Layout::Create(config);
    if (!layout.ok()) {
      section.failed.emplace_back("planning", layout.status());
      return;
    }
    const int rank = i * (*config.world - 1) / (kSamples - 1);
    plans.emplace_back(*layout, internal::MakePlan(*layout, rank, Sharing::kLanes));
    const double took = watch.Lap(), held = HeapKib() - before;
    section.Add("time" + suffix, "us", took * 1000);
    section.Add("memory" + suffix, "KiB", held);
  }
  section.comparisons.push_back(
      {"time in ms" + suffix, *section.MedianOf("time" + suffix) / 1000, Comparison::kAtMost, 1});
  section.comparisons.push_back({"memory in MiB" + suffix,
                                 *section.MedianOf("memory" + suffix) / 1024, Comparison::kAtMost,
                                 1});
}

Section MeasurePlanning() {
  constexpr int kWorld = 131072;
  Section section = {
      "planning",
      "One rank's plan in a world of 131,072",
      {"tp 8, pp 16, cp 2, ep 64, etp 1, and a mesh of 5 axes with 4 further kinds; from the "
       "config "
       "to the communicators, for ranks spread over the world. Memory is the heap that layout and "
       "plan hold."}};
  MeasurePlans({.world = kWorld, .tp = 8, .pp = 16, .cp = 2, .ep = 64, .etp = 1}, "", section);
  MeasurePlans(
      {.world = kWorld,
       .mesh = {{"pipe", 16}, {"replica", -1}, {"shard", 64}, {"context", 2}, {"tensor", 8}},
       .groups = {"replica+shard", "shard+context", "pipe+shard+tensor",
                  "pipe+replica+shard+context+tensor"}},
      ", mesh", section);
  return section;
}

Setting DescribeRig(const Rig& rig) {
  const gpu::Driver& driver = rig.device->driver();
  std::array<char, 256> name = {};
  driver.cuDeviceGetName(name.data(), name.size() - 1, rig.device->handle());
  const LayoutConfig& layout = rig.layout.config();
  return {
      {"device", name.data()},
      {"cuda", absl::StrCat(driver.version / 1000, ".", driver.version % 1000 / 10)},
      {"nccl", absl::StrCat(gpu::NcclVersionText(rig.nccl->version), " from ", rig.nccl->path)},
      {"ranks",
       absl::StrCat(rig.size, rig.ranks_per_device > 1
                                  ? absl::StrCat("; ", rig.ranks_per_device, " share one GPU",
                                                 rig.on_switch ? " on the emulated switch"
                                                               : " over loopback sockets")
                                  : ", each with its own GPU")},
      {"layout", !layout.mesh.empty()
                     ? MeshText(rig.layout.mesh().axes())
                     : absl::StrFormat("tp %d, pp %d, cp %d, ep %d, etp %d", layout.tp, layout.pp,
                                       layout.cp, layout.ep, layout.etp.value_or(layout.tp))},
  };
}

// Prints each section as it ends and keeps the JSON file up to date, so a run that is cut short
// loses one section at most.
class Publisher {
 public:
  Publisher(const CommandLine& cli, bool first_rank, std::string json)
      : cli_(cli), first_rank_(first_rank), json_(std::move(json)) {}

  void Describe(const Setting& setting) {
    for (const auto& [name, value] : setting) {
      Print(absl::StrFormat("%-8s %s\n", name, EscapeTerminal(value)));
      setting_.emplace_back(name, value);
    }
  }

  void Publish(Section section) {
    Print(section.ToText());
    for (const auto& [what, why] : section.failed) {
      status_ = absl::IsDataLoss(why) || status_ == kExitLeak ? kExitLeak : kExitFailure;
    }
    sections_.push_back(std::move(section));
    if (!IsStandardOutput(json_)) Write();
  }

  // The exit status, which is the same on every rank.
  int Finish(const BenchOptions& options, const Lockstep& lockstep) {
    if (IsStandardOutput(json_)) Write();
    const Fuse fuse = MeetingFuse(options);
    return *lockstep.FromFirstRank(status_);
  }

 private:
  void Print(const std::string& text) const {
    if (first_rank_) (IsStandardOutput(json_) ? std::cerr : std::cout) << text << std::flush;
  }

  void Write() {
    if (!first_rank_ || json_.empty()) return;
    const absl::Status written = WriteReport(json_, ToJson(setting_, sections_));
    if (!written.ok()) status_ = cli_.Fail(written, kExitFailure);
  }

  const CommandLine& cli_;
  const bool first_rank_;
  const std::string json_;
  Setting setting_;
  std::vector<Section> sections_;
  int status_ = kExitClean;
};

void AddFlags(CommandLine& cli, BenchOptions& options) {
  cli.Add("sides", &options.sides, "who takes part in cycles and footprint", SideNames());
  cli.Add("repetitions", &options.repetitions, "timed turns of each side, after a warm-up", 1);
  cli.Add("burst", &options.burst, "timed cycles in one turn of the background side", 1);
  cli.Add("budget", &options.budget,
          "time for each size of collective; overlap's works take a twentieth of it each");
  cli.Add("max_mib", &options.max_mib, "the largest collective, in MiB", 1, 16384);
  cli.Add("channels", &options.channels, "CTAs of each group in the overlap section", 1, 64);
  cli.Add("python", &options.python, "the interpreter that has PyTorch", "PROGRAM");
  cli.Add("trace", &options.trace, "write rank 0's phases in Cohort's cycles, for Perfetto");
  cli.Add("deadline", &options.deadline, "how long one turn may take before its side drops out");
  cli.Add("quiet", &options.quiet, "show no progress");
  AddShareGpuFlag(cli, &options.share_gpu);
  cli.Example("mpirun -n 4 cohort-bench --share_gpu --json=bench.json", "everything, on one GPU");
  cli.Example("mpirun -n 8 cohort-bench --sections=cycles --sides=cohort,pytorch", "one contest");
  cli.Example("cohort-bench --sections=planning", "needs no GPU");
}

// Ranks that take different steps would wait for one another without end.
absl::Status CheckSameWork(const std::vector<std::string>& sections, const BenchOptions& options,
                           const internal::Layout& layout, const Lockstep& lockstep) {
  std::map<std::string, std::string> work = layout.Describe();
  work.insert({{"sections", absl::StrJoin(sections, ",")},
               {"sides", absl::StrJoin(options.sides, ",")},
               {"repetitions", absl::StrCat(options.repetitions)},
               {"burst", absl::StrCat(options.burst)},
               {"budget", absl::FormatDuration(options.budget)},
               {"max_mib", absl::StrCat(options.max_mib)},
               {"channels", absl::StrCat(options.channels)}});
  const Fuse fuse = MeetingFuse(options);
  return lockstep.CheckSame(work, "give all the same flags");
}

int Main(int argc, char** argv) {
  CommandLine cli("cohort-bench", "[FLAGS]",
                  "Measures Cohort against raw NCCL and PyTorch in one run. Start it under mpirun. "
                  "Targets are shown for the layouts that it picks for 4 and 8 ranks; missing one "
                  "does not change the exit status.");
  std::vector<std::string> sections = {"planning",    "cycles", "footprint",
                                       "collectives", "child",  "overlap"};
  std::string json;
  BenchOptions options = {.sides = SideNames(), .trace = ""};
  cli.Add("sections", &sections, "what to measure", sections);
  cli.Add("json", &json, "also write the results, with every sample, as JSON");
  AddFlags(cli, options);
  const LayoutFlags layout_flags(cli);
  const bool first_rank = MpiJob::IsFirstRank();
  if (const std::optional<int> status = cli.Handle(argc, argv, !first_rank)) return *status;

  const auto wants = [&](const char* name) { return std::ranges::count(sections, name) > 0; };
  // Every rank says why, since mpirun may end rank 0 before it could.
  const auto refuse = [&](const absl::Status& why) { return cli.Fail(why, kExitUsage); };
  if (sections.empty() || options.sides.empty()) {
    return refuse(Usage(sections.empty() ? "--sections" : "--sides",
                        " is empty; name some, or leave it out for all"));
  }
  if (cli.Given("sharing")) {
    return refuse(
        Usage("both ways of sharing are sides here: use --sides=cohort or --sides=sharing-all"));
  }
  if (!options.trace.empty() &&
      (!wants("cycles") || std::ranges::count(options.sides, "cohort") == 0)) {
    return refuse(Usage("--trace needs the section cycles and the side cohort"));
  }
  if (first_rank) {
    const absl::Status writable =
        CheckReports({{"--json", json}, {"--trace", options.trace}}, {layout_flags.path()});
    if (!writable.ok()) return refuse(writable);
  }
  std::vector<std::string> notes;
  absl::StatusOr<LayoutConfig> config = layout_flags.Load(&notes);
  if (!config.ok()) return refuse(config.status());
  for (const std::string& note : notes) {
    if (first_rank) cli.Note(note);
  }

  const auto job = MpiJob::Start(options.share_gpu, options.deadline);
  if (!job.ok()) return cli.Fail(job.status(), MpiJob::ExitStatus(job.status()));
  const int ranks = (*job)->size();
  if (!layout_flags.given()) config = StandardLayout(ranks);
  config->cpu_twins = false;
  const auto layout = LayoutFor(*config, ranks);
  if (!layout.ok()) return refuse(layout.status());
  Mailbox& mailbox = (*job)->NewMailbox(/*tag=*/100);  // The raw sides use the lowest tags.
  const Lockstep lockstep(mailbox, **job, AwaitRank);
  if (const absl::Status same = CheckSameWork(sections, options, *layout, lockstep); !same.ok()) {
    return refuse(same);
  }

  Publisher publisher(cli, first_rank, json);
  publisher.Describe({{"cohort", std::string(kVersion)}});
  const bool lifecycle = wants("cycles") || wants("footprint");
  const bool needs_gpu = lifecycle || wants("collectives") || wants("child") || wants("overlap");
  const absl::StatusOr<Rig> rig = needs_gpu ? Rig::Open(options, *layout, **job, lockstep)
                                            : absl::StatusOr<Rig>(absl::CancelledError());
  if (absl::IsInvalidArgument(rig.status())) return refuse(rig.status());
  if (rig.ok()) publisher.Describe(DescribeRig(*rig));
  if (wants("planning") && first_rank) publisher.Publish(MeasurePlanning());
  if (rig.ok()) {
    if (lifecycle) {
      MeasureLifecycle(*rig,
                       {wants("cycles"), wants("footprint"), layout_flags.given() ? 0 : ranks},
                       [&](Section section) { publisher.Publish(std::move(section)); });
    }
    if (wants("collectives")) publisher.Publish(MeasureCollectives(*rig));
    if (wants("child")) publisher.Publish(MeasureChild(*rig));
    if (wants("overlap")) publisher.Publish(MeasureOverlap(*rig));
  } else if (needs_gpu) {
    publisher.Publish({.name = "gpu",
                       .title = "The other sections need a GPU and NCCL",
                       .failed = {{"start", rig.status()}}});
  }
  const int status = publisher.Finish(options, lockstep);
  if (status == kExitClean || !rig.ok()) return status;
  // A failed side may have left a thread inside NCCL or MPI, on which a shutdown would wait.
  const Fuse fuse = MeetingFuse(options);
  MPI_Barrier(MPI_COMM_WORLD);
  std::_Exit(status);
}

}  // namespace
}  // namespace cohort::tools

int main(int argc, char** argv) { return cohort::tools::Main(argc, argv); }
