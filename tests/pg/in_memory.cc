#include "tests/pg/in_memory.h"

#include <thread>

#include "tests/support/matchers.h"

namespace cohort::test {
namespace {

class ShellBackend : public internal::CollectiveBackend {
  std::shared_ptr<internal::Communicator> NewCommunicator(
      const internal::CommunicatorSpec& spec, const internal::MulticastPlan&,
      std::shared_ptr<internal::Communicator>) override {
    return std::make_shared<Shell>(spec, /*calls_mpi=*/true);
  }
};

}  // namespace

class MemoryNetwork::Endpoint : public internal::Transport {
 public:
  Endpoint(MemoryNetwork& network, int rank) : network_(network), rank_(rank) {}

  absl::Status Connect(internal::Instant) override { return absl::OkStatus(); }
  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(network_.inboxes_.size()); }
  bool thread_safe() const override { return network_.thread_safe_; }
  std::shared_ptr<internal::CollectiveBackend> host_backend() override {
    return std::make_shared<ShellBackend>();
  }

  absl::Status Post(int to, std::string bytes) override {
    Inbox& inbox = network_.inboxes_[to];
    const std::lock_guard lock(inbox.mutex);
    inbox.packets.push_back({rank_, std::move(bytes)});
    return absl::OkStatus();
  }

  absl::StatusOr<std::optional<Packet>> Poll() override {
    Inbox& inbox = network_.inboxes_[rank_];
    const std::lock_guard lock(inbox.mutex);
    if (inbox.packets.empty()) return std::nullopt;
    Packet packet = std::move(inbox.packets.front());
    inbox.packets.pop_front();
    return packet;
  }

 private:
  MemoryNetwork& network_;
  const int rank_;
};

std::unique_ptr<internal::Transport> MemoryNetwork::TransportOf(int rank) {
  return std::make_unique<Endpoint>(*this, rank);
}

void MemoryNetwork::OnEachRank(const std::function<void(int)>& body) const {
  std::vector<std::jthread> ranks;
  ranks.reserve(inboxes_.size());
  for (int rank = 0; rank < std::ssize(inboxes_); ++rank) ranks.emplace_back(body, rank);
}

void WithRegistries(int size, Options options, bool thread_safe,
                    const std::function<void(Registry&)>& body) {
  options.backend = Backend::kHost;
  MemoryNetwork network(size, thread_safe);
  network.OnEachRank([&](int rank) {
    ASSERT_OK_AND_ASSIGN(const std::unique_ptr<Registry> registry,
                         Registry::Create(network.TransportOf(rank), options));
    body(*registry);
  });
}

}  // namespace cohort::test
