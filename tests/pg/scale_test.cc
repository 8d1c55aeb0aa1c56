// The bootstrap's cost and its roll call at sizes that no mpirun on one machine reaches: each rank
// is a thread, and its messages go through memory. The communicators are empty shells.
#include <atomic>
#include <deque>
#include <iostream>
#include <mutex>
#include <thread>

#include "absl/strings/str_format.h"
#include "pg/core/communicator.h"
#include "pg/core/transport.h"
#include "pg/registry.h"
#include "tests/support/matchers.h"

namespace cohort::internal {
namespace {

struct Inbox {
  std::mutex mutex;
  std::deque<Transport::Message> messages;
};

class Shell : public Communicator {
 public:
  using Communicator::Communicator;
  absl::Status Abort(const Signal&) override { return absl::OkStatus(); }

 private:
  absl::Status DoCreate(const std::vector<std::string>&) override { return absl::OkStatus(); }
  absl::Status DoRun(const Operation&) override { return absl::UnimplementedError("a shell"); }
  absl::Status Ready() const override { return absl::OkStatus(); }
  intptr_t native() const override { return 0; }
};

class MemoryTransport : public Transport {
 public:
  MemoryTransport(std::vector<Inbox>& inboxes, int rank) : inboxes_(inboxes), rank_(rank) {}

  absl::Status Connect(absl::Time) override { return absl::OkStatus(); }
  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(inboxes_.size()); }
  bool thread_safe() const override { return false; }  // Saves a thread for each communicator.
  bool has_host_backend() const override { return true; }

  std::shared_ptr<Communicator> NewHostCommunicator(const CommunicatorSpec& spec) override {
    return std::make_shared<Shell>(spec);
  }

  absl::Status Post(int to, std::string bytes) override {
    const std::lock_guard lock(inboxes_[to].mutex);
    inboxes_[to].messages.push_back({rank_, std::move(bytes)});
    return absl::OkStatus();
  }

  absl::StatusOr<std::optional<Message>> Poll() override {
    Inbox& inbox = inboxes_[rank_];
    const std::lock_guard lock(inbox.mutex);
    if (inbox.messages.empty()) return std::nullopt;
    Message message = std::move(inbox.messages.front());
    inbox.messages.pop_front();
    return message;
  }

 private:
  std::vector<Inbox>& inboxes_;
  const int rank_;
};

void OnEachRank(int size, absl::Duration deadline, const std::function<void(Registry&)>& body) {
  std::vector<Inbox> inboxes(size);
  std::vector<std::jthread> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back([&, rank] {
      ASSERT_OK_AND_ASSIGN(const std::unique_ptr<Registry> registry,
                           Registry::Create(std::make_unique<MemoryTransport>(inboxes, rank),
                                            {.backend = Backend::kHost, .deadline = deadline}));
      body(*registry);
    });
  }
}

// What the busiest rank spends on one Initialize and Destroy.
Registry::Traffic CostOfACycle(int size) {
  std::mutex mutex;
  Registry::Traffic most;
  OnEachRank(size, absl::Minutes(1), [&](Registry& registry) {
    const Registry::Traffic before = registry.traffic();
    EXPECT_OK(registry.Initialize({.tp = 2, .pp = 2, .ep = 2, .etp = 1}));
    EXPECT_OK(registry.Destroy().forced);
    const Registry::Traffic after = registry.traffic();
    const std::lock_guard lock(mutex);
    most = {std::max(most.rounds, after.rounds - before.rounds),
            std::max(most.messages, after.messages - before.messages),
            std::max(most.bytes, after.bytes - before.bytes)};
  });
  std::cout << absl::StrFormat("%d ranks: %d rounds, %d messages, %d bytes\n", size, most.rounds,
                               most.messages, most.bytes);
  return most;
}

TEST(Scale, TheBusiestRanksTrafficDoesNotGrowWithTheWorld) {
  const Registry::Traffic small = CostOfACycle(8);
  const Registry::Traffic medium = CostOfACycle(64);
  const Registry::Traffic large = CostOfACycle(256);
  EXPECT_EQ(small.rounds, large.rounds);
  // A parent and four children, each way, in each round; and a first vote that came early.
  EXPECT_LE(large.messages, 10 * large.rounds + 4);
  EXPECT_LT(large.bytes, medium.bytes * 3 / 2);
}

// Ranks 0 and 1 are the root and an inner node of the tree, and rank 0 would collect the roll.
TEST(Scale, ARollCallNamesTheAbsentAndNotThoseBelowThem) {
  const Members absent = *Members::Of({0, 1, 17, 39});
  OnEachRank(40, absl::Seconds(3), [&](Registry& registry) {
    if (absent.Contains(registry.info().rank)) return;
    EXPECT_EQ(AbsentRanks(registry.RollCall()).ToString(), "0-1, 17, 39");
  });
}

TEST(Scale, ARankThatIsLateForTheRollFindsAllOthersLost) {
  std::atomic<int> called = 0;
  const auto await = [&, until = absl::Now() + absl::Minutes(1)](int ranks) {
    while (called < ranks && absl::Now() < until) absl::SleepFor(absl::Milliseconds(10));
  };
  OnEachRank(4, absl::Seconds(2), [&](Registry& registry) {
    const bool late = registry.info().rank == 3;
    if (late) await(3);
    EXPECT_EQ(AbsentRanks(registry.RollCall()).ToString(), late ? "0-2" : "3");
    ++called;
    await(4);
  });
}

}  // namespace
}  // namespace cohort::internal
