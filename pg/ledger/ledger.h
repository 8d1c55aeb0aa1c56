#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "base/mutex.h"
#include "pg/ledger/resource.h"

namespace cohort::internal {

// What a registry holds, and what each thing needs. A resource is enrolled before it is made and
// stays until it is really gone. A call's cost follows what it is given and what it returns, not
// the size of the ledger. Lists are in the order of enrolment. Thread-safe.
class Ledger : public std::enable_shared_from_this<Ledger> {
 public:
  // Fails, with a stale error, if something that it needs is no longer live. It can then be found
  // by its type T, and among those by `key`.
  template <typename T>
  absl::Status Enrol(const std::shared_ptr<T>& resource, Resources needs = {}, uint64_t key = 0) {
    return Add(resource, &Resource::kType<T>, std::move(needs), key);
  }
  void SetKey(const Resource& resource, uint64_t key);
  // Makes a resource that needs `from` need `to` instead. All three must be live.
  void Move(const Resource& resource, const Resource& from, const std::shared_ptr<Resource>& to);

  // To a release callback, what is claimed is live still.
  template <typename T>
  List<T> Live(std::optional<uint64_t> key = std::nullopt) const {
    return Only<T>(Select(&Resource::kType<T>, key, Resource::Releasing::here(this)));
  }
  // Those that a teardown has claimed too.
  template <typename T>
  List<T> Present() const {
    return Only<T>(Select(&Resource::kType<T>, std::nullopt, /*claimed_too=*/true));
  }
  // Null if none is live.
  template <typename T>
  std::shared_ptr<T> Newest(uint64_t key) const {
    return std::static_pointer_cast<T>(SelectNewest(&Resource::kType<T>, key));
  }
  Resources NeedsOf(const Resource& resource) const;
  // The live resources that need it directly, and whether any is a T.
  Resources UsersOf(const Resource& resource) const;
  template <typename T>
  bool HasUser(const Resource& resource) const {
    return HasUser(resource, &Resource::kType<T>);
  }

  // Claims for a teardown those of the roots that are live, and all that need them.
  Resources Claim(const Resources& roots);
  Resources ClaimAll();
  // Claims what was stranded for want of threads or memory. Handles on it stay stale.
  Resources ClaimRetries();

  // The ends of a claim. Each gives the resource's line for the report.
  Report::Item Remove(Resource& resource, Report::Outcome outcome, std::string_view ended_by);
  // Keeps it for good, or until `work`, if there is any, succeeds after all.
  Report::Item MarkStranded(Resource& resource, std::string detail, std::string_view ended_by,
                            std::shared_ptr<Work> work = nullptr);
  // Keeps it until ClaimRetries.
  Report::Item MarkForRetry(Resource& resource, std::string_view why, std::string_view ended_by);

  void AddLeftover(Leftover leftover);
  // AddLeftover for a worker, which may outlive the ledger.
  std::function<void(Leftover)> LeftoverSink();

  Report::Item Describe(const Resource& resource) const;
  std::vector<Report::Item> Inventory();
  // What a teardown's report should add: the inventory, or only what is stranded, less `listed`.
  // What is stranded for good is given once.
  std::vector<Report::Item> Remainder(const Resources& listed, bool only_stranded);

  void Lease(const Resource& resource, SlotLease lease);
  // Both entries then hold the same leases, which count once.
  void ShareLeases(const Resource& from, const Resource& to);
  void EndLeases(const Resource& resource);
  int SlotsOf(const Resource& resource) const;
  // The sum of this rank's fractions of all leases.
  double SlotsHeld();

 private:
  struct Entry {
    std::shared_ptr<Resource> resource;
    Resources needs = {};
    uint64_t key = 0;
    std::set<int64_t> users = {};
  };
  struct Stranded {
    std::string detail;
    std::shared_ptr<Work> work = nullptr;
    bool any_end_frees = false;  // Else only the work's success does.
    bool retry = false;
    bool reported = false;
    Report::Outcome outcome = Report::kStranded;
    std::shared_ptr<const std::atomic<bool>> present = nullptr;
  };

  absl::Status Add(std::shared_ptr<Resource> resource, const char* type, Resources needs,
                   uint64_t key);
  Resources Select(const char* type, std::optional<uint64_t> key, bool claimed_too) const;
  std::shared_ptr<Resource> SelectNewest(const char* type, uint64_t key) const;
  bool HasUser(const Resource& resource, const char* type) const;
  Report::Item Strand(Resource& resource, Stranded stranded, std::string_view ended_by);
  static void End(Resource& resource, std::string_view ended_by);

  void Erase(int64_t number) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Report::Item ItemOf(int64_t number) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  int Slots(int64_t number) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Forgets what has been freed since it was stranded.
  void Reap() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;
  int64_t next_number_ ABSL_GUARDED_BY(mutex_) = 0;
  // All by the resource's number. The other three are about entries of the first.
  std::map<int64_t, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  std::set<std::tuple<const char*, uint64_t, int64_t>> by_type_and_key_ ABSL_GUARDED_BY(mutex_);
  std::map<int64_t, Stranded> stranded_ ABSL_GUARDED_BY(mutex_);
  std::multimap<int64_t, std::shared_ptr<const SlotLease>> leases_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace cohort::internal
