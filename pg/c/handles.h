// What the C API's handles hold, and the conventions that all its functions share. All is inline,
// since the MPI part lives in a library of its own.
#pragma once

#include <cxxabi.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <exception>
#include <memory>
#include <new>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "base/status.h"
#include "pg/c_api.h"
#include "pg/registry.h"

struct cohort_error {
  explicit cohort_error(absl::Status cause) : status(std::move(cause)), message(status.message()) {}

  absl::Status status;
  std::string message;  // Unlike the status's, it ends with a zero.
};

struct cohort_bootstrap {
  std::unique_ptr<cohort::Bootstrap> bootstrap;
};

struct cohort_registry {
  std::unique_ptr<cohort::Registry> registry;
  std::string no_nvls_reason;
};

struct cohort_group {
  explicit cohort_group(cohort::Group handle)
      : group(std::move(handle)), members(group.members().ToVector()), ranks(group.ranks()) {}

  cohort::Group group;
  std::vector<int> members;
  std::vector<int> ranks;
};

struct cohort_attachment {
  std::variant<cohort::Attachment, cohort::SymmetricBuffer, cohort::Staging> attachment;
  std::vector<void*> peers = {};  // Of a symmetric buffer.
};

// Refuses a null argument by name.
#define COHORT_REQUIRE(pointer) \
  if ((pointer) == nullptr) return ::cohort::internal::NullArgument(#pointer)

namespace cohort::internal {

// Cannot fail: cohort_error_new has one in reserve.
inline cohort_error* OutOfMemory() {
  return cohort_error_new(COHORT_RESOURCE_EXHAUSTED, "out of host memory");
}

inline absl::Status NullArgument(std::string_view name) {
  return absl::InvalidArgumentError("the argument `" + std::string(name) + "` must not be NULL");
}

// Runs the body of a C function.
inline cohort_error* Guard(absl::FunctionRef<absl::Status()> body) {
  try {
    absl::Status status = body();
    return status.ok() ? nullptr : new cohort_error(std::move(status));
  } catch (abi::__forced_unwind&) {
    throw;  // The thread is exiting, which cannot be stopped.
  } catch (const std::bad_alloc&) {
    return OutOfMemory();
  } catch (const std::exception& exception) {
    return cohort_error_new(COHORT_INTERNAL, exception.what());
  } catch (...) {
    return cohort_error_new(COHORT_INTERNAL, "a callback threw; it must return an error instead");
  }
}

inline std::string Text(const char* text, const char* otherwise = "") {
  return text == nullptr || *text == '\0' ? otherwise : text;
}

inline Site SiteOf(const char* site) { return Site(Text(site, "the C API")); }

inline absl::Status HandOutText(std::string_view from, char** text) {
  COHORT_REQUIRE(text);
  *text = new char[from.size() + 1]();
  from.copy(*text, from.size());
  return absl::OkStatus();
}

inline absl::Status HandOutGroup(const absl::StatusOr<Group>& made, cohort_group** group) {
  if (made.ok()) *group = new cohort_group(*made);
  return made.status();
}

// Without a place for the report, one that is not clean becomes the error.
absl::Status HandOutReport(absl::StatusOr<Report> made, cohort_report** report);

template <typename T>
absl::StatusOr<absl::Span<const T>> List(const T* items, size_t count, std::string_view name) {
  if (items == nullptr && count > 0) return NullArgument(name);
  return absl::Span<const T>(items, count);
}

inline absl::Status CheckRange(int value, int last, std::string_view type) {
  if (value >= 0 && value <= last) return absl::OkStatus();
  return absl::InvalidArgumentError(std::to_string(value) + " is not a " + std::string(type));
}

// The size that a caller's struct claims. The upper bound catches one that was never set.
inline absl::StatusOr<size_t> StructSize(const void* given, std::string_view type) {
  if (given == nullptr) return NullArgument(type);
  size_t size = 0;
  std::memcpy(&size, given, sizeof size);
  if (size >= sizeof size && size <= 4096) return size;
  return absl::InvalidArgumentError("struct_size is " + std::to_string(size) +
                                    "; set it to sizeof(" + std::string(type) + ")");
}

// A struct of any age as today's. Fields that the caller's lacks are zero.
template <typename T>
absl::StatusOr<T> ReadStruct(const void* given, std::string_view type) {
  COHORT_ASSIGN_OR_RETURN(const size_t size, StructSize(given, type));
  const char* bytes = static_cast<const char*>(given);
  const size_t known = std::min(size, sizeof(T));
  if (std::any_of(bytes + known, bytes + size, [](char byte) { return byte != 0; })) {
    return absl::UnimplementedError(std::string(type) +
                                    " sets a field that this library lacks; upgrade Cohort");
  }
  T result = {};
  std::memcpy(&result, given, known);
  return result;
}

// Fills a struct of any age. Fields that this library lacks become zero.
template <typename T>
absl::Status WriteStruct(T value, T* given, std::string_view type) {
  COHORT_ASSIGN_OR_RETURN(value.struct_size, StructSize(given, type));
  std::memset(given, 0, value.struct_size);
  std::memcpy(given, &value, std::min(value.struct_size, sizeof(T)));
  return absl::OkStatus();
}

}  // namespace cohort::internal
