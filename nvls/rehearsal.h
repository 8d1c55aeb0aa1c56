#pragma once

#include <array>
#include <bit>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <tuple>

#include "gpu/device.h"
#include "gpu/nccl.h"

namespace cohort::nvls {

// One call of NCCL's, as a rehearsal needs to know it.
struct Collective {
  // NCCL can tune the first three to NVLS.
  enum Kind { kAllReduce, kAllGather, kReduceScatter, kOther };

  size_t bytes() const { return count * element_bytes; }

  Kind kind;
  const void* in = nullptr;
  void* out = nullptr;
  size_t count = 0;
  ncclDataType_t type = ncclFloat32;
  ncclRedOp_t op = ncclSum;
  CUstream stream = nullptr;
  size_t element_bytes = 4;
  bool scaled = false;  // A sum with a factor.
};

// Has NCCL tune, connect and bind for a collective without launching it, by ncclGroupSimulateEnd.
// That is how a communicator is warmed up, and how it steers round two faults of NCCL's:
//
//   kHidesFailedBind   A collective whose own bind has failed unseen divides by zero. A rehearsal
//                      does not, and shows the failure: NCCL's estimate of the time changes.
//   kBindsBufferTwice  NCCL binds an all-reduce's input and then its output, without noticing that
//                      they are one registration. A rehearsal binds the input alone first.
//
// A rehearsal is collective, so whether there is one depends only on what NCCL requires to be equal
// on all members. It is for blocking communicators of several members alone: NCCL would launch the
// work of any other. Calls take turns with the communicator's, and need the device current.
class Rehearsal {
 public:
  // Equal on all members.
  struct Settings {
    bool guards_late_bind = false;
    bool guards_buffers = false;
    bool graphs_register = false;   // NCCL registers the buffers of what it captures.
    bool windows_are_fast = false;  // Windows have kernels of their own, which bind no buffer.
  };

  // `word` is four bytes of device memory that may be overwritten. `stream` is never given work.
  Rehearsal(const gpu::Nccl& nccl, std::shared_ptr<const gpu::Device> device, ncclComm_t comm,
            void* word, CUstream stream, Settings settings);

  // Connects and binds all that NCCL would at the first collective of any kind and size.
  absl::Status WarmUp();

  // Tells of memory that is registered with the communicator, until Remove.
  void Add(const void* owner, const void* buffer, size_t bytes, bool window);
  void Remove(const void* owner);

  // Whether the collective needs Before and After around it.
  bool Concerns(const Collective& collective, bool capturing) const {
    if (settings_.guards_late_bind && IsNewSize(collective)) return true;
    return settings_.guards_buffers && collective.kind == Collective::kAllReduce &&
           (capturing || !registered_.empty());
  }
  absl::Status Before(const Collective& collective, bool capturing);
  absl::Status After();

  // Whether an error came from a bind whose failure NCCL hid.
  bool found_hidden_failure() const { return found_hidden_failure_; }
  // Not OK if a second mapping of the caller's memory could not be undone.
  const absl::Status& unmapped() const { return unmapped_; }

 private:
  struct Registered {
    const void* owner;
    const std::byte* buffer;
    size_t bytes;
    bool window;
    bool bound = false;
  };

  // Sizes between two powers of two are rehearsed together, at both ends.
  static int SizeClassOf(const Collective& collective) {
    return std::bit_width(collective.bytes()) % 64;
  }
  bool IsNewSize(const Collective& collective) const {
    return collective.kind != Collective::kOther &&
           (rehearsed_[collective.kind] >> SizeClassOf(collective) & 1) == 0;
  }

  // NCCL's estimate of the time: infinite if it has no algorithm, and negative inside a group that
  // the caller has opened, whose end will launch the work.
  absl::StatusOr<float> Simulate(const Collective& collective) const;
  // The same for memory that is neither registered nor touched.
  absl::StatusOr<float> Estimate(Collective collective) const;
  // Of two estimates for one collective. They differ if the first has hidden a failed bind.
  absl::Status CheckUnchanged(float first, const absl::StatusOr<float>& second);
  absl::Status RehearseSizeClass(Collective::Kind kind, int size_class);
  absl::StatusOr<bool> IsTunedToNvls(const Collective& collective);
  Registered* Holding(const void* buffer, size_t bytes);
  bool HasWindowKernel(const Collective& collective);
  absl::Status BindInput(const Collective& collective);

  const gpu::Nccl& nccl_;
  const std::shared_ptr<const gpu::Device> device_;
  ncclComm_t const comm_;
  void* const word_;
  CUstream const stream_;
  const Settings settings_;
  std::array<uint64_t, Collective::kOther> rehearsed_ = {};  // A bit for each size class.
  std::list<Registered> registered_;
  std::map<std::tuple<size_t, ncclDataType_t, ncclRedOp_t>, bool> tuned_to_nvls_;
  void* captured_ = nullptr;  // A registration that lasts from Before to After.
  bool found_hidden_failure_ = false;
  absl::Status unmapped_;
};

}  // namespace cohort::nvls
