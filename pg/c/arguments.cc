#include "pg/c/arguments.h"

#include "absl/strings/ascii.h"
#include "pg/c/callbacks.h"
#include "topology/config/settings.h"
#include "topology/config_file.h"

namespace cohort::internal {

static_assert(COHORT_BACKEND_AUTO == static_cast<int>(Backend::kAuto) &&
              COHORT_BACKEND_NCCL == static_cast<int>(Backend::kNccl) &&
              COHORT_BACKEND_HOST == static_cast<int>(Backend::kHost));
static_assert(COHORT_SHARING_ALL == static_cast<int>(Sharing::kAll) &&
              COHORT_SHARING_NONE == static_cast<int>(Sharing::kNone));

namespace {

std::function<void(const Event&)> EventHook(const cohort_options& from) {
  return [call = from.on_event, context = from.fault_context,
          no_calls = from.no_call_events](const Event& event) {
    if (no_calls && absl::ascii_isupper(event.name[0])) return;
    const cohort_error cause(event.cause);
    const std::vector<int> ranks = event.ranks.ToVector();
    const cohort_event told = {
        .struct_size = sizeof told,
        .unix_seconds = absl::ToDoubleSeconds(event.time - absl::UnixEpoch()),
        .name = event.name.c_str(),
        .group = event.group.c_str(),
        .ranks = ranks.data(),
        .rank_count = ranks.size(),
        .cause = event.cause.ok() ? nullptr : &cause,
        .elapsed_seconds = absl::ToDoubleSeconds(event.elapsed)};
    CallBack([&]() -> cohort_error* {
      call(context, &told);
      return nullptr;
    }).IgnoreError();
  };
}

}  // namespace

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
  if (from.before_abort != nullptr) {
    options.before_abort = [call = from.before_abort, context = from.fault_context](
                               const absl::Status& status, absl::Span<const Group> groups) {
      const cohort_error cause(status);
      const std::vector<cohort_group> handles(groups.begin(), groups.end());
      std::vector<const cohort_group*> list(handles.size());
      for (size_t i = 0; i < handles.size(); ++i) list[i] = &handles[i];
      CallBack([&]() -> cohort_error* {
        call(context, &cause, list.data(), list.size());
        return nullptr;
      }).IgnoreError();
    };
  }
  if (from.on_event != nullptr) options.on_event = EventHook(from);
  options.warm = from.warm;
  options.contain_faults = from.contain_faults;
  options.watch_ranks = from.watch_ranks;
  options.spares = from.spares;
  options.secret = Text(from.secret);
  options.dump_folder = Text(from.dump_folder);
  options.nvls.verify = from.nvls_verify;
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
  spec.deferred = from.deferred;
  spec.keep_order = from.keep_order;
  if (from.min_ctas != 0) spec.options.min_ctas = from.min_ctas;
  if (from.max_ctas != 0) spec.options.max_ctas = from.max_ctas;
  if (from.has_cga_cluster_size) spec.options.cga_cluster_size = from.cga_cluster_size;
  spec.options.net_name = Text(from.net_name);
  spec.options.high_priority_stream = from.high_priority_stream;
  spec.options.sharp = from.sharp;
  spec.options.name = Text(from.communicator_name);
  spec.options.nvls_priority = from.nvls_priority;
  if (from.options != nullptr)
    COHORT_RETURN_IF_ERROR(ParseGroupOptions(from.options, spec.options));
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

cohort_error* On(const cohort_registry* registry, absl::FunctionRef<absl::Status(Registry&)> body) {
  return Guard([&] {
    COHORT_REQUIRE(registry);
    return body(*registry->registry);
  });
}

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

}  // namespace cohort::internal
