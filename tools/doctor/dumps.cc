#include "tools/doctor/dumps.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "gpu/status_macros.h"
#include "tools/output.h"
#include "topology/members_math.h"

namespace cohort::tools::doctor {
namespace {

using Json = nlohmann::json;

constexpr int kNewestFormat = 1;
constexpr size_t kMostBytes = 64 << 20;
constexpr int kMostNesting = 16;
constexpr int kMostRanks = 1 << 20;
constexpr size_t kMostErrorsShown = 10;
constexpr char kWhichFiles[] = "; name the files written from Registry::Dump()";

template <typename... Parts>
absl::Status Refusal(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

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
  if (error != 0) return Refusal("cannot be read: ", std::strerror(error), kWhichFiles);
  if (bytes.size() > kMostBytes) {
    return Refusal("is larger than the limit of ", kMostBytes >> 20, " MiB", kWhichFiles);
  }
  return bytes;
}

// Names the common ways in which a file is not a dump, and bounds what the parser will build.
absl::Status CheckShape(std::string_view text) {
  if (text.starts_with("\x1F\x8B") || text.starts_with("PK\x03\x04")) {
    return Refusal("is compressed; unpack it first");
  }
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    return Refusal("is UTF-16; save it as UTF-8");
  }
  text = absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xEF\xBB\xBF"));
  if (text.empty()) return Refusal("is empty; leave it out, and its rank counts as lost");
  if (text[0] != '{') return Refusal("is not a JSON object", kWhichFiles);
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (quoted) continue;
    depth += (c == '{' || c == '[') - (c == '}' || c == ']');
    if (depth > kMostNesting) {
      return Refusal("is nested deeper than the limit of ", kMostNesting, kWhichFiles);
    }
  }
  if (depth <= 0) return absl::OkStatus();
  return Refusal("is truncated; copy it again, or leave it out, and its rank counts as lost");
}

// Reads fields, and remembers the first that is missing or wrong.
class Fields {
 public:
  absl::Status status() const {
    if (bad_.empty()) return absl::OkStatus();
    return Refusal("is damaged: \"", bad_, "\" is missing or wrong; leave it out");
  }

  void Check(bool good, const char* key) {
    if (!good && bad_.empty()) bad_ = key;
  }

  int64_t Number(const Json& object, const char* key, int64_t most = INT64_MAX) {
    return Bounded(Get(object, key), key, most);
  }

  std::string Text(const Json& object, const char* key) {
    const Json& value = Get(object, key);
    Check(value.is_string(), key);
    return value.is_string() ? value.get<std::string>() : "";
  }

  bool Flag(const Json& object, const char* key) {
    const Json& value = Get(object, key);
    Check(value.is_boolean(), key);
    return value.is_boolean() && value.get<bool>();
  }

  const Json& List(const Json& object, const char* key) {
    const Json& value = Get(object, key);
    Check(value.is_array(), key);
    return value.is_array() ? value : null_;
  }

  // They must include `rank`.
  Members MembersOf(const Json& object, int rank, int size) {
    std::vector<int> ranks;
    for (const Json& one : List(object, "members")) {
      ranks.push_back(Bounded(one, "members", size - 1));
    }
    Members members = Members::Of(ranks).value_or(Members());
    Check(members.Contains(rank), "members");
    return members;
  }

 private:
  const Json& Get(const Json& object, const char* key) const {
    const auto found = object.find(key);
    return found == object.end() ? null_ : *found;
  }

  int64_t Bounded(const Json& value, const char* key, int64_t most) {
    const bool good =
        value.is_number_unsigned() && value.get<uint64_t>() <= static_cast<uint64_t>(most);
    Check(good, key);
    return good ? value.get<int64_t>() : 0;
  }

  const Json null_;
  std::string bad_;
};

