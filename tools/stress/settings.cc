#include "tools/stress/settings.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tools/common/any_job.h"
#include "tools/common/cli.h"
#include "tools/common/layout_flags.h"
#include "topology/options.h"
#include "witness/growth.h"

namespace cohort::tools::stress {

std::vector<std::string> WorkloadNames() {
  return {"lazy",    "warm",    "kept",    "collectives", "background", "reconfigure",
          "suspend", "buffers", "windows", "symmetric",   "staging",    "graphs"};
}

// The ways to cycle are no part of "all", and a lazy group cannot be a warm parent's child.
bool Settings::Wants(const std::string& workload) const {
  const bool in_all = workload != "warm" && workload != "kept" &&
                      (workload != "lazy" || !workloads.contains("warm"));
  return workloads.contains(workload) || (in_all && workloads.contains("all"));
}

int Settings::ExtraCycles() const { return extra_cycles.value_or(witness::ExtraCycles(cycles)); }

std::map<std::string, std::string> Settings::Describe() const {
  const auto text = [](bool on) { return on ? "true" : "false"; };
  return {
      {"abort_every", absl::StrCat(abort_every)},
      {"backend", std::string(BackendName(options.backend))},
      {"check_values", text(check_values)},
      {"cycles", absl::StrCat(cycles)},
      {"deadline", absl::FormatDuration(options.deadline)},
      {"dump", dump},
      {"extra_cycles", absl::StrCat(ExtraCycles())},
      {"html", html},
      {"json", json},
      {"junit", junit},
      {"keep_idle", absl::StrCat(options.keep_idle)},
      {"leak_of_all_ranks", leak == kRegistrationLeak ? leak : ""},
      {"nonblocking", text(options.nonblocking)},
      {"nvls_kib", absl::StrCat(nvls_kib)},
      {"nvls_slots", absl::StrCat(options.nvls.slots)},
      {"require_nvls", text(require_nvls)},
      {"share_gpu", text(share_gpu)},
      {"sharing", std::string(internal::SharingName(options.sharing))},
      {"spares", absl::StrCat(options.spares)},
      {"trace", trace},
      {"workload", absl::StrJoin(workloads, ",")},
  };
}

std::optional<std::string> ParseSettings(const std::vector<std::string>& words,
                                         Settings& settings) {
  CommandLine cli(
      "cohort-stress", "[FLAGS]",
      "Makes, uses and destroys a layout's process groups again and again, checks every result, "
      "and says whether anything leaked. Start it under mpirun, srun or torchrun. Exit status: "
      "0 clean; 1 a leak or a wrong result; 2 bad usage or ranks that disagree; 3 a failure, a "
      "lost rank or an interrupted run.");
  cli.Example("mpirun -n 8 cohort-stress --tp=2 --pp=2 --ep=4 --etp=1 --require_nvls",
              "the gate for a machine with an NVSwitch");
  cli.Example("mpirun -n 4 cohort-stress --tp=2 --share_gpu --workload=all --html=stress.html",
              "every workload on one GPU, with a page of plots");
  cli.Example("torchrun --nproc-per-node=4 --no-python cohort-stress --tp=2", "without MPI");
  cli.Example("mpirun -n 3 cohort-stress : -n 1 cohort-stress --leak=fd",
              "a negative control: rank 3 leaks, and the exit status must be 1");

  Options& options = settings.options;
  std::string backend = "auto";
  std::vector<std::string> workloads;
  std::vector<std::string> choices = WorkloadNames();
  choices.emplace_back("all");
  cli.Section("The run");
  cli.Add("cycles", &settings.cycles, "how many to run", /*least=*/1);
  cli.Add("extra_cycles", &settings.extra_cycles,
          "how many more to run if a count has risen, to see whether it settles; by default as "
          "many again, and at least 20");
  cli.AddChoice("backend", &backend, "auto takes NCCL where every rank has a GPU",
                {"auto", "nccl", "host"});
  AddBootstrapFlag(cli, &settings.bootstrap);
  AddShareGpuFlag(cli, &settings.share_gpu);
  cli.Add("workload", &workloads, "what else each cycle does", choices);
  cli.Add("abort_every", &settings.abort_every, "ends every Nth cycle with Abort, not Destroy");
  cli.Add("spares", &options.spares,
          "the last N ranks stand by, and one takes the place of each rank that is lost");
  cli.Add("deadline", &options.deadline, "how long any one call may wait");
  cli.Add("nonblocking", &options.nonblocking, "makes NCCL's communicators nonblocking");
  cli.Add(
      "keep_idle", &options.keep_idle,
      "idle communicators that Reconfigure and Recycle may keep; 0 is 32 under --workload=kept");
  cli.Add("check_values", &settings.check_values,
          "compares what collectives give; turn it off where kernels are skipped, as under "
          "cohort-switch --skip_kernels");
  cli.AddChoice(
      "leak", &settings.leak,
      "leaks one of these in each cycle, behind the library's back; the only flag that "
      "may differ between ranks, but all must leak a registration together",
      {"communicator", "multicast", "registration", "memory", "heap", "mmap", "fd", "thread"});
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
  options.lazy = settings.Wants("lazy");
  options.warm = settings.Wants("warm");
  if (settings.Wants("kept") && options.keep_idle == 0) options.keep_idle = 32;
  options.sharing = layout.sharing();
  options.nvls.verify = true;
  settings.config = layout.path();
  absl::StatusOr<LayoutConfig> config = layout.Load(&settings.notes);
  settings.error = config.status();
  if (options.warm && (options.lazy || options.nonblocking || options.sharing == Sharing::kNone)) {
    settings.error.Update(
        Usage("--workload=warm would split nothing with --workload=lazy, --nonblocking or "
              "--sharing=none; leave those out"));
  }
  if (config.ok()) settings.layout = *std::move(config);
  return std::nullopt;
}

}  // namespace cohort::tools::stress
