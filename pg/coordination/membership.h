#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "pg/coordination/attendance.h"

namespace cohort::internal {

// What "all ranks" means, as all of them have agreed. A later view has a higher number.
struct View {
  // Of the ranks that have these places.
  static View Of(std::vector<int> places);
  static View Decode(std::string_view bytes);

  std::string Name() const;
  std::string Encode() const;
  std::vector<int> Places() const { return order.empty() ? members.ToVector() : order; }
  std::optional<int> PlaceOf(int rank) const;
  // Of the ranks at those places.
  View Select(const Members& places) const;

  int64_t number = 0;
  Members members;
  std::vector<int> order = {};  // The members by their place, unless that is ascending.
  Members spares = {};          // They have no place, but count towards a quorum.
  int64_t era = 0;              // Of ordinary rendezvous.
};

// A rank's view, and the ones that may have replaced it. A change takes two votes. The first fixes
// the new view's number, and the second commits it. A rank that misses the second's result cannot
// know whether others have committed, so it keeps the view in doubt until it learns better.
class Membership {
 public:
  explicit Membership(Members all = {}) : view_{0, std::move(all)} {}
  explicit Membership(View view) : view_(std::move(view)) {}

  const View& view() const { return view_; }
  const Members& members() const { return view_.members; }
  const std::vector<View>& in_doubt() const { return in_doubt_; }

  // The highest number that it knows of.
  int64_t latest() const { return in_doubt_.empty() ? view_.number : in_doubt_.back().number; }

  // Adds to the first vote on making these the members.
  void Propose(const Members& members, Ballot& ballot, const std::vector<int>& order = {}) const;
  // Takes that vote's result. The view is in doubt from here on, unless nothing changes.
  View Prepare(const Members& members, const Ballot& all, std::vector<int> order = {});
  // The same for a view whose number has been agreed in another way.
  void Doubt(View view) { in_doubt_.push_back(std::move(view)); }
  void Commit(View view);

  // Whether these hold a majority of the view and of each one in doubt; of two halves, the one with
  // the lowest rank does. If only such sets go on, the job cannot split.
  bool IsQuorum(const Members& some) const;

 private:
  View view_;
  std::vector<View> in_doubt_;  // By rising number.
};

// Registry::RollCall as a state machine: meets the view's members, or names the silent ones. A rank
// that finds the others meeting in a view that it has in doubt commits that view and joins them.
class Census {
 public:
  // Both must outlive it.
  Census(Attendance& attendance, Membership& membership, Instant now);

  std::optional<absl::Status> Step(Instant now, const absl::Status& interruption);

 private:
  void Join(Instant now);
  bool CatchUp(Instant now, const absl::Status& news);
  absl::Status Qualified(const absl::Status& verdict) const;

  Attendance& attendance_;
  Membership& membership_;
  std::shared_ptr<Rendezvous> rendezvous_;
  bool confirming_ = false;
};

}  // namespace cohort::internal
