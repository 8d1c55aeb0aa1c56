#include "examples/moe/weights.h"

#include <string_view>
#include <utility>

namespace moe {
namespace {

constexpr double kLearningRate = 0.02;
constexpr double kMomentum = 0.8;

// Calls `move` on each number that a sender's rows and a receiver's have in common. `held` and
// `wanted` have a begin and an end for each matrix.
void ForCommon(const std::vector<Matrix*>& matrices, const double* held, const double* wanted,
               absl::FunctionRef<void(double&)> move) {
  for (Matrix* matrix : matrices) {
    const int begin = static_cast<int>(std::max(*held++, *wanted++)) - matrix->rows.begin;
    const int end = static_cast<int>(std::min(*held++, *wanted++)) - matrix->rows.begin;
    for (int i = begin * matrix->columns; i < end * matrix->columns; ++i) {
      move(matrix->value[i]);
      move(matrix->velocity[i]);
    }
  }
}

}  // namespace

absl::StatusOr<Grid> Grid::Of(const cohort::Registry& registry) {
  Grid grid;
  for (const auto& [group, kind] :
       std::initializer_list<std::pair<cohort::Group*, std::string_view>>{
           {&grid.tensor, cohort::kTensor},
           {&grid.pipeline, cohort::kPipeline},
           {&grid.data, cohort::kData},
           {&grid.stage, "tp-dp"},
           {&grid.expert, cohort::kExpert},
           {&grid.expert_tensor, "etp"},
           {&grid.expert_data, "expert-dp"},
           {&grid.dispatch, "etp-ep"}}) {
    COHORT_ASSIGN_OR_RETURN(*group, registry.Find(kind));
  }
  return grid;
}

Weights::Weights(const Grid& grid) {
  int stream = 0;
  const auto fill = [&](Matrix& matrix, int columns, Range rows, const cohort::Group& replicas) {
    const Vector zeros(rows.size() * columns);
    matrix = {columns, rows, replicas, zeros, zeros, zeros};
    ++stream;
    for (size_t i = 0; i < zeros.size(); ++i) {
      matrix.value[i] = 0.25 * Noise(stream, rows.begin * columns + i);
    }
  };
  for (int index = 0; index < kLayers; ++index) {
    Layer& layer = layers[index];
    const bool here = Range::Share(kLayers, grid.pipeline).Contains(index);
    fill(layer.dense, 2 * kWidth, here ? Range::Share(kHidden, grid.tensor) : Range(), grid.data);
    fill(layer.router, kWidth, {0, here ? kExperts : 0}, grid.stage);
    for (int expert = 0; expert < kExperts; ++expert) {
      const bool mine = here && Range::Share(kExperts, grid.expert).Contains(expert);
      fill(layer.experts[expert], 2 * kWidth,
           mine ? Range::Share(kHidden, grid.expert_tensor) : Range(), grid.expert_data);
    }
  }
}

std::vector<Matrix*> Weights::All() {
  std::vector<Matrix*> all;
  for (Layer& layer : layers) {
    all.insert(all.end(), {&layer.dense, &layer.router});
    for (Matrix& expert : layer.experts) all.push_back(&expert);
  }
  return all;
}

void Weights::Update(Wire& wire) {
  for (Matrix* matrix : All()) {
    if (matrix->value.empty()) continue;
    const Vector gradient = wire.Sum(matrix->replicas, matrix->gradient);
    for (size_t i = 0; i < gradient.size(); ++i) {
      matrix->velocity[i] = kMomentum * matrix->velocity[i] + gradient[i];
      matrix->value[i] -= kLearningRate * matrix->velocity[i];
      matrix->gradient[i] = 0;
    }
  }
}

void Weights::TakeOver(Weights& old, Wire& wire, const cohort::Group& everyone) {
  const std::vector<Matrix*> sources = old.All(), targets = All();
  Vector held, wanted;
  for (size_t i = 0; i < targets.size(); ++i) {
    // The old groups are stale, but still know their members.
    const bool first = sources[i]->replicas.members()[0] == everyone.rank();
    const Range from = first ? sources[i]->rows : Range();
    for (const int bound : {from.begin, from.end}) held.push_back(bound);
    for (const int bound : {targets[i]->rows.begin, targets[i]->rows.end}) wanted.push_back(bound);
  }
  const Vector all_held = wire.AllGather(everyone, held);
  const Vector all_wanted = wire.AllGather(everyone, wanted);

  std::vector<Vector> outgoing(everyone.size());
  for (size_t peer = 0; peer < outgoing.size(); ++peer) {
    ForCommon(sources, held.data(), &all_wanted[peer * wanted.size()],
              [&](double& number) { outgoing[peer].push_back(number); });
  }
  const std::vector<Vector> incoming = wire.AllToAll(everyone, outgoing);
  if (!wire.status().ok()) return;
  for (size_t peer = 0; peer < incoming.size(); ++peer) {
    const double* next = incoming[peer].data();
    ForCommon(targets, &all_held[peer * held.size()], wanted.data(),
              [&](double& number) { number = *next++; });
  }
}

double Noise(uint64_t stream, uint64_t index) {
  uint64_t bits = (stream << 32) + index;
  for (int round = 0; round < 3; ++round) bits = (bits ^ (bits >> 29)) * 0x9e3779b97f4a7c15 + 1;
  return static_cast<double>(bits >> 11) / (uint64_t{1} << 52) - 1;
}

}  // namespace moe
