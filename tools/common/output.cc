#include "tools/common/output.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "topology/members.h"

namespace cohort::tools {
namespace {

using Substitutes = std::map<std::string, std::string>;

// As valid UTF-8, with the substitutes, and `control` for any other control character but newline
// and tab.
std::string Escape(std::string_view text, Substitutes substitutes, std::string (*control)(int)) {
  for (int code = 0; code < 0xA0; ++code) {
    if ((code >= 0x20 && code < 0x7F) || code == '\n' || code == '\t') continue;
    substitutes.try_emplace((code < 0x80 ? "" : "\xC2") + std::string(1, static_cast<char>(code)),
                            control(code));
  }
  const Json valid = Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace));
  return absl::StrReplaceAll(valid.get<std::string>(), substitutes);
}

std::string Replacement(int /*code*/) { return "\uFFFD"; }

absl::Status CannotWrite(const std::string& path, int error) {
  const std::string_view cure = error == ENOENT   ? "make its folder first"
                                : error == EISDIR ? "name a file"
                                                  : "choose another path";
  return absl::FailedPreconditionError(
      absl::StrCat("cannot write ", path == "-" ? "to standard output" : QuoteShell(path), ": ",
                   std::strerror(error), "; ", cure));
}

struct Destination {
  std::string path;  // With symbolic links followed.
  std::optional<mode_t> mode = {};
  bool in_place = false;
  int error = 0;
};

std::string FolderOf(const std::string& path) { return path.substr(0, path.rfind('/') + 1); }

Destination Locate(const std::string& path) {
  Destination destination = {path};
  struct stat file = {};
  if (stat(path.c_str(), &file) == 0) {
    if (S_ISDIR(file.st_mode)) return {.path = path, .error = EISDIR};
    if (access(path.c_str(), W_OK) != 0) return {.path = path, .error = errno};
    destination.mode = file.st_mode & 0777;
    destination.in_place = !S_ISREG(file.st_mode);
  } else if (errno != ENOENT || path.empty()) {
    return {.path = path, .error = errno};
  }
  // stat has ruled out a loop of links.
  char link[PATH_MAX];
  for (ssize_t size = 0; !destination.in_place &&
                         (size = readlink(destination.path.c_str(), link, sizeof link)) > 0;) {
    destination.path = (link[0] == '/' ? "" : FolderOf(destination.path)) + std::string(link, size);
  }
  return destination;
}

// These paths are links to whatever the descriptor has open, such as a log that must not be
// replaced.
std::optional<int> DescriptorOf(std::string_view path) {
  if (path == "-" || path == "/dev/stdout") return STDOUT_FILENO;
  if (path == "/dev/stderr") return STDERR_FILENO;
  int fd = 0;
  if ((absl::ConsumePrefix(&path, "/dev/fd/") || absl::ConsumePrefix(&path, "/proc/self/fd/")) &&
      absl::SimpleAtoi(path, &fd)) {
    return fd;
  }
  return std::nullopt;
}

// The same for all names of one file, whether it exists or not.
std::string Identity(const std::string& path) {
  std::string target = Locate(path).path;
  const std::string folder = FolderOf(target);
  char real[PATH_MAX];
  if (realpath((folder + ".").c_str(), real) == nullptr) return target;
  return absl::StrCat(real, "/", target.substr(folder.size()));
}

// These give 0 or an errno value.

int WriteAll(int fd, std::string_view contents) {
  while (!contents.empty()) {
    const ssize_t written = write(fd, contents.data(), contents.size());
    if (written < 0 && errno != EINTR) return errno;
    if (written > 0) contents.remove_prefix(written);
  }
  return 0;
}

int WriteInPlace(const std::string& path, std::string_view contents) {
  const int fd = open(path.c_str(), O_WRONLY | O_CLOEXEC);
  if (fd < 0) return errno;
  const int error = WriteAll(fd, contents);
  close(fd);
  return error;
}

// Writes a new file beside the destination, and then renames it (if `keep`) or removes it.
int WriteBeside(const Destination& destination, std::string_view contents, bool keep) {
  const std::string temporary = absl::StrCat(FolderOf(destination.path), ".cohort-", getpid(), "-",
                                             absl::GetCurrentTimeNanos(), ".tmp");
  const int fd = open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (fd < 0) return errno;
  if (destination.mode) fchmod(fd, *destination.mode);
  int error = WriteAll(fd, contents);
  if (error == 0 && keep && fsync(fd) != 0 && errno != EINVAL) error = errno;
  if (close(fd) != 0 && error == 0) error = errno;
  if (error == 0 && keep && rename(temporary.c_str(), destination.path.c_str()) != 0) error = errno;
  if (error != 0 || !keep) unlink(temporary.c_str());
  return error;
}

