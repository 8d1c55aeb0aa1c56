#include "tests/campaign/player.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "pg/mpi.h"
#include "tests/sim/control.h"

namespace cohort::test {
namespace {

// For the player's own driver calls, which faults spare.
struct Own {
  explicit Own(const Rig& rig) : current(*rig.device), driver(rig.device->driver()) {}

  const sim::Shield shield;
  const gpu::ScopedContext current;
  const gpu::Driver& driver;
};

absl::Status TroubleIn(const Report& report) {
  if (!report.forced.ok()) return report.forced;
  if (!report.error.ok() || report.clean()) return report.error;
  return absl::DeadlineExceededError(report.ToString());
}

int Held(const Registry& registry) {
  return std::ranges::count_if(registry.Inventory().items, [](const Report::Item& item) {
    return item.outcome == Report::kHeld && !item.name.starts_with("parent:");
  });
}

// All that end one layout go in good order, or all by force. A release that fails is local.
absl::Status Ended(const Report& report, Outcome& outcome) {
  const bool had_layout = std::ranges::any_of(report.items, [](const Report::Item& item) {
    return item.kind == "group" && item.name == kTensor && item.outcome <= Report::kAborted;
  });
  if (had_layout && (report.clean() || !report.forced.ok())) outcome.peers = "all";
  return TroubleIn(report);
}

int SumOf(const Group& group) {
  int sum = 0;
  for (const int member : group.members().ToVector()) sum += member + 1;
  return sum;
}

}  // namespace

absl::Status Player::Play(const Step& step, Outcome& outcome) {
  if (step.kind == Step::kCreate) {
    outcome.peers = "all";
    COHORT_ASSIGN_OR_RETURN(registry_, outcome.Time([&] {
      return Registry::Create(MpiBootstrap(MPI_COMM_WORLD), options_);
    }));
    return absl::OkStatus();
  }
  Registry& registry = *registry_;
  switch (step.kind) {
    case Step::kInitialize:
    case Step::kNewGroup:
    case Step::kDefault: {
      outcome.peers = "all";
      const int before = Held(registry);
      absl::Status status = outcome.Time([&] { return Make(step, outcome); });
      if (!status.ok() && Held(registry) > before) {
        outcome.violations.push_back("partial: " + registry.Inventory().ToString());
      }
      return status;
    }
    case Step::kReconfigure:
    case Step::kWarmUp:
    case Step::kSuspend:
    case Step::kResume:
      outcome.peers = "all";
      return outcome.Time([&] { return Make(step, outcome); });
    case Step::kReleaseAttachment:
      return TroubleIn(outcome.Time([&] { return registry.Release(attachment_); }));
    case Step::kDestroy:
      return Ended(outcome.Time([&] { return registry.Destroy(); }), outcome);
    case Step::kRecycle:
      return Ended(outcome.Time([&] {
        return step.variant % 2 == 0 ? registry.Recycle() : registry.RecycleInBackground().get();
      }),
                   outcome);
    case Step::kDestroyInBackground:
      return outcome.Time([&] {
        const std::shared_future<Report> report = registry.DestroyInBackground();
        return step.variant % 2 == 0 ? Ended(report.get(), outcome) : absl::OkStatus();
      });
    case Step::kAbort: {
      Report report = outcome.Time([&] { return registry.Abort(); });
      report.forced = absl::OkStatus();
      if ((step.dropped >> rig_.rank & 1) != 0 &&
          report.error.message().starts_with("releasing callback")) {
        report.error = absl::OkStatus();
      }
      return TroubleIn(report);
    }
    default:
      COHORT_ASSIGN_OR_RETURN(const Group group, registry.Find(step.group));
      return PlayOn(group, step, outcome);
  }
}

absl::Status Player::Make(const Step& step, Outcome& outcome) {
  const std::vector<int> ranks = RanksOf(step.ranks);
  switch (step.kind) {
    case Step::kInitialize:
      return registry_->Initialize(step.layout, *Members::Of(ranks));
    case Step::kNewGroup:
      return registry_->NewGroup(ranks, {step.group, step.variant % 2 == 0 ? "model" : ""})
          .status();
    case Step::kDefault:
      return registry_->Default().status();
    case Step::kReconfigure:
      return registry_->Reconfigure(step.layout).status();
    case Step::kWarmUp:
      return registry_->WarmUp();
    case Step::kResume:
      return registry_->Resume();
    default:
      const auto mode =
          step.variant == 1 ? Registry::kKeepCommunicators : Registry::kReleaseCommunicators;
      COHORT_ASSIGN_OR_RETURN(const Report report, registry_->Suspend(mode));
      if (!report.clean()) outcome.peers.clear();
      return TroubleIn(report);
  }
}

absl::Status Player::PlayOn(const Group& group, const Step& step, Outcome& outcome) {
  Registry& registry = *registry_;
  switch (step.kind) {
    case Step::kCollective:
      return Communicate(group, step.variant, outcome);
    case Step::kGraph:
      return AttachGraph(group, outcome);
    case Step::kCallback: {
      COHORT_RETURN_IF_ERROR(Barrier(group, outcome));  // A callback cannot make a lazy group.
      const auto release = [group, owed = callbacks_owed_, stream = rig_.stream.get(),
                            uses_group = step.variant % 2 == 0] {
        --*owed;
        return uses_group ? group.Barrier(stream) : absl::OkStatus();
      };
      COHORT_RETURN_IF_ERROR(
          Keep(outcome.Time([&] { return registry.AttachCallback({group}, release); })));
      ++*callbacks_owed_;
      return absl::OkStatus();
    }
    case Step::kBuffer:
      return Keep(outcome.Time(
          [&] { return registry.RegisterBuffer({group}, rig_.in.get(), Rig::kBytes); }));
    case Step::kSymmetric: {
      outcome.peers = group.members().ToString();
      COHORT_ASSIGN_OR_RETURN(
          symmetric_, outcome.Time([&] { return registry.AllocateSymmetric(group, 4096); }));
      return Keep(symmetric_);
    }
    case Step::kWindow: {
      outcome.peers = group.members().ToString();
      COHORT_ASSIGN_OR_RETURN(const SymmetricBuffer::View view, symmetric_.view());
      return Keep(
          outcome.Time([&] { return registry.RegisterWindow({group}, view.local, view.bytes); }));
    }
    case Step::kStaging: {
      COHORT_ASSIGN_OR_RETURN(const Staging staging,
                              outcome.Time([&] { return registry.NewStaging(4096); }));
      const std::vector<char> data(6000, 7);
      COHORT_RETURN_IF_ERROR(outcome.Time(
          [&] { return staging.Copy(rig_.out.get(), data.data(), data.size(), rig_.stream.get()); },
          /*is_collective=*/true));
      Expect(7, outcome);
      return Keep(staging);
    }
    case Step::kRecycleGroup:
      return TroubleIn(outcome.Time([&] { return registry.Recycle({group}); }));
    case Step::kShrink: {
      const Members lost = *Members::Of(RanksOf(AllOf(rig_.size) & ~step.ranks));
      outcome.peers = group.members().ToString();
      return outcome.Time([&] { return registry.Shrink(group, lost); }).status();
    }
    default:
      return TroubleIn(outcome.Time([&] { return registry.Release({group}); }));
  }
}

absl::Status Player::Communicate(const Group& group, int variant, Outcome& outcome) {
  constexpr size_t kCount = 16;
  std::byte* const in = rig_.in.get();
  std::byte* const out = rig_.out.get();
  const Stream stream = rig_.stream.get();
  const int size = group.size();
  int expected = group.members()[0] + 1;
  Fill(rig_.rank + 1);
  const auto call = [&] {
    switch (variant % 6) {
      case 1:
        return group.AllGather(in, out, kCount, kUint64, stream);
      case 2:
        return group.AllToAll(in, out, kCount, kUint64, stream);
      case 3:
        expected = group.previous() + 1;
        return group.Batch(
            {{Transfer::kSend, in, kCount, kUint64, (group.rank() + 1) % size},
             {Transfer::kReceive, out, kCount, kUint64, (group.rank() + size - 1) % size}},
            stream);
      default:
        expected = SumOf(group);
        return group.AllReduce(in, out, variant % 6 == 4 ? Rig::kBytes / 8 : kCount, kUint64, kSum,
                               stream);
    }
  };
  COHORT_RETURN_IF_ERROR(outcome.Time(call, /*is_collective=*/true));
  COHORT_RETURN_IF_ERROR(Barrier(group, outcome));
  Expect(expected, outcome);
  return absl::OkStatus();
}

absl::Status Player::AttachGraph(const Group& group, Outcome& outcome) {
  const Stream stream = rig_.stream.get();
  COHORT_RETURN_IF_ERROR(Barrier(group, outcome));  // Connects it.
  Fill(rig_.rank + 1);
  Own(rig_).driver.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  absl::Status status = outcome.Time(
      [&] { return group.AllReduce(rig_.in.get(), rig_.out.get(), 16, kUint64, kSum, stream); },
      /*is_collective=*/true);
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  {
    const Own own(rig_);
    status.Update(COHORT_CU(own.driver, cuStreamEndCapture, stream, &graph));
    if (status.ok()) {
      status = COHORT_CU(own.driver, cuGraphInstantiateWithFlags, &executable, graph, 0);
    }
    // Before it is attached, as from then on an Abort may free it.
    if (status.ok()) status = COHORT_CU(own.driver, cuGraphLaunch, executable, stream);
  }
  if (status.ok()) {
    status = Keep(outcome.Time([&] { return registry_->AttachGraph({group}, graph, executable); }));
  }
  if (!status.ok()) {
    if (executable != nullptr) Own(rig_).driver.cuGraphExecDestroy(executable);
    if (graph != nullptr) Own(rig_).driver.cuGraphDestroy(graph);
    return status;
  }
  COHORT_RETURN_IF_ERROR(Barrier(group, outcome));
  Expect(SumOf(group), outcome);
  return absl::OkStatus();
}

absl::Status Player::Barrier(const Group& group, Outcome& outcome) const {
  return outcome.Time([&] { return group.Barrier(rig_.stream.get()); }, /*is_collective=*/true);
}

absl::Status Player::Keep(const absl::StatusOr<Attachment>& attachment) {
  if (attachment.ok()) attachment_ = *attachment;
  return attachment.status();
}

void Player::Fill(int in) const {
  const Own own(rig_);
  own.driver.cuMemsetD8Async(gpu::Address(rig_.in.get()), in, 4096, rig_.stream.get());
  own.driver.cuMemsetD8Async(gpu::Address(rig_.out.get()), 0, 4096, rig_.stream.get());
}

void Player::Expect(int byte, Outcome& outcome) const {
  const Own own(rig_);
  uint8_t found = 0;
  own.driver.cuMemcpyAsync(gpu::Address(&found), gpu::Address(rig_.out.get()), 1,
                           rig_.stream.get());
  own.driver.cuStreamSynchronize(rig_.stream.get());
  if (found != byte) outcome.violations.push_back(absl::StrCat("wrong: ", found, ", not ", byte));
}

}  // namespace cohort::test
