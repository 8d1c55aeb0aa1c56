#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "tools/common/job.h"
#include "tools/common/output.h"

namespace cohort::tools {

// A tool's own messages, from Job::NewMailbox. They bypass the registry under test, and no call
// waits for a peer without limit. For one thread at a time.
class Mailbox {
 public:
  static constexpr int kAnyRank = -1;

  struct Message {
    int from;
    Json value;
  };

  virtual ~Mailbox() = default;

  // A message that cannot be sent is lost, as one to a dead rank is: the receiver's deadline tells.
  virtual void Post(int to, const Json& value) = 0;
  // A message that has arrived. Those from a named rank come in order.
  std::optional<Message> Poll(int from = kAnyRank) { return Take(from); }
  // Whether all that was posted has left within `limit`.
  virtual bool Flush(absl::Duration limit) = 0;

 private:
  virtual std::optional<Message> Take(int from) = 0;
};

// Steps that all ranks take together.
class Lockstep {
 public:
  // Polls until a message has `arrived` from the rank, or gives up with an error.
  using Wait = std::function<absl::Status(int from, absl::FunctionRef<bool()> arrived)>;

  Lockstep(Mailbox& mailbox, const Job& job, Wait wait)
      : mailbox_(mailbox), job_(job), wait_(std::move(wait)), place_(job.rank()) {}

  // From now on "all ranks" are these, in this order. Messages of earlier epochs are dropped.
  void Regroup(std::vector<int> team, int epoch);

  const Job& job() const { return job_; }
  int rank() const { return place_; }
  int size() const { return team_.empty() ? job_.size() : static_cast<int>(team_.size()); }

  // Gives every rank an object with the keys of all ranks' objects.
  absl::StatusOr<Json> Union(Json mine) const;
  // Whether any rank passed true.
  absl::StatusOr<bool> Any(bool mine) const;
  absl::Status Meet() const { return Any(false).status(); }
  absl::StatusOr<Json> FromFirstRank(const Json& value) const;
  // InvalidArgument on all ranks if any has other settings than rank 0.
  absl::Status CheckSame(std::map<std::string, std::string> settings,
                         std::string_view advice) const;

 private:
  Mailbox& mailbox_;
  const Job& job_;
  const Wait wait_;
  std::vector<int> team_;  // Empty for the whole job.
  int place_;
  int epoch_ = 0;
};

}  // namespace cohort::tools
