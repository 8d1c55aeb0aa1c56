#include "pg/core/errors.h"

#include <cxxabi.h>

#include <exception>
#include <vector>

#include "absl/strings/cord.h"
#include "pg/core/wire.h"
#include "pg/report.h"

namespace cohort {
namespace {

constexpr std::string_view kStalePayload = "cohort/stale";
constexpr std::string_view kAbsentPayload = "cohort/absent-ranks";

}  // namespace

bool IsStale(const absl::Status& status) { return status.GetPayload(kStalePayload).has_value(); }

Members AbsentRanks(const absl::Status& status) {
  const std::string bytes(status.GetPayload(kAbsentPayload).value_or(absl::Cord()));
  std::vector<int> ranks;
  for (internal::Reader reader(bytes); reader.more();) ranks.push_back(reader.Int());
  return Members::Of(ranks).value_or(Members());
}

namespace internal {

absl::Status Reworded(std::string_view before, const absl::Status& status, std::string_view after) {
  if (status.ok()) return status;
  absl::Status reworded(status.code(), absl::StrCat(before, status.message(), after));
  status.ForEachPayload(
      [&](std::string_view key, const absl::Cord& value) { reworded.SetPayload(key, value); });
  return reworded;
}

absl::Status StaleError(std::string_view message) {
  absl::Status status = absl::FailedPreconditionError(message);
  status.SetPayload(kStalePayload, absl::Cord());
  return status;
}

absl::Status AbsenceError(std::string_view message, const Members& absent) {
  Writer writer;
  for (const int rank : absent.ToVector()) writer.Int(rank);
  absl::Status status = absl::DeadlineExceededError(message);
  status.SetPayload(kAbsentPayload, absl::Cord(writer.Take()));
  return status;
}

std::string RanksText(const Members& ranks) {
  return absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ", ranks.ToString());
}

absl::Status CatchingExceptions(absl::FunctionRef<absl::Status()> work) {
  try {
    return work();
  } catch (const std::exception& exception) {
    return absl::InternalError(absl::StrCat("an exception was thrown: ", exception.what()));
  } catch (abi::__forced_unwind&) {
    throw;  // pthread_exit, which Python calls on other threads as it shuts down.
  } catch (...) {
    return absl::InternalError("an exception of unknown type was thrown");
  }
}

}  // namespace internal
}  // namespace cohort
