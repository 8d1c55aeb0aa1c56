// Rank 0 leads the others through the stages. Each stage runs on a worker, so that the main thread
// can still say where a rank is stuck, and facts travel in nonblocking messages, so that rank 0 can
// say who is silent.
#include "tools/doctor/checkup.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "absl/strings/numbers.h"
#include "base/clock.h"
#include "base/launcher.h"
#include "gpu/device.h"
#include "gpu/nccl.h"
#include "gpu/nccl_settings.h"
#include "nvls/capability.h"
#include "pg/registry.h"
#include "tools/common/mailbox.h"
#include "tools/doctor/judge.h"
#include "topology/names.h"
#include "topology/plan.h"
#include "topology/version.h"
#include "witness/witness.h"

namespace cohort::tools::doctor {
namespace {

using internal::Instant;
using internal::Now;

// For a message to arrive, beyond the time that its sender may work.
constexpr absl::Duration kSlack = absl::Seconds(3);
constexpr int kMostSlots = 1024;

// With the two lists in gpu/nccl_settings.h, the only variables that are ever read into a report.
// A prefix such as NCCL_ would not do: plugins keep their credentials under it.
constexpr const char* kOtherSettings[] = {
    "CUDA_VISIBLE_DEVICES", "NCCL_COMM_ID",     "NCCL_DEBUG",
    "NCCL_IB_DISABLE",      "NCCL_NO_CACHE",    "NCCL_MULTI_RANK_GPU_ENABLE",
    "NCCL_NVLS_ENABLE",     "NCCL_P2P_DISABLE", "NCCL_SOCKET_IFNAME"};

// The file behind any links, whose name often holds the full version.
std::string RealPath(const std::string& path) {
  char real[PATH_MAX];
  return realpath(path.c_str(), real) != nullptr ? real : path;
}

// One rank's part. Run is for the main thread, and the stages for its worker.
class Examiner {
 public:
  Examiner(const Request& request, const internal::Layout& layout, const Job& job)
      : request_(request), layout_(layout), job_(job) {}

  absl::Duration LimitOf(std::string_view stage) const {
    // A trial that fails at one deadline may take another to tear down.
    const absl::Duration deadline = request_.options.deadline;
    return stage == "trial" ? 2 * (deadline + absl::Seconds(2)) : deadline;
  }

  // Gives all facts so far. If they include "stuck", this object must never be destroyed.
  Facts Run(const std::string& stage) {
    const bool in_time = RunWithin(LimitOf(stage), [this, stage] {
      if (stage == "survey") Survey();
      if (stage == "slots") MeasureSlots();
      if (stage == "trial") Trial();
    });
    const std::lock_guard lock(mutex_);
    if (!in_time) facts_["stuck"] = doing_;
    return facts_;
  }

 private:
  void Note(const std::string& name, const absl::AlphaNum& value) {
    const std::lock_guard lock(mutex_);
    facts_[name] = value.Piece();
  }

  void Doing(std::string what) {
    const std::lock_guard lock(mutex_);
    doing_ = std::move(what);
  }

  // Notes a failure under `name`, and gives whether there was none.
  bool Passed(const std::string& name, const absl::Status& status) {
    if (!status.ok()) Note(name, status.message());
    return status.ok();
  }

  // Notes if a call's failure is the user's to mend: ranks that disagree, or a bad setting.
  absl::Status Refusable(const char* call, absl::Status status) {
    if (absl::IsInvalidArgument(status)) Note("trial.refused_by", call);
    return status;
  }

  void Survey() {
    Doing("reading its settings");
    SurveyProcess();
    const gpu::NcclEnvironment environment = gpu::NcclEnvironment::Read();
    SurveySettings(environment);
    SurveyLimits();
    SurveyGpu(environment);
    Doing("loading CUPTI");
    const witness::Snapshot held = witness::Witness().Take();
    if (device_ && Passed("cupti.error", held[witness::Resource::kMulticastObjects].status())) {
      Note("cupti", "available");
    }
    // A layout for another job's size is judged by the rank that takes this one's place.
    const Members ranks = layout_.ranks();
    const int rank = ranks.Contains(job_.rank()) ? job_.rank() : ranks[0];
    const int64_t communicators = std::ranges::count_if(
        internal::MakePlan(layout_, rank, request_.options.sharing).communicators,
        [](const auto& one) { return one.members.size() > 1 && !one.cpu; });
    Note("layout.communicators", communicators);
    // One more is for the default group.
    Note("descriptors.needed", held[witness::Resource::kDescriptors].value_or(0) +
                                   (communicators + 1) * kDescriptorsForEachCommunicator);
  }

