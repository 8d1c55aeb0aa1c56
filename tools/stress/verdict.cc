#include "tools/stress/verdict.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "nvls/growth.h"
#include "tools/cli.h"
#include "topology/members.h"

namespace cohort::tools::stress {
namespace {

using nvls::Resource;

int64_t Rise(const Series& series) {
  return series.count == 0 ? 0 : series.last - series.samples[0];
}

void AddProblem(std::vector<Problem>& problems, int rank, const std::string& text) {
  const auto same = std::ranges::find(problems, text, &Problem::text);
  if (same == problems.end()) {
    problems.push_back({{rank}, text});
  } else if (same->ranks.back() != rank) {
    same->ranks.push_back(rank);
  }
}

void JudgeMeasure(const Measure& measure, size_t index, Summary& summary) {
  ResourceRow row = {.measure = measure, .index = index};
  std::vector<int> growing;
  for (const Record& record : summary.records) {
    const Series& series = record.measures[index];
    if (series.count == 0) {
      if (row.state == ResourceRow::kUnavailable) row.series.unavailable = series.unavailable;
      continue;
    }
    const nvls::Growth growth = nvls::JudgeGrowth(series.samples, measure.rule);
    ResourceRow::State state = ResourceRow::kFlat;
    if (growth.verdict == nvls::Growth::kTooFewCycles) state = ResourceRow::kUnjudged;
    if (growth.verdict == nvls::Growth::kGrowing) state = ResourceRow::kGrowing;
    if (measure.cumulative) state = ResourceRow::kTotal;
    const double per_cycle = state == ResourceRow::kGrowing ? growth.per_cycle / series.stride : 0;
    if (state == ResourceRow::kGrowing) growing.push_back(record.rank);
    if (std::tuple(state, per_cycle, Rise(series)) >
        std::tuple(row.state, row.per_cycle, Rise(row.series))) {
      row = {measure, index, state, record.rank, series, per_cycle};
    }
  }
  if (!growing.empty()) {
    summary.findings.push_back(
        {.resource = std::string(measure.name),
         .ranks = growing,
         .per_cycle = row.per_cycle,
         .text = absl::StrCat(measure.label, ": ", nvls::FormatAmount(row.per_cycle, measure.bytes),
                              " more each cycle on ", RanksText(growing))});
  }
  summary.resources.push_back(std::move(row));
}

bool Grows(const Summary& summary, Resource resource) {
  return summary.resources[IndexOf(resource)].state == ResourceRow::kGrowing;
}

void JudgeResources(Summary& summary) {
  const std::vector<Measure> measures = Measures();
  for (size_t i = 0; i < measures.size(); ++i) JudgeMeasure(measures[i], i, summary);
  // Nearly every leak takes some heap with it, so the headline goes to any other finding.
  std::ranges::stable_partition(summary.findings, [](const Finding& finding) {
    return finding.resource != nvls::Info(Resource::kHeapBytes).name;
  });
  // All ranks on a GPU see its memory grow. Do not blame them where a rank's own count tells who.
  if (Grows(summary, Resource::kAllocationBytes) ||
      Grows(summary, Resource::kDeviceAllocationBytes)) {
    std::erase_if(summary.findings, [](const Finding& finding) {
      return finding.resource == nvls::Info(Resource::kGpuMemoryBytes).name;
    });
  }
}

void JudgeLedger(Summary& summary) {
  std::vector<Finding> entries;
  for (const Record& record : summary.records) {
    for (const Leftover& leftover : record.leftovers) {
      std::string text = absl::StrCat(leftover.kind, " \"", leftover.name, "\"");
      if (!leftover.groups.empty())
        absl::StrAppend(&text, " of ", absl::StrJoin(leftover.groups, ", "));
      if (!leftover.site.empty()) absl::StrAppend(&text, ", made at ", leftover.site, ",");
      absl::StrAppend(&text, " outlived its teardown");
      if (!leftover.detail.empty()) absl::StrAppend(&text, " (", leftover.detail, ")");
      auto same = std::ranges::find(entries, text, &Finding::text);
      if (same == entries.end()) {
        same = entries.insert(same, {leftover.kind, {}, 0, leftover.groups, leftover.site, text});
      }
      same->ranks.push_back(record.rank);
    }
  }
  if (entries.empty() && !summary.findings.empty()) {
    summary.notes.emplace_back(
        "Cohort's ledger was empty after every cycle, so no group or source line is known: what "
        "grows was made or kept underneath it.");
  }
  for (Finding& entry : entries) absl::StrAppend(&entry.text, " on ", RanksText(entry.ranks));
  summary.findings.insert(summary.findings.begin(), entries.begin(), entries.end());
}

void JudgeNvls(Summary& summary) {
  NvlsUse& use = summary.nvls;
  std::string uncounted;
  for (const Record& record : summary.records) {
    const Series& made = record.measures[IndexOf(Resource::kBindingsMade)];
    use.bindings_made += Rise(made);
    use.bindings_freed += Rise(record.measures[IndexOf(Resource::kBindingsFreed)]);
    if (!made.unavailable.empty()) uncounted = made.unavailable;
  }
  use.exercised = summary.platform.no_nvls.empty() && use.bindings_made > 0;
  if (use.exercised) return;
  if (!summary.platform.no_nvls.empty()) {
    use.reason = summary.platform.no_nvls;
  } else if (!uncounted.empty()) {
    use.reason = absl::StrCat("bindings cannot be counted: ", uncounted);
  } else if (summary.cycles < 2) {
    use.reason = "the run ended with its warm-up";
  } else {
    use.reason =
        "no multicast memory was bound; that takes free slots and a group with 3 or more GPUs in "
        "one NVLink domain (2 from NCCL 2.28.7)";
  }
}

void JoinPhases(Summary& summary) {
  for (const Record& record : summary.records) {
    for (const auto& [name, series] : record.phases) {
      std::vector<int64_t> times = series.samples;
      std::ranges::sort(times);
      const double median_ms = times[(times.size() - 1) / 2] / 1e3;
      auto row = std::ranges::find(summary.phases, name, &PhaseRow::name);
      if (row == summary.phases.end()) row = summary.phases.insert(row, {name, 0, 0, record.rank});
      row->max_ms = std::max(row->max_ms, series.peak / 1e3);
      if (median_ms > row->median_ms) *row = {name, median_ms, row->max_ms, record.rank};
    }
  }
  std::ranges::stable_partition(summary.phases,
                                [](const PhaseRow& row) { return row.name != "cycle"; });
}

void JoinProblems(const std::vector<int>& silent, Summary& summary) {
  std::set<int> lost(silent.begin(), silent.end());
  if (!silent.empty()) summary.failures.push_back({silent, "lost: dead or frozen, with no answer"});
  for (const Record& record : summary.records) {
    if (record.stuck_in.empty()) continue;
    lost.insert(record.rank);
    AddProblem(summary.failures, record.rank,
               absl::StrCat("lost: stuck in ", record.stuck_in, ", even after Abort"));
  }
  summary.lost = {lost.begin(), lost.end()};

  std::set<int> late;
  std::vector<Problem> holders;
  std::vector<Problem> leakers;
  for (const Record& record : summary.records) {
    if (!record.failure.empty()) AddProblem(summary.failures, record.rank, record.failure);
    for (const std::string& text : record.wrong) AddProblem(summary.wrong, record.rank, text);
    if (!record.unreleased.empty()) AddProblem(holders, record.rank, record.unreleased);
    if (!record.leak.empty()) AddProblem(leakers, record.rank, record.leak);
    if (!record.signal.empty()) summary.signal = record.signal;
    late.insert(record.absent.begin(), record.absent.end());
  }
  if (lost.empty() && !late.empty()) {
    summary.notes.push_back(absl::StrCat("The library waited in vain for ",
                                         RanksText({late.begin(), late.end()}), "."));
  }
  for (const Problem& holder : holders) {
    summary.notes.push_back(
        absl::StrCat("On ", RanksText(holder.ranks), ", Abort left ", holder.text, "."));
  }
  for (const Problem& leaker : leakers) {
    summary.notes.push_back(
        absl::StrCat("--leak=", leaker.text, " was given to ", RanksText(leaker.ranks), "."));
  }
}

std::string Line(const Problem& problem) {
  return absl::StrCat(RanksText(problem.ranks), ": ",
                      problem.text.substr(0, problem.text.find('\n')));
}

std::string LeakLine(const Summary& summary) {
  std::string line = summary.findings[0].text;
  if (const size_t others = summary.findings.size() - 1; others > 0) {
    absl::StrAppend(&line, ", and ", others, others == 1 ? " other finding" : " other findings");
  }
  // The witness sees a communicator of NCCL's only by what it holds.
  if (summary.platform.backend == "nccl" && Grows(summary, Resource::kDescriptors) &&
      Grows(summary, Resource::kThreads)) {
    line += "; descriptors and threads grow together, as when NCCL communicators are not destroyed";
  }
  return line;
}

// A leak outranks a failure, which running out of something is likely to have caused. A failure
// outranks wrong values, which an abort leaves behind.
std::pair<Verdict, std::string> Decide(const Summary& summary, bool require_nvls) {
  if (!summary.lost.empty()) return {Verdict::kFailed, Line(summary.failures[0])};
  if (!summary.wrong.empty() && summary.failures.empty()) {
    return {Verdict::kWrong, Line(summary.wrong[0])};
  }
  if (!summary.findings.empty()) return {Verdict::kLeak, LeakLine(summary)};
  if (!summary.failures.empty()) return {Verdict::kFailed, Line(summary.failures[0])};
  if (summary.cycles < summary.cycles_asked) {
    return {Verdict::kFailed, absl::StrCat("interrupted", summary.signal.empty() ? "" : " by ",
                                           summary.signal, " after ", summary.cycles, " of ",
                                           summary.cycles_asked, " cycles, with no leak so far")};
  }
  if (require_nvls && !summary.nvls.exercised) {
    return {Verdict::kFailed, absl::StrCat("--require_nvls was given, but ", summary.nvls.reason)};
  }
  const bool judged =
      std::ranges::count(summary.resources, ResourceRow::kUnjudged, &ResourceRow::state) == 0;
  return {Verdict::kClean, absl::StrCat(summary.cycles, " cycles on ", summary.ranks, " ranks",
                                        judged ? "" : ", too few to judge all growth")};
}

}  // namespace

std::string_view VerdictName(Verdict verdict) {
  constexpr std::string_view kNames[] = {"clean", "leak", "wrong", "failed"};
  return kNames[static_cast<int>(verdict)];
}

int ExitStatus(Verdict verdict) {
  if (verdict == Verdict::kClean) return kExitClean;
  return verdict == Verdict::kFailed ? kExitFailure : kExitLeak;
}

std::string_view ResourceRow::StateName() const {
  constexpr std::string_view kNames[] = {"unavailable", "total", "unjudged", "flat", "growing"};
  return kNames[state];
}

Summary Summarize(const Settings& settings, int ranks, std::vector<Record> records,
                  const std::vector<int>& silent) {
  Summary summary;
  summary.ranks = ranks;
  summary.cycles = std::ranges::min(records, {}, &Record::cycles).cycles;
  summary.cycles_asked = settings.cycles;
  summary.layout = LayoutText(settings.layout);
  summary.settings = settings.Describe();
  summary.platform = records[0].platform;
  if (summary.platform.backend.empty()) {
    summary.platform.backend = BackendName(settings.options.backend);
  }
  summary.records = std::move(records);
  JudgeResources(summary);
  JudgeLedger(summary);
  JudgeNvls(summary);
  JoinPhases(summary);
  JoinProblems(silent, summary);
  std::string reason;
  std::tie(summary.verdict, reason) = Decide(summary, settings.require_nvls);
  summary.headline = absl::StrCat(VerdictName(summary.verdict), ": ", reason,
                                  summary.nvls.exercised ? "" : "; NVLS not exercised");
  return summary;
}

std::string RanksText(const std::vector<int>& ranks) {
  return absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ",
                      Members::Of(ranks).value_or(Members()).ToString());
}

std::string LayoutText(const LayoutConfig& layout) {
  std::vector<std::string> parts;
  const auto add = [&](std::string_view name, int size, int usual = 1) {
    if (size != usual) parts.push_back(absl::StrCat(name, " ", size));
  };
  add("tp", layout.tp);
  add("pp", layout.pp);
  add("cp", layout.cp);
  add("ep", layout.ep);
  add("etp", layout.etp.value_or(layout.tp), layout.tp);
  add("gtp", layout.gtp);
  add("egtp", layout.egtp);
  return parts.empty() ? "data parallel" : absl::StrJoin(parts, ", ");
}

}  // namespace cohort::tools::stress
