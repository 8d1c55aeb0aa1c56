#pragma once

#include <map>
#include <optional>
#include <set>

#include "absl/time/time.h"
#include "tools/common/job.h"
#include "tools/common/mailbox.h"
#include "tools/stress/record.h"
#include "tools/stress/settings.h"

namespace cohort::tools::stress {

// Makes SIGINT and SIGTERM end the run in good order. Call it first.
void CatchSignals();

// Runs the cycles on a second thread and sees to it that the run ends, with a report, whatever that
// thread, the library and the other ranks do. It never makes a call that can wait.
//
// When a rank ends, fails or gets a signal it tells all ranks, and each answers likewise. Those
// that do not answer are lost. The lowest that does collects the records, writes the report and
// hands out the exit status. After a signal or a failure it first writes a draft, within half a
// second, since mpirun follows SIGTERM with SIGKILL after one.
class Supervisor {
 public:
  Supervisor(const Settings& settings, Job& job)
      : settings_(settings),
        job_(job),
        mailbox_(job.NewMailbox(/*tag=*/1)),
        runners_(job.NewMailbox(/*tag=*/2)),
        recorder_(job.rank()) {}

  // Gives the exit status. If a rank is lost, the job cannot end in good order, and it ends the
  // process.
  int Run();

 private:
  // The first item of a message.
  enum Kind {
    kPresent,
    kUrgent,  // Present, and there has been a signal.
    kHalt,    // Present, and there has been a failure.
    kDraft,   // With a record so far.
    kFinal,   // With a final record.
    kEnd,     // With the exit status.
    kBroken,  // The end of a job that has lost a rank.
  };

  struct Ending {
    int status;
    bool broken;
  };

  // Takes over which ranks the library has named. They are not waited for, nor listened to.
  void NoteGone();
  std::optional<Ending> Listen();
  void Announce(Kind kind);
  int Reporter() const { return *present_.begin(); }
  void Draft();
  std::optional<Ending> Conclude();
  Ending ConcludeAlone();
  Ending Publish(bool draft);

  const Settings& settings_;
  Job& job_;
  Mailbox& mailbox_;
  Mailbox& runners_;
  Recorder recorder_;

  absl::Status link_;  // Once it is not OK, this rank is cut off.
  std::set<Kind> announced_;
  std::optional<Instant> closing_since_;
  std::optional<Instant> urgent_since_;
  std::set<int> present_;
  std::set<int> gone_;
  std::map<int, Record> records_;
  std::set<int> finished_;  // The ranks whose record is final.
  int draft_steps_ = 0;
  int sent_to_ = -1;
  Instant sent_at_;
};

}  // namespace cohort::tools::stress
