#pragma once

#include <cstdint>
#include <span>

namespace cohort::nvls {

// What a series may do without being called a leak. The defaults suit an exact count.
struct GrowthRule {
  // Leading samples that are ignored, while caches and pools fill.
  int warm_up = 2;
  // Each fifth of the series must rise above the one before by more than this.
  int64_t noise = 0;
};

struct Growth {
  enum Verdict { kTooFewCycles, kFlat, kGrowing };

  Verdict verdict = kTooFewCycles;
  double per_cycle = 0;  // The amount that a cycle adds. Zero unless it is growing.
};

// The fewest samples, warm-up included, that JudgeGrowth gives a verdict on.
int CyclesNeeded(const GrowthRule& rule);

// Tells steady growth from a plateau in a series with one sample after each cycle. A series grows
// if its median rises from each fifth to the next, by more than it jitters, and has not slowed by
// the end. So spikes, a few steps and a high-water mark that settles are all flat.
Growth JudgeGrowth(std::span<const int64_t> series, const GrowthRule& rule = {});

}  // namespace cohort::nvls
