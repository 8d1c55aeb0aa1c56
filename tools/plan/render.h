#pragma once

#include <string>

#include "tools/plan/forecast.h"
#include "topology/layout.h"

namespace cohort::tools {

// {"groups": {KIND: [[RANK, ...], ...], ...}}, in Megatron's order and without CPU twins.
std::string GroupsJson(const internal::Layout& layout);

// The forecast and one rank's view: for a terminal, as JSON, and as a page that needs no other
// file. The page holds every rank's view, so it takes at most kMaxExaminedRanks.
std::string ForecastText(const internal::Layout& layout, const Forecast& forecast, int rank);
std::string ForecastJson(const internal::Layout& layout, const Forecast& forecast, int rank);
std::string ForecastPage(const internal::Layout& layout, const Forecast& forecast, int rank);

}  // namespace cohort::tools
