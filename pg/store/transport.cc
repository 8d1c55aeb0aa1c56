// The store bootstrap. One thread makes every store call, so that callers can stop waiting for it.

#include <cxxabi.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "gpu/status_macros.h"
#include "pg/core/transport.h"
#include "pg/store.h"
#include "pg/store/handshake.h"
#include "pg/store/inbox.h"

namespace cohort::internal {
namespace {

// How long Poll waits for the store, and all the Posts between two Polls together.
constexpr absl::Duration kPatience = absl::Milliseconds(200);
// A store call that has taken this long is given up on by Connect and the destructor.
constexpr absl::Duration kStuck = absl::Seconds(1);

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
    const std::lock_guard lock(mutex_);
    return std::max(absl::Now() - since_, absl::ZeroDuration());
  }

  // Refuses all later calls: the store's owner has moved on. Safe on any thread.
  void Abandon() {
    const std::lock_guard lock(mutex_);
    abandoned_ = true;
  }

 private:
  static absl::Status StatusOf(const absl::Status& status) { return status; }
  template <typename T>
  static absl::Status StatusOf(const absl::StatusOr<T>& result) {
    return result.status();
  }

  bool Stamp(absl::Time since) {
    const std::lock_guard lock(mutex_);
    since_ = since;
    return !abandoned_;
  }

  template <typename Function>
  auto Call(const char* name, const std::string& key, Function function) -> decltype(function()) {
    decltype(function()) result = absl::CancelledError("the registry has ended");
    try {
      if (Stamp(absl::Now())) result = function();
    } catch (const std::exception& exception) {
      result = absl::UnavailableError(exception.what());
    } catch (abi::__forced_unwind&) {
      throw;  // The thread is exiting, which cannot be stopped.
    } catch (...) {
      result = absl::UnavailableError("an exception of unknown type was thrown");
    }
    Stamp(absl::InfiniteFuture());
    if (result.ok()) return result;
    const absl::Status cause = StatusOf(result);
    return absl::Status(cause.code(), absl::StrCat("the key-value store failed in ", name, "(", key,
                                                   "): ", cause.message()));
  }

  const std::shared_ptr<KeyValueStore> store_;
  mutable std::mutex mutex_;
  absl::Time since_ = absl::InfiniteFuture();
  bool abandoned_ = false;
};

// What the transport and its thread share. The thread may outlive the transport.
struct Pump {
  explicit Pump(std::shared_ptr<KeyValueStore> user_store) : store(std::move(user_store)) {}

  void Run(const std::string& prefix, int rank, int size, absl::Time deadline) {
    auto box = Handshake(store, prefix, rank, size, deadline);
    std::unique_lock lock(mutex);
    error = box.status();
    connected = box.ok();
    if (connected) {
      Serve(**box, lock);
      lock.unlock();
      (*box)->Close().IgnoreError();
      lock.lock();
    }
    finished = true;
    progress.notify_all();
  }

  void Serve(StoreInbox& box, std::unique_lock<std::mutex>& lock) {
    while (true) {
      progress.notify_all();
      work.wait(lock, [&] { return stopping || (error.ok() && (fetching || !outbox.empty())); });
      if (error.ok() && !outbox.empty()) {
        const auto& [to, bytes] = outbox.front();
        lock.unlock();
        const absl::Status sent = box.Send(to, bytes);
        lock.lock();
        error = sent;
        outbox.pop_front();
      } else if (stopping) {
        return;
      } else {
        Fetch(box, lock);
      }
    }
  }

  void Fetch(StoreInbox& box, std::unique_lock<std::mutex>& lock) {
    lock.unlock();
    auto messages = box.Fetch();
    lock.lock();
    fetching = false;
    error = messages.status();
    if (!messages.ok() || messages->empty()) return;
    for (Transport::Message& message : *messages) inbox.push_back(std::move(message));
    lock.unlock();
    progress.notify_all();
    const absl::Status swept = box.Sweep();
    lock.lock();
    error = swept;
  }

  WatchedStore store;
  std::mutex mutex;
  std::condition_variable work;      // For the thread.
  std::condition_variable progress;  // For the transport.
  std::deque<std::pair<int, std::string>> outbox;
  std::deque<Transport::Message> inbox;
  absl::Status error;  // The first failure ends all traffic, since a message may be lost.
  bool connected = false;
  bool fetching = false;
  bool stopping = false;
  bool finished = false;
};

class StoreTransport : public Transport {
 public:
  StoreTransport(std::shared_ptr<KeyValueStore> store, int rank, int size, std::string prefix)
      : pump_(store != nullptr ? std::make_shared<Pump>(std::move(store)) : nullptr),
        rank_(rank),
        size_(size),
        prefix_(std::move(prefix)) {}

