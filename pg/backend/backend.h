#pragma once

#include <memory>

#include "absl/functional/function_ref.h"
#include "base/mutex.h"
#include "pg/backend/communicator.h"

namespace cohort::gpu {
class Device;
}
namespace cohort::nvls {
class Account;
struct Probe;
}  // namespace cohort::nvls

namespace cohort::internal {

class Ballot;

// What the multicast budget has decided for a communicator.
struct MulticastPlan {
  bool binds = false;     // In this rank's NVLink domain.
  bool anywhere = false;  // In any member's, which all members see alike.
  bool denied = false;    // It must be made without NVLS.
  int local_members = 1;  // In this rank's NVLink domain.
  bool borrows = false;   // It uses its parent's objects there, and takes no slots for them.
};

// What runs collectives: NCCL on a device, or MPI on the host. The public enum Backend names one.
// The defaults here are those of a backend without a device. Thread-safe.
class CollectiveBackend {
 public:
  enum SlotUse { kCommunicator, kWindows, kBuffer };

  virtual ~CollectiveBackend() = default;

  // One that is yet to be created. With a `parent`, which this backend has made, it is a child.
  virtual std::shared_ptr<Communicator> NewCommunicator(const CommunicatorSpec& spec,
                                                        const MulticastPlan& plan,
                                                        std::shared_ptr<Communicator> parent) = 0;
  // Whether it can make parents and children.
  virtual bool can_split() const { return false; }
  // If so, creation takes unique ids and can be aborted. If not, a member that has entered it stays
  // there until all have.
  virtual bool creates_by_id() const { return false; }
  // Adds the settings that all members of a new communicator must share.
  virtual void AddSettings(Ballot& /*ballot*/) const {}
  // OK if Communicator::Suspend works.
  virtual absl::Status CanSuspend() const { return absl::OkStatus(); }

  // The device, or null.
  virtual std::shared_ptr<const gpu::Device> device() const { return nullptr; }
  // Runs `work` with the device current, and unable to disturb a graph capture.
  virtual absl::Status OnDevice(absl::FunctionRef<absl::Status()> work) const { return work(); }
  // Waits for all the caller's work on the device. Only inside OnDevice.
  virtual absl::Status Quiesce() const { return absl::OkStatus(); }
  // Whether a stream has run all that it was given. Only inside OnDevice.
  virtual absl::StatusOr<bool> StreamDone(Stream /*stream*/) const { return true; }
  // The part of the device's memory that is free, from 0 to 1. Only inside OnDevice.
  virtual absl::StatusOr<double> FreeShare() const { return 1.0; }
  // Whether a CUDA graph is being captured: any that can be known of, or on this stream.
  virtual bool Capturing() const { return false; }
  virtual absl::StatusOr<bool> Capturing(Stream /*stream*/) const { return false; }

  // An operation on a group of one member, which needs no communicator.
  absl::Status RunAlone(const Operation& operation) const;

  // The multicast slots that a use takes at most, with that many members in the NVLink domain.
  virtual int Slots(SlotUse /*use*/, int /*local_members*/) const { return 0; }
  // How a communicator can be made without NVLS: not at all, by its own config, or only while a
  // gpu::ScopedNvlsOff lives.
  enum class Denial { kImpossible, kByConfig, kByEnvironment };
  virtual Denial nvls_denial() const { return Denial::kImpossible; }
  // See nvls::ProbeSlots.
  virtual void ProbeSlots(int /*wanted*/, nvls::Probe& /*probe*/) const {}
  // OK unless the driver's count of multicast objects was asked for and cannot be had.
  virtual absl::Status Verifiable() const { return absl::OkStatus(); }
  // Null unless that count is at hand.
  virtual std::unique_ptr<nvls::Account> NewAccount() const;

 private:
  virtual absl::Status Copy(void* to, const void* from, size_t bytes, Stream stream) const;
  virtual absl::Status BarrierAlone(Stream /*stream*/) const { return absl::OkStatus(); }
};

// A registry's backends. Thread-safe.
class Backends {
 public:
  // `host` is null if the bootstrap has no such backend.
  explicit Backends(std::shared_ptr<CollectiveBackend> host);

  // The GPU's, if the registry has one. Never null.
  std::shared_ptr<CollectiveBackend> primary() const;
  // Null if the registry cannot make such groups.
  std::shared_ptr<CollectiveBackend> Of(Backend backend) const;

  void UseGpu(std::shared_ptr<CollectiveBackend> gpu);
  // Hands over the GPU's backend, whose end can block.
  std::shared_ptr<CollectiveBackend> Drop();

 private:
  const std::shared_ptr<CollectiveBackend> host_;
  const std::shared_ptr<CollectiveBackend> fallback_;
  mutable Mutex mutex_;
  std::shared_ptr<CollectiveBackend> gpu_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace cohort::internal
