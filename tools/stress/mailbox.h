#pragma once

#include <mpi.h>

#include <list>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tools/stress/record.h"

namespace cohort::tools::stress {

// The tool's own messages, on one tag of MPI_COMM_WORLD. They bypass the library under test, and no
// call waits for a peer. MPI may use its buffers until MPI_Finalize, so it must outlive that. For
// one thread at a time.
class Mailbox {
 public:
  struct Message {
    int from;
    std::string text;
  };

  explicit Mailbox(int tag) : tag_(tag) {}

  // A message that cannot be sent is lost, as one to a dead rank is: the receiver's deadline tells.
  void Post(int to, std::string text);
  // A message that has arrived. Those from a named rank come in order.
  std::optional<Message> Poll(int from = MPI_ANY_SOURCE);
  // Whether all that was posted has left.
  bool Sent();

 private:
  struct Transit {
    Message message;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  const int tag_;
  std::list<Transit> outgoing_;
  std::list<Transit> incoming_;
};

// Steps that all ranks take together. Each ends at the deadline, or when the run halts.
class Lockstep {
 public:
  Lockstep(Mailbox& mailbox, Recorder& recorder, int rank, int size, absl::Duration deadline)
      : mailbox_(mailbox), recorder_(recorder), rank_(rank), size_(size), deadline_(deadline) {}

  // Waits for all ranks, and tells whether any passed true.
  absl::StatusOr<bool> Any(bool mine);
  absl::Status Meet() { return Any(false).status(); }
  // Gives rank 0's text.
  absl::StatusOr<std::string> Broadcast(const std::string& text);

 private:
  absl::StatusOr<std::string> Receive(int from);

  Mailbox& mailbox_;
  Recorder& recorder_;
  const int rank_;
  const int size_;
  const absl::Duration deadline_;
};

}  // namespace cohort::tools::stress
