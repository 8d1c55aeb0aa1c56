#include "tools/stress/verdict.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tools/common/cli.h"
#include "tools/common/layout_flags.h"
#include "witness/growth.h"

namespace cohort::tools::stress {
namespace {

using witness::Resource;

// From here on, whoever watches resident memory will ask where it went.
constexpr int64_t kNotableFreeHeap = 64 << 20;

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
  std::vector<int> settled;
  for (const Record& record : summary.records) {
    const Series& series = record.measures[index];
    if (series.count == 0) {
      if (row.state == ResourceRow::kUnavailable) row.series.unavailable = series.unavailable;
      continue;
    }
    const witness::Growth growth = series.Judge(measure.rule);
    ResourceRow::State state = ResourceRow::kFlat;
    if (growth.verdict == witness::Growth::kTooFewCycles) state = ResourceRow::kUnjudged;
    if (growth.verdict == witness::Growth::kGrowing) state = ResourceRow::kGrowing;
    if (measure.cumulative) state = ResourceRow::kTotal;
    const double per_cycle = state == ResourceRow::kGrowing ? growth.per_cycle : 0;
    if (state == ResourceRow::kGrowing) growing.push_back(record.rank);
    if (state == ResourceRow::kFlat && growth.in_doubt) settled.push_back(record.rank);
    if (std::tuple(state, per_cycle, Rise(series)) >
        std::tuple(row.state, row.per_cycle, Rise(row.series))) {
      row = {measure, index, state, record.rank, series, per_cycle};
    }
  }
  if (!growing.empty()) {
    row.text =
        absl::StrCat(measure.label, ": ", witness::FormatAmount(row.per_cycle, measure.bytes),
                     " more each cycle on ", RanksText(growing));
    summary.findings.push_back({.resource = std::string(measure.name),
                                .ranks = growing,
                                .per_cycle = row.per_cycle,
                                .text = row.text});
  }
  if (!settled.empty()) {
    summary.notes.push_back(absl::StrCat("On ", RanksText(settled), ", ", measure.label,
                                         " rose after the warm-up, but did not go on rising."));
  }
  summary.resources.push_back(std::move(row));
}

bool Grows(const Summary& summary, Resource resource) {
  return summary.resources[IndexOf(resource)].state == ResourceRow::kGrowing;
}

void JudgeResources(Summary& summary) {
  const std::vector<Measure> measures = Measures();
  for (size_t i = 0; i < measures.size(); ++i) JudgeMeasure(measures[i], i, summary);
  const ResourceRow& free_heap = summary.resources[IndexOf(Resource::kHeapFreeBytes)];
  if (Rise(free_heap.series) >= kNotableFreeHeap) {
    summary.notes.push_back(absl::StrCat(
        "Malloc's arenas gained ", witness::FormatAmount(Rise(free_heap.series), /*bytes=*/true),
        " of free memory on rank ", free_heap.worst_rank,
        ". That is no leak, and MALLOC_ARENA_MAX=2 lessens it."));
  }
  // Nearly every leak takes some host memory with it, so the headline goes to any other finding.
  std::ranges::stable_partition(summary.findings, [](const Finding& finding) {
    return finding.resource != witness::Info(Resource::kHeapBytes).name &&
           finding.resource != witness::Info(Resource::kHostMappedBytes).name &&
           finding.resource != witness::Info(Resource::kStackBytes).name;
  });
  // All ranks on a GPU see its memory grow. Do not blame them where a rank's own count tells who.
  if (Grows(summary, Resource::kAllocationBytes) ||
      Grows(summary, Resource::kDeviceAllocationBytes)) {
    std::erase_if(summary.findings, [](const Finding& finding) {
      return finding.resource == witness::Info(Resource::kGpuMemoryBytes).name;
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
  // These may bind all that they ever need in the first cycle.
  const bool keeps = std::ranges::any_of(summary.platform.workloads, [](const std::string& name) {
    return name == "warm" || name == "kept";
  });
  bool bound_at_all = false;
  for (const Record& record : summary.records) {
    const Series& made = record.measures[IndexOf(Resource::kBindingsMade)];
    bound_at_all |= made.last > 0;
    use.bindings_made += Rise(made);
    use.data_bindings += record.data_bindings;
    use.bindings_freed += Rise(record.measures[IndexOf(Resource::kBindingsFreed)]);
    if (!made.unavailable.empty()) uncounted = made.unavailable;
  }
  use.exercised =
      summary.platform.no_nvls.empty() && (keeps ? bound_at_all : use.bindings_made > 0);
  if (use.exercised && use.data_bindings == 0 && !keeps) {
    summary.notes.emplace_back(
        "No large all-reduce bound a data buffer. NCCL tunes one to NVLS only on 5 or more GPUs of "
        "an NVLink domain, and from 2 to 4 MiB (--nvls_kib); with NCCL_RUNTIME_CONNECT=0 it binds "
        "that buffer when it makes the communicator.");
  }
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
  std::vector<Problem> unchecked;
  for (const Record& record : summary.records) {
    if (!record.failure.empty()) AddProblem(summary.failures, record.rank, record.failure);
    for (const std::string& text : record.wrong) AddProblem(summary.wrong, record.rank, text);
    if (!record.unreleased.empty()) AddProblem(holders, record.rank, record.unreleased);
    if (!record.leak.empty()) AddProblem(leakers, record.rank, record.leak);
    if (!record.unchecked.empty()) AddProblem(unchecked, record.rank, record.unchecked);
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
  for (const Problem& gap : unchecked) {
    summary.notes.push_back(absl::StrCat("On ", RanksText(gap.ranks),
                                         ", a teardown's report is unchecked: ", gap.text, "."));
  }
  for (const Problem& leaker : leakers) {
    summary.notes.push_back(
        absl::StrCat("--leak=", leaker.text, " was given to ", RanksText(leaker.ranks), "."));
  }
}

void JoinRecoveries(Summary& summary) {
  std::set<int> gone;
  std::vector<int> cut_short;
  for (const Record& record : summary.records) {
    gone.insert(record.gone.begin(), record.gone.end());
    if (record.creation_cut_short) cut_short.push_back(record.rank);
    for (const Recovery& own : record.recoveries) {
      // A loss during a recovery is part of it on some ranks, and a second one on others.
      const auto same = std::ranges::find_if(summary.recoveries, [&](const Recovery& other) {
        return std::ranges::find_first_of(own.lost, other.lost) != own.lost.end();
      });
      if (same == summary.recoveries.end()) {
        summary.recoveries.push_back(own);
      } else if (own.seconds > same->seconds) {
        *same = own;
      }
    }
  }
  for (const Recovery& recovery : summary.recoveries) {
    for (const int rank : recovery.lost) gone.erase(rank);
    summary.notes.push_back(absl::StrFormat("The job lost %s, and worked again after %.2f s.",
                                            RanksText(recovery.lost), recovery.seconds));
  }
  if (!gone.empty() && summary.failures.empty()) {
    summary.notes.push_back(absl::StrCat("The job lost ", RanksText({gone.begin(), gone.end()}),
                                         ", and needed no recovery for that."));
  }
  if (cut_short.empty()) return;
  summary.notes.push_back(absl::StrCat(
      "A loss cut a communicator's creation short on ", RanksText(cut_short),
      ". NCCL may keep a few sockets and a thread of it, once, which is not counted as a leak."));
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
  if (summary.extra_cycles < summary.extra_cycles_due) {
    return {Verdict::kFailed,
            absl::StrCat("interrupted", summary.signal.empty() ? "" : " by ", summary.signal,
                         " before the extra cycles showed whether a count that rose settles")};
  }
  if (require_nvls && !summary.nvls.exercised) {
    return {Verdict::kFailed, absl::StrCat("--require_nvls was given, but ", summary.nvls.reason)};
  }
  const bool judged =
      std::ranges::count(summary.resources, ResourceRow::kUnjudged, &ResourceRow::state) == 0;
  return {Verdict::kClean,
          absl::StrCat(RunText(summary), judged ? "" : ", too few to judge all growth")};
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
  const Record& slowest = *std::ranges::min_element(
      records, {}, [](const Record& one) { return std::pair(one.standing_by, one.cycles); });
  const int completed = slowest.cycles;
  summary.cycles = std::min(completed, settings.cycles);
  summary.extra_cycles = completed - summary.cycles;
  summary.extra_cycles_due = slowest.extended ? settings.ExtraCycles() : 0;
  summary.cycles_asked = settings.cycles;
  summary.values_checked = settings.check_values;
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
  JoinRecoveries(summary);
  std::string reason;
  std::tie(summary.verdict, reason) = Decide(summary, settings.require_nvls);
  summary.headline = absl::StrCat(VerdictName(summary.verdict), ": ", reason,
                                  settings.check_values ? "" : "; values not checked",
                                  summary.nvls.exercised ? "" : "; NVLS not exercised");
  return summary;
}

std::string RunText(const Summary& summary) {
  return absl::StrCat(
      summary.cycles, " cycles",
      summary.extra_cycles > 0 ? absl::StrCat(" and ", summary.extra_cycles, " extra") : "", " on ",
      summary.ranks, " ranks");
}

std::string LayoutText(const LayoutConfig& layout) {
  if (!layout.mesh.empty()) return MeshText(layout.mesh);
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