  ~StoreTransport() override { Stop(); }

  absl::Status Connect(absl::Time deadline) override {
    if (pump_ == nullptr) return absl::InvalidArgumentError("StoreBootstrap was given no store");
    if (rank_ < 0 || rank_ >= size_) {
      return absl::InvalidArgumentError(absl::StrCat("StoreBootstrap was given rank ", rank_,
                                                     " of ", size_, "; it needs 0 <= rank < size"));
    }
    try {
      thread_ = std::thread(&Pump::Run, pump_, prefix_, rank_, size_, deadline);
    } catch (const std::system_error& error) {
      return absl::ResourceExhaustedError(
          absl::StrCat("could not start the store bootstrap's thread: ", error.what()));
    }
    std::unique_lock lock(pump_->mutex);
    if (Await(lock, deadline + kStuck, [&] { return pump_->connected || pump_->finished; })) {
      last_news_ = absl::Now();
      return pump_->error;
    }
    lock.unlock();
    LeaveThreadBehind();
    return absl::DeadlineExceededError(
        "the key-value store did not answer in time; check that its host is running");
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  absl::Status Post(int to, std::string bytes) override {
    std::unique_lock lock(pump_->mutex);
    COHORT_RETURN_IF_ERROR(pump_->error);
    pump_->outbox.emplace_back(to, std::move(bytes));
    pump_->work.notify_one();
    // Peers may be waiting for this, and the process may exit without running a destructor.
    const absl::Time start = absl::Now();
    Await(lock, start + post_patience_ - pump_->store.Blocked(),
          [&] { return pump_->outbox.empty() || !pump_->error.ok(); });
    last_news_ = absl::Now();
    post_patience_ -= last_news_ - start;
    next_fetch_ = absl::InfinitePast();
    return pump_->error;
  }

  // The store is read only on behalf of a Poll, and ever more rarely while nothing happens.
  absl::StatusOr<std::optional<Message>> Poll() override {
    std::unique_lock lock(pump_->mutex);
    post_patience_ = kPatience;
    if (pump_->inbox.empty() && absl::Now() >= next_fetch_) {
      pump_->fetching = true;
      pump_->work.notify_one();
      Await(lock, absl::Now() + kPatience - pump_->store.Blocked(),
            [&] { return !pump_->fetching || !pump_->error.ok(); });
      const absl::Time now = absl::Now();
      if (!pump_->inbox.empty()) last_news_ = now;
      next_fetch_ = now + PollPause(now - last_news_);
    }
    if (pump_->inbox.empty()) {
      COHORT_RETURN_IF_ERROR(pump_->error);
      return std::nullopt;
    }
    Message message = std::move(pump_->inbox.front());
    pump_->inbox.pop_front();
    return message;
  }

 private:
  template <typename Condition>
  bool Await(std::unique_lock<std::mutex>& lock, absl::Time limit, Condition condition) {
    while (!condition()) {
      const absl::Duration left = std::min(limit - absl::Now(), absl::Hours(1));
      if (left <= absl::ZeroDuration()) return false;
      pump_->progress.wait_for(lock, absl::ToChronoNanoseconds(left));
    }
    return true;
  }

  // Lets the thread send what is queued and remove the keys, for as long as the store answers.
  void Stop() {
    if (!thread_.joinable()) return;
    std::unique_lock lock(pump_->mutex);
    pump_->stopping = true;
    pump_->work.notify_one();
    while (!pump_->finished) {
      const absl::Duration left = kStuck - pump_->store.Blocked();
      if (left <= absl::ZeroDuration()) {
        lock.unlock();
        return LeaveThreadBehind();
      }
      Await(lock, absl::Now() + left, [&] { return pump_->finished; });
    }
    lock.unlock();
    thread_.join();
  }

  // Nothing can interrupt a call into the user's store. The thread ends when that call returns.
  void LeaveThreadBehind() {
    pump_->store.Abandon();
    {
      const std::lock_guard lock(pump_->mutex);
      pump_->stopping = true;
    }
    pump_->work.notify_one();
    thread_.detach();
  }

  const std::shared_ptr<Pump> pump_;
  const int rank_;
  const int size_;
  const std::string prefix_;
  std::thread thread_;
  absl::Duration post_patience_ = kPatience;
  absl::Time last_news_;
  absl::Time next_fetch_ = absl::InfinitePast();
};

}  // namespace
}  // namespace cohort::internal

namespace cohort {

std::unique_ptr<Bootstrap> StoreBootstrap(std::shared_ptr<KeyValueStore> store, int rank, int size,
                                          std::string prefix) {
  return std::make_unique<internal::StoreTransport>(std::move(store), rank, size,
                                                    std::move(prefix));
}

}  // namespace cohort
