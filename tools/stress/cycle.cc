#include "tools/stress/cycle.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "topology/plan.h"

namespace cohort::tools::stress {
namespace {

constexpr size_t kMostLeftovers = 16;

// Another layout of the same ranks, with which some communicators persist and some do not.
absl::StatusOr<internal::Layout> OtherLayout(const LayoutConfig& config) {
  LayoutConfig other = {
      .world = config.world, .local_world = config.local_world, .rank_offset = config.rank_offset};
  const int ranks = config.local_world.value_or(*config.world);
  if (config.tp == 1 && ranks % 2 == 0) other.tp = 2;
  return internal::Layout::Create(std::move(other));
}

}  // namespace

Report Leftovers(const Registry& registry, bool spares) {
  Report inventory = registry.Inventory();
  // These wait for peers that are behind. If they stay, the count of MPI communicators shows it.
  std::erase_if(inventory.items, [](const Report::Item& item) {
    return item.kind == "mpi-communicator" && item.outcome == Report::kReleasing;
  });
  for (Report::Item& item : inventory.items) {
    const bool spared = item.outcome == Report::kIdle ||
                        (item.outcome == Report::kHeld && item.name.starts_with("parent:"));
    if (!spares || !spared) item.outcome = Report::kStranded;
  }
  return inventory;
}

Expectation::Expectation(const internal::Layout& layout, int rank, Sharing sharing)
    : config(layout.config()) {
  const auto list = [&](const std::string& name, std::string_view kind) {
    for (std::vector<int>& members : layout.AllGroups(kind)) {
      if (std::ranges::find(members, rank) == members.end()) continue;
      std::ranges::sort(members);
      groups.emplace_back(name, std::move(members));
    }
  };
  for (const std::string& kind : layout.kinds()) list(kind, kind);
  const internal::Plan plan = internal::MakePlan(layout, rank, sharing);
  for (const internal::PlannedGroup& group : plan.groups) {
    if (!plan.communicators[group.communicator].cpu) continue;
    list(group.name, std::string_view(group.name).substr(0, group.name.rfind("-cpu")));
  }
  for (const internal::PlannedCommunicator& communicator : plan.communicators) {
    if (communicator.members.size() > 1 && !communicator.cpu) {
      communicators.push_back(communicator.name);
    }
  }
}

absl::StatusOr<std::unique_ptr<Cycle>> Cycle::Create(const Parts& parts,
                                                     const internal::Layout& layout) {
  const Registry::Info& info = parts.registry.info();
  const Options& options = parts.settings.options;
  const size_t large_count = parts.device != nullptr && info.nvls.ok()
                                 ? size_t{1024} * parts.settings.nvls_kib / sizeof(int64_t)
                                 : 0;
  // Room for the graph's three collectives, and for the copies of the staging workload.
  const size_t capacity = std::max(large_count, Checker::kCount * (info.size + 16));
  COHORT_ASSIGN_OR_RETURN(
      std::unique_ptr<Checker> checker,
      Checker::Create(parts.device, capacity, parts.recorder, options.deadline));
  if (!parts.settings.check_values) checker->IgnoreValues();
  const int place = parts.lockstep.rank();
  COHORT_ASSIGN_OR_RETURN(const internal::Layout other, OtherLayout(layout.config()));
  return std::unique_ptr<Cycle>(new Cycle(parts, Expectation(layout, place, options.sharing),
                                          Expectation(other, place, options.sharing), large_count,
                                          std::move(checker)));
}

Cycle::Cycle(const Parts& parts, Expectation layout, Expectation other, size_t large_count,
             std::unique_ptr<Checker> checker)
    : parts_(parts),
      layout_(std::move(layout)),
      other_(std::move(other)),
      large_count_(large_count),
      checker_(std::move(checker)) {}

Cycle::~Cycle() { FreeRegistered().IgnoreError(); }

absl::Status Cycle::Run(int number) {
  number_ = number;
  const Instant start = Now();
  COHORT_RETURN_IF_ERROR(Phase("initialize", [&] { return Initialize(); }));
  const auto run = [&](const std::string& name) {
    return Phase(name, [&] { return RunWorkload(name); });
  };
  // It must see the groups before anything has used them.
  if (parts_.settings.options.lazy) COHORT_RETURN_IF_ERROR(run("lazy"));
  COHORT_RETURN_IF_ERROR(Phase("use", [&] { return UseGroups(); }));
  if (large_count_ > 0) COHORT_RETURN_IF_ERROR(Phase("nvls", [&] { return UseNvls(); }));
  for (const std::string& name : parts_.workloads) {
    if (name != "lazy") COHORT_RETURN_IF_ERROR(run(name));
  }
  const bool abort = parts_.settings.abort_every > 0 && number % parts_.settings.abort_every == 0;
  // Abort waits for nobody, and a peer may still be in its last collective.
  if (abort) COHORT_RETURN_IF_ERROR(parts_.lockstep.Meet());
  COHORT_RETURN_IF_ERROR(Phase(abort ? "abort" : "destroy", [&] { return Teardown(abort); }));
  parts_.recorder.AddTime("cycle", Now() - start);
  return absl::OkStatus();
}

absl::StatusOr<Instant> Cycle::Resume() {
  Registry& registry = parts_.registry;
  // The rank may have been lost before any layout was made.
  if (registry.groups().empty()) COHORT_RETURN_IF_ERROR(Initialize());
  for (const Group& group : registry.groups()) {
    parts_.recorder.Tick();
    COHORT_RETURN_IF_ERROR(group.Barrier(checker_->stream()));
    COHORT_RETURN_IF_ERROR(group.Synchronize(checker_->stream()));
  }
  const Instant working = Now();
  COHORT_RETURN_IF_ERROR(Teardown(/*abort=*/false));
  return working;
}

absl::Status Cycle::Phase(std::string_view name, absl::FunctionRef<absl::Status()> body) {
  if (parts_.recorder.halted()) return absl::CancelledError("the run has halted");
  parts_.recorder.Enter(name);
  checker_->NextRound();
  const Instant start = Now();
  COHORT_RETURN_IF_ERROR(body());
  parts_.recorder.AddTime(name, Now() - start);
  return absl::OkStatus();
}

absl::Status Cycle::Initialize() {
  parts_.recorder.Tick();
  COHORT_RETURN_IF_ERROR(parts_.registry.Initialize(layout_.config));
  return Adopt(layout_);
}

absl::Status Cycle::Adopt(const Expectation& layout) {
  subjects_.clear();
  const std::vector<int> places = parts_.registry.places();
  for (const auto& [name, members] : layout.groups) {
    COHORT_ASSIGN_OR_RETURN(Group group, parts_.registry.Find(name));
    const int place = std::ranges::find(members, parts_.lockstep.rank()) - members.begin();
    std::vector<int> ranks = members;
    for (int& rank : ranks) rank = places[rank];
    if (group.ranks() != ranks || group.rank() != place) {
      // Collectives on it might overrun their buffers, so the run cannot go on.
      return absl::InternalError(absl::StrCat("group ", name, " has the members ",
                                              absl::StrJoin(group.ranks(), ", "),
                                              ", but the layout says ", absl::StrJoin(ranks, ", "),
                                              "; this is a bug in Cohort, please report it"));
    }
    subjects_.push_back({std::move(group), members, place});
  }
  return absl::OkStatus();
}

const Subject* Cycle::Find(std::string_view name) const {
  for (const Subject& subject : subjects_) {
    if (subject.group.name() == name) return &subject;
  }
  return nullptr;
}

absl::Status Cycle::UseGroups() {
  // These take turns, since they run over the connections that the all-reduce and the all-gather
  // have made. Point-to-point traffic needs new ones, so only the groups that use it get it.
  constexpr std::array kInTurn = {&Checker::ReduceScatter, &Checker::Broadcast, &Checker::Reduce,
                                  &Checker::Barrier};
  Checker& checker = *checker_;
  for (const Subject& subject : subjects_) {
    const std::string& name = subject.group.name();
    COHORT_RETURN_IF_ERROR(checker.AllReduce(subject));
    COHORT_RETURN_IF_ERROR(checker.AllGather(subject));
    COHORT_RETURN_IF_ERROR((checker.*kInTurn[(number_ + name.size()) % kInTurn.size()])(subject));
    const std::vector<MeshAxis>& mesh = layout_.config.mesh;
    if (name == (mesh.empty() ? kPipeline : mesh[0].name))
      COHORT_RETURN_IF_ERROR(checker.Relay(subject));
    if (mesh.empty() ? name == kExpert || name == "etp-ep" : name == mesh.back().name) {
      COHORT_RETURN_IF_ERROR(checker.AllToAll(subject));
    }
  }
  return absl::OkStatus();
}

absl::Status Cycle::UseNvls() {
  const int64_t before = parts_.witness.BindingsMade();
  // Group::nvls() cannot choose them: members in different NVLink domains may disagree on it.
  for (const std::string& name : layout_.communicators) {
    COHORT_RETURN_IF_ERROR(checker_->AllReduce(*Find(name), large_count_));
  }
  const int64_t made = number_ > 1 ? parts_.witness.BindingsMade() - before : 0;
  parts_.recorder.Update([&](Record& record) { record.data_bindings += made; });
  return absl::OkStatus();
}

absl::Status Cycle::UseCommunicators(const Expectation& layout) {
  checker_->NextRound();
  for (const std::string& name : layout.communicators) {
    COHORT_RETURN_IF_ERROR(checker_->AllReduce(*Find(name)));
  }
  return absl::OkStatus();
}

Report Cycle::EndLayout() {
  return parts_.settings.Wants("kept") ? parts_.registry.Recycle() : parts_.registry.Destroy();
}

absl::Status Cycle::Teardown(bool abort) {
  Registry& registry = parts_.registry;
  COHORT_RETURN_IF_ERROR(Audit(abort ? registry.Abort("--abort_every") : EndLayout(), abort));
  ExpectStale(subjects_, "the teardown");
  if (!std::ranges::all_of(attachments_, &Attachment::stale)) {
    parts_.recorder.Wrong("an attachment is still alive after the teardown");
  }
  subjects_.clear();
  attachments_.clear();

  COHORT_RETURN_IF_ERROR(Audit(Leftovers(
      registry, !abort && (parts_.settings.Wants("warm") || parts_.settings.Wants("kept")))));
  parts_.recorder.Tick();
  return FreeRegistered();
}

absl::Status Cycle::Audit(const Report& report, bool aborted) {
  absl::Status cause = report.error;
  if (!aborted) cause.Update(report.forced);
  // What a frozen call holds is stranded too, but the trouble is the call.
  if (!report.clean() && report.elapsed >= parts_.settings.options.deadline) {
    cause.Update(absl::DeadlineExceededError("the teardown did not end by the deadline"));
  }
  if (!cause.ok()) {
    if (report.clean()) return cause;
    return {cause.code(), absl::StrCat(cause.message(), "\n", report.ToString())};
  }
  parts_.recorder.Update([&](Record& record) {
    if (parts_.device != nullptr && report.verified && record.unchecked.empty()) {
      record.unchecked = report.verified->message();
    }
    for (const Report::Item& item : report.items) {
      if (item.kind == "nccl-bootstrap" && !record.gone.empty()) {
        record.creation_cut_short = true;
        continue;
      }
      const bool known = std::ranges::any_of(record.leftovers, [&](const Leftover& leftover) {
        return leftover.kind == item.kind && leftover.name == item.name;
      });
      if (item.outcome == Report::kStranded && !known && record.leftovers.size() < kMostLeftovers) {
        record.leftovers.push_back({item.kind, item.name, item.site, item.detail, item.groups});
      }
    }
  });
  return absl::OkStatus();
}

void Cycle::ExpectStale(const std::vector<Subject>& subjects, std::string_view after) {
  for (const Subject& subject : subjects) {
    if (subject.group.stale()) continue;
    parts_.recorder.Wrong(
        absl::StrCat("the handle on ", subject.group.name(), " is still alive after ", after));
  }
}

}  // namespace cohort::tools::stress
