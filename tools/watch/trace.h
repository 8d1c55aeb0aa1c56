#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tools/watch/record.h"
#include "witness/growth.h"

namespace cohort::tools::watch {

struct GaugeInfo {
  std::string_view name;  // For machines; it never changes.
  std::string_view label;
  bool bytes;
  witness::GrowthRule rule;
};

// By Gauge. Caching allocators settle slowly, so memory needs more cycles than counts do.
inline constexpr std::array<GaugeInfo, kGaugeCount> kGauges = {{
    {"communicators", "communicators", false, {.warm_up = 1}},
    {"multicast_objects", "multicast objects", false, {.warm_up = 1}},
    {"multicast_bindings", "multicast bindings", false, {.warm_up = 1}},
    {"driver_memory_bytes", "driver memory", true, {.noise = 1 << 20}},
    {"pinned_bytes", "pinned memory", true, {.noise = 64 << 10}},
}};

// What one process did.
struct Trace {
  int64_t Count(Record::Kind kind) const;
  int64_t Peak(Gauge gauge) const;

  // The lowest and highest levels in each of `count` equal slices of time.
  struct Slice {
    Levels low;
    Levels high;
  };
  std::vector<Slice> Slices(int64_t begin, int64_t end, int count) const;

  int64_t pid = 0;
  int rank = -1;
  int ranks = 0;
  int ranks_started = 0;
  std::string program;
  std::array<std::string, kGaugeCount> unavailable;  // The reason, for a gauge that saw nothing.
  std::vector<Record> records;
};

// Reads and removes the folder's files. Ordered by rank.
absl::StatusOr<std::vector<Trace>> TakeTraces(const std::string& folder);

struct Criteria {
  int startup = 16;                           // So many communicators in a row may be a start-up.
  absl::Duration steady = absl::Seconds(30);  // The shortest phase in which time alone is judged.
  std::array<std::optional<int64_t>, kGaugeCount> limits;
};

struct Finding {
  Gauge gauge;
  bool over_limit = false;  // Else it grows.
  double amount = 0;        // The peak, or the growth for each `unit`.
  std::string unit;
  std::string text;
};

struct Judgement {
  // What growth was judged over, such as "12 cycles". Empty if the process was too brief.
  std::string basis;
  std::array<bool, kGaugeCount> judged = {};  // Memory needs more cycles than counts do.
  std::vector<Finding> findings;
};

// Finds the cycles of a program that marks none, as docs/watch.md tells, and judges them.
// `end` is when the program ended.
Judgement Judge(const Trace& trace, int64_t end, const Criteria& criteria);

}  // namespace cohort::tools::watch
