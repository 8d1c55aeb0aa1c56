// Reads a store's address. No error quotes it, since a mistake can put the password anywhere in it.

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "pg/coordination/store/stores.h"

namespace cohort {
namespace internal {
namespace {

absl::Status BadAddress(std::string_view fault) {
  return absl::InvalidArgumentError(
      absl::StrCat("the store's address ", fault,
                   "; write file:///FOLDER or redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]"));
}

// A percent sign that starts no escape stands for itself.
std::string PercentDecoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    std::string byte;
    if (text[i] == '%' && i + 2 < text.size() &&
        absl::HexStringToBytes(text.substr(i + 1, 2), &byte)) {
      decoded += byte;
      i += 2;
    } else {
      decoded += text[i];
    }
  }
  return decoded;
}

absl::StatusOr<std::string> ReadFolder(std::string_view rest) {
  if (rest.starts_with("localhost/")) rest.remove_prefix(rest.find('/'));
  if (!rest.starts_with('/')) return BadAddress("needs an absolute path, after three slashes");
  std::string folder = PercentDecoded(rest);
  if (absl::StrContains(folder, '\0')) return BadAddress("holds a zero character");
  return folder;
}

absl::StatusOr<ValkeyAddress> ReadServer(std::string_view rest) {
  ValkeyAddress address;
  // The last one, so that a password needs no escapes but for a percent sign.
  if (const size_t at = rest.rfind('@'); at != rest.npos) {
    std::string_view secret = rest.substr(0, at);
    if (const size_t colon = secret.find(':'); colon != secret.npos) {
      address.user = PercentDecoded(secret.substr(0, colon));
      secret.remove_prefix(colon + 1);
    }
    address.password = PercentDecoded(secret);
    rest.remove_prefix(at + 1);
  }
  if (absl::StrContains(rest, '?')) return BadAddress("takes no settings after a question mark");
  if (const size_t slash = rest.find('/'); slash != rest.npos) {
    const std::string_view number = rest.substr(slash + 1);
    if (!number.empty() && (!absl::SimpleAtoi(number, &address.database) || address.database < 0)) {
      return BadAddress("has a database that is no number");
    }
    rest = rest.substr(0, slash);
  }
  const bool brackets = absl::ConsumePrefix(&rest, "[");
  address.host = rest.substr(0, rest.find(brackets ? ']' : ':'));
  rest.remove_prefix(address.host.size());
  const auto fits = [](char letter) {
    return absl::ascii_isalnum(letter) || absl::StrContains(".-_:%", letter);
  };
  if (address.host.empty() || !std::ranges::all_of(address.host, fits) ||
      (brackets && !absl::ConsumePrefix(&rest, "]"))) {
    return BadAddress("has no valid host");
  }
  if (rest.empty()) return address;
  if (!absl::ConsumePrefix(&rest, ":") || !absl::SimpleAtoi(rest, &address.port) ||
      address.port < 1 || address.port > 65535) {
    return BadAddress("has a port that is no number from 1 to 65535");
  }
  return address;
}

}  // namespace
}  // namespace internal

absl::StatusOr<std::shared_ptr<KeyValueStore>> OpenStore(std::string_view address) {
  address = absl::StripAsciiWhitespace(address);
  const size_t end = address.find("://");
  if (end == address.npos) return internal::BadAddress("does not say what kind of store it is");
  const std::string scheme = absl::AsciiStrToLower(address.substr(0, end));
  address.remove_prefix(end + 3);
  if (scheme == "file") {
    COHORT_ASSIGN_OR_RETURN(std::string folder, internal::ReadFolder(address));
    return internal::NewFolderStore(std::move(folder));
  }
  if (scheme == "redis" || scheme == "valkey") {
    COHORT_ASSIGN_OR_RETURN(internal::ValkeyAddress server, internal::ReadServer(address));
    return internal::NewValkeyStore(std::move(server));
  }
  const bool tls = scheme == "rediss" || scheme == "valkeys";
  return internal::BadAddress(tls ? "asks for TLS, which Cohort does not speak"
                                  : "names an unknown kind of store");
}

}  // namespace cohort
