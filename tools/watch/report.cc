#include "tools/watch/report.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tools/common/junit.h"
#include "tools/common/output.h"
#include "witness/resource.h"

namespace cohort::tools::watch {
namespace {

constexpr int kFormatVersion = 1;
constexpr int kTextSlices = 24;
constexpr int kJsonSlices = 200;
constexpr std::string_view kNothingSeen =
    "saw nothing, so nothing was checked: no process on this machine made an NCCL communicator or "
    "was seen to allocate GPU memory";

double Seconds(const Report& report) { return std::round((report.end - report.begin) / 1e6) / 1e3; }

std::string Name(const Trace& trace) {
  return trace.rank >= 0 ? absl::StrCat("rank ", trace.rank) : absl::StrCat("process ", trace.pid);
}

std::string EndingText(const Report& report) {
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
                          witness::FormatAmount(peak, info.bytes),
                          witness::FormatAmount(trace.records.back().last[gauge], info.bytes),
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

Json NullUnless(bool known, Json value) { return known ? std::move(value) : Json(); }
Json NullIfEmpty(const std::string& text) { return NullUnless(!text.empty(), text); }

Json ProcessJson(const Report& report, const Report::Process& process) {
  const Trace& trace = process.trace;
  const auto slices = trace.Slices(report.begin, report.end, kJsonSlices);
  Json resources;
  for (int i = 0; i < kGaugeCount; ++i) {
    const auto gauge = static_cast<Gauge>(i);
    const bool known = trace.unavailable[gauge].empty();
    Json timeline;
    for (const Trace::Slice& slice : slices) timeline.push_back(slice.high[gauge]);
    resources[kGauges[gauge].name] = {
        {"peak", NullUnless(known, trace.Peak(gauge))},
        {"at_exit", NullUnless(known, trace.records.back().last[gauge])},
        {"unavailable", NullIfEmpty(trace.unavailable[gauge])},
        {"timeline", NullUnless(known, timeline)}};
  }
  Json findings = Json::array();
  for (const auto& [gauge, over_limit, amount, unit, text] : process.judgement.findings) {
    findings.push_back(
        {{"resource", kGauges[gauge].name},
         {"kind", over_limit ? "limit" : "growth"},
         {"amount", amount == std::trunc(amount) ? Json(std::llround(amount)) : Json(amount)},
         {"per", NullIfEmpty(unit)},
         {"text", text}});
  }
  const bool saw_nccl = trace.unavailable[kCommunicators].empty();
  const bool saw_driver = trace.unavailable[kMulticastBindings].empty();
  return {{"rank", NullUnless(trace.rank >= 0, trace.rank)},
          {"pid", trace.pid},
          {"program", trace.program},
          {"communicators_made", NullUnless(saw_nccl, trace.Count(Record::kMade))},
          {"communicators_destroyed", NullUnless(saw_nccl, trace.Count(Record::kDestroyed))},
          {"bindings_made", NullUnless(saw_driver, trace.records.back().bindings_made)},
          {"judged_over", NullIfEmpty(process.judgement.basis)},
          {"findings", findings},
          {"resources", resources}};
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
  if (report.status != 0) say(EndingText(report));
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
  Json processes = Json::array();
  for (const Report::Process& process : report.processes) {
    processes.push_back(ProcessJson(report, process));
  }
  return JsonText({{"format_version", kFormatVersion},
                   {"verdict", report.verdict()},
                   {"command", report.command},
                   {"program_status", report.status},
                   {"program_signal", NullUnless(report.signal != 0, report.signal)},
                   {"seconds", Seconds(report)},
                   {"notes", report.notes},
                   {"unchecked", report.unchecked},
                   {"processes", processes}});
}

std::string ToJunit(const Report& report) {
  using enum JunitSuite::Outcome;
  JunitSuite suite("cohort-watch");
  suite.Add("program", report.status != 0 ? kError : kPassed, EndingText(report));
  if (!report.unchecked.empty()) suite.Add("checks", kError, absl::StrJoin(report.unchecked, "; "));
  if (report.processes.empty()) suite.Add("leaks", kSkipped, kNothingSeen);
  for (const auto& [trace, judgement] : report.processes) {
    for (int gauge = 0; gauge < kGaugeCount; ++gauge) {
      std::vector<std::string> found;
      for (const Finding& finding : judgement.findings) {
        if (finding.gauge == gauge) found.push_back(finding.text);
      }
      const std::string name = absl::StrCat(Name(trace), ": ", kGauges[gauge].label);
      if (!found.empty()) {
        suite.Add(name, kFailure, absl::StrJoin(found, "; "));
      } else if (!trace.unavailable[gauge].empty()) {
        suite.Add(name, kSkipped, trace.unavailable[gauge]);
      } else {
        suite.Add(name, judgement.judged[gauge] ? kPassed : kSkipped,
                  "too few cycles to judge growth");
      }
    }
  }
  return suite.Text(ToText(report), Seconds(report));
}

}  // namespace cohort::tools::watch
