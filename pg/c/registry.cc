// The registry's lifecycle.
#include <chrono>
#include <cmath>
#include <future>

#include "pg/c/arguments.h"
#include "pg/c/callbacks.h"

struct cohort_deadline {
  cohort::ScopedDeadline scope;
};

struct cohort_pending {
  std::shared_future<cohort::Report> report;
};

namespace cohort::internal {
namespace {

static_assert(COHORT_RELEASE_COMMUNICATORS == static_cast<int>(Registry::kReleaseCommunicators));

const Attachment& Base(const cohort_attachment& handle) {
  return *std::visit([](const Attachment& base) { return &base; }, handle.attachment);
}

cohort_error* ForPending(
    const cohort_registry* registry, cohort_group* const* groups, size_t group_count,
    cohort_pending** pending,
    absl::FunctionRef<std::shared_future<Report>(Registry&, absl::Span<const Group>)> begin) {
  return On(registry, [&](Registry& self) {
    COHORT_REQUIRE(pending);
    COHORT_ASSIGN_OR_RETURN(const auto list, ToGroups(groups, group_count));
    *pending = new cohort_pending{begin(self, list)};
    return absl::OkStatus();
  });
}

cohort_error* Attach(
    const cohort_registry* registry, cohort_group* const* groups, size_t group_count,
    cohort_attachment** attachment,
    absl::FunctionRef<absl::StatusOr<Attachment>(Registry&, absl::Span<const Group>)> attach) {
  return On(registry, [&](Registry& self) {
    COHORT_ASSIGN_OR_RETURN(const auto list, ToGroups(groups, group_count));
    // First, since an error must not follow once the registry owns the thing.
    auto handle = std::make_unique<cohort_attachment>();
    COHORT_ASSIGN_OR_RETURN(handle->attachment, attach(self, list));
    if (attachment != nullptr) *attachment = handle.release();
    return absl::OkStatus();
  });
}

}  // namespace
}  // namespace cohort::internal

using namespace cohort;            // NOLINT(google-build-using-namespace)
using namespace cohort::internal;  // NOLINT(google-build-using-namespace)

cohort_error* cohort_registry_create(cohort_bootstrap* bootstrap, const cohort_options* options,
                                     cohort_registry** registry) {
  const std::unique_ptr<cohort_bootstrap> owner(bootstrap);
  return Guard([&] {
    COHORT_REQUIRE(bootstrap);
    COHORT_REQUIRE(registry);
    COHORT_ASSIGN_OR_RETURN(Options converted, ToOptions(options));
    auto handle = std::make_unique<cohort_registry>();
    COHORT_ASSIGN_OR_RETURN(handle->registry,
                            Registry::Create(std::move(owner->bootstrap), std::move(converted)));
    handle->no_nvls_reason = handle->registry->info().nvls.message();
    *registry = handle.release();
    return absl::OkStatus();
  });
}

void cohort_registry_free(cohort_registry* registry) { delete registry; }

cohort_error* cohort_deadline_begin(double seconds, cohort_deadline** deadline) {
  return Guard([&] {
    COHORT_REQUIRE(deadline);
    if (std::isnan(seconds)) return absl::InvalidArgumentError("the deadline is not a number");
    *deadline = new cohort_deadline{cohort::ScopedDeadline(absl::Seconds(seconds))};
    return absl::OkStatus();
  });
}

void cohort_deadline_end(cohort_deadline* deadline) { delete deadline; }

bool cohort_deadline_left(double* seconds) {
  const std::optional<absl::Duration> left = cohort::ScopedDeadline::Left();
  if (left && seconds != nullptr) *seconds = absl::ToDoubleSeconds(*left);
  return left.has_value();
}

cohort_error* cohort_registry_info(const cohort_registry* registry, cohort_info* info) {
  return On(registry, [&](Registry& self) {
    const Registry::Info& from = self.info();
    const Registry::Traffic traffic = self.traffic();
    return WriteStruct(
        {.struct_size = 0,
         .rank = from.rank,
         .size = from.size,
         .backend = static_cast<cohort_backend>(from.backend),
         .device = from.device,
         .backend_reason = from.backend_reason.c_str(),
         .device_name = from.device_name.c_str(),
         .nccl_version = from.nccl_version.c_str(),
         .no_nvls_reason = from.nvls.ok() ? nullptr : registry->no_nvls_reason.c_str(),
         .rounds = traffic.rounds,
         .messages = traffic.messages,
         .bytes = traffic.bytes},
        info, "cohort_info");
  });
}

