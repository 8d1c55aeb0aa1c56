#include "pg/coordination/transport.h"

#include <atomic>
#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "pg/report.h"
#include "pg/store.h"
#include "tests/pg/store/backing.h"
#include "tests/support/matchers.h"

namespace cohort::test {
namespace {

using internal::Transport;
using Transports = std::vector<std::unique_ptr<Transport>>;

// One rank's connection. The hook sees each call first, and may fail or delay it.
class HookedStore : public KeyValueStore {
 public:
  using Hook = std::function<absl::Status(std::string_view call, const std::string& key)>;

  explicit HookedStore(std::shared_ptr<KeyValueStore> store) : store_(std::move(store)) {}

  absl::Status Set(const std::string& key, const std::string& value) override {
    COHORT_RETURN_IF_ERROR(Enter("Set", key));
    return store_->Set(key, value);
  }
  absl::StatusOr<std::optional<std::string>> Get(const std::string& key) override {
    COHORT_RETURN_IF_ERROR(Enter("Get", key));
    return store_->Get(key);
  }
  absl::StatusOr<int64_t> Add(const std::string& key, int64_t amount) override {
    COHORT_RETURN_IF_ERROR(Enter("Add", key));
    return store_->Add(key, amount);
  }
  absl::Status Delete(const std::string& key) override {
    COHORT_RETURN_IF_ERROR(Enter("Delete", key));
    return store_->Delete(key);
  }

  void SetHook(Hook hook) {
    const std::lock_guard lock(mutex_);
    hook_ = std::move(hook);
  }
  int calls() const { return calls_; }

 private:
  absl::Status Enter(std::string_view call, const std::string& key) {
    ++calls_;
    std::unique_lock lock(mutex_);
    const Hook hook = hook_;
    lock.unlock();
    return hook ? hook(call, key) : absl::OkStatus();
  }

  const std::shared_ptr<KeyValueStore> store_;
  std::mutex mutex_;
  Hook hook_;
  std::atomic<int> calls_ = 0;
};

internal::Instant In(double seconds) { return internal::Now() + absl::Seconds(seconds); }

void OnThreads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) threads.emplace_back(body, i);
}

// "FROM:BYTES", or what went wrong.
std::string Receive(Transport& transport) {
  for (const internal::Instant limit = In(30); internal::Now() < limit;
       absl::SleepFor(absl::Milliseconds(1))) {
    const auto message = transport.Poll();
    if (!message.ok()) return message.status().ToString();
    if (*message) return absl::StrCat((*message)->from, ":", (*message)->bytes);
  }
  return "nothing";
}

// Makes a store's calls block from now until the gate goes out of scope.
class Gate {
 public:
  explicit Gate(HookedStore& store) {
    store.SetHook([opened = open_.get_future().share()](std::string_view, const std::string&) {
      opened.wait();
      return absl::OkStatus();
    });
  }
  ~Gate() { open_.set_value(); }

 private:
  std::promise<void> open_;
};

class StoreTest : public testing::Test {
 protected:
  StoreTest() {
    for (auto& store : stores_) store = std::make_shared<HookedStore>(backing_->Open());
  }

  std::unique_ptr<Transport> Make(int rank, int size, const std::string& prefix = "cohort") {
    return std::unique_ptr<Transport>(
        static_cast<Transport*>(StoreBootstrap(stores_[rank], rank, size, prefix).release()));
  }

  Transports Connect(int size, const std::string& prefix = "cohort") {
    Transports ranks(size);
    OnThreads(size, [&](int rank) {
      ranks[rank] = Make(rank, size, prefix);
      EXPECT_OK(ranks[rank]->Connect(In(30)));
    });
    return ranks;
  }

  std::map<std::string, std::string> Keys() { return backing_->Keys(); }

  const std::map<std::string, std::string> kNoKeys;
  const std::unique_ptr<Backing> backing_ = Backing::Chosen();
  const std::shared_ptr<KeyValueStore> outsider_ = backing_->Open();
  std::vector<std::shared_ptr<HookedStore>> stores_{12};  // Enough for a tree of three levels.
};

