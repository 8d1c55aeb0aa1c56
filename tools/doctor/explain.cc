#include "tools/doctor/explain.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_join.h"
#include "topology/names.h"

namespace cohort::tools::doctor {
namespace {

using internal::Quoted;

// Some ranks cannot go on before others do: those of the finding.
struct Wait {
  Ranks waiters;
  Finding finding;
};

// What a rank's record says of the rank as a whole.
struct Timeline {
  int64_t first_call = INT64_MAX;
  bool from_start = false;  // Whether no call has yet dropped out of the record.
  int64_t last_call = -1;
  std::string last_call_name;
  int64_t last_success = -1;  // Of a call that a job makes only when it is well.
  int64_t latest = -1;
  std::string latest_text = "empty";
};

std::string GroupText(const Dumps::Communicator& communicator) {
  return absl::StrCat(Quoted(communicator.name), " [", communicator.members.ToString(), "]");
}

std::string OperationText(const Dumps::Use& use, int64_t number) {
  const auto found = std::ranges::find(use.recent, number, &Dumps::Operation::collective);
  return absl::StrCat("collective ", number,
                      found == use.recent.end() ? "" : absl::StrCat(" (", found->kind, ")"));
}

class Explainer {
 public:
  explicit Explainer(const Dumps& dumps) : dumps_(dumps) {
    for (const auto& [rank, file] : dumps.files) timelines_[rank] = {};
    for (const auto& [id, call] : dumps.calls) {
      for (const auto& [rank, attendance] : call.by_rank) Record(timelines_[rank], attendance);
    }
    for (const auto& [id, communicator] : dumps.communicators) {
      for (const auto& [rank, use] : communicator.by_rank) {
        Timeline& timeline = timelines_[rank];
        if (use.recent.empty() || use.recent.back().began < timeline.latest) continue;
        const Dumps::Operation& last = use.recent.back();
        timeline.latest = last.began;
        timeline.latest_text =
            absl::StrCat(last.collective > 0 ? OperationText(use, last.collective) : last.kind,
                         " on ", GroupText(communicator));
      }
    }
  }

  Diagnosis Finish() && {
    for (const auto& [id, call] : dumps_.calls) Examine(call);
    for (const auto& [id, communicator] : dumps_.communicators) {
      const size_t before = causes_.size() + waits_.size();
      Collectives(communicator);
      Transfers(communicator);
      if (causes_.size() + waits_.size() == before) Failure(communicator);
    }
    Lost();
    Idle();
    const std::vector<Finding> waits = OrderWaits();

    Diagnosis diagnosis = {.ranks = dumps_.size, .findings = std::move(causes_)};
    diagnosis.findings.insert(diagnosis.findings.end(), waits.begin(), waits.end());
    diagnosis.findings.insert(diagnosis.findings.end(), failures_.begin(), failures_.end());
    Ranks all;
    for (const auto& [rank, timeline] : timelines_) {
      all.insert(rank);
      diagnosis.facts["last_record"][timeline.latest_text].insert(rank);
    }
    if (diagnosis.findings.empty()) {
      diagnosis.findings.push_back(
          {"in-step", all, "all ranks have made the same calls, and none has recorded a failure",
           "if the job is stuck, it is in work that Cohort does not see, such as calls on a raw "
           "handle or a graph's replay; take the ranks' stack traces",
           Finding::kNote});
    } else if (diagnosis.findings.size() > 1) {
      diagnosis.findings[0].what.insert(0, "Likely root cause: ");
    }
    return diagnosis;
  }

 private:
  static void Record(Timeline& timeline, const Dumps::Attendance& call) {
    timeline.first_call = std::min(timeline.first_call, call.began);
    timeline.from_start |= call.name == "Create";
    if (call.finished && call.error.empty() && call.name != "Destroy" && call.name != "Release" &&
        call.name != "RollCall") {
      timeline.last_success = std::max(timeline.last_success, call.began);
    }
    if (call.began < timeline.last_call) return;
    timeline.latest = timeline.last_call = call.began;
    timeline.last_call_name = call.name;
    timeline.latest_text = absl::StrCat(call.name, !call.finished       ? ", unfinished"
                                                   : call.error.empty() ? ", finished"
                                                                        : ", failed");
  }

  bool HasDump(int rank) const { return timelines_.contains(rank); }

  // Whether the communicator failed in an earlier life of the job, which has since gone on.
  bool IsPast(int rank, const Dumps::Use& use) const {
    return !use.error.empty() &&
           (use.recent.empty() ? 0 : use.recent.back().began) < timelines_.at(rank).last_success;
  }

