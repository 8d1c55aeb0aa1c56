#include "tools/watch/trace.h"

#include <dirent.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <span>

#include "absl/strings/str_cat.h"
#include "witness/resource.h"

namespace cohort::tools::watch {
namespace {

using Indices = std::vector<size_t>;  // Into a trace's records.

constexpr size_t kFewestRepeats = 3;
constexpr size_t kLongestPeriod = 128;
constexpr size_t kIrregularStartups = 4;  // Without a pattern, it takes this many start-ups' worth.
constexpr int kTimeSlices = 20;

void Lower(Levels& floor, const Levels& levels) {
  for (int i = 0; i < kGaugeCount; ++i) floor[i] = std::min(floor[i], levels[i]);
}

void Raise(Levels& ceiling, const Levels& levels) {
  for (int i = 0; i < kGaugeCount; ++i) ceiling[i] = std::max(ceiling[i], levels[i]);
}

Trace Read(const std::string& path) {
  Trace trace;
  std::ifstream file(path, std::ios::binary);
  Header header = {.format = 0};
  file.read(reinterpret_cast<char*>(&header), sizeof(header));
  if (!file || header.format != Header::kFormat) return trace;
  header.program.back() = header.driver_problem.back() = '\0';
  trace.pid = header.pid;
  trace.rank = header.rank;
  trace.ranks = header.ranks;
  trace.ranks_started = header.ranks_started;
  trace.program = header.program.data();
  trace.unavailable.fill(header.driver_problem.data());
  trace.unavailable[kCommunicators].clear();
  for (Record record; file.read(reinterpret_cast<char*>(&record), sizeof(record));) {
    if (record.nanoseconds != 0) trace.records.push_back(record);  // A failed write leaves a hole.
  }
  return trace;
}

class Judger {
 public:
  Judger(const Trace& trace, int64_t end, const Criteria& criteria)
      : trace_(trace), records_(trace.records), end_(end), criteria_(criteria) {}

  Judgement Run() && {
    if (records_.empty()) return {};
    JudgeTeardowns();
    JudgeCreations();
    JudgeSteadyPhase();
    for (int i = 0; i < kGaugeCount; ++i) {
      const auto gauge = static_cast<Gauge>(i);
      const std::optional<int64_t> limit = criteria_.limits[gauge];
      const int64_t peak = trace_.Peak(gauge);
      if (!limit || peak <= *limit || !trace_.unavailable[gauge].empty()) continue;
      const GaugeInfo& info = kGauges[gauge];
      judgement_.findings.push_back(
          {gauge, /*over_limit=*/true, static_cast<double>(peak), "",
           absl::StrCat(info.label, ": a peak of ", witness::FormatAmount(peak, info.bytes),
                        " is over the limit of ", witness::FormatAmount(*limit, info.bytes))});
    }
    return std::move(judgement_);
  }

 private:
  // A cycle begins where a communicator is made after one was destroyed.
  void JudgeTeardowns() {
    Indices starts;
    bool torn_down = true;
    for (size_t i = 0; i < records_.size(); ++i) {
      if (records_[i].kind == Record::kDestroyed) torn_down = true;
      if (records_[i].kind == Record::kMade && std::exchange(torn_down, false)) starts.push_back(i);
    }
    JudgeSeries(Floors(starts), 1, "cycle", absl::StrCat(starts.size(), " cycles"));
  }

  // A program that destroys nothing shows its cycles only by making the same groups again.
  void JudgeCreations() {
    Indices made;  // Since the last teardown that gave back half or more.
    size_t allowed = criteria_.startup;
    int64_t peak = 0;
    for (size_t i = 0; i < records_.size(); ++i) {
      if (records_[i].kind != Record::kMade) continue;
      const int64_t live = records_[i].last[kCommunicators];
      if (peak > 0 && 2 * (live - 1) <= peak) {
        allowed = std::max(allowed, made.size());
        made.clear();
        peak = 0;
      }
      peak = std::max(peak, live);
      made.push_back(i);
    }
    if (made.size() <= allowed || IsStartup(made)) return;

    std::span<const size_t> longest;
    size_t period = 0;
    for (size_t step = 1; step <= kLongestPeriod; ++step) {
      for (size_t i = step, first = 0; i < made.size(); ++i) {
        if (records_[made[i]].shape != records_[made[i - step]].shape) first = i - step + 1;
        const size_t length = i + 1 - first;
        if (length >= kFewestRepeats * step && length > longest.size()) {
          longest = std::span(made).subspan(first, length);
          period = step;
        }
      }
    }
    if (longest.size() > allowed) {
      JudgeSeries(Floors(longest), period, "cycle",
                  absl::StrCat(longest.size() / period, " cycles that make the same groups"));
    } else if (made.size() > kIrregularStartups * allowed) {
      JudgeSeries(Floors(made), 1, "communicator made",
                  absl::StrCat(made.size(), " communicators made in a row"));
    }
  }

