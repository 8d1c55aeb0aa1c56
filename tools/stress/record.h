#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "base/clock.h"
#include "witness/resource.h"

namespace cohort::tools::stress {

using internal::Instant;
using internal::Now;

// One value for each cycle, in storage that never grows: that would look like a leak. When it is
// full, every other sample is dropped.
struct Series {
  static constexpr size_t kCapacity = 512;

  Series() { samples.reserve(kCapacity); }
  void Add(int64_t value);
  witness::Growth Judge(const witness::GrowthRule& rule) const;

  std::vector<int64_t> samples;  // samples[i] is the value number i * stride.
  int64_t stride = 1;
  int64_t count = 0;
  int64_t last = 0;
  int64_t peak = 0;
  std::string unavailable;  // Why there are no values.
};

// What is sampled after each cycle: the witness's resources in their order, then the two below.
struct Measure {
  std::string_view name;
  std::string_view label;
  bool bytes = false;
  bool cumulative = false;
  witness::GrowthRule rule = {};
};
std::vector<Measure> Measures();
constexpr size_t IndexOf(witness::Resource resource) { return static_cast<size_t>(resource); }
inline constexpr size_t kMpiCommunicators = witness::kResources.size();
inline constexpr size_t kLedgerEntries = kMpiCommunicators + 1;

// What the run was made on. Empty until the registry exists.
struct Platform {
  std::string backend;
  std::string backend_reason;
  std::string device;
  std::string nccl_version;
  std::string no_nvls;  // Why NVLS cannot be used, if it cannot.
  std::vector<std::string> workloads;
  std::vector<std::string> skipped;
};

// Something that the ledger still listed after a teardown.
struct Leftover {
  std::string kind;
  std::string name;
  std::string site;
  std::string detail;
  std::vector<std::string> groups;
};

struct PhaseTimes {
  std::string name;
  Series microseconds;
};

struct Recovery {
  std::vector<int> lost;
  double seconds = 0;  // From their last sign of life until a collective has run on every group.
};

// All that one rank has to say about the run.
struct Record {
  int rank = 0;
  Platform platform;
  int cycles = 0;                // Completed, the extra ones included.
  bool extended = false;         // Whether the ranks agreed on extra cycles.
  int64_t data_bindings = 0;     // Made by the large all-reduces, after the first cycle.
  std::vector<Series> measures;  // As in Measures().
  std::vector<PhaseTimes> phases;
  std::vector<Leftover> leftovers;
  std::vector<std::string> wrong;
  std::string leak;       // The --leak flag.
  std::string unchecked;  // Why a teardown was not compared with the driver's count.

  // Under --spares.
  bool standing_by = false;
  bool counted_out = false;
  std::vector<int> gone;  // The ranks that the library has named.
  std::vector<Recovery> recoveries;
  bool creation_cut_short = false;

  std::string usage_error;
  std::string failure;
  bool timed_out = false;   // Whether the failure is a missed deadline.
  std::vector<int> absent;  // The ranks that the failure names as silent.
  std::string stuck_in;     // The phase from which this rank never returned.
  std::string unreleased;   // What the abort after a failure could not give back.
  std::string signal;
};

// What the thread that runs the cycles shares with the one that supervises it. Thread-safe.
class Recorder {
 public:
  // The phases that belong to no cycle.
  static constexpr std::string_view kStartUp = "start-up";
  static constexpr std::string_view kShutdown = "shutdown";

  explicit Recorder(int rank);

  template <typename Function>
  void Update(Function change) {
    const std::lock_guard lock(mutex_);
    change(record_);
  }
  Record Copy() const;

  // Names what the rank does from now on.
  void Enter(std::string_view phase);
  void AddTime(std::string_view phase, absl::Duration time);
  // Shows that the rank is alive. At most one call that can wait may follow before the next.
  void Tick() { tick_ = Now(); }
  // Until the next tick, the rank may wait for any time.
  void Rest() { tick_ = Instant::Never(); }
  absl::Duration SinceTick() const { return Now() - tick_.load(); }

  // Each of these halts the run. Only the first counts, since errors after it are its effects.
  void Fail(const absl::Status& error);
  void Refuse(const absl::Status& usage_error);
  void Halt() { halted_ = true; }
  bool halted() const { return halted_; }
  // Also halts, and counts whatever came before.
  void MarkStuck();

  // These let the cycle finish, and make it the last.
  void Wrong(const std::string& what);
  void Interrupt(std::string_view signal);
  bool stopping() const { return stopping_; }

 private:
  std::string Place() const;

  mutable std::mutex mutex_;
  Record record_;
  std::string phase_{kStartUp};
  std::atomic<Instant> tick_ = Now();
  std::atomic<bool> halted_ = false;
  std::atomic<bool> stopping_ = false;
};

// Sleeps between the polls of one wait, briefly at first.
class Backoff {
 public:
  Backoff(const Recorder& recorder, absl::Duration limit) : recorder_(recorder), limit_(limit) {}

  // Cancelled once the run has halted, and DeadlineExceeded past the limit.
  absl::Status Sleep(std::string_view waiting_for);

 private:
  const Recorder& recorder_;
  const absl::Duration limit_;
  const Instant start_ = Now();
};

}  // namespace cohort::tools::stress
