#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tools/bench/results.h"
#include "tools/bench/rig.h"

namespace cohort::tools {

// What BenchOptions::sides may name.
std::vector<std::string> SideNames();

// The sections on groups' lives, which share their sides: "cycles" and "footprint".
struct Lifecycle {
  bool cycles;
  bool footprint;
  // The targets are set for two layouts alone: 4 or 8 if this is that of so many ranks, else 0.
  int standard_ranks;
};
void MeasureLifecycle(const Rig& rig, const Lifecycle& wanted,
                      const std::function<void(Section)>& publish);

Section MeasureCollectives(const Rig& rig);
Section MeasureChild(const Rig& rig);
Section MeasureOverlap(const Rig& rig);

}  // namespace cohort::tools
