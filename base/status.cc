#include "base/status.h"

#include <cxxabi.h>

#include <exception>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"

namespace cohort::internal {

absl::Status Annotate(std::string_view before, const absl::Status& status, std::string_view after) {
  if (status.ok()) return status;
  absl::Status annotated(status.code(), absl::StrCat(before, status.message(), after));
  status.ForEachPayload(
      [&](std::string_view key, const absl::Cord& value) { annotated.SetPayload(key, value); });
  return annotated;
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

}  // namespace cohort::internal
