// The store bootstrap. One thread makes every store call, so that callers can stop waiting for it.

#include <cxxabi.h>

#include <algorithm>
#include <deque>
#include <exception>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/deadline.h"
#include "base/status.h"
#include "base/worker_pool.h"
#include "pg/coordination/store/door.h"
#include "pg/coordination/store/handshake.h"
#include "pg/coordination/store/inbox.h"
#include "pg/coordination/store/stores.h"
#include "pg/coordination/transport.h"
#include "pg/store.h"

namespace cohort::internal {
namespace {

// Sending goes before reading, and reading before removing what was read, but only this far.
constexpr int kMostSentInARow = 4;
constexpr size_t kMostUnswept = 64;

// The user's store, with failures that say where they happened and a clock on the current call.
class WatchedStore : public KeyValueStore {
 public:
  explicit WatchedStore(std::shared_ptr<KeyValueStore> store) : store_(std::move(store)) {}

  absl::Status Set(const std::string& key, const std::string& value) override {
    return Call("Set", key, [&] { return store_->Set(key, value); });
  }
  absl::StatusOr<std::optional<std::string>> Get(const std::string& key) override {
    return Call("Get", key, [&] { return store_->Get(key); });
  }
  absl::StatusOr<int64_t> Add(const std::string& key, int64_t amount) override {
    return Call("Add", key, [&] { return store_->Add(key, amount); });
  }
  absl::Status Delete(const std::string& key) override {
    return Call("Delete", key, [&] { return store_->Delete(key); });
  }

  // How long the current call has taken. Safe on any thread.
  absl::Duration Blocked() const {
    const MutexLock lock(mutex_);
    return std::max(Now() - since_, absl::ZeroDuration());
  }

  // How long calls take of late. One that stalls hardly moves it. Safe on any thread.
  absl::Duration Usual() const {
    const MutexLock lock(mutex_);
    return usual_;
  }

  // Refuses all later calls: the store's owner has moved on. Safe on any thread.
  void Abandon() {
    const MutexLock lock(mutex_);
    abandoned_ = true;
  }

 private:
  static absl::Status StatusOf(const absl::Status& status) { return status; }
  template <typename T>
  static absl::Status StatusOf(const absl::StatusOr<T>& result) {
    return result.status();
  }

  bool Stamp(Instant since) {
    const MutexLock lock(mutex_);
    if (since_ != Instant::Never()) {
      usual_ += (std::min(Now() - since_, 4 * usual_ + absl::Milliseconds(5)) - usual_) / 8;
    }
    since_ = since;
    return !abandoned_;
  }

  template <typename Function>
  auto Call(const char* name, const std::string& key, Function function) -> decltype(function()) {
    decltype(function()) result = absl::CancelledError("the registry has ended");
    try {
      if (Stamp(Now())) result = function();
    } catch (const std::exception& exception) {
      result = absl::UnavailableError(exception.what());
    } catch (abi::__forced_unwind&) {
      throw;  // The thread is exiting, which cannot be stopped.
    } catch (...) {
      result = absl::UnavailableError("an exception of unknown type was thrown");
    }
    Stamp(Instant::Never());
    if (result.ok()) return result;
    const absl::Status cause = StatusOf(result);
    return absl::Status(cause.code(), absl::StrCat("the key-value store failed in ", name, "(", key,
                                                   "): ", cause.message()));
  }

  const std::shared_ptr<KeyValueStore> store_;
  mutable Mutex mutex_;
  Instant since_ ABSL_GUARDED_BY(mutex_) = Instant::Never();
  absl::Duration usual_ ABSL_GUARDED_BY(mutex_);
  bool abandoned_ ABSL_GUARDED_BY(mutex_) = false;
};

// What the transport and its thread share. The thread may outlive the transport.
struct Pump {
  enum Task { kErrand, kSend, kFetch, kSweep, kRenew, kStop };

  explicit Pump(std::shared_ptr<KeyValueStore> user_store) : store(std::move(user_store)) {}

