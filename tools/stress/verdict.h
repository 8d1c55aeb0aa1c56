#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "tools/common/output.h"
#include "tools/stress/record.h"
#include "tools/stress/settings.h"

namespace cohort::tools::stress {

enum class Verdict { kClean, kLeak, kWrong, kFailed };

std::string_view VerdictName(Verdict verdict);
int ExitStatus(Verdict verdict);

// One thing that leaks: a measure that grows, or an entry that the ledger kept.
struct Finding {
  std::string resource;  // A measure's name, or the kind of a ledger entry.
  std::vector<int> ranks;
  double per_cycle = 0;  // On the worst of them. Zero for a ledger entry.
  std::vector<std::string> groups = {};
  std::string site = {};
  std::string text = {};  // All of the above in a sentence.
};

// The same words from some ranks.
struct Problem {
  std::vector<int> ranks;
  std::string text;
};

struct PhaseRow {
  std::string name;
  double median_ms = 0;  // On the worst rank.
  double max_ms = 0;     // On any.
  int worst_rank = 0;
};

struct ResourceRow {
  enum State { kUnavailable, kTotal, kUnjudged, kFlat, kGrowing };

  std::string_view StateName() const;

  Measure measure;
  size_t index = 0;  // In Record::measures.
  State state = kUnavailable;
  int worst_rank = 0;  // The one that grew most.
  Series series = {};  // Of that rank.
  double per_cycle = 0;
  std::string text = {};  // What grows and where, in a sentence.
};

struct NvlsUse {
  bool exercised = false;
  std::string reason;  // Why not.
  // Over all ranks, after the first cycle, in which the library probes for free slots.
  int64_t bindings_made = 0;
  int64_t bindings_freed = 0;
  int64_t data_bindings = 0;  // Those that the large all-reduces made.
};

// The records of all ranks, joined and judged. Every report is drawn from this alone.
struct Summary {
  Verdict verdict = Verdict::kFailed;
  std::string headline;  // The verdict and its main reason, in one line.
  int ranks = 0;
  int cycles = 0;        // Of those asked for, that every surviving rank completed.
  int extra_cycles = 0;  // After them, since a count was in doubt.
  int extra_cycles_due = 0;
  int cycles_asked = 0;
  bool values_checked = true;
  std::string layout;
  std::map<std::string, std::string> settings;
  Platform platform;
  NvlsUse nvls;

  std::vector<Finding> findings;
  std::vector<Problem> wrong;
  std::vector<Problem> failures;
  std::vector<int> lost;             // Dead, frozen or stuck.
  std::vector<Recovery> recoveries;  // Each as long as it took on the slowest rank.
  std::string signal;
  std::vector<std::string> notes;

  std::vector<PhaseRow> phases;
  std::vector<ResourceRow> resources;
  std::vector<Record> records;
};

// `records` is in the order of the ranks and not empty. `silent` are the ranks that never answered.
Summary Summarize(const Settings& settings, int ranks, std::vector<Record> records,
                  const std::vector<int>& silent);

// "50 cycles on 4 ranks", or "50 cycles and 50 extra on 4 ranks".
std::string RunText(const Summary& summary);
// "tp 2, pp 2", leaving out what is 1.
std::string LayoutText(const LayoutConfig& layout);

}  // namespace cohort::tools::stress
