#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "topology/members.h"

namespace cohort::internal {

// What a rank brings to a vote, and, merged, what all of them brought. Its size does not grow with
// the number of voters.
class Ballot {
 public:
  explicit Ballot(int rank) : rank_(rank), voters_{1, {rank}} {}

  // All voters must give the field the same value. One who leaves it out counts as "unset".
  void Require(const std::string& field, const std::string& value);
  // The vote finds the largest, or the smallest, number that anyone gives for the key.
  void Max(const std::string& key, int64_t number);
  void Min(const std::string& key, int64_t number) { Max(key, -number); }
  // The vote adds up the numbers for the key.
  void Add(const std::string& key, int64_t number);
  // Adds a number that is cancelled only if all `members` pledge the same token. So one key shows,
  // for any number of groups, whether each group's members agree.
  void Pledge(const std::string& key, uint64_t token, const Members& members);
  // Fails the vote, unless `cause` is OK. Of several causes the earliest stands.
  void Fail(const absl::Status& cause, int64_t unix_nanos);

  std::optional<int64_t> MaxOf(const std::string& key) const;
  std::optional<int64_t> MinOf(const std::string& key) const;
  // Whether the key's numbers add up to 0.
  bool Balanced(const std::string& key) const { return !sums_.contains(key); }
  const std::map<std::string, int64_t>& maxima() const { return maxima_; }
  // OK, or what the voters disagree on, or the first cause with its rank.
  absl::Status Outcome(std::string_view call) const;

  std::string Encode() const;
  static Ballot Decode(std::string_view bytes);
  void Merge(Ballot other);

  // The field that holds the call's name.
  static constexpr const char* kCall = "the call";

 private:
  struct Holders {
    void Add(const Holders& other);
    std::string Text() const;

    int count = 0;
    std::vector<int> first = {};  // The lowest few.
  };
  using Values = std::map<std::string, Holders>;

  static std::string Difference(const std::string& field, const Values& values);

  int rank_;  // Of the cause.
  Holders voters_;
  std::map<std::string, Values> fields_;
  std::map<std::string, int64_t> maxima_;
  std::map<std::string, uint64_t> sums_;  // They wrap round, and none is 0.
  absl::Status cause_;
  int64_t cause_time_ = 0;
  Holders timed_out_;
};

}  // namespace cohort::internal
