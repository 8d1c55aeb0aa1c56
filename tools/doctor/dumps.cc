#include "tools/doctor/dumps.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "tools/common/cli.h"
#include "tools/common/output.h"
#include "topology/members_math.h"

namespace cohort::tools::doctor {
namespace {

// Unlike the reports' Json, it finds a key among many quickly.
using Tree = nlohmann::json;

constexpr std::string_view kKind = "cohort-dump";
constexpr int kNewestFormat = 1;
constexpr size_t kMostBytes = 64 << 20;
constexpr int kMostNesting = 16;
constexpr int kMostRanks = 1 << 20;
// The parser's tree can take forty times the bytes of its text. A dump's takes at most six times,
// so this admits any dump of kMostBytes.
constexpr size_t kMostTreeBytes = 384 << 20;
constexpr size_t kItemBytes = sizeof(Tree);
constexpr size_t kNodeBytes = 80;  // A list, an object, a field with its name, or a text.
// The parser quotes all since the last text or number in an error, at up to eight times its size.
constexpr size_t kLongestValue = 1 << 20;
constexpr size_t kMostErrorsShown = 10;
constexpr char kWhichFiles[] = "; name the files written from Registry::Dump()";

absl::StatusOr<std::string> ReadBytes(const std::string& path) {
  // Opening a pipe that nobody writes to would otherwise wait for ever.
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  int error = fd < 0 || fcntl(fd, F_SETFL, 0) != 0 ? errno : 0;
  std::string bytes;
  while (error == 0 && bytes.size() <= kMostBytes) {
    char buffer[65536];
    const ssize_t count = read(fd, buffer, sizeof buffer);
    if (count == 0) break;
    if (count > 0) bytes.append(buffer, count);
    if (count < 0 && errno != EINTR) error = errno;
  }
  if (fd >= 0) close(fd);
  if (error != 0) return Usage("cannot be read: ", std::strerror(error), kWhichFiles);
  if (bytes.size() > kMostBytes) {
    return Usage("is larger than the limit of ", kMostBytes >> 20, " MiB", kWhichFiles);
  }
  return bytes;
}

// Names the common ways in which a file is not a dump, and bounds what the parser will build.
absl::Status CheckShape(std::string_view text) {
  if (text.starts_with("\x1F\x8B") || text.starts_with("PK\x03\x04")) {
    return Usage("is compressed; unpack it first");
  }
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    return Usage("is UTF-16; save it as UTF-8");
  }
  text = absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xEF\xBB\xBF"));
  if (text.empty()) return Usage("is empty; leave it out, and its rank counts as lost");
  if (text[0] != '{') return Usage("is not a JSON object", kWhichFiles);
  int depth = 0;
  std::array<int, kMostNesting + 1> items = {};  // At each depth.
  size_t tree_bytes = 0;
  size_t last_value = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size() && depth >= 0; ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (c == '"' || (c == ',' && !quoted && absl::ascii_isdigit(text[i - 1]))) last_value = i;
    if (i - last_value > kLongestValue) {
      return Usage("has a value or a gap longer than the limit of ", kLongestValue >> 20, " MiB",
                   kWhichFiles);
    }
    if (quoted) continue;
    if (c == '}' || c == ']') --depth;
    if (c == '{' || c == '[') {
      if (++depth > kMostNesting) {
        return Usage("is nested deeper than the limit of ", kMostNesting, kWhichFiles);
      }
      items[depth] = 0;
    }
    if (c == ',' && ++items[depth] >= kMostRanks) {
      return Usage("has a list longer than the limit of ", kMostRanks, kWhichFiles);
    }
    tree_bytes += c == ',' ? kItemBytes : c == '{' || c == '[' || c == '"' ? kNodeBytes : 0;
    if (tree_bytes > kMostTreeBytes) return Usage("holds more values than a dump can", kWhichFiles);
  }
  if (depth > 0) {
    return Usage("is truncated; copy it again, or leave it out, and its rank counts as lost");
  }
  return absl::OkStatus();
}

// Thrown by the readers of fields, and caught in AddDump.
struct BadField {
  const char* key;
};

void Require(bool good, const char* key) {
  if (!good) throw BadField{key};
}

const Tree& Field(const Tree& object, const char* key, Tree::value_t type) {
  const auto found = object.find(key);
  Require(found != object.end() && found->type() == type, key);
  return *found;
}

int64_t Bounded(const Tree& value, const char* key, uint64_t most) {
  Require(value.is_number_unsigned() && value.get<uint64_t>() <= most, key);
  return value.get<int64_t>();
}

int64_t NumberAt(const Tree& object, const char* key, int64_t most = INT64_MAX) {
  return Bounded(Field(object, key, Tree::value_t::number_unsigned), key, most);
}

std::string TextAt(const Tree& object, const char* key) {
  return Field(object, key, Tree::value_t::string);
}

