// The model's weights, who holds which of them, and how they move when the layout changes.
#pragma once

#include <cohort/cohort.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "examples/moe/wire.h"

namespace moe {

inline constexpr int kLayers = 4;
inline constexpr int kWidth = 8;    // Of a token.
inline constexpr int kHidden = 16;  // Units of a perceptron.
inline constexpr int kExperts = 4;

struct Range {
  // One of the nearly equal parts into which a group's members cut [0, count).
  static Range Share(int count, const cohort::Group& group) {
    return {count * group.rank() / group.size(), count * (group.rank() + 1) / group.size()};
  }

  int size() const { return std::max(end - begin, 0); }
  bool Contains(int index) const { return begin <= index && index < end; }

  int begin = 0;
  int end = 0;
};

// The groups of the current layout that the trainer uses.
struct Grid {
  static absl::StatusOr<Grid> Of(const cohort::Registry& registry);

  cohort::Group tensor, pipeline, data;
  cohort::Group stage;  // All ranks of a pipeline stage. Each has tokens of its own.
  cohort::Group expert, expert_tensor, expert_data;
  cohort::Group dispatch;  // Together they hold every expert once.
};

// This rank's rows of a matrix. A perceptron's row is a hidden unit: its kWidth inputs, then its
// kWidth outputs. A router's row scores one expert.
struct Matrix {
  int columns = 0;
  Range rows;
  cohort::Group replicas;  // The ranks that hold the same rows.
  Vector value, gradient, velocity;
};

struct Layer {
  Matrix dense;
  Matrix router;
  std::array<Matrix, kExperts> experts;
};

class Weights {
 public:
  // This rank's part of a model that is the same under every layout.
  explicit Weights(const Grid& grid);

  // Sums the gradients over replicas, takes a step with momentum, and clears them.
  void Update(Wire& wire);

  // Replaces the values and momenta with those that `everyone` held before a change of layout. Each
  // row goes straight from its first replica to its new holders.
  void TakeOver(Weights& old, Wire& wire, const cohort::Group& everyone);

  std::array<Layer, kLayers> layers;  // Those of other stages have no rows.

 private:
  std::vector<Matrix*> All();
};

// A number in [-1, 1) that depends on its arguments alone.
double Noise(uint64_t stream, uint64_t index);

}  // namespace moe
