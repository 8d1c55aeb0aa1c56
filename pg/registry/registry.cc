// Registry's methods, but for its start, its endings and its changes of ranks.
#include "pg/registry.h"

#include "pg/attachments/attachments.h"
#include "pg/registry/impl.h"
#include "pg/registry/sleep.h"

namespace cohort {

using internal::Call;
using internal::GroupStates;

namespace {

// That of the thread's innermost ScopedDeadline.
struct ThreadDeadline {
  int64_t began = 0;
  std::optional<absl::Duration> timeout;
};
thread_local ThreadDeadline thread_deadline;

}  // namespace

ScopedDeadline::ScopedDeadline(absl::Duration timeout)
    : outer_began_(thread_deadline.began), outer_timeout_(thread_deadline.timeout) {
  if (timeout >= Left().value_or(absl::InfiniteDuration()) && outer_timeout_) return;
  thread_deadline = {internal::Now().nanos(), std::max(timeout, absl::ZeroDuration())};
}

ScopedDeadline::~ScopedDeadline() { thread_deadline = {outer_began_, outer_timeout_}; }

std::optional<absl::Duration> ScopedDeadline::Left() {
  if (!thread_deadline.timeout) return std::nullopt;
  return *thread_deadline.timeout -
         (internal::Now() - internal::Instant::FromNanos(thread_deadline.began));
}

internal::Deadline Registry::Impl::NewDeadline(absl::Duration timeout) {
  if (!thread_deadline.timeout) return {internal::Now(), timeout};
  return {internal::Instant::FromNanos(thread_deadline.began), *thread_deadline.timeout};
}

Registry::Impl::Impl(Options options, const std::shared_ptr<internal::Transport>& transport)
    : options_(std::move(options)),
      mailbox_(std::make_shared<internal::Mailbox>(
          transport, internal::Faults::NeedsLookout(options_, *transport))),
      recorder_(std::make_shared<internal::FlightRecorder>()),
      ledger_(std::make_shared<internal::Ledger>()),
      fence_(options_.contain_faults
                 ? std::make_shared<internal::Fence>(mailbox_->roster().halted())
                 : nullptr),
      backends_(transport->host_backend()),
      gate_(ledger_, mailbox_, backends_, recorder_),
      table_(*ledger_, backends_, options_, transport->rank(), mailbox_->roster().size(), fence_),
      releaser_(table_, options_),
      budget_(*ledger_, table_, releaser_, options_.nvls, transport->rank()),
      recycler_(table_, budget_, options_),
      factory_(table_, budget_, releaser_, options_),
      layouts_(table_, factory_, budget_, releaser_, recycler_, options_, info_),
      further_(table_, factory_, releaser_, mailbox_, options_, info_),
      faults_(gate_, *ledger_, mailbox_, backends_, table_, releaser_, fence_, recorder_, options_),
      admissions_(mailbox_, budget_, options_, info_),
      changes_(*mailbox_, table_, releaser_, layouts_, faults_, admissions_) {
  info_.rank = transport->rank();
  info_.size = transport->size();
}

absl::Status Registry::Impl::NoPlace(std::string_view call) const {
  return absl::FailedPreconditionError(absl::StrCat(
      call, " was called on rank ", info_.rank, ", which has no place in the job; call StandBy"));
}

absl::Status Registry::Impl::Foreign(std::string_view name) {
  return absl::InvalidArgumentError(
      absl::StrCat("\"", name, "\" belongs to another registry; make the call on that one"));
}

absl::StatusOr<GroupStates> Registry::Impl::StatesOf(absl::Span<const Group> groups) const {
  if (groups.empty()) {
    return absl::InvalidArgumentError("no group was given to attach to; name at least one");
  }
  GroupStates states;
  for (const Group& group : groups) {
    if (group.state_ == nullptr) {
      return internal::StaleError("a group handle is empty; get one from a registry");
    }
    COHORT_RETURN_IF_ERROR(group.state_->Usable());
    if (!Owns(group.state_->owner)) return Foreign(group.name());
    states.push_back(group.state_);
  }
  return states;
}

template <typename Handle>
absl::StatusOr<Handle> Registry::Impl::HandleOn(absl::StatusOr<internal::Resources> parts) {
  if (!parts.ok()) return parts.status();
  Handle handle;
  handle.state_ =
      std::make_shared<Attachment::State>(Attachment::State{weak_from_this(), *std::move(parts)});
  return handle;
}

absl::StatusOr<std::shared_ptr<internal::Communicator>> Registry::Impl::CommunicatorOf(
    const GroupState& group, const Deadline& deadline) {
  COHORT_RETURN_IF_ERROR(group.Awake());
  if (auto made = group.shared->communicator()) return made;
  const internal::Instant began = internal::Now();
  auto made = [&]() -> absl::StatusOr<std::shared_ptr<internal::Communicator>> {
    const auto call = gate_.Begin(absl::StrCat("the first use of \"", group.shared->name(), "\""),
                                  deadline, Call::kFirstUse);
    COHORT_RETURN_IF_ERROR(group.Awake());
    COHORT_RETURN_IF_ERROR(call.status());
    return factory_.MakeOnFirstUse(**call, group);
  }();
  faults_.TellOfFirstUse(group.name(), made.status(), began);
  return made;
}

absl::StatusOr<std::optional<int64_t>> Registry::Impl::AgreeOnReplay(const GroupState& group,
                                                                     std::optional<int64_t> size) {
  const Deadline deadline(internal::Now(), group.collective_deadline());
  COHORT_ASSIGN_OR_RETURN(const auto call, gate_.Begin("AgreeOnReplay", deadline, Call::kAside));
  call->StopIf([&] { return group.Usable(); });
  internal::Ballot ballot(info_.rank);
  ballot.Max(size ? "size" : "eager", size.value_or(0));
  const auto rendezvous =
      call->Meet(group.members(), absl::StrCat("replay ", group.namesake, " ", group.name()));
  COHORT_ASSIGN_OR_RETURN(const internal::Ballot all, call->Vote(rendezvous, std::move(ballot)));
  return all.MaxOf("eager") ? std::nullopt : all.MaxOf("size");
}

absl::Status Registry::Impl::CheckNotCutShort(const GroupState& group) {
  const std::shared_ptr<internal::Communicator> communicator = group.shared->communicator();
  if (communicator == nullptr || !group.shared->on_gpu()) return absl::OkStatus();
  const Deadline deadline(internal::Now(), group.collective_deadline());
  COHORT_ASSIGN_OR_RETURN(const auto call, gate_.Begin("Synchronize", deadline, Call::kAside));
  return internal::Annotate(absl::StrCat("the work of \"", group.name(), "\" has ended, but "),
                            call->CheckNotCutShort(*communicator));
}

absl::StatusOr<Attachment> Registry::Impl::Register(internal::Registration::Kind kind,
                                                    absl::Span<const Group> groups, void* buffer,
                                                    size_t bytes, const Site& site) {
  const Deadline deadline = NewDeadline();
  COHORT_ASSIGN_OR_RETURN(const GroupStates states, StatesOf(groups));
  for (const auto& group : states) {
    if (!group->shared->on_gpu()) {
      return absl::FailedPreconditionError(
          absl::StrCat("group \"", group->name(),
                       "\" is on the host backend; register memory with NCCL groups only"));
    }
    COHORT_RETURN_IF_ERROR(CommunicatorOf(*group, deadline).status());
  }
  const bool window = kind == internal::Registration::kWindow;
  const ScopedDeadline rest(deadline.vote() - internal::Now());
  return Perform({window ? "RegisterWindow" : "RegisterBuffer", groups[0].name()}, [&](Call& call) {
    return HandleOn<Attachment>((window ? internal::RegisterWindow : internal::RegisterBuffer)(
        call, budget_, releaser_, states, buffer, bytes, site));
  });
}

absl::Status Registry::Impl::Initialize(Call& call, const LayoutConfig& layout,
                                        const internal::View& over, const Site& site) {
  COHORT_RETURN_IF_ERROR(layouts_.Initialize(call, layout, over, site));
  faults_.Recovered();
  return absl::OkStatus();
}

Registry::Registry(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {
  impl_->table_.set_owner(impl_);
}

const Registry::Info& Registry::info() const { return impl_->info_; }

Registry::Traffic Registry::traffic() const {
  const internal::Mailbox::Traffic spent = impl_->mailbox_->traffic();
  return {spent.rounds, spent.messages, spent.bytes};
}

absl::Status Registry::Initialize(const LayoutConfig& layout, const Site& site) {
  return impl_->Perform({"Initialize"}, [&](Call& call) {
    const internal::View home = impl_->table_.home();
    if (!home.members.Contains(info().rank)) return impl_->NoPlace(call.name());
    return impl_->Initialize(call, layout, home, site);
  });
}

absl::Status Registry::Initialize(const LayoutConfig& layout, const Members& ranks,
                                  const Site& site) {
  return impl_->Perform({"Initialize"}, [&](Call& call) {
    // The caller has chosen who goes on, which is all that a summons asks for.
    internal::Roster& roster = impl_->mailbox_->roster();
    roster.Answer(roster.summoned() + 1);
    return impl_->Initialize(call, layout, {.members = ranks}, site);
  });
}

absl::StatusOr<Report> Registry::Reconfigure(const LayoutConfig& layout, const Site& site) {
  return impl_->Perform({.name = "Reconfigure", .over_all_ranks = true}, [&](Call& call) {
    return impl_->layouts_.Reconfigure(call, layout, site);
  });
}

absl::StatusOr<Group> Registry::NewGroup(absl::Span<const int> members, const GroupSpec& spec,
                                         const Site& site) {
  return impl_->Perform({"NewGroup", spec.name},
                        [&](Call& call) { return impl_->further_.New(call, members, spec, site); });
}

absl::StatusOr<std::vector<Group>> Registry::NewGroups(absl::Span<const GroupRequest> requests,
                                                       const Site& site) {
  return impl_->Perform({"NewGroups"},
                        [&](Call& call) { return impl_->further_.NewMany(call, requests, site); });
}

absl::StatusOr<std::optional<Group>> Registry::Split(const Group& parent, int color, int key,
                                                     const GroupSpec& spec, const Site& site) {
  if (parent.state_ == nullptr) {
    return internal::StaleError("Split was given an empty handle; pass the group to split");
  }
  if (!impl_->Owns(parent.state_->owner)) return Impl::Foreign(parent.name());
  return impl_->Perform({"Split", spec.name}, [&](Call& call) {
    return impl_->further_.Split(call, *parent.state_, color, key, spec, site);
  });
}

absl::StatusOr<Group> Registry::Default(const Site& site) {
  if (auto group = impl_->table_.Default()) return Group(std::move(group));
  return impl_->Perform({.name = "Default", .group = "default", .over_all_ranks = true},
                        [&](Call& call) { return impl_->further_.Default(call, site); });
}

absl::StatusOr<Group> Registry::Borrow(NativeCommunicator communicator,
                                       absl::Span<const int> members, std::string name,
                                       const Site& site) {
  const GroupSpec spec = {.name = std::move(name)};
  return impl_->Perform({"Borrow", spec.name}, [&](Call& call) {
    return impl_->further_.Borrow(call, communicator, members, spec, site);
  });
}

absl::StatusOr<Group> Registry::BorrowInOrder(NativeCommunicator communicator,
                                              absl::Span<const int> members, std::string name,
                                              const Site& site) {
  const GroupSpec spec = {.name = std::move(name), .keep_order = true};
  return impl_->Perform({"Borrow", spec.name}, [&](Call& call) {
    return impl_->further_.Borrow(call, communicator, members, spec, site);
  });
}

absl::StatusOr<Group> Registry::Borrow(ncclComm* communicator, absl::Span<const int> members,
                                       std::string name, const Site& site) {
  return Borrow({Backend::kNccl, reinterpret_cast<intptr_t>(communicator)}, members,
                std::move(name), site);
}

absl::Status Registry::WarmUp() {
  return impl_->Perform({.name = "WarmUp", .over_all_ranks = true}, [&](Call& call) {
    return internal::WarmUp(call, impl_->table_, impl_->factory_, impl_->releaser_);
  });
}

absl::StatusOr<Group> Registry::Find(std::string_view kind_or_name) const {
  return impl_->table_.Find(kind_or_name);
}

absl::StatusOr<Group> Registry::Find(const Members& members) const {
  for (const Group& group : groups()) {
    if (group.members() == members && group.backend() == info().backend) return group;
  }
  return absl::NotFoundError(absl::StrCat("rank ", info().rank, " is in no group of ranks \"",
                                          members.ToString(), "\"; NewGroup makes one"));
}

std::vector<Group> Registry::groups() const {
  std::vector<Group> all;
  for (auto& state : impl_->table_.groups()) all.push_back(Group(std::move(state)));
  return all;
}

absl::StatusOr<Mesh> Registry::mesh() const { return impl_->table_.LiveMesh(); }

std::vector<int> Registry::places() const { return impl_->table_.view().Places(); }

absl::StatusOr<Attachment> Registry::AttachGraph(absl::Span<const Group> groups, CUgraph_st* graph,
                                                 CUgraphExec_st* executable, std::string name,
                                                 const Site& site) {
  COHORT_ASSIGN_OR_RETURN(const GroupStates states, impl_->StatesOf(groups));
  return impl_->Perform({"AttachGraph", groups[0].name()}, [&](Call& call) {
    return impl_->HandleOn<Attachment>(
        internal::AttachGraph(call, states, graph, executable, std::move(name), site));
  });
}

absl::StatusOr<Attachment> Registry::AttachCallback(absl::Span<const Group> groups,
                                                    std::function<absl::Status()> release,
                                                    std::string name, const Site& site) {
  COHORT_ASSIGN_OR_RETURN(const GroupStates states, impl_->StatesOf(groups));
  return impl_->Perform({"AttachCallback", groups[0].name()}, [&](Call& call) {
    return impl_->HandleOn<Attachment>(
        internal::AttachCallback(call, states, std::move(release), std::move(name), site));
  });
}

absl::StatusOr<Attachment> Registry::RegisterBuffer(absl::Span<const Group> groups, void* buffer,
                                                    size_t bytes, const Site& site) {
  return impl_->Register(internal::Registration::kBuffer, groups, buffer, bytes, site);
}

absl::StatusOr<Attachment> Registry::RegisterWindow(absl::Span<const Group> groups, void* buffer,
                                                    size_t bytes, const Site& site) {
  return impl_->Register(internal::Registration::kWindow, groups, buffer, bytes, site);
}

absl::StatusOr<SymmetricBuffer> Registry::AllocateSymmetric(const Group& group, size_t bytes,
                                                            const Site& site) {
  COHORT_ASSIGN_OR_RETURN(const GroupStates states, impl_->StatesOf({group}));
  return impl_->Perform({"AllocateSymmetric", group.name()}, [&](Call& call) {
    return impl_->HandleOn<SymmetricBuffer>(internal::AllocateSymmetric(
        call, impl_->budget_, impl_->releaser_, states[0], bytes, site));
  });
}

absl::StatusOr<Staging> Registry::NewStaging(size_t capacity, const Site& site) {
  return impl_->Perform({"NewStaging"}, [&](Call& call) {
    return impl_->HandleOn<Staging>(
        internal::NewStaging(call, capacity, *impl_->options_.collective_deadline, site));
  });
}

absl::Status Registry::RollCall() {
  return impl_->Perform({.name = "RollCall", .over_all_ranks = true, .kind = Call::kRollCall},
                        [&](Call& call) {
                          absl::Status status = call.TakeCensus(impl_->table_.membership());
                          impl_->table_.PublishView();
                          return status;
                        });
}

absl::StatusOr<Group> Registry::Shrink(const Group& group, const Members& lost, const Site& site) {
  if (group.state_ == nullptr) {
    return internal::StaleError(
        "Shrink was given an empty handle; pass the group that lost a rank");
  }
  if (!impl_->Owns(group.state_->owner)) return Impl::Foreign(group.name());
  return impl_->Perform({"Shrink", group.name()}, [&](Call& call) {
    return impl_->further_.Shrink(call, *group.state_, lost, site);
  });
}

absl::StatusOr<Report> Registry::Suspend(SuspendMode mode, absl::Span<const std::string> names) {
  return impl_->Perform({.name = "Suspend", .over_all_ranks = true}, [&](Call& call) {
    return internal::Suspend(call, impl_->table_, impl_->releaser_, mode, names);
  });
}

absl::Status Registry::Resume() {
  return impl_->Perform({.name = "Resume", .over_all_ranks = true}, [&](Call& call) {
    return internal::Resume(call, impl_->table_, impl_->factory_, impl_->releaser_);
  });
}

Report Registry::Inventory() const {
  Report report;
  report.items = impl_->ledger_->Inventory();
  return report;
}

std::string Registry::Dump() const {
  return impl_->recorder_->Dump(info().rank, impl_->table_.size());
}

std::string Registry::Trace() const { return impl_->recorder_->Trace(info().rank); }

}  // namespace cohort
