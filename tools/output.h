#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace cohort::tools {

// Each of these takes any bytes and gives valid UTF-8, with U+FFFD for what the format cannot hold.

// A JSON string with its quotes. It is also safe inside an HTML script element.
std::string QuoteJson(std::string_view text);
// For text or a quoted attribute in HTML, SVG or XML.
std::string EscapeMarkup(std::string_view text);
// Without the control characters that a terminal would obey, but for newline and tab.
std::string EscapeTerminal(std::string_view text);

// One word for a POSIX shell, quoted only if it needs to be.
std::string QuoteShell(std::string_view word);

// Whether WriteReport could write the path, so that a tool can fail before a long run. Leaves
// nothing behind.
absl::Status CheckWritable(const std::string& path);

// Replaces the file all at once: a reader sees the old contents or the new. A symbolic link is
// followed, a device or pipe is written in place, and "-" is standard output.
absl::Status WriteReport(const std::string& path, std::string_view contents);

}  // namespace cohort::tools