Dumps::Use ReadUse(const Json& json, const Members& members, Fields& fields) {
  Dumps::Use use;
  use.collectives = fields.Number(json, "collectives", INT64_MAX - 1);
  use.error = fields.Text(json, "error");
  for (const Json& one : fields.List(json, "recent")) {
    use.recent.push_back({fields.Text(one, "operation"), fields.Number(one, "collective"),
                          fields.Number(one, "count"), fields.Number(one, "element_bytes"),
                          fields.Number(one, "began_us")});
  }
  for (const Json& one : fields.List(json, "transfers")) {
    const int peer = fields.Number(one, "peer", kMostRanks);
    fields.Check(members.Contains(peer), "peer");
    use.by_peer[peer] = {fields.Number(one, "sent"), fields.Number(one, "received")};
  }
  return use;
}

absl::Status AddDump(const std::string& path, Dumps& dumps) {
  COHORT_ASSIGN_OR_RETURN(const std::string bytes, ReadBytes(path));
  COHORT_RETURN_IF_ERROR(CheckShape(bytes));
  const Json json = Json::parse(bytes, nullptr, /*allow_exceptions=*/false);
  if (json.is_discarded()) return Refusal("is not valid JSON; keep just one dump in each file");
  if (Fields().Text(json, "kind") != "cohort-dump") {
    return Refusal("is JSON but not a dump", kWhichFiles);
  }
  Fields fields;
  const int64_t version = fields.Number(json, "format_version");
  if (version > kNewestFormat) {
    return Refusal("has format version ", version, ", and this tool reads up to ", kNewestFormat,
                   "; use the cohort-doctor of the Cohort that wrote it");
  }
  fields.Check(version > 0, "format_version");
  const int size = fields.Number(json, "size", kMostRanks);
  fields.Check(size > 0, "size");
  const int rank = fields.Number(json, "rank", size - 1);
  COHORT_RETURN_IF_ERROR(fields.status());
  if (!dumps.files.empty() && size != dumps.size) {
    return Refusal("is from a job of ", size, " ranks, but ",
                   QuoteShell(dumps.files.begin()->second), " from one of ", dumps.size,
                   "; name the dumps of one run");
  }
  if (const auto [other, added] = dumps.files.emplace(rank, path); !added) {
    return Refusal("is a second dump of rank ", rank, ", after ", QuoteShell(other->second),
                   "; name one for each rank, from one run");
  }
  dumps.size = size;

  // The groups of one kind in a layout share an id, so their members tell them apart.
  const auto join = [&](auto& entries, const Json& one) -> auto& {
    const std::string id = fields.Text(one, "id");
    const Members members = fields.MembersOf(one, rank, size);
    auto& entry = entries[absl::StrCat(id, " ", MembersMath::Fingerprint(members))];
    entry.members = members;
    return entry;
  };
  for (const Json& one : fields.List(json, "calls")) {
    Dumps::Call& call = join(dumps.calls, one);
    call.by_rank[rank] = {fields.Text(one, "name"), fields.Number(one, "began_us"),
                          fields.Flag(one, "finished"), fields.Text(one, "error")};
  }
  for (const Json& one : fields.List(json, "communicators")) {
    Dumps::Communicator& communicator = join(dumps.communicators, one);
    communicator.name = fields.Text(one, "name");
    // One that was made again keeps its id, and the later comes last.
    communicator.by_rank[rank] = ReadUse(one, communicator.members, fields);
  }
  return fields.status();
}

}  // namespace

absl::StatusOr<Dumps> ReadDumps(const std::vector<std::string>& paths) {
  Dumps dumps;
  std::vector<std::string> errors;
  for (const std::string& path : paths) {
    const absl::Status status = AddDump(path, dumps);
    if (!status.ok()) errors.push_back(absl::StrCat(QuoteShell(path), " ", status.message()));
    if (errors.size() == kMostErrorsShown) break;
  }
  if (!errors.empty()) return Refusal(absl::StrJoin(errors, "\n"));
  return dumps;
}

}  // namespace cohort::tools::doctor
