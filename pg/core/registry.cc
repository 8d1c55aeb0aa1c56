// Registry's methods: they unwrap handles and hand on to lifecycle.h.
#include "pg/registry.h"

#include <exception>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_join.h"
#include "pg/core/errors.h"
#include "pg/core/lifecycle.h"
#include "pg/core/process.h"
#include "pg/core/watchdog.h"

namespace cohort {

using internal::Core;
using internal::GroupState;
using internal::GroupStates;
using internal::Only;

class Registry::Impl {
 public:
  // Joins all threads, so that none calls CUDA while it unloads.
  void StopThreads() {
    if (watchdog) watchdog->Stop();
    internal::JoinAtExit(*core);
  }

  bool Owns(const std::weak_ptr<Core>& other) const { return other.lock() == core; }

  // The groups' states, if all are live groups of this registry.
  absl::StatusOr<GroupStates> StatesOf(absl::Span<const Group> groups) const {
    if (groups.empty())
      return absl::InvalidArgumentError("no group was given to attach to; name at least one");
    GroupStates states;
    for (const Group& group : groups) {
      if (group.state_ == nullptr)
        return internal::StaleError("a group handle is empty; get one from a registry");
      COHORT_RETURN_IF_ERROR(group.state_->Usable());
      if (!Owns(group.state_->core)) return Foreign(group.name());
      states.push_back(group.state_);
    }
    return states;
  }

  static absl::Status Foreign(std::string_view name) {
    return absl::InvalidArgumentError(
        absl::StrCat("\"", name, "\" belongs to another registry; make the call on that one"));
  }

  template <typename Handle>
  absl::StatusOr<Handle> HandleOn(absl::StatusOr<internal::Resources> parts) const {
    if (!parts.ok()) return parts.status();
    Handle handle;
    handle.state_ = std::make_shared<Attachment::State>(Attachment::State{core, *std::move(parts)});
    return handle;
  }

