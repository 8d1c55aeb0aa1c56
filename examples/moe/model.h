#pragma once

#include "examples/moe/weights.h"
#include "examples/moe/wire.h"

namespace moe {

inline constexpr int kMicrobatches = 2;
inline constexpr int kTokens = 96;  // In a microbatch, over all ranks of a stage.

// Runs one batch forwards and backwards through the pipeline and adds to the gradients. Gives this
// rank's part of the loss. The batch depends on the step alone, not on the layout.
double Backpropagate(int step, const Grid& grid, Weights& weights, Wire& wire);

}  // namespace moe