  // Whether the rank may be stuck here. A dump does not tell whether queued work has ended.
  bool MayWait(int rank, const Dumps::Use& use) const {
    return !use.recent.empty() && !IsPast(rank, use) &&
           (!use.error.empty() || use.recent.back().began == timelines_.at(rank).latest);
  }

  void Examine(const Dumps::Call& call) {
    Ranks inside;
    Ranks failed;
    Holders names;
    const Dumps::Attendance* open = nullptr;
    for (const auto& [rank, attendance] : call.by_rank) {
      names[attendance.name].insert(rank);
      const bool fresh_error =
          !attendance.error.empty() && attendance.began > timelines_.at(rank).last_success;
      if (attendance.finished && !fresh_error) continue;
      (attendance.finished ? failed : inside).insert(rank);
      if (open == nullptr || open->error.empty()) open = &attendance;
    }
    if (open == nullptr) return;
    Ranks waiters = inside;
    waiters.insert(failed.begin(), failed.end());
    const std::string title = absl::StrCat(open->name, " over [", call.members.ToString(), "]");
    if (names.size() > 1) {
      explained_.insert(waiters.begin(), waiters.end());
      causes_.push_back({"calls-differ", Minority(names),
                         absl::StrCat("one lifecycle call is ", HoldersText(names)),
                         "make the same lifecycle calls in the same order on all members",
                         Finding::kError, kExitUsage});
      return;
    }

    Ranks absent;
    Ranks lost;
    for (const int rank : call.members.ToVector()) {
      if (call.by_rank.contains(rank)) continue;
      if (!HasDump(rank)) {
        lost.insert(rank);
        continue;
      }
      const Timeline& timeline = timelines_.at(rank);
      const bool forgotten =
          !timeline.from_start && timeline.last_call >= 0 && timeline.first_call > open->began;
      // A Destroy attends a meeting for each group that it ends, and records only the first.
      const bool elsewhere = open->name == "Destroy" && timeline.last_call_name == "Destroy";
      if (!forgotten && !elsewhere) absent.insert(rank);
    }
    if (!absent.empty()) {
      waits_.push_back({waiters,
                        {"call-not-entered", absent,
                         absl::StrCat(RanksText(absent), " never entered ", title, ", unlike ",
                                      RanksText(waiters)),
                         "every member must make this call; see what kept these from it"}});
    } else if (!lost.empty()) {
      WaitForLost(waiters, lost, title, "");
    } else if (!inside.empty()) {
      explained_.insert(inside.begin(), inside.end());
      failures_.push_back({"call-unfinished", inside,
                           absl::StrCat("all members entered ", title,
                                        ", and it has not returned on ", RanksText(inside),
                                        open->error.empty() ? "" : "; others got: ", open->error),
                           "it returns by its deadline and says what held it up; Registry::Trace() "
                           "shows the phase"});
    } else {
      failures_.push_back({"call-failed", failed, absl::StrCat(title, " failed: ", open->error),
                           "all members made the call, so follow that message"});
    }
  }

  // All but the largest party, or all if there is none.
  static Ranks Minority(const Holders& holders) {
    size_t most = 0;
    for (const auto& [value, ranks] : holders) most = std::max(most, ranks.size());
    const bool tie =
        std::ranges::count(holders, most, [](const auto& one) { return one.second.size(); }) > 1;
    Ranks minority;
    for (const auto& [value, ranks] : holders) {
      if (tie || ranks.size() < most) minority.insert(ranks.begin(), ranks.end());
    }
    return minority;
  }

  void WaitForLost(const Ranks& waiters, const Ranks& lost, const std::string& where,
                   const std::string& group) {
    waits_.push_back({waiters,
                      {.id = "waits-for-lost",
                       .ranks = lost,
                       .what = absl::StrCat(RanksText(waiters), " may be waiting in ", where,
                                            " for ", RanksText(lost), ", with no dump"),
                       .advice = "find out what became of the ranks with no dump",
                       .group = group}});
  }