cohort_error* cohort_initialize(cohort_registry* registry, const char* layout, const char* site) {
  return On(registry, [&](Registry& self) {
    COHORT_ASSIGN_OR_RETURN(const LayoutConfig config, ToLayout(layout));
    return self.Initialize(config, SiteOf(site));
  });
}

cohort_error* cohort_initialize_over(cohort_registry* registry, const char* layout,
                                     const int* ranks, size_t rank_count, const char* site) {
  return On(registry, [&](Registry& self) {
    COHORT_ASSIGN_OR_RETURN(const LayoutConfig config, ToLayout(layout));
    COHORT_ASSIGN_OR_RETURN(const Members members, ToMembers(ranks, rank_count));
    return self.Initialize(config, members, SiteOf(site));
  });
}

cohort_error* cohort_reconfigure(cohort_registry* registry, const char* layout, const char* site,
                                 cohort_report** report) {
  return ForReport(registry, report, [&](Registry& self) -> absl::StatusOr<Report> {
    COHORT_ASSIGN_OR_RETURN(const LayoutConfig config, ToLayout(layout));
    return self.Reconfigure(config, SiteOf(site));
  });
}

cohort_error* cohort_new_group(cohort_registry* registry, const int* members, size_t member_count,
                               const cohort_group_spec* spec, const char* site,
                               cohort_group** group) {
  return ForGroup(registry, group, [&](Registry& self) -> absl::StatusOr<Group> {
    COHORT_ASSIGN_OR_RETURN(const auto list, List(members, member_count, "members"));
    COHORT_ASSIGN_OR_RETURN(const GroupSpec converted, ToSpec(spec));
    return self.NewGroup(list, converted, SiteOf(site));
  });
}

cohort_error* cohort_new_groups(cohort_registry* registry,
                                const cohort_group_request* const* requests, size_t request_count,
                                const char* site, cohort_group** groups) {
  return On(registry, [&](Registry& self) {
    if (request_count > 0) COHORT_REQUIRE(requests);
    if (request_count > 0) COHORT_REQUIRE(groups);
    std::vector<GroupRequest> list;
    for (size_t i = 0; i < request_count; ++i) {
      COHORT_ASSIGN_OR_RETURN(
          const auto from, ReadStruct<cohort_group_request>(requests[i], "cohort_group_request"));
      COHORT_ASSIGN_OR_RETURN(const auto members, List(from.members, from.member_count, "members"));
      COHORT_ASSIGN_OR_RETURN(GroupSpec spec, ToSpec(from.spec));
      list.push_back({{members.begin(), members.end()}, std::move(spec)});
    }
    COHORT_ASSIGN_OR_RETURN(const std::vector<Group> made, self.NewGroups(list, SiteOf(site)));
    std::vector<std::unique_ptr<cohort_group>> handles(request_count);
    for (size_t i = 0, next = 0; i < request_count; ++i) {
      if (std::ranges::count(list[i].members, self.info().rank) == 0) continue;
      handles[i] = std::make_unique<cohort_group>(made[next++]);
    }
    for (size_t i = 0; i < request_count; ++i) groups[i] = handles[i].release();
    return absl::OkStatus();
  });
}

cohort_error* cohort_split(cohort_registry* registry, const cohort_group* parent, int color,
                           int key, const cohort_group_spec* spec, const char* site,
                           cohort_group** group) {
  return On(registry, [&](Registry& self) {
    COHORT_REQUIRE(parent);
    COHORT_REQUIRE(group);
    COHORT_ASSIGN_OR_RETURN(const GroupSpec converted, ToSpec(spec));
    COHORT_ASSIGN_OR_RETURN(const std::optional<Group> made,
                            self.Split(parent->group, color, key, converted, SiteOf(site)));
    *group = made ? new cohort_group(*made) : nullptr;
    return absl::OkStatus();
  });
}