TEST_F(StoreTest, KeepsEachSendersOrderAndRemovesItsKeys) {
  constexpr int kSize = 12, kMessages = 40;
  Transports ranks = Connect(kSize);
  OnThreads(kSize, [&](int rank) {
    if (rank != 0) {
      for (int i = 0; i < kMessages; ++i) EXPECT_OK(ranks[rank]->Post(0, std::to_string(i)));
      return;
    }
    std::vector<int> next(kSize);
    for (int i = 0; i < (kSize - 1) * kMessages; ++i) {
      const std::string message = Receive(*ranks[0]);
      const int from = std::stoi(message);
      ASSERT_EQ(message, absl::StrCat(from, ":", next[from]++));
    }
  });
  EXPECT_FALSE(Keys().empty());
  for (const auto& [key, value] : Keys()) EXPECT_TRUE(key.starts_with("cohort/")) << key;
  ranks.clear();
  EXPECT_EQ(Keys(), kNoKeys);
}

TEST_F(StoreTest, CarriesAnyBytes) {
  const Transports ranks = Connect(2);
  for (const std::string& bytes : {std::string(), std::string("\0:\xff", 3)}) {
    ASSERT_OK(ranks[1]->Post(0, bytes));
    EXPECT_EQ(Receive(*ranks[0]), "1:" + bytes);
  }
}

TEST_F(StoreTest, LifetimesFollowOneAnotherWithoutABarrier) {
  constexpr int kSize = 11;
  OnThreads(kSize, [&](int rank) {
    for (int life = 0; life < 15; ++life) {
      const auto transport = Make(rank, kSize);
      ASSERT_OK(transport->Connect(In(30)));
      ASSERT_OK(transport->Post((rank + 1) % kSize, std::to_string(life)));
      if (rank % 2 == 0) continue;  // Leaves while its message may be on the way.
      ASSERT_EQ(Receive(*transport), absl::StrCat(rank - 1, ":", life));
    }
  });
  EXPECT_EQ(Keys(), kNoKeys);
}

TEST_F(StoreTest, NeverReadsWhatACrashedLifetimeLeft) {
  for (const auto& store : stores_) {
    store->SetHook([](std::string_view call, const std::string&) {
      return call == "Delete" ? absl::UnavailableError("killed") : absl::OkStatus();
    });
  }
  OnThreads(3, [&](int rank) {
    // Rank 0 fails once one child is ready, so it starts when it can welcome both.
    const internal::Instant until = In(30);
    while (rank == 0 && Keys().size() < 2 && internal::Now() < until) std::this_thread::yield();
    EXPECT_FALSE(Make(rank, 3)->Connect(In(1)).ok());
  });
  ASSERT_TRUE(Keys().contains("cohort/welcome/1"));
  for (const auto& store : stores_) store->SetHook(nullptr);

  // The dead ranks' hellos and welcomes do not pass for live ones.
  const auto leftovers = Keys();
  EXPECT_TRUE(Fails(Make(1, 3)->Connect(In(0.1)), {"DEADLINE_EXCEEDED"}));
  EXPECT_TRUE(Fails(Make(0, 3)->Connect(In(1)), {"DEADLINE_EXCEEDED", "ranks 1"}));
  for (const auto& [key, value] : leftovers) {
    if (Mentions(key, {"inbox"})) continue;  // Nothing has removed those.
    ASSERT_OK(outsider_->Set(key, value));
  }

  const Transports old = Connect(3);
  ASSERT_OK(old[1]->Post(0, "old"));
  const Transports ranks = Connect(3);
  ASSERT_OK(ranks[1]->Post(0, "new"));
  EXPECT_EQ(Receive(*ranks[0]), "1:new");
  EXPECT_EQ(Receive(*old[0]), "1:old");
}

TEST_F(StoreTest, ARankThatStartsAgainIsMetByThoseStillWaiting) {
  auto waiting = std::async(std::launch::async, [&] { return Make(1, 3)->Connect(In(30)); });
  EXPECT_FALSE(Make(0, 3)->Connect(In(0.2)).ok());
  OnThreads(2, [&](int i) { EXPECT_OK(Make(i * 2, 3)->Connect(In(30))); });
  EXPECT_OK(waiting.get());
  EXPECT_EQ(Keys(), kNoKeys);
}

