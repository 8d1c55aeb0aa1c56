// What hangs on groups and must go before them: graphs, callbacks, buffers and windows.
#include <algorithm>

#include "nvls/budget.h"
#include "pg/core/creation.h"
#include "pg/core/errors.h"
#include "pg/core/lifecycle.h"
#include "pg/core/nccl_communicator.h"
#include "pg/core/slots.h"
#include "pg/core/teardown.h"

namespace cohort::internal {
namespace {

class Graph : public Resource {
 public:
  Graph(std::string name, std::string site, const gpu::Driver& driver, CUgraph graph,
        CUgraphExec executable)
      : Resource(Stage::kDependent, "graph", std::move(name), std::move(site)),
        driver_(driver),
        graph_(graph),
        executable_(executable) {}

  bool Holds(CUgraph graph, CUgraphExec executable) const {
    return (graph != nullptr && graph == graph_) ||
           (executable != nullptr && executable == executable_);
  }

  absl::Status Release(bool /*forced*/) override {
    absl::Status status;
    if (executable_ != nullptr) status = COHORT_CU(driver_, cuGraphExecDestroy, executable_);
    if (graph_ != nullptr) status.Update(COHORT_CU(driver_, cuGraphDestroy, graph_));
    return status;
  }

 private:
  const gpu::Driver& driver_;
  CUgraph graph_;
  CUgraphExec executable_;
};

class Callback : public Resource {
 public:
  Callback(std::string name, std::string site, std::function<absl::Status()> release)
      : Resource(Stage::kDependent, "callback", std::move(name), std::move(site)),
        release_(std::move(release)) {}

  absl::Status Release(bool /*forced*/) override { return std::exchange(release_, nullptr)(); }

 private:
  std::function<absl::Status()> release_;
};

// A buffer or a window on one communicator.
class Registration : public Resource {
 public:
  Registration(bool window, std::string site, const std::shared_ptr<Gpu>& gpu,
               std::shared_ptr<NcclCommunicator> communicator, void* buffer, size_t bytes)
      : Resource(Stage::kDependent, window ? "window" : "buffer", communicator->name(),
                 std::move(site)),
        window_(window),
        gpu_(gpu),
        communicator_(std::move(communicator)),
        buffer_(buffer),
        bytes_(bytes) {}

  absl::Status Register() {
    return communicator_->Call([&](const gpu::Nccl& nccl, ncclComm_t comm) {
      if (released_) return absl::CancelledError("it was released before it was made");
      return window_ ? COHORT_NCCL(nccl, ncclCommWindowRegister, comm, buffer_, bytes_,
                                   &window_handle_, NCCL_WIN_COLL_SYMMETRIC)
                     : COHORT_NCCL(nccl, ncclCommRegister, comm, buffer_, bytes_, &buffer_handle_);
    });
  }

  // NCCL may register without giving a handle, where it would gain nothing.
  absl::Status Release(bool forced) override {
    // An abort skips the drain, and unmapping memory under a kernel would fault the whole context.
    if (const std::shared_ptr<Gpu> gpu = forced ? gpu_.lock() : nullptr)
      gpu->Quiesce().IgnoreError();
    absl::Status status = communicator_->Call([&](const gpu::Nccl& nccl, ncclComm_t comm) {
      released_ = true;
      if (window_handle_) return COHORT_NCCL(nccl, ncclCommWindowDeregister, comm, window_handle_);
      if (buffer_handle_) return COHORT_NCCL(nccl, ncclCommDeregister, comm, buffer_handle_);
      return absl::OkStatus();
    });
    if (!IsStale(status) || window_handle_ != nullptr) return status;
    // Freeing a communicator takes its buffers along, but not its windows' hold on their memory.
    if (buffer_handle_ == nullptr || communicator_->freed()) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "it stays registered until its communicator is freed, which Cohort could not do");
  }

  void Describe(Report::Item& item) const override { item.bytes = bytes_; }

