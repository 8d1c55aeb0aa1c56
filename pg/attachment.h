#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "pg/types.h"

namespace cohort {

// A handle on something that hangs on groups. The registry owns the thing, so dropping the handle
// releases nothing, and the handle may outlive it. Cheap to copy and safe on any thread.
class Attachment {
 public:
  bool stale() const;

 private:
  class State;
  friend class Registry;
  friend struct Handles;

  std::shared_ptr<State> state_;
};

// Memory of one size on each member of a group, which all members can address.
class SymmetricBuffer : public Attachment {
 public:
  struct View {
    void* local;
    std::vector<void*> peers;  // Each member's memory, by rank within the group.
    void* multicast;           // A store here reaches all members. Null without multicast.
    size_t bytes;              // What was asked for, rounded up.
  };

  absl::StatusOr<View> view() const;
};

// A pool of pinned host buffers for copies to the device.
class Staging : public Attachment {
 public:
  // Queues a copy of host memory to the device without synchronizing the stream. `source` may be
  // reused at once. Waits for an earlier copy only when the pool is full. Cannot be captured.
  absl::Status Copy(void* destination, const void* source, size_t bytes, Stream stream) const;
};

}  // namespace cohort
