// The parts of document.h that need no parser library: files, encodings and shell words.
#include <fcntl.h>
#include <iconv.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "topology/config/document.h"
#include "topology/names.h"

namespace cohort::internal {
namespace {

using std::string_view_literals::operator""sv;

// As in YAML's specification: a config starts with a byte order mark or with ASCII, and either
// tells the encoding. Null for UTF-8, which is left as it is, since a comment may be in Latin-1.
const char* WideEncodingOf(std::string_view bytes) {
  if (bytes.starts_with("\0\0"sv)) return "UTF-32BE";
  if (bytes.size() >= 4 && bytes.substr(2, 2) == "\0\0"sv) return "UTF-32LE";
  if (bytes.starts_with("\xFE\xFF") || bytes.starts_with('\0')) return "UTF-16BE";
  if (bytes.starts_with("\xFF\xFE") || bytes.find('\0') == 1) return "UTF-16LE";
  return nullptr;
}

absl::StatusOr<std::string> ToUtf8(std::string bytes) {
  const char* encoding = WideEncodingOf(bytes);
  if (encoding == nullptr) return bytes;
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    return ErrorAt(0, "this system's iconv cannot read ", encoding, "; save the config as UTF-8");
  }
  std::string text(2 * bytes.size(), '\0');
  char* from = bytes.data();
  char* to = text.data();
  size_t unread = bytes.size();
  size_t room = text.size();
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  if (unread > 0) return ErrorAt(0, "the config is not valid ", encoding, "; save it as UTF-8");
  text.resize(text.size() - room);
  return text;
}

// Gathers words into flags, each with the words up to the next as its value.
class FlagCollector {
 public:
  explicit FlagCollector(int line) { Break(line); }

  void Add(std::string_view word, int line) {
    if (!absl::ConsumePrefix(&word, "--")) {
      if (word.ends_with(".py") && !flags_.items.back().items.empty()) Break(line);
      flags_.items.back().items.push_back(Text(word, line));
      return;
    }
    const size_t equals = word.find('=');
    Value flag = {.kind = Value::kList, .key = std::string(word.substr(0, equals)), .line = line};
    if (equals != std::string_view::npos) flag.items.push_back(Text(word.substr(equals + 1), line));
    flags_.items.push_back(std::move(flag));
  }

  // Puts the words up to the next flag under no name, as a command's own are.
  void Break(int line) { flags_.items.push_back({.kind = Value::kList, .line = line}); }

  Value Finish() && {
    for (Value& flag : flags_.items) flag = Collapsed(std::move(flag));
    return std::move(flags_);
  }

 private:
  static Value Text(std::string_view word, int line) {
    return {.kind = Value::kText, .text = std::string(word), .line = line};
  }

  Value flags_ = {Value::kFlags};
};

}  // namespace

Value Collapsed(Value flag) {
  flag.kind = flag.items.empty()       ? Value::kBareFlag
              : flag.items.size() == 1 ? Value::kText
                                       : Value::kList;
  if (flag.kind == Value::kText) {
    flag.text = std::move(flag.items[0].text);
    flag.items.clear();
  }
  return flag;
}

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
  const absl::StatusOr<std::string> decoded = ToUtf8(std::string(bytes));
  if (!decoded.ok()) return decoded.status();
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
  FlagCollector flags(1);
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
      if (shell_operator) flags.Break(line);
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
  FlagCollector flags(0);
  for (const std::string& word : words) flags.Add(word, 0);
  return std::move(flags).Finish();
}

}  // namespace cohort::internal
