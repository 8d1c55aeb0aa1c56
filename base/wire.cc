#include "base/wire.h"

#include "absl/strings/cord.h"

namespace cohort::internal {

// Zigzag, then seven bits a byte.
Writer& Writer::Int(int64_t value) {
  uint64_t bits = (static_cast<uint64_t>(value) << 1) ^ static_cast<uint64_t>(value >> 63);
  for (; bits >= 0x80; bits >>= 7) bytes_.push_back(static_cast<char>(bits | 0x80));
  bytes_.push_back(static_cast<char>(bits));
  return *this;
}

int64_t Reader::Int() {
  uint64_t bits = 0;
  for (int shift = 0; more() && shift < 64; shift += 7) {
    const auto byte = static_cast<uint8_t>(rest_.front());
    rest_.remove_prefix(1);
    bits |= static_cast<uint64_t>(byte & 0x7f) << shift;
    if (byte < 0x80) break;
  }
  return static_cast<int64_t>(bits >> 1) ^ -static_cast<int64_t>(bits & 1);
}

Writer& Writer::Text(std::string_view text) {
  Int(static_cast<int64_t>(text.size()));
  bytes_.append(text);
  return *this;
}

std::string Reader::Text() {
  const auto size = static_cast<size_t>(Int());
  std::string text(rest_.substr(0, size));
  rest_.remove_prefix(text.size());
  return text;
}

Writer& Writer::Ranks(const std::vector<int>& ranks) {
  for (size_t first = 0, end = 1; first < ranks.size(); first = end++) {
    while (end < ranks.size() && ranks[end] == ranks[end - 1] + 1) ++end;
    Int(static_cast<int64_t>(end - first)).Int(ranks[first]);
  }
  return Int(0);
}

Writer& Writer::Status(const absl::Status& status) {
  Int(static_cast<int>(status.code())).Text(status.message());
  status.ForEachPayload(
      [&](std::string_view key, const absl::Cord& value) { Text(key).Text(std::string(value)); });
  return Text("");
}

std::vector<int> Reader::Ranks() {
  std::vector<int> ranks;
  while (int64_t count = Int()) {
    for (int rank = static_cast<int>(Int()); count > 0; --count) ranks.push_back(rank++);
  }
  return ranks;
}

absl::Status Reader::Status() {
  const auto code = static_cast<absl::StatusCode>(Int());
  absl::Status status(code, Text());
  for (std::string key = Text(); !key.empty(); key = Text()) {
    status.SetPayload(key, absl::Cord(Text()));
  }
  return status;
}

// FNV-1a, with the seed stirred in first.
uint64_t StableHash(uint64_t seed, std::string_view text) {
  uint64_t hash = (seed ^ (seed >> 31)) * 0x9e3779b97f4a7c15 + 0xcbf29ce484222325;
  for (const char byte : text) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return hash ^ (hash >> 29);
}

}  // namespace cohort::internal
