#include "tools/stress/runner.h"

#include <algorithm>
#include <array>
#include <cstdio>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "pg/mpi.h"
#include "tools/output.h"
#include "tools/stress/cycle.h"
#include "tools/stress/leaks.h"
#include "tools/stress/render.h"

namespace cohort::tools::stress {
namespace {

constexpr absl::Duration kProgressPeriod = absl::Seconds(2);
constexpr auto kGpuWorkloads = std::to_array<std::string_view>(
    {"suspend", "buffers", "windows", "symmetric", "staging", "graphs"});

std::string DumpPath(const Settings& settings, int rank) {
  return absl::StrCat(settings.dump, ".", rank, ".json");
}

absl::Status CheckPaths(const Settings& settings, int rank) {
  const std::string dump = settings.dump.empty() ? "" : DumpPath(settings, rank);
  if (rank != 0) return CheckReports({{"--dump", dump}});
  return CheckReports({{"--dump", dump},
                       {"--json", settings.json},
                       {"--junit", settings.junit},
                       {"--html", settings.html},
                       {"--trace", settings.trace}},
                      {settings.config});
}

absl::StatusOr<internal::Layout> LayoutFor(LayoutConfig config, int ranks) {
  if (config.world.value_or(ranks) != ranks) {
    return absl::InvalidArgumentError(absl::StrCat("the layout is for a world of ", *config.world,
                                                   " ranks, but this job has ", ranks,
                                                   "; start it with -n ", *config.world));
  }
  config.world = ranks;
  return internal::Layout::Create(std::move(config));
}

// A negative control that cannot trip would pass for a clean run.
absl::Status CheckEnoughCycles(const Settings& settings) {
  int needed = 0;
  for (const Measure& measure : Measures()) {
    needed = std::max(needed, nvls::CyclesNeeded(measure.rule));
  }
  if (settings.leak.empty() || settings.cycles >= needed) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("--leak cannot show as growth in ",
                                                 settings.cycles, " cycles; give --cycles=", needed,
                                                 " or more"));
}

// When all ranks time out alike, this often tells which of them is inside the call that hangs.
std::string Unreleased(const Report& inventory) {
  if (inventory.items.empty()) return "";
  const Report::Item& item = inventory.items[0];
  const size_t others = inventory.items.size() - 1;
  return absl::StrCat(item.kind, " \"", item.name, "\"",
                      item.detail.empty() ? "" : absl::StrCat(" (", item.detail, ")"),
                      others == 0 ? "" : absl::StrCat(" and ", others, " more"));
}

}  // namespace

void Runner::Run() {
  const absl::Status status = [&]() -> absl::Status {
    COHORT_ASSIGN_OR_RETURN(const internal::Layout layout, Agree());
    COHORT_RETURN_IF_ERROR(Open());
    return RunCycles(layout);
  }();
  if (!status.ok()) recorder_.Fail(status);
  recorder_.Enter(Recorder::kShutdown);
  if (recorder_.halted()) Abort();
  const std::lock_guard lock(mutex_);
  if (registry_ != nullptr && job_.rank() == 0 && !settings_.trace.empty()) {
    const absl::Status written = WriteReport(settings_.trace, registry_->Trace());
    if (!written.ok()) recorder_.Fail(written);
  }
  if (registry_ != nullptr && recorder_.halted()) {
    const std::string unreleased = Unreleased(registry_->Inventory());
    recorder_.Update([&](Record& record) { record.unreleased = unreleased; });
  }
  recorder_.Tick();
  registry_.reset();
}

void Runner::Abort() {
  const std::lock_guard lock(mutex_);
  if (registry_ == nullptr) return;
  if (!settings_.dump.empty() && !std::exchange(dumped_, true)) {
    const absl::Status written = WriteReport(DumpPath(settings_, job_.rank()), registry_->Dump());
    if (!written.ok()) Complain(written.message());
  }
  registry_->Abort("cohort-stress has halted");
}

absl::Status Runner::Refuse(const absl::Status& error) {
  if (!error.ok()) recorder_.Refuse(error);
  return error;
}

absl::StatusOr<internal::Layout> Runner::Agree() {
  COHORT_RETURN_IF_ERROR(Refuse(settings_.error));
  absl::StatusOr<internal::Layout> layout = LayoutFor(settings_.layout, job_.size());
  COHORT_RETURN_IF_ERROR(Refuse(layout.status()));
  COHORT_RETURN_IF_ERROR(Refuse(CheckEnoughCycles(settings_)));
  COHORT_RETURN_IF_ERROR(Refuse(CheckPaths(settings_, job_.rank())));

  std::map<std::string, std::string> mine = layout->Describe();
  mine.merge(settings_.Describe());
  constexpr std::string_view kSeparator("\0", 1);  // No argument can hold one.
  COHORT_ASSIGN_OR_RETURN(
      const std::string text,
      lockstep_.Broadcast(absl::StrJoin(mine, kSeparator, absl::PairFormatter(kSeparator))));
  std::map<std::string, std::string> first = absl::StrSplit(text, kSeparator[0]);
  for (const auto& [name, value] : first) mine.try_emplace(name);
  for (const auto& [name, value] : mine) {
    if (value == first[name]) continue;
    return Refuse(absl::InvalidArgumentError(absl::StrCat(
        "the ranks disagree on ", name, ": rank 0 has \"", first[name], "\" and rank ", job_.rank(),
        " has \"", value, "\"; give all ranks the same flags, apart from --leak")));
  }
  COHORT_RETURN_IF_ERROR(lockstep_.Meet());
  return layout;
}

