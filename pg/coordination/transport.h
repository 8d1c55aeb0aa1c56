#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/clock.h"
#include "pg/bootstrap.h"

namespace cohort::internal {

class CollectiveBackend;

// What a bootstrap really is: an inbox for each rank. Rounds, deadlines and agreement are built on
// top, once for all kinds. One call is made at a time, and only those with a deadline may wait.
class Transport : public Bootstrap {
 public:
  struct Packet {
    int from;
    std::string bytes;
  };

  // How this rank's own link is doing, so that its slowness is never blamed on a peer.
  struct Pace {
    int64_t looks = 0;  // How often the inbox has been read to its end. Poll has what was found.
    int backlog = 0;    // Packets that have been posted, but have not left.
    absl::Duration usual_call = {};
    absl::Duration current_call = {};  // How long the call that is under way has taken.
  };

  // A process's request to join.
  struct Knock {
    int rank;
    std::optional<std::string> request;  // Nothing if it does not hold the secret.
  };

  // Called once, first. Afterwards no packet of an earlier transport can arrive.
  virtual absl::Status Connect(Instant deadline) = 0;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Queues a packet to another rank, which may be dead. Those to one rank arrive in order,
  // but for Hurry.
  virtual absl::Status Post(int to, std::string bytes) = 0;

  // The next packet that has arrived, if any.
  virtual absl::StatusOr<std::optional<Packet>> Poll() = 0;

  // By default, Post and Poll do their work on the spot.
  virtual Pace pace() { return {.looks = ++looks_}; }
  // Lets the packet that was just posted overtake all of the backlog that has not been hurried.
  virtual void Hurry() {}
  // Waits for the backlog to leave. Unlike the others, it may be called alongside any call.
  virtual void Flush(Instant /*until*/) {}
  // Waits until Poll has all that arrived before now. False if `until` came first. It too may be
  // called alongside any call.
  virtual bool Look(Instant /*until*/) { return true; }
  // Called once, last. Cleans up as much as there is time for.
  virtual void Close(Instant /*until*/) {}

  // Whether Cohort's own threads may use it, and host communicators.
  virtual bool thread_safe() const { return true; }

  // Runs `work`, which uses the transport while the program may be anywhere, unless the layer
  // underneath is shutting down.
  virtual void InBackground(absl::FunctionRef<void()> work) { work(); }

  // Joining, which only a store allows. These may be called alongside any call.

  virtual bool has_door() const { return false; }
  // Whether this process is one that joins. Its rank is known after Connect.
  virtual bool joins() const { return false; }
  virtual void AskToJoin(const std::string& /*secret*/, const std::string& /*request*/) {}
  // Opens the job to joiners, and takes the requests that it finds by `until`.
  virtual std::vector<Knock> AnswerDoor(const std::string& /*secret*/, Instant /*until*/) {
    return {};
  }
  // Each rank that was ever in, and was not lost, calls this once. The last shuts the door.
  virtual void SignOut(int /*expected*/) {}

  // Not OK once the layer underneath has been shut down, as MPI_Finalize does.
  virtual absl::Status Usable() const { return absl::OkStatus(); }

  // Null if it brings none. Only after Connect.
  virtual std::shared_ptr<CollectiveBackend> host_backend() { return nullptr; }

 private:
  int64_t looks_ = 0;
};

}  // namespace cohort::internal
