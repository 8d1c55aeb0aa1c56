// What a seed makes of a simulated job: its size, its network and its faults.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/clock.h"

namespace cohort::test {

using internal::Instant;

// SplitMix64. The standard's distributions differ between libraries, and a seed must not.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t Next() {
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }
  int Below(int limit) { return static_cast<int>(Next() % limit); }
  bool OneIn(int times) { return Below(times) == 0; }
  absl::Duration UpTo(absl::Duration most) {
    return absl::Nanoseconds(Next() % (absl::ToInt64Nanoseconds(most) + 1));
  }

 private:
  uint64_t state_;
};

struct Fault {
  enum Kind {
    kDie,
    kFreeze,
    kStall,      // The rank's calls into the store block, while it runs on.
    kLate,       // Before its next call.
    kAbort,      // Another thread interrupts its call.
    kFailWork,   // Its next work fails.
    kSlowWork,   // Its next work takes `length`.
    kStallAll,   // The store blocks for everyone.
    kPartition,  // Packets between the ranks below `rank` and the rest are held.
    kLeave,      // These two are for changes of ranks alone.
    kJoin,
  };

  Kind kind;
  int rank;
  // It strikes once the rank has sent so many packets, or else, if this is negative, at `at`.
  int after_packets = -1;
  Instant at = {};
  absl::Duration length = {};
};

struct Scenario {
  // What must hold beyond the checks that always do.
  enum Promise {
    kNothingMore,
    kExactNames,  // The first roll call names exactly the ranks that were dead from the start.
    kRecovery,    // The survivors end up in one view of just themselves.
  };

  static Scenario FromSeed(uint64_t seed);
  // Of ranks that watch one another; see changes.h.
  static Scenario OfChanges(uint64_t seed);
  std::string ToString() const;

  uint64_t seed = 0;
  int size = 0;
  absl::Duration timeout = {};
  // The longest that a call into the store takes, by rank. Zero stands for MPI, without a store.
  std::vector<absl::Duration> store_call = {};
  absl::Duration delay = {};  // The longest that a packet is on its way.
  absl::Duration skew = {};   // Between the ranks' starts.
  bool starts_with_roll_call = false;
  int recoveries = 0;  // How many each rank attempts. With none, it stops at its first failure.
  std::vector<Fault> faults = {};
  Promise promise = kNothingMore;
  int joiners = 0;         // The last ranks, which are not there at first.
  int spares = 0;          // The last of the others.
  bool takes_all = false;  // Each change gives every rank a place.
};

}  // namespace cohort::test
