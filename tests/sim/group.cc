// ncclGroupStart and ncclGroupEnd, under which every call that can block runs.
#include <algorithm>
#include <utility>

#include "tests/sim/communicator.h"

namespace cohort::test::model {
namespace {

// What a group holds for one communicator.
struct Batch {
  std::shared_ptr<Communicator> communicator;
  std::vector<Job> jobs = {};
  std::vector<Operation> operations = {};
};

struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  std::vector<Batch> batches;
  std::vector<std::shared_ptr<Communicator>> reclaims;
};

// A plain pointer, so that it still works in the destructors of static objects.
thread_local Group* group = nullptr;

// Runs each on a thread of its own, unless there is only one.
void ForEach(size_t count, const std::function<void(size_t)>& body) {
  const auto run = [&](size_t i) {
    const InsideNccl inside;
    body(i);
  };
  std::vector<std::thread> threads;
  for (size_t i = 1; i < count; ++i) threads.emplace_back(run, i);
  if (count > 0) run(0);
  for (std::thread& thread : threads) thread.join();
}

ncclResult_t Run(const std::vector<Batch>& batches, ncclResult_t fault,
                 float* microseconds = nullptr) {
  std::atomic<ncclResult_t> error = fault;
  std::vector<Node> kernels(batches.size());
  ForEach(batches.size(), [&](size_t i) {
    const Batch& batch = batches[i];
    ncclResult_t result = ncclSuccess;
    for (const Job& job : batch.jobs) result = job(result ? result : fault);
    if (!result && !fault && !batch.operations.empty()) {
      result = Prepare(batch.communicator, batch.operations, kernels[i], microseconds);
    }
    ncclResult_t none = ncclSuccess;
    if (result == ncclSuccess || !error.compare_exchange_strong(none, result)) return;
    for (const Batch& other : batches) {
      if (&other != &batch) other.communicator->Abort();
    }
  });
  SIM_TRY(error.load());
  for (size_t i = 0; i < batches.size(); ++i) {
    std::vector<CUstream> streams;
    for (const Operation& operation : batches[i].operations) {
      if (std::ranges::count(streams, operation.stream) == 0) streams.push_back(operation.stream);
    }
    if (!kernels[i]) continue;
    SIM_TRY(CheckCuda(Launch(batches[i].communicator->device, streams, kernels[i])));
  }
  return ncclSuccess;
}

void RunInBackground(const std::vector<Batch>& batches) {
  std::vector<std::weak_ptr<Communicator>> communicators;
  for (const Batch& batch : batches) {
    batch.communicator->state = ncclInProgress;
    communicators.push_back(batch.communicator);
  }
  const auto background = std::make_shared<Background>(communicators, [batches] {
    const ncclResult_t result = Run(batches, ncclSuccess);
    for (const Batch& batch : batches) batch.communicator->state = result;
  });
  for (const Batch& batch : batches) {
    std::shared_ptr<Background> previous;
    const std::lock_guard lock(batch.communicator->mutex);
    previous = std::exchange(batch.communicator->background, background);
  }
}

ncclResult_t FindBatch(const std::shared_ptr<Communicator>& communicator, Batch*& batch) {
  for (Batch& each : group->batches) {
    if (each.communicator->config.blocking != communicator->config.blocking) {
      return Warn(ncclInvalidArgument,
                  "Blocking and nonblocking communicators are not allowed in the same group.");
    }
    if (each.communicator == communicator) batch = &each;
  }
  if (batch != nullptr) return ncclSuccess;
  batch = &group->batches.emplace_back(Batch{communicator});
  ++communicator->callers;  // Until the group ends.
  return ncclSuccess;
}

}  // namespace

Background::Background(std::vector<std::weak_ptr<Communicator>> communicators,
                       std::function<void()> body)
    : communicators_(std::move(communicators)), thread_(std::move(body)) {}

void Background::Join() {
  const std::lock_guard lock(mutex_);
  if (thread_.joinable()) thread_.join();
}

void Background::AbortIfRunning() {
  for (const auto& each : communicators_) {
    const std::shared_ptr<Communicator> communicator = each.lock();
    if (communicator && communicator->state == ncclInProgress) communicator->Abort();
  }
}

void StartGroup() {
  if (group == nullptr) group = new Group;
  ++group->depth;
}

bool InGroup() { return group != nullptr; }

ncclResult_t Queue(const std::shared_ptr<Communicator>& communicator, Job job) {
  Batch* batch = nullptr;
  SIM_TRY(FindBatch(communicator, batch));
  batch->jobs.push_back(std::move(job));
  return ncclSuccess;
}

ncclResult_t Queue(const std::shared_ptr<Communicator>& communicator, const Operation& operation) {
  Batch* batch = nullptr;
  SIM_TRY(FindBatch(communicator, batch));
  batch->operations.push_back(operation);
  return ncclSuccess;
}

void QueueReclaim(const std::shared_ptr<Communicator>& communicator) {
  group->reclaims.push_back(communicator);
}

ncclResult_t EndGroup(ncclResult_t error, float* microseconds) {
  if (group->error == ncclSuccess) group->error = error;
  if (--group->depth > 0) return error;
  const std::unique_ptr<Group> ended(std::exchange(group, nullptr));
  std::vector<Batch>& batches = ended->batches;
  if (batches.empty() && ended->reclaims.empty()) return ended->error;

  const InsideNccl inside;
  StartRuntime();
  // All ranks launch their kernels in one order, whichever order they called in.
  std::ranges::sort(batches, {}, [](const Batch& batch) { return batch.communicator->key; });
  ncclResult_t result = ncclInProgress;
  if (ended->error || !ended->reclaims.empty() || batches[0].communicator->config.blocking) {
    result = Run(batches, ended->error, microseconds);
  } else {
    RunInBackground(batches);
  }
  for (const Batch& batch : batches) --batch.communicator->callers;
  if (ended->error) {
    for (const auto& communicator : ended->reclaims) communicator->ending = Communicator::kLive;
  } else {
    ForEach(ended->reclaims.size(), [&](size_t i) { ended->reclaims[i]->Reclaim(); });
  }
  return result;
}

extern "C" {

ncclResult_t ncclGroupStart() {
  SIM_TRY(Admit(__func__));
  StartGroup();
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const ncclResult_t fault = Admit(__func__);
  if (!InGroup()) return Warn(ncclInvalidUsage, "ncclGroupEnd: not in a group call.");
  return EndGroup(fault);
}

// As in NCCL, the work is launched after all if the group is an inner one, or is nonblocking.
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* info) {
  const ncclResult_t fault = Admit(__func__);
  if (!InGroup()) return Warn(ncclInvalidUsage, "ncclGroupEnd: not in a group call.");
  return EndGroup(fault, &info->estimatedTime);
}

}  // extern "C"
}  // namespace cohort::test::model
