// Registry::Create: the ranks meet, compare settings, and find their nodes and devices. This is the
// one file that names the NCCL backend's implementation.
#include <cstdlib>

#include "absl/strings/str_split.h"
#include "base/wire.h"
#include "gpu/nccl_device.h"
#include "pg/backend/nccl/nccl_backend.h"
#include "pg/coordination/errors.h"
#include "pg/registry/impl.h"

namespace cohort {
namespace internal {
namespace {

absl::Status CheckOptions(const Options& options) {
  const auto at_least = [](std::string_view name, int value, int least) {
    if (value >= least) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrCat("the option ", name, " is ", value, "; make it ", least, " or more"));
  };
  COHORT_RETURN_IF_ERROR(at_least("device", options.device.value_or(0), 0));
  COHORT_RETURN_IF_ERROR(at_least("keep_idle", options.keep_idle, 0));
  COHORT_RETURN_IF_ERROR(at_least("spares", options.spares, 0));
  COHORT_RETURN_IF_ERROR(at_least("max_background", options.max_background, 1));
  COHORT_RETURN_IF_ERROR(at_least("nvls.reserve", options.nvls.reserve, 0));
  COHORT_RETURN_IF_ERROR(at_least("nvls.slots", options.nvls.slots, options.nvls.reserve));
  if (std::min(options.deadline, *options.collective_deadline) <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("a deadline is not positive; give one such as 10 minutes");
  }
  return Herald::MakeFolder(options.dump_folder);
}

// Adds to what the caller has set.
void Complete(Options& options) {
  options.collective_deadline = options.collective_deadline.value_or(options.deadline);
  options.watch_ranks |= options.spares > 0 || !options.secret.empty();
  options.contain_faults |= options.watch_ranks;
  if (options.dump_folder.empty()) {
    options.dump_folder = absl::NullSafeStringView(std::getenv("COHORT_DUMP_FOLDER"));
  }
}

absl::Status CheckAgainst(const Transport& transport, const Options& options) {
  if (options.watch_ranks && !transport.thread_safe()) {
    return absl::FailedPreconditionError(
        "ranks watch one another from a thread; start MPI with MPI_THREAD_MULTIPLE, or use a "
        "store");
  }
  if (transport.joins() ? options.secret.empty()
                        : !options.secret.empty() && !transport.has_door()) {
    return absl::InvalidArgumentError(
        "joining takes a store bootstrap and the option secret; give both, or neither");
  }
  if (!transport.joins() && options.spares >= transport.size()) {
    return absl::InvalidArgumentError(absl::StrCat("the option spares is ", options.spares,
                                                   ", which leaves none of the ", transport.size(),
                                                   " ranks a place; start more ranks"));
  }
  return absl::OkStatus();
}

// What this process has of CUDA and NCCL.
struct Loaded {
  absl::StatusOr<int> gpus = 0;
  gpu::NcclEnvironment environment;
};

absl::StatusOr<Loaded> Load(Call& call, const Options& options) {
  if (options.backend == Backend::kHost) return Loaded();
  const auto loaded = std::make_shared<Loaded>();
  COHORT_RETURN_IF_ERROR(call.Run("loading CUDA and NCCL", [loaded] {
    loaded->gpus = gpu::CountNcclDevices();
    if (loaded->gpus.ok()) loaded->environment = gpu::NcclEnvironment::Read();
    return absl::OkStatus();
  }));
  if (!loaded->gpus.ok() || !options.nvls.change_environment) return *loaded;
  const std::string uncached = loaded->environment.Get("NCCL_NO_CACHE").value_or("");
  for (const std::string_view name : absl::StrSplit(uncached, ',')) {
    if (name == "NCCL_NVLS_ENABLE" || name == "ALL") return *loaded;
  }
  return absl::FailedPreconditionError(
      "the option nvls.change_environment has no effect while NCCL caches the variable; start "
      "the process with NCCL_NO_CACHE=NCCL_NVLS_ENABLE");
}

// Where this rank is among the others.
struct Place {
  Whereabouts names;
  Members node;
  Members domain;  // Of NVLink.
  Members process;
  int cores = 0;  // This rank's share of them.
  int ordinal = 0;
  OpenedGpu gpu;
};

Whereabouts NamesOf(const Options& options, const Loaded& loaded) {
  Whereabouts names;
  names.node = loaded.environment.Get("NCCL_HOSTID").value_or("");
  if (names.node.empty()) names.node = MachineName();
  const std::string& domain = options.nvls.domain;
  names.domain = domain.empty() ? "node " + names.node : "named " + domain;
  names.may_share_gpu = loaded.environment.Get("NCCL_MULTI_RANK_GPU_ENABLE") == "1";
  return names;
}

absl::Status OpenGpu(Call& call, const Options& options, const Loaded& loaded, Backends& backends,
                     Place& place) {
  if (place.ordinal >= *loaded.gpus) {
    return absl::InvalidArgumentError(absl::StrCat("the option device is ", place.ordinal,
                                                   ", but only ", *loaded.gpus,
                                                   " GPU(s) are visible; choose one of them"));
  }
  const auto opened = std::make_shared<OpenedGpu>();
  COHORT_RETURN_IF_ERROR(call.Run("opening the GPU", [opened, ordinal = place.ordinal, options,
                                                      environment = loaded.environment] {
    COHORT_ASSIGN_OR_RETURN(*opened, OpenNcclBackend(ordinal, options, environment));
    return absl::OkStatus();
  }));
  backends.UseGpu(std::move(opened->backend));
  place.gpu = *opened;
  place.names.gpu = place.gpu.uuid;
  return absl::OkStatus();
}

void Describe(const Place& place, Registry::Info& info) {
  info.backend = Backend::kNccl;
  info.device = place.ordinal;
  info.device_name = place.gpu.name;
  info.nccl_version = place.gpu.nccl_version;
  info.nvls = place.gpu.nvls;
}

absl::StatusOr<Place> TakePlace(Call& call, Rendezvous& rendezvous, const Options& options,
                                const Loaded& loaded, Backends& backends) {
  Place place;
  place.names = NamesOf(options, loaded);
  const Processors processors = Processors::Mine();
  COHORT_ASSIGN_OR_RETURN(
      const std::vector<Members> alike,
      FindAlike(call, rendezvous, "nodes", rendezvous.members(),
                {place.names.node, place.names.domain, MachineName() + processors.mask,
                 absl::StrCat(MachineName(), place.names.node, " ", getpid())}));
  place.node = alike[0];
  place.domain = alike[1];
  place.process = alike[3];
  place.cores = processors.count / alike[2].size();
  const int gpus = *loaded.gpus;
  place.ordinal = options.device.value_or(*place.node.PlaceOf(call.rank()) % gpus);
  COHORT_RETURN_IF_ERROR(OpenGpu(call, options, loaded, backends, place));

  COHORT_ASSIGN_OR_RETURN(const std::vector<Members> sharers,
                          FindAlike(call, rendezvous, "gpus", place.node, {place.gpu.uuid}));
  if (sharers[0].size() == 1 || place.names.may_share_gpu) return place;
  return absl::InvalidArgumentError(absl::StrCat(
      RanksText(sharers[0]), " would share one GPU, which NCCL refuses: their node has ",
      place.node.size(), " ranks and this one sees ", gpus, " GPU(s). ",
      place.node.size() <= gpus ? "Give each a device of its own" : "Start fewer ranks",
      ", or give each its own NCCL_HOSTID, as the tools' --share_gpu does"));
}

}  // namespace
}  // namespace internal

