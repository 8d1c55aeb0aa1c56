#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gpu/device.h"
#include "pg/group.h"
#include "tools/stress/record.h"

namespace cohort::tools::stress {

// A group, and who the layout's full listing says is in it. The registry finds its groups another
// way, in closed form, and expected values never come from it.
struct Subject {
  int size() const { return static_cast<int>(members.size()); }

  Group group;
  std::vector<int> members;  // As places in the layout, ascending.
  int place = 0;             // This rank's.
};

// Runs collectives on known values and compares what arrives. A rank's values depend on the rank,
// the group and the round, so a wrong member, a wrong order and a stale buffer all show. A wrong
// value goes to the recorder and is no error: the other members are still making their calls.
class Checker {
 public:
  using Values = std::vector<int64_t>;

  static constexpr size_t kCount = 64;  // Elements for each member in an ordinary collective.

  // With a device, which must be current, it also serves groups of the NCCL backend. in() and out()
  // hold `capacity` elements each.
  static absl::StatusOr<std::unique_ptr<Checker>> Create(std::shared_ptr<const gpu::Device> device,
                                                         size_t capacity, Recorder& recorder,
                                                         absl::Duration deadline);
  ~Checker();

  // From now on, waits for results but does not compare them.
  void IgnoreValues() { compares_ = false; }

  // Changes all values. All ranks call it alike.
  void NextRound() { ++round_; }

  absl::Status AllReduce(const Subject& subject, size_t count = kCount);
  // In place, in GPU memory of the caller's.
  absl::Status AllReduceAt(const Subject& subject, int64_t* buffer, size_t count);
  absl::Status AllGather(const Subject& subject);
  absl::Status ReduceScatter(const Subject& subject);
  absl::Status Broadcast(const Subject& subject);
  absl::Status Reduce(const Subject& subject);
  absl::Status AllToAll(const Subject& subject);
  absl::Status UnevenAllToAll(const Subject& subject);
  // Sends to the next member and receives from the previous one, in a batch.
  absl::Status Ring(const Subject& subject);
  // Sends down the line of members with single calls, as a pipeline does.
  absl::Status Relay(const Subject& subject);
  absl::Status Barrier(const Subject& subject);

  // The parts that those are made of, for workloads.

  // A member's elements from `first` on.
  Values Of(const Subject& subject, int place, size_t count, size_t first = 0) const;
  Values Sum(const Subject& subject, size_t count, size_t first = 0) const;
  // Each member's elements in turn.
  Values Joined(const Subject& subject, size_t count, size_t first = 0) const;
  // Queues a copy to memory of the subject's backend. At most `capacity` elements between waits.
  absl::Status Put(const Subject& subject, int64_t* to, const Values& values);
  // Waits for the stream and compares.
  absl::Status Expect(const Subject& subject, std::string_view what, const int64_t* at,
                      const Values& expected);
  int64_t* in(const Subject& subject);
  int64_t* out(const Subject& subject) { return in(subject) + capacity_; }
  Stream stream() const { return stream_.get(); }

 private:
  Checker(std::shared_ptr<const gpu::Device> device, size_t capacity, Recorder& recorder,
          absl::Duration deadline);

  absl::Status Wait(const Subject& subject, std::string_view what);
  int Root(const Subject& subject) const { return round_ % subject.size(); }

  const std::shared_ptr<const gpu::Device> device_;
  const size_t capacity_;
  Recorder& recorder_;
  const absl::Duration deadline_;
  bool compares_ = true;
  uint64_t round_ = 0;
  Values host_;
  gpu::Stream stream_;
  gpu::DeviceMemory memory_;
  // Copies to and from pageable memory would block for as long as a collective is stuck.
  int64_t* pinned_ = nullptr;
  size_t queued_ = 0;  // Elements of pinned_ that queued copies read.
};

}  // namespace cohort::tools::stress
