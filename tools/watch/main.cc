// cohort-watch: runs any program and fails it if its communicators or GPU resources pile up.

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "tools/common/cli.h"
#include "tools/common/command.h"
#include "tools/common/output.h"
#include "tools/watch/orphans.h"
#include "tools/watch/report.h"

namespace cohort::tools::watch {
namespace {

constexpr char kLibrary[] = "libcohort-watch.so";
constexpr char kNcclHook[] = "NCCL_PROFILER_PLUGIN";
constexpr char kCudaHook[] = "CUDA_INJECTION64_PATH";

struct Settings {
  bool MustSeeAll() const {
    return strict ||
           std::ranges::any_of(criteria.limits, [](auto limit) { return limit.has_value(); });
  }

  std::vector<std::string> command;
  Criteria criteria;
  std::string json;
  std::string junit;
  bool driver = true;
  bool strict = false;
  bool quiet = false;
};

absl::StatusOr<int64_t> ParseLimit(std::string_view text, bool bytes) {
  const std::string lower = absl::AsciiStrToLower(text);
  std::string_view number = lower;
  double scale = 1;
  if (bytes) {
    if (!absl::ConsumeSuffix(&number, "ib")) absl::ConsumeSuffix(&number, "b");
    const size_t unit = number.empty() ? number.npos : std::string_view("kmgt").find(number.back());
    if (unit != number.npos) {
      scale = int64_t{1024} << (10 * unit);
      number.remove_suffix(1);
    }
  }
  double value = 0;
  if (absl::SimpleAtod(number, &value) && value >= 0 && value * scale < 1e18 &&
      (bytes || value == static_cast<int64_t>(value))) {
    return value * scale;
  }
  return Usage("\"", text, "\" is not ",
               bytes ? "a size such as 512MiB or 1.5G" : "a whole number");
}

void Declare(CommandLine& cli, Settings& settings) {
  cli.TakeArguments(&settings.command);
  cli.Add("startup", &settings.criteria.startup,
          "how many communicators the program may make in a row as its start-up");
  cli.Add("steady", &settings.criteria.steady,
          "how long a run without new communicators must be to count as a steady phase");
  cli.Add("strict", &settings.strict,
          "fail (3) if nothing was seen, a count was unavailable or growth could not be judged");
  cli.Add("driver", &settings.driver,
          "watch the driver too; --no_driver leaves CUPTI to the program's own profiler");
  cli.Section("Limits on each process's peak");
  for (const auto& [name, gauge] : {std::pair{"max_communicators", kCommunicators},
                                    {"max_multicast_objects", kMulticastObjects},
                                    {"max_driver_memory", kDriverMemory},
                                    {"max_pinned_memory", kPinnedMemory}}) {
    const bool bytes = kGauges[gauge].bytes;
    cli.Add({.name = name,
             .placeholder = bytes ? "SIZE" : "N",
             .help = absl::StrCat("the most ", kGauges[gauge].label, " at one time"),
             .set = [bytes, limit = &settings.criteria.limits[gauge]](std::string_view text) {
               COHORT_ASSIGN_OR_RETURN(*limit, ParseLimit(text, bytes));
               return absl::OkStatus();
             }});
  }
  cli.Section("Reports (inside a launcher, each rank adds .rankN to a file's name)");
  cli.Add("json", &settings.json, "also write the report as JSON");
  cli.Add("junit", &settings.junit, "also write it as JUnit XML");
  cli.Add("quiet", &settings.quiet, "print nothing if the verdict is clean");
  cli.Example("cohort-watch -- torchrun --nproc_per_node=8 train.py", "all ranks of one machine");
  cli.Example("mpirun -n 16 cohort-watch --json=watch.json -- ./trainer",
              "a watcher for each rank, on any number of machines");
  cli.Example("cohort-watch --max_communicators=24 --junit=leaks.xml -- pytest tests/", "in CI");
}

// Keeps the ranks of a job from overwriting one another's reports.
std::string PathForThisRank(const std::string& path) {
  const auto [rank, ranks] = LauncherRank();
  if (ranks < 2 || path.empty() || !IsFile(path)) return path;
  const size_t name = path.rfind('/') + 1;
  size_t dot = path.rfind('.');
  if (dot == path.npos || dot <= name) dot = path.size();
  return absl::StrCat(path.substr(0, dot), ".rank", rank, path.substr(dot));
}

absl::StatusOr<std::string> MakeFolder() {
  const char* const chosen = std::getenv("TMPDIR");
  const std::string parent = chosen != nullptr && *chosen != '\0' ? chosen : "/tmp";
  std::string folder = parent + "/cohort-watch.XXXXXX";
  const bool made = mkdtemp(folder.data()) != nullptr;
  const int seal = made ? open((folder + kSeal).c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600) : -1;
  if (seal >= 0) {
    close(seal);
    return std::filesystem::absolute(folder).string();
  }
  const int error = errno;
  if (made) rmdir(folder.c_str());
  return absl::ErrnoToStatus(error, "cannot make a folder in " + parent + " (set TMPDIR)");
}

// Points a hook at the library, unless another tool has it. Then it gives the reason.
std::string TakeHook(const char* variable, const std::string& library) {
  const char* const set = std::getenv(variable);
  const std::string_view holder = set != nullptr ? set : "";
  if (!holder.empty() && holder != "none" && !holder.ends_with(kLibrary)) {
    return absl::StrCat(variable, " is already set, to ", holder, "; unset it");
  }
  setenv(variable, library.c_str(), 1);
  return "";
}

void AddOnce(std::vector<std::string>& lines, std::string line) {
  if (std::find(lines.begin(), lines.end(), line) == lines.end()) lines.push_back(std::move(line));
}

// Where a gap goes that may hide a peak.
std::vector<std::string>& BlindSpots(const Settings& settings, Report& report) {
  return settings.MustSeeAll() ? report.unchecked : report.notes;
}

// Judges the traces, and says what could not be seen.
void Assess(std::vector<Trace> traces, const Settings& settings, Report& report) {
  std::vector<std::string>& gaps = settings.strict ? report.unchecked : report.notes;
  std::set<int> ranks_seen;
  int ranks = 0;
  int ranks_started = 0;
  bool communicators = false;
  bool bound = false;
  for (Trace& trace : traces) {
    for (int gauge = 0; gauge < kGaugeCount; ++gauge) {
      const std::string& reason = trace.unavailable[gauge];
      if (reason.empty()) continue;
      if (settings.criteria.limits[gauge]) {
        AddOnce(report.unchecked,
                absl::StrCat("the limit on ", kGauges[gauge].label, " was not checked: ", reason));
      }
      const bool chosen = gauge != kCommunicators && !settings.driver;
      AddOnce(chosen ? report.notes : gaps,
              absl::StrCat(gauge == kCommunicators ? "communicators" : "the driver's counts",
                           " are unavailable: ", reason));
    }
    if (trace.records.empty()) continue;
    ranks_seen.insert(trace.rank);
    ranks = std::max(ranks, trace.ranks);
    ranks_started = std::max(ranks_started, trace.ranks_started);
    communicators |= trace.Count(Record::kMade) > 0 || !trace.unavailable[kCommunicators].empty();
    bound |=
        trace.records.back().bindings_made > 0 || !trace.unavailable[kMulticastBindings].empty();
    Judgement judgement = Judge(trace, report.end, settings.criteria);
    if (judgement.basis.empty() && settings.strict) {
      AddOnce(gaps, "a process ran too few cycles to judge growth; run more");
    }
    report.processes.push_back({std::move(trace), std::move(judgement)});
  }
  if (report.processes.empty()) {
    if (settings.MustSeeAll()) {
      report.unchecked.push_back(
          absl::StrCat(settings.strict ? "--strict" : "a limit",
                       " needs a program that is seen to use NCCL or a GPU"));
    }
    return;
  }
  if (!communicators && settings.criteria.limits[kCommunicators].value_or(0) > 0) {
    report.unchecked.emplace_back(
        "the limit on communicators was not checked: none was seen, and NCCL reports them only "
        "from "
        "2.27 on and while the program leaves NCCL_PROFILER_PLUGIN alone");
  }
  if (!bound) report.notes.emplace_back("NVLS not exercised: no multicast binding was made");
  if (LauncherRank().second < 2 && std::ssize(ranks_seen) < ranks) {
    (std::ssize(ranks_seen) < ranks_started ? BlindSpots(settings, report) : gaps)
        .push_back(absl::StrCat("only ", ranks_seen.size(), " of ", ranks,
                                " ranks were seen; for other machines, put cohort-watch inside "
                                "the launcher"));
  }
}

absl::StatusOr<Report> Watch(const Settings& settings) {
  COHORT_ASSIGN_OR_RETURN(const std::string library, FindBesideTool(kLibrary));
  COHORT_ASSIGN_OR_RETURN(const std::string folder, MakeFolder());
  setenv(kFolderVariable, folder.c_str(), 1);
  setenv(kNoDriverVariable, settings.driver ? "" : "1", 1);
  Report report;
  const std::string nccl_problem = TakeHook(kNcclHook, library);
  if (const std::string problem = settings.driver ? TakeHook(kCudaHook, library) : "";
      !problem.empty()) {
    report.notes.push_back("the driver is watched only from the first communicator on: " + problem);
  }

  report.command = settings.command;
  report.begin = Nanoseconds();
  const Orphans orphans;
  const absl::StatusOr<Ending> ending = RunCommand("cohort-watch", settings.command);
  report.end = Nanoseconds();
  if (const std::vector<std::string> survivors = orphans.Survivors(); !survivors.empty()) {
    BlindSpots(settings, report)
        .push_back(absl::StrCat(survivors[0], survivors.size() > 1 ? " and others" : "",
                                " outlived the program, and what follows is not watched; have the "
                                "program wait for its children"));
  }
  absl::StatusOr<std::vector<Trace>> traces = TakeTraces(folder);
  if (unlink((folder + kSeal).c_str()) != 0) {
    report.unchecked.emplace_back(
        "some events were lost: a process ran out of descriptors, or TMPDIR is full or was "
        "emptied");
  }
  rmdir(folder.c_str());
  COHORT_RETURN_IF_ERROR(ending.status());
  report.status = ending->status;
  report.signal = ending->signal;
  if (!traces.ok()) {
    report.unchecked.emplace_back(traces.status().message());
    return report;
  }
  for (Trace& trace : *traces) {
    trace.unavailable[kCommunicators] = nccl_problem;
    // An orphan may have worked on.
    if (!trace.records.empty()) report.end = std::max(report.end, trace.records.back().nanoseconds);
  }
  Assess(*std::move(traces), settings, report);
  return report;
}

int Main(int argc, char** argv) {
  Settings settings;
  CommandLine cli("cohort-watch", "[FLAGS] -- COMMAND...",
                  "Runs a program unchanged, and reports on standard error how its NCCL "
                  "communicators, multicast objects and driver memory went. If the program fails, "
                  "that status is passed on; otherwise steady growth or a passed limit gives 1.");
  Declare(cli, settings);
  if (const std::optional<int> status = cli.Handle(argc, argv)) return *status;
  if (settings.command.empty()) {
    return cli.Fail(Usage("give a command to run, as in: cohort-watch -- "
                          "torchrun --nproc_per_node=8 train.py"),
                    kExitUsage);
  }
  const std::array files = {std::pair{PathForThisRank(settings.json), &ToJson},
                            std::pair{PathForThisRank(settings.junit), &ToJunit}};
  const absl::Status writable =
      CheckReports({{"--json", files[0].first}, {"--junit", files[1].first}});
  if (!writable.ok()) return cli.Fail(writable, kExitUsage);

  const absl::StatusOr<Report> report = Watch(settings);
  if (!report.ok()) return cli.Fail(report.status(), kExitFailure);
  if (!settings.quiet || report->verdict() != "clean") std::fputs(ToText(*report).c_str(), stderr);
  int status = report->unchecked.empty() ? kExitClean : kExitFailure;
  for (const auto& [path, format] : files) {
    const absl::Status written =
        path.empty() ? absl::OkStatus() : WriteReport(path, format(*report));
    if (!written.ok()) status = cli.Fail(written, kExitFailure);
  }
  if (report->signal != 0) EndBy(report->signal);
  return report->status != 0 ? report->status : report->leaks() ? kExitLeak : status;
}

}  // namespace
}  // namespace cohort::tools::watch

int main(int argc, char** argv) { return cohort::tools::watch::Main(argc, argv); }
