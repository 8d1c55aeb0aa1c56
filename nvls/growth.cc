#include "nvls/growth.h"

#include <algorithm>
#include <array>
#include <vector>

namespace cohort::nvls {
namespace {

constexpr size_t kWindows = 5;
// A leak that strikes every few cycles can more than halve its rate between windows.
constexpr double kSlowdown = 0.35;
// The whole rise, in units of a typical fall, that chance does not reach.
constexpr double kSignificance = 6;
// A series at least this long is also judged by its second half, for leaks that start late.
constexpr size_t kLongSeries = 60;
constexpr double kLateSlowdown = 0.6;  // Stricter, since a curve that settles bends less in a half.
// A high-water mark rises a few times. A leak does so this often, or else every third cycle.
constexpr size_t kManyRises = 8;

double Ranked(std::vector<double> values, size_t rank) {
  std::nth_element(values.begin(), values.begin() + rank, values.end());
  return values[rank];
}

// Noise falls as often as it rises, and a leak does not, so falls measure the noise alone.
double TypicalFall(std::span<const int64_t> series) {
  std::vector<double> falls;
  for (size_t i = 1; i < series.size(); ++i) {
    falls.push_back(std::max(0.0, static_cast<double>(series[i - 1]) - series[i]));
  }
  return Ranked(falls, falls.size() * 3 / 4);
}

// The amount a cycle, or zero if the growth is not steady.
double SteadyRate(std::span<const int64_t> series, int64_t noise, double slowdown) {
  size_t rises = 0;
  for (size_t i = 1; i < series.size(); ++i) rises += series[i] > series[i - 1] ? 1 : 0;
  if (rises < std::min(kManyRises, (series.size() - 1) / 3)) return 0;

  std::array<double, kWindows> levels = {};
  std::array<double, kWindows> cycles = {};
  std::vector<double> rates;
  for (size_t i = 0; i < kWindows; ++i) {
    const size_t begin = series.size() * i / kWindows;
    const size_t end = series.size() * (i + 1) / kWindows;
    const size_t middle = (end - begin - 1) / 2;
    levels[i] = Ranked({series.begin() + begin, series.begin() + end}, middle);
    cycles[i] = begin + middle;
    if (i == 0) continue;
    if (levels[i] - levels[i - 1] <= noise) return 0;
    rates.push_back((levels[i] - levels[i - 1]) / (cycles[i] - cycles[i - 1]));
  }
  const double rise = levels.back() - levels.front();
  if (rise <= kSignificance * TypicalFall(series)) return 0;

  const double last = rates.back();
  std::sort(rates.begin(), rates.end());
  const double usual = rates[rates.size() - 2];  // The largest may hold a single step.
  if (last < slowdown * usual) return 0;
  const bool has_step = usual < kSlowdown * rates.back();
  return has_step ? rates[1] : rise / (cycles.back() - cycles.front());
}

}  // namespace

int CyclesNeeded(const GrowthRule& rule) {
  return std::max(rule.warm_up, 0) + kWindows * (rule.noise > 0 ? 2 : 1);
}

Growth JudgeGrowth(std::span<const int64_t> series, const GrowthRule& rule) {
  if (std::ssize(series) < CyclesNeeded(rule)) return {.verdict = Growth::kTooFewCycles};
  series = series.subspan(std::max(rule.warm_up, 0));
  double rate = SteadyRate(series, rule.noise, kSlowdown);
  if (rate == 0 && series.size() >= kLongSeries) {
    rate = SteadyRate(series.subspan(series.size() / 2), rule.noise, kLateSlowdown);
  }
  return {.verdict = rate > 0 ? Growth::kGrowing : Growth::kFlat, .per_cycle = rate};
}

}  // namespace cohort::nvls
