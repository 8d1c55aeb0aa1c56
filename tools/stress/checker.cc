#include "tools/stress/checker.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "absl/strings/str_cat.h"

namespace cohort::tools::stress {
namespace {

bool OnHost(const Subject& subject) { return subject.group.backend() == Backend::kHost; }

// A member's first element: 40 bits, so that sums over any world fit.
int64_t Base(const Subject& subject, int place, uint64_t round) {
  const std::string key =
      absl::StrCat(subject.group.name(), "/", subject.members[place], "/", round);
  return static_cast<int64_t>(std::hash<std::string>()(key) >> 24);
}

void Append(Checker::Values& values, const Checker::Values& more) {
  values.insert(values.end(), more.begin(), more.end());
}

}  // namespace

Checker::Checker(std::shared_ptr<const gpu::Device> device, size_t capacity, Recorder& recorder,
                 absl::Duration deadline)
    : device_(std::move(device)),
      capacity_(capacity),
      recorder_(recorder),
      deadline_(deadline),
      host_(2 * capacity) {}

absl::StatusOr<std::unique_ptr<Checker>> Checker::Create(std::shared_ptr<const gpu::Device> device,
                                                         size_t capacity, Recorder& recorder,
                                                         absl::Duration deadline) {
  std::unique_ptr<Checker> checker(new Checker(std::move(device), capacity, recorder, deadline));
  if (const std::shared_ptr<const gpu::Device>& gpu = checker->device_) {
    const size_t bytes = 2 * capacity * sizeof(int64_t);
    COHORT_ASSIGN_OR_RETURN(checker->stream_, gpu::MakeStream(gpu));
    COHORT_ASSIGN_OR_RETURN(checker->memory_, gpu::MakeDeviceMemory(gpu, bytes));
    void* pinned = nullptr;
    COHORT_RETURN_IF_ERROR(COHORT_CU(gpu->driver(), cuMemHostAlloc, &pinned, bytes, 0));
    checker->pinned_ = static_cast<int64_t*>(pinned);
  }
  return checker;
}

Checker::~Checker() {
  if (pinned_ == nullptr) return;
  const gpu::ScopedContext current(*device_);
  device_->driver().cuStreamSynchronize(stream());
  device_->driver().cuMemFreeHost(pinned_);
}

int64_t* Checker::in(const Subject& subject) {
  return OnHost(subject) ? host_.data() : reinterpret_cast<int64_t*>(memory_.get());
}

Checker::Values Checker::Of(const Subject& subject, int place, size_t count, size_t first) const {
  Values values(count);
  std::iota(values.begin(), values.end(), Base(subject, place, round_) + first);
  return values;
}

Checker::Values Checker::Sum(const Subject& subject, size_t count, size_t first) const {
  int64_t bases = 0;
  for (int place = 0; place < subject.size(); ++place) bases += Base(subject, place, round_);
  Values values(count);
  for (size_t i = 0; i < count; ++i) values[i] = bases + subject.size() * (first + i);
  return values;
}

Checker::Values Checker::Joined(const Subject& subject, size_t count, size_t first) const {
  Values values;
  for (int place = 0; place < subject.size(); ++place) {
    Append(values, Of(subject, place, count, first));
  }
  return values;
}

absl::Status Checker::Put(const Subject& subject, int64_t* to, const Values& values) {
  recorder_.Tick();
  if (recorder_.halted()) return absl::CancelledError("the run has halted");
  if (OnHost(subject)) {
    std::ranges::copy(values, to);
    return absl::OkStatus();
  }
  int64_t* const from = pinned_ + queued_;
  queued_ += values.size();
  std::ranges::copy(values, from);
  return COHORT_CU(device_->driver(), cuMemcpyAsync, gpu::Address(to), gpu::Address(from),
                   values.size() * sizeof(int64_t), stream());
}

absl::Status Checker::Wait(const Subject& subject, std::string_view what) {
  recorder_.Tick();
  // The library's watchdog has the first word.
  Backoff backoff(recorder_, deadline_ + absl::Seconds(1));
  const std::string waiting_for = absl::StrCat("the ", what, " on ", subject.group.name());
  while (true) {
    const CUresult result = device_->driver().cuStreamQuery(stream());
    if (result != CUDA_ERROR_NOT_READY) {
      queued_ = 0;
      return device_->driver().Check(result, "cuStreamQuery");
    }
    COHORT_RETURN_IF_ERROR(backoff.Sleep(waiting_for));
  }
}

absl::Status Checker::Expect(const Subject& subject, std::string_view what, const int64_t* at,
                             const Values& expected) {
  if (!OnHost(subject)) {
    if (!expected.empty()) {
      COHORT_RETURN_IF_ERROR(COHORT_CU(device_->driver(), cuMemcpyAsync,
                                       gpu::Address(pinned_ + capacity_), gpu::Address(at),
                                       expected.size() * sizeof(int64_t), stream()));
    }
    COHORT_RETURN_IF_ERROR(Wait(subject, what));
    at = pinned_ + capacity_;
  }
  const auto [right, found] = std::mismatch(expected.begin(), expected.end(), at);
  if (compares_ && right != expected.end()) {
    // An abort ends kernels early, and is a failure of its own.
    COHORT_RETURN_IF_ERROR(subject.group.Synchronize(stream()));
    recorder_.Wrong(absl::StrCat("the ", what, " on ", subject.group.name(), " gave ", *found,
                                 " at element ", found - at, ", not ", *right));
  }
  return absl::OkStatus();
}

absl::Status Checker::AllReduce(const Subject& subject, size_t count) {
  COHORT_RETURN_IF_ERROR(Put(subject, in(subject), Of(subject, subject.place, count)));
  COHORT_RETURN_IF_ERROR(
      subject.group.AllReduce(in(subject), out(subject), count, kInt64, kSum, stream()));
  return Expect(subject, "all-reduce", out(subject), Sum(subject, count));
}

absl::Status Checker::AllReduceAt(const Subject& subject, int64_t* buffer, size_t count) {
  COHORT_RETURN_IF_ERROR(Put(subject, buffer, Of(subject, subject.place, count)));
  COHORT_RETURN_IF_ERROR(subject.group.AllReduce(buffer, buffer, count, kInt64, kSum, stream()));
  return Expect(subject, "all-reduce in place", buffer, Sum(subject, count));
}

absl::Status Checker::AllGather(const Subject& subject) {
  COHORT_RETURN_IF_ERROR(Put(subject, in(subject), Of(subject, subject.place, kCount)));
  COHORT_RETURN_IF_ERROR(
      subject.group.AllGather(in(subject), out(subject), kCount, kInt64, stream()));
  return Expect(subject, "all-gather", out(subject), Joined(subject, kCount));
}

absl::Status Checker::ReduceScatter(const Subject& subject) {
  COHORT_RETURN_IF_ERROR(
      Put(subject, in(subject), Of(subject, subject.place, kCount * subject.size())));
  COHORT_RETURN_IF_ERROR(
      subject.group.ReduceScatter(in(subject), out(subject), kCount, kInt64, kSum, stream()));
  return Expect(subject, "reduce-scatter", out(subject),
                Sum(subject, kCount, kCount * subject.place));
}

absl::Status Checker::Broadcast(const Subject& subject) {
  COHORT_RETURN_IF_ERROR(Put(subject, in(subject), Of(subject, subject.place, kCount)));
  COHORT_RETURN_IF_ERROR(
      subject.group.Broadcast(in(subject), kCount, kInt64, Root(subject), stream()));
  return Expect(subject, "broadcast", in(subject), Of(subject, Root(subject), kCount));
}

absl::Status Checker::Reduce(const Subject& subject) {
  // From element 1 on, since `out` may still hold the all-reduce's sums.
  COHORT_RETURN_IF_ERROR(Put(subject, in(subject), Of(subject, subject.place, kCount, 1)));
  COHORT_RETURN_IF_ERROR(subject.group.Reduce(in(subject), out(subject), kCount, kInt64, kSum,
                                              Root(subject), stream()));
  return Expect(subject, "reduce", out(subject),
                subject.place == Root(subject) ? Sum(subject, kCount, 1) : Values());
}

absl::Status Checker::AllToAll(const Subject& subject) {
  COHORT_RETURN_IF_ERROR(
      Put(subject, in(subject), Of(subject, subject.place, kCount * subject.size(), 2)));
  COHORT_RETURN_IF_ERROR(
      subject.group.AllToAll(in(subject), out(subject), kCount, kInt64, stream()));
  return Expect(subject, "all-to-all", out(subject),
                Joined(subject, kCount, 2 + kCount * subject.place));
}

absl::Status Checker::UnevenAllToAll(const Subject& subject) {
  const auto count = [](int from, int to) -> size_t { return (2 * from + to + 1) % 5; };
  Values sent;
  Values expected;
  std::vector<size_t> sent_counts;
  std::vector<size_t> expected_counts;
  for (int peer = 0; peer < subject.size(); ++peer) {
    sent_counts.push_back(count(subject.place, peer));
    expected_counts.push_back(count(peer, subject.place));
    Append(sent, Of(subject, subject.place, sent_counts.back(), kCount * peer));
    Append(expected, Of(subject, peer, expected_counts.back(), kCount * subject.place));
  }
  COHORT_RETURN_IF_ERROR(Put(subject, in(subject), sent));
  COHORT_RETURN_IF_ERROR(subject.group.AllToAll(in(subject), sent_counts, out(subject),
                                                expected_counts, kInt64, stream()));
  return Expect(subject, "uneven all-to-all", out(subject), expected);
}

absl::Status Checker::Ring(const Subject& subject) {
  const int next = (subject.place + 1) % subject.size();
  const int previous = (subject.place + subject.size() - 1) % subject.size();
  COHORT_RETURN_IF_ERROR(Put(subject, in(subject), Of(subject, subject.place, kCount, 3)));
  const std::array<Transfer, 2> transfers = {
      Transfer{Transfer::kSend, in(subject), kCount, kInt64, next},
      Transfer{Transfer::kReceive, out(subject), kCount, kInt64, previous}};
  COHORT_RETURN_IF_ERROR(subject.group.Batch(transfers, stream()));
  return Expect(subject, "batch of send and receive", out(subject),
                Of(subject, previous, kCount, 3));
}

absl::Status Checker::Relay(const Subject& subject) {
  COHORT_RETURN_IF_ERROR(Put(subject, in(subject), Of(subject, subject.place, kCount)));
  if (subject.place > 0) {
    COHORT_RETURN_IF_ERROR(
        subject.group.Receive(in(subject), kCount, kInt64, subject.place - 1, stream()));
  }
  recorder_.Tick();
  if (subject.place + 1 < subject.size()) {
    COHORT_RETURN_IF_ERROR(
        subject.group.Send(in(subject), kCount, kInt64, subject.place + 1, stream()));
  }
  return Expect(subject, "relay of send and receive", in(subject), Of(subject, 0, kCount));
}

absl::Status Checker::Barrier(const Subject& subject) {
  recorder_.Tick();
  return subject.group.Barrier(stream());
}

}  // namespace cohort::tools::stress