int TryWriting(const std::string& path) {
  if (const std::optional<int> fd = DescriptorOf(path)) {
    const int flags = fcntl(*fd, F_GETFL);
    return flags < 0 || (flags & O_ACCMODE) == O_RDONLY ? EBADF : 0;
  }
  const Destination destination = Locate(path);
  if (destination.error != 0 || destination.in_place) return destination.error;
  return WriteBeside(destination, "\n", /*keep=*/false);
}

}  // namespace

std::string JsonText(const Json& json, int indent) {
  const auto escaped = [](int code) { return absl::StrFormat("\\u%04x", code); };
  return Escape(json.dump(indent, ' ', false, Json::error_handler_t::replace),
                {{"<", escaped('<')},
                 {">", escaped('>')},
                 {"&", escaped('&')},
                 {"\u2028", escaped(0x2028)},
                 {"\u2029", escaped(0x2029)}},
                escaped) +
         "\n";
}

std::string EscapeMarkup(std::string_view text) {
  return Escape(text,
                {{"<", "&lt;"},
                 {">", "&gt;"},
                 {"&", "&amp;"},
                 {"\"", "&quot;"},
                 {"'", "&#39;"},
                 {"\r", "&#13;"},
                 {"\uFFFE", "\uFFFD"},
                 {"\uFFFF", "\uFFFD"}},
                Replacement);
}

std::string EscapeTerminal(std::string_view text) { return Escape(text, {}, Replacement); }

std::string RanksText(const std::vector<int>& ranks) {
  return absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ",
                      Members::Of(ranks).value_or(Members()).ToString());
}

std::string QuoteShell(std::string_view word) {
  const auto plain = [](char c) {
    return absl::ascii_isalnum(c) || std::string_view("%+,-./:=@_").find(c) != std::string::npos;
  };
  if (!word.empty() && std::all_of(word.begin(), word.end(), plain)) return std::string(word);
  return absl::StrCat("'", absl::StrReplaceAll(word, {{"'", "'\\''"}}), "'");
}

bool IsStandardOutput(const std::string& path) { return DescriptorOf(path) == STDOUT_FILENO; }

bool IsFile(const std::string& path) { return !DescriptorOf(path) && !Locate(path).in_place; }

absl::Status CheckReports(absl::Span<const std::pair<std::string_view, std::string>> reports,
                          absl::Span<const std::string> inputs) {
  std::map<std::string, std::string_view> flags;  // By what they write.
  for (const auto& [flag, path] : reports) {
    if (path.empty()) continue;
    if (const int error = TryWriting(path); error != 0) return CannotWrite(path, error);
    const bool printed = IsStandardOutput(path);
    if (!printed && !IsFile(path)) continue;
    if (const auto [other, added] = flags.emplace(printed ? "-" : Identity(path), flag); !added) {
      return absl::InvalidArgumentError(
          absl::StrCat(other->second, " and ", flag, " would both write to ",
                       printed ? "standard output" : QuoteShell(path), "; give each its own file"));
    }
  }
  for (const std::string& input : inputs) {
    if (const auto found = flags.find(Identity(input)); found != flags.end()) {
      return absl::InvalidArgumentError(absl::StrCat(found->second, " would replace the input ",
                                                     QuoteShell(input), "; choose another path"));
    }
  }
  return absl::OkStatus();
}

absl::Status WriteReport(const std::string& path, std::string_view contents) {
  int error = 0;
  if (const std::optional<int> fd = DescriptorOf(path)) {
    std::fflush(stdout);
    error = WriteAll(*fd, contents);
  } else if (const Destination destination = Locate(path); destination.error != 0) {
    error = destination.error;
  } else {
    error = destination.in_place ? WriteInPlace(path, contents)
                                 : WriteBeside(destination, contents, /*keep=*/true);
  }
  return error == 0 ? absl::OkStatus() : CannotWrite(path, error);
}

}  // namespace cohort::tools
