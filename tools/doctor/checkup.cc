// Rank 0 leads the others through the stages. Each stage runs on a worker, so that the main thread
// can still say where a rank is stuck, and facts travel in nonblocking messages, so that rank 0 can
// say who is silent.
#include "tools/doctor/checkup.h"

#include <dlfcn.h>
#include <mpi.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <mutex>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "gpu/device.h"
#include "gpu/nccl.h"
#include "gpu/nccl_settings.h"
#include "nvls/capability.h"
#include "nvls/witness.h"
#include "pg/mpi.h"
#include "pg/registry.h"
#include "tools/doctor/judge.h"
#include "topology/names.h"
#include "topology/plan.h"
#include "topology/version.h"

namespace cohort::tools::doctor {
namespace {

// For a message to arrive, beyond the time that its sender may work.
constexpr absl::Duration kSlack = absl::Seconds(3);
constexpr int kMostSlots = 1024;

// With the two lists in gpu/nccl_settings.h, the only variables that are ever read into a report.
// A prefix such as NCCL_ would not do: plugins keep their credentials under it.
constexpr const char* kOtherSettings[] = {
    "CUDA_VISIBLE_DEVICES", "NCCL_COMM_ID",     "NCCL_DEBUG",
    "NCCL_IB_DISABLE",      "NCCL_NO_CACHE",    "NCCL_MULTI_RANK_GPU_ENABLE",
    "NCCL_NVLS_ENABLE",     "NCCL_P2P_DISABLE", "NCCL_SOCKET_IFNAME"};

std::string Environment(const char* name) {
  return std::string(absl::NullSafeStringView(std::getenv(name)));
}

// The file behind any links, whose name often holds the full version.
std::string RealPath(const std::string& path) {
  char real[PATH_MAX];
  return realpath(path.c_str(), real) != nullptr ? real : path;
}

// One rank's part. Run is for the main thread, and the stages for its worker.
class Examiner {
 public:
  Examiner(const Request& request, const internal::Layout& layout, const MpiJob& job)
      : request_(request), layout_(layout), job_(job) {}

  absl::Duration LimitOf(std::string_view stage) const {
    // A trial that fails at one deadline may take another to tear down.
    const absl::Duration deadline = request_.options.deadline;
    return stage == "trial" ? 2 * (deadline + absl::Seconds(2)) : deadline;
  }

