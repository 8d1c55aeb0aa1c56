#include "tools/common/store_job.h"

#include <algorithm>
#include <deque>
#include <list>
#include <utility>

#include "base/mutex.h"
#include "base/status.h"
#include "pg/coordination/transport.h"
#include "pg/store.h"
#include "tools/common/mailbox.h"

namespace cohort::tools {
namespace {

using internal::MutexLock;
using internal::Now;

// For the last messages to leave and the keys to be removed.
constexpr absl::Duration kTimeToQuit = absl::Seconds(1);

// One transport, apart from the registry's, carries the messages of all mailboxes. A packet is the
// mailbox's tag and the message, in CBOR.
class StoreJob final : public Job {
 public:
  StoreJob(bool share_gpu, absl::Duration deadline, Launch launch)
      : Job(share_gpu),
        deadline_(deadline),
        transport_(static_cast<internal::Transport*>(launch.bootstrap.release())) {
    rank_ = launch.rank;
    size_ = launch.size;
  }
  ~StoreJob() override { transport_->Close(Now() + TimeToStart(deadline_)); }

  absl::Status Connect() { return transport_->Connect(Now() + TimeToStart(deadline_)); }

  Mailbox& NewMailbox(int tag) override { return mailboxes_.emplace_back(*this, tag); }

  absl::Status CheckLink(absl::Duration patience) override {
    const MutexLock lock(mutex_);
    if (!error_.ok() || transport_->pace().current_call <= patience) return error_;
    return absl::UnavailableError(
        "the key-value store does not answer this rank; check its host and the network");
  }

  absl::StatusOr<std::unique_ptr<Bootstrap>> NewBootstrap() const override {
    COHORT_ASSIGN_OR_RETURN(Launch launch, EnvironmentBootstrap());
    return std::move(launch.bootstrap);
  }

  // Not the store's address, which may hold a password.
  std::map<std::string, std::string> Describe() const override { return {{"bootstrap", "store"}}; }

 private:
  class StoreMailbox final : public Mailbox {
   public:
    StoreMailbox(StoreJob& job, int tag) : job_(job), tag_(tag) {}

    void Post(int to, const Json& value) override { job_.Post(to, Json::array({tag_, value})); }
    bool Flush(absl::Duration limit) override { return job_.Flush(Now() + limit); }

   private:
    std::optional<Message> Take(int from) override { return job_.Take(tag_, from); }

    StoreJob& job_;
    const int tag_;
  };

  void Post(int to, const Json& packet) {
    std::string bytes;
    Json::to_cbor(packet, bytes);
    const MutexLock lock(mutex_);
    error_.Update(transport_->Post(to, std::move(bytes)));
  }

  bool Flush(internal::Instant until) {
    for (internal::Backoff backoff;; backoff.Pause()) {
      const MutexLock lock(mutex_);
      if (transport_->pace().backlog == 0) return true;
      if (!error_.ok() || Now() >= until) return false;
    }
  }

  std::optional<Mailbox::Message> Take(int tag, int from) {
    const MutexLock lock(mutex_);
    while (error_.ok()) {
      const auto packet = transport_->Poll();
      error_ = packet.status();
      if (!packet.ok() || !*packet) break;
      Json both = Json::from_cbor((*packet)->bytes, true, /*allow_exceptions=*/false);
      // Anything else comes from another version of the tool, whose rank then counts as lost.
      if (!both.is_array() || both.size() != 2 || !both[0].is_number_integer()) continue;
      arrived_[both[0].get<int>()].push_back({(*packet)->from, std::move(both[1])});
    }
    std::deque<Mailbox::Message>& queue = arrived_[tag];
    const auto found = std::ranges::find_if(
        queue, [&](const auto& one) { return from == Mailbox::kAnyRank || one.from == from; });
    if (found == queue.end()) return std::nullopt;
    Mailbox::Message message = std::move(*found);
    queue.erase(found);
    return message;
  }

  // A store has no hold on a launcher, which must end the others when it sees the status.
  void Abandon(int /*status*/, bool /*end_all*/) override {
    const MutexLock lock(mutex_);
    transport_->Close(Now() + kTimeToQuit);
  }

  const absl::Duration deadline_;
  const std::unique_ptr<internal::Transport> transport_;
  std::list<StoreMailbox> mailboxes_;
  internal::Mutex mutex_;  // The transport takes one call at a time.
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
  std::map<int, std::deque<Mailbox::Message>> arrived_ ABSL_GUARDED_BY(mutex_);  // By tag.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Job>> StartStoreJob(bool share_gpu, absl::Duration deadline) {
  COHORT_ASSIGN_OR_RETURN(Launch launch, EnvironmentBootstrap("tool"));
  auto job = std::make_unique<StoreJob>(share_gpu, deadline, std::move(launch));
  COHORT_RETURN_IF_ERROR(job->Connect());
  return job;
}

}  // namespace cohort::tools
