// The parts of document.h that need no parser library: files, encodings and shell words.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "topology/document.h"
#include "topology/names.h"

namespace cohort::internal {
namespace {

using std::string_view_literals::operator""sv;

void AppendUtf8(std::string& text, char32_t code) {
  const int more = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>((more == 0 ? 0 : 0xFF80 >> more) | code >> 6 * more);
  for (int i = more - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> 6 * i & 0x3F));
}

// From UTF-16 (width 2) or UTF-32 (width 4).
std::optional<std::string> FromWide(std::string_view bytes, size_t width, bool big_endian) {
  if (bytes.size() % width != 0) return std::nullopt;
  const auto take = [&] {
    char32_t unit = 0;
    for (size_t i = 0; i < width; ++i) {
      unit = unit << 8 | static_cast<unsigned char>(bytes[big_endian ? i : width - 1 - i]);
    }
    bytes.remove_prefix(width);
    return unit;
  };
  std::string text;
  while (!bytes.empty()) {
    char32_t code = take();
    if (width == 2 && code >= 0xD800 && code < 0xDC00 && !bytes.empty()) {
      const char32_t low = take();
      if (low < 0xDC00 || low > 0xDFFF) return std::nullopt;
      code = 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00);
    }
    if ((code >= 0xD800 && code <= 0xDFFF) || code > 0x10FFFF) return std::nullopt;
    AppendUtf8(text, code);
  }
  return text;
}

// A config starts with a byte order mark or with ASCII, and either tells the encoding.
std::optional<std::string> ToUtf8(std::string_view bytes) {
  if (bytes.starts_with("\0\0"sv)) return FromWide(bytes, 4, true);
  if (bytes.size() >= 4 && bytes.substr(2, 2) == "\0\0"sv) return FromWide(bytes, 4, false);
  if (bytes.starts_with("\xFE\xFF") || bytes.starts_with('\0')) return FromWide(bytes, 2, true);
  if (bytes.starts_with("\xFF\xFE") || bytes.find('\0') == 1) return FromWide(bytes, 2, false);
  return std::string(bytes);
}

// Gathers words into flags, each with the words up to the next as its value.
class FlagCollector {
 public:
  bool empty() const { return flags_.items.empty(); }

  void Add(std::string_view word, int line) {
    if (!absl::ConsumePrefix(&word, "--")) {
      if (!empty()) flags_.items.back().items.push_back(Text(word, line));
      return;
    }
    const size_t equals = word.find('=');
    Value flag = {.kind = Value::kList, .key = std::string(word.substr(0, equals)), .line = line};
    if (equals != std::string_view::npos) flag.items.push_back(Text(word.substr(equals + 1), line));
    flags_.items.push_back(std::move(flag));
  }

  // Puts the words up to the next flag under no name, as a command's own are.
  void Break() { flags_.items.push_back({.kind = Value::kList}); }

  Value Finish() && {
    for (Value& flag : flags_.items) {
      if (flag.items.size() > 1) continue;
      flag.kind = flag.items.empty() ? Value::kBareFlag : Value::kText;
      if (!flag.items.empty()) flag.text = std::move(flag.items[0].text);
      flag.items.clear();
    }
    return std::move(flags_);
  }

 private:
  static Value Text(std::string_view word, int line) {
    return {.kind = Value::kText, .text = std::string(word), .line = line};
  }

  Value flags_ = {Value::kFlags};
};

}  // namespace

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  const auto failure = [](int error) {
    return absl::ErrnoToStatus(error, "cannot be read (check the path)");
  };
  const int fd = path == "-" ? STDIN_FILENO : open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return failure(errno);
  std::string bytes;
  int error = 0;
  while (error == 0 && bytes.size() <= kMaxFileBytes) {
    char buffer[16384];
    const ssize_t count = read(fd, buffer, sizeof buffer);
    if (count == 0) break;
    if (count > 0) bytes.append(buffer, count);
    if (count < 0 && errno != EINTR) error = errno;
  }
  if (path != "-") close(fd);
  if (error != 0) return failure(error);
  return bytes;
}

absl::StatusOr<std::string> DecodeText(std::string_view bytes) {
  if (bytes.size() > kMaxFileBytes) {
    return ErrorAt(0, "the config is larger than the limit of ", kMaxFileBytes >> 20,
                   " MiB; check that this is the right file");
  }
  if (bytes.starts_with("\x1F\x8B") || bytes.starts_with("PK\x03\x04")) {
    return ErrorAt(0, "the config is compressed; unpack it first");
  }
  const std::optional<std::string> decoded = ToUtf8(bytes);
  if (!decoded) return ErrorAt(0, "the config is not valid UTF-16 or UTF-32; save it as UTF-8");
  // Byte order marks (also where files were joined), no-break and zero-width spaces come with
  // pasted text, and nobody can see them.
  std::string text = absl::StrReplaceAll(absl::StripSuffix(*decoded, "\x1A"), {{"\r\r\n", "\n"},
                                                                               {"\r\n", "\n"},
                                                                               {"\r", "\n"},
                                                                               {"\xEF\xBB\xBF", ""},
                                                                               {"\xE2\x80\x8B", ""},
                                                                               {"\xC2\xA0", " "}});
  const auto control = std::find_if(text.begin(), text.end(), [](char c) {
    return absl::ascii_iscntrl(c) && !absl::ascii_isspace(c);
  });
  if (control != text.end()) {
    return ErrorAt(1 + std::count(text.begin(), control, '\n'), "the control character ",
                   Quoted({&*control, 1}), " is not text; save the config as UTF-8 without it");
  }
  return text;
}

absl::StatusOr<Value> ParseFlagText(std::string_view text) {
  FlagCollector flags;
  flags.Break();
  std::optional<std::string> word;
  int line = 1;
  int word_line = 1;
  int words = 0;
  char quote = 0;
  for (size_t i = 0; i <= text.size(); ++i) {
    const char c = i < text.size() ? text[i] : '\n';
    const bool escaped = c == '\\' && quote != '\'';
    if (!word) word_line = line;
    if (c == '\n') ++line;
    if (escaped && (i + 1 == text.size() || absl::ascii_isspace(text[i + 1]))) {
      continue;  // A line's continuation, even with spaces after it.
    }
    const bool shell_operator = "|&;<>"sv.find(c) != std::string_view::npos;
    if (quote == 0 && (absl::ascii_isspace(c) || shell_operator)) {
      if (c == '>' && (word == "1" || word == "2")) word.reset();  // As in 2>&1.
      if ((word || shell_operator) && ++words > kMaxValues) {
        return ErrorAt(word_line, "more than the limit of ", kMaxValues,
                       " values; check that this is the right file");
      }
      if (word) flags.Add(*word, word_line);
      if (shell_operator) flags.Break();
      word.reset();
    } else if (!word && c == '#') {
      i = std::min(text.find('\n', i), text.size()) - 1;
    } else {
      if (!word) word.emplace();
      if (quote == 0 ? c == '"' || c == '\'' : c == quote) {
        quote = quote == 0 ? c : '\0';
      } else {
        *word += escaped ? text[++i] : c;
      }
    }
  }
  if (quote != 0) return ErrorAt(word_line, "a quotation mark is never closed; close it");
  return std::move(flags).Finish();
}

Value ParseFlagWords(absl::Span<const std::string> words) {
  FlagCollector flags;
  for (const std::string& word : words) flags.Add(word, 0);
  return std::move(flags).Finish();
}

}  // namespace cohort::internal
