#include "tools/stress/settings.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tools/cli.h"
#include "tools/layout_flags.h"
#include "tools/mpi_job.h"

namespace cohort::tools::stress {

std::vector<std::string> WorkloadNames() {
  return {"lazy",    "collectives", "background", "reconfigure", "suspend",
          "buffers", "windows",     "symmetric",  "staging",     "graphs"};
}

std::map<std::string, std::string> Settings::Describe() const {
  const auto text = [](bool on) { return on ? "true" : "false"; };
  return {
      {"abort_every", absl::StrCat(abort_every)},
      {"backend", std::string(BackendName(options.backend))},
      {"cycles", absl::StrCat(cycles)},
      {"deadline", absl::FormatDuration(options.deadline)},
      {"dump", dump},
      {"html", html},
      {"json", json},
      {"junit", junit},
      {"keep_idle", absl::StrCat(options.keep_idle)},
      {"nonblocking", text(options.nonblocking)},
      {"nvls_kib", absl::StrCat(nvls_kib)},
      {"nvls_slots", absl::StrCat(options.nvls.slots)},
      {"require_nvls", text(require_nvls)},
      {"share_gpu", text(share_gpu)},
      {"sharing", options.sharing == Sharing::kLanes ? "lanes"
                  : options.sharing == Sharing::kAll ? "all"
                                                     : "none"},
      {"trace", trace},
      {"workload", absl::StrJoin(workloads, ",")},
  };
}

std::optional<std::string> ParseSettings(const std::vector<std::string>& words,
                                         Settings& settings) {
  CommandLine cli(
      "cohort-stress", "[FLAGS]",
      "Makes, uses and destroys a layout's process groups again and again, checks every result, "
      "and says whether anything leaked. Start it under mpirun, or with ./run stress. Exit status: "
      "0 clean; 1 a leak or a wrong result; 2 bad usage or ranks that disagree; 3 a failure, a "
      "lost rank or an interrupted run.");
  cli.Example("mpirun -n 8 cohort-stress --tp=2 --pp=2 --ep=2 --etp=1 --require_nvls",
              "the gate for a machine with an NVSwitch");
  cli.Example("mpirun -n 4 cohort-stress --tp=2 --share_gpu --workload=all --html=stress.html",
              "every workload on one GPU, with a page of plots");
  cli.Example("mpirun -n 3 cohort-stress : -n 1 cohort-stress --leak=fd",
              "a negative control: rank 3 leaks, and the exit status must be 1");

  Options& options = settings.options;
  std::string backend = "auto";
  std::vector<std::string> workloads;
  std::vector<std::string> choices = WorkloadNames();
  choices.emplace_back("all");
  cli.Section("The run");
  cli.Add("cycles", &settings.cycles, "how many to run", /*least=*/1);
  cli.AddChoice("backend", &backend, "auto takes NCCL where every rank has a GPU",
                {"auto", "nccl", "host"});
  AddShareGpuFlag(cli, &settings.share_gpu);
  cli.Add("workload", &workloads, "what else each cycle does", choices);
  cli.Add("abort_every", &settings.abort_every, "ends every Nth cycle with Abort, not Destroy");
  cli.Add("deadline", &options.deadline, "how long any one call may wait");
  cli.Add("nonblocking", &options.nonblocking, "makes NCCL's communicators nonblocking");
  cli.Add("keep_idle", &options.keep_idle, "idle communicators that Reconfigure may keep");
  cli.AddChoice("leak", &settings.leak,
                "leaks one of these in each cycle, behind the library's back; the only flag that "
                "may differ between ranks",
                {"communicator", "multicast", "memory", "heap", "fd", "thread"});
  cli.Section("NVLS");
  cli.Add("require_nvls", &settings.require_nvls, "fails unless multicast bindings were counted");
  cli.Add("nvls_slots", &options.nvls.slots, "the budget of multicast slots");
  cli.Add("nvls_kib", &settings.nvls_kib, "the size of the all-reduce that NCCL should run on NVLS",
          /*least=*/1, /*most=*/1 << 20);
  const LayoutFlags layout(cli);
  cli.Section("Reports");
  cli.Add("json", &settings.json, "writes the report as JSON");
  cli.Add("junit", &settings.junit, "writes it as JUnit XML");
  cli.Add("html", &settings.html, "writes a self-contained page that plots each resource");
  cli.Add("trace", &settings.trace, "writes rank 0's last phases as a trace for Perfetto");
  cli.Add("dump", &settings.dump,
          "after a failure each rank writes PREFIX.RANK.json, for cohort-doctor --explain",
          "PREFIX");

  absl::StatusOr<std::optional<std::string>> text = cli.Parse(words);
  if (!text.ok()) {
    settings.error = text.status();
    return std::nullopt;
  }
  if (text->has_value()) return *std::move(text);

  for (const Backend choice : {Backend::kNccl, Backend::kHost}) {
    if (backend == BackendName(choice)) options.backend = choice;
  }
  settings.workloads = {workloads.begin(), workloads.end()};
  options.lazy = settings.workloads.contains("lazy") || settings.workloads.contains("all");
  options.sharing = layout.sharing();
  settings.config = layout.path();
  absl::StatusOr<LayoutConfig> config = layout.Load(&settings.notes);
  settings.error = config.status();
  if (config.ok()) settings.layout = *std::move(config);
  return std::nullopt;
}

}  // namespace cohort::tools::stress
