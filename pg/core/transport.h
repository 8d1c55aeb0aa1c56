#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "pg/bootstrap.h"

namespace cohort::internal {

class Communicator;
struct CommunicatorSpec;

// What a bootstrap really is: a mailbox for each rank. Rounds, deadlines and agreement are built on
// top, once for all kinds. The core makes one call at a time, and none may wait for a peer.
class Transport : public Bootstrap {
 public:
  struct Message {
    int from;
    std::string bytes;
  };

  // Called once, first; the one call that may wait. Afterwards no message of an earlier transport
  // can arrive.
  virtual absl::Status Connect(absl::Time deadline) = 0;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Queues a message to another rank, which may be dead. Those to one rank arrive in order.
  virtual absl::Status Post(int to, std::string bytes) = 0;

  // The next message that has arrived, if any.
  virtual absl::StatusOr<std::optional<Message>> Poll() = 0;

  // Whether Cohort's own threads may use it, and host communicators.
  virtual bool thread_safe() const { return true; }

  // Not OK once the layer underneath has been shut down, as MPI_Finalize does.
  virtual absl::Status Usable() const { return absl::OkStatus(); }

  // The host backend: a communicator that is yet to be created. Null if there is no such backend.
  virtual bool has_host_backend() const { return false; }
  virtual std::shared_ptr<Communicator> NewHostCommunicator(const CommunicatorSpec&) {
    return nullptr;
  }
};

}  // namespace cohort::internal
