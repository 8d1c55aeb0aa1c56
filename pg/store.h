#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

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

// A bootstrap for jobs without MPI, as under torchrun or Slurm: this is `rank` of `size`. It has no
// host backend. Bad arguments are reported by Registry::Create.
//
// All keys start with `prefix` and a slash, and are removed when the registry ends; only what was
// sent to a killed rank stays. The store must outlast every rank's registry. Registries that are
// created at the same time on one store need different prefixes. Later ones may use a prefix
// again, even after a crash: they never read what an earlier one left.
std::unique_ptr<Bootstrap> StoreBootstrap(std::shared_ptr<KeyValueStore> store, int rank, int size,
                                          std::string prefix = "cohort");

}  // namespace cohort
