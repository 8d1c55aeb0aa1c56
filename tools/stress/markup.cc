#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tools/common/junit.h"
#include "tools/common/output.h"
#include "tools/stress/render.h"

namespace cohort::tools::stress {
namespace {

std::vector<std::string> Lines(const std::vector<Problem>& problems) {
  std::vector<std::string> lines;
  lines.reserve(problems.size());
  for (const Problem& problem : problems) {
    lines.push_back(absl::StrCat(RanksText(problem.ranks), ": ", problem.text));
  }
  return lines;
}

constexpr std::string_view kPageHead = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --good: #1a7f37; --bad: #cf222e; --line: #0969da; --dim: #6e7781 }
@media (prefers-color-scheme: dark) {
  :root { --good: #3fb950; --bad: #ff7b72; --line: #58a6ff; --dim: #9198a1 }
}
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1100px; margin: 24px auto; padding: 0 16px }
h1 { font-size: 20px; margin-bottom: 4px; color: var(--bad) }
h1, li { overflow-wrap: anywhere; white-space: pre-wrap }
h1.clean { color: var(--good) }
h2 { font-size: 16px; margin: 24px 0 4px }
p, small { color: var(--dim); margin: 4px 0 }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(320px, 1fr)); gap: 12px }
figure { margin: 0; padding: 8px 10px; border: 1px solid #8884; border-radius: 6px }
figure.growing { --line: var(--bad); border-color: var(--bad) }
figcaption small { display: block; margin: 0 }
svg text { font-size: 10px; fill: var(--dim) }
svg path, polyline { fill: none; stroke: #8886; stroke-linejoin: round; stroke-linecap: round }
polyline.worst { stroke: var(--line); stroke-width: 2 }
td, th { padding: 2px 24px 2px 0; text-align: right; font-variant-numeric: tabular-nums }
td:first-child, th:first-child { text-align: left }
</style>
)";

// Beside the worst rank's. More would only make the page heavy.
constexpr size_t kMostLines = 16;

std::string Plot(const Summary& summary, const ResourceRow& row) {
  constexpr double kLeft = 62;
  constexpr double kWidth = 250;
  constexpr double kTop = 8;
  constexpr double kHeight = 80;
  std::vector<const Series*> lines;
  for (const Record& record : summary.records) {
    const Series& series = record.measures[row.index];
    if (series.count > 0 && lines.size() < kMostLines) lines.push_back(&series);
  }
  lines.push_back(&row.series);
  // From zero, so that noise looks as small as it is.
  int64_t top = 1;
  int64_t cycles = 2;
  for (const Series* series : lines) {
    top = std::max(top, series->peak);
    cycles = std::max(cycles, series->count);
  }
  const auto amount = [&](double value) { return witness::FormatAmount(value, row.measure.bytes); };
  const std::string label = EscapeMarkup(row.measure.label);
  std::string text = absl::StrFormat(
      R"(<figure class="%s"><figcaption><b>%s</b><small>%s%s; rank %d: %s to %s</small></figcaption>
<svg viewBox="0 0 320 104" role="img" aria-label="%s after each cycle"><path d="M62 8V88H312"/>
<text x="57" y="12" text-anchor="end">%s</text><text x="57" y="91" text-anchor="end">0</text>
<text x="62" y="101">cycle 1</text><text x="312" y="101" text-anchor="end">%d</text>
)",
      row.StateName(), label, row.StateName(),
      row.per_cycle > 0 ? absl::StrCat(" by ", amount(row.per_cycle), " a cycle") : "",
      row.worst_rank, amount(row.series.samples[0]), amount(row.series.last), label, amount(top),
      cycles);
  for (const Series* series : lines) {
    absl::StrAppend(&text, "<polyline", series == &row.series ? " class=\"worst\"" : "",
                    " points=\"");
    const auto point = [&](int64_t cycle, int64_t value) {
      absl::StrAppendFormat(&text, "%.1f,%.1f ", kLeft + kWidth * cycle / (cycles - 1),
                            kTop + kHeight - kHeight * value / top);
    };
    for (size_t i = 0; i < series->samples.size(); ++i)
      point(i * series->stride, series->samples[i]);
    point(series->count - 1, series->last);
    text += "\"/>\n";
  }
  return text + "</svg></figure>\n";
}

}  // namespace

