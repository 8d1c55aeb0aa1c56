#include "tools/switch/steering.h"

#include <strings.h>

#include <algorithm>
#include <array>

#include "tools/switch/text.h"

namespace cohort::tools::nvswitch {
namespace {

// A plugin of either kind can overrule NCCL_ALGO.
constexpr std::array kPlugins = {"NCCL_TUNER_PLUGIN", "NCCL_ENV_PLUGIN"};

bool IsWord(std::string_view text, const char* word) {
  return strcasecmp(std::string(text).c_str(), word) == 0;
}

bool IsHarmless(std::string_view algorithm) {
  return IsWord(algorithm, "Ring") || IsWord(algorithm, "Tree") || IsWord(algorithm, "PAT");
}

void SetUnlessGiven(const char* name, const char* value) {
  if (Variable(name).empty()) setenv(name, value, /*replace=*/1);
}

}  // namespace

void SteerNccl() {
  SetUnlessGiven("NCCL_ALGO", "Ring,Tree");
  for (const char* plugin : kPlugins) SetUnlessGiven(plugin, "none");
  // The kernels for windows ignore NCCL_ALGO. With a name that none has, NCCL uses ordinary ones.
  SetUnlessGiven("NCCL_SYM_KERNEL", "none");
}

std::string SteeringProblem() {
  const std::string algorithms = Variable("NCCL_ALGO");
  if (!std::ranges::all_of(Split(algorithms, ','), IsHarmless)) {
    return "NCCL_ALGO is \"" + algorithms + "\", and not a plain list of Ring, Tree and PAT";
  }
  for (const char* plugin : kPlugins) {
    const std::string name = Variable(plugin);
    if (!IsWord(name, "none")) return std::string(plugin) + " is \"" + name + "\", and not none";
  }
  return "";
}

}  // namespace cohort::tools::nvswitch
