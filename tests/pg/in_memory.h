// Ranks that are threads of one process. Their messages go through memory, and their communicators
// are empty shells.
#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <vector>

#include "pg/backend/backend.h"
#include "pg/coordination/transport.h"
#include "pg/registry.h"

namespace cohort::test {

class Shell : public internal::Communicator {
 public:
  using Communicator::Communicator;
  absl::Status Abort(const internal::Signal&) override { return absl::OkStatus(); }

 private:
  absl::Status DoCreate(const std::vector<std::string>&) override { return absl::OkStatus(); }
  absl::Status DoRun(const internal::Operation&) override {
    return absl::UnimplementedError("a shell");
  }
  absl::Status Ready() const override { return absl::OkStatus(); }
  intptr_t DoExpose() override { return 0; }
};

class MemoryNetwork {
 public:
  MemoryNetwork(int size, bool thread_safe) : inboxes_(size), thread_safe_(thread_safe) {}

  // It brings a host backend that makes shells, and must not outlive the network.
  std::unique_ptr<internal::Transport> TransportOf(int rank);
  // Runs the function on a thread for each rank, and joins them.
  void OnEachRank(const std::function<void(int rank)>& body) const;

 private:
  class Endpoint;
  struct Inbox {
    std::mutex mutex;
    std::deque<internal::Transport::Packet> packets;
  };

  std::vector<Inbox> inboxes_;
  const bool thread_safe_;
};

// Runs the function on each rank's registry, which is on the host backend.
void WithRegistries(int size, Options options, bool thread_safe,
                    const std::function<void(Registry&)>& body);

}  // namespace cohort::test