cohort_error* cohort_default_group(cohort_registry* registry, const char* site,
                                   cohort_group** group) {
  return ForGroup(registry, group, [&](Registry& self) { return self.Default(SiteOf(site)); });
}

cohort_error* cohort_borrow_nccl(cohort_registry* registry, ncclComm* communicator,
                                 const int* members, size_t member_count, const char* name,
                                 const char* site, cohort_group** group) {
  return ForGroup(registry, group, [&](Registry& self) -> absl::StatusOr<Group> {
    COHORT_ASSIGN_OR_RETURN(const auto list, List(members, member_count, "members"));
    return self.Borrow(communicator, list, Text(name, "borrowed"), SiteOf(site));
  });
}

cohort_error* cohort_borrow_nccl_in_order(cohort_registry* registry, ncclComm* communicator,
                                          const int* members, size_t member_count, const char* name,
                                          const char* site, cohort_group** group) {
  return ForGroup(registry, group, [&](Registry& self) -> absl::StatusOr<Group> {
    COHORT_ASSIGN_OR_RETURN(const auto list, List(members, member_count, "members"));
    return self.BorrowInOrder({Backend::kNccl, reinterpret_cast<intptr_t>(communicator)}, list,
                              Text(name, "borrowed"), SiteOf(site));
  });
}

cohort_error* cohort_warm_up(cohort_registry* registry) {
  return On(registry, [](Registry& self) { return self.WarmUp(); });
}

cohort_error* cohort_find(const cohort_registry* registry, const char* kind_or_name,
                          cohort_group** group) {
  return ForGroup(registry, group, [&](Registry& self) { return self.Find(Text(kind_or_name)); });
}

cohort_error* cohort_find_members(const cohort_registry* registry, const int* members,
                                  size_t member_count, cohort_group** group) {
  return ForGroup(registry, group, [&](Registry& self) -> absl::StatusOr<Group> {
    COHORT_ASSIGN_OR_RETURN(const Members set, ToMembers(members, member_count));
    return self.Find(set);
  });
}

cohort_error* cohort_list_groups(const cohort_registry* registry, cohort_group** groups,
                                 size_t capacity, size_t* count) {
  return On(registry, [&](Registry& self) {
    COHORT_REQUIRE(count);
    if (capacity > 0) COHORT_REQUIRE(groups);
    const std::vector<Group> live = self.groups();
    std::vector<std::unique_ptr<cohort_group>> handles(std::min(live.size(), capacity));
    for (size_t i = 0; i < handles.size(); ++i)
      handles[i] = std::make_unique<cohort_group>(live[i]);
    for (size_t i = 0; i < handles.size(); ++i) groups[i] = handles[i].release();
    *count = live.size();
    return absl::OkStatus();
  });
}

cohort_error* cohort_attach_graph(cohort_registry* registry, cohort_group* const* groups,
                                  size_t group_count, CUgraph_st* graph, CUgraphExec_st* executable,
                                  const char* name, const char* site,
                                  cohort_attachment** attachment) {
  return Attach(registry, groups, group_count, attachment, [&](Registry& self, auto list) {
    return self.AttachGraph(list, graph, executable, Text(name, "graph"), SiteOf(site));
  });
}

cohort_error* cohort_attach_callback(cohort_registry* registry, cohort_group* const* groups,
                                     size_t group_count, cohort_error* (*release)(void* context),
                                     void* context, const char* name, const char* site,
                                     cohort_attachment** attachment) {
  return Attach(registry, groups, group_count, attachment,
                [&](Registry& self, auto list) -> absl::StatusOr<Attachment> {
                  COHORT_REQUIRE(release);
                  return self.AttachCallback(
                      list, [=] { return CallBack([=] { return release(context); }); },
                      Text(name, "callback"), SiteOf(site));
                });
}

cohort_error* cohort_register_buffer(cohort_registry* registry, cohort_group* const* groups,
                                     size_t group_count, void* buffer, size_t bytes,
                                     const char* site, cohort_attachment** attachment) {
  return Attach(registry, groups, group_count, attachment, [&](Registry& self, auto list) {
    return self.RegisterBuffer(list, buffer, bytes, SiteOf(site));
  });
}

