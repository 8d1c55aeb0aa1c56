#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/worker_pool.h"
#include "pg/report.h"

namespace cohort::nvls {
class SlotHolder;
}

namespace cohort::internal {

class Ledger;

// All that a teardown knows about a kind of resource.
struct ReleasePolicy {
  // In the order of release.
  enum Stage {
    kDependent,  // While its groups still work.
    kCommunicator,
    kMemory,  // Once no communicator can touch it.
    kHandle,  // Bookkeeping, which holds nothing and cannot block.
  };

  Stage stage = kHandle;
  bool used_by_kernels = false;    // An abort releases it only once the kernels have been stopped.
  bool drains_device = false;      // The caller's own kernels may use it, on any stream.
  bool may_call_mpi = false;       // So MPI's thread level may keep its release off the workers.
  bool gone_after_error = false;   // Any other that fails to release is stranded.
  bool repeatable = false;         // A release that ran out of memory may be tried again.
  bool pins_communicator = false;  // Its groups' communicator cannot be made again behind it.
};

// Multicast slots, shared among the `members` of a group that are in this NVLink domain. They count
// for as long as any ledger entry holds the lease.
struct SlotLease {
  int slots = 0;
  int members = 1;
};

// Something that Cohort cannot release: what NCCL or MPI has kept, or a stuck thread. It stays for
// good, unless `present` turns false or `work` ends.
struct Leftover {
  std::string kind;
  std::string name;
  std::string detail;
  Report::Outcome outcome = Report::kStranded;
  std::shared_ptr<const std::atomic<bool>> present = nullptr;
  std::shared_ptr<Work> work = nullptr;
  SlotLease lease = {};
};

// Something that a registry has to release. Handles may keep the object, but not what it stands
// for: that ends with its ledger entry.
class Resource {
 public:
  enum class Phase { kLive, kClaimed, kGone };

  // `kind` is for reports alone. One with an empty kind is left out of them.
  Resource(ReleasePolicy policy, std::string kind, std::string name, std::string site)
      : policy_(policy), kind_(std::move(kind)), name_(std::move(name)), site_(std::move(site)) {}
  virtual ~Resource() = default;
  Resource(const Resource&) = delete;
  Resource& operator=(const Resource&) = delete;

  const ReleasePolicy& policy() const { return policy_; }
  const std::string& kind() const { return kind_; }
  const std::string& name() const { return name_; }
  const std::string& site() const { return site_; }
  Phase phase() const { return phase_; }
  bool live() const { return phase_ == Phase::kLive; }
  // Whether it was enrolled as a T.
  template <typename T>
  bool Is() const {
    return type_ == &kType<T>;
  }

  // OK while it is live, and for release callbacks until it is gone; otherwise a stale error.
  absl::Status Usable() const { return live() ? absl::OkStatus() : NotLive(); }

  // Gives it back. Called once, unless it is repeatable; on a worker, except at the stage kHandle.
  virtual absl::Status Release(bool /*forced*/) { return absl::OkStatus(); }

  // None of the rest may block.

  // Adds what it knows to its line in a report.
  virtual void Describe(Report::Item& /*item*/) const {}
  // Whether the lines of what serves it, or hangs on it, name it among their `groups`.
  virtual bool names_others() const { return false; }
  // Why its release does not end.
  virtual std::string WhyStuck() const { return "its release did not end in time"; }
  // Whether its release waits for something that only the caller can end.
  virtual bool Blocked() const { return false; }
  // What stays although it has been released.
  virtual std::optional<Leftover> Residue() const { return std::nullopt; }
  virtual nvls::SlotHolder* slot_holder() { return nullptr; }

  // Marks this thread as running a release for a ledger.
  class Releasing {
   public:
    explicit Releasing(const Ledger* ledger);
    ~Releasing();
    static bool here(const Ledger* ledger);

   private:
    const Ledger* const ledger_;
    const Releasing* const outer_;
  };

 private:
  friend class Ledger;

  template <typename T>
  static constexpr char kType = 0;  // Its address stands for the type.

  [[gnu::cold]] absl::Status NotLive() const;

  const ReleasePolicy policy_;
  std::atomic<Phase> phase_ = Phase::kLive;
  const std::string kind_;
  const std::string name_;
  const std::string site_;
  const char* type_ = nullptr;  // These two are written once, at enrolment.
  int64_t number_ = -1;
  std::string ended_by_;  // Written once, before the phase becomes kGone.
};

template <typename T>
using List = std::vector<std::shared_ptr<T>>;
using Resources = List<Resource>;

// Those that were enrolled as a T.
template <typename T>
List<T> Only(const Resources& resources) {
  List<T> some;
  for (const auto& resource : resources) {
    if (resource->Is<T>()) some.push_back(std::static_pointer_cast<T>(resource));
  }
  return some;
}

template <typename T>
Resources Joined(Resources first, const List<T>& more) {
  first.insert(first.end(), more.begin(), more.end());
  return first;
}

template <typename T>
Resources AsResources(const List<T>& list) {
  return {list.begin(), list.end()};
}

}  // namespace cohort::internal
