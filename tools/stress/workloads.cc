// The optional parts of a cycle, one for each --workload.

#include <algorithm>
#include <array>
#include <future>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "gpu/nccl.h"
#include "tools/stress/cycle.h"

namespace cohort::tools::stress {
namespace {

constexpr size_t kCount = Checker::kCount;

int Communicators(const Registry& registry, Report::Outcome outcome = Report::kHeld) {
  return registry.Inventory().Count("communicator", outcome);
}

}  // namespace

absl::Status Cycle::RunWorkload(std::string_view name) {
  if (name == "lazy") return Lazy();
  if (name == "warm" || name == "kept") return Alternate(name);
  if (name == "collectives") return Collectives();
  if (name == "background") return Background();
  if (name == "reconfigure") return Reconfigure();
  if (name == "suspend") return Suspend();
  if (name == "buffers" || name == "windows") return Register(name == "windows");
  if (name == "symmetric") return Symmetric();
  if (name == "staging") return Stage();
  if (name == "graphs") return Graphs();
  return absl::InternalError(absl::StrCat("there is no workload ", name));
}

absl::Status Cycle::Lazy() {
  if (parts_.settings.Wants("kept")) return UseCommunicators(layout_);  // It may have taken some.
  // Each first use must make one communicator, and nothing else may make any.
  int expected = 0;
  const auto count = [&](std::string_view after) {
    if (const int made = Communicators(parts_.registry); made != expected) {
      parts_.recorder.Wrong(
          absl::StrCat(made, " lazy communicators exist after ", after, ", not ", expected));
    }
  };
  count("Initialize");
  for (const std::string& name : layout_.communicators) {
    COHORT_RETURN_IF_ERROR(checker_->AllReduce(*Find(name)));
    ++expected;
    count(absl::StrCat("the first use of ", name));
  }
  return absl::OkStatus();
}

// Ends the layout, and goes through another and back. A way that spares nothing would pass for
// clean.
absl::Status Cycle::Alternate(std::string_view way) {
  bool spared = false;
  for (const Expectation* layout : {&other_, &layout_}) {
    parts_.recorder.Tick();
    const Report report = EndLayout();
    COHORT_RETURN_IF_ERROR(Audit(report));
    ExpectStale(subjects_, "the teardown");
    spared |= report.Count("communicator", way == "kept" ? Report::kIdle : Report::kHeld) > 0;
    parts_.recorder.Tick();
    COHORT_RETURN_IF_ERROR(parts_.registry.Initialize(layout->config));
    COHORT_RETURN_IF_ERROR(Adopt(*layout));
    COHORT_RETURN_IF_ERROR(UseCommunicators(*layout));
  }
  COHORT_ASSIGN_OR_RETURN(spared, parts_.lockstep.Any(spared));
  if (spared) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("--workload=", way, " left no communicator standing on any rank, so it tested ",
                   "nothing; run it on several ranks, with room for them in memory and slots"));
}

absl::Status Cycle::Collectives() {
  for (const Subject& subject : subjects_) {
    for (const auto check :
         {&Checker::ReduceScatter, &Checker::Broadcast, &Checker::Reduce, &Checker::AllToAll,
          &Checker::UnevenAllToAll, &Checker::Ring, &Checker::Relay, &Checker::Barrier}) {
      COHORT_RETURN_IF_ERROR((*checker_.*check)(subject));
    }
  }
  return absl::OkStatus();
}

absl::Status Cycle::Background() {
  const std::shared_future<Report> report = parts_.settings.Wants("kept")
                                                ? parts_.registry.RecycleInBackground()
                                                : parts_.registry.DestroyInBackground();
  ExpectStale(subjects_, "DestroyInBackground");
  COHORT_RETURN_IF_ERROR(Initialize());
  COHORT_RETURN_IF_ERROR(UseCommunicators(layout_));
  parts_.recorder.Tick();
  Backoff backoff(parts_.recorder, parts_.settings.options.deadline + absl::Seconds(2));
  while (!EndsWithin(report, absl::ZeroDuration())) {
    COHORT_RETURN_IF_ERROR(backoff.Sleep("the background teardown"));
  }
  return Audit(report.get());
}

absl::Status Cycle::Reconfigure() {
  for (const Expectation* layout : {&other_, &layout_}) {
    parts_.recorder.Tick();
    COHORT_ASSIGN_OR_RETURN(const Report report, parts_.registry.Reconfigure(layout->config));
    COHORT_RETURN_IF_ERROR(Audit(report));
    ExpectStale(subjects_, "Reconfigure");
    COHORT_RETURN_IF_ERROR(Adopt(*layout));
    COHORT_RETURN_IF_ERROR(UseCommunicators(*layout));
  }
  return absl::OkStatus();
}

