#include "witness/growth.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstdio>
#include <functional>
#include <random>
#include <vector>

#include "witness/resource.h"

namespace cohort::witness {
namespace {

constexpr int64_t kKiB = 1 << 10;
constexpr int64_t kMiB = 1 << 20;
constexpr GrowthRule kHeap = Info(Resource::kHeapBytes).rule;
constexpr GrowthRule kMapped = Info(Resource::kHostMappedBytes).rule;
constexpr GrowthRule kGpu = Info(Resource::kGpuMemoryBytes).rule;

Growth Judge(int cycles, const GrowthRule& rule, const std::function<double(int)>& value) {
  std::vector<int64_t> series(cycles);
  for (int cycle = 0; cycle < cycles; ++cycle) series[cycle] = std::llround(value(cycle));
  return JudgeGrowth(series, rule);
}

// As cohort-stress judges: with extra cycles where there is doubt.
Growth Gate(int cycles, const GrowthRule& rule, const std::function<double(int)>& value) {
  std::vector<int64_t> series;
  const auto run = [&](int more) {
    for (int i = 0; i < more; ++i) series.push_back(std::llround(value(series.size())));
    return JudgeGrowth(series, rule);
  };
  const Growth growth = run(cycles);
  return growth.in_doubt ? run(ExtraCycles(cycles)) : growth;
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

TEST(Growth, AnExactCountLeaksWithItsThirdRise) {
  for (int from = 3; from <= 50; ++from) {
    const Growth growth = Judge(50, {}, [&](int i) { return std::max(0, i + 2 - from); });
    EXPECT_EQ(growth.per_cycle, from <= 48 ? 1 : 0) << "from cycle " << from;
    EXPECT_TRUE(growth.in_doubt);
  }
  const Growth warm_up = Judge(50, {}, [](int i) { return std::min(i, 1) * 100; });
  EXPECT_EQ(warm_up.rises, 0);
  EXPECT_FALSE(warm_up.in_doubt);
  EXPECT_TRUE(Judge(5, {}, [](int i) { return i; }).in_doubt);
}

TEST(Growth, FindsEveryStartAndPeriod) {
  for (int from = 1; from <= 50; ++from) {
    for (int every = 1; every <= 16; ++every) {
      const auto strikes = [&](int i) { return i + 1 < from ? 0 : (i + 1 - from) / every + 1; };
      for (const auto& [rule, amount] :
           {std::pair{GrowthRule{}, int64_t{1}}, {kHeap, kMiB}, {kMapped, 4 * kKiB}}) {
        ASSERT_NEAR(Gate(50, rule, [&](int i) { return strikes(i) * amount; }).per_cycle,
                    1.0 * amount / every, 1e-6)
            << amount << " from cycle " << from << ", every " << every;
      }
    }
  }
}

TEST(Growth, AStepASpikeOrADipDoesNotHideALeakOrChangeItsAmount) {
  for (int at = 0; at < 40; ++at) {
    SCOPED_TRACE(at);
    EXPECT_EQ(Gate(20, {}, [&](int i) { return i + (i >= at) * 500; }).per_cycle, 1);
    EXPECT_EQ(Gate(20, {}, [&](int i) { return i + (i < at / 3) * 500; }).per_cycle, 1);
    EXPECT_NEAR(Gate(20, {}, [&](int i) { return i + (i == at) * 500; }).per_cycle, 1, 0.1);
    EXPECT_NEAR(Gate(20, kHeap, [&](int i) { return (i - (i == at) * 500) * kMiB; }).per_cycle,
                kMiB, 0.1 * kMiB);
    EXPECT_EQ(Gate(20, kHeap, [&](int i) { return (i + (i >= at) * 500) * kMiB; }).per_cycle, kMiB);
  }
  EXPECT_NEAR(Gate(50, {}, [](int i) { return i / 10 + (i % 3 == 0) * 5; }).per_cycle, 0.1, 0.01);
}

TEST(Growth, WhatSettlesOrComesDownAgainIsFlat) {
  for (const GrowthRule& rule : {GrowthRule{}, kHeap, kMapped}) {
    for (int at = 2; at <= 65; ++at) {
      SCOPED_TRACE(at);
      EXPECT_EQ(Gate(50, rule, [&](int i) { return std::min(i, at) * kMiB; }).verdict,
                Growth::kFlat);
      const auto steps = [&](int i) {
        return ((i >= at / 4) + (i >= at / 2) + (i >= at * 3 / 4)) * kMiB;
      };
      EXPECT_EQ(Gate(50, rule, steps).verdict, Growth::kFlat);
      if (at > 32) continue;
      EXPECT_EQ(Gate(50, rule, [&](int i) { return i % at * kMiB; }).verdict, Growth::kFlat);
    }
  }
  // As measured over clean cycles of real NCCL.
  EXPECT_EQ(Gate(1000, kHeap, [](int i) { return i * 3 * kKiB / 40; }).verdict, Growth::kFlat);
}

// Prints the table in docs/leak-gate.md.
TEST(Growth, HasThePowerThatTheManualStates) {
  constexpr int kSeeds = 500;
  std::mt19937 random;
  std::normal_distribution<double> normal;
  const auto chance = [&](double share) { return std::bernoulli_distribution(share)(random); };
  const auto jitter = [&](int64_t size) { return normal(random) * size; };
  struct Shape {
    const char* name;
    GrowthRule rule;
    std::function<double(int cycle, double before)> next;
    double least;  // The share that is called a leak in 50 cycles.
    double most = 1;
  };
  const std::vector<Shape> shapes = {
      {"exact: 1 in 5 cycles", {}, [&](int, double x) { return x + chance(0.2); }, 0.98},
      {"exact: 1 in 10 cycles", {}, [&](int, double x) { return x + chance(0.1); }, 0.9},
      {"exact: 1 in 50 cycles", {}, [&](int, double x) { return x + chance(0.02); }, 0.1},
      {"heap: 1 MiB, 1 in 5 cycles", kHeap, [&](int, double x) { return x + chance(0.2) * kMiB; },
       0.85},
      {"heap: 256 KiB, jitter 64", kHeap,
       [&](int i, double) { return i * 256 * kKiB + jitter(64 * kKiB); }, 1},
      {"heap: 32 KiB, jitter 64", kHeap,
       [&](int i, double) { return i * 32 * kKiB + jitter(64 * kKiB); }, 0.98},
      {"heap: 8 KiB, jitter 8", kHeap,
       [&](int i, double) { return i * 8 * kKiB + jitter(8 * kKiB); }, 0.98},
      {"heap: 1 KiB, jitter 8", kHeap, [&](int i, double) { return i * kKiB + jitter(8 * kKiB); },
       0},
      {"no leak: exact, jitter 2", {}, [&](int, double) { return jitter(2); }, 0, 0.01},
      {"no leak: jitter 4 MiB", kHeap, [&](int, double) { return jitter(4 * kMiB); }, 0, 0},
      {"no leak: its high-water mark", kGpu,
       [&](int, double x) { return std::max(x, jitter(4 * kMiB)); }, 0, 0.01},
      {"no leak: 4 GiB fill, 1/8 a cycle", kGpu,
       [&](int, double x) { return x + (4096 * kMiB - x) / 8; }, 0, 0},
  };
  for (const Shape& shape : shapes) {
    std::printf("%-34s", shape.name);
    for (const int cycles : {20, 50, 200}) {
      int leaks = 0;
      for (int seed = 0; seed < kSeeds; ++seed) {
        random.seed(seed);
        normal.reset();
        double level = 0;
        const auto next = [&](int cycle) { return level = shape.next(cycle, level); };
        leaks += Gate(cycles, shape.rule, next).verdict == Growth::kGrowing ? 1 : 0;
      }
      std::printf(" %5.1f%% in %d", 100.0 * leaks / kSeeds, cycles);
      if (cycles != 50) continue;
      EXPECT_GE(leaks, shape.least * kSeeds) << shape.name;
      EXPECT_LE(leaks, shape.most * kSeeds) << shape.name;
    }
    std::printf("\n");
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
}  // namespace cohort::witness
