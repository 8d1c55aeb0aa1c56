#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"

namespace cohort::internal {

// Values as bytes between ranks. Concatenated messages read as one.
class Writer {
 public:
  Writer& Int(int64_t value);
  Writer& Text(std::string_view text);
  Writer& Ranks(const std::vector<int>& ranks);  // Short where they count up.
  Writer& Status(const absl::Status& status);    // Payloads included.
  std::string Take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

// Past the end, everything reads as zero or empty.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  bool more() const { return !rest_.empty(); }
  int64_t Int();
  std::string Text();
  std::vector<int> Ranks();
  absl::Status Status();

 private:
  std::string_view rest_;
};

// The same in every process, unlike absl::Hash.
uint64_t StableHash(uint64_t seed, std::string_view text);

}  // namespace cohort::internal
