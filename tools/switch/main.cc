// cohort-switch: runs any command on one Hopper GPU as on an 8-GPU NVSwitch node.

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "tools/common/cli.h"
#include "tools/common/command.h"
#include "tools/common/output.h"
#include "tools/switch/faults.h"
#include "tools/switch/stage.h"
#include "tools/switch/steering.h"
#include "tools/switch/summary.h"
#include "tools/switch/text.h"

namespace cohort::tools::nvswitch {
namespace {

constexpr char kTool[] = "cohort-switch";

struct Request {
  Kernels kernels() const {
    return skip_kernels ? Kernels::kSkip : dry ? Kernels::kRefuse : Kernels::kRun;
  }

  std::vector<std::string> command;
  int slots = 128;
  std::string faults;
  bool dry = false;
  bool skip_kernels = false;
  bool gate = false;
  std::string json;
  std::string log;
};

absl::Status AddFaults(std::string_view text, std::string& all) {
  absl::StrAppend(&all, text, ";");
  if (all.size() >= NodeSettings().faults.size()) {
    return absl::InvalidArgumentError("the faults take more than 4095 characters");
  }
  std::string problem;
  const std::optional<std::vector<Fault>> faults = ParseFaults(text, problem);
  if (faults && !faults->empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(faults ? "the fault is empty" : problem);
}

void Declare(CommandLine& cli, Request& request) {
  cli.TakeArguments(&request.command);
  cli.Add("slots", &request.slots, "multicast slots in the pool", 0, Pool::kMostObjects);
  cli.Add({.name = "fault",
           .placeholder = "FAULT",
           .help = "fails a multicast call, as in call=cuMulticastBindMem,ranks=2,nth=1,by=nccl,"
                   "action=error:2; may be repeated",
           .set = [&request](std::string_view text) { return AddFaults(text, request.faults); }});
  cli.Add("dry", &request.dry,
          "let NCCL choose NVLS, and refuse its kernels; for ncclGroupSimulateEnd");
  cli.Add("skip_kernels", &request.skip_kernels,
          "let NCCL choose NVLS, and skip its kernels; collectives then move no data");
  cli.Section("Reports");
  cli.Add("gate", &request.gate,
          "fail (1) if a multicast object is left unreleased, and (3) if none was made");
  cli.Add("json", &request.json, "also write the summary as JSON");
  cli.Add("log", &request.log, "write a line for each emulated call");
  cli.Example("cohort-switch -- mpirun -n 4 cohort-stress --tp=2 --pp=2 --require_nvls",
              "Cohort's leak gate");
  cli.Example("cohort-switch --gate -- torchrun --nproc_per_node=4 train.py",
              "your own job, in CI");
  cli.Example("cohort-switch --slots=3 -- mpirun -n 8 ./trainer", "with too few slots");
}

absl::Status Check(const Request& request) {
  if (request.command.empty()) {
    return absl::InvalidArgumentError(
        "give a command to run, as in: cohort-switch -- mpirun -n 4 ./trainer");
  }
  for (const char* name : {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS",
                           "SLURM_STEP_NUM_TASKS"}) {
    if (!Number(Variable(name), 2, INT_MAX)) continue;
    return absl::InvalidArgumentError(
        absl::StrCat(name, " is ", Variable(name),
                     ", so each rank would get a switch of its own; put cohort-switch before the "
                     "launcher, as in: cohort-switch -- mpirun -n 4 ./trainer"));
  }
  if (request.kernels() == Kernels::kRun) {
    SteerNccl();
    if (const std::string problem = SteeringProblem(); !problem.empty()) {
      return absl::InvalidArgumentError(absl::StrCat(
          problem,
          ", so NCCL might choose NVLS, which this GPU cannot run; unset it, or use --dry"));
    }
  }
  return CheckReports({{"--json", request.json}, {"--log", request.log}});
}

absl::StatusOr<std::pair<Summary, Ending>> Run(const CommandLine& cli, const Request& request) {
  const absl::StatusOr<Machine> machine = Inspect();
  if (!machine.ok()) {
    return absl::UnavailableError(
        absl::StrCat("the switch cannot work here: ", machine.status().message()));
  }
  NodeSettings settings = {.kernels = request.kernels()};
  machine->uuid.copy(settings.uuid.data(), settings.uuid.size() - 1);
  request.faults.copy(settings.faults.data(), settings.faults.size() - 1);
  COHORT_ASSIGN_OR_RETURN(const auto stage, Stage::Build(*machine, settings, request.log));
  stage->pool().SetSlots(request.slots);
  stage->Enter(*machine);
  cli.Note(Introduction(machine->gpu, settings.kernels));
  COHORT_ASSIGN_OR_RETURN(const Ending ending, RunCommand(kTool, request.command));
  return std::pair(Summary{machine->gpu, settings.kernels, ending.status, stage->pool().Read(),
                           stage->pool().incidents()},
                   ending);
}

int Main(int argc, char** argv) {
  Request request;
  CommandLine cli(kTool, "[FLAGS] -- COMMAND...",
                  "Runs a command, launcher included, on one Hopper GPU as on an 8-GPU NVSwitch "
                  "node: NCCL is real, and multicast is emulated. Reports on standard error the "
                  "pool's peak and what was left. If the command fails, that status is passed on; "
                  "otherwise anything that the switch had to refuse gives 3.");
  Declare(cli, request);
  if (const std::optional<int> status = cli.Handle(argc, argv)) return *status;
  if (const absl::Status usage = Check(request); !usage.ok()) return cli.Fail(usage, kExitUsage);

  const auto outcome = Run(cli, request);
  if (!outcome.ok()) return cli.Fail(outcome.status(), kExitFailure);
  const auto& [summary, ending] = *outcome;
  for (const std::string& line : summary.Lines()) cli.Note(line);
  bool failed = summary.incidents.refusals > 0 || (request.gate && summary.pool.objects_made == 0);
  if (!request.json.empty()) {
    const absl::Status written = WriteReport(request.json, summary.Json());
    if (!written.ok()) failed = cli.Fail(written, kExitFailure) != 0;
  }
  if (ending.signal != 0) EndBy(ending.signal);
  if (ending.status != 0) return ending.status;
  if (request.gate && summary.objects_left() > 0) return kExitLeak;
  return failed ? kExitFailure : kExitClean;
}

}  // namespace
}  // namespace cohort::tools::nvswitch

int main(int argc, char** argv) { return cohort::tools::nvswitch::Main(argc, argv); }