std::string RenderJunit(const Summary& summary) {
  using enum JunitSuite::Outcome;
  JunitSuite suite("cohort-stress");
  const auto check = [&](std::string_view name, const std::vector<std::string>& problems) {
    if (problems.empty()) return suite.Add(name, kPassed);
    suite.Add(name, kFailure, problems[0], absl::StrJoin(problems, "\n"));
  };
  std::vector<std::string> failures = Lines(summary.failures);
  if (summary.verdict == Verdict::kFailed && failures.empty()) failures.push_back(summary.headline);
  check("run", failures);
  if (summary.values_checked || !summary.wrong.empty()) {
    check("values", Lines(summary.wrong));
  } else {
    suite.Add("values", kSkipped, "--no_check_values was given");
  }
  std::vector<std::string> entries;
  for (const Finding& finding : summary.findings) {
    if (finding.per_cycle == 0) entries.push_back(finding.text);
  }
  check("ledger", entries);
  suite.Add("nvls", summary.nvls.exercised ? kPassed : kSkipped,
            "NVLS not exercised: " + summary.nvls.reason);
  for (const ResourceRow& row : summary.resources) {
    const std::string_view name = row.measure.name;
    if (row.measure.cumulative) continue;
    if (row.state == ResourceRow::kUnavailable) {
      suite.Add(name, kSkipped, "not counted: " + row.series.unavailable);
    } else if (row.state == ResourceRow::kUnjudged) {
      suite.Add(name, kSkipped, "too few cycles to judge growth");
    } else if (row.state == ResourceRow::kGrowing) {
      check(name, {row.text});
    } else {
      suite.Add(name, kPassed);
    }
  }
  return suite.Text(absl::StrCat(PlatformText(summary.platform), "\n", RenderText(summary)));
}

std::string RenderHtml(const Summary& summary) {
  const std::string_view verdict = VerdictName(summary.verdict);
  std::string page =
      absl::StrCat(kPageHead, "<title>cohort-stress: ", verdict, "</title>\n<h1 class=\"", verdict,
                   "\">", EscapeMarkup(summary.headline), "</h1>\n");
  absl::StrAppend(&page, "<p>cohort-stress: ", RunText(summary), " (", summary.layout, "); ",
                  EscapeMarkup(PlatformText(summary.platform)),
                  summary.platform.workloads.empty() ? "" : "; workloads: ",
                  absl::StrJoin(summary.platform.workloads, ", "), "</p>\n<ul>\n");
  for (const std::string& line : Remarks(summary)) {
    absl::StrAppend(&page, "<li>", EscapeMarkup(line), "</li>\n");
  }
  page +=
      "</ul>\n<h2>Held after each cycle</h2>\n<p>The coloured line is the rank that grew most; "
      "grey lines are other ranks.</p>\n<div class=\"plots\">\n";
  // What grows comes first, and what was never held last.
  std::vector<const ResourceRow*> rows;
  std::string uncounted;
  for (const ResourceRow& row : summary.resources) {
    if (row.state != ResourceRow::kUnavailable) {
      rows.push_back(&row);
    } else if (!row.series.unavailable.empty()) {
      absl::StrAppend(&uncounted, "<li>", EscapeMarkup(row.measure.label), ": ",
                      EscapeMarkup(row.series.unavailable), "</li>\n");
    }
  }
  std::ranges::stable_sort(rows, {}, [](const ResourceRow* row) {
    return row->state == ResourceRow::kGrowing ? 0 : row->series.peak > 0 ? 1 : 2;
  });
  for (const ResourceRow* row : rows) page += Plot(summary, *row);
  page +=
      "</div>\n<h2>Time for each phase</h2>\n<table>\n"
      "<tr><th>phase<th>median ms<th>max ms<th>worst rank\n";
  for (const PhaseRow& row : summary.phases) {
    absl::StrAppendFormat(&page, "<tr><td>%s<td>%.2f<td>%.2f<td>%d\n", EscapeMarkup(row.name),
                          row.median_ms, row.max_ms, row.worst_rank);
  }
  page += "</table>\n";
  if (!uncounted.empty())
    absl::StrAppend(&page, "<h2>Not counted</h2>\n<ul>\n", uncounted, "</ul>\n");
  return page + "</html>\n";
}

}  // namespace cohort::tools::stress