  // Reports the first collective that is not the same on all that remember it.
  bool Differ(const Dumps::Communicator& communicator) {
    std::map<int64_t, Holders> by_number;
    for (const auto& [rank, use] : communicator.by_rank) {
      for (const Dumps::Operation& one : use.recent) {
        if (one.collective == 0) continue;
        const std::string size =  // A barrier has none, nor has an uneven all-to-all.
            one.count == 0 ? ""
                           : absl::StrCat(" of ", one.count, " x ", one.element_bytes, " bytes");
        by_number[one.collective][one.kind + size].insert(rank);
      }
    }
    for (const auto& [number, holders] : by_number) {
      if (holders.size() < 2) continue;
      for (const auto& [rank, use] : communicator.by_rank) explained_.insert(rank);
      causes_.push_back(
          {"collectives-differ", Minority(holders),
           absl::StrCat("collective ", number, " on ", GroupText(communicator), " is ",
                        HoldersText(holders)),
           "make the same collectives in one order on all members, also across groups that share "
           "the communicator; look for a branch or a shape that depends on the rank",
           Finding::kError, kExitUsage, communicator.name});
      return true;
    }
    return false;
  }

  void Collectives(const Dumps::Communicator& communicator) {
    int64_t most = 0;
    for (const auto& [rank, use] : communicator.by_rank) most = std::max(most, use.collectives);
    Ranks leaders;
    Ranks stuck;
    bool failed = false;
    for (const auto& [rank, use] : communicator.by_rank) {
      if (use.collectives < most || IsPast(rank, use)) continue;
      leaders.insert(rank);
      if (MayWait(rank, use)) stuck.insert(rank);
      failed |= !use.error.empty();
    }
    if (most == 0 || leaders.empty() || Differ(communicator)) return;
    const Dumps::Use& ahead = communicator.by_rank.at(*leaders.begin());

    std::map<int64_t, Ranks> behind;
    Ranks lost;
    Ranks without;
    for (const int rank : communicator.members.ToVector()) {
      const auto use = communicator.by_rank.find(rank);
      if (use == communicator.by_rank.end()) {
        (HasDump(rank) ? without : lost).insert(rank);
      } else if (use->second.collectives < most) {
        behind[use->second.collectives].insert(rank);
      }
    }
    for (const auto& [count, ranks] : behind) {
      waits_.push_back(
          {leaders,
           {.id = "behind",
            .ranks = ranks,
            .what = absl::StrCat(OperationText(ahead, count + 1), " on ", GroupText(communicator),
                                 " is missing on ", RanksText(ranks), "; ", RanksText(leaders),
                                 " got to collective ", most),
            .advice = "every member must make this collective; see what kept these from it",
            .group = communicator.name}});
    }
    if (!lost.empty() && !stuck.empty()) {
      WaitForLost(
          stuck, lost,
          absl::StrCat("work up to ", OperationText(ahead, most), " on ", GroupText(communicator)),
          communicator.name);
    }
    // Without a failure, the dumps have merely caught a teardown halfway.
    if (!without.empty() && failed) {
      waits_.push_back(
          {leaders,
           {.id = "no-communicator",
            .ranks = without,
            .what = absl::StrCat(GroupText(communicator), " is in use on ", RanksText(leaders),
                                 " but released or never made on ", RanksText(without)),
            .advice = "make and release the group on all its members",
            .group = communicator.name}});
    }
  }

  void Transfers(const Dumps::Communicator& communicator) {
    for (const auto& [rank, use] : communicator.by_rank) {
      if (IsPast(rank, use)) continue;
      Ranks lost;
      for (const auto& [peer, mine] : use.by_peer) {
        if (!HasDump(peer)) lost.insert(peer);
        const auto other = communicator.by_rank.find(peer);
        if (other == communicator.by_rank.end()) continue;
        const auto found = other->second.by_peer.find(rank);
        const Dumps::Transfers theirs =
            found == other->second.by_peer.end() ? Dumps::Transfers() : found->second;
        const auto unmatched = [&](const char* id, int64_t made, const char* kind, int64_t answered,
                                   const char* answer) {
          if (made <= answered) return;
          waits_.push_back(
              {{rank},
               {.id = id,
                .ranks = {peer},
                .what = absl::StrCat("on ", GroupText(communicator), ", rank ", rank, " has made ",
                                     made, kind, peer, ", which has made ", answered, answer),
                .advice = "give each send its receive, and put those that cross in one Batch",
                .group = communicator.name}});
        };
        unmatched("unmatched-send", mine.sent, " send(s) to rank ", theirs.received, " receive(s)");
        unmatched("unmatched-receive", mine.received, " receive(s) from rank ", theirs.sent,
                  " send(s)");
      }
      if (!lost.empty() && MayWait(rank, use) && use.recent.back().collective == 0) {
        WaitForLost({rank}, lost, "a send or receive on " + GroupText(communicator),
                    communicator.name);
      }
    }
  }