  void SurveyProcess() {
    Note("cohort", kVersion);
    char host[256] = {};
    gethostname(host, sizeof host - 1);
    Note("node", host);
    for (const auto& [name, value] : job_.Describe()) Note(name, value);
  }

  void SurveySettings(const gpu::NcclEnvironment& environment) {
    std::set<std::string> names(std::begin(kOtherSettings), std::end(kOtherSettings));
    names.insert(std::begin(gpu::kSharedSettings), std::end(gpu::kSharedSettings));
    for (const auto& setting : gpu::kOverridingSettings) names.insert(setting.name);
    Facts values;
    for (const std::string& name : names) {
      if (const auto value = environment.Get(name.c_str())) values[name] = *value;
      if (const auto file = environment.FileOf(name.c_str())) Note("source." + name, *file);
    }
    if (values.contains("NCCL_COMM_ID")) values["NCCL_COMM_ID"] = "set";  // It is an address.
    for (const auto& [name, value] : values) Note(kSetting + name, value);
    const std::string node = environment.Get("NCCL_HOSTID").value_or("");
    if (!node.empty() && !request_.share_gpu) Note("node", node);
  }

  void SurveyLimits() {
    rlimit limit = {};
    getrlimit(RLIMIT_NOFILE, &limit);
    Note("descriptors.soft_limit", limit.rlim_cur);
    Note("descriptors.hard_limit", limit.rlim_max);
  }

  void SurveyGpu(const gpu::NcclEnvironment& environment) {
    Doing("loading NCCL");
    const absl::StatusOr<const gpu::Nccl*> nccl = gpu::Nccl::Load();
    if (nccl.ok()) {
      Note("nccl.version", gpu::NcclVersionText((*nccl)->version));
      Note("nccl.code", (*nccl)->version);
      Note("nccl.path", RealPath((*nccl)->path));
    }
    Doing("starting the CUDA driver");
    const absl::StatusOr<const gpu::Driver*> loaded = gpu::Driver::Load();
    if (!Passed("driver.error", loaded.status())) return;
    const gpu::Driver& driver = **loaded;
    Note("driver.path", RealPath(driver.path));
    Note("driver.cuda", absl::StrCat(driver.version / 1000, ".", driver.version % 1000 / 10));
    int count = 0;
    if (!Passed("driver.error", COHORT_CU(driver, cuDeviceGetCount, &count))) return;
    if (count == 0) return Note("driver.error", "none is visible; check CUDA_VISIBLE_DEVICES");
    Note("gpu.count", count);
    Passed("nccl.error", nccl.status());

    Doing("opening the GPU");
    const internal::Launcher* const launcher = internal::FindLauncher();
    const int place =
        launcher && launcher->local_rank() >= 0 ? launcher->local_rank() : job_.rank();
    const auto opened = gpu::Device::Open(job_.device().value_or(place % count));
    if (!Passed("gpu.error", opened.status())) return;
    device_ = *opened;
    char name[128] = {};
    driver.cuDeviceGetName(name, sizeof name - 1, device_->handle());
    Note("gpu.name", name);
    if (Passed("multicast.off", nvls::NvlsSupport(*device_, environment))) {
      Note("multicast", "supported");
    }
  }

  void NoteLeft(const std::string& name, const witness::Witness& witness) {
    const int64_t left = witness.Take()[witness::Resource::kMulticastObjects].value_or(0);
    if (left > 0) Note(name, absl::StrCat(left, " multicast object(s) are still held"));
  }

  void MeasureSlots() {
    Doing("measuring multicast slots");
    if (device_ == nullptr) return Note("slots.error", "there is no GPU");
    if (!Passed("slots.error", nvls::MulticastSupport(*device_))) return;
    const witness::Witness witness;
    const nvls::Probe probe = nvls::ProbeSlots(device_, kMostSlots);
    if (probe.failure == nvls::BindFailure::kSlotsExhausted) {
      Note("slots.free", probe.slots);
    } else if (Passed("slots.error", nvls::BindError(probe.failure, probe.error))) {
      Note("slots.free", absl::StrCat(probe.slots, " or more"));
    }
    NoteLeft("slots.left", witness);
  }

  // What a sum on the GPU needs. It outlives the registry, since freeing waits for stuck kernels.
  struct Scratch {
    std::shared_ptr<const gpu::Device> device;
    gpu::Stream stream;
    gpu::DeviceMemory memory;
    int64_t value = 0;
  };

