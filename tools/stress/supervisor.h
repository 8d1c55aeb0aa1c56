#pragma once

#include <map>
#include <optional>
#include <set>

#include "absl/time/time.h"
#include "tools/mpi_job.h"
#include "tools/stress/mailbox.h"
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
  // Both mailboxes must outlive the job.
  Supervisor(const Settings& settings, const MpiJob& job, Mailbox& own, Mailbox& runners)
      : settings_(settings), job_(job), mailbox_(own), runners_(runners), recorder_(job.rank()) {}

  // Gives the exit status. If a rank is lost, MPI cannot be finalized, and it ends the process.
  int Run();

 private:
  // The first byte of a message.
  enum Kind : char {
    kPresent = 'P',
    kUrgent = 'U',  // Present, and there has been a signal.
    kHalt = 'H',    // Present, and there has been a failure.
    kDraft = 'D',   // With a record so far.
    kFinal = 'F',   // With a final record.
    kEnd = 'E',     // With the exit status.
    kBroken = 'B',  // The end of a job that has lost a rank.
  };

  struct Ending {
    int status;
    bool broken;
  };

  std::optional<Ending> Listen();
  void Announce(Kind kind);
  int Reporter() const { return *present_.begin(); }
  void Draft();
  std::optional<Ending> Conclude();
  Ending Publish(bool draft);

  const Settings& settings_;
  const MpiJob& job_;
  Mailbox& mailbox_;
  Mailbox& runners_;
  Recorder recorder_;

  std::set<Kind> announced_;
  std::optional<absl::Duration> closing_since_;
  std::optional<absl::Duration> urgent_since_;
  std::set<int> present_;
  std::map<int, Record> records_;
  std::set<int> finished_;  // The ranks whose record is final.
  int draft_steps_ = 0;
  int sent_to_ = -1;
  absl::Duration sent_at_;
};

}  // namespace cohort::tools::stress
