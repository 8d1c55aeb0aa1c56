#include "tools/stress/supervisor.h"

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "tools/output.h"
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
  const auto done_within = [run](absl::Duration time) {
    return run.wait_for(absl::ToChronoMilliseconds(time)) == std::future_status::ready;
  };
  std::jthread aborter;
  bool stuck = false;
  std::optional<Ending> ending;
  // Listening comes first: a frozen rank that mpirun wakes must learn that the job has ended.
  while (!(ending = Listen())) {
    if (const int number = caught_signal.exchange(0)) {
      recorder_.Interrupt(number == SIGINT ? "SIGINT" : "SIGTERM");
      Announce(kUrgent);
    }
    const bool done = done_within(absl::ZeroDuration());
    if (!done && !stuck && recorder_.SinceTick() > settings_.options.deadline + kOverrun) {
      stuck = true;
      recorder_.MarkStuck();
    }
    const bool all_present = std::ssize(present_) == job_.size();
    const bool called = all_present || (closing_since_ && Uptime() - *closing_since_ > kRollCall);
    if (called && !all_present) recorder_.Halt();
    if (recorder_.halted()) {
      Announce(kHalt);
      if (!aborter.joinable()) {
        // Again and again, since the runner may just be starting another call.
        aborter = std::jthread([&runner, done_within] {
          do {
            runner.Abort();
          } while (!done_within(absl::Milliseconds(250)));
        });
      }
    }
    if (done) Announce(kPresent);
    if (called && (done || stuck)) ending = Conclude();
    if (ending) break;
    Draft();
    if (done) {
      absl::SleepFor(kPollPeriod / 4);
    } else {
      done_within(kPollPeriod);
    }
  }
  if (!ending->broken) return ending->status;

  std::fflush(nullptr);
  // Nothing less makes mpirun end a frozen rank when it was told to let the job go on.
  if (sent_to_ == job_.rank()) MPI_Abort(MPI_COMM_WORLD, ending->status);
  std::_Exit(ending->status);
}

std::optional<Supervisor::Ending> Supervisor::Listen() {
  while (const std::optional<Mailbox::Message> message = mailbox_.Poll()) {
    const auto kind = static_cast<Kind>(message->text[0]);
    if (kind == kEnd || kind == kBroken) return Ending{message->text[1], kind == kBroken};
    present_.insert(message->from);
    Announce(kPresent);
    if (kind == kHalt) recorder_.Halt();
    if (kind == kUrgent && !urgent_since_) urgent_since_ = Uptime();
    if ((kind == kDraft || kind == kFinal) && !finished_.contains(message->from)) {
      if (std::optional<Record> record = DecodeRecord(message->text.substr(1))) {
        records_[message->from] = *std::move(record);
        if (kind == kFinal) finished_.insert(message->from);
      }
    }
  }
  return std::nullopt;
}

void Supervisor::Announce(Kind kind) {
  if (!announced_.insert(kind).second) return;
  if (!closing_since_) closing_since_ = Uptime();
  if (kind != kPresent && !urgent_since_) urgent_since_ = Uptime();
  present_.insert(job_.rank());
  for (int rank = 0; rank < job_.size(); ++rank) {
    if (rank != job_.rank()) mailbox_.Post(rank, std::string(1, kind));
  }
}

void Supervisor::Draft() {
  if (!urgent_since_ || draft_steps_ == 2) return;
  if (Uptime() - *urgent_since_ < kDraftStep * (draft_steps_ + 1)) return;
  ++draft_steps_;
  if (draft_steps_ == 1) {
    mailbox_.Post(Reporter(), static_cast<char>(kDraft) + EncodeRecord(recorder_.Copy()));
  } else if (Reporter() == job_.rank()) {
    Publish(/*draft=*/true);
  }
}

std::optional<Supervisor::Ending> Supervisor::Conclude() {
  if (sent_to_ != Reporter()) {
    sent_to_ = Reporter();
    sent_at_ = Uptime();
    mailbox_.Post(sent_to_, static_cast<char>(kFinal) + EncodeRecord(recorder_.Copy()));
  }
  // A rank can also be lost after it has answered.
  const absl::Duration patience = settings_.options.deadline + 2 * kOverrun;
  const absl::Duration waited = Uptime() - sent_at_;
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
    if (rank == job_.rank()) continue;
    mailbox_.Post(rank, {ending.broken ? kBroken : kEnd, static_cast<char>(ending.status)});
  }
  for (int i = 0; i < 20 && !mailbox_.Sent(); ++i) absl::SleepFor(kPollPeriod);
  return ending;
}

Supervisor::Ending Supervisor::Publish(bool draft) {
  std::vector<Record> records;
  std::vector<int> silent;
  for (int rank = 0; rank < job_.size(); ++rank) {
    if (!present_.contains(rank)) {
      silent.push_back(rank);
    } else if (const auto record = records_.find(rank); record != records_.end()) {
      records.push_back(record->second);
    }
  }
  if (records.empty()) records.push_back(recorder_.Copy());
  const Summary summary = Summarize(settings_, job_.size(), std::move(records), silent);
  Ending ending = {ExitStatus(summary.verdict), !summary.lost.empty()};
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