  // Without a size, this process joins.
  absl::Status Run(const std::string& prefix, int rank, std::optional<int> size, Instant deadline) {
    std::unique_ptr<StoreInbox> box;
    if (size) {
      COHORT_ASSIGN_OR_RETURN(box, Handshake(store, prefix, rank, *size, deadline));
      door.emplace(store, prefix, box->session(), *size);
    } else {
      COHORT_ASSIGN_OR_RETURN(const Door found, Door::Find(store, prefix, deadline));
      COHORT_ASSIGN_OR_RETURN(rank, door.emplace(found).DrawRank());
      box = std::make_unique<StoreInbox>(store, door->session(), rank);
      COHORT_RETURN_IF_ERROR(box->Open());
    }
    {
      const MutexLock lock(mutex);
      connected_as = rank;
      last_news = Now();
    }
    progress->Notify();
    for (Task task = Next(*box); task != kStop; task = Next(*box)) {
      if (task == kRenew) {
        box->Renew().IgnoreError();  // No packet is lost, and the next renewal is in time.
        continue;
      }
      const absl::Status status = task == kSend     ? Send(*box)
                                  : task == kFetch  ? Fetch(*box)
                                  : task == kErrand ? RunErrand()
                                                    : box->SweepOne();
      const MutexLock lock(mutex);
      error = status;
      progress->Notify();
    }
    door->TakeBackKnock().IgnoreError();  // The inbox tells of a failure.
    return box->Close();
  }

  void AddErrand(std::function<absl::Status(Door&)> errand) {
    const MutexLock lock(mutex);
    errands.push_back(std::move(errand));
    work.NotifyAll();
  }

  absl::Status RunErrand() {
    mutex.lock();
    const std::function<absl::Status(Door&)> errand = errands.front();
    mutex.unlock();
    absl::Status status = errand(*door);
    const MutexLock lock(mutex);
    errands.pop_front();
    return status;
  }

  Task Next(const StoreInbox& box) {
    const MutexLock lock(mutex);
    for (const Instant renewal = Now() + kRenewalPeriod;; work.Wait(mutex, renewal)) {
      const bool send = error.ok() && !outbox.empty();
      if (send && (stopping || !fetching || sent_in_a_row < kMostSentInARow)) return kSend;
      if (error.ok() && !errands.empty()) return kErrand;
      if (stopping) return kStop;
      if (error.ok() && box.unswept() > (fetching ? kMostUnswept : 0)) return kSweep;
      if (error.ok() && fetching) return kFetch;
      if (Now() >= renewal) return kRenew;
    }
  }

  absl::Status Send(StoreInbox& box) {
    mutex.lock();
    const auto [to, bytes] = std::move(outbox.front());
    mutex.unlock();
    COHORT_RETURN_IF_ERROR(box.Send(to, bytes));
    const MutexLock lock(mutex);
    outbox.pop_front();
    hurried = std::max(hurried - 1, 1);
    ++sent_in_a_row;
    last_news = next_fetch = Now();
    return absl::OkStatus();
  }

  absl::Status Fetch(StoreInbox& box) {
    COHORT_ASSIGN_OR_RETURN(std::vector<Transport::Packet> packets, box.Fetch());
    const MutexLock lock(mutex);
    const Instant now = Now();
    if (!packets.empty()) last_news = now;
    next_fetch = now + PollPause(now - last_news);
    for (Transport::Packet& packet : packets) inbox.push_back(std::move(packet));
    fetching = false;
    sent_in_a_row = 0;
    ++looks;
    return absl::OkStatus();
  }

