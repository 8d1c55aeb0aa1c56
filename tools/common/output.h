#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"

namespace cohort::tools {

using Json = nlohmann::ordered_json;

// Each of these takes any bytes and gives valid UTF-8, with U+FFFD for what the format cannot hold.

// With a final newline; one line if `indent` is -1. It is also safe inside an HTML script element.
std::string JsonText(const Json& json, int indent = 1);
// For text or a quoted attribute in HTML, SVG or XML.
std::string EscapeMarkup(std::string_view text);
// Without the control characters that a terminal would obey, but for newline and tab.
std::string EscapeTerminal(std::string_view text);

// "rank 2" or "ranks 0-3, 8".
std::string RanksText(const std::vector<int>& ranks);

// One word for a POSIX shell, quoted only if it needs to be.
std::string QuoteShell(std::string_view word);

// For "-" and its other names, such as /dev/stdout.
bool IsStandardOutput(const std::string& path);
// Whether the path is a file or would become one, and so no descriptor, device or pipe.
bool IsFile(const std::string& path);

// Whether WriteReport could write each path without replacing another of them or one of `inputs`,
// so that a tool can fail before a long run. Each comes after its flag, and is empty if that was
// not given. Leaves nothing behind.
absl::Status CheckReports(absl::Span<const std::pair<std::string_view, std::string>> reports,
                          absl::Span<const std::string> inputs = {});

// Replaces the file all at once: a reader sees the old contents or the new. A symbolic link is
// followed, and a descriptor ("-", /dev/stderr, /dev/fd/N), device or pipe is written in place.
absl::Status WriteReport(const std::string& path, std::string_view contents);

}  // namespace cohort::tools
