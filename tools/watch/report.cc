#include "tools/watch/report.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "nvls/resource.h"
#include "tools/output.h"

namespace cohort::tools::watch {
namespace {

using Strings = std::vector<std::string>;

constexpr int kFormatVersion = 1;
constexpr int kTextSlices = 24;
constexpr int kJsonSlices = 200;
constexpr std::string_view kNothingSeen =
    "saw nothing, so nothing was checked: no process on this machine made an NCCL communicator or "
    "was seen to allocate GPU memory";

double Seconds(int64_t nanoseconds) { return nanoseconds / 1e9; }

std::string Name(const Trace& trace) {
  return trace.rank >= 0 ? absl::StrCat("rank ", trace.rank) : absl::StrCat("process ", trace.pid);
}

std::string Ending(const Report& report) {
  if (report.signal == 0) return absl::StrCat("the program exited with status ", report.status);
  return absl::StrCat("the program was ended by signal ", report.signal, " (",
                      strsignal(report.signal), ")");
}

// The peak of each slice of the run, as a bar.
std::string Sparkline(const std::vector<Trace::Slice>& slices, Gauge gauge, int64_t peak) {
  constexpr std::array kBars = {"_", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  std::string line;
  for (const Trace::Slice& slice : slices) {
    const int64_t level = std::clamp<int64_t>(slice.high[gauge], 0, peak);
    line += kBars[level == 0 ? 0 : (level * 8 + peak - 1) / peak];
  }
  return line;
}

std::string ProcessText(const Report& report, const Report::Process& process) {
  const Trace& trace = process.trace;
  std::string text = absl::StrCat(Name(trace), " (", trace.program, ", pid ", trace.pid, ")");
  if (trace.unavailable[kCommunicators].empty()) {
    absl::StrAppend(&text, ": ", trace.Count(Record::kMade), " communicators made, ",
                    trace.Count(Record::kDestroyed), " destroyed");
  }
  absl::StrAppendFormat(&text, "\n  %-20s %12s %12s  over time\n", "", "peak", "at exit");
  const auto slices = trace.Slices(trace.records.front().nanoseconds, report.end, kTextSlices);
  for (int i = 0; i < kGaugeCount; ++i) {
    const auto gauge = static_cast<Gauge>(i);
    const GaugeInfo& info = kGauges[gauge];
    if (!trace.unavailable[gauge].empty()) {
      absl::StrAppendFormat(&text, "  %-20s %12s\n", info.label, "unavailable");
      continue;
    }
    const int64_t peak = trace.Peak(gauge);
    absl::StrAppendFormat(&text, "  %-20s %12s %12s  %s\n", info.label,
                          nvls::FormatAmount(peak, info.bytes),
                          nvls::FormatAmount(trace.records.back().last[gauge], info.bytes),
                          Sparkline(slices, gauge, peak));
  }
  const Judgement& judgement = process.judgement;
  for (const Finding& finding : judgement.findings) {
    absl::StrAppend(&text, "  LEAK on ", Name(trace), ": ", finding.text, "\n");
  }
  if (judgement.findings.empty()) {
    absl::StrAppend(&text,
                    judgement.basis.empty()
                        ? "  no more than a start-up: too few cycles to judge growth"
                        : "  no growth over ",
                    judgement.basis, "\n");
  }
  return text;
}

std::string JsonList(const Strings& values) {
  return absl::StrCat("[", absl::StrJoin(values, ", "), "]");
}

std::string JsonStrings(Strings texts) {
  for (std::string& text : texts) text = QuoteJson(text);
  return JsonList(texts);
}

// The values are JSON already. With an indent, each field has a line.
std::string JsonObject(const std::vector<std::pair<std::string_view, std::string>>& fields,
                       int indent = 0) {
  const std::string gap = indent > 0 ? "\n" + std::string(indent, ' ') : " ";
  Strings parts;
  for (const auto& [name, value] : fields) {
    parts.push_back(absl::StrCat(gap, QuoteJson(name), ": ", value));
  }
  return absl::StrCat("{", absl::StrJoin(parts, ","), gap.substr(0, std::max(indent - 1, 1)), "}");
}

std::string JsonNumber(int64_t value, bool known = true) {
  return known ? absl::StrCat(value) : "null";
}

std::string JsonText(const std::string& text) { return text.empty() ? "null" : QuoteJson(text); }

std::string ProcessJson(const Report& report, const Report::Process& process) {
  const Trace& trace = process.trace;
  const auto slices = trace.Slices(report.begin, report.end, kJsonSlices);
  std::vector<std::pair<std::string_view, std::string>> resources;
  for (int i = 0; i < kGaugeCount; ++i) {
    const auto gauge = static_cast<Gauge>(i);
    const bool known = trace.unavailable[gauge].empty();
    Strings timeline;
    for (const Trace::Slice& slice : slices) timeline.push_back(JsonNumber(slice.high[gauge]));
    resources.emplace_back(
        kGauges[gauge].name,
        JsonObject({{"peak", JsonNumber(trace.Peak(gauge), known)},
                    {"at_exit", JsonNumber(trace.records.back().last[gauge], known)},
                    {"unavailable", JsonText(trace.unavailable[gauge])},
                    {"timeline", known ? JsonList(timeline) : "null"}}));
  }
  Strings findings;
  for (const Finding& finding : process.judgement.findings) {
    findings.push_back(JsonObject({{"resource", QuoteJson(kGauges[finding.gauge].name)},
                                   {"kind", QuoteJson(finding.over_limit ? "limit" : "growth")},
                                   {"amount", absl::StrFormat("%.15g", finding.amount)},
                                   {"per", JsonText(finding.unit)},
                                   {"text", QuoteJson(finding.text)}}));
  }
  const bool saw_nccl = trace.unavailable[kCommunicators].empty();
  const bool saw_driver = trace.unavailable[kMulticastBindings].empty();
  return JsonObject(
      {{"rank", JsonNumber(trace.rank, trace.rank >= 0)},
       {"pid", JsonNumber(trace.pid)},
       {"program", QuoteJson(trace.program)},
       {"communicators_made", JsonNumber(trace.Count(Record::kMade), saw_nccl)},
       {"communicators_destroyed", JsonNumber(trace.Count(Record::kDestroyed), saw_nccl)},
       {"bindings_made", JsonNumber(trace.records.back().bindings_made, saw_driver)},
       {"judged_over", JsonText(process.judgement.basis)},
       {"findings", JsonList(findings)},
       {"resources", JsonObject(resources, 6)}},
      4);
}

}  // namespace

bool Report::leaks() const {
  return std::any_of(processes.begin(), processes.end(),
                     [](const Process& process) { return !process.judgement.findings.empty(); });
}

std::string_view Report::verdict() const {
  if (leaks()) return "leak";
  if (status != 0 || !unchecked.empty()) return "failed";
  return processes.empty() ? "nothing_seen" : "clean";
}

std::string ToText(const Report& report) {
  std::string text;
  for (const Report::Process& process : report.processes) text += ProcessText(report, process);
  const auto say = [&](auto&&... parts) {
    absl::StrAppend(&text, "cohort-watch: ", parts..., "\n");
  };
  for (const std::string& note : report.notes) say("note: ", note);
  for (const std::string& problem : report.unchecked) say(problem);
  if (report.status != 0) say(Ending(report));
  if (report.processes.empty()) {
    say(kNothingSeen);
  } else if (report.leaks()) {
    say("leak; release what each cycle makes (in PyTorch, destroy_process_group on each subgroup). "
        "If it is all one start-up, raise --startup or the limit");
  } else {
    const bool judged =
        std::any_of(report.processes.begin(), report.processes.end(),
                    [](const Report::Process& each) { return !each.judgement.basis.empty(); });
    say(report.verdict(),
        judged || report.verdict() != "clean" ? "" : ", but too brief to show growth");
  }
  return EscapeTerminal(text);
}

std::string ToJson(const Report& report) {
  Strings processes;
  for (const Report::Process& process : report.processes) {
    processes.push_back(ProcessJson(report, process));
  }
  return JsonObject({{"format_version", JsonNumber(kFormatVersion)},
                     {"verdict", QuoteJson(report.verdict())},
                     {"command", JsonStrings(report.command)},
                     {"program_status", JsonNumber(report.status)},
                     {"program_signal", JsonNumber(report.signal, report.signal != 0)},
                     {"seconds", absl::StrFormat("%.3f", Seconds(report.end - report.begin))},
                     {"notes", JsonStrings(report.notes)},
                     {"unchecked", JsonStrings(report.unchecked)},
                     {"processes", JsonList(processes)}},
                    2) +
         "\n";
}

std::string ToJunit(const Report& report) {
  std::string cases;
  Strings outcomes;
  // `outcome` is "failure", "error", "skipped", or empty for a pass.
  const auto add = [&](const std::string& name, const std::string& outcome, std::string_view why) {
    outcomes.push_back(outcome);
    absl::StrAppend(
        &cases, R"(    <testcase classname="cohort-watch" name=")", EscapeMarkup(name), "\">",
        outcome.empty() ? "" : absl::StrCat("<", outcome, " message=\"", EscapeMarkup(why), "\"/>"),
        "</testcase>\n");
  };
  add("program", report.status != 0 ? "error" : "", Ending(report));
  if (!report.unchecked.empty()) add("checks", "error", absl::StrJoin(report.unchecked, "; "));
  if (report.processes.empty()) add("leaks", "skipped", kNothingSeen);
  for (const auto& [trace, judgement] : report.processes) {
    for (int gauge = 0; gauge < kGaugeCount; ++gauge) {
      Strings found;
      for (const Finding& finding : judgement.findings) {
        if (finding.gauge == gauge) found.push_back(finding.text);
      }
      const std::string name = absl::StrCat(Name(trace), ": ", kGauges[gauge].label);
      if (!found.empty()) {
        add(name, "failure", absl::StrJoin(found, "; "));
      } else if (!trace.unavailable[gauge].empty()) {
        add(name, "skipped", trace.unavailable[gauge]);
      } else {
        add(name, judgement.basis.empty() ? "skipped" : "", "too few cycles to judge growth");
      }
    }
  }
  const auto count = [&](const char* outcome) {
    return std::count(outcomes.begin(), outcomes.end(), outcome);
  };
  return absl::StrFormat(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n"
      "  <testsuite name=\"cohort-watch\" tests=\"%d\" failures=\"%d\" errors=\"%d\" "
      "skipped=\"%d\" time=\"%.3f\">\n%s    <system-out>%s</system-out>\n"
      "  </testsuite>\n</testsuites>\n",
      outcomes.size(), count("failure"), count("error"), count("skipped"),
      Seconds(report.end - report.begin), cases, EscapeMarkup(ToText(report)));
}

}  // namespace cohort::tools::watch