const Tree& ListAt(const Tree& object, const char* key) {
  return Field(object, key, Tree::value_t::array);
}

// They must include `rank`.
Members MembersAt(const Tree& object, int rank, int size) {
  std::vector<int> ranks;
  for (const Tree& one : ListAt(object, "members"))
    ranks.push_back(Bounded(one, "members", size - 1));
  Members members = Members::Of(ranks).value_or(Members());
  Require(members.Contains(rank), "members");
  return members;
}

Dumps::Use ReadUse(const Tree& json, const Members& members) {
  Dumps::Use use;
  use.collectives = NumberAt(json, "collectives", INT64_MAX - 1);
  use.error = TextAt(json, "error");
  for (const Tree& one : ListAt(json, "recent")) {
    use.recent.push_back({TextAt(one, "operation"), NumberAt(one, "collective"),
                          NumberAt(one, "count"), NumberAt(one, "element_bytes"),
                          NumberAt(one, "began_us")});
  }
  for (const Tree& one : ListAt(json, "transfers")) {
    const int peer = NumberAt(one, "peer", kMostRanks);
    Require(members.Contains(peer), "peer");
    use.by_peer[peer] = {NumberAt(one, "sent"), NumberAt(one, "received")};
  }
  return use;
}

absl::Status AddDump(const std::string& path, const std::string& bytes, Dumps& dumps) try {
  COHORT_RETURN_IF_ERROR(CheckShape(bytes));
  if (!Tree::accept(bytes)) return Usage("is not valid JSON; keep just one dump in each file");
  // No tree is built of a file that cannot be a dump.
  const Tree json = absl::StrContains(bytes, kKind) ? Tree::parse(bytes) : Tree();
  if (!json.contains("kind") || json["kind"] != kKind) {
    return Usage("is JSON but not a dump", kWhichFiles);
  }
  const int64_t version = NumberAt(json, "format_version");
  if (version > kNewestFormat) {
    return Usage("has format version ", version, ", and this tool reads up to ", kNewestFormat,
                 "; use the cohort-doctor of the Cohort that wrote it");
  }
  Require(version > 0, "format_version");
  const int size = NumberAt(json, "size", kMostRanks);
  Require(size > 0, "size");
  const int rank = NumberAt(json, "rank", size - 1);
  if (!dumps.files.empty() && size != dumps.size) {
    return Usage("is from a job of ", size, " ranks, but ", QuoteShell(dumps.files.begin()->second),
                 " from one of ", dumps.size, "; name the dumps of one run");
  }
  if (const auto [other, added] = dumps.files.emplace(rank, path); !added) {
    return Usage("is a second dump of rank ", rank, ", after ", QuoteShell(other->second),
                 "; name one for each rank, from one run");
  }
  dumps.size = size;

  // The groups of one kind in a layout share an id, so their members tell them apart.
  const auto join = [&](auto& entries, const Tree& one) -> auto& {
    const std::string id = TextAt(one, "id");
    const Members members = MembersAt(one, rank, size);
    auto& entry = entries[absl::StrCat(id, " ", MembersMath::Fingerprint(members))];
    entry.members = members;
    return entry;
  };
  for (const Tree& one : ListAt(json, "calls")) {
    Dumps::Call& call = join(dumps.calls, one);
    call.by_rank[rank] = {TextAt(one, "name"), NumberAt(one, "began_us"),
                          Field(one, "finished", Tree::value_t::boolean), TextAt(one, "error")};
  }
  for (const Tree& one : ListAt(json, "communicators")) {
    Dumps::Communicator& communicator = join(dumps.communicators, one);
    communicator.name = TextAt(one, "name");
    // One that was made again keeps its id, and the later comes last.
    communicator.by_rank[rank] = ReadUse(one, communicator.members);
  }
  return absl::OkStatus();
} catch (const BadField& bad) {
  return Usage("is damaged: \"", bad.key, "\" is missing or wrong; leave it out");
}

}  // namespace

absl::StatusOr<Dumps> ReadDumps(const std::vector<std::string>& paths) {
  Dumps dumps;
  std::vector<std::string> errors;
  size_t refused_bytes = 0;
  for (const std::string& path : paths) {
    const absl::StatusOr<std::string> bytes = ReadBytes(path);
    if (const absl::Status status = bytes.ok() ? AddDump(path, *bytes, dumps) : bytes.status();
        !status.ok()) {
      errors.push_back(absl::StrCat(QuoteShell(path), " ", status.message()));
      refused_bytes += bytes.ok() ? bytes->size() : 0;
    }
    if (errors.size() == kMostErrorsShown || refused_bytes > kMostBytes / 4) break;
    if (errors.empty()) continue;
    // The remaining files are read only for their faults.
    dumps.calls.clear();
    dumps.communicators.clear();
  }
  if (!errors.empty()) return Usage(absl::StrJoin(errors, "\n"));
  return dumps;
}

}  // namespace cohort::tools::doctor
