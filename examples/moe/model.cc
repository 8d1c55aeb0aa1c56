// A layer adds to each token a dense perceptron's output, and then that of the one expert which its
// router picks. Between layers the tokens are spread over all ranks of a stage.

#include "examples/moe/model.h"

#include <cmath>
#include <numeric>

namespace moe {
namespace {

double Dot(const double* a, const double* b) { return std::inner_product(a, a + kWidth, b, 0.0); }

void AddTo(double* sum, const double* term, double scale = 1) {
  for (int i = 0; i < kWidth; ++i) sum[i] += scale * term[i];
}

// Adds the output of this rank's hidden units for one token.
void Perceive(const Matrix& units, const double* x, double* y) {
  for (size_t in = 0; in < units.value.size(); in += units.columns) {
    AddTo(y, &units.value[in + kWidth], std::tanh(Dot(&units.value[in], x)));
  }
}

void PerceiveBack(Matrix& units, const double* x, const double* dy, double* dx) {
  for (size_t in = 0; in < units.value.size(); in += units.columns) {
    const double active = std::tanh(Dot(&units.value[in], x));
    const double slope = (1 - active * active) * Dot(&units.value[in + kWidth], dy);
    AddTo(&units.gradient[in + kWidth], dy, active);
    AddTo(&units.gradient[in], x, slope);
    AddTo(dx, &units.value[in], slope);
  }
}

// One microbatch's way through one layer, and what the way back needs of it. Tokens are named by
// their offset in a vector of tokens.
class Pass {
 public:
  Pass(const Grid& grid, Wire& wire, Layer& layer, const Vector& holders)
      : grid_(grid), wire_(wire), layer_(layer), holders_(holders) {}

  Vector Forward(Vector x) { return Mix(Dense(std::move(x))); }
  Vector Backward(Vector dy) { return DenseBack(MixBack(std::move(dy))); }

 private:
  struct Choice {
    int expert;
    std::array<double, kExperts> chances;
  };

  // Tensor parallel: each member applies its hidden units to all members' tokens.
  Vector Dense(Vector x) {
    gathered_ = wire_.AllGather(grid_.tensor, x);
    Vector partial(gathered_.size());
    for (size_t t = 0; t < partial.size(); t += kWidth) {
      Perceive(layer_.dense, &gathered_[t], &partial[t]);
    }
    const Vector y = wire_.ReduceScatter(grid_.tensor, partial);
    for (size_t i = 0; i < x.size(); ++i) x[i] += y[i];
    return x;
  }

  Vector DenseBack(Vector dy) {
    const Vector all = wire_.AllGather(grid_.tensor, dy);
    Vector partial(all.size());
    for (size_t t = 0; t < all.size(); t += kWidth) {
      PerceiveBack(layer_.dense, &gathered_[t], &all[t], &partial[t]);
    }
    const Vector dx = wire_.ReduceScatter(grid_.tensor, partial);
    for (size_t i = 0; i < dy.size(); ++i) dy[i] += dx[i];
    return dy;
  }

  Choice Choose(const double* x) const {
    std::array<double, kExperts> chances = {};
    for (int e = 0; e < kExperts; ++e)
      chances[e] = std::exp(Dot(&layer_.router.value[e * kWidth], x));
    const double sum = std::accumulate(chances.begin(), chances.end(), 0.0);
    for (double& chance : chances) chance /= sum;
    return {static_cast<int>(std::ranges::max_element(chances) - chances.begin()), chances};
  }

  // Expert parallel: a token goes to every member that holds a part of its expert.
  Vector Mix(Vector x) {
    routed_ = x;
    sent_.resize(grid_.dispatch.size());
    std::vector<Vector> experts(sent_.size());
    for (size_t t = 0; t < x.size(); t += kWidth) {
      const int expert = choices_.emplace_back(Choose(&x[t])).expert;
      for (size_t member = 0; member < sent_.size(); ++member) {
        if (expert < holders_[2 * member] || expert >= holders_[2 * member + 1]) continue;
        sent_[member].push_back(t);
        experts[member].push_back(expert);
      }
    }
    guest_experts_ = wire_.AllToAll(grid_.dispatch, experts);
    guests_ = Dispatch(x);
    answers_ = Serve([&](Matrix& expert, size_t member, size_t t, double* y) {
      Perceive(expert, &guests_[member][t], y);
    });
    for (size_t t = 0; t < x.size(); t += kWidth) AddTo(&x[t], &answers_[t], Gate(t));
    return x;
  }

  Vector MixBack(Vector dy) {
    Vector gated(dy.size());
    for (size_t t = 0; t < dy.size(); t += kWidth) AddTo(&gated[t], &dy[t], Gate(t));
    const std::vector<Vector> guest_dy = Dispatch(gated);
    Vector dx = Serve([&](Matrix& expert, size_t member, size_t t, double* guest_dx) {
      PerceiveBack(expert, &guests_[member][t], &guest_dy[member][t], guest_dx);
    });
    for (size_t t = 0; t < dy.size(); t += kWidth) {
      const Choice& choice = choices_[t / kWidth];
      const double worth = Dot(&gated[t], &answers_[t]);
      for (int e = 0; e < kExperts; ++e) {
        const double slope = worth * ((e == choice.expert ? 1 : 0) - choice.chances[e]);
        AddTo(&layer_.router.gradient[e * kWidth], &routed_[t], slope);
        AddTo(&dx[t], &layer_.router.value[e * kWidth], slope);
      }
      AddTo(&dx[t], &dy[t]);
    }
    return dx;
  }