TEST_F(StoreTest, ARankThatGivesUpTakesBackItsWelcomeToADeadOne) {
  ASSERT_OK(outsider_->Set("cohort/hello/1", "dead"));
  EXPECT_FALSE(Make(0, 2)->Connect(In(0.5)).ok());
  ASSERT_OK(outsider_->Delete("cohort/hello/1"));
  EXPECT_EQ(Keys(), kNoKeys);
}

TEST_F(StoreTest, ASenderKilledAfterReservingBlocksNobody) {
  const Transports ranks = Connect(3);
  stores_[1]->SetHook([](std::string_view call, const std::string&) {
    return call == "Set" ? absl::UnavailableError("killed") : absl::OkStatus();
  });
  ranks[1]->Post(0, "lost").IgnoreError();
  EXPECT_TRUE(Mentions(Receive(*ranks[1]), {"store failed in Set(cohort/", "killed"}));
  ASSERT_OK(ranks[2]->Post(0, "behind the gap"));
  EXPECT_EQ(Receive(*ranks[0]), "2:behind the gap");
}

TEST_F(StoreTest, ASlotWrittenAfterItsInboxClosedIsRemoved) {
  Transports ranks = Connect(2);
  stores_[1]->SetHook([&](std::string_view call, const std::string&) {
    if (call == "Set") ranks[0] = nullptr;
    return absl::OkStatus();
  });
  ASSERT_OK(ranks[1]->Post(0, "late"));
  ranks[1]->Flush(In(30));
  ranks[1] = nullptr;
  EXPECT_EQ(Keys(), kNoKeys);
}

TEST_F(StoreTest, DeliversWhatWasQueuedAtDestruction) {
  Transports ranks = Connect(2);
  stores_[1]->SetHook([](std::string_view, const std::string&) {
    absl::SleepFor(absl::Milliseconds(20));
    return absl::OkStatus();
  });
  for (int i = 0; i < 12; ++i) ASSERT_OK(ranks[1]->Post(0, std::to_string(i)));
  ranks[1] = nullptr;
  for (int i = 0; i < 12; ++i) EXPECT_EQ(Receive(*ranks[0]), absl::StrCat("1:", i));
}

TEST_F(StoreTest, LeavesTheStoreAloneWhenIdleAndSparesItWhenPolled) {
  const Transports ranks = Connect(2);
  const int sender = stores_[1]->calls(), receiver = stores_[0]->calls();
  absl::SleepFor(absl::Milliseconds(400));
  EXPECT_EQ(stores_[0]->calls(), receiver);

  const internal::Instant start = internal::Now();
  for (int i = 0; i < 1000; ++i) ASSERT_OK(ranks[0]->Poll());
  EXPECT_LE(stores_[0]->calls() - receiver, 1 + (internal::Now() - start) / absl::Milliseconds(50));

  ASSERT_OK(ranks[1]->Post(0, "one"));
  ranks[1]->Flush(In(30));
  EXPECT_EQ(Receive(*ranks[0]), "1:one");
  EXPECT_EQ(stores_[1]->calls() - sender, 2);
}

TEST_F(StoreTest, ATimeoutNamesTheAbsentRankOnEveryOther) {
  for (const int absent : {0, 10}) {
    OnThreads(12, [&, deadline = In(1.5)](int rank) {
      if (rank == absent) return;
      const absl::Status status = Make(rank, 12)->Connect(deadline);
      EXPECT_TRUE(Fails(status, {"DEADLINE_EXCEEDED", absl::StrCat("rank ", absent, " did not")}));
      EXPECT_EQ(AbsentRanks(status).ToVector(), std::vector{absent});
    });
    EXPECT_EQ(Keys(), kNoKeys);
  }
}

TEST_F(StoreTest, AStoreThatBlocksHoldsNobodyUp) {
  Transports ranks = Connect(2);
  const Gate first(*stores_[0]), second(*stores_[2]);
  EXPECT_OK(ranks[0]->Post(1, "never sent"));
  ASSERT_OK_AND_ASSIGN(const auto message, ranks[0]->Poll());
  EXPECT_FALSE(message.has_value());
  EXPECT_TRUE(Fails(Make(2, 3, "other")->Connect(In(0.1)), {"store did not answer"}));
  ranks[0] = nullptr;
}