cohort_error* cohort_register_window(cohort_registry* registry, cohort_group* const* groups,
                                     size_t group_count, void* buffer, size_t bytes,
                                     const char* site, cohort_attachment** attachment) {
  return Attach(registry, groups, group_count, attachment, [&](Registry& self, auto list) {
    return self.RegisterWindow(list, buffer, bytes, SiteOf(site));
  });
}

cohort_error* cohort_allocate_symmetric(cohort_registry* registry, const cohort_group* group,
                                        size_t bytes, const char* site,
                                        cohort_attachment** buffer) {
  return On(registry, [&](Registry& self) {
    COHORT_REQUIRE(group);
    COHORT_REQUIRE(buffer);
    COHORT_ASSIGN_OR_RETURN(const SymmetricBuffer made,
                            self.AllocateSymmetric(group->group, bytes, SiteOf(site)));
    COHORT_ASSIGN_OR_RETURN(SymmetricBuffer::View view, made.view());
    *buffer = new cohort_attachment{made, std::move(view.peers)};
    return absl::OkStatus();
  });
}

cohort_error* cohort_new_staging(cohort_registry* registry, size_t capacity, const char* site,
                                 cohort_attachment** staging) {
  return On(registry, [&](Registry& self) {
    COHORT_REQUIRE(staging);
    COHORT_ASSIGN_OR_RETURN(const Staging made, self.NewStaging(capacity, SiteOf(site)));
    *staging = new cohort_attachment{made};
    return absl::OkStatus();
  });
}

cohort_error* cohort_symmetric_get_view(const cohort_attachment* buffer,
                                        cohort_symmetric_view* view) {
  return Guard([&] {
    COHORT_REQUIRE(buffer);
    const auto* memory = std::get_if<SymmetricBuffer>(&buffer->attachment);
    if (!memory) return absl::InvalidArgumentError("pass what cohort_allocate_symmetric gave");
    COHORT_ASSIGN_OR_RETURN(const SymmetricBuffer::View from, memory->view());
    return WriteStruct({.struct_size = 0,
                        .local = from.local,
                        .peers = buffer->peers.data(),
                        .peer_count = buffer->peers.size(),
                        .multicast = from.multicast,
                        .bytes = from.bytes},
                       view, "cohort_symmetric_view");
  });
}

cohort_error* cohort_staging_copy(const cohort_attachment* staging, void* destination,
                                  const void* source, size_t bytes, cohort_stream stream) {
  return Guard([&] {
    COHORT_REQUIRE(staging);
    const auto* pool = std::get_if<Staging>(&staging->attachment);
    if (!pool) return absl::InvalidArgumentError("pass what cohort_new_staging gave");
    return pool->Copy(destination, source, bytes, stream);
  });
}

bool cohort_attachment_is_stale(const cohort_attachment* attachment) {
  return attachment == nullptr || Base(*attachment).stale();
}

void cohort_attachment_free(cohort_attachment* attachment) { delete attachment; }

cohort_error* cohort_destroy(cohort_registry* registry, cohort_report** report) {
  return ForReport(registry, report, [](Registry& self) { return self.Destroy(); });
}

cohort_error* cohort_release_groups(cohort_registry* registry, cohort_group* const* groups,
                                    size_t group_count, cohort_report** report) {
  return ForReport(registry, report, [&](Registry& self) -> absl::StatusOr<Report> {
    COHORT_ASSIGN_OR_RETURN(const auto list, ToGroups(groups, group_count));
    return self.Release(list);
  });
}

cohort_error* cohort_release_attachment(cohort_registry* registry,
                                        const cohort_attachment* attachment,
                                        cohort_report** report) {
  return ForReport(registry, report, [&](Registry& self) -> absl::StatusOr<Report> {
    COHORT_REQUIRE(attachment);
    return self.Release(Base(*attachment));
  });
}

cohort_error* cohort_recycle(cohort_registry* registry, cohort_report** report) {
  return ForReport(registry, report, [](Registry& self) { return self.Recycle(); });
}

cohort_error* cohort_recycle_groups(cohort_registry* registry, cohort_group* const* groups,
                                    size_t group_count, cohort_report** report) {
  return ForReport(registry, report, [&](Registry& self) -> absl::StatusOr<Report> {
    COHORT_ASSIGN_OR_RETURN(const auto list, ToGroups(groups, group_count));
    return self.Recycle(list);
  });
}