  static absl::Status SumOnGpu(const Group& group, Scratch& scratch) {
    const gpu::ScopedContext current(*scratch.device);
    const gpu::Driver& driver = scratch.device->driver();
    CUstream stream = scratch.stream.get();
    std::byte* memory = scratch.memory.get();
    const auto copy = [&](void* to, const void* from) -> absl::Status {
      COHORT_RETURN_IF_ERROR(COHORT_CU(driver, cuMemcpyAsync, gpu::Address(to), gpu::Address(from),
                                       sizeof scratch.value, stream));
      return COHORT_CU(driver, cuStreamSynchronize, stream);
    };
    COHORT_RETURN_IF_ERROR(copy(memory, &scratch.value));
    COHORT_RETURN_IF_ERROR(group.AllReduce(memory, memory, 1, kInt64, kSum, stream));
    COHORT_RETURN_IF_ERROR(group.Barrier(stream));  // Unlike the copy, it has a deadline.
    return copy(&scratch.value, memory);
  }

  absl::Status Exercise(Registry& registry, Scratch& scratch) {
    if (registry.info().backend == Backend::kNccl) {
      COHORT_ASSIGN_OR_RETURN(scratch.device, gpu::Device::Open(registry.info().device));
      COHORT_ASSIGN_OR_RETURN(scratch.stream, gpu::MakeStream(scratch.device));
      COHORT_ASSIGN_OR_RETURN(scratch.memory,
                              gpu::MakeDeviceMemory(scratch.device, sizeof scratch.value));
    }
    const bool fits = layout_.config().world == job_.size();
    Note("trial.layout", fits ? "as given" : "data parallel, since the layout is for another size");
    Doing("making the trial's groups");
    COHORT_RETURN_IF_ERROR(
        Refusable("Initialize", registry.Initialize(fits ? layout_.config() : LayoutConfig())));
    std::vector<Group> groups = registry.groups();
    COHORT_ASSIGN_OR_RETURN(const Group all, registry.Default());
    groups.push_back(all);
    // A group of one has no communicator until asked, and NCCL would go untried.
    if (job_.size() == 1 && scratch.device) COHORT_RETURN_IF_ERROR(all.nccl().status());
    for (const Group& group : groups) {
      const std::string name = internal::Quoted(group.name());
      Doing("summing over the group " + name);
      int64_t expected = 0;
      for (const int member : group.members().ToVector()) expected += member + 1;
      scratch.value = job_.rank() + 1;
      COHORT_RETURN_IF_ERROR(
          group.backend() == Backend::kNccl
              ? SumOnGpu(group, scratch)
              : group.AllReduce(&scratch.value, &scratch.value, 1, kInt64, kSum));
      if (scratch.value == expected) continue;
      Note("trial.wrong",
           absl::StrCat("the sum over ", name, " is ", scratch.value, ", not ", expected));
    }
    Doing("destroying the trial's groups");
    for (const Report& report : {registry.Destroy(), registry.Release({all})}) {
      COHORT_RETURN_IF_ERROR(report.forced);
      if (!report.clean()) Note("trial.left", report.ToString());
      if (registry.info().backend == Backend::kNccl && report.verified && !report.verified->ok()) {
        Note("trial.unchecked", report.verified->message());
      }
    }
    return absl::OkStatus();
  }

  void Trial() {
    Doing("making the trial's registry");
    const witness::Witness witness;
    Scratch scratch;
    Options options = request_.options;
    options.device = job_.device();
    options.nvls.verify = true;
    absl::StatusOr<std::unique_ptr<Bootstrap>> bootstrap = job_.NewBootstrap();
    if (!Passed("trial.error", bootstrap.status())) return;
    const auto registry = Registry::Create(*std::move(bootstrap), options);
    if (!Passed("trial.error", Refusable("Create", registry.status()))) return;
    Note("trial.backend", BackendName((*registry)->info().backend));
    if (const absl::Status status = Exercise(**registry, scratch); !Passed("trial.error", status)) {
      (*registry)->Abort(status.message());
      return;
    }
    NoteLeft("trial.left", witness);
    if (const auto made = witness.Take()[witness::Resource::kBindingsMade]; made.ok() && device_) {
      Note("trial.multicast_bindings", *made);
    }
    Note("trial", "completed");
  }

  const Request& request_;
  const internal::Layout& layout_;
  const Job& job_;
  std::shared_ptr<const gpu::Device> device_;

