#pragma once

#include <unistd.h>

#include <memory>
#include <string>
#include <vector>

#include "tools/bench/rig.h"

namespace cohort::tools {

// One way to make, use and destroy a layout's groups. All but Start run inside a step of the rig,
// which must outlive the side.
class Side {
 public:
  virtual ~Side() = default;

  // What a job does once, and the benchmark does not time. Takes steps of its own. Unimplemented
  // means that this machine lacks what the side needs.
  virtual absl::Status Start(const std::shared_ptr<Side>& self) = 0;

  virtual absl::Status Create() = 0;
  // One all-reduce on each group of several members, awaited and checked.
  virtual absl::Status Use() = 0;
  virtual absl::Status Destroy() = 0;

  // Undoes Start.
  virtual absl::Status Stop() = 0;

  // The process that holds the groups.
  virtual pid_t pid() const { return getpid(); }
  // A sentence on what it is, once it has started.
  virtual std::string Describe() const = 0;
};

// The buffers and the stream of Use.
class Workload {
 public:
  absl::Status Start(const Rig& rig, size_t groups);
  absl::Status Clear() const;
  // Waits for the stream. Sum i must be that of rank + 1 over members[i].
  absl::Status Check(const std::vector<Members>& members) const;

  const void* in() const { return memory_.get(); }
  void* out(size_t group) const { return memory_.get() + (group + 1) * sizeof(int32_t); }
  Stream stream() const { return stream_.get(); }

 private:
  const Rig* rig_ = nullptr;
  size_t groups_ = 0;
  gpu::DeviceMemory memory_;
  gpu::Stream stream_;
};

class CohortSide : public Side {
 public:
  CohortSide(const Rig& rig, Options options) : rig_(rig), options_(std::move(options)) {}

  absl::Status Start(const std::shared_ptr<Side>& self) override;
  absl::Status Create() override { return registry_->Initialize(rig_.layout.config()); }
  absl::Status Use() override { return Use(/*own_streams=*/false); }
  // With `own_streams`, each group works on its communicator's stream, so that lanes overlap.
  absl::Status Use(bool own_streams);
  absl::Status Destroy() override { return StatusOf(registry_->Destroy()); }
  absl::Status Stop() override;
  std::string Describe() const override;

  Registry& registry() const { return *registry_; }

  // OK if the teardown went in good order.
  static absl::Status StatusOf(const Report& report);

 private:
  const Rig& rig_;
  const Options options_;
  Workload workload_;
  std::unique_ptr<Registry> registry_;
};

enum class RawWay {
  kInTurn,   // A communicator for each group, one call after another.
  kGrouped,  // Cohort's communicators, each phase in one ncclGroupStart and ncclGroupEnd.
  kSingle,   // One communicator of all ranks.
};
std::shared_ptr<Side> NewRawSide(const Rig& rig, RawWay way);

enum class PyTorchWay {
  kNewGroup,
  kAsync,  // The same, but Use lets each group work on its own stream.
  kSplit,  // With device_id and split_group.
};
// Runs in a Python child of each rank, which starts loading PyTorch at once.
std::shared_ptr<Side> NewPyTorchSide(const Rig& rig, PyTorchWay way);

}  // namespace cohort::tools
