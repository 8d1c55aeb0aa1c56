// The stores that come with Cohort. Neither touches anything before its first call, which is on a
// thread that the caller can stop waiting for.
#pragma once

#include <memory>
#include <string>

#include "absl/time/time.h"
#include "pg/store.h"

namespace cohort::internal {

// Both drop a key that no call has written or added to for this long, so that nothing stays of a
// job that was killed. A live bootstrap renews its inbox.
inline constexpr absl::Duration kKeyLifetime = absl::Hours(7 * 24);
inline constexpr absl::Duration kRenewalPeriod = absl::Hours(6);

// `folder` is an absolute path.
std::shared_ptr<KeyValueStore> NewFolderStore(std::string folder);

struct ValkeyAddress {
  std::string host;
  int port = 6379;
  int database = 0;
  std::string user = {};
  std::string password = {};
};

std::shared_ptr<KeyValueStore> NewValkeyStore(ValkeyAddress address);

}  // namespace cohort::internal
