// Registry::Create: the ranks meet, compare settings, and find their nodes and devices.
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <map>

#include "absl/strings/str_split.h"
#include "nvls/capability.h"
#include "pg/core/errors.h"
#include "pg/core/lifecycle.h"
#include "pg/core/nccl_communicator.h"
#include "pg/core/pacing.h"
#include "pg/core/session.h"
#include "pg/core/wire.h"
#include "topology/version.h"

namespace cohort::internal {
namespace {

std::string MachineName() {
  char host[256] = {};
  gethostname(host, sizeof host - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return absl::StrCat(host, boot);
}

// What NCCL takes for one host.
std::string NodeName(const Core& core) {
  const std::string id = core.nccl_environment.Get("NCCL_HOSTID").value_or("");
  return id.empty() ? MachineName() : id;
}

absl::Status CheckOptions(const Options& options) {
  const auto at_least = [](std::string_view name, int value, int least) {
    if (value >= least) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrCat("the option ", name, " is ", value, "; make it ", least, " or more"));
  };
  COHORT_RETURN_IF_ERROR(at_least("device", options.device.value_or(0), 0));
  COHORT_RETURN_IF_ERROR(at_least("keep_idle", options.keep_idle, 0));
  COHORT_RETURN_IF_ERROR(at_least("max_background", options.max_background, 1));
  COHORT_RETURN_IF_ERROR(at_least("nvls.reserve", options.nvls.reserve, 0));
  COHORT_RETURN_IF_ERROR(at_least("nvls.slots", options.nvls.slots, options.nvls.reserve));
  if (std::min(options.deadline, *options.collective_deadline) <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("a deadline is not positive; give one such as 10 minutes");
  }
  return absl::OkStatus();
}

absl::Status CheckNvlsIsUncached(const gpu::NcclEnvironment& environment) {
  const std::string uncached = environment.Get("NCCL_NO_CACHE").value_or("");
  for (const std::string_view name : absl::StrSplit(uncached, ',')) {
    if (name == "NCCL_NVLS_ENABLE" || name == "ALL") return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      "the option nvls.change_environment has no effect while NCCL caches the variable; start "
      "the process with NCCL_NO_CACHE=NCCL_NVLS_ENABLE");
}

void RequireOptions(const Options& options, Ballot& ballot) {
  static constexpr const char* kSharing[] = {"lanes", "all", "none"};
  const auto require = [&](const std::string& name, const absl::AlphaNum& value) {
    ballot.Require("the option " + name, std::string(value.Piece()));
  };
  const auto flag = [](bool on) { return on ? "on" : "off"; };
  ballot.Require("Cohort's version", std::string(kVersion));
  require("backend", BackendName(options.backend));
  require("sharing", kSharing[static_cast<size_t>(options.sharing) % std::size(kSharing)]);
  require("nonblocking", flag(options.nonblocking));
  require("connect", flag(options.connect));
  require("lazy", flag(options.lazy));
  require("keep_idle", options.keep_idle);
  require("nvls.slots", options.nvls.slots);
  require("nvls.reserve", options.nvls.reserve);
  require("nvls.refuse_when_short", flag(options.nvls.refuse_when_short));
  require("nvls.change_environment", flag(options.nvls.change_environment));
}

// The number of GPUs that this process sees, if it has NCCL too.
absl::StatusOr<int> CountGpus() {
  COHORT_ASSIGN_OR_RETURN(const gpu::Driver* driver, gpu::Driver::Load());
  int count = 0;
  COHORT_RETURN_IF_ERROR(COHORT_CU(*driver, cuDeviceGetCount, &count));
  if (count == 0) return absl::UnavailableError("no GPU is visible; check CUDA_VISIBLE_DEVICES");
  COHORT_RETURN_IF_ERROR(gpu::Nccl::Load().status());
  return count;
}

// Fills in the domain and the creation width, and gives the ranks of this node. Each rank reads a
// few bytes from every other, once in a registry's life, and keeps only its neighbours.
absl::StatusOr<Members> FindNeighbours(Session& session, Meeting& meeting) {
  Core& core = session.core();
  const std::string& domain_name = core.options.nvls.domain;
  const auto node = static_cast<int64_t>(StableHash(0, NodeName(core)));
  const auto domain = domain_name.empty() ? 0 : static_cast<int64_t>(StableHash(0, domain_name));
  const Processors processors = Processors::Mine();
  // Short, since a collision only slows the pace.
  const auto cores = static_cast<uint32_t>(StableHash(0, MachineName() + processors.mask));
  COHORT_ASSIGN_OR_RETURN(
      const std::vector<std::string> all,
      session.Gather(meeting,
                     {{"nodes", meeting.members(),
                       Writer().Int(core.info.rank).Int(node).Int(domain).Int(cores).Take()}}));
  std::vector<int> in_node;
  std::vector<int> in_domain;
  int on_these_cores = 0;
  for (Reader reader(all[0]); reader.more();) {
    const int rank = reader.Int();
    const bool same_node = reader.Int() == node;
    const bool same_domain = reader.Int() == domain && (domain != 0 || same_node);
    if (reader.Int() == cores) ++on_these_cores;
    if (same_node) in_node.push_back(rank);
    if (same_domain) in_domain.push_back(rank);
  }
  core.creation_width = processors.WidthFor(on_these_cores);
  COHORT_ASSIGN_OR_RETURN(core.domain, Members::Of(in_domain));
  return Members::Of(in_node);
}

struct OpenedGpu {
  std::shared_ptr<Gpu> gpu;
  std::string name;
  std::string uuid;
  absl::Status nvls;
};

absl::Status OpenGpu(int ordinal, const std::vector<Stream>& streams,
                     const gpu::NcclEnvironment& environment, OpenedGpu& opened) {
  COHORT_ASSIGN_OR_RETURN(opened.gpu, Gpu::Open(ordinal, streams));
  const gpu::Device& device = *opened.gpu->device;
  char name[128] = {};
  CUuuid uuid = {};
  COHORT_RETURN_IF_ERROR(
      COHORT_CU(device.driver(), cuDeviceGetName, name, sizeof name - 1, device.handle()));
  COHORT_RETURN_IF_ERROR(COHORT_CU(device.driver(), cuDeviceGetUuid, &uuid, device.handle()));
  opened.name = name;
  opened.uuid.assign(uuid.bytes, sizeof uuid.bytes);
  opened.nvls = nvls::NvlsSupport(device, environment);
  return absl::OkStatus();
}

absl::Status CheckOneRankForEachGpu(Session& session, Meeting& meeting, const Members& node,
                                    int gpus, const std::string& uuid) {
  const int rank = session.core().info.rank;
  COHORT_ASSIGN_OR_RETURN(
      const std::vector<std::string> all,
      session.Gather(meeting, {{"gpus", node, Writer().Int(rank).Text(uuid).Take()}}));
  std::vector<int> sharers;
  for (Reader reader(all[0]); reader.more();) {
    const int other = reader.Int();
    if (reader.Text() == uuid) sharers.push_back(other);
  }
  if (sharers.size() == 1 ||
      session.core().nccl_environment.Get("NCCL_MULTI_RANK_GPU_ENABLE") == "1") {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(
      RanksText(*Members::Of(sharers)), " would share one GPU, which NCCL refuses: their node has ",
      node.size(), " ranks and this one sees ", gpus,
      " GPU(s). Start fewer ranks, or give each its own NCCL_HOSTID, as the tools' --share_gpu "
      "does"));
}

absl::Status ChooseDevice(Session& session, Meeting& meeting, const Members& node, int gpus,
                          Ballot& ballot) {
  Core& core = session.core();
  const int ordinal = core.options.device.value_or(*node.PlaceOf(core.info.rank) % gpus);
  if (ordinal >= gpus) {
    return absl::InvalidArgumentError(absl::StrCat("the option device is ", ordinal, ", but only ",
                                                   gpus,
                                                   " GPU(s) are visible; choose one of them"));
  }
  const auto opened = std::make_shared<OpenedGpu>();
  COHORT_RETURN_IF_ERROR(session.Run(
      "opening the GPU",
      [ordinal, opened, streams = core.options.streams, environment = core.nccl_environment] {
        return OpenGpu(ordinal, streams, environment, *opened);
      }));
  core.gpu = opened->gpu;
  core.info.device = ordinal;
  core.info.device_name = opened->name;
  core.info.nccl_version = gpu::NcclVersionText(core.gpu->nccl->version);
  core.info.nvls = opened->nvls;
  ballot.Require("NCCL's version", core.info.nccl_version);
  if (!opened->nvls.ok()) ballot.Min("no NVLS", core.info.rank);
  return CheckOneRankForEachGpu(session, meeting, node, gpus, opened->uuid);
}

}  // namespace

absl::Status Start(Core& core, std::shared_ptr<Transport> transport) {
  Options& options = core.options;
  options.collective_deadline = options.collective_deadline.value_or(options.deadline);
  absl::Status status = CheckOptions(options);
  // Bad options must still reach the other ranks.
  if (options.deadline <= absl::ZeroDuration()) options.deadline = Options().deadline;

  Session session(core, "Create");
  COHORT_RETURN_IF_ERROR(transport->Connect(session.began() + options.deadline));
  core.info.rank = transport->rank();
  core.info.size = transport->size();
  core.ranks = Members::Range(0, core.info.size);
  core.bootstrap_thread_safe = transport->thread_safe();
  core.slots.capacity = options.nvls.slots;
  const bool has_host_backend = transport->has_host_backend();
  core.mailbox = std::make_shared<Mailbox>(std::move(transport));
  const std::shared_ptr<Meeting> meeting = session.Meet(core.ranks);

  const auto gpus = std::make_shared<absl::StatusOr<int>>(0);
  if (status.ok() && options.backend != Backend::kHost) {
    const auto environment = std::make_shared<gpu::NcclEnvironment>();
    status = session.Run("loading CUDA and NCCL", [gpus, environment] {
      *gpus = CountGpus();
      if (gpus->ok()) *environment = gpu::NcclEnvironment::Read();
      return absl::OkStatus();
    });
    if (status.ok()) core.nccl_environment = *environment;
    if (status.ok() && gpus->ok() && options.nvls.change_environment) {
      status = CheckNvlsIsUncached(*environment);
    }
  }
  Ballot ballot = session.NewBallot();
  RequireOptions(options, ballot);
  if (status.ok() && !gpus->ok()) {
    ballot.Min("no GPU", core.info.rank);
    if (options.backend == Backend::kNccl || !has_host_backend) {
      status = Reworded("the NCCL backend cannot be used: ", gpus->status());
    }
  }
  if (options.backend == Backend::kHost && !has_host_backend) {
    status = absl::InvalidArgumentError(
        "the host backend needs the MPI bootstrap; use that, or the NCCL backend");
  }
  COHORT_ASSIGN_OR_RETURN(Ballot all, session.Vote(meeting, std::move(ballot), status));

  const std::optional<int64_t> without_gpu = all.MinOf("no GPU");
  if (options.backend == Backend::kHost || without_gpu) {
    core.info.backend = Backend::kHost;
    core.info.nvls = absl::FailedPreconditionError("the host backend has no NVLS");
    if (without_gpu) {
      core.info.backend_reason = gpus->ok()
                                     ? absl::StrCat("rank ", *without_gpu, " has no GPU or no NCCL")
                                     : gpus->status().message();
    }
    return absl::OkStatus();
  }

  core.info.backend = Backend::kNccl;
  ballot = session.NewBallot();
  const absl::StatusOr<Members> node = FindNeighbours(session, *meeting);
  status = node.ok() ? ChooseDevice(session, *meeting, *node, **gpus, ballot) : node.status();
  COHORT_ASSIGN_OR_RETURN(all, session.Vote(meeting, std::move(ballot), status));
  if (const std::optional<int64_t> rank = all.MinOf("no NVLS")) {
    core.info.nvls.Update(absl::FailedPreconditionError(
        absl::StrCat("rank ", *rank, " has no NVLS; cohort-doctor there says why")));
  }
  return absl::OkStatus();
}

}  // namespace cohort::internal