// It runs before the workloads that attach things, which would rule out kReleaseCommunicators.
absl::Status Cycle::Suspend() {
  COHORT_ASSIGN_OR_RETURN(const gpu::Nccl* nccl, gpu::Nccl::Load());
  for (const auto mode : {Registry::kReleaseCommunicators, Registry::kKeepCommunicators}) {
    const bool can_keep = gpu::nccl::kSuspend.In(nccl->version) && !parts_.settings.options.warm;
    if (mode == Registry::kKeepCommunicators && !can_keep) continue;
    parts_.recorder.Tick();
    COHORT_ASSIGN_OR_RETURN(const Report report, parts_.registry.Suspend(mode));
    COHORT_RETURN_IF_ERROR(Audit(report));
    for (const std::string& name : layout_.communicators) {
      const Subject& subject = *Find(name);
      int64_t* const buffer = checker_->in(subject);
      if (subject.group.AllReduce(buffer, buffer, 1, kInt64, kSum, checker_->stream()).ok()) {
        parts_.recorder.Wrong(absl::StrCat(name, " took an all-reduce while it was suspended"));
      }
    }
    parts_.recorder.Tick();
    COHORT_RETURN_IF_ERROR(parts_.registry.Resume());
    COHORT_RETURN_IF_ERROR(UseCommunicators(layout_));
  }
  return absl::OkStatus();
}

const Subject* Cycle::Carrier() const {
  const std::vector<MeshAxis>& mesh = layout_.config.mesh;
  std::vector<std::string_view> kinds = {"tp", "ep", "dp-cp", "pp"};
  if (!mesh.empty()) kinds.clear();
  for (auto axis = mesh.rbegin(); axis != mesh.rend(); ++axis) kinds.emplace_back(axis->name);
  // All groups of a kind have one size, so all ranks pick the same kind.
  for (const std::string_view kind : kinds) {
    if (const Subject* subject = Find(kind); subject != nullptr && subject->size() > 1) {
      return subject;
    }
  }
  return Find(kinds[0]);
}

const Subject* Cycle::NvlsCarrier() const {
  const auto large = std::ranges::find_if(subjects_, [](const Subject& subject) {
    return subject.size() >= kFewestMembersForNvls && subject.group.backend() == Backend::kNccl;
  });
  return large != subjects_.end() ? &*large : Carrier();
}

// The memory is new in each cycle, so a registration that NCCL keeps shows as growth.
absl::Status Cycle::Register(bool window) {
  const Subject* subject = window ? Carrier() : NvlsCarrier();
  if (subject == nullptr) return absl::OkStatus();
  COHORT_ASSIGN_OR_RETURN(const gpu::Nccl* nccl, gpu::Nccl::Load());
  const size_t count = std::max(large_count_, 8 * kCount);
  const size_t bytes = count * sizeof(int64_t);
  void* buffer = nullptr;
  COHORT_RETURN_IF_ERROR(COHORT_NCCL(*nccl, ncclMemAlloc, &buffer, bytes));
  registered_.push_back(buffer);
  Registry& registry = parts_.registry;
  COHORT_ASSIGN_OR_RETURN(Attachment attachment,
                          window ? registry.RegisterWindow({subject->group}, buffer, bytes)
                                 : registry.RegisterBuffer({subject->group}, buffer, bytes));
  attachments_.push_back(std::move(attachment));
  return checker_->AllReduceAt(*subject, static_cast<int64_t*>(buffer), count);
}

absl::Status Cycle::FreeRegistered() {
  if (registered_.empty()) return absl::OkStatus();
  COHORT_ASSIGN_OR_RETURN(const gpu::Nccl* nccl, gpu::Nccl::Load());
  absl::Status status;
  for (void* buffer : std::exchange(registered_, {})) {
    status.Update(COHORT_NCCL(*nccl, ncclMemFree, buffer));
  }
  return status;
}

absl::Status Cycle::Symmetric() {
  const Subject* carrier = Carrier();
  if (carrier == nullptr) return absl::OkStatus();
  const Subject& subject = *carrier;
  Checker& checker = *checker_;
  COHORT_ASSIGN_OR_RETURN(
      const SymmetricBuffer buffer,
      parts_.registry.AllocateSymmetric(subject.group, kCount * sizeof(int64_t)));
  attachments_.push_back(buffer);
  COHORT_ASSIGN_OR_RETURN(const SymmetricBuffer::View view, buffer.view());
  COHORT_RETURN_IF_ERROR(checker.Put(subject, static_cast<int64_t*>(view.local),
                                     checker.Of(subject, subject.place, kCount)));
  COHORT_RETURN_IF_ERROR(checker.Barrier(subject));
  for (int peer = 0; peer < subject.size(); ++peer) {
    COHORT_RETURN_IF_ERROR(checker.Expect(subject, "read of a peer's symmetric memory",
                                          static_cast<int64_t*>(view.peers[peer]),
                                          checker.Of(subject, peer, kCount)));
  }
  return absl::OkStatus();
}

