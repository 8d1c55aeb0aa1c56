// The registry's lifecycle.
#include <chrono>
#include <future>

#include "pg/c/callbacks.h"
#include "pg/c/handles.h"
#include "topology/config_file.h"
#include "topology/kinds.h"
#include "topology/layout.h"

struct cohort_pending {
  std::shared_future<cohort::Report> report;
};

namespace cohort::internal {
namespace {

static_assert(COHORT_BACKEND_AUTO == static_cast<int>(Backend::kAuto) &&
              COHORT_BACKEND_NCCL == static_cast<int>(Backend::kNccl) &&
              COHORT_BACKEND_HOST == static_cast<int>(Backend::kHost));
static_assert(COHORT_SHARING_ALL == static_cast<int>(Sharing::kAll) &&
              COHORT_SHARING_NONE == static_cast<int>(Sharing::kNone));
static_assert(COHORT_RELEASE_COMMUNICATORS == static_cast<int>(Registry::kReleaseCommunicators));

absl::StatusOr<Options> ToOptions(const cohort_options* given) {
  Options options;
  if (given == nullptr) return options;
  COHORT_ASSIGN_OR_RETURN(const auto from, ReadStruct<cohort_options>(given, "cohort_options"));
  COHORT_RETURN_IF_ERROR(CheckRange(from.backend, COHORT_BACKEND_HOST, "cohort_backend"));
  COHORT_RETURN_IF_ERROR(CheckRange(from.sharing, COHORT_SHARING_NONE, "cohort_sharing"));
  if (!(from.deadline_seconds >= 0 && from.collective_deadline_seconds >= 0)) {
    return absl::InvalidArgumentError("a deadline must be a positive number of seconds");
  }
  COHORT_ASSIGN_OR_RETURN(const auto streams, List(from.streams, from.stream_count, "streams"));
  options.backend = static_cast<Backend>(from.backend);
  options.sharing = static_cast<Sharing>(from.sharing);
  if (from.has_device) options.device = from.device;
  if (from.deadline_seconds > 0) options.deadline = absl::Seconds(from.deadline_seconds);
  if (from.collective_deadline_seconds > 0) {
    options.collective_deadline = absl::Seconds(from.collective_deadline_seconds);
  }
  if (from.on_fault != nullptr) {
    options.on_fault = [call = from.on_fault,
                        context = from.fault_context](const absl::Status& status) {
      const cohort_error fault(status);
      CallBack([&]() -> cohort_error* {
        call(context, &fault);
        return nullptr;
      }).IgnoreError();
    };
  }
  options.watch_streams = !from.no_watch_streams;
  options.streams.assign(streams.begin(), streams.end());
  options.nonblocking = from.nonblocking;
  options.connect = from.connect;
  options.lazy = from.lazy;
  options.keep_idle = from.keep_idle;
  if (from.max_background != 0) options.max_background = from.max_background;
  if (from.nvls_slots != 0) options.nvls.slots = from.nvls_slots;
  options.nvls.reserve = from.nvls_reserve;
  options.nvls.refuse_when_short = from.nvls_refuse_when_short;
  options.nvls.change_environment = from.nvls_change_environment;
  options.nvls.probe = !from.nvls_no_probe;
  options.nvls.domain = Text(from.nvls_domain);
  return options;
}

absl::StatusOr<GroupSpec> ToSpec(const cohort_group_spec* given) {
  GroupSpec spec;
  if (given == nullptr) return spec;
  COHORT_ASSIGN_OR_RETURN(const auto from,
                          ReadStruct<cohort_group_spec>(given, "cohort_group_spec"));
  spec.name = Text(from.name, spec.name.c_str());
  spec.lane = Text(from.lane);
  spec.cpu = from.cpu;
  if (from.min_ctas != 0) spec.options.min_ctas = from.min_ctas;
  if (from.max_ctas != 0) spec.options.max_ctas = from.max_ctas;
  if (from.has_cga_cluster_size) spec.options.cga_cluster_size = from.cga_cluster_size;
  spec.options.net_name = Text(from.net_name);
  spec.options.high_priority_stream = from.high_priority_stream;
  spec.options.sharp = from.sharp;
  spec.options.name = Text(from.communicator_name);
  spec.options.nvls_priority = from.nvls_priority;
  return spec;
}

absl::StatusOr<LayoutConfig> ToLayout(const char* layout) {
  return ParseConfig(Text(layout, "{}"));
}

absl::StatusOr<Members> ToMembers(const int* ranks, size_t count) {
  COHORT_ASSIGN_OR_RETURN(const auto list, List(ranks, count, "ranks"));
  return Members::Of(list);
}

absl::StatusOr<std::vector<Group>> ToGroups(cohort_group* const* groups, size_t count) {
  if (count > 0) COHORT_REQUIRE(groups);
  std::vector<Group> result;
  for (size_t i = 0; i < count; ++i) {
    COHORT_REQUIRE(groups[i]);
    result.push_back(groups[i]->group);
  }
  return result;
}

const Attachment& Base(const cohort_attachment& handle) {
  return *std::visit([](const Attachment& base) { return &base; }, handle.attachment);
}

cohort_error* On(const cohort_registry* registry, absl::FunctionRef<absl::Status(Registry&)> body) {
  return Guard([&] {
    COHORT_REQUIRE(registry);
    return body(*registry->registry);
  });
}

// For calls that give a group. The place for it is checked before anything is made.
cohort_error* ForGroup(const cohort_registry* registry, cohort_group** group,
                       absl::FunctionRef<absl::StatusOr<Group>(Registry&)> make) {
  return On(registry, [&](Registry& self) {
    COHORT_REQUIRE(group);
    return HandOutGroup(make(self), group);
  });
}

cohort_error* ForReport(const cohort_registry* registry, cohort_report** report,
                        absl::FunctionRef<absl::StatusOr<Report>(Registry&)> make) {
  return On(registry, [&](Registry& self) { return HandOutReport(make(self), report); });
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

cohort_error* cohort_warm_up(cohort_registry* registry) {
  return On(registry, [](Registry& self) { return self.WarmUp(); });
}

cohort_error* cohort_layout_group(const char* layout, int world, const char* kind, int rank,
                                  int* members, size_t capacity, size_t* count) {
  return Guard([&] {
    COHORT_REQUIRE(count);
    if (capacity > 0) COHORT_REQUIRE(members);
    COHORT_ASSIGN_OR_RETURN(LayoutConfig config, ToLayout(layout));
    config.world = config.world.value_or(world);
    COHORT_ASSIGN_OR_RETURN(const Layout checked, Layout::Create(std::move(config)));
    const std::optional<std::string> made = checked.Resolve(Text(kind));
    if (!made) {
      return absl::NotFoundError("this layout makes no group of kind \"" + Text(kind) +
                                 "\"; docs/layouts.md lists the kinds");
    }
    const std::vector<int> found = checked.GroupOf(*made, rank).value_or(Members()).ToVector();
    std::copy_n(found.begin(), std::min(found.size(), capacity), members);
    *count = found.size();
    return absl::OkStatus();
  });
}

cohort_error* cohort_layout_lane(const char* kind, char** lane) {
  return Guard([&] {
    const std::string name = Text(kind);
    COHORT_RETURN_IF_ERROR(CheckGroupKey(name));
    return HandOutText(LaneOf(name), lane);
  });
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

cohort_error* cohort_abort(cohort_registry* registry, const char* reason, cohort_report** report) {
  return ForReport(registry, report, [&](Registry& self) {
    return self.Abort(Text(reason, "cohort_abort was called"));
  });
}

cohort_error* cohort_destroy_in_background(cohort_registry* registry, cohort_pending** pending) {
  return On(registry, [&](Registry& self) {
    COHORT_REQUIRE(pending);
    *pending = new cohort_pending{self.DestroyInBackground()};
    return absl::OkStatus();
  });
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