absl::Status Runner::Open() {
  Options options = settings_.options;
  options.device = options.backend == Backend::kHost ? std::nullopt : job_.device();
  // The supervisor sees the halt and aborts. The watchdog's own abort would hide the cause.
  options.on_fault = [this](const absl::Status& fault) { recorder_.Fail(fault); };
  recorder_.Tick();
  absl::StatusOr<std::unique_ptr<Registry>> registry =
      Registry::Create(MpiBootstrap(MPI_COMM_WORLD), std::move(options));
  if (absl::IsInvalidArgument(registry.status()) || absl::IsFailedPrecondition(registry.status())) {
    return Refuse(registry.status());
  }
  COHORT_RETURN_IF_ERROR(registry.status());
  const std::lock_guard lock(mutex_);
  registry_ = *std::move(registry);
  return absl::OkStatus();
}

absl::StatusOr<Platform> Runner::Survey(const gpu::Device* device) {
  const Registry::Info& info = registry_->info();
  Platform platform;
  platform.backend = BackendName(info.backend);
  platform.backend_reason = info.backend_reason;
  platform.device = info.device_name;
  platform.nccl_version = info.nccl_version;
  platform.no_nvls = device == nullptr ? "the host backend uses no GPU" : info.nvls.message();
  for (const std::string& name : WorkloadNames()) {
    const bool named = settings_.workloads.contains(name);
    const bool possible = device != nullptr || std::ranges::count(kGpuWorkloads, name) == 0;
    if (named && !possible) {
      return Refuse(absl::InvalidArgumentError(absl::StrCat(
          "--workload=", name, " needs a GPU, and this run is on the host backend; leave it out, ",
          "use --workload=all, or use the simulator (./run sim)")));
    }
    if (named || settings_.workloads.contains("all")) {
      (possible ? platform.workloads : platform.skipped).push_back(name);
    }
  }
  COHORT_RETURN_IF_ERROR(Refuse(CheckLeakKind(settings_.leak, device)));
  recorder_.Update([&](Record& record) {
    record.platform = platform;
    record.leak = settings_.leak;
  });
  COHORT_RETURN_IF_ERROR(lockstep_.Meet());
  if (settings_.require_nvls && !platform.no_nvls.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("--require_nvls was given, but ", platform.no_nvls));
  }
  return platform;
}

absl::Status Runner::RunCycles(const internal::Layout& layout) {
  std::shared_ptr<const gpu::Device> device;
  std::optional<gpu::ScopedContext> current;
  if (registry_->info().backend == Backend::kNccl) {
    COHORT_ASSIGN_OR_RETURN(device, gpu::Device::Open(registry_->info().device));
    current.emplace(*device);
  }
  COHORT_ASSIGN_OR_RETURN(const Platform platform, Survey(device.get()));
  if (job_.rank() == 0) Say(settings_, RenderHeader(settings_, platform, job_.size()));
  COHORT_ASSIGN_OR_RETURN(
      const std::unique_ptr<Cycle> cycle,
      Cycle::Create({settings_, platform.workloads, *registry_, device, recorder_, lockstep_},
                    layout));
  const nvls::Witness witness(device);

  const auto run = [&]() -> absl::Status {
    absl::Duration reported = Uptime();
    for (int done = 0; done < settings_.cycles; ++done) {
      COHORT_RETURN_IF_ERROR(cycle->Run(done + 1));
      if (!settings_.leak.empty()) {
        recorder_.Enter("leak");
        COHORT_RETURN_IF_ERROR(Leak(settings_.leak, device.get()));
      }
      // GPU memory is counted for the whole device, so no rank may be in a cycle meanwhile.
      recorder_.Enter("sampling");
      COHORT_RETURN_IF_ERROR(lockstep_.Meet());
      Sample(witness);
      COHORT_ASSIGN_OR_RETURN(const bool stop, lockstep_.Any(recorder_.stopping()));
      recorder_.Update([](Record& record) { ++record.cycles; });
      if (stop) break;
      if (job_.rank() == 0 && Uptime() - reported > kProgressPeriod) {
        reported = Uptime();
        std::fprintf(stderr, "cycle %d of %d\n", done + 1, settings_.cycles);
      }
    }
    return absl::OkStatus();
  };
  absl::Status status = run();
  if (!status.ok()) {
    // Before the cycle frees memory that queued work may use.
    recorder_.Fail(status);
    recorder_.Tick();
    Abort();
  }
  recorder_.Tick();
  return status;
}

void Runner::Sample(const nvls::Witness& witness) {
  const size_t entries = registry_->Inventory().items.size();
  const nvls::Snapshot snapshot = witness.Take();
  recorder_.Update([&](Record& record) {
    for (const nvls::ResourceInfo& info : nvls::kResources) {
      Series& series = record.measures[IndexOf(info.resource)];
      if (const absl::StatusOr<int64_t>& count = snapshot[info.resource]; count.ok()) {
        series.Add(*count);
      } else {
        series.unavailable = count.status().message();
      }
    }
    record.measures[kMpiCommunicators].Add(LiveMpiCommunicators());
    record.measures[kLedgerEntries].Add(entries);
  });
}

}  // namespace cohort::tools::stress