cohort_error* cohort_abort_groups(cohort_registry* registry, cohort_group* const* groups,
                                  size_t group_count, const char* reason, cohort_report** report) {
  return ForReport(registry, report, [&](Registry& self) -> absl::StatusOr<Report> {
    COHORT_ASSIGN_OR_RETURN(const auto list, ToGroups(groups, group_count));
    return self.AbortGroups(list, Text(reason, "cohort_abort_groups was called"));
  });
}

cohort_error* cohort_abort(cohort_registry* registry, const char* reason, cohort_report** report) {
  return ForReport(registry, report, [&](Registry& self) {
    return self.Abort(Text(reason, "cohort_abort was called"));
  });
}

cohort_error* cohort_destroy_in_background(cohort_registry* registry, cohort_pending** pending) {
  return ForPending(registry, nullptr, 0, pending,
                    [](Registry& self, auto /*none*/) { return self.DestroyInBackground(); });
}

cohort_error* cohort_release_in_background(cohort_registry* registry, cohort_group* const* groups,
                                           size_t group_count, cohort_pending** pending) {
  return ForPending(registry, groups, group_count, pending,
                    [](Registry& self, auto list) { return self.ReleaseInBackground(list); });
}

cohort_error* cohort_recycle_in_background(cohort_registry* registry, cohort_pending** pending) {
  return ForPending(registry, nullptr, 0, pending,
                    [](Registry& self, auto /*none*/) { return self.RecycleInBackground(); });
}

cohort_error* cohort_recycle_groups_in_background(cohort_registry* registry,
                                                  cohort_group* const* groups, size_t group_count,
                                                  cohort_pending** pending) {
  return ForPending(registry, groups, group_count, pending,
                    [](Registry& self, auto list) { return self.RecycleInBackground(list); });
}

bool cohort_pending_is_done(const cohort_pending* pending) {
  return pending == nullptr ||
         pending->report.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

cohort_error* cohort_pending_wait(const cohort_pending* pending, cohort_report** report) {
  return Guard([&] {
    COHORT_REQUIRE(pending);
    return HandOutReport(pending->report.get(), report);
  });
}

void cohort_pending_free(cohort_pending* pending) { delete pending; }

cohort_error* cohort_roll_call(cohort_registry* registry) {
  return On(registry, [](Registry& self) { return self.RollCall(); });
}

cohort_error* cohort_shrink(cohort_registry* registry, const cohort_group* group, const int* lost,
                            size_t lost_count, const char* site, cohort_group** shrunk) {
  return ForGroup(registry, shrunk, [&](Registry& self) -> absl::StatusOr<Group> {
    COHORT_REQUIRE(group);
    COHORT_ASSIGN_OR_RETURN(const Members gone, ToMembers(lost, lost_count));
    return self.Shrink(group->group, gone, SiteOf(site));
  });
}

cohort_error* cohort_suspend(cohort_registry* registry, cohort_suspend_mode mode,
                             const char* const* names, size_t name_count, cohort_report** report) {
  return ForReport(registry, report, [&](Registry& self) -> absl::StatusOr<Report> {
    COHORT_RETURN_IF_ERROR(CheckRange(mode, COHORT_RELEASE_COMMUNICATORS, "cohort_suspend_mode"));
    if (name_count > 0) COHORT_REQUIRE(names);
    std::vector<std::string> list(name_count);
    for (size_t i = 0; i < name_count; ++i) list[i] = Text(names[i]);
    return self.Suspend(static_cast<Registry::SuspendMode>(mode), list);
  });
}

cohort_error* cohort_resume(cohort_registry* registry) {
  return On(registry, [](Registry& self) { return self.Resume(); });
}

cohort_error* cohort_inventory(const cohort_registry* registry, cohort_report** report) {
  return ForReport(registry, report, [](Registry& self) { return self.Inventory(); });
}

cohort_error* cohort_dump(const cohort_registry* registry, char** json) {
  return On(registry, [&](Registry& self) { return HandOutText(self.Dump(), json); });
}

cohort_error* cohort_trace(const cohort_registry* registry, char** json) {
  return On(registry, [&](Registry& self) { return HandOutText(self.Trace(), json); });
}
