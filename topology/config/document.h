#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"

namespace cohort::internal {

inline constexpr size_t kMaxFileBytes = 1 << 20;
inline constexpr int kMaxNesting = 32;
inline constexpr int kMaxAliases = 1000;
inline constexpr int kMaxValues = 50000;  // With aliases expanded.

// A parsed document or a part of one, whatever its syntax. Numbers and booleans stay text.
struct Value {
  enum Kind {
    kNull,
    kText,
    kList,
    kMap,
    kFlags,     // A map from a command line: its keys may repeat, and most are not for us.
    kBareFlag,  // A flag with no value.
  };

  Kind kind = kNull;
  std::string text = {};
  std::vector<Value> items = {};
  std::string key = {};  // In a map.
  int line = 0;          // From 1; 0 if there is none.
};

// InvalidArgument, with the line in front if there is one.
template <typename... Parts>
absl::Status ErrorAt(int line, const Parts&... parts) {
  return absl::InvalidArgumentError(
      absl::StrCat(line > 0 ? absl::StrCat("line ", line, ": ") : "", parts...));
}

// `first` is the key as it was given before, on `first_line`.
absl::Status DuplicateKey(const Value& entry, std::string_view first, int first_line);

// Reads a file, or standard input for "-", but never much more than kMaxFileBytes.
absl::StatusOr<std::string> ReadFile(const std::string& path);

// UTF-8, UTF-16 or UTF-32 with any line ends, as UTF-8 with newlines.
absl::StatusOr<std::string> DecodeText(std::string_view bytes);

enum class Syntax { kJson, kYaml, kCommand };

// Of decoded text. Refuses, by name, kinds of file that are not read, such as a shell script.
absl::StatusOr<Syntax> SyntaxOf(std::string_view text);

// The name in a word such as model.size=2 or +size=2, or "".
std::string_view OverriddenName(std::string_view word);

// Decodes JSON, YAML or command-line flags. Refuses what exceeds the limits. A key may repeat.
absl::StatusOr<Value> ParseDocument(std::string_view bytes);

// Flags with shell quoting, comments and line continuations, as kFlags. The words before the first
// flag, and those from a Python program or an operator such as | on, come under an empty key.
absl::StatusOr<Value> ParseFlagText(std::string_view text);
// The same for flags that a shell has split already.
Value ParseFlagWords(absl::Span<const std::string> words);
// A flag whose words are its items, as a bare flag, a text or a list.
Value Collapsed(Value flag);

}  // namespace cohort::internal