  double Gate(size_t t) const {
    const Choice& choice = choices_[t / kWidth];
    return choice.chances[choice.expert];
  }

  // Sends this rank's tokens to their experts, and gives each member's for the experts here.
  std::vector<Vector> Dispatch(const Vector& tokens) {
    std::vector<Vector> pieces(sent_.size());
    std::vector<size_t> lengths;
    for (size_t member = 0; member < sent_.size(); ++member) {
      for (const size_t t : sent_[member]) {
        pieces[member].insert(pieces[member].end(), &tokens[t], &tokens[t] + kWidth);
      }
      lengths.push_back(guest_experts_[member].size() * kWidth);
    }
    return wire_.AllToAll(grid_.dispatch, pieces, lengths);
  }

  // Works out an answer for each guest, sends them home, and sums those to this rank's own tokens.
  Vector Serve(absl::FunctionRef<void(Matrix&, size_t member, size_t t, double* answer)> work) {
    std::vector<Vector> pieces(sent_.size());
    std::vector<size_t> lengths;
    for (size_t member = 0; member < sent_.size(); ++member) {
      pieces[member].resize(guests_[member].size());
      for (size_t t = 0; t < pieces[member].size(); t += kWidth) {
        const auto expert = static_cast<size_t>(guest_experts_[member][t / kWidth]);
        work(layer_.experts[expert], member, t, &pieces[member][t]);
      }
      lengths.push_back(sent_[member].size() * kWidth);
    }
    pieces = wire_.AllToAll(grid_.dispatch, pieces, lengths);
    Vector sums(routed_.size());
    for (size_t member = 0; member < sent_.size(); ++member) {
      for (size_t i = 0; i < sent_[member].size(); ++i) {
        AddTo(&sums[sent_[member][i]], &pieces[member][i * kWidth]);
      }
    }
    return sums;
  }

  const Grid& grid_;
  Wire& wire_;
  Layer& layer_;
  const Vector& holders_;  // Where the experts of each member of grid_.dispatch begin and end.

  Vector gathered_, routed_, answers_;
  std::vector<Choice> choices_;
  // By member: the tokens sent there, those that came from there, and their experts.
  std::vector<std::vector<size_t>> sent_;
  std::vector<Vector> guests_, guest_experts_;
};

Vector Inputs(int batch, Range tokens) {
  constexpr int kFirstStream = 1000;  // Past those of the weights.
  Vector x(tokens.size() * kWidth);
  for (size_t i = 0; i < x.size(); ++i)
    x[i] = Noise(kFirstStream + batch, tokens.begin * kWidth + i);
  return x;
}

// What the model is to learn.
double Target(const Vector& x, size_t i) {
  const size_t token = i / kWidth * kWidth;
  return std::sin(2 * x[token + (i + 1) % kWidth]) + (x[token] > 0 ? x[i] : 0.5 * x[i]);
}

}  // namespace

double Backpropagate(int step, const Grid& grid, Weights& weights, Wire& wire) {
  const Range tokens = Range::Share(kTokens, grid.stage);
  const Range layers = Range::Share(kLayers, grid.pipeline);
  const Range experts = Range::Share(kExperts, grid.expert);
  const Vector holders = wire.AllGather(grid.dispatch, {1.0 * experts.begin, 1.0 * experts.end});
  const int stage = grid.pipeline.rank();
  const bool first = stage == 0, last = stage == grid.pipeline.size() - 1;

  // Pipeline parallel: all microbatches forwards, then all backwards.
  double loss = 0;
  std::array<std::vector<Pass>, kMicrobatches> passes;
  std::array<Vector, kMicrobatches> errors;
  for (int micro = 0; micro < kMicrobatches; ++micro) {
    const Vector inputs = Inputs(step * kMicrobatches + micro, tokens);
    Vector x = first ? inputs : wire.Receive(grid.pipeline, stage - 1, inputs.size());
    for (int layer = layers.begin; layer < layers.end; ++layer) {
      x = passes[micro]
              .emplace_back(grid, wire, weights.layers[layer], holders)
              .Forward(std::move(x));
    }
    if (!last) {
      wire.Send(grid.pipeline, stage + 1, x);
      continue;
    }
    for (size_t i = 0; i < x.size(); ++i) {
      const double error = x[i] - Target(inputs, i);
      loss += error * error / (2 * kTokens * kMicrobatches);
      errors[micro].push_back(error / (kTokens * kMicrobatches));
    }
  }
  for (int micro = 0; micro < kMicrobatches; ++micro) {
    Vector dy =
        last ? errors[micro] : wire.Receive(grid.pipeline, stage + 1, tokens.size() * kWidth);
    for (auto pass = passes[micro].rbegin(); pass != passes[micro].rend(); ++pass) {
      dy = pass->Backward(std::move(dy));
    }
    if (!first) wire.Send(grid.pipeline, stage - 1, dy);
  }
  return loss;
}

}  // namespace moe