  // Gives all facts so far. If they include "stuck", this object must never be destroyed.
  Facts Run(const std::string& stage) {
    std::unique_lock lock(mutex_);
    done_ = false;
    std::thread worker([this, stage] {
      if (stage == "survey") Survey();
      if (stage == "slots") MeasureSlots();
      if (stage == "trial") Trial();
      const std::lock_guard finishing(mutex_);
      done_ = true;
      finished_.notify_one();
    });
    const auto limit = absl::ToChronoMilliseconds(std::min(LimitOf(stage), absl::Hours(24)));
    if (finished_.wait_for(lock, limit, [this] { return done_; })) {
      worker.join();
    } else {
      worker.detach();
      facts_["stuck"] = doing_;
    }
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
    const nvls::Snapshot held = nvls::Witness().Take();
    if (device_ && Passed("cupti.error", held[nvls::Resource::kMulticastObjects].status())) {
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
    Note("descriptors.needed", held[nvls::Resource::kDescriptors].value_or(0) +
                                   (communicators + 1) * kDescriptorsForEachCommunicator);
  }

  void SurveyProcess() {
    Note("cohort", kVersion);
    char host[256] = {};
    gethostname(host, sizeof host - 1);
    Note("node", host);
    char version[MPI_MAX_LIBRARY_VERSION_STRING] = {};
    int length = 0;
    MPI_Get_library_version(version, &length);
    // The rest names whoever built it.
    const std::string_view text = version;
    Note("mpi.version", text.substr(0, text.find_first_of(",\n")));
    if (Dl_info info; dladdr(dlsym(RTLD_DEFAULT, "PMPI_Init_thread"), &info) != 0) {
      Note("mpi.path", RealPath(info.dli_fname));
    }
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
    unsigned place = 0;
    if (!absl::SimpleAtoi(Environment("OMPI_COMM_WORLD_LOCAL_RANK"), &place)) place = job_.rank();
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

  void NoteLeft(const std::string& name, const nvls::Witness& witness) {
    const int64_t left = witness.Take()[nvls::Resource::kMulticastObjects].value_or(0);
    if (left > 0) Note(name, absl::StrCat(left, " multicast object(s) are still held"));
  }

  void MeasureSlots() {
    Doing("measuring multicast slots");
    if (device_ == nullptr) return Note("slots.error", "there is no GPU");
    if (!Passed("slots.error", nvls::MulticastSupport(*device_))) return;
    const nvls::Witness witness;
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
    }
    return absl::OkStatus();
  }

  void Trial() {
    Doing("making the trial's registry");
    const nvls::Witness witness;
    Scratch scratch;
    Options options = request_.options;
    options.device = job_.device();
    const auto registry = Registry::Create(MpiBootstrap(MPI_COMM_WORLD), options);
    if (!Passed("trial.error", Refusable("Create", registry.status()))) return;
    Note("trial.backend", BackendName((*registry)->info().backend));
    if (const absl::Status status = Exercise(**registry, scratch); !Passed("trial.error", status)) {
      (*registry)->Abort(status.message());
      return;
    }
    NoteLeft("trial.left", witness);
    if (const auto made = witness.Take()[nvls::Resource::kBindingsMade]; made.ok() && device_) {
      Note("trial.multicast_bindings", *made);
    }
    Note("trial", "completed");
  }

  const Request& request_;
  const internal::Layout& layout_;
  const MpiJob& job_;
  std::shared_ptr<const gpu::Device> device_;

  std::mutex mutex_;
  std::condition_variable finished_;
  bool done_ = false;
  std::string doing_ = "starting";
  Facts facts_;
};

// Facts between ranks. A message that fails is one that never arrives.
class Post {
 public:
  void Send(int to, const Facts& facts) {
    Parcel& parcel = outgoing_.emplace_back();
    for (const auto& [name, value] : facts) {
      parcel.bytes.append(name).append(1, '\0').append(value.c_str()).append(1, '\0');
    }
    MPI_Isend(parcel.bytes.data(), std::ssize(parcel.bytes), MPI_BYTE, to, kTag, MPI_COMM_WORLD,
              &parcel.request);
  }

  // The messages of `senders` ranks, or those that came in time.
  std::map<int, Facts> Receive(size_t senders, absl::Time until) {
    std::map<int, Facts> received;
    while (received.size() < senders && absl::Now() < until) {
      int found = 0;
      MPI_Status status;
      MPI_Iprobe(MPI_ANY_SOURCE, kTag, MPI_COMM_WORLD, &found, &status);
      if (found != 0) {
        int size = 0;
        MPI_Get_count(&status, MPI_BYTE, &size);
        Parcel& parcel = incoming_.emplace_back(Parcel{std::string(size, '\0'), status.MPI_SOURCE});
        MPI_Irecv(parcel.bytes.data(), size, MPI_BYTE, parcel.from, kTag, MPI_COMM_WORLD,
                  &parcel.request);
      }
      incoming_.remove_if([&](Parcel& parcel) {
        if (!Done(parcel)) return false;
        const std::vector<std::string> words = absl::StrSplit(parcel.bytes, '\0');
        Facts& facts = received[parcel.from];
        for (size_t i = 0; i + 1 < words.size(); i += 2) facts[words[i]] = words[i + 1];
        return true;
      });
      if (found == 0) absl::SleepFor(kPause);
    }
    return received;
  }

  // Whether all that was sent has left in time.
  bool Flush(absl::Time until) {
    for (; absl::Now() < until; absl::SleepFor(kPause)) {
      outgoing_.remove_if(Done);
      if (outgoing_.empty()) return true;
    }
    return false;
  }

