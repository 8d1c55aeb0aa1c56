#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "base/clock.h"
#include "gpu/device.h"

namespace cohort::nvls {

// The members of a group, as an allocation needs them. All members make the same calls in order.
class Peers {
 public:
  virtual ~Peers() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // No wait may last beyond it.
  virtual internal::Instant deadline() const = 0;

  // Runs a step that may block on a worker, with the device current, and waits for it until the
  // deadline or a peer's failure. The step may outlive the wait, so it must own what it touches.
  virtual absl::Status Run(std::function<absl::Status()> step) = 0;

  // Gives all members every member's value, or else the same error: the first one that a member
  // passed, or a timeout.
  virtual absl::StatusOr<std::vector<std::string>> Exchange(absl::StatusOr<std::string> mine) = 0;
};

// One allocation on each member, mapped into all of them and, if asked, bound to a multicast
// object. Its memory is fit for NCCL's registration and windows.
class SymmetricMemory {
 public:
  // Empty: the owner enrols it for release first, and then calls Allocate.
  explicit SymmetricMemory(std::shared_ptr<const gpu::Device> device);
  // Releases without waiting: a step that is still running does so when it ends.
  ~SymmetricMemory();
  SymmetricMemory(const SymmetricMemory&) = delete;
  SymmetricMemory& operator=(const SymmetricMemory&) = delete;

  // Collective; all members get the same verdict. `multicast` must be equal on all. After a
  // failure, Release gives back whatever was made. An object allocates once.
  absl::Status Allocate(Peers& peers, size_t bytes, bool multicast);

  // Local. Waits for any step that is still running, then unbinds, unmaps and frees. Carries on
  // past errors and returns the first. Can be repeated.
  absl::Status Release();

  // These hold from a successful Allocate until Release.
  size_t bytes() const { return bytes_; }  // Rounded up to the allocation granularity.
  const std::vector<void*>& peers() const { return peers_; }  // Each member's memory, by rank.
  void* multicast() const { return multicast_; }  // Null unless asked for by two or more members.

 private:
  class Member;

  const std::shared_ptr<Member> member_;  // Shared with the steps.
  size_t bytes_ = 0;
  std::vector<void*> peers_;
  void* multicast_ = nullptr;
};

}  // namespace cohort::nvls
