#include "tools/stress/record.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "pg/report.h"

namespace cohort::tools::stress {
namespace {

constexpr size_t kMostWrongResults = 8;

}  // namespace

void Series::Add(int64_t value) {
  if (count % stride == 0) {
    if (samples.size() == kCapacity) {
      for (size_t i = 0; i < kCapacity / 2; ++i) samples[i] = samples[2 * i];
      samples.resize(kCapacity / 2);
      stride *= 2;
    }
    samples.push_back(value);
  }
  peak = count++ == 0 ? value : std::max(peak, value);
  last = value;
}

witness::Growth Series::Judge(const witness::GrowthRule& rule) const {
  witness::Growth growth = witness::JudgeGrowth(samples, rule);
  growth.per_cycle /= stride;
  // A long run's last cycles may come after its last sample.
  growth.in_doubt |= count > 0 && last > samples.back() + rule.noise;
  return growth;
}

std::vector<Measure> Measures() {
  std::vector<Measure> measures;
  measures.reserve(kLedgerEntries + 1);
  for (const witness::ResourceInfo& info : witness::kResources) {
    measures.push_back({info.name, info.label, info.bytes, info.cumulative, info.rule});
  }
  measures.push_back({"mpi_communicators", "MPI communicators"});
  measures.push_back({"ledger_entries", "entries in Cohort's ledger"});
  return measures;
}

Recorder::Recorder(int rank) {
  record_.rank = rank;
  record_.measures.resize(Measures().size());
}

Record Recorder::Copy() const {
  const std::lock_guard lock(mutex_);
  return record_;
}

void Recorder::Enter(std::string_view phase) {
  Tick();
  const std::lock_guard lock(mutex_);
  phase_ = phase;
}

void Recorder::AddTime(std::string_view phase, absl::Duration time) {
  const std::lock_guard lock(mutex_);
  auto times = std::ranges::find(record_.phases, phase, &PhaseTimes::name);
  if (times == record_.phases.end()) {
    times = record_.phases.insert(times, {std::string(phase), {}});
  }
  times->microseconds.Add(absl::ToInt64Microseconds(time));
}

std::string Recorder::Place() const {
  if (phase_ == kStartUp || phase_ == kShutdown) return phase_;
  return absl::StrCat("cycle ", record_.cycles + 1, ", ", phase_);
}

void Recorder::Fail(const absl::Status& error) {
  const std::lock_guard lock(mutex_);
  if (halted_.exchange(true)) return;
  record_.failure = absl::StrCat(Place(), ": ", error.message());
  record_.timed_out = absl::IsDeadlineExceeded(error);
  record_.absent = AbsentRanks(error).ToVector();
}

void Recorder::Refuse(const absl::Status& usage_error) {
  const std::lock_guard lock(mutex_);
  if (!halted_.exchange(true)) record_.usage_error = usage_error.message();
}

void Recorder::MarkStuck() {
  const std::lock_guard lock(mutex_);
  halted_ = true;
  record_.stuck_in = Place();
}

void Recorder::Wrong(const std::string& what) {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  // An abort leaves any values behind.
  if (halted_ || record_.wrong.size() == kMostWrongResults) return;
  record_.wrong.push_back(absl::StrCat(Place(), ": ", what));
}

void Recorder::Interrupt(std::string_view signal) {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  record_.signal = signal;
}

absl::Status Backoff::Sleep(std::string_view waiting_for) {
  if (recorder_.halted()) return absl::CancelledError("the run has halted");
  const absl::Duration waited = Now() - start_;
  if (waited > limit_) {
    return absl::DeadlineExceededError(
        absl::StrCat("waited ", absl::FormatDuration(limit_), " in vain for ", waiting_for,
                     "; raise --deadline if the machine is only slow"));
  }
  absl::SleepFor(std::clamp(waited / 4, absl::Microseconds(20), absl::Milliseconds(2)));
  return absl::OkStatus();
}

}  // namespace cohort::tools::stress
