// cohort-doctor: says why a job will not start, or why it is stuck. See docs/doctor.md.
#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "tools/common/any_job.h"
#include "tools/common/layout_flags.h"
#include "tools/common/output.h"
#include "tools/doctor/checkup.h"
#include "tools/doctor/dumps.h"
#include "tools/doctor/explain.h"
#include "topology/names.h"
#include "topology/version.h"

namespace cohort::tools::doctor {
namespace {

constexpr int kFormatVersion = 1;
constexpr const char* kSeverities[] = {"error", "warning", "note"};
// A stuck job of thousands of ranks has about as many waits. JSON has them all.
constexpr size_t kMostFindingsShown = 20;
constexpr size_t kMostValuesShown = 4;

// So that a name or a message can neither drive the terminal nor pass for a line of the report.
std::string Line(std::string_view text, size_t indent) {
  return Wrap(EscapeTerminal(absl::StrReplaceAll(text, {{"\n", " "}, {"\t", " "}})), indent);
}

std::string Text(const Diagnosis& diagnosis) {
  constexpr size_t kValueColumn = 28;
  std::string text;
  for (const auto& [name, holders] : diagnosis.facts) {
    std::vector<std::string> values;
    for (const auto& [value, ranks] : holders) {
      if (values.size() == kMostValuesShown) {
        values.push_back(absl::StrCat("and ", holders.size() - values.size(), " more"));
        break;
      }
      const bool all = std::ssize(ranks) == diagnosis.ranks;
      values.push_back(all ? value : absl::StrCat(value, " (", RanksText(ranks), ")"));
    }
    std::string label = EscapeTerminal(name);
    label.resize(std::max(kValueColumn, label.size() + 2), ' ');
    absl::StrAppend(&text, label, Line(absl::StrJoin(values, "; "), label.size()));
  }
  size_t counts[std::size(kSeverities)] = {};
  size_t seen = 0;
  for (const Finding& finding : diagnosis.findings) {
    ++counts[finding.severity];
    if (++seen > kMostFindingsShown) continue;
    absl::StrAppend(&text, "\n", kSeverities[finding.severity], " [", finding.id, "] ",
                    RanksText(finding.ranks), "\n  ", Line(finding.what, 2), "  ",
                    Line("What to do: " + finding.advice, 2));
  }
  if (seen > kMostFindingsShown) {
    absl::StrAppend(&text, "\n", seen - kMostFindingsShown, " more; --json lists them all\n");
  }
  return absl::StrCat(text, "\n", diagnosis.ranks, " rank(s): ", counts[Finding::kError],
                      " error(s), ", counts[Finding::kWarning], " warning(s), ",
                      counts[Finding::kNote], " note(s)\n");
}

std::string ToJson(const Diagnosis& diagnosis, std::string_view kind) {
  Json facts = Json::object();
  for (const auto& [name, holders] : diagnosis.facts) {
    for (const auto& [value, ranks] : holders)
      facts[name].push_back({{"value", value}, {"ranks", ranks}});
  }
  Json findings = Json::array();
  for (const Finding& finding : diagnosis.findings) {
    findings.push_back({{"id", finding.id},
                        {"severity", kSeverities[finding.severity]},
                        {"ranks", finding.ranks},
                        {"group", finding.group.empty() ? Json() : Json(finding.group)},
                        {"what", finding.what},
                        {"advice", finding.advice}});
  }
  return JsonText({{"format_version", kFormatVersion},
                   {"kind", kind},
                   {"cohort_version", kVersion},
                   {"exit_status", diagnosis.exit_status()},
                   {"ranks", diagnosis.ranks},
                   {"facts", facts},
                   {"findings", findings}});
}

struct Settings {
  Request request;
  std::string backend = "auto";
  std::string json;
  bool explain = false;
  std::vector<std::string> arguments;
};

void AddFlags(CommandLine& cli, Settings& settings) {
  cli.Example("cohort-doctor", "this machine, with or without a GPU");
  cli.Example("mpirun -n 16 cohort-doctor --tp=4 --pp=2 --json=doctor.json",
              "a job's ranks and its layout, with a file for a bug report");
  cli.Example("cohort-doctor --slots --no_trial", "how many multicast slots are free");
  cli.Example("cohort-doctor --explain dump.*.json", "which rank a stuck job is waiting for");
  cli.Add("json", &settings.json,
          "writes the report as JSON; a bare --json prints it in place of the text");
  cli.Add("explain", &settings.explain,
          "reads the files that the ranks wrote from Registry::Dump(); needs no GPU and no MPI");
  cli.TakeArguments(&settings.arguments);
  cli.Section("The checkup");
  Request& request = settings.request;
  cli.Add("trial", &request.trial, "makes, uses and destroys the layout's groups once");
  cli.Add("slots", &request.slots,
          "counts free multicast slots by taking them all for a moment, in which another job on "
          "the node would find none");
  cli.AddChoice("backend", &settings.backend, "for the trial", {"auto", "nccl", "host"});
  cli.Add("deadline", &request.options.deadline, "how long any one step may wait");
  AddBootstrapFlag(cli, &request.bootstrap);
  AddShareGpuFlag(cli, &request.share_gpu);
}

// Flags may follow the dumps, which end up in `settings.arguments`. Gives any text to print.
absl::StatusOr<std::optional<std::string>> Parse(CommandLine& cli, std::vector<std::string> words,
                                                 Settings& settings) {
  // Or it would take the first dump for the file to write.
  std::ranges::replace(words, std::string("--json"), std::string("--json=-"));
  std::vector<std::string> dumps;
  while (!words.empty()) {
    COHORT_ASSIGN_OR_RETURN(std::optional<std::string> text, cli.Parse(words));
    if (text) return text;
    words = std::exchange(settings.arguments, {});
    const auto flag = std::ranges::find_if(words, [](auto& one) { return one.starts_with("--"); });
    dumps.insert(dumps.end(), words.begin(), flag);
    words.erase(words.begin(), flag);
  }
  if (settings.explain && dumps.empty()) {
    return Usage("--explain needs files; name one dump for each rank");
  }
  if (!settings.explain && !dumps.empty()) {
    return Usage("unexpected argument ", internal::Quoted(dumps[0]),
                 "; give --explain to read dumps, or --json=FILE to write a report");
  }
  for (const std::string& flag : cli.given()) {
    if (!settings.explain || flag == "explain" || flag == "json") continue;
    return Usage("--", flag, " is for the checkup, which --explain does not run; leave it out");
  }
  settings.arguments = std::move(dumps);
  return std::nullopt;
}

int Main(int argc, char** argv) {
  CommandLine cli("cohort-doctor", "[FLAGS] | --explain DUMPS...",
                  "Checks what a job would run on, alone or under a launcher, or explains a stuck "
                  "job from its ranks' dumps. Each finding says what to do.");
  Settings settings;
  AddFlags(cli, settings);
  const LayoutFlags layout_flags(cli);
  const bool first = Job::IsFirstRank();
  // Every rank says why, since mpirun may end rank 0 before it could.
  const auto refuse = [&](const absl::Status& error) { return cli.Fail(error, kExitUsage); };
  const auto help = Parse(cli, {argv + std::min(argc, 1), argv + argc}, settings);
  if (!help.ok()) return refuse(help.status());
  if (*help) return !first || WriteReport("-", **help).ok() ? kExitClean : kExitFailure;
  if (first) {
    std::vector<std::string> inputs = settings.arguments;
    inputs.push_back(layout_flags.path());
    const absl::Status writable = CheckReports({{"--json", settings.json}}, inputs);
    if (!writable.ok()) return refuse(writable);
  }

  const auto report = [&](const Diagnosis& diagnosis) {
    absl::Status written;
    if (!settings.json.empty()) {
      const char* kind = settings.explain ? "cohort-explanation" : "cohort-checkup";
      written = WriteReport(settings.json, ToJson(diagnosis, kind));
    }
    // After the file, since a reader such as `head` ends this process by leaving.
    if (!IsStandardOutput(settings.json)) written.Update(WriteReport("-", Text(diagnosis)));
    return written.ok() ? diagnosis.exit_status() : cli.Fail(written, kExitFailure);
  };
  if (settings.explain) {
    if (!first) return kExitClean;
    const absl::StatusOr<Dumps> dumps = ReadDumps(settings.arguments);
    return dumps.ok() ? report(Explain(*dumps)) : refuse(dumps.status());
  }

  Request& request = settings.request;
  request.options.sharing = layout_flags.sharing();
  for (const Backend backend : {Backend::kNccl, Backend::kHost}) {
    if (settings.backend == BackendName(backend)) request.options.backend = backend;
  }
  std::vector<std::string> notes;
  absl::StatusOr<LayoutConfig> config = layout_flags.Load(&notes);
  if (!config.ok()) return refuse(config.status());
  if (first) std::ranges::for_each(notes, [&](const std::string& note) { cli.Note(note); });
  const auto job = StartJob(request.bootstrap, request.share_gpu, request.options.deadline);
  if (!job.ok()) return cli.Fail(job.status(), Job::ExitStatus(job.status()));
  config->world = config->world.value_or((*job)->size());
  const absl::StatusOr<internal::Layout> layout = internal::Layout::Create(*config);
  if (!layout.ok()) return refuse(layout.status());
  return Checkup(request, *layout, **job, report);
}

}  // namespace
}  // namespace cohort::tools::doctor

int main(int argc, char** argv) { return cohort::tools::doctor::Main(argc, argv); }
