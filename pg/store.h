#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "pg/bootstrap.h"

namespace cohort {

// A store that all ranks reach, such as PyTorch's TCPStore, XLA's coordination service or etcd.
//
// All ranks must see one rank's calls take effect in the order in which it made them. A bootstrap
// makes one call at a time, from a thread of its own, and stops at the first that fails. A call
// that blocks, as when the store's host has gone, breaks no deadline: that thread is left behind
// with its reference to the store, and makes no further call.
class KeyValueStore {
 public:
  virtual ~KeyValueStore() = default;

  // Creates or replaces a key. Values are bytes of any kind, and never empty.
  virtual absl::Status Set(const std::string& key, const std::string& value) = 0;

  // The value of a key, or nothing if there is no such key. Does not wait for it to appear.
  virtual absl::StatusOr<std::optional<std::string>> Get(const std::string& key) = 0;

  // Atomically adds to a counter, which starts at 0, and returns the sum. A counter's key is never
  // passed to Set or Get, so the store may keep it in any form.
  virtual absl::StatusOr<int64_t> Add(const std::string& key, int64_t amount) = 0;

  // Removes a key or a counter. OK if there is none.
  virtual absl::Status Delete(const std::string& key) = 0;
};

// One of the stores that come with Cohort; see docs/launch.md.
//
//   file:///FOLDER                                     on one node, or on a shared file system
//   redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]   a Valkey or Redis server
//
// This only reads the address, so it does not block: a store that cannot be reached fails at its
// first call. It is safe on any thread. A key expires a week after it was last set or added to.
absl::StatusOr<std::shared_ptr<KeyValueStore>> OpenStore(std::string_view address);

// A bootstrap for jobs without MPI, as under torchrun or Slurm: this is `rank` of `size`. It has no
// host backend. Bad arguments are reported by Registry::Create.
//
// All keys start with `prefix` and a slash, and are removed when the registry ends; only what was
// sent to a killed rank stays. The store must outlast every rank's registry. Registries that are
// created at the same time on one store need different prefixes. Later ones may use a prefix
// again, even after a crash: they never read what an earlier one left.
std::unique_ptr<Bootstrap> StoreBootstrap(std::shared_ptr<KeyValueStore> store, int rank, int size,
                                          std::string prefix = "cohort");

// A bootstrap for a process that joins the running job whose StoreBootstrap has that store and
// prefix. Both give the same Options::secret. It gets a rank that the job has never had.
std::unique_ptr<Bootstrap> JoinBootstrap(std::shared_ptr<KeyValueStore> store,
                                         std::string prefix = "cohort");

// This process's place in its job, and a bootstrap that reaches the others.
struct Launch {
  std::unique_ptr<Bootstrap> bootstrap;
  int rank;
  int size;
  int local_rank;  // Among the ranks of its node. -1 if the launcher does not tell.
};

// A StoreBootstrap from what torchrun, srun or an mpirun has put in the environment. Without a
// launcher the job has one rank. The store is the one in COHORT_STORE, which a job on one node need
// not set. Registries of one job that are created at the same time need different names.
absl::StatusOr<Launch> EnvironmentBootstrap(std::string_view name = "registry");

}  // namespace cohort
