#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "pg/core/job.h"
#include "pg/report.h"

namespace cohort::internal {

class Ledger;

// A claim on multicast slots, shared among the `members` of a group that are in this NVLink domain.
// It counts for as long as a ledger entry holds it.
struct SlotCharge {
  int slots = 0;
  int members = 1;
};

// Something that a registry has to release. Handles may keep the object, but not what it stands
// for: that ends with its ledger entry.
class Resource {
 public:
  // When, in a teardown, it goes.
  enum class Stage {
    kDependent,  // While its groups still work.
    kCommunicator,
    kMemory,  // Once no communicator can touch it.
    kName,    // Bookkeeping, which holds nothing and cannot block.
  };
  enum class Phase { kLive, kClaimed, kGone };

  // One with an empty `kind` is left out of reports.
  Resource(Stage stage, std::string kind, std::string name, std::string site)
      : stage_(stage), kind_(std::move(kind)), name_(std::move(name)), site_(std::move(site)) {}
  virtual ~Resource() = default;
  Resource(const Resource&) = delete;
  Resource& operator=(const Resource&) = delete;

  Stage stage() const { return stage_; }
  const std::string& kind() const { return kind_; }
  const std::string& name() const { return name_; }
  const std::string& site() const { return site_; }
  Phase phase() const { return phase_; }
  bool live() const { return phase_ == Phase::kLive; }

  // OK while it is live, and for release callbacks until it is gone; otherwise a stale error.
  absl::Status Usable() const { return live() ? absl::OkStatus() : NotLive(); }

  // Gives it back. Called once; on a worker, but for kName.
  virtual absl::Status Release(bool /*forced*/) { return absl::OkStatus(); }
  // Adds what it knows to its line in a report. Must not block.
  virtual void Describe(Report::Item& /*item*/) const {}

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

  [[gnu::cold]] absl::Status NotLive() const;

  const Stage stage_;
  const std::string kind_;
  const std::string name_;
  const std::string site_;
  std::atomic<Phase> phase_ = Phase::kLive;
  std::string ended_by_;  // Written once, before the phase becomes kGone.
};

using Resources = std::vector<std::shared_ptr<Resource>>;

template <typename T>
std::vector<std::shared_ptr<T>> Only(const Resources& resources) {
  std::vector<std::shared_ptr<T>> some;
  for (const auto& resource : resources) {
    if (auto typed = std::dynamic_pointer_cast<T>(resource)) some.push_back(std::move(typed));
  }
  return some;
}

// Chooses those in the list, which must outlive the result.
template <typename T>
auto AnyOf(const std::vector<std::shared_ptr<T>>& list) {
  return [&list](const Resource& resource) {
    return std::ranges::any_of(list, [&](const auto& one) { return one.get() == &resource; });
  };
}

// The one list of what a registry holds, and of what each thing needs. A resource is enrolled
// before it is made and stays until it is really gone. Thread-safe.
class Ledger {
 public:
  // Fails, with a stale error, if something that it needs is no longer live.
  absl::Status Enrol(std::shared_ptr<Resource> resource, Resources needs = {});
  void Charge(const Resource& resource, std::shared_ptr<const SlotCharge> charge);
  // Moves nothing: both entries then hold the same charges, which count once.
  void ShareCharges(const Resource& from, const Resource& to);
  void DropCharges(const Resource& resource);

  // In the order of enrolment. To a release callback, what is claimed is live still.
  Resources Live() const;
  Resources Present() const;  // Those that a teardown has claimed too.
  Resources NeedsOf(const Resource& resource) const;
  // The live resources that need it directly.
  Resources UsersOf(const Resource& resource) const;

  // Claims the chosen live resources for a teardown, and all that need them, oldest first.
  // `chosen` must not call the ledger.
  Resources Claim(absl::FunctionRef<bool(const Resource&)> chosen);

  // The ends of a claim. Each gives the resource's line for the report.
  Report::Item Remove(Resource& resource, Report::Outcome outcome, std::string_view ended_by);
  // Keeps it as stranded: for good, or until `job`, if there is one, succeeds after all.
  Report::Item SetAside(Resource& resource, std::string detail, std::string_view ended_by,
                        std::shared_ptr<Job> job = nullptr);

  // Records something that NCCL or MPI kept, or a thread that is stuck until `job` ends.
  void AddLeftover(std::string kind, std::string name, std::string detail,
                   std::shared_ptr<const SlotCharge> charge = nullptr,
                   std::shared_ptr<Job> job = nullptr);

  Report::Item Describe(const Resource& resource) const;
  std::vector<Report::Item> Inventory();
  // The same, less what is stranded for good and has been in such a list before, and less `listed`.
  std::vector<Report::Item> Remainder(const Resources& listed);

  // This rank's share of the slots that are held in its NVLink domain.
  double SlotShare();
  // Such as `"tp" 2, "dp" 2`.
  std::string SlotHolders();

 private:
  struct Entry {
    std::shared_ptr<Resource> resource;
    Resources needs = {};
    std::vector<std::shared_ptr<const SlotCharge>> charges = {};
    std::string stranded = {};  // Why, if it is.
    std::shared_ptr<Job> job = {};
    bool any_end_frees = false;  // Else only the job's success does.
    bool reported = false;
  };

  std::vector<Entry>::iterator Find(const Resource& resource);
  std::vector<Entry>::const_iterator Find(const Resource& resource) const;
  Report::Item ItemOf(const Entry& entry) const;
  // Forgets what has been freed since it was set aside.
  void Reap();

  mutable std::mutex mutex_;
  std::vector<Entry> entries_;
};

}  // namespace cohort::internal
