#pragma once

#include <string_view>

namespace cohort {

inline constexpr std::string_view kVersion = "0.1.0";

}  // namespace cohort
