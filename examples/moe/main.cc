// Trains a small mixture of experts under one layout, changes to another in the same processes, and
// trains on. The losses do not depend on the layouts, but for rounding.

#include <cohort/mpi.h>

#include <iostream>
#include <numeric>
#include <optional>
#include <string>

#include "absl/strings/str_format.h"
#include "examples/moe/model.h"
#include "tools/common/cli.h"
#include "tools/common/mpi_job.h"

namespace moe {
namespace {

using cohort::LayoutConfig;
namespace tools = cohort::tools;

class Trainer {
 public:
  Trainer(cohort::Registry& registry, cohort::Group everyone, Wire wire)
      : registry_(registry), everyone_(std::move(everyone)), wire_(std::move(wire)) {}

  absl::Status Start(const LayoutConfig& layout) {
    COHORT_RETURN_IF_ERROR(registry_.Initialize(layout));
    return Arrange();
  }

  // The default group outlives layouts, so the weights move over it.
  absl::Status Switch(const LayoutConfig& layout) {
    Weights old = *weights_;
    COHORT_RETURN_IF_ERROR(registry_.Reconfigure(layout).status());
    COHORT_RETURN_IF_ERROR(Arrange());
    weights_->TakeOver(old, wire_, everyone_);
    return wire_.status();
  }

  absl::Status Train(int steps) {
    for (const int end = step_ + steps; step_ < end; ++step_) {
      const double part = Backpropagate(step_, grid_, *weights_, wire_);
      weights_->Update(wire_);
      const double loss = wire_.Sum(everyone_, {part})[0];
      COHORT_RETURN_IF_ERROR(wire_.status());
      Say(absl::StrFormat("step %d loss %.12f", step_, loss));
    }
    return absl::OkStatus();
  }

  absl::Status Finish() {
    const cohort::Report report = registry_.Destroy();
    Say(report.ToString());
    return report.clean() ? absl::OkStatus() : absl::InternalError(report.ToString());
  }

 private:
  absl::Status Arrange() {
    COHORT_ASSIGN_OR_RETURN(grid_, Grid::Of(registry_));
    if (kTokens % grid_.stage.size() != 0) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "the %d ranks of a stage must divide its %d tokens", grid_.stage.size(), kTokens));
    }
    weights_.emplace(grid_);
    Say(absl::StrFormat("layout on %s: tp %d, pp %d, dp %d, ep %d, etp %d",
                        cohort::BackendName(registry_.info().backend), grid_.tensor.size(),
                        grid_.pipeline.size(), grid_.data.size(), grid_.expert.size(),
                        grid_.expert_tensor.size()));
    return absl::OkStatus();
  }

  void Say(const std::string& line) const {
    if (everyone_.rank() == 0) std::cout << line << '\n' << std::flush;
  }

  cohort::Registry& registry_;
  const cohort::Group everyone_;
  Wire wire_;
  Grid grid_;
  std::optional<Weights> weights_;
  int step_ = 0;
};

// Sizes that the user may give for a layout.
struct Sizes {
  void AddFlags(tools::CommandLine& cli, const std::string& prefix) {
    cli.Add(prefix + "tp", &tp, "tensor parallel size", 1);
    cli.Add(prefix + "pp", &pp, "pipeline parallel size", 1);
    cli.Add(prefix + "ep", &ep, "expert parallel size", 1);
    cli.Add(prefix + "etp", &etp, "tensor parallel size of the experts", 1);
  }

  LayoutConfig Or(const LayoutConfig& usual) const {
    if (!tp && !pp && !ep && !etp) return usual;
    return {.tp = tp.value_or(1), .pp = pp.value_or(1), .ep = ep.value_or(1), .etp = etp};
  }

  std::optional<int> tp, pp, ep, etp;
};

absl::Status Run(const cohort::Options& options, const Sizes& before, const Sizes& after,
                 int steps) {
  COHORT_ASSIGN_OR_RETURN(const auto registry,
                          cohort::Registry::Create(cohort::MpiBootstrap(MPI_COMM_WORLD), options));
  COHORT_ASSIGN_OR_RETURN(const cohort::Group everyone, registry->Default());
  COHORT_ASSIGN_OR_RETURN(Wire wire, Wire::Create(*registry));
  const int two = std::gcd(everyone.size(), 2), rest = everyone.size() / two;

  Trainer trainer(*registry, everyone, std::move(wire));
  COHORT_RETURN_IF_ERROR(
      trainer.Start(before.Or({.tp = two, .pp = std::gcd(rest, 2), .ep = two, .etp = 1})));
  COHORT_RETURN_IF_ERROR(trainer.Train(steps));
  COHORT_RETURN_IF_ERROR(trainer.Switch(after.Or({.ep = std::gcd(rest, kExperts), .etp = two})));
  COHORT_RETURN_IF_ERROR(trainer.Train(steps));
  return trainer.Finish();
}

int Main(int argc, char** argv) {
  tools::CommandLine cli("moe-trainer", "[FLAGS]",
                         "Trains a mixture of experts, changes the layout, and trains on.");
  int steps = 10;
  std::string backend = "auto";
  bool share_gpu = false;
  Sizes before, after;
  cli.Add("steps", &steps, "under each layout", 0, 1000000);
  cli.AddChoice("backend", &backend, "where collectives run", {"auto", "nccl", "host"});
  tools::AddShareGpuFlag(cli, &share_gpu);
  cli.Section("The first layout, if not one that suits the number of ranks");
  before.AddFlags(cli, "");
  cli.Section("The second layout");
  after.AddFlags(cli, "then_");
  cli.Example("mpirun -n 8 moe-trainer", "split by tensor, pipeline, expert and data");
  cli.Example("moe-trainer", "the same losses from one process");
  if (const auto status = cli.Handle(argc, argv, !tools::MpiJob::IsFirstRank())) return *status;

  cohort::Options options = {.deadline = absl::Minutes(1)};
  const auto job = tools::MpiJob::Start(share_gpu, options.deadline);
  if (!job.ok()) return cli.Fail(job.status(), tools::MpiJob::ExitStatus(job.status()));
  options.device = (*job)->device();
  if (backend != "auto") {
    options.backend = backend == "nccl" ? cohort::Backend::kNccl : cohort::Backend::kHost;
  }
  const absl::Status status = Run(options, before, after, steps);
  if (status.ok()) return tools::kExitClean;
  return cli.Fail(status,
                  absl::IsInvalidArgument(status) ? tools::kExitUsage : tools::kExitFailure);
}

}  // namespace
}  // namespace moe

int main(int argc, char** argv) { return moe::Main(argc, argv); }
