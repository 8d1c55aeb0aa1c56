#include "nvls/rehearsal.h"

#include <algorithm>
#include <limits>

#include "absl/cleanup/cleanup.h"
#include "nvls/holdings.h"

namespace cohort::nvls {
namespace {

constexpr size_t kPageBytes = 4096;  // NCCL rounds a registration to these.
// NCCL chooses no new algorithm beyond 16 GiB.
constexpr int kLargestSizeClass = 34;

}  // namespace

Rehearsal::Rehearsal(const gpu::Nccl& nccl, std::shared_ptr<const gpu::Device> device,
                     ncclComm_t comm, void* word, CUstream stream, Settings settings)
    : nccl_(nccl),
      device_(std::move(device)),
      comm_(comm),
      word_(word),
      stream_(stream),
      settings_(settings) {}

absl::StatusOr<float> Rehearsal::Simulate(const Collective& o) const {
  COHORT_RETURN_IF_ERROR(COHORT_NCCL(nccl_, ncclGroupStart));
  absl::Status status =
      o.kind == Collective::kAllReduce
          ? COHORT_NCCL(nccl_, ncclAllReduce, o.in, o.out, o.count, o.type, o.op, comm_, o.stream)
      : o.kind == Collective::kAllGather
          ? COHORT_NCCL(nccl_, ncclAllGather, o.in, o.out, o.count, o.type, comm_, o.stream)
          : COHORT_NCCL(nccl_, ncclReduceScatter, o.in, o.out, o.count, o.type, o.op, comm_,
                        o.stream);
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  status.Update(COHORT_NCCL(nccl_, ncclGroupSimulateEnd, &info));
  if (gpu::NcclCode(status) == ncclInvalidUsage) return std::numeric_limits<float>::infinity();
  COHORT_RETURN_IF_ERROR(status);
  return info.estimatedTime;
}

absl::StatusOr<float> Rehearsal::Estimate(Collective collective) const {
  collective.in = collective.out = word_;
  collective.stream = stream_;
  return Simulate(collective);
}

absl::Status Rehearsal::CheckUnchanged(float first, const absl::StatusOr<float>& second) {
  if (!second.ok() || *second == first) return second.status();
  found_hidden_failure_ = true;
  return absl::InternalError("NCCL gave up NVLS on this rank without a word to its peers");
}

absl::Status Rehearsal::RehearseSizeClass(Collective::Kind kind, int size_class) {
  for (const int power : {size_class - 1, size_class}) {
    // NVLS can do a sum of floats wherever it can do anything.
    const Collective sum = {.kind = kind,
                            .count = size_t{1} << std::clamp(power - 2, 0, kLargestSizeClass),
                            .type = ncclFloat32,
                            .op = ncclSum};
    COHORT_ASSIGN_OR_RETURN(const float first, Estimate(sum));
    if (settings_.guards_late_bind) COHORT_RETURN_IF_ERROR(CheckUnchanged(first, Estimate(sum)));
  }
  rehearsed_[kind] |= uint64_t{1} << size_class;
  return absl::OkStatus();
}

absl::Status Rehearsal::WarmUp() {
  for (const auto kind :
       {Collective::kAllReduce, Collective::kAllGather, Collective::kReduceScatter}) {
    for (int size_class = 0; size_class <= kLargestSizeClass; ++size_class) {
      if (rehearsed_[kind] >> size_class & 1) continue;
      COHORT_RETURN_IF_ERROR(RehearseSizeClass(kind, size_class));
    }
  }
  return absl::OkStatus();
}

void Rehearsal::Add(const void* owner, const void* buffer, size_t bytes, bool window) {
  registered_.push_back({owner, static_cast<const std::byte*>(buffer), bytes, window});
}

void Rehearsal::Remove(const void* owner) {
  registered_.remove_if([owner](const Registered& one) { return one.owner == owner; });
}

Rehearsal::Registered* Rehearsal::Holding(const void* buffer, size_t bytes) {
  const auto found = std::ranges::find_if(registered_, [&](const Registered& one) {
    const size_t offset = gpu::Address(buffer) - gpu::Address(one.buffer);
    return offset < one.bytes && bytes <= one.bytes - offset;
  });
  return found == registered_.end() ? nullptr : &*found;
}

bool Rehearsal::HasWindowKernel(const Collective& o) {
  const auto in_window = [&](const void* buffer) {
    return std::ranges::any_of(registered_, [&](const Registered& one) {
      return one.window && gpu::Address(buffer) - gpu::Address(one.buffer) < one.bytes;
    });
  };
  return settings_.windows_are_fast && o.op == ncclSum && !o.scaled && o.type >= ncclFloat16 &&
         o.type != ncclFloat64 && in_window(o.in) && in_window(o.out);
}

// NVLS cannot multiply, and nothing else makes NCCL's estimate depend on the reduction.
absl::StatusOr<bool> Rehearsal::IsTunedToNvls(const Collective& collective) {
  Collective product = collective;
  product.op = ncclProd;
  COHORT_ASSIGN_OR_RETURN(const float with_nvls, Estimate(collective));
  COHORT_ASSIGN_OR_RETURN(const float without, Estimate(product));
  return tuned_to_nvls_[{collective.count, collective.type, collective.op}] = with_nvls != without;
}

// The rehearsal's output is a second mapping of the input, registered from a page too early. NCCL
// binds the input, and then finds that output unfit, so it takes neither memory nor a slot.
absl::Status Rehearsal::BindInput(const Collective& collective) {
  const size_t bytes = collective.bytes();
  Collective rehearsed = collective;
  rehearsed.stream = stream_;
  rehearsed.out = const_cast<void*>(collective.in);
  // NCCL binds only memory that can be mapped again. The members that have such memory wait for
  // this one all the same.
  if (!AllocationAt(*device_, collective.in)) return Simulate(rehearsed).status();

  Holdings held(device_);
  const absl::Cleanup unmap = [&] { unmapped_.Update(held.Release()); };
  COHORT_ASSIGN_OR_RETURN(const Holdings::Mirror mirror, held.MapAgain(collective.in, bytes));
  rehearsed.out = mirror.same;
  std::byte* const start = mirror.allocation - kPageBytes;
  void* handle = nullptr;
  COHORT_RETURN_IF_ERROR(
      COHORT_NCCL(nccl_, ncclCommRegister, comm_, start, mirror.same + bytes - start, &handle));
  absl::Status status = Simulate(rehearsed).status();
  status.Update(COHORT_NCCL(nccl_, ncclCommDeregister, comm_, handle));
  return status;
}

absl::Status Rehearsal::Before(const Collective& collective, bool capturing) {
  const size_t bytes = collective.bytes();
  const bool new_size = settings_.guards_late_bind && IsNewSize(collective);
  const bool for_graph = capturing && settings_.graphs_register;
  Registered* const input = Holding(collective.in, bytes);
  const auto known = tuned_to_nvls_.find({collective.count, collective.type, collective.op});
  const bool may_bind =
      settings_.guards_buffers && collective.kind == Collective::kAllReduce && bytes > 0 &&
      (for_graph || (input != nullptr && !input->bound && Holding(collective.out, bytes))) &&
      (known == tuned_to_nvls_.end() || known->second) && !HasWindowKernel(collective);
  if (!new_size && !may_bind) return absl::OkStatus();

  const gpu::ScopedRelaxedCapture relaxed(*device_);
  // The first rehearsal is one that does no harm if the caller's own group launches it.
  const Collective smallest = {.kind = Collective::kAllReduce,
                               .in = word_,
                               .out = word_,
                               .count = 1,
                               .type = ncclUint32,
                               .op = ncclMax,
                               .stream = collective.stream};
  COHORT_ASSIGN_OR_RETURN(const float time, Simulate(smallest));
  if (time < 0) return absl::OkStatus();
  if (new_size) {
    COHORT_RETURN_IF_ERROR(CheckUnchanged(time, Simulate(smallest)));
    COHORT_RETURN_IF_ERROR(RehearseSizeClass(collective.kind, SizeClassOf(collective)));
  }
  if (!may_bind) return absl::OkStatus();
  COHORT_ASSIGN_OR_RETURN(const bool tuned, IsTunedToNvls(collective));
  if (!tuned) return absl::OkStatus();
  if (for_graph) {
    // The registration that the capture is about to make, and then to hold by itself.
    const Allocation whole =
        AllocationAt(*device_, collective.in)
            .value_or(Allocation{static_cast<std::byte*>(const_cast<void*>(collective.in)), bytes});
    COHORT_RETURN_IF_ERROR(
        COHORT_NCCL(nccl_, ncclCommRegister, comm_, whole.start, whole.bytes, &captured_));
  } else {
    input->bound = true;
  }
  return BindInput(collective);
}

absl::Status Rehearsal::After() {
  if (captured_ == nullptr) return absl::OkStatus();
  const gpu::ScopedRelaxedCapture relaxed(*device_);
  return COHORT_NCCL(nccl_, ncclCommDeregister, comm_, std::exchange(captured_, nullptr));
}

}  // namespace cohort::nvls
