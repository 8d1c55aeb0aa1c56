#include "tools/stress/supervisor.h"

#include <atomic>
#include <csignal>
#include <future>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "tools/common/output.h"
#include "tools/stress/render.h"
#include "tools/stress/runner.h"
#include "tools/stress/verdict.h"

namespace cohort::tools::stress {
namespace {

constexpr absl::Duration kPollPeriod = absl::Milliseconds(10);
// A rank that sends no answer for this long is lost.
constexpr absl::Duration kRollCall = absl::Seconds(3);
// How far past the deadline a call may run before the rank is stuck. The library takes up to 2 s.
constexpr absl::Duration kOverrun = absl::Seconds(4);
// The time for ranks to answer before a draft, and again for their records to arrive.
constexpr absl::Duration kDraftStep = absl::Milliseconds(250);

std::atomic<int> caught_signal = 0;

}  // namespace

void CatchSignals() {
  struct sigaction action = {};
  action.sa_handler = [](int number) { caught_signal = number; };
  action.sa_flags = SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
  std::signal(SIGPIPE, SIG_IGN);  // The reports are due even if nobody reads the progress.
}

int Supervisor::Run() {
  Runner runner(settings_, job_, runners_, recorder_);
  const std::shared_future<void> run = std::async(std::launch::async, [&] { runner.Run(); });
  std::jthread aborter;
  bool stuck = false;
  std::optional<Ending> ending;
  // Listening comes first: a frozen rank that mpirun wakes must learn that the job has ended.
  while (!(ending = Listen())) {
    if (const int number = caught_signal.exchange(0)) {
      recorder_.Interrupt(number == SIGINT ? "SIGINT" : "SIGTERM");
      Announce(kUrgent);
    }
    const bool done = EndsWithin(run, absl::ZeroDuration());
    if (!done && !stuck && recorder_.SinceTick() > settings_.options.deadline + kOverrun) {
      stuck = true;
      recorder_.MarkStuck();
    }
    NoteGone();
    const bool all_present = std::ssize(present_) + std::ssize(gone_) == job_.size();
    const bool called = all_present || (closing_since_ && Now() - *closing_since_ > kRollCall);
    const bool silence = called && !all_present;
    link_.Update(job_.CheckLink(silence ? kRollCall / 2 : settings_.options.deadline + kOverrun));
    if (!link_.ok()) recorder_.Fail(link_);
    if (silence) recorder_.Halt();
    if (recorder_.halted()) {
      Announce(kHalt);
      if (!aborter.joinable()) {
        // Again and again, since the runner may just be starting another call.
        aborter = std::jthread([&runner, run] {
          do {
            runner.Abort();
          } while (!EndsWithin(run, absl::Milliseconds(250)));
        });
      }
    }
    if (done) Announce(kPresent);
    if (!link_.ok() && (done || stuck)) {
      ending = ConcludeAlone();
    } else if (called && (done || stuck)) {
      ending = Conclude();
    }
    if (ending) break;
    Draft();
    if (done) {
      absl::SleepFor(kPollPeriod / 4);
    } else {
      EndsWithin(run, kPollPeriod);
    }
  }
  if (ending->broken) job_.Quit(ending->status, /*end_all=*/sent_to_ == job_.rank());
  return ending->status;
}

void Supervisor::NoteGone() {
  bool counted_out = false;
  recorder_.Update([&](const Record& record) {
    gone_.insert(record.gone.begin(), record.gone.end());
    counted_out = record.counted_out;
  });
  for (const int rank : gone_) present_.erase(rank);
  if (!counted_out) return;
  Complain(
      absl::StrCat("rank ", job_.rank(), " was counted as lost, and the job goes on without it"));
  job_.Quit(kExitFailure);
}

std::optional<Supervisor::Ending> Supervisor::Listen() {
  while (const std::optional<Mailbox::Message> message = mailbox_.Poll()) {
    if (gone_.contains(message->from)) continue;
    const Kind kind = message->value[0];
    if (kind == kEnd || kind == kBroken) return Ending{message->value[1], kind == kBroken};
    present_.insert(message->from);
    Announce(kPresent);
    if (kind == kHalt) recorder_.Halt();
    if (kind == kUrgent && !urgent_since_) urgent_since_ = Now();
    if ((kind == kDraft || kind == kFinal) && !finished_.contains(message->from)) {
      if (std::optional<Record> record = DecodeRecord(message->value[1])) {
        records_[message->from] = *std::move(record);
        if (kind == kFinal) finished_.insert(message->from);
      }
    }
  }
  return std::nullopt;
}

void Supervisor::Announce(Kind kind) {
  if (!announced_.insert(kind).second) return;
  if (!closing_since_) closing_since_ = Now();
  if (kind != kPresent && !urgent_since_) urgent_since_ = Now();
  present_.insert(job_.rank());
  for (int rank = 0; rank < job_.size(); ++rank) {
    if (rank != job_.rank() && !gone_.contains(rank)) mailbox_.Post(rank, Json::array({kind}));
  }
}

void Supervisor::Draft() {
  if (!urgent_since_ || draft_steps_ == 2) return;
  if (Now() - *urgent_since_ < kDraftStep * (draft_steps_ + 1)) return;
  ++draft_steps_;
  if (draft_steps_ == 1) {
    mailbox_.Post(Reporter(), {kDraft, EncodeRecord(recorder_.Copy())});
  } else if (Reporter() == job_.rank() && job_.CheckLink(kDraftStep).ok()) {
    Publish(/*draft=*/true);
  }
}

std::optional<Supervisor::Ending> Supervisor::Conclude() {
  if (sent_to_ != Reporter()) {
    sent_to_ = Reporter();
    sent_at_ = Now();
    mailbox_.Post(sent_to_, {kFinal, EncodeRecord(recorder_.Copy())});
  }
  // A rank can also be lost after it has answered.
  const absl::Duration patience = settings_.options.deadline + 2 * kOverrun;
  const absl::Duration waited = Now() - sent_at_;
  if (Reporter() != job_.rank()) {
    if (waited > patience + kOverrun) present_.erase(Reporter());
    return std::nullopt;
  }
  if (waited > patience) {
    std::erase_if(present_, [&](int rank) { return !finished_.contains(rank); });
  }
  for (const int rank : present_) {
    if (!finished_.contains(rank)) return std::nullopt;
  }

  const Ending ending = Publish(/*draft=*/false);
  for (int rank = 0; rank < job_.size(); ++rank) {
    if (rank == job_.rank() || gone_.contains(rank)) continue;
    mailbox_.Post(rank, {ending.broken ? kBroken : kEnd, ending.status});
  }
  mailbox_.Flush(20 * kPollPeriod);
  return ending;
}

// Every rank may be cut off, so the first one reports what it has, and calls no other lost.
Supervisor::Ending Supervisor::ConcludeAlone() {
  Complain(absl::StrCat("rank ", job_.rank(), " is cut off: ", link_.message()));
  if (job_.rank() == 0) {
    recorder_.Update([&](Record& record) {
      record.failure = link_.message();
      record.absent.clear();
    });
    records_[0] = recorder_.Copy();
    for (int rank = 0; rank < job_.size(); ++rank) present_.insert(rank);
    Publish(/*draft=*/false);
  }
  return {kExitFailure, /*broken=*/true};
}

Supervisor::Ending Supervisor::Publish(bool draft) {
  std::vector<Record> records;
  std::vector<int> silent;
  for (int rank = 0; rank < job_.size(); ++rank) {
    if (gone_.contains(rank)) continue;
    if (!present_.contains(rank)) {
      silent.push_back(rank);
    } else if (const auto record = records_.find(rank); record != records_.end()) {
      records.push_back(record->second);
    }
  }
  if (records.empty()) records.push_back(recorder_.Copy());
  const Summary summary = Summarize(settings_, job_.size(), std::move(records), silent);
  Ending ending = {ExitStatus(summary.verdict), !summary.lost.empty() || !gone_.empty()};
  for (const Record& record : summary.records) {
    // MPI may be half way through making a communicator, on which MPI_Finalize crashes.
    if (record.timed_out && summary.verdict == Verdict::kFailed) ending.broken = true;
    if (record.usage_error.empty()) continue;
    if (!draft) Complain(record.usage_error);
    return {kExitUsage, ending.broken};
  }

  const auto write = [&](const std::string& path, std::string (*render)(const Summary&)) {
    // Only a file can be written twice.
    if (path.empty() || (draft && !IsFile(path))) return;
    if (const absl::Status written = WriteReport(path, render(summary)); !written.ok()) {
      Complain(written.message());
      if (ending.status == kExitClean) ending.status = kExitFailure;
    }
  };
  write(settings_.json, RenderJson);
  write(settings_.junit, RenderJunit);
  write(settings_.html, RenderHtml);
  if (draft) {
    Complain(absl::StrCat("tearing down; so far: ", summary.headline));
  } else {
    Say(settings_, RenderText(summary));
  }
  return ending;
}

}  // namespace cohort::tools::stress
