#include "pg/core/creation.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_join.h"
#include "gpu/nccl_settings.h"
#include "pg/core/errors.h"
#include "pg/core/nccl_communicator.h"
#include "pg/core/pacing.h"
#include "pg/core/process.h"
#include "pg/core/slots.h"
#include "pg/core/teardown.h"
#include "pg/core/wire.h"

namespace cohort::internal {
namespace {

using Communicators = std::vector<std::shared_ptr<Communicator>>;

// One id's listener serves this many ranks at most, once a group is large.
constexpr int kRanksForEachId = 128;
constexpr int kBindTries = 3;
constexpr absl::Duration kBindPause = absl::Milliseconds(200);
// Up to this version, NCCL never releases the multicast object of a bind that failed.
constexpr int kLastNcclThatStrandsSlots = 23099;

// Which of the communicator's ids this rank makes. Makers are spread over the members, and differ
// from one communicator to the next, so that no rank listens for all.
std::optional<int> IdToMake(const CommunicatorSpec& spec, int ids) {
  const int64_t size = spec.members.size();
  const int64_t shift = static_cast<int64_t>(spec.id % (size / ids));
  for (int id = 0; id < ids; ++id) {
    if (id * size / ids + shift == spec.rank) return id;
  }
  return std::nullopt;
}

int IdsOf(const CommunicatorSpec& spec) {
  return std::max(spec.members.size() / kRanksForEachId, 1);
}

// One round, in which each communicator's ids reach its own members alone.
absl::StatusOr<std::vector<std::vector<std::string>>> TradeIds(Session& session, Meeting& meeting,
                                                               const Communicators& all) {
  const auto tallies = std::make_shared<std::vector<Tally>>();
  COHORT_RETURN_IF_ERROR(session.Run("making unique ids", [all, tallies] {
    for (const auto& communicator : all) {
      const CommunicatorSpec& spec = communicator->spec();
      Writer mine;
      if (const std::optional<int> index = IdToMake(spec, IdsOf(spec))) {
        COHORT_ASSIGN_OR_RETURN(const std::string id,
                                static_cast<NcclCommunicator&>(*communicator).MakeId());
        mine.Int(*index).Text(id);
      }
      tallies->push_back({absl::StrCat(spec.id), spec.members, mine.Take()});
    }
    return absl::OkStatus();
  }));
  COHORT_ASSIGN_OR_RETURN(const std::vector<std::string> results,
                          session.Gather(meeting, std::move(*tallies)));
  std::vector<std::vector<std::string>> ids(all.size());
  for (size_t i = 0; i < all.size(); ++i) {
    ids[i].resize(IdsOf(all[i]->spec()));
    for (Reader reader(results[i]); reader.more();) {
      const size_t index = reader.Int() % ids[i].size();
      ids[i][index] = reader.Text();
    }
  }
  return ids;
}

// Turns NVLS off for the communicators that are made while it lives, on NCCL 2.29.7 to 2.31.
class NvlsOffInEnvironment {
 public:
  NvlsOffInEnvironment() {
    if (const char* value = std::getenv(kName)) before_ = value;
    setenv(kName, "0", 1);
  }
  ~NvlsOffInEnvironment() { before_ ? setenv(kName, before_->c_str(), 1) : unsetenv(kName); }

 private:
  static constexpr const char* kName = "NCCL_NVLS_ENABLE";