  // After the last communicator was made, only multicast objects and time are left to count by.
  void JudgeSteadyPhase() {
    size_t first = 0;
    Indices objects;
    for (size_t i = 0; i < records_.size(); ++i) {
      if (records_[i].kind == Record::kMulticastMade) objects.push_back(i);
      if (records_[i].kind != Record::kMade) continue;
      first = i;
      objects.clear();
    }
    // A communicator makes up to three: its credits, its data and its windows.
    const size_t allowed = criteria_.startup + 3 * records_[first].last[kCommunicators];
    if (objects.size() > allowed && !IsStartup(objects)) {
      JudgeSeries(Floors(objects), 1, "multicast object made",
                  absl::StrCat(objects.size(), " multicast objects made"));
    }

    const absl::Duration phase = absl::Nanoseconds(end_ - records_[first].nanoseconds);
    if (phase < criteria_.steady) return;
    std::vector<Levels> floors;
    for (const Trace::Slice& slice :
         trace_.Slices(records_[first].nanoseconds, end_, kTimeSlices)) {
      floors.push_back(slice.low);
    }
    JudgeSeries(floors, absl::FDivDuration(absl::Minutes(1), phase / kTimeSlices), "minute",
                absl::FormatDuration(absl::Trunc(phase, absl::Milliseconds(100))),
                /*first_gauge=*/kDriverMemory);
  }

  // Whether the program worked on for much longer than these events took.
  bool IsStartup(const Indices& events) const {
    const int64_t last = records_[events.back()].nanoseconds;
    int64_t end = end_;  // Or its final teardown, which is slow in proportion to a leak.
    for (size_t i = records_.size() - 1; i > events.back(); --i) {
      if (records_[i].kind == Record::kDestroyed) end = records_[i].nanoseconds;
    }
    return absl::Nanoseconds(end - last) >= criteria_.steady &&
           end - last > 3 * (last - records_[events.front()].nanoseconds);
  }

  // The lowest levels from each start to the next. What follows the last is left out, since it
  // holds the program's exit.
  std::vector<Levels> Floors(std::span<const size_t> starts) const {
    std::vector<Levels> floors;
    for (size_t k = 1; k < starts.size(); ++k) {
      Levels& floor = floors.emplace_back(records_[starts[k - 1]].low);
      for (size_t i = starts[k - 1]; i < starts[k]; ++i) Lower(floor, records_[i].low);
    }
    return floors;
  }

  // A `unit` lasts for `samples_per_unit` samples. A gauge's first finding stands.
  void JudgeSeries(const std::vector<Levels>& samples, double samples_per_unit,
                   const std::string& unit, const std::string& basis,
                   Gauge first_gauge = kCommunicators) {
    for (int i = first_gauge; i < kGaugeCount; ++i) {
      const auto gauge = static_cast<Gauge>(i);
      const auto same_gauge = [&](const Finding& finding) { return finding.gauge == gauge; };
      if (!trace_.unavailable[gauge].empty() ||
          std::any_of(judgement_.findings.begin(), judgement_.findings.end(), same_gauge)) {
        continue;
      }
      std::vector<int64_t> series;
      series.reserve(samples.size());
      for (const Levels& sample : samples) series.push_back(sample[gauge]);
      const GaugeInfo& info = kGauges[gauge];
      const witness::Growth growth = witness::JudgeGrowth(series, info.rule);
      if (growth.verdict == witness::Growth::kTooFewCycles) continue;
      judgement_.judged[gauge] = true;
      if (judgement_.basis.empty()) judgement_.basis = basis;
      if (growth.verdict == witness::Growth::kFlat) continue;
      const double amount = growth.per_cycle * samples_per_unit;
      judgement_.findings.push_back({gauge, /*over_limit=*/false, amount, unit,
                                     absl::StrCat(info.label, ": steady growth of ",
                                                  witness::FormatAmount(amount, info.bytes),
                                                  " each ", unit, ", over ", basis)});
    }
  }

  const Trace& trace_;
  const std::vector<Record>& records_;
  const int64_t end_;
  const Criteria& criteria_;
  Judgement judgement_;
};

}  // namespace

int64_t Trace::Count(Record::Kind kind) const {
  return std::count_if(records.begin(), records.end(),
                       [&](const Record& record) { return record.kind == kind; });
}

int64_t Trace::Peak(Gauge gauge) const {
  int64_t peak = 0;
  for (const Record& record : records) peak = std::max(peak, record.high[gauge]);
  return peak;
}

std::vector<Trace::Slice> Trace::Slices(int64_t begin, int64_t end, int count) const {
  std::vector<Slice> slices;
  Levels levels = {};
  auto record = records.begin();
  for (; record != records.end() && record->nanoseconds < begin; ++record) levels = record->last;
  for (int i = 1; i <= count; ++i) {
    const int64_t until = end - (end - begin) / count * (count - i);
    Slice& slice = slices.emplace_back(Slice{levels, levels});
    for (; record != records.end() && record->nanoseconds <= until; ++record) {
      Lower(slice.low, record->low);
      Raise(slice.high, record->high);
      levels = record->last;
    }
  }
  return slices;
}

absl::StatusOr<std::vector<Trace>> TakeTraces(const std::string& folder) {
  DIR* const listing = opendir(folder.c_str());
  if (listing == nullptr) {
    return absl::ErrnoToStatus(errno, "cannot read the recordings in " + folder);
  }
  std::vector<Trace> traces;
  while (const dirent* entry = readdir(listing)) {
    if (entry->d_name[0] == '.') continue;
    const std::string path = absl::StrCat(folder, "/", entry->d_name);
    traces.push_back(Read(path));
    unlink(path.c_str());
  }
  closedir(listing);
  std::sort(traces.begin(), traces.end(), [](const Trace& a, const Trace& b) {
    return std::tie(a.rank, a.pid) < std::tie(b.rank, b.pid);
  });
  return traces;
}

Judgement Judge(const Trace& trace, int64_t end, const Criteria& criteria) {
  return Judger(trace, end, criteria).Run();
}

}  // namespace cohort::tools::watch
