#pragma once

#include <cstdint>
#include <span>

namespace cohort::witness {

// What a series may do without being called a leak. The defaults suit an exact count.
struct GrowthRule {
  // Leading cycles whose rises are ignored, while caches and pools fill.
  int warm_up = 2;
  // Only a gain of more than this is a rise. Zero marks an exact count.
  int64_t noise = 0;
};

struct Growth {
  enum Verdict { kTooFewCycles, kFlat, kGrowing };

  Verdict verdict = kTooFewCycles;
  double per_cycle = 0;  // The amount that a cycle adds. Zero unless it is growing.
  int rises = 0;         // After the warm-up, and never given back.
  // Whether further cycles could change the verdict: what grows may settle, and what has risen
  // lately may go on. Whoever can should run ExtraCycles more, once, and judge the whole series.
  bool in_doubt = false;
};

// The fewest samples, warm-up included, that JudgeGrowth gives a verdict on.
int CyclesNeeded(const GrowthRule& rule);

// How many further cycles resolve a doubt after `cycles`.
int ExtraCycles(int cycles);

// Tells a leak from a plateau in a series with one sample after each cycle. Only rises that stay up
// count, so spikes do not.
// - An exact count grows if it rose three times, unless it has settled: it has not risen for the
//   last third of the series, and for longer than it ever took from one rise to the next.
// - A noisy one grows if it rose three times by like amounts, or six times by any, in the last half
//   of the series, and the last quarter keeps a fourth of the pace of the quarter before.
// docs/leak-gate.md gives the rule's power.
Growth JudgeGrowth(std::span<const int64_t> series, const GrowthRule& rule = {});

}  // namespace cohort::witness