absl::StatusOr<std::unique_ptr<Registry>> Registry::Create(std::unique_ptr<Bootstrap> bootstrap,
                                                           Options options) {
  const auto transport =
      std::dynamic_pointer_cast<internal::Transport>(std::shared_ptr(std::move(bootstrap)));
  if (transport == nullptr) {
    return absl::InvalidArgumentError(
        "Create needs a bootstrap from MpiBootstrap or StoreBootstrap");
  }
  const internal::Instant began = internal::Now();
  internal::Complete(options);
  absl::Status bad_options = internal::CheckOptions(options);
  if (transport->joins()) {
    bad_options.Update(internal::CheckAgainst(*transport, options));
    COHORT_RETURN_IF_ERROR(bad_options);
  }
  // The news of bad options must still reach the other ranks.
  if (options.deadline <= absl::ZeroDuration()) options.deadline = Options().deadline;
  const internal::Deadline deadline = Impl::NewDeadline(options.deadline);
  if (const absl::Status met = transport->Connect(deadline.vote()); !met.ok()) {
    const bool one_of_several = options.device && absl::IsDeadlineExceeded(met);
    return internal::Annotate("", met,
                              one_of_several ? ". If this process has several of the ranks, give "
                                               "each of its registries a thread of its own"
                                             : "");
  }
  bad_options.Update(internal::CheckAgainst(*transport, options));

  std::unique_ptr<Registry> registry(
      new Registry(std::make_shared<Impl>(std::move(options), transport)));
  Impl& impl = *registry->impl_;
  absl::Status status =
      transport->joins() ? impl.Join(deadline) : impl.Start(deadline, bad_options);
  if (status.ok()) {
    // Or a recovery that begins now would take a spare's slow creation for stalled work.
    const internal::Faults::Handover handover(impl.faults_);
    status = impl.faults_.Start({registry->impl_, &impl.faults_});
    if (status.ok() && !transport->joins()) status = impl.PrepareSpare(deadline);
  }
  impl.faults_.TellOfCall("Create", "", status, began);
  if (!status.ok()) {
    const ScopedDeadline rest(deadline.vote() - internal::Now());
    registry.reset();
    return status;
  }
  if (impl.info_.rank == 0) impl.admissions_.OpenDoor(deadline.vote());
  impl.exit_hook_.emplace([&impl] { impl.JoinAtExit(); });
  return registry;
}

