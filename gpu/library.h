#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

// The name of a symbol after macro expansion: cuda.h maps many names to versioned ones.
#define COHORT_SYMBOL_NAME(name) #name

namespace cohort::gpu {

// A shared library loaded at run time. It is never unloaded: NVIDIA's keep threads of their own.
class Library {
 public:
  // Takes the copy that the process already has under this soname, if there is one.
  static absl::StatusOr<Library> Open(const char* soname);

  // Points `function` at the symbol. If the library is too old to have it, `function` returns
  // `kMissing` instead, so that a table never holds a null pointer.
  template <auto kMissing, typename Result, typename... Arguments>
  void Bind(const char* name, Result (*&function)(Arguments...)) const {
    function = reinterpret_cast<Result (*)(Arguments...)>(Find(name));
    if (function == nullptr) function = [](Arguments...) -> Result { return kMissing; };
  }

  // Null if there is no such symbol.
  void* Find(const char* name) const;

  // The file that was loaded.
  std::string path() const;

 private:
  explicit Library(void* handle) : handle_(handle) {}

  void* handle_;
};

// The result code that a library's table has left in a status, as this payload.
std::optional<int> NumberIn(const absl::Status& status, std::string_view payload);

}  // namespace cohort::gpu
