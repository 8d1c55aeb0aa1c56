#include "pg/coordination/errors.h"

#include <vector>

#include "absl/strings/cord.h"
#include "base/wire.h"

namespace cohort {
namespace {

constexpr std::string_view kStalePayload = "cohort/stale";
constexpr std::string_view kAbsentPayload = "cohort/absent-ranks";
constexpr std::string_view kUpheavalPayload = "cohort/upheaval";

}  // namespace

bool IsStale(const absl::Status& status) { return status.GetPayload(kStalePayload).has_value(); }

Members AbsentRanks(const absl::Status& status) {
  const std::string bytes(status.GetPayload(kAbsentPayload).value_or(absl::Cord()));
  std::vector<int> ranks;
  for (internal::Reader reader(bytes); reader.more();) ranks.push_back(reader.Int());
  return Members::Of(ranks).value_or(Members());
}

namespace internal {

absl::Status StaleError(std::string_view message) {
  absl::Status status = absl::FailedPreconditionError(message);
  status.SetPayload(kStalePayload, absl::Cord());
  return status;
}

absl::Status AbsenceError(std::string_view message, const Members& absent) {
  return Naming(absent, absl::DeadlineExceededError(message));
}

absl::Status Naming(const Members& absent, absl::Status status) {
  Writer writer;
  for (const int rank : absent.ToVector()) writer.Int(rank);
  status.SetPayload(kAbsentPayload, absl::Cord(writer.Take()));
  return status;
}

absl::Status Upheaval(absl::Status status) {
  status.SetPayload(kUpheavalPayload, absl::Cord());
  return status;
}

bool IsUpheaval(const absl::Status& status) {
  return status.GetPayload(kUpheavalPayload).has_value();
}

}  // namespace internal
}  // namespace cohort
