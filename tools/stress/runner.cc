#include "tools/stress/runner.h"

#include <algorithm>
#include <array>
#include <cstdio>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tools/common/layout_flags.h"
#include "tools/common/output.h"
#include "tools/stress/leaks.h"
#include "tools/stress/render.h"

namespace cohort::tools::stress {
namespace {

constexpr absl::Duration kProgressPeriod = absl::Seconds(2);
constexpr auto kGpuWorkloads = std::to_array<std::string_view>(
    {"warm", "suspend", "buffers", "windows", "symmetric", "staging", "graphs"});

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

// A negative control that cannot trip would pass for a clean run.
absl::Status CheckEnoughCycles(const Settings& settings) {
  int needed = 0;
  for (const Measure& measure : Measures()) {
    needed = std::max(needed, witness::CyclesNeeded(measure.rule));
  }
  if (settings.leak.empty() || settings.cycles >= needed) return absl::OkStatus();
  return Usage("--leak cannot show as growth in ", settings.cycles,
               " cycles; give --cycles=", needed, " or more");
}

bool InDoubt(const Record& record) {
  const std::vector<Measure> measures = Measures();
  for (size_t i = 0; i < measures.size(); ++i) {
    if (!measures[i].cumulative && record.measures[i].Judge(measures[i].rule).in_doubt) return true;
  }
  return false;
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

absl::Status Runner::AwaitRank(int from, absl::FunctionRef<bool()> arrived) {
  recorder_.Tick();
  // The rank may itself be waiting, and its error would say more than this one.
  Backoff backoff(recorder_, settings_.options.deadline + absl::Milliseconds(2500));
  while (!arrived()) {
    if (HasLostAMember()) return absl::UnavailableError("a rank has been lost");
    COHORT_RETURN_IF_ERROR(backoff.Sleep(absl::StrCat("rank ", from)));
  }
  return absl::OkStatus();
}

absl::Status Runner::Refuse(const absl::Status& error) {
  if (!error.ok()) recorder_.Refuse(error);
  return error;
}

absl::StatusOr<internal::Layout> Runner::Agree() {
  COHORT_RETURN_IF_ERROR(Refuse(settings_.error));
  const int spares = settings_.options.spares;
  if (spares >= job_.size()) {
    return Refuse(Usage("--spares=", spares, " leaves none of the ", job_.size(),
                        " ranks to run the cycles; start more ranks"));
  }
  absl::StatusOr<internal::Layout> layout = LayoutFor(settings_.layout, job_.size() - spares);
  COHORT_RETURN_IF_ERROR(Refuse(layout.status()));
  COHORT_RETURN_IF_ERROR(Refuse(CheckEnoughCycles(settings_)));
  COHORT_RETURN_IF_ERROR(Refuse(CheckPaths(settings_, job_.rank())));

  std::map<std::string, std::string> mine = layout->Describe();
  mine.merge(settings_.Describe());
  const absl::Status same =
      lockstep_.CheckSame(mine, "give all ranks the same flags, apart from --leak");
  COHORT_RETURN_IF_ERROR(absl::IsInvalidArgument(same) ? Refuse(same) : same);
  return layout;
}

absl::Status Runner::Open() {
  Options options = settings_.options;
  options.device = options.backend == Backend::kHost ? std::nullopt : job_.device();
  // The supervisor sees the halt and aborts. The watchdog's own abort would hide the cause.
  if (options.spares == 0) {
    options.on_fault = [this](const absl::Status& fault) { recorder_.Fail(fault); };
  } else {
    options.on_event = std::bind_front(&Runner::Hear, this);
  }
  recorder_.Tick();
  COHORT_ASSIGN_OR_RETURN(std::unique_ptr<Bootstrap> bootstrap, job_.NewBootstrap());
  absl::StatusOr<std::unique_ptr<Registry>> registry =
      Registry::Create(std::move(bootstrap), std::move(options));
  if (!job_.has_mpi() && absl::StrContains(registry.status().message(), "backend cannot be used")) {
    return Refuse(internal::Annotate("", registry.status(),
                                     "; without a GPU, run under cohort-sim, or under mpirun"));
  }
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
      return Refuse(Usage("--workload=", name,
                          " needs a GPU, and this run is on the host backend; leave it out, ",
                          "use --workload=all, or use the simulator (cohort-sim, or ./run sim)"));
    }
    if (settings_.Wants(name)) {
      (possible ? platform.workloads : platform.skipped).push_back(name);
    }
  }
  COHORT_RETURN_IF_ERROR(Refuse(CheckLeakKind(settings_.leak, device, job_.size())));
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
  const witness::Witness witness(device);
  std::unique_ptr<Cycle> cycle;
  const auto run = [&]() -> absl::Status {
    cycle.reset();
    COHORT_ASSIGN_OR_RETURN(cycle, Cycle::Create({settings_, platform.workloads, *registry_, device,
                                                  recorder_, lockstep_, witness},
                                                 layout));
    if (last_seen_ != Instant::Never()) COHORT_RETURN_IF_ERROR(Resume(*cycle));
    return RunToEnd(*cycle, witness, device.get());
  };
  absl::StatusOr<bool> go_on = settings_.options.spares == 0 ? true : StandBy();
  while (go_on.value_or(false)) {
    const absl::Status ran = run();
    go_on = ran.ok() ? false : Recover(ran);
  }
  absl::Status status = go_on.status();
  if (!status.ok()) {
    // Before the cycle frees memory that queued work may use.
    recorder_.Fail(status);
    recorder_.Tick();
    Abort();
  }
  recorder_.Tick();
  return status;
}

absl::Status Runner::RunToEnd(Cycle& cycle, const witness::Witness& witness,
                              const gpu::Device* device) {
  if (!extended_) {
    COHORT_ASSIGN_OR_RETURN(const bool go_on, RunUntil(settings_.cycles, cycle, witness, device));
    bool doubt = false;
    recorder_.Update([&](const Record& record) { doubt = InDoubt(record); });
    COHORT_ASSIGN_OR_RETURN(extended_, lockstep_.Any(doubt && cycles_done_ == settings_.cycles));
    recorder_.Update([&](Record& record) { record.extended = extended_; });
    if (!extended_ || !go_on) return absl::OkStatus();
  }
  return RunUntil(int64_t{settings_.cycles} + settings_.ExtraCycles(), cycle, witness, device)
      .status();
}

absl::StatusOr<bool> Runner::RunUntil(int64_t last, Cycle& cycle, const witness::Witness& witness,
                                      const gpu::Device* device) {
  Instant reported = Now();
  while (cycles_done_ < last) {
    COHORT_RETURN_IF_ERROR(cycle.Run(cycles_done_ + 1));
    if (!settings_.leak.empty()) {
      recorder_.Enter("leak");
      COHORT_RETURN_IF_ERROR(Leak(settings_.leak, device, lockstep_));
    }
    // GPU memory is counted for the whole device, so no rank may be in a cycle meanwhile.
    recorder_.Enter("sampling");
    COHORT_RETURN_IF_ERROR(lockstep_.Meet());
    Sample(witness);
    COHORT_ASSIGN_OR_RETURN(const bool stop, lockstep_.Any(recorder_.stopping()));
    recorder_.Update([&](Record& record) { record.cycles = ++cycles_done_; });
    if (stop) return false;
    if (lockstep_.rank() == 0 && Now() - reported > kProgressPeriod) {
      reported = Now();
      std::fprintf(stderr, "cycle %d of %s%s\n", cycles_done_, absl::StrCat(last).c_str(),
                   last > settings_.cycles ? ", since a count has risen" : "");
    }
  }
  return true;
}

void Runner::Sample(const witness::Witness& witness) {
  const size_t entries = Leftovers(*registry_, /*spares=*/false).items.size();
  const witness::Snapshot snapshot = witness.Take();
  recorder_.Update([&](Record& record) {
    for (const witness::ResourceInfo& info : witness::kResources) {
      Series& series = record.measures[IndexOf(info.resource)];
      if (const absl::StatusOr<int64_t>& count = snapshot[info.resource]; count.ok()) {
        series.Add(*count);
      } else {
        series.unavailable = count.status().message();
      }
    }
    if (const std::optional<int64_t> count = job_.LiveMpiCommunicators()) {
      record.measures[kMpiCommunicators].Add(*count);
    } else {
      record.measures[kMpiCommunicators].unavailable = "the ranks met on a store";
    }
    record.measures[kLedgerEntries].Add(entries);
  });
}

}  // namespace cohort::tools::stress
