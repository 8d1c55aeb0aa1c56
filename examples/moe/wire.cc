#include "examples/moe/wire.h"

#include <numeric>

namespace moe {
namespace {

using cohort::Group;
using cohort::kFloat64;
using cohort::Stream;

constexpr size_t kDeviceBytes = 4 << 20;

}  // namespace

absl::StatusOr<Wire> Wire::Create(cohort::Registry& registry) {
  Wire wire;
  if (registry.info().backend == cohort::Backend::kHost) return wire;
  COHORT_ASSIGN_OR_RETURN(wire.device_, cohort::gpu::Device::Open(registry.info().device));
  COHORT_ASSIGN_OR_RETURN(wire.stream_, cohort::gpu::MakeStream(wire.device_));
  COHORT_ASSIGN_OR_RETURN(wire.memory_, cohort::gpu::MakeDeviceMemory(wire.device_, kDeviceBytes));
  COHORT_ASSIGN_OR_RETURN(wire.staging_, registry.NewStaging(kDeviceBytes));
  return wire;
}

Vector Wire::Run(const Group& group, const Vector& in, size_t out_length, Call call) {
  Vector out(out_length);
  if (!status_.ok()) return out;
  status_ =
      device_ == nullptr ? call(in.data(), out.data(), nullptr) : RunOnDevice(group, in, out, call);
  return status_.ok() ? out : Vector(out_length);
}

absl::Status Wire::RunOnDevice(const Group& group, const Vector& in, Vector& out, Call call) {
  using cohort::gpu::Address;
  const size_t in_bytes = in.size() * sizeof(double), out_bytes = out.size() * sizeof(double);
  if (in_bytes + out_bytes > kDeviceBytes) {
    return absl::ResourceExhaustedError("a message outgrew the example's GPU buffer");
  }
  const cohort::gpu::ScopedContext context(*device_);
  std::byte* const device_in = memory_.get();
  std::byte* const device_out = device_in + in_bytes;
  if (!in.empty()) {
    COHORT_RETURN_IF_ERROR(staging_.Copy(device_in, in.data(), in_bytes, stream_.get()));
  }
  COHORT_RETURN_IF_ERROR(call(device_in, device_out, stream_.get()));
  // Not a plain wait for the stream, which would also succeed after an abort.
  COHORT_RETURN_IF_ERROR(group.Synchronize(stream_.get()));
  if (!out.empty()) {
    COHORT_RETURN_IF_ERROR(COHORT_CU(device_->driver(), cuMemcpyAsync, Address(out.data()),
                                     Address(device_out), out_bytes, stream_.get()));
  }
  return COHORT_CU(device_->driver(), cuStreamSynchronize, stream_.get());
}

Vector Wire::Sum(const Group& group, const Vector& in) {
  return Run(group, in, in.size(), [&](const void* from, void* to, Stream stream) {
    return group.AllReduce(from, to, in.size(), kFloat64, cohort::kSum, stream);
  });
}

Vector Wire::AllGather(const Group& group, const Vector& in) {
  return Run(group, in, in.size() * group.size(), [&](const void* from, void* to, Stream stream) {
    return group.AllGather(from, to, in.size(), kFloat64, stream);
  });
}

Vector Wire::ReduceScatter(const Group& group, const Vector& in) {
  const size_t length = in.size() / group.size();
  return Run(group, in, length, [&](const void* from, void* to, Stream stream) {
    return group.ReduceScatter(from, to, length, kFloat64, cohort::kSum, stream);
  });
}

std::vector<Vector> Wire::AllToAll(const Group& group, const std::vector<Vector>& in) {
  Vector mine(in.size());
  for (size_t i = 0; i < in.size(); ++i) mine[i] = static_cast<double>(in[i].size());
  const Vector theirs =
      Run(group, mine, mine.size(), [&](const void* from, void* to, Stream stream) {
        return group.AllToAll(from, to, 1, kFloat64, stream);
      });
  return AllToAll(group, in, {theirs.begin(), theirs.end()});
}

std::vector<Vector> Wire::AllToAll(const Group& group, const std::vector<Vector>& in,
                                   const std::vector<size_t>& lengths) {
  Vector packed;
  std::vector<size_t> in_lengths;
  for (const Vector& piece : in) {
    packed.insert(packed.end(), piece.begin(), piece.end());
    in_lengths.push_back(piece.size());
  }
  const Vector received =
      Run(group, packed, std::reduce(lengths.begin(), lengths.end()),
          [&](const void* from, void* to, Stream stream) {
            return group.AllToAll(from, in_lengths, to, lengths, kFloat64, stream);
          });
  std::vector<Vector> pieces;
  const double* next = received.data();
  for (const size_t length : lengths) {
    pieces.emplace_back(next, next + length);
    next += length;
  }
  return pieces;
}

void Wire::Send(const Group& group, int peer, const Vector& in) {
  Run(group, in, 0, [&](const void* from, void*, Stream stream) {
    return group.Send(from, in.size(), kFloat64, peer, stream);
  });
}

Vector Wire::Receive(const Group& group, int peer, size_t length) {
  return Run(group, {}, length, [&](const void*, void* to, Stream stream) {
    return group.Receive(to, length, kFloat64, peer, stream);
  });
}

}  // namespace moe