absl::Status Registry::Impl::Start(const Deadline& deadline, const absl::Status& bad_options) {
  COHORT_ASSIGN_OR_RETURN(const auto call, gate_.Begin("Create", deadline));
  const internal::RendezvousPtr rendezvous = call->Meet(Members::Range(0, info_.size));
  const absl::StatusOr<internal::Loaded> loaded =
      bad_options.ok() ? internal::Load(*call, options_) : bad_options;
  absl::Status status = loaded.status();
  const bool has_host_backend = backends_.Of(Backend::kHost) != nullptr;
  internal::Ballot ballot = call->NewBallot();
  internal::RequireOptions(options_, ballot);
  ballot.Require("the option spares", absl::StrCat(options_.spares));
  ballot.Require("the option secret", options_.secret.empty() ? "unset" : "set");
  // Only as much of a digest as catches a mistake, and it reaches no message.
  const auto secret =
      static_cast<uint16_t>(internal::StableHash(rendezvous->id(), options_.secret) >> 32);
  ballot.Max("highest secret", secret);
  ballot.Min("lowest secret", secret);
  if (loaded.ok() && !loaded->gpus.ok()) {
    ballot.Min("no GPU", info_.rank);
    if (options_.backend == Backend::kNccl || !has_host_backend) {
      status = internal::Annotate("the NCCL backend cannot be used: ", loaded->gpus.status());
    }
  }
  if (options_.backend == Backend::kHost && !has_host_backend) {
    status = absl::InvalidArgumentError(
        "the host backend needs the MPI bootstrap; use that, or the NCCL backend");
  }
  COHORT_ASSIGN_OR_RETURN(internal::Ballot all, call->Vote(rendezvous, std::move(ballot), status));
  if (all.MaxOf("highest secret") != all.MinOf("lowest secret")) {
    return absl::InvalidArgumentError(
        "ranks disagree in Create on the option secret; make it the same on all ranks");
  }

  const std::optional<int64_t> without_gpu = all.MinOf("no GPU");
  if (options_.backend == Backend::kHost || without_gpu) {
    info_.nvls = absl::FailedPreconditionError("the host backend has no NVLS");
    if (without_gpu) {
      info_.backend_reason = loaded->gpus.ok()
                                 ? absl::StrCat("rank ", *without_gpu, " has no GPU or no NCCL")
                                 : loaded->gpus.status().message();
    }
    return absl::OkStatus();
  }

  absl::StatusOr<internal::Place> place =
      internal::TakePlace(*call, *rendezvous, options_, *loaded, backends_);
  ballot = call->NewBallot();
  if (place.ok()) {
    ballot.Require("NCCL's version", place->gpu.nccl_version);
    if (!place->gpu.nvls.ok()) ballot.Min("no NVLS", info_.rank);
    if (!place->gpu.fabric.empty()) ballot.Max("fabric", 1);
  }
  COHORT_ASSIGN_OR_RETURN(all, call->Vote(rendezvous, std::move(ballot), place.status()));
  internal::Describe(*place, info_);
  if (const std::optional<int64_t> rank = all.MinOf("no NVLS")) {
    info_.nvls.Update(absl::FailedPreconditionError(
        absl::StrCat("rank ", *rank, " has no NVLS; cohort-doctor there says why")));
  }
  gate_.set_process_ranks(*call, place->process);
  factory_.set_cores(place->cores);
  budget_.Open(place->node, place->domain, info_.nvls.ok());
  admissions_.Settle(place->names, rendezvous->members());
  if (!all.MaxOf("fabric")) return absl::OkStatus();

  const std::string& fabric = place->gpu.fabric;
  const auto joined = internal::FindAlike(*call, *rendezvous, "fabrics", rendezvous->members(),
                                          {fabric.empty() ? "node " + place->names.node : fabric});
  COHORT_RETURN_IF_ERROR(call->Vote({rendezvous}, joined.status()));
  if (options_.nvls.domain.empty()) budget_.Open(place->node, joined->front(), info_.nvls.ok());
  const bool spans_nodes = !internal::AllAmong(joined->front(), place->node);
  if (spans_nodes) admissions_.NoteFabric();
  // NCCL switches a process to fabric handles at its first communicator that spans the fabric's
  // nodes. Ranks of which only some have switched cannot make one together, so all switch now.
  return MakeAndDestroy(*call, rendezvous, "fabric", internal::StableHash(rendezvous->id(), fabric),
                        spans_nodes ? joined->front() : Members());
}

