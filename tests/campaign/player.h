#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "gpu/device.h"
#include "pg/registry.h"
#include "tests/campaign/scenario.h"

namespace cohort::test {

// What a rank keeps from one scenario to the next.
struct Rig {
  static constexpr size_t kBytes = 1 << 20;  // Enough for an all-reduce to use NVLS.

  int rank = 0;
  int size = 0;
  int nccl_version = 0;
  std::shared_ptr<const gpu::Device> device;
  gpu::Stream stream;
  gpu::DeviceMemory in;
  gpu::DeviceMemory out;
};

// What one thread's calls on the library came to.
struct Outcome {
  // Runs one call, so that a watcher can tell for how long.
  template <typename Call>
  auto Time(Call call, bool is_collective = false) {
    in_collective = is_collective;
    call_began = absl::GetCurrentTimeNanos();
    auto result = call();
    const int64_t now = absl::GetCurrentTimeNanos();
    longest = std::max(longest, absl::Nanoseconds(now - call_began.exchange(now)));
    in_collective = false;
    return result;
  }

  std::atomic<int64_t> call_began = absl::GetCurrentTimeNanos();
  std::atomic<bool> in_collective = false;

  // The rest may be read once the thread is done.
  absl::Duration longest;
  absl::Status status;
  std::string peers;  // Ranks with equal text here must agree. Empty for a local result.
  std::vector<std::string> violations;
};

// Plays one rank's part in a scenario's steps, as a user of the library would.
class Player {
 public:
  Player(const Rig& rig, Options options) : rig_(rig), options_(std::move(options)) {}

  // One step at a time, but for Destroy and Abort.
  absl::Status Play(const Step& step, Outcome& outcome);

  // Null until a Create has succeeded.
  std::unique_ptr<Registry>& registry() { return registry_; }
  // How many more callbacks were attached than have run.
  int callbacks_owed() const { return *callbacks_owed_; }

 private:
  absl::Status Make(const Step& step, Outcome& outcome);
  absl::Status PlayOn(const Group& group, const Step& step, Outcome& outcome);
  absl::Status Communicate(const Group& group, int variant, Outcome& outcome);
  absl::Status AttachGraph(const Group& group, Outcome& outcome);
  absl::Status Barrier(const Group& group, Outcome& outcome) const;
  absl::Status Keep(const absl::StatusOr<Attachment>& attachment);
  void Fill(int in) const;
  void Expect(int byte, Outcome& outcome) const;

  const Rig& rig_;
  const Options options_;
  std::unique_ptr<Registry> registry_;
  Attachment attachment_;
  SymmetricBuffer symmetric_;
  const std::shared_ptr<std::atomic<int>> callbacks_owed_ = std::make_shared<std::atomic<int>>(0);
};

}  // namespace cohort::test