  std::mutex mutex_;
  std::string doing_ = "starting";
  Facts facts_;
};

// The facts of `senders` ranks, or those that came in time.
std::map<int, Facts> Receive(Mailbox& mailbox, size_t senders, Instant until) {
  std::map<int, Facts> received;
  for (internal::Backoff backoff; received.size() < senders && Now() < until;) {
    if (const std::optional<Mailbox::Message> message = mailbox.Poll()) {
      received[message->from] = message->value.get<Facts>();
    } else {
      backoff.Pause();
    }
  }
  return received;
}

int Lead(const Request& request, Examiner& examiner, Job& job,
         const std::function<int(const Diagnosis&)>& report) {
  const int size = job.size();
  Mailbox& mailbox = job.NewMailbox(/*tag=*/1);
  std::vector<Facts> all(size);
  bool lost = false;
  // `stage_of` is asked for the ranks in their order.
  const auto run = [&](const std::function<std::string(int)>& stage_of) {
    const std::string stage = stage_of(0);
    const Instant until = Now() + examiner.LimitOf(stage) + kSlack;
    for (int rank = 1; rank < size; ++rank) mailbox.Post(rank, Facts{{"stage", stage_of(rank)}});
    mailbox.Flush(kSlack / 3);
    all[0] = examiner.Run(stage);
    std::map<int, Facts> answers = Receive(mailbox, size - 1, until);
    const absl::Status link = job.CheckLink(kSlack / 2);
    for (int rank = 1; rank < size; ++rank) {
      if (answers.contains(rank)) {
        all[rank] = std::move(answers[rank]);
      } else if (!link.ok()) {
        all[0]["store.error"] = link.message();
      } else {
        all[rank]["silent"] = absl::StrCat("the stage \"", stage, "\" in time");
      }
    }
    lost = std::ranges::any_of(all, [](const Facts& facts) {
      // After a call that timed out, MPI_Finalize may crash on a half-made communicator.
      return facts.contains("silent") || facts.contains("stuck") || facts.contains("trial.error") ||
             facts.contains("store.error");
    });
  };

  run([](int) { return "survey"; });
  // Before the trial, in which a failed bind can lose a slot, and on one rank of each node.
  if (request.slots && !lost) {
    std::set<std::string> nodes;
    run([&](int rank) { return nodes.insert(all[rank]["node"]).second ? "slots" : "rest"; });
  }
  const bool sound = Judge(all).exit_status() == kExitClean;
  const bool no_backend = !job.has_mpi() && request.options.backend == Backend::kAuto &&
                          all[0].contains("driver.error");
  if (request.trial && sound && no_backend) {
    for (Facts& facts : all) facts["trial"] = "skipped: there is no GPU, and no MPI for the host";
  } else if (request.trial && sound) {
    run([](int) { return "trial"; });
  } else {
    for (Facts& facts : all) facts["trial"] = request.trial ? "skipped after an error" : "skipped";
  }

  // The report comes first, since a launcher ends all ranks once one has failed.
  const int status = report(Judge(all));
  for (int rank = 1; rank < size; ++rank) {
    mailbox.Post(rank, {{"exit", absl::StrCat(status)}, {"lost", lost ? "yes" : ""}});
  }
  if (!mailbox.Flush(kSlack) || lost) job.Quit(status);
  return status;
}

int Follow(Examiner& examiner, Job& job) {
  Mailbox& mailbox = job.NewMailbox(/*tag=*/1);
  Instant until = Now() + examiner.LimitOf("survey") + kSlack;
  while (true) {
    std::map<int, Facts> orders = Receive(mailbox, 1, until);
    if (orders.empty()) {
      const absl::Status link = job.CheckLink(kSlack / 2);
      const std::string cause(link.ok()
                                  ? "it is frozen or lost, so check its node, or raise --deadline"
                                  : link.message());
      std::fprintf(stderr, "cohort-doctor: rank %d has had no word from rank 0 in time; %s\n",
                   job.rank(), cause.c_str());
      job.Quit(kExitFailure);
    }
    Facts& order = orders.begin()->second;
    if (int status = 0; absl::SimpleAtoi(order["exit"], &status)) {
      if (!order["lost"].empty() || !mailbox.Flush(kSlack)) job.Quit(status);
      return status;
    }
    until = Now() + examiner.LimitOf(order["stage"]) + 3 * kSlack;
    mailbox.Post(0, examiner.Run(order["stage"]));
  }
}

}  // namespace

int Checkup(const Request& request, const internal::Layout& layout, Job& job,
            const std::function<int(const Diagnosis&)>& report) {
  Examiner examiner(request, layout, job);
  return job.rank() == 0 ? Lead(request, examiner, job, report) : Follow(examiner, job);
}

}  // namespace cohort::tools::doctor