  std::optional<std::string> before_;
};

absl::Status CreateOnGpu(Session& session, Meeting& meeting, const Links& links,
                         const Communicators& all, std::optional<NvlsOffInEnvironment>& off) {
  if (all.empty()) return absl::OkStatus();
  COHORT_ASSIGN_OR_RETURN(const auto ids, TradeIds(session, meeting, all));
  const bool two_waves = session.core().gpu->nccl->version < gpu::kNcclNvlsHostMode;
  for (const bool second_wave : {false, true}) {
    std::vector<Task> tasks;
    for (size_t i = 0; i < all.size(); ++i) {
      if ((two_waves && links[i]->deny_nvls) != second_wave) continue;
      if (second_wave && !off) off.emplace();
      tasks.push_back({absl::StrCat("making \"", all[i]->name(), "\""),
                       [one = all[i], ids = ids[i]] { return one->Create(ids); }});
    }
    const absl::Status status = RunPaced(session, std::move(tasks), session.core().creation_width);
    RenewExitHook();
    COHORT_RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

void RollBack(Session& session, const Communicators& made, const absl::Status& cause) {
  TearDown(session, {.claimed = session.core().ledger.Claim(AnyOf(made)), .forced = cause});
}

void RecordStrandedSlots(Core& core, const Communicators& made) {
  if (core.gpu->nccl->version > kLastNcclThatStrandsSlots) return;
  for (const auto& communicator : made) {
    if (!static_cast<const NcclCommunicator&>(*communicator).bind_failed()) continue;
    core.ledger.AddLeftover(
        "multicast-slot", communicator->name(),
        absl::StrCat("NCCL ", core.info.nccl_version,
                     " keeps the multicast object of a failed bind until the process ends"),
        std::make_shared<SlotCharge>(
            SlotCharge{1, LocalMembers(core, communicator->spec().members)}));
  }
}

// Whether to try again after a failed vote. It rests on the shared verdict alone, so that all
// members decide alike.
bool PrepareRetry(Session& session, const Links& links, const absl::Status& verdict, int tries) {
  Core& core = session.core();
  const std::optional<nvls::BindFailure> failure = BindFailureOf(verdict);
  if (!failure || tries > kBindTries || *failure == nvls::BindFailure::kOutOfMemory) return false;
  core.slots.proven = 0;
  if (tries < kBindTries && *failure != nvls::BindFailure::kSlotsExhausted) {
    absl::SleepFor(std::min(kBindPause, session.work_deadline() - absl::Now()));
    return true;
  }
  if (!CanDenyNvls(core) || core.options.nvls.refuse_when_short) return false;
  for (const auto& link : links) {
    link->deny_nvls = true;
    link->binds_multicast = false;
    core.ledger.DropCharges(*link);
  }
  return true;
}

}  // namespace

Ballot OpeningBallot(const Session& session) {
  Ballot ballot = session.NewBallot();
  if (session.core().info.backend != Backend::kNccl) return ballot;
  const gpu::NcclEnvironment& environment = session.core().nccl_environment;
  for (const char* name : gpu::kSharedSettings) {
    if (const auto value = environment.Get(name)) ballot.Require(name, *value);
  }
  if (environment.Get("NCCL_COMM_ID")) {
    ballot.Fail(absl::FailedPreconditionError(
                    "NCCL_COMM_ID is set, which gives all communicators one address; unset it"),
                0);
  }
  return ballot;
}

Ballot WithLiveLayout(const Core& core, Ballot ballot) {
  const std::shared_ptr<Scope> scope = LayoutScope(core);
  ballot.Require("the live layout", scope ? absl::StrCat(absl::Hex(scope->farewell->id()))
                                          : "none (never made, or aborted)");
  return ballot;
}

std::shared_ptr<Link> NewLink(Core& core, CommunicatorSpec spec, std::string lane) {
  spec.rank = *spec.members.PlaceOf(core.info.rank);
  spec.collective_deadline = *core.options.collective_deadline;
  auto device = spec.backend == Backend::kNccl ? core.gpu->device : nullptr;
  auto link = std::make_shared<Link>(std::move(spec), std::move(lane), std::move(device));
  core.ledger.Enrol(link).IgnoreError();  // It needs nothing.
  return link;
}

std::shared_ptr<Communicator> NewCommunicator(Core& core, const std::shared_ptr<Link>& link) {
  std::shared_ptr<Communicator> communicator;
  if (link->spec.backend == Backend::kHost) {
    communicator = core.mailbox->transport()->NewHostCommunicator(link->spec);
  } else {
    const auto blocking = core.nccl_environment.Get("NCCL_COMM_BLOCKING");  // It beats the config.
    communicator = std::make_shared<NcclCommunicator>(
        link->spec, core.gpu,
        NcclSettings{
            .nonblocking = blocking ? blocking->starts_with('0') : core.options.nonblocking,
            .watch_streams = core.options.watch_streams,
            .binds_multicast = link->binds_multicast,
            .deny_nvls = link->deny_nvls});
  }
  core.ledger.Enrol(communicator, {link}).IgnoreError();  // Only the turn's holder ends links.
  core.ledger.ShareCharges(*link, *communicator);
  core.recorder->Watch(communicator->history());
  return communicator;
}

absl::Status MakeCommunicators(Session& session, const std::shared_ptr<Meeting>& meeting,
                               const Links& links) {
  Core& core = session.core();
  Links on_host;
  Links on_gpu;
  for (const auto& link : links) {
    (link->spec.backend == Backend::kHost ? on_host : on_gpu).push_back(link);
  }
  const auto enrol = [&](const Links& some) {
    Communicators communicators;
    for (const auto& link : some) communicators.push_back(NewCommunicator(core, link));
    return communicators;
  };

  const Communicators host = enrol(on_host);
  absl::Status status;
  if (!host.empty()) {
    const auto create = [host] {
      absl::Status first;  // Peers wait in the later ones, so go on after a failure.
      for (const auto& communicator : host) first.Update(communicator->Create({}));
      return first;
    };
    status = session.Run("making MPI communicators", create, /*touches_host=*/true);
  }
  for (int tries = 1;; ++tries) {
    Communicators made = enrol(on_gpu);
    std::optional<NvlsOffInEnvironment> off;  // Until no creation is running, even after a failure.
    if (status.ok()) status = CreateOnGpu(session, *meeting, on_gpu, made, off);
    if (status.ok() && core.options.connect) status = Connect(session, made);
    absl::Status verdict = session.Vote({meeting}, status);
    if (verdict.ok()) {
      for (size_t i = 0; i < host.size(); ++i) on_host[i]->set_communicator(host[i]);
      for (size_t i = 0; i < made.size(); ++i) on_gpu[i]->set_communicator(made[i]);
      return verdict;
    }
    const bool bind_failed = meeting->over().ok() && BindFailureOf(verdict).has_value();
    if (bind_failed) {
      RollBack(session, made, verdict);
      RecordStrandedSlots(core, made);
      status = session.interruption();
      if (status.ok() && PrepareRetry(session, on_gpu, verdict, tries)) continue;
      verdict = WithSlotHolders(core, verdict);
    } else if (status.ok() && !meeting->over().ok()) {
      verdict = Reworded("", verdict,
                         ". This was the last round, so other ranks may have succeeded; this one "
                         "has rolled back");
    }
    made.insert(made.end(), host.begin(), host.end());
    RollBack(session, made, verdict);
    return verdict;
  }
}

absl::StatusOr<std::shared_ptr<Meeting>> Establish(Session& session,
                                                   const std::shared_ptr<Meeting>& meeting,
                                                   const Links& links, int keep_free) {
  Core& core = session.core();
  std::shared_ptr<Meeting> farewell = meeting->OpenFarewell();
  Links eager = links;
  std::erase_if(eager, [&](const auto& link) { return core.options.lazy || link->alone(); });
  absl::Status status = GrantNvls(session, meeting, links, keep_free);
  if (status.ok()) status = MakeCommunicators(session, meeting, eager);
  if (status.ok()) return farewell;
  farewell->Leave(status);  // For any peer that did commit.
  AbortUnusedLinks(session, status);
  return status;
}

// One after another. Connecting is mostly page faults and pinning, which do not go faster together,
// and kernels of several communicators that wait for one another can deadlock.
absl::Status Connect(Session& session, const Communicators& all) {
  for (const auto& communicator : all) {
    if (communicator->connected() || communicator->spec().backend != Backend::kNccl) continue;
    const auto first_collective = [communicator, device = session.core().gpu->device,
                                   core = session.core().shared_from_this()] {
      // NCCL's thread may launch a nonblocking call even after it was cut short, so that needs a
      // stream which outlives it: the default one.
      if (core->options.nonblocking || core->nccl_environment.Get("NCCL_COMM_BLOCKING")) {
        return communicator->Run({.kind = Operation::kBarrier});
      }
      COHORT_ASSIGN_OR_RETURN(gpu::Stream stream, gpu::MakeStream(device));
      absl::Status status =
          communicator->Run({.kind = Operation::kBarrier, .stream = stream.get()});
      if (const absl::Status freed = COHORT_CU(device->driver(), cuStreamDestroy, stream.release());
          !freed.ok()) {
        core->ledger.AddLeftover("stream", communicator->name(), std::string(freed.message()));
      }
      return status;
    };
    COHORT_RETURN_IF_ERROR(
        session.Run(absl::StrCat("connecting \"", communicator->name(), "\""), first_collective));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Communicator>> CommunicatorOf(const GroupState& group) {
  COHORT_RETURN_IF_ERROR(group.Awake());
  if (std::shared_ptr<Communicator> made = group.link->communicator()) return made;

  const std::shared_ptr<Core> core = group.core.lock();
  if (core == nullptr)
    return StaleError("the group is stale: its registry has been destroyed; create another");
  const Link& link = *group.link;
  Session session(*core, absl::StrCat("the first use of \"", link.name(), "\""));
  COHORT_RETURN_IF_ERROR(group.Awake());
  COHORT_RETURN_IF_ERROR(session.refusal());
  if (link.communicator() == nullptr) {
    const std::shared_ptr<Meeting> meeting = session.Meet(link.spec.members);
    Ballot ballot = OpeningBallot(session);
    ballot.Require("the group's lifetime", absl::StrCat(absl::Hex(link.spec.id)));
    COHORT_RETURN_IF_ERROR(session.Vote(meeting, std::move(ballot)).status());
    COHORT_RETURN_IF_ERROR(MakeCommunicators(session, meeting, {group.link}));
  }
  return link.communicator();
}

}  // namespace cohort::internal
