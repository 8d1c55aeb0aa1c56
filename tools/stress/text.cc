#include <algorithm>
#include <cstdio>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tools/common/output.h"
#include "tools/stress/render.h"

namespace cohort::tools::stress {
namespace {

constexpr size_t kMostProblems = 8;

void Print(std::FILE* file, std::string_view text) {
  std::fputs(EscapeTerminal(text).c_str(), file);
  std::fflush(file);
}

void AddProblems(std::vector<std::string>& lines, std::string_view kind,
                 const std::vector<Problem>& problems) {
  for (size_t i = 0; i < std::min(problems.size(), kMostProblems); ++i) {
    lines.push_back(absl::StrCat(kind, ": ", RanksText(problems[i].ranks), ": ", problems[i].text));
  }
  if (problems.size() > kMostProblems) {
    lines.push_back(
        absl::StrCat(kind, ": ", problems.size() - kMostProblems, " more, which --json lists"));
  }
}

std::string PhaseTable(const Summary& summary) {
  if (summary.phases.empty()) return "";
  std::string text =
      absl::StrFormat("\n%-48s %11s %11s %11s\n", "phase", "median ms", "max ms", "worst rank");
  for (const PhaseRow& row : summary.phases) {
    absl::StrAppendFormat(&text, "%-48s %11.2f %11.2f %11d\n", row.name, row.median_ms, row.max_ms,
                          row.worst_rank);
  }
  return text;
}

std::string ResourceTable(const Summary& summary) {
  if (summary.cycles == 0) return "";
  std::string text =
      absl::StrFormat("\n%-48s %11s %11s %11s\n", "resource", "first", "last", "worst rank");
  std::map<std::string, std::vector<std::string_view>> unavailable;
  for (const ResourceRow& row : summary.resources) {
    const Series& series = row.series;
    if (row.measure.cumulative) continue;
    if (row.state == ResourceRow::kUnavailable) {
      unavailable[series.unavailable].push_back(row.measure.label);
      continue;
    }
    // Each of these has a count beside it, which says as much.
    if (row.measure.bytes && series.peak == 0) continue;
    absl::StrAppendFormat(&text, "%-48s %11s %11s %11d  %s\n", row.measure.label,
                          witness::FormatAmount(series.samples[0], row.measure.bytes),
                          witness::FormatAmount(series.last, row.measure.bytes), row.worst_rank,
                          row.state == ResourceRow::kGrowing ? "GROWING" : row.StateName());
  }
  for (const auto& [reason, labels] : unavailable) {
    absl::StrAppend(&text, "not counted: ", labels[0],
                    labels.size() > 1 ? absl::StrCat(" and ", labels.size() - 1, " more") : "",
                    ": ", reason, "\n");
  }
  return text;
}

}  // namespace

void Say(const Settings& settings, std::string_view text) {
  const bool taken = IsStandardOutput(settings.json) || IsStandardOutput(settings.junit) ||
                     IsStandardOutput(settings.html) || IsStandardOutput(settings.trace);
  Print(taken ? stderr : stdout, text);
}

void Complain(std::string_view message) {
  Print(stderr, absl::StrCat("cohort-stress: ", message, "\n"));
}

std::string PlatformText(const Platform& platform) {
  std::string text = absl::StrCat("backend ", platform.backend);
  if (!platform.device.empty()) absl::StrAppend(&text, ", ", platform.device);
  if (!platform.nccl_version.empty()) absl::StrAppend(&text, ", NCCL ", platform.nccl_version);
  if (!platform.backend_reason.empty()) absl::StrAppend(&text, " (", platform.backend_reason, ")");
  return text;
}

std::vector<std::string> Remarks(const Summary& summary) {
  std::vector<std::string> lines;
  AddProblems(lines, "failure", summary.failures);
  AddProblems(lines, "wrong", summary.wrong);
  for (const Finding& finding : summary.findings) lines.push_back("leak: " + finding.text);
  for (const std::string& note : summary.notes) lines.push_back("note: " + note);
  const NvlsUse& nvls = summary.nvls;
  lines.push_back(nvls.exercised
                      ? absl::StrCat("NVLS: ", nvls.bindings_made, " multicast bindings made and ",
                                     nvls.bindings_freed,
                                     " freed, over all ranks after the first cycle; ",
                                     nvls.data_bindings, " were for data")
                      : absl::StrCat("NVLS not exercised: ", nvls.reason));
  return lines;
}

std::string RenderHeader(const Settings& settings, const Platform& platform, int ranks) {
  std::string text =
      absl::StrCat("cohort-stress: ", settings.cycles, " cycles on ", ranks, " ranks (",
                   LayoutText(settings.layout), ")\n", PlatformText(platform), "\n");
  if (!platform.workloads.empty()) {
    absl::StrAppend(&text, "workloads: ", absl::StrJoin(platform.workloads, ", "), "\n");
  }
  if (!platform.skipped.empty()) {
    absl::StrAppend(&text, "skipped, as they need a GPU: ", absl::StrJoin(platform.skipped, ", "),
                    "\n");
  }
  for (const std::string& note : settings.notes) absl::StrAppend(&text, "note: ", note, "\n");
  return text;
}

std::string RenderText(const Summary& summary) {
  return absl::StrCat(PhaseTable(summary), ResourceTable(summary), "\n",
                      absl::StrJoin(Remarks(summary), "\n"), "\nverdict: ", summary.headline, "\n");
}

}  // namespace cohort::tools::stress