  const std::shared_ptr<Core> core = std::make_shared<Core>();
  const int exceptions_at_start = std::uncaught_exceptions();
  std::optional<internal::Watchdog> watchdog;
  std::optional<internal::ExitHook> exit_hook;
};

absl::StatusOr<std::unique_ptr<Registry>> Registry::Create(std::unique_ptr<Bootstrap> bootstrap,
                                                           Options options) {
  const auto transport =
      std::dynamic_pointer_cast<internal::Transport>(std::shared_ptr(std::move(bootstrap)));
  if (transport == nullptr) {
    return absl::InvalidArgumentError(
        "Create needs a bootstrap from MpiBootstrap or StoreBootstrap");
  }
  std::unique_ptr<Registry> registry(new Registry(std::make_unique<Impl>()));
  Impl& impl = *registry->impl_;
  impl.core->options = std::move(options);
  COHORT_RETURN_IF_ERROR(internal::Start(*impl.core, transport));
  if (impl.core->gpu != nullptr) COHORT_RETURN_IF_ERROR(impl.watchdog.emplace(impl.core).started());
  impl.exit_hook.emplace([&impl] { impl.StopThreads(); });
  return registry;
}

Registry::Registry(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Registry::~Registry() {
  if (internal::ProcessIsExiting() || getpid() != impl_->core->process) {
    // Kept reachable, so that leak checkers do not take it for lost.
    static absl::NoDestructor<std::vector<std::unique_ptr<Impl>>> abandoned;
    abandoned->push_back(std::move(impl_));
    return;
  }
  impl_->exit_hook.reset();
  if (impl_->watchdog) impl_->watchdog->Stop();
  internal::Close(*impl_->core, std::uncaught_exceptions() > impl_->exceptions_at_start);
}

const Registry::Info& Registry::info() const { return impl_->core->info; }

Registry::Traffic Registry::traffic() const { return impl_->core->mailbox->traffic(); }

absl::Status Registry::Initialize(const LayoutConfig& layout, const Site& site) {
  return Initialize(layout, Members::Range(0, info().size), site);
}

absl::Status Registry::Initialize(const LayoutConfig& layout, const Members& ranks,
                                  const Site& site) {
  return internal::Initialize(*impl_->core, layout, ranks, site);
}

absl::StatusOr<Report> Registry::Reconfigure(const LayoutConfig& layout, const Site& site) {
  return internal::Reconfigure(*impl_->core, layout, site);
}

absl::StatusOr<Group> Registry::NewGroup(absl::Span<const int> members, const GroupSpec& spec,
                                         const Site& site) {
  return internal::NewGroup(*impl_->core, members, spec, site);
}

absl::StatusOr<Group> Registry::Default(const Site& site) {
  return internal::DefaultGroup(*impl_->core, site);
}

absl::StatusOr<Group> Registry::Borrow(NativeCommunicator communicator,
                                       absl::Span<const int> members, std::string name,
                                       const Site& site) {
  return internal::Borrow(*impl_->core, communicator, members, std::move(name), site);
}

absl::StatusOr<Group> Registry::Borrow(ncclComm* communicator, absl::Span<const int> members,
                                       std::string name, const Site& site) {
  return Borrow({Backend::kNccl, reinterpret_cast<intptr_t>(communicator)}, members,
                std::move(name), site);
}

absl::Status Registry::WarmUp() { return internal::WarmUp(*impl_->core); }

absl::StatusOr<Group> Registry::Find(std::string_view kind_or_name) const {
  const std::shared_ptr<internal::Scope> scope = LayoutScope(*impl_->core);
  const std::optional<std::string> kind =
      scope ? scope->layout->Resolve(kind_or_name) : std::nullopt;
  const GroupStates all = Only<GroupState>(impl_->core->ledger.Live());
  std::vector<std::string_view> names;
  for (auto group = all.rbegin(); group != all.rend(); ++group) {
    const bool of_layout = (*group)->origin == GroupState::kLayout;
    if (of_layout ? (*group)->name() == kind : (*group)->name() == kind_or_name)
      return Group(*group);
    names.insert(names.begin(), (*group)->name());
  }
  return absl::NotFoundError(
      absl::StrCat("rank ", info().rank, " is in no group \"", kind_or_name, "\"; ",
                   names.empty() ? "it has none, so call Initialize first" : "it has ",
                   absl::StrJoin(names, ", ")));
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
  for (const auto& state : Only<GroupState>(impl_->core->ledger.Live()))
    all.push_back(Group(state));
  return all;
}

absl::StatusOr<Attachment> Registry::AttachGraph(absl::Span<const Group> groups, CUgraph_st* graph,
                                                 CUgraphExec_st* executable, std::string name,
                                                 const Site& site) {
  COHORT_ASSIGN_OR_RETURN(const GroupStates states, impl_->StatesOf(groups));
  return impl_->HandleOn<Attachment>(
      internal::AttachGraph(*impl_->core, states, graph, executable, std::move(name), site));
}

absl::StatusOr<Attachment> Registry::AttachCallback(absl::Span<const Group> groups,
                                                    std::function<absl::Status()> release,
                                                    std::string name, const Site& site) {
  COHORT_ASSIGN_OR_RETURN(const GroupStates states, impl_->StatesOf(groups));
  return impl_->HandleOn<Attachment>(
      internal::AttachCallback(*impl_->core, states, std::move(release), std::move(name), site));
}

absl::StatusOr<Attachment> Registry::RegisterBuffer(absl::Span<const Group> groups, void* buffer,
                                                    size_t bytes, const Site& site) {
  COHORT_ASSIGN_OR_RETURN(const GroupStates states, impl_->StatesOf(groups));
  return impl_->HandleOn<Attachment>(
      internal::RegisterBuffer(*impl_->core, states, buffer, bytes, site));
}

absl::StatusOr<Attachment> Registry::RegisterWindow(absl::Span<const Group> groups, void* buffer,
                                                    size_t bytes, const Site& site) {
  COHORT_ASSIGN_OR_RETURN(const GroupStates states, impl_->StatesOf(groups));
  return impl_->HandleOn<Attachment>(
      internal::RegisterWindow(*impl_->core, states, buffer, bytes, site));
}

absl::StatusOr<SymmetricBuffer> Registry::AllocateSymmetric(const Group& group, size_t bytes,
                                                            const Site& site) {
  COHORT_ASSIGN_OR_RETURN(const GroupStates states, impl_->StatesOf({group}));
  return impl_->HandleOn<SymmetricBuffer>(
      internal::AllocateSymmetric(*impl_->core, states[0], bytes, site));
}

absl::StatusOr<Staging> Registry::NewStaging(size_t capacity, const Site& site) {
  return impl_->HandleOn<Staging>(internal::NewStaging(*impl_->core, capacity, site));
}

Report Registry::Destroy() { return internal::Destroy(*impl_->core); }

std::shared_future<Report> Registry::DestroyInBackground() {
  return internal::DestroyInBackground(*impl_->core);
}

Report Registry::Release(absl::Span<const Group> groups) {
  internal::Resources resources;
  for (const Group& group : groups) {
    if (group.stale()) continue;
    if (!impl_->Owns(group.state_->core)) return internal::Refused(Impl::Foreign(group.name()));
    resources.push_back(group.state_);
  }
  return internal::Release(*impl_->core, resources);
}

Report Registry::Release(const Attachment& attachment) {
  if (attachment.stale()) return {};
  const Attachment::State& state = *attachment.state_;
  if (!impl_->Owns(state.core)) return internal::Refused(Impl::Foreign(state.parts[0]->name()));
  return internal::Release(*impl_->core, state.parts);
}

Report Registry::Abort(std::string_view reason) {
  return internal::Abort(*impl_->core,
                         absl::AbortedError(absl::StrCat("on rank ", info().rank, ", ", reason)));
}

absl::Status Registry::RollCall() { return internal::RollCall(*impl_->core); }

absl::StatusOr<Group> Registry::Shrink(const Group& group, const Members& lost, const Site& site) {
  if (group.state_ == nullptr)
    return internal::StaleError(
        "Shrink was given an empty handle; pass the group that lost a rank");
  if (!impl_->Owns(group.state_->core)) return Impl::Foreign(group.name());
  return internal::Shrink(*impl_->core, *group.state_, lost, site);
}

absl::StatusOr<Report> Registry::Suspend(SuspendMode mode, absl::Span<const std::string> names) {
  return internal::Suspend(*impl_->core, mode, names);
}

absl::Status Registry::Resume() { return internal::Resume(*impl_->core); }

Report Registry::Inventory() const {
  Report report;
  report.items = impl_->core->ledger.Inventory();
  return report;
}

std::string Registry::Dump() const { return impl_->core->recorder->Dump(info().rank, info().size); }

std::string Registry::Trace() const { return impl_->core->recorder->Trace(info().rank); }

}  // namespace cohort
