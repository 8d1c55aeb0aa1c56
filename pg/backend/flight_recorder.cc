#include "pg/backend/flight_recorder.h"

#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/hot_path.h"
#include "base/json.h"

namespace cohort::internal {
namespace {

constexpr int kDumpFormatVersion = 1;
constexpr size_t kMostFailedKept = 32;

template <size_t kSize>
void CopyInto(char (&field)[kSize], std::string_view text) {
  field[text.copy(field, kSize - 1)] = '\0';
}

std::string Hex(uint64_t id) { return absl::StrCat(absl::Hex(id, absl::kZeroPad16)); }

int64_t UnixMicros(absl::Time zero, Instant instant) {
  return absl::ToUnixMicros(zero + (instant - Instant()));
}

}  // namespace

[[gnu::noinline]] void History::Count(const Transfer& transfer) {
  Transfers& counts = transfers_[transfer.peer];
  ++(transfer.direction == Transfer::kSend ? counts.sent : counts.received);
}

COHORT_HOT void History::Add(const Operation& operation, Instant began) {
  const MutexLock lock(mutex_);
  for (const Transfer& transfer : operation.transfers) Count(transfer);
  recent_[operations_++ % recent_.size()] = {
      operation.kind, operation.type, operation.count,
      operation.kind == Operation::kBatch ? 0 : ++collectives_, began};
}

int64_t History::collectives() const {
  const MutexLock lock(mutex_);
  return collectives_;
}

int64_t History::NetSends() const {
  const MutexLock lock(mutex_);
  int64_t net = 0;
  for (const auto& [place, counts] : transfers_) net += counts.sent - counts.received;
  return net;
}

std::string History::DescribeLast() const {
  const MutexLock lock(mutex_);
  if (operations_ == 0) return absl::StrCat("work on \"", name_, "\"");
  const Entry& last = recent_[(operations_ - 1) % recent_.size()];
  return absl::StrCat(
      NameOf(last.kind),
      last.collective > 0 ? absl::StrCat(" (collective ", last.collective, ")") : "", " on \"",
      name_, "\" of ranks ", members_.ToString());
}

void History::MarkFailed(const absl::Status& why) {
  const MutexLock lock(mutex_);
  failure_ = why.message();
}

FlightRecorder::Span::Span(FlightRecorder& recorder, std::string_view name) : recorder_(recorder) {
  const MutexLock lock(recorder.mutex_);
  number_ = recorder.next_++;
  Event& event = *recorder.Find(number_);
  event = {{}, {}, Now(), Instant::Never(), gettid(), 0, {}};
  CopyInto(event.name, name);
}

FlightRecorder::Span::~Span() {
  const MutexLock lock(recorder_.mutex_);
  if (Event* event = recorder_.Find(number_)) event->end = Now();
}

void FlightRecorder::Span::SetRendezvous(uint64_t id, const Members& members) {
  const MutexLock lock(recorder_.mutex_);
  if (Event* event = recorder_.Find(number_)) {
    event->rendezvous = id;
    event->members = members;
  }
}

void FlightRecorder::Span::SetOutcome(const absl::Status& status) {
  const MutexLock lock(recorder_.mutex_);
  if (Event* event = recorder_.Find(number_)) CopyInto(event->error, status.message());
}

FlightRecorder::Event* FlightRecorder::Find(int64_t number) {
  const int64_t capacity = std::ssize(events_);
  return next_ - number > capacity ? nullptr : &events_[number % capacity];
}

std::vector<FlightRecorder::Event> FlightRecorder::RecentEvents() const {
  const MutexLock lock(mutex_);
  std::vector<Event> events;
  for (int64_t number = std::max<int64_t>(next_ - std::ssize(events_), 0); number < next_;
       ++number) {
    events.push_back(events_[number % events_.size()]);
  }
  return events;
}

void FlightRecorder::Watch(const std::shared_ptr<History>& history) {
  const MutexLock lock(mutex_);
  if (histories_.size() >= sweep_at_) {
    std::erase_if(histories_, [](const auto& entry) { return entry.expired(); });
    sweep_at_ = 2 * histories_.size();
  }
  histories_.push_back(history);
}

void FlightRecorder::KeepFailed(std::shared_ptr<History> history) {
  const MutexLock lock(mutex_);
  if (failed_.size() == kMostFailedKept) failed_.pop_front();
  failed_.push_back(std::move(history));
}

std::string FlightRecorder::Dump(int rank, int size) const {
  const absl::Time zero = WallTimeAtZero();
  Json calls = Json::array();
  for (const Event& event : RecentEvents()) {
    if (event.members.empty()) continue;
    calls.push_back({{"id", Hex(event.rendezvous)},
                     {"name", event.name},
                     {"members", event.members.ToVector()},
                     {"began_us", UnixMicros(zero, event.begin)},
                     {"finished", event.end != Instant::Never()},
                     {"error", event.error}});
  }
  Json communicators = Json::array();
  const MutexLock lock(mutex_);
  for (const auto& entry : histories_) {
    const std::shared_ptr<History> history = entry.lock();
    if (history == nullptr) continue;
    const MutexLock history_lock(history->mutex_);
    Json recent = Json::array();
    for (int64_t i = std::max<int64_t>(history->operations_ - std::ssize(history->recent_), 0);
         i < history->operations_; ++i) {
      const History::Entry& operation = history->recent_[i % history->recent_.size()];
      recent.push_back({{"operation", NameOf(operation.kind)},
                        {"collective", operation.collective},
                        {"count", operation.count},
                        {"element_bytes", SizeOf(operation.type)},
                        {"began_us", UnixMicros(zero, operation.began)}});
    }
    Json transfers = Json::array();
    for (const auto& [place, counts] : history->transfers_) {
      const int peer = history->order_.empty() ? history->members_[place] : history->order_[place];
      transfers.push_back({{"peer", peer}, {"sent", counts.sent}, {"received", counts.received}});
    }
    communicators.push_back({{"id", Hex(history->id_)},
                             {"name", history->name_},
                             {"members", history->members_.ToVector()},
                             {"collectives", history->collectives_},
                             {"recent", recent},
                             {"transfers", transfers},
                             {"error", history->failure_}});
  }
  return ToText({{"format_version", kDumpFormatVersion},
                 {"kind", "cohort-dump"},
                 {"rank", rank},
                 {"size", size},
                 {"calls", calls},
                 {"communicators", communicators}});
}

std::string FlightRecorder::Trace(int rank) const {
  Json events = Json::array();
  events.push_back({{"name", "process_name"},
                    {"ph", "M"},
                    {"pid", rank},
                    {"args", {{"name", absl::StrCat("rank ", rank)}}}});
  const absl::Time zero = WallTimeAtZero();
  const Instant now = Now();
  for (const Event& event : RecentEvents()) {
    events.push_back({{"name", event.name},
                      {"ph", "X"},
                      {"pid", rank},
                      {"tid", event.thread},
                      {"ts", UnixMicros(zero, event.begin)},
                      {"dur", absl::ToInt64Microseconds(std::min(event.end, now) - event.begin)},
                      {"args", {{"error", event.error}}}});
  }
  return ToText({{"traceEvents", events}});
}

}  // namespace cohort::internal
