// A layout as bytes, so that a spare need not be told it by its own program.
#pragma once

#include <string>
#include <string_view>

#include "topology/layout.h"

namespace cohort::internal {

// Rules that are code travel as the ranks that they have picked.
std::string EncodeLayout(const Layout& layout);
LayoutConfig DecodeLayout(std::string_view bytes);

}  // namespace cohort::internal