// More copies than the pool holds, from one source that changes at once.
absl::Status Cycle::Stage() {
  constexpr size_t kCopies = 16;
  constexpr size_t kBytes = kCount * sizeof(int64_t);
  const Subject* subject = Carrier();
  if (subject == nullptr) return absl::OkStatus();
  Checker& checker = *checker_;
  COHORT_ASSIGN_OR_RETURN(const Staging staging, parts_.registry.NewStaging(4 * kBytes));
  attachments_.push_back(staging);
  const Checker::Values expected = checker.Of(*subject, subject->place, kCopies * kCount);
  std::array<int64_t, kCount> source = {};
  for (size_t first = 0; first < expected.size(); first += kCount) {
    std::copy_n(expected.begin() + first, kCount, source.begin());
    parts_.recorder.Tick();
    COHORT_RETURN_IF_ERROR(
        staging.Copy(checker.in(*subject) + first, source.data(), kBytes, checker.stream()));
    source.fill(0);
  }
  return checker.Expect(*subject, "staged copy", checker.in(*subject), expected);
}

// Captures one iteration over the tensor, expert and data groups, or a mesh's last, middle and
// first axes. It is replayed twice, with an eager step between, which one member of each group asks
// for.
absl::Status Cycle::Graphs() {
  COHORT_RETURN_IF_ERROR(parts_.registry.WarmUp());
  Checker& checker = *checker_;
  const gpu::Driver& driver = parts_.device->driver();
  const std::vector<MeshAxis>& mesh = layout_.config.mesh;
  const std::array<const Subject*, 3> subjects =
      mesh.empty() ? std::array{Find(kTensor), Find(kExpert), Find(kData)}
                   : std::array{Find(mesh.back().name), Find(mesh[mesh.size() / 2].name),
                                Find(mesh[0].name)};
  const auto iterate = [&]() -> absl::Status {
    for (size_t i = 0; i < subjects.size(); ++i) {
      const Subject& subject = *subjects[i];
      COHORT_RETURN_IF_ERROR(subject.group.AllReduce(checker.in(subject) + i * kCount,
                                                     checker.out(subject) + i * kCount, kCount,
                                                     kInt64, kSum, checker.stream()));
    }
    return absl::OkStatus();
  };
  constexpr std::array kStepIsEager = {false, true, false};
  if (subjects[0] == nullptr) return absl::OkStatus();

  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  absl::Cleanup discard = [&] {
    if (executable != nullptr) driver.cuGraphExecDestroy(executable);
    if (graph != nullptr) driver.cuGraphDestroy(graph);
  };
  parts_.recorder.Tick();
  COHORT_RETURN_IF_ERROR(
      COHORT_CU(driver, cuStreamBeginCapture, checker.stream(), CU_STREAM_CAPTURE_MODE_GLOBAL));
  absl::Status captured = iterate();
  captured.Update(COHORT_CU(driver, cuStreamEndCapture, checker.stream(), &graph));
  COHORT_RETURN_IF_ERROR(captured);
  COHORT_RETURN_IF_ERROR(COHORT_CU(driver, cuGraphInstantiateWithFlags, &executable, graph, 0));
  COHORT_ASSIGN_OR_RETURN(
      const Attachment attachment,
      parts_.registry.AttachGraph({subjects[0]->group, subjects[1]->group, subjects[2]->group},
                                  graph, executable, "iteration"));
  std::move(discard).Cancel();
  attachments_.push_back(attachment);

  for (size_t step = 0; step < kStepIsEager.size(); ++step) {
    const bool eager = kStepIsEager[step];
    const size_t first = step * kCount;
    for (size_t i = 0; i < subjects.size(); ++i) {
      const Subject& subject = *subjects[i];
      std::optional<int64_t> offer = subject.members[subject.place] + 1;
      if (eager && subject.place == number_ % subject.size()) offer.reset();
      parts_.recorder.Tick();
      COHORT_ASSIGN_OR_RETURN(const std::optional<int64_t> size,
                              subject.group.AgreeOnReplay(offer));
      if (parts_.settings.check_values &&
          size.value_or(0) != (eager ? 0 : subject.members.back() + 1)) {
        parts_.recorder.Wrong(absl::StrCat("AgreeOnReplay on ", subject.group.name(), " gave ",
                                           size ? absl::StrCat(*size) : "nothing", " in step ",
                                           step));
      }
      COHORT_RETURN_IF_ERROR(checker.Put(subject, checker.in(subject) + i * kCount,
                                         checker.Of(subject, subject.place, kCount, first)));
    }
    if (attachment.stale()) return absl::AbortedError("the graph was released by an abort");
    COHORT_RETURN_IF_ERROR(eager ? iterate()
                                 : COHORT_CU(driver, cuGraphLaunch, executable, checker.stream()));
    for (size_t i = 0; i < subjects.size(); ++i) {
      const Subject& subject = *subjects[i];
      COHORT_RETURN_IF_ERROR(checker.Expect(subject, eager ? "eager step" : "replayed all-reduce",
                                            checker.out(subject) + i * kCount,
                                            checker.Sum(subject, kCount, first)));
    }
  }
  return absl::OkStatus();
}

}  // namespace cohort::tools::stress