absl::Status Registry::Impl::Join(const Deadline& deadline) {
  {
    COHORT_ASSIGN_OR_RETURN(const auto call, gate_.Begin("Create", deadline));
    if (options_.backend == Backend::kHost) {
      return absl::InvalidArgumentError("a joiner has no host backend; use the NCCL backend");
    }
    COHORT_ASSIGN_OR_RETURN(const internal::Loaded loaded, internal::Load(*call, options_));
    COHORT_RETURN_IF_ERROR(
        internal::Annotate("the NCCL backend cannot be used: ", loaded.gpus.status()));
    internal::Place place;
    place.names = internal::NamesOf(options_, loaded);
    place.ordinal = options_.device.value_or(0);
    COHORT_RETURN_IF_ERROR(internal::OpenGpu(*call, options_, loaded, backends_, place));
    internal::Describe(place, info_);
    admissions_.Settle(place.names, Members());
    COHORT_RETURN_IF_ERROR(faults_.StartLookout({shared_from_this(), &faults_}));
    admissions_.AskToJoin(*call);
  }
  const absl::StatusOr<Change> joined =
      AttendChanges({.role = internal::RankChanges::kJoin, .site = Site("")}, deadline);
  if (!absl::IsDeadlineExceeded(joined.status())) return joined.status();
  return internal::Annotate("the job did not admit this process: ", joined.status(),
                            "; see that the job runs and calls Admit, or raise the deadline");
}

// NCCL loads its kernels with a process's first communicator. That takes half a second, for which
// the whole job would wait in a recovery.
absl::Status Registry::Impl::PrepareSpare(const Deadline& deadline) {
  if (info_.backend != Backend::kNccl || table_.active().Contains(info_.rank)) {
    return absl::OkStatus();
  }
  COHORT_ASSIGN_OR_RETURN(const auto call, gate_.Begin("Create", deadline, Call::kChange));
  const Members alone = Members::Range(info_.rank, 1);
  const internal::RendezvousPtr rendezvous = call->Meet(alone);
  return MakeAndDestroy(*call, rendezvous, "spare", rendezvous->id(), alone);
}

// For what NCCL does to the process on the way. A rank with empty `ranks` only votes.
absl::Status Registry::Impl::MakeAndDestroy(Call& call, const internal::RendezvousPtr& rendezvous,
                                            const std::string& name, uint64_t id,
                                            const Members& ranks) {
  internal::SharedList list;
  if (!ranks.empty()) {
    list.push_back(table_.AddShared(
        {.name = name, .site = "", .members = ranks, .backend = Backend::kNccl, .id = id}, ""));
  }
  const absl::Status made = factory_.Make(call, rendezvous, {list});
  Order order = {.claimed = ledger_->Claim(AsResources(list)), .forced = made};
  if (made.ok()) order.where = {rendezvous};
  const Report report = releaser_.Run(call, order);
  COHORT_RETURN_IF_ERROR(report.forced);
  call.Attend(rendezvous);  // A teardown lets go of its rendezvous.
  return call.Vote({rendezvous}, report.error);
}

}  // namespace cohort
