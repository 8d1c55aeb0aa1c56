#include "witness/growth.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace cohort::witness {
namespace {

constexpr int kLeakRises = 3;
constexpr int kFewestExtraCycles = 20;
// A high-water mark rises seldom and by chance amounts. A leak loses the same again, or often.
constexpr double kAlike = 0.25;
constexpr int kManyRises = 6;
// A cache that fills loses more of its pace in a quarter of a run than a leak does by chance.
constexpr double kSlowdown = 0.25;
// The least rise of a series that jitters, in typical falls.
constexpr double kSignificance = 2.5;
// A rise of so many times the median is an event of its own, and no part of a leak's rate.
constexpr double kOutlier = 8;

using Values = std::vector<double>;

struct Rise {
  int at;  // Cycles after the warm-up.
  double amount;
};
using Rises = std::span<const Rise>;

double Quantile(Values values, double share) {
  if (values.empty()) return 0;
  const auto place = values.begin() + static_cast<int>(share * (values.size() - 1));
  std::nth_element(values.begin(), place, values.end());
  return *place;
}

double MedianAmount(Rises rises) {
  Values amounts;
  for (const Rise& rise : rises) amounts.push_back(rise.amount);
  return Quantile(amounts, 0.5);
}

// Noise falls as often as it rises, and a leak does not, so falls measure the noise alone.
double TypicalFall(const Values& values) {
  Values falls;
  for (size_t i = 1; i < values.size(); ++i) falls.push_back(values[i - 1] - values[i]);
  return Quantile(falls, 0.8);
}

// One low sample would otherwise undo every rise before it.
Values WithoutDips(const Values& values) {
  Values filled = values;
  for (size_t i = 1; i < values.size(); ++i) {
    const double next = values[i + 1 < values.size() ? i + 1 : i - 1];
    filled[i] = std::max(values[i], std::min(values[i - 1], next));
  }
  return filled;
}

// At each cycle, the level that the series never goes below again. If it is in the habit of going
// up and coming down, the floor ends early: what went up that lately may yet come down.
Values Floor(const Values& values, double tolerance) {
  Values floor = values;
  std::vector<size_t> excursions = {0, 0};
  size_t length = 0;
  for (size_t i = values.size() - 1; i-- > 0;) {
    floor[i] = std::min(values[i], floor[i + 1]);
    length = values[i] > floor[i] + tolerance ? length + 1 : 0;
    if (length == 1) excursions.push_back(0);
    if (length > 0) excursions.back() = length;
  }
  std::sort(excursions.rbegin(), excursions.rend());
  floor.resize(floor.size() - std::min(excursions[0], 2 * excursions[1]));
  return floor;
}

std::vector<Rise> RisesOf(const Values& floor, double tolerance) {
  std::vector<Rise> rises;
  double level = floor[0];
  for (int i = 1; i < std::ssize(floor); ++i) {
    if (floor[i] <= level + tolerance) continue;
    rises.push_back({i, floor[i] - level});
    level = floor[i];
  }
  return rises;
}

Rises After(Rises rises, int cycle) {
  return {std::ranges::upper_bound(rises, cycle, {}, &Rise::at), rises.end()};
}

bool ExactCountGrows(Rises rises, int cycles) {
  if (rises.size() < kLeakRises) return false;
  int longest_gap = 0;
  for (size_t i = 1; i < rises.size(); ++i) {
    longest_gap = std::max(longest_gap, rises[i].at - rises[i - 1].at);
  }
  const int quiet = cycles - rises.back().at;
  return 3 * quiet < cycles || quiet <= longest_gap;
}

bool NoisyCountGrows(Rises rises, int cycles) {
  const Rises half = After(rises, cycles / 2);
  const double usual = MedianAmount(half);
  const auto alike = [&](const Rise& rise) {
    return std::abs(rise.amount - usual) <= kAlike * usual;
  };
  if (half.size() < kManyRises && std::ranges::count_if(half, alike) < kLeakRises) return false;
  const auto pace = [](Rises part) { return part.size() * MedianAmount(part); };
  const Rises last = After(half, cycles - cycles / 4);
  return !last.empty() && pace(last) >= kSlowdown * pace(half.first(half.size() - last.size()));
}

// From the first rise to the last, so that a leak that starts late has its own rate. It takes the
// later rises alone where they are enough, since the earlier may be a cache's.
double Rate(Rises rises, int cycles) {
  if (const Rises late = After(rises, cycles / 2); late.size() >= kLeakRises) rises = late;
  const double usual = MedianAmount(rises);
  double sum = 0;
  for (const Rise& rise : rises.subspan(1)) {
    sum += rise.amount > kOutlier * usual ? usual : rise.amount;
  }
  return sum / (rises.back().at - rises.front().at);
}

}  // namespace

int CyclesNeeded(const GrowthRule& rule) {
  return std::max(rule.warm_up, 0) + (rule.noise > 0 ? 10 : 5);
}

int ExtraCycles(int cycles) { return std::max(cycles, kFewestExtraCycles); }

Growth JudgeGrowth(std::span<const int64_t> series, const GrowthRule& rule) {
  const int baseline = std::max(rule.warm_up - 1, 0);  // The sample that ends the warm-up.
  if (std::ssize(series) <= baseline) return {};
  const bool exact = rule.noise <= 0;
  Values values(series.begin() + baseline, series.end());
  double tolerance = 0;
  if (!exact) {
    tolerance = std::max<double>(rule.noise, kSignificance * TypicalFall(values));
    values = WithoutDips(values);
  }
  const Values floor = Floor(values, tolerance);
  const std::vector<Rise> rises = RisesOf(floor, tolerance);
  const int cycles = std::ssize(floor) - 1;

  Growth growth = {.rises = static_cast<int>(rises.size())};
  growth.in_doubt = exact && growth.rises >= kLeakRises;
  if (std::ssize(series) < CyclesNeeded(rule)) return growth;
  const bool grows = exact ? ExactCountGrows(rises, cycles) : NoisyCountGrows(rises, cycles);
  growth.in_doubt |= grows || floor.back() > floor[cycles / 2] + tolerance;
  growth.verdict = grows ? Growth::kGrowing : Growth::kFlat;
  if (grows) growth.per_cycle = Rate(rises, cycles);
  return growth;
}

}  // namespace cohort::witness