 private:
  static constexpr int kTag = 1;
  static constexpr absl::Duration kPause = absl::Milliseconds(5);

  struct Parcel {
    std::string bytes;
    int from = 0;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  static bool Done(Parcel& parcel) {
    int done = 0;
    MPI_Test(&parcel.request, &done, MPI_STATUS_IGNORE);
    return done != 0;
  }

  std::list<Parcel> outgoing_;
  std::list<Parcel> incoming_;
};

int Lead(const Request& request, Examiner& examiner, int size,
         const std::function<int(const Diagnosis&)>& report) {
  Post post;
  std::vector<Facts> all(size);
  bool lost = false;
  // `stage_of` is asked for the ranks in their order.
  const auto run = [&](const std::function<std::string(int)>& stage_of) {
    const std::string stage = stage_of(0);
    const absl::Time until = absl::Now() + examiner.LimitOf(stage) + kSlack;
    for (int rank = 1; rank < size; ++rank) post.Send(rank, Facts{{"stage", stage_of(rank)}});
    post.Flush(absl::Now() + kSlack / 3);
    all[0] = examiner.Run(stage);
    std::map<int, Facts> answers = post.Receive(size - 1, until);
    for (int rank = 1; rank < size; ++rank) {
      if (answers.contains(rank)) {
        all[rank] = std::move(answers[rank]);
      } else {
        all[rank]["silent"] = absl::StrCat("the stage \"", stage, "\" in time");
      }
    }
    lost = std::ranges::any_of(all, [](const Facts& facts) {
      // After a call that timed out, MPI_Finalize may crash on a half-made communicator.
      return facts.contains("silent") || facts.contains("stuck") || facts.contains("trial.error");
    });
  };

  run([](int) { return "survey"; });
  // Before the trial, in which a failed bind can lose a slot, and on one rank of each node.
  if (request.slots && !lost) {
    std::set<std::string> nodes;
    run([&](int rank) { return nodes.insert(all[rank]["node"]).second ? "slots" : "rest"; });
  }
  if (request.trial && Judge(all).exit_status() == kExitClean) {
    run([](int) { return "trial"; });
  } else {
    for (Facts& facts : all) facts["trial"] = request.trial ? "skipped after an error" : "skipped";
  }

  // The report comes first, since mpirun ends all ranks once one has failed.
  const int status = report(Judge(all));
  for (int rank = 1; rank < size; ++rank) {
    post.Send(rank, {{"exit", absl::StrCat(status)}, {"lost", lost ? "yes" : ""}});
  }
  if (!post.Flush(absl::Now() + kSlack) || lost) std::_Exit(status);
  return status;
}

int Follow(Examiner& examiner, int rank) {
  Post post;
  absl::Time until = absl::Now() + examiner.LimitOf("survey") + kSlack;
  while (true) {
    std::map<int, Facts> orders = post.Receive(1, until);
    if (orders.empty()) {
      std::fprintf(stderr,
                   "cohort-doctor: rank %d has had no word from rank 0 in time; it is frozen or "
                   "lost, so check its node, or raise --deadline\n",
                   rank);
      std::_Exit(kExitFailure);
    }
    Facts& order = orders.begin()->second;
    if (int status = 0; absl::SimpleAtoi(order["exit"], &status)) {
      if (!order["lost"].empty() || !post.Flush(absl::Now() + kSlack)) std::_Exit(status);
      return status;
    }
    until = absl::Now() + examiner.LimitOf(order["stage"]) + 3 * kSlack;
    post.Send(0, examiner.Run(order["stage"]));
  }
}

}  // namespace

int Checkup(const Request& request, const internal::Layout& layout, const MpiJob& job,
            const std::function<int(const Diagnosis&)>& report) {
  Examiner examiner(request, layout, job);
  return job.rank() == 0 ? Lead(request, examiner, job.size(), report)
                         : Follow(examiner, job.rank());
}

}  // namespace cohort::tools::doctor
