#include "nvls/growth.h"

#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <random>
#include <vector>

#include "nvls/resource.h"

namespace cohort::nvls {
namespace {

constexpr int64_t kKiB = 1 << 10;
constexpr int64_t kMiB = 1 << 20;
constexpr GrowthRule kHeap = Info(Resource::kHeapBytes).rule;
constexpr GrowthRule kGpu = Info(Resource::kGpuMemoryBytes).rule;

Growth Judge(int cycles, const GrowthRule& rule, const std::function<double(int)>& value) {
  std::vector<int64_t> series(cycles);
  for (int cycle = 0; cycle < cycles; ++cycle) series[cycle] = std::llround(value(cycle));
  return JudgeGrowth(series, rule);
}

TEST(Growth, SaysWhenItCannotJudge) {
  for (const GrowthRule& rule : {GrowthRule{}, kHeap, GrowthRule{.warm_up = 0}}) {
    const auto leak = [](int cycle) { return cycle * kMiB; };
    for (int cycles = 0; cycles < CyclesNeeded(rule); ++cycles) {
      EXPECT_EQ(Judge(cycles, rule, leak).verdict, Growth::kTooFewCycles);
    }
    EXPECT_EQ(Judge(CyclesNeeded(rule), rule, leak).verdict, Growth::kGrowing);
  }
}

TEST(Growth, NamesTheSmallestLeaksWithinTwentyCycles) {
  for (int cycles = 12; cycles <= 20; ++cycles) {
    EXPECT_EQ(Judge(cycles, {}, [](int cycle) { return 40 + cycle; }).per_cycle, 1);
    EXPECT_EQ(Judge(cycles, kGpu, [](int cycle) { return cycle * 2 * kMiB; }).per_cycle, 2 * kMiB);
  }
  std::mt19937 random(1);
  std::normal_distribution<double> jitter(0, 60 * kKiB);
  for (int trial = 0; trial < 500; ++trial) {
    const Growth heap = Judge(
        20, kHeap, [&](int cycle) { return 90 * kMiB + cycle * 256 * kKiB + jitter(random); });
    ASSERT_NEAR(heap.per_cycle, 256 * kKiB, 32 * kKiB) << "trial " << trial;
  }
}

TEST(Growth, FindsALeakOfEveryThirdCycle) {
  for (int cycles = 17; cycles <= 100; ++cycles) {
    for (int phase = 0; phase < 3; ++phase) {
      const Growth growth = Judge(cycles, {}, [&](int cycle) { return (cycle + phase) / 3; });
      EXPECT_NEAR(growth.per_cycle, 1.0 / 3, 0.09) << cycles << " cycles, phase " << phase;
    }
  }
}

TEST(Growth, FindsSlowAndLateGrowthInALongRun) {
  std::mt19937 random(2);
  std::normal_distribution<double> jitter(0, 40 * kKiB);
  for (int trial = 0; trial < 20; ++trial) {
    const auto slow = [&](int cycle) { return cycle * 512 + jitter(random); };
    EXPECT_NEAR(Judge(1000, kHeap, slow).per_cycle, 512, 50);
  }
  EXPECT_EQ(Judge(1000, {}, [](int cycle) { return std::max(0, cycle - 500); }).per_cycle, 1);
}

TEST(Growth, AStepOrASpikeDoesNotHideALeakOrChangeItsAmount) {
  for (int at = 0; at < 20; ++at) {
    EXPECT_EQ(Judge(20, {}, [&](int cycle) { return cycle + (cycle >= at) * 500; }).per_cycle, 1);
    EXPECT_NEAR(Judge(20, {}, [&](int cycle) { return cycle + (cycle == at) * 500; }).per_cycle, 1,
                0.1);
  }
}

TEST(Growth, StepsAndSettlingAreFlat) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 2000; ++trial) {
    const int cycles = 12 + random() % 100;
    const std::array<int, 3> at = {static_cast<int>(random() % cycles),
                                   static_cast<int>(random() % cycles),
                                   static_cast<int>(random() % cycles)};
    const auto steps = [&](int cycle) {
      return (cycle >= at[0]) + (cycle >= at[1]) + 7 * (cycle >= at[2]);
    };
    ASSERT_EQ(Judge(cycles, {}, steps).verdict, Growth::kFlat) << "trial " << trial;
    const auto ramp = [&](int cycle) { return std::min(cycle, at[0] * 2 / 3) * 16 * kMiB; };
    ASSERT_EQ(Judge(cycles, kGpu, ramp).verdict, Growth::kFlat) << "trial " << trial;
    const auto settling = [&](int cycle) {
      return 4096 * kMiB * (1 - std::exp(-4.0 * cycle / cycles));
    };
    ASSERT_EQ(Judge(cycles, kGpu, settling).verdict, Growth::kFlat) << "trial " << trial;
  }
  // As measured over clean cycles of real NCCL.
  EXPECT_EQ(Judge(1000, kHeap, [](int cycle) { return cycle * 3 * kKiB / 40; }).verdict,
            Growth::kFlat);
}

TEST(Growth, NoiseAndHighWaterMarksAreFlat) {
  std::mt19937 random(4);
  std::normal_distribution<double> jitter(0, 4 * kMiB);
  for (int trial = 0; trial < 1000; ++trial) {
    const int cycles = 20 + random() % 100;
    ASSERT_EQ(Judge(cycles, kHeap, [&](int) { return jitter(random); }).verdict, Growth::kFlat)
        << "trial " << trial;
    double mark = 0;
    const auto high_water = [&](int) { return mark = std::max(mark, jitter(random)); };
    ASSERT_EQ(Judge(cycles, kGpu, high_water).verdict, Growth::kFlat) << "trial " << trial;
  }
}

TEST(Growth, AmountsReadWell) {
  EXPECT_EQ(FormatAmount(3, false), "3");
  EXPECT_EQ(FormatAmount(1.0 / 3, false), "0.33");
  EXPECT_EQ(FormatAmount(0.002, false), "0.002");
  EXPECT_EQ(FormatAmount(0, true), "0 B");
  EXPECT_EQ(FormatAmount(1.5 * kMiB, true), "1.5 MiB");
}

}  // namespace
}  // namespace cohort::nvls