TEST_F(StoreTest, HurriedPacketsOvertakeTheRestButNotEachOther) {
  const Transports ranks = Connect(3);
  {
    std::promise<void> posted;
    stores_[0]->SetHook([go = posted.get_future().share(), sets = std::make_shared<int>()](
                            std::string_view call, const std::string&) {
      go.wait();
      return call == "Set" && ++*sets > 3 ? absl::UnavailableError("killed") : absl::OkStatus();
    });
    for (int i = 0; i < 9; ++i) {
      ASSERT_OK(ranks[0]->Post(i < 7 ? 1 : 2, std::to_string(i)));
      if (i >= 7) ranks[0]->Hurry();
    }
    posted.set_value();
  }
  EXPECT_EQ(Receive(*ranks[2]), "0:7");
  EXPECT_EQ(Receive(*ranks[2]), "0:8");
}

TEST_F(StoreTest, CleaningUpASlowStoreStopsWhenTimeIsUp) {
  Transports ranks = Connect(2);
  stores_[1]->SetHook([](std::string_view, const std::string&) {
    absl::SleepFor(absl::Milliseconds(50));
    return absl::OkStatus();
  });
  const int before = stores_[1]->calls();
  for (int i = 0; i < 1000; ++i) ASSERT_OK(ranks[1]->Post(0, "100 s of work"));
  ranks[1]->Close(In(0.2));
  const int after = stores_[1]->calls();
  EXPECT_LT(after - before, 200);
  absl::SleepFor(absl::Milliseconds(200));
  EXPECT_LE(stores_[1]->calls(), after + 1);
}

TEST_F(StoreTest, AHandshakeOnASlowStoreDoesNotNameThoseWhoCame) {
  ASSERT_OK(outsider_->Set("cohort/hello/1", "it has come, and has yet to read its welcome"));
  stores_[0]->SetHook([](std::string_view, const std::string&) {
    absl::SleepFor(absl::Milliseconds(30));
    return absl::OkStatus();
  });
  const absl::Status status = Make(0, 2)->Connect(In(0.2));
  EXPECT_TRUE(absl::IsDeadlineExceeded(status));
  EXPECT_EQ(AbsentRanks(status), Members());
}

TEST_F(StoreTest, ReportsAStoreThatThrowsOrForgets) {
  const Transports ranks = Connect(2);
  stores_[0]->SetHook([](std::string_view, const std::string&) -> absl::Status {
    throw std::runtime_error("connection reset");
  });
  EXPECT_TRUE(Mentions(Receive(*ranks[0]), {"UNAVAILABLE", "connection reset"}));
  for (const auto& [key, value] : Keys()) ASSERT_OK(stores_[2]->Delete(key));
  EXPECT_TRUE(Mentions(Receive(*ranks[1]), {"DATA_LOSS", "has lost the key"}));
}

TEST_F(StoreTest, ReportsAStoreThatThrowsWhatIsNoStandardException) {
  const Transports ranks = Connect(1);
  stores_[0]->SetHook([](std::string_view, const std::string&) -> absl::Status { throw 42; });
  EXPECT_TRUE(Mentions(Receive(*ranks[0]), {"UNAVAILABLE", "exception"}));
}

TEST_F(StoreTest, RefusesBadArguments) {
  EXPECT_TRUE(Fails(Make(2, 2)->Connect(In(30)), {"INVALID_ARGUMENT", "rank 2 of 2"}));
  EXPECT_TRUE(
      Fails(static_cast<Transport&>(*StoreBootstrap(nullptr, 0, 1)).Connect(In(30)), {"no store"}));
  auto root = std::async(std::launch::async, [&] { return Make(0, 2)->Connect(In(1)); });
  EXPECT_TRUE(Fails(Make(1, 3)->Connect(In(30)), {"the size 3", "gave 2"}));
  EXPECT_FALSE(root.get().ok());
}

}  // namespace
}  // namespace cohort::test
