#include "pg/core/recorder.h"

#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "pg/core/hot_path.h"
#include "pg/core/json.h"

namespace cohort::internal {
namespace {

constexpr int kDumpFormatVersion = 1;
constexpr size_t kMostFailedKept = 32;

template <size_t kSize>
void CopyInto(char (&field)[kSize], std::string_view text) {
  field[text.copy(field, kSize - 1)] = '\0';
}

std::string Hex(uint64_t id) { return absl::StrCat(absl::Hex(id, absl::kZeroPad16)); }

}  // namespace

[[gnu::noinline]] void History::Count(const Transfer& transfer) {
  Transfers& counts = transfers_[transfer.peer];
  ++(transfer.direction == Transfer::kSend ? counts.sent : counts.received);
}

COHORT_HOT void History::Add(const Operation& operation, int64_t unix_nanos) {
  const std::lock_guard lock(mutex_);
  for (const Transfer& transfer : operation.transfers) Count(transfer);
  recent_[operations_++ % recent_.size()] = {
      operation.kind, operation.type, operation.count,
      operation.kind == Operation::kBatch ? 0 : ++collectives_, unix_nanos};
}

std::string History::DescribeLast() const {
  const std::lock_guard lock(mutex_);
  if (operations_ == 0) return absl::StrCat("work on \"", name_, "\"");
  const Entry& last = recent_[(operations_ - 1) % recent_.size()];
  return absl::StrCat(
      NameOf(last.kind),
      last.collective > 0 ? absl::StrCat(" (collective ", last.collective, ")") : "", " on \"",
      name_, "\" of ranks ", members_.ToString());
}

void History::MarkFailed(const absl::Status& why) {
  const std::lock_guard lock(mutex_);
  failure_ = why.message();
}

Recorder::Span::Span(Recorder& recorder, std::string_view name) : recorder_(recorder) {
  const std::lock_guard lock(recorder.mutex_);
  number_ = recorder.next_++;
  Event& event = *recorder.Find(number_);
  event = {{}, {}, absl::Now(), absl::InfiniteFuture(), gettid(), 0, {}};
  CopyInto(event.name, name);
}

Recorder::Span::~Span() {
  const std::lock_guard lock(recorder_.mutex_);
  if (Event* event = recorder_.Find(number_)) event->end = absl::Now();
}

void Recorder::Span::SetMeeting(uint64_t id, const Members& members) {
  const std::lock_guard lock(recorder_.mutex_);
  if (Event* event = recorder_.Find(number_)) {
    event->meeting = id;
    event->members = members;
  }
}

void Recorder::Span::SetOutcome(const absl::Status& status) {
  const std::lock_guard lock(recorder_.mutex_);
  if (Event* event = recorder_.Find(number_)) CopyInto(event->error, status.message());
}

Recorder::Event* Recorder::Find(int64_t number) {
  const int64_t capacity = std::ssize(events_);
  return next_ - number > capacity ? nullptr : &events_[number % capacity];
}

std::vector<Recorder::Event> Recorder::RecentEvents() const {
  const std::lock_guard lock(mutex_);
  std::vector<Event> events;
  for (int64_t number = std::max<int64_t>(next_ - std::ssize(events_), 0); number < next_;
       ++number) {
    events.push_back(events_[number % events_.size()]);
  }
  return events;
}

void Recorder::Watch(const std::shared_ptr<History>& history) {
  const std::lock_guard lock(mutex_);
  std::erase_if(histories_, [](const auto& entry) { return entry.expired(); });
  histories_.push_back(history);
}

void Recorder::KeepFailed(std::shared_ptr<History> history) {
  const std::lock_guard lock(mutex_);
  if (failed_.size() == kMostFailedKept) failed_.pop_front();
  failed_.push_back(std::move(history));
}

std::string Recorder::Dump(int rank, int size) const {
  Json calls = Json::array();
  for (const Event& event : RecentEvents()) {
    if (event.members.empty()) continue;
    calls.push_back({{"id", Hex(event.meeting)},
                     {"name", event.name},
                     {"members", event.members.ToVector()},
                     {"began_us", absl::ToUnixMicros(event.begin)},
                     {"finished", event.end != absl::InfiniteFuture()},
                     {"error", event.error}});
  }
  Json communicators = Json::array();
  const std::lock_guard lock(mutex_);
  for (const auto& entry : histories_) {
    const std::shared_ptr<History> history = entry.lock();
    if (history == nullptr) continue;
    const std::lock_guard history_lock(history->mutex_);
    Json recent = Json::array();
    for (int64_t i = std::max<int64_t>(history->operations_ - std::ssize(history->recent_), 0);
         i < history->operations_; ++i) {
      const History::Entry& operation = history->recent_[i % history->recent_.size()];
      recent.push_back({{"operation", NameOf(operation.kind)},
                        {"collective", operation.collective},
                        {"count", operation.count},
                        {"element_bytes", SizeOf(operation.type)},
                        {"began_us", operation.unix_nanos / 1000}});
    }
    Json transfers = Json::array();
    for (const auto& [place, counts] : history->transfers_) {
      transfers.push_back({{"peer", history->members_[place]},
                           {"sent", counts.sent},
                           {"received", counts.received}});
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

std::string Recorder::Trace(int rank) const {
  Json events = Json::array();
  events.push_back({{"name", "process_name"},
                    {"ph", "M"},
                    {"pid", rank},
                    {"args", {{"name", absl::StrCat("rank ", rank)}}}});
  const absl::Time now = absl::Now();
  for (const Event& event : RecentEvents()) {
    events.push_back({{"name", event.name},
                      {"ph", "X"},
                      {"pid", rank},
                      {"tid", event.thread},
                      {"ts", absl::ToUnixMicros(event.begin)},
                      {"dur", absl::ToInt64Microseconds(std::min(event.end, now) - event.begin)},
                      {"args", {{"error", event.error}}}});
  }
  return ToText({{"traceEvents", events}});
}

}  // namespace cohort::internal
