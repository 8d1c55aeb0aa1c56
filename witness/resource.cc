#include "witness/resource.h"

#include <cmath>
#include <cstdio>

namespace cohort::witness {

static_assert([] {
  for (size_t i = 0; i < kResources.size(); ++i) {
    if (static_cast<size_t>(kResources[i].resource) != i) return false;
  }
  return true;
}());

std::string FormatAmount(double amount, bool bytes) {
  constexpr std::array kUnits = {" B", " KiB", " MiB", " GiB", " TiB"};
  size_t unit = 0;
  for (; bytes && std::abs(amount) >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  std::array<char, 32> number = {};
  std::snprintf(number.data(), number.size(), "%.15g", std::round(amount * 100) / 100);
  if (std::abs(amount) < 0.01) std::snprintf(number.data(), number.size(), "%.1g", amount);
  return std::string(number.data()) + (bytes ? kUnits[unit] : "");
}

}  // namespace cohort::witness