  // Of a communicator whose members are in step. An abort gives many of them one message.
  void Failure(const Dumps::Communicator& communicator) {
    Ranks failed;
    for (const auto& [rank, use] : communicator.by_rank) {
      if (!use.error.empty() && !IsPast(rank, use)) failed.insert(rank);
    }
    if (failed.empty()) return;
    const std::string& error = communicator.by_rank.at(*failed.begin()).error;
    if (const auto [known, added] = errors_.emplace(error, failures_.size()); !added) {
      failures_[known->second].ranks.merge(failed);
      return;
    }
    failures_.push_back(
        {.id = "communicator-failed",
         .ranks = failed,
         .what = absl::StrCat(GroupText(communicator), " failed with its members in step: ", error),
         .advice = "unless another finding explains it, check these ranks' GPUs and links, and run "
                   "with NCCL_DEBUG=INFO",
         .group = communicator.name});
  }

  void Lost() {
    Ranks lost;
    for (int rank = 0; rank < dumps_.size; ++rank) {
      if (!HasDump(rank)) lost.insert(rank);
    }
    if (lost.empty()) return;
    causes_.push_back({"no-dump", lost, absl::StrCat("there is no dump of ", RanksText(lost)),
                       "a rank that has died or is frozen writes none, so read its log and check "
                       "its node; if it did write one, name that file too"});
  }

  // The ranks at the head of a chain of waits.
  void Idle() {
    Ranks busy = explained_;
    for (const Wait& wait : waits_) busy.insert(wait.waiters.begin(), wait.waiters.end());
    Holders idle;
    for (const Wait& wait : waits_) {
      for (const int rank : wait.finding.ranks) {
        if (HasDump(rank) && !busy.contains(rank))
          idle[timelines_.at(rank).latest_text].insert(rank);
      }
    }
    for (const auto& [latest, ranks] : idle) {
      causes_.push_back(
          {"holds-up", ranks,
           absl::StrCat("others wait for ", RanksText(ranks),
                        ", where no wait for a peer shows; the last record there is ", latest),
           "take a stack trace there: it is stuck in that step, or busy or stuck in the program's "
           "own code after it"});
    }
  }

  // Peels off, round by round, the waits for ranks that have none left. What remains is a circle
  // and those who wait for it.
  std::vector<Finding> OrderWaits() {
    std::vector<Finding> ordered;
    while (!waits_.empty()) {
      std::map<int, size_t> wait_of;
      for (size_t i = 0; i < waits_.size(); ++i) {
        for (const int rank : waits_[i].waiters) wait_of.emplace(rank, i);
      }
      const auto blocked = [&](const Wait& wait) {
        return std::ranges::any_of(wait.finding.ranks,
                                   [&](int rank) { return wait_of.contains(rank); });
      };
      if (std::ranges::all_of(waits_, blocked)) {
        causes_.push_back(Circle(wait_of));
        for (Wait& wait : waits_) ordered.push_back(std::move(wait.finding));
        break;
      }
      std::vector<Wait> rest;
      for (Wait& wait : waits_) {
        if (blocked(wait)) {
          rest.push_back(std::move(wait));
        } else {
          ordered.push_back(std::move(wait.finding));
        }
      }
      waits_ = std::move(rest);
    }
    return ordered;
  }

  // Every wait that is left has a rank that waits too, so following them must come round.
  Finding Circle(const std::map<int, size_t>& wait_of) const {
    std::vector<int> path;
    int rank = wait_of.begin()->first;
    for (Ranks seen; seen.insert(rank).second;) {
      path.push_back(rank);
      rank = *std::ranges::find_if(waits_[wait_of.at(rank)].finding.ranks,
                                   [&](int next) { return wait_of.contains(next); });
    }
    path.erase(path.begin(), std::ranges::find(path, rank));
    return {"deadlock",
            Ranks(path.begin(), path.end()),
            absl::StrCat("ranks wait for one another in a circle: ", absl::StrJoin(path, " -> "),
                         " -> ", rank),
            "they make their calls in different orders, or one has skipped a call; the findings "
            "that follow name the calls",
            Finding::kError,
            kExitUsage};
  }

  const Dumps& dumps_;
  std::map<int, Timeline> timelines_;  // Of the ranks that have a dump.
  std::vector<Finding> causes_;
  std::vector<Wait> waits_;
  std::vector<Finding> failures_;         // That no wait explains.
  std::map<std::string, size_t> errors_;  // The place in `failures_` of each message.
  Ranks explained_;                       // Held up by something that is reported, if not a wait.
};

}  // namespace

Diagnosis Explain(const Dumps& dumps) { return Explainer(dumps).Finish(); }

}  // namespace cohort::tools::doctor
