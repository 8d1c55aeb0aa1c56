#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace cohort::internal {

using Json = nlohmann::ordered_json;

// Names are the caller's and may be any bytes; invalid UTF-8 becomes U+FFFD, not an exception.
inline std::string ToText(const Json& json) {
  return json.dump(1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace cohort::internal