  WatchedStore store;
  std::optional<Door> door;                                             // The thread's own.
  const std::shared_ptr<Signal> progress = std::make_shared<Signal>();  // For the transport.
  Mutex mutex;
  CondVar work;  // For the thread.
  std::deque<std::pair<int, std::string>> outbox ABSL_GUARDED_BY(mutex);
  std::deque<Transport::Packet> inbox ABSL_GUARDED_BY(mutex);
  std::deque<std::function<absl::Status(Door&)>> errands ABSL_GUARDED_BY(mutex);
  std::vector<Transport::Knock> knocks ABSL_GUARDED_BY(mutex);
  // The first failure ends all traffic, since a packet may be lost.
  absl::Status error ABSL_GUARDED_BY(mutex);
  int hurried ABSL_GUARDED_BY(mutex) = 1;  // So many stay in front. The first may be on its way.
  Instant last_news ABSL_GUARDED_BY(mutex);
  Instant next_fetch ABSL_GUARDED_BY(mutex);
  int64_t looks ABSL_GUARDED_BY(mutex) = 0;
  int64_t sent_in_a_row ABSL_GUARDED_BY(mutex) = 0;
  std::optional<int> connected_as ABSL_GUARDED_BY(mutex);
  bool fetching ABSL_GUARDED_BY(mutex) = false;
  bool stopping ABSL_GUARDED_BY(mutex) = false;
};

class StoreTransport final : public Transport {
 public:
  StoreTransport(std::shared_ptr<KeyValueStore> store, int rank, std::optional<int> size,
                 std::string prefix)
      : pump_(store != nullptr ? std::make_shared<Pump>(std::move(store)) : nullptr),
        rank_(rank),
        size_(size),
        prefix_(std::move(prefix)) {}

  ~StoreTransport() override { Close(Instant::Never()); }

  absl::Status Connect(Instant deadline) override {
    if (pump_ == nullptr) return absl::InvalidArgumentError("StoreBootstrap was given no store");
    if (size_ && (rank_ < 0 || rank_ >= *size_)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "StoreBootstrap was given rank ", rank_, " of ", *size_, "; it needs 0 <= rank < size"));
    }
    thread_ = WorkerPool(pump_->progress)
                  .Start("serving the store",
                         std::bind_front(&Pump::Run, pump_, prefix_, rank_, size_, deadline));
    thread_->Withdraw();  // If there was no thread to be had.
    const auto settled = [&] {
      const MutexLock lock(pump_->mutex);
      rank_ = pump_->connected_as.value_or(rank_);
      return pump_->connected_as || thread_->done();
    };
    if (Await(deadline + timing::kStuckStoreCall, absl::InfiniteDuration(), settled)) {
      return thread_->done() ? thread_->status() : absl::OkStatus();
    }
    Close(Instant::LongAgo());
    return absl::DeadlineExceededError(
        "the key-value store did not answer in time; check that its host is running");
  }

  int rank() const override { return rank_; }
  int size() const override { return size_.value_or(rank_ + 1); }

  bool has_door() const override { return true; }
  bool joins() const override { return !size_; }

  void AskToJoin(const std::string& secret, const std::string& request) override {
    pump_->AddErrand([=, rank = rank_](Door& door) { return door.Knock(secret, rank, request); });
  }

  std::vector<Knock> AnswerDoor(const std::string& secret, Instant until) override {
    pump_->AddErrand([secret, pump = pump_.get()](Door& door) {
      COHORT_ASSIGN_OR_RETURN(const std::vector<Knock> found, door.Answer(secret));
      const MutexLock lock(pump->mutex);
      pump->knocks.insert(pump->knocks.end(), found.begin(), found.end());
      return absl::OkStatus();
    });
    Await(until, absl::InfiniteDuration(), [&] {
      const MutexLock lock(pump_->mutex);
      return pump_->errands.empty() || !pump_->error.ok();
    });
    const MutexLock lock(pump_->mutex);
    return std::exchange(pump_->knocks, {});
  }

  void SignOut(int expected) override {
    pump_->AddErrand([=](Door& door) { return door.SignOut(expected); });
  }

