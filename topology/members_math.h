#pragma once

#include <cstdint>

#include "topology/members.h"

namespace cohort {

// What layouts and rounds do with sets of ranks, and users need not.
struct MembersMath {
  // The members at the given places, which must lie in [0, size()). Constant time when either set
  // is a range.
  static Members Select(const Members& from, const Members& places) { return from.Select(places); }

  // The union of `times` copies of a set, each `stride` (positive) ranks above the one before.
  static Members Repeat(const Members& one, int times, int stride) {
    return one.Repeat(times, stride);
  }

  // Equal for equal sets, in every process.
  static uint64_t Fingerprint(const Members& members) { return members.Fingerprint(); }
};

}  // namespace cohort