 private:
  const bool window_;
  const std::weak_ptr<Gpu> gpu_;
  const std::shared_ptr<NcclCommunicator> communicator_;
  void* const buffer_;
  const size_t bytes_;
  // Guarded by the communicator's turn-taking.
  bool released_ = false;
  void* buffer_handle_ = nullptr;
  ncclWindow_t window_handle_ = nullptr;
};

absl::StatusOr<Resources> Attach(Session& session, const GroupStates& groups,
                                 const std::shared_ptr<Resource>& dependent) {
  COHORT_RETURN_IF_ERROR(session.core().ledger.Enrol(dependent, {groups.begin(), groups.end()}));
  return Resources{dependent};
}

// The groups that share one communicator.
struct Target {
  std::shared_ptr<NcclCommunicator> communicator;
  GroupStates groups;
};

// Makes lazy communicators, so call it outside a session.
absl::StatusOr<std::vector<Target>> TargetsOf(const GroupStates& groups) {
  std::vector<Target> targets;
  for (const auto& group : groups) {
    if (group->link->spec.backend != Backend::kNccl) {
      return absl::FailedPreconditionError(
          absl::StrCat("group \"", group->name(),
                       "\" is on the host backend; register memory with NCCL groups only"));
    }
    COHORT_ASSIGN_OR_RETURN(const std::shared_ptr<Communicator> made, CommunicatorOf(*group));
    auto target = std::ranges::find(targets, made, &Target::communicator);
    if (target == targets.end()) {
      target = targets.insert(target, {std::static_pointer_cast<NcclCommunicator>(made), {}});
    }
    target->groups.push_back(group);
  }
  return targets;
}

absl::Status CheckBuffer(const void* buffer, size_t bytes) {
  if (buffer != nullptr && bytes > 0) return absl::OkStatus();
  return absl::InvalidArgumentError(
      "the buffer to register is null or empty; pass GPU memory and its size");
}

// Enrols the registration first, and adds it to `parts` whatever comes of it.
absl::Status Register(Session& session, const Target& target, bool window, void* buffer,
                      size_t bytes, const Site& site, Resources& parts) {
  Core& core = session.core();
  auto registration = std::make_shared<Registration>(window, site.text, core.gpu,
                                                     target.communicator, buffer, bytes);
  Resources needs = MemoryAt(core, buffer);
  needs.push_back(target.communicator);
  needs.insert(needs.end(), target.groups.begin(), target.groups.end());
  COHORT_RETURN_IF_ERROR(core.ledger.Enrol(registration, std::move(needs)));
  parts.push_back(registration);
  return session.Run(absl::StrCat("registering memory with \"", registration->name(), "\""),
                     [registration] { return registration->Register(); });
}

// The slots that NCCL may take for the target, by `rule`.
SlotCharge ChargeOf(const Core& core, const Target& target, int (*rule)(int, int)) {
  const Link& link = *target.groups[0]->link;
  if (!link.binds_multicast) return {};
  const int local = LocalMembers(core, link.spec.members);
  return {rule(core.gpu->nccl->version, local), local};
}

absl::Status PrepareWindow(Session& session, const std::shared_ptr<Meeting>& meeting,
                           const Target& target, void* buffer, size_t bytes) {
  Core& core = session.core();
  NcclCommunicator& communicator = *target.communicator;
  Ballot ballot = session.NewBallot();
  ballot.Require("the group",
                 absl::StrCat(communicator.name(), " ", absl::Hex(communicator.spec().id)));
  ballot.Require("the window's size", absl::StrCat(bytes));
  absl::Status status = CheckBuffer(buffer, bytes);
  status.Update(communicator.Usable());
  status.Update(communicator.failure());
  COHORT_RETURN_IF_ERROR(session.Vote(meeting, std::move(ballot), status).status());

  if (!communicator.has_window_slot()) {
    const SlotCharge charge = ChargeOf(core, target, nvls::WindowSlots);
    COHORT_RETURN_IF_ERROR(
        ReserveSlots(session, meeting,
                     {{"the windows of " + communicator.name(), meeting->members(), charge.slots}},
                     /*keep_free=*/0, /*may_deny=*/false)
            .status());
    core.ledger.Charge(communicator, std::make_shared<SlotCharge>(charge));
    communicator.set_has_window_slot();
  }
  return absl::OkStatus();
}

absl::Status RegisterBufferOn(Session& session, const Target& target, void* buffer, size_t bytes,
                              const Site& site, Resources& parts) {
  Core& core = session.core();
  COHORT_RETURN_IF_ERROR(CheckBuffer(buffer, bytes));
  const SlotCharge charge = ChargeOf(core, target, nvls::RegisteredBufferSlots);
  if (charge.slots > 0 && 1.0 * charge.slots / charge.members > FreeSlotShare(core) + 1e-3) {
    return WithSlotHolders(
        core,
        absl::ResourceExhaustedError(absl::StrCat(
            "a buffer registered with \"", target.communicator->name(),
            "\" takes a multicast slot, and the budget has none left; use it unregistered, or "
            "raise nvls.reserve")));
  }
  COHORT_RETURN_IF_ERROR(Register(session, target, false, buffer, bytes, site, parts));
  core.ledger.Charge(*parts.back(), std::make_shared<SlotCharge>(charge));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Resources> AttachGraph(Core& core, const GroupStates& groups, CUgraph graph,
                                      CUgraphExec executable, std::string name, const Site& site) {
  Session session(core, "AttachGraph");
  COHORT_RETURN_IF_ERROR(session.refusal());
  if (core.gpu == nullptr) {
    return absl::FailedPreconditionError(
        "AttachGraph needs the NCCL backend; create the registry with it");
  }
  if (graph == nullptr && executable == nullptr) {
    return absl::InvalidArgumentError("AttachGraph was given no graph and no executable; pass one");
  }
  for (const auto& other : Only<Graph>(core.ledger.Live())) {
    if (!other->Holds(graph, executable)) continue;
    return absl::AlreadyExistsError(absl::StrCat("the graph was attached before, at ",
                                                 other->site(),
                                                 "; attach it once, to all its groups"));
  }
  return Attach(session, groups,
                std::make_shared<Graph>(std::move(name), site.text, core.gpu->device->driver(),
                                        graph, executable));
}

absl::StatusOr<Resources> AttachCallback(Core& core, const GroupStates& groups,
                                         std::function<absl::Status()> release, std::string name,
                                         const Site& site) {
  Session session(core, "AttachCallback");
  COHORT_RETURN_IF_ERROR(session.refusal());
  if (release == nullptr) {
    return absl::InvalidArgumentError(
        "AttachCallback was given an empty function; pass a real one");
  }
  return Attach(session, groups,
                std::make_shared<Callback>(std::move(name), site.text, std::move(release)));
}

absl::StatusOr<Resources> RegisterBuffer(Core& core, const GroupStates& groups, void* buffer,
                                         size_t bytes, const Site& site) {
  COHORT_ASSIGN_OR_RETURN(const std::vector<Target> targets, TargetsOf(groups));
  Session session(core, "RegisterBuffer");
  COHORT_RETURN_IF_ERROR(session.refusal());
  Resources parts;
  for (const Target& target : targets) {
    absl::Status status = RegisterBufferOn(session, target, buffer, bytes, site, parts);
    if (status.ok()) continue;
    TearDown(session, {.claimed = core.ledger.Claim(AnyOf(parts)), .forced = status});
    return status;
  }
  return parts;
}

absl::StatusOr<Resources> RegisterWindow(Core& core, const GroupStates& groups, void* buffer,
                                         size_t bytes, const Site& site) {
  COHORT_ASSIGN_OR_RETURN(const std::vector<Target> targets, TargetsOf(groups));
  Session session(core, "RegisterWindow");
  COHORT_RETURN_IF_ERROR(session.refusal());
  // The groups differ in members, so news of a failure takes one vote for each to reach all. Ranks
  // may name different numbers of groups, so each meeting votes as often as any member needs.
  std::vector<Meetings> rounds;
  absl::Status status;
  for (const Target& target : targets) {
    const std::shared_ptr<Meeting> meeting = session.Meet(target.communicator->spec().members);
    Ballot ballot = session.NewBallot();
    ballot.Max("votes", std::ssize(targets));
    const absl::StatusOr<Ballot> all = session.Vote(meeting, std::move(ballot));
    status.Update(all.ok() ? PrepareWindow(session, meeting, target, buffer, bytes) : all.status());
    const size_t votes = all.ok() ? *all->MaxOf("votes") : 1;
    rounds.resize(std::max(rounds.size(), votes));
    for (size_t i = 0; i < votes; ++i) rounds[i].push_back(meeting);
  }
  for (size_t i = 1; i < rounds.size(); ++i) status = session.Vote(rounds[i], status);
  COHORT_RETURN_IF_ERROR(status);

  Resources parts;
  for (const Target& target : targets) {
    if (status.ok()) status = Register(session, target, true, buffer, bytes, site, parts);
  }
  for (const Meetings& meetings : rounds) status = session.Vote(meetings, status);
  if (!status.ok()) return AbortAll(session, status);
  return parts;
}

}  // namespace cohort::internal