  absl::Status Post(int to, std::string bytes) override {
    const MutexLock lock(pump_->mutex);
    COHORT_RETURN_IF_ERROR(pump_->error);
    pump_->outbox.emplace_back(to, std::move(bytes));
    pump_->work.NotifyAll();
    return absl::OkStatus();
  }

  // The store is read only on behalf of a Poll, and ever more rarely while nothing happens.
  absl::StatusOr<std::optional<Packet>> Poll() override {
    const MutexLock lock(pump_->mutex);
    if (pump_->inbox.empty()) {
      COHORT_RETURN_IF_ERROR(pump_->error);
      if (Now() >= pump_->next_fetch && !std::exchange(pump_->fetching, true)) {
        pump_->work.NotifyAll();
      }
      return std::nullopt;
    }
    Packet packet = std::move(pump_->inbox.front());
    pump_->inbox.pop_front();
    return packet;
  }

  Pace pace() override {
    const MutexLock lock(pump_->mutex);
    return {pump_->looks, static_cast<int>(pump_->outbox.size()), pump_->store.Usual(),
            pump_->store.Blocked()};
  }

  void Hurry() override {
    const MutexLock lock(pump_->mutex);
    auto& outbox = pump_->outbox;
    if (std::ssize(outbox) <= pump_->hurried) return;
    std::rotate(outbox.begin() + pump_->hurried++, outbox.end() - 1, outbox.end());
  }

  void Flush(Instant until) override {
    Await(until, timing::kStalledStoreCall + 2 * pump_->store.Usual(), [&] {
      const MutexLock lock(pump_->mutex);
      return pump_->outbox.empty() || !pump_->error.ok();
    });
  }

  bool Look(Instant until) override {
    std::optional<int64_t> wanted;
    return Await(until, absl::InfiniteDuration(), [&] {
      const MutexLock lock(pump_->mutex);
      // A look that is under way may have begun too early.
      if (!wanted) wanted = pump_->looks + (pump_->fetching ? 2 : 1);
      if (pump_->looks >= *wanted || !pump_->error.ok() || pump_->stopping) return true;
      if (!std::exchange(pump_->fetching, true)) pump_->work.NotifyAll();
      return false;
    });
  }

  // Lets the thread send what is queued and remove the keys. Nothing can interrupt a call into the
  // user's store, so when time is up the thread is left behind, and ends when that call returns.
  void Close(Instant until) override {
    if (thread_ == nullptr) return;
    {
      const MutexLock lock(pump_->mutex);
      pump_->stopping = true;
      pump_->work.NotifyAll();
    }
    if (!Await(until, timing::kStuckStoreCall, [&] { return thread_->done(); })) {
      pump_->store.Abandon();
    }
    thread_ = nullptr;
  }

 private:
  // False if `until` comes first, or one store call takes longer than `longest_call`.
  bool Await(Instant until, absl::Duration longest_call, absl::FunctionRef<bool()> done) {
    while (true) {
      const uint64_t seen = pump_->progress->count();
      if (done()) return true;
      const Instant now = Now();
      const Instant limit = std::min(until, now + (longest_call - pump_->store.Blocked()));
      if (limit <= now) return false;
      pump_->progress->WaitPast(seen, limit);
    }
  }

  const std::shared_ptr<Pump> pump_;
  int rank_;  // Fixed by Connect.
  const std::optional<int> size_;
  const std::string prefix_;
  std::shared_ptr<Work> thread_;
};

}  // namespace
}  // namespace cohort::internal

namespace cohort {

std::unique_ptr<Bootstrap> StoreBootstrap(std::shared_ptr<KeyValueStore> store, int rank, int size,
                                          std::string prefix) {
  return std::make_unique<internal::StoreTransport>(std::move(store), rank, size,
                                                    std::move(prefix));
}

std::unique_ptr<Bootstrap> JoinBootstrap(std::shared_ptr<KeyValueStore> store, std::string prefix) {
  return std::make_unique<internal::StoreTransport>(std::move(store), -1, std::nullopt,
                                                    std::move(prefix));
}

}  // namespace cohort
