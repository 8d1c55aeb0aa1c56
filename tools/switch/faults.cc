#include "tools/switch/faults.h"

#include <algorithm>
#include <array>
#include <utility>

#include "tools/switch/node.h"
#include "tools/switch/text.h"

namespace cohort::tools::nvswitch {
namespace {

constexpr std::array<std::string_view, 5> kCalls = {"cuMulticastCreate", "cuMulticastAddDevice",
                                                    "cuMulticastBindMem", "cuMulticastBindAddr",
                                                    "cuMulticastUnbind"};
constexpr int kDefaultExitStatus = 70;

bool SetCall(Fault& fault, std::string_view text) {
  fault.call = text;
  return std::ranges::find(kCalls, text) != kCalls.end();
}

bool SetRanks(Fault& fault, std::string_view text) {
  fault.gpus = 0;
  for (const std::string_view part : Split(text, '+')) {
    const std::optional<int> gpu = Number(part, 0, kGpus - 1);
    if (!gpu) return false;
    fault.gpus |= 1u << *gpu;
  }
  return true;
}

bool SetCaller(Fault& fault, std::string_view text) {
  fault.caller = text == "nccl" ? Fault::kNccl : Fault::kProgram;
  return text == "nccl" || text == "program";
}

bool SetNth(Fault& fault, std::string_view text) {
  const std::vector<std::string_view> ends = Split(text, '-');
  fault.first = Number(ends.front(), 1, INT_MAX).value_or(0);
  fault.last = Number(ends.back(), 1, INT_MAX).value_or(0);
  return ends.size() <= 2 && fault.first > 0 && fault.first <= fault.last;
}

bool SetAction(Fault& fault, std::string_view text) {
  const auto is = [&](Fault::Action action, std::string_view prefix, int least, int most) {
    if (!text.starts_with(prefix)) return false;
    fault.action = action;
    fault.value = Number(text.substr(prefix.size()), least, most).value_or(-1);
    return fault.value >= 0;
  };
  fault.action = text == "hang" ? Fault::kHang : Fault::kExit;
  fault.value = kDefaultExitStatus;
  return text == "hang" || text == "exit" || is(Fault::kError, "error:", 1, 999) ||
         is(Fault::kDelay, "delay:", 0, INT_MAX) || is(Fault::kExit, "exit:", 0, 255);
}

struct Key {
  std::string_view name;
  bool required;
  bool (*set)(Fault&, std::string_view);
  std::string_view expected;
};
constexpr std::array<Key, 5> kKeys = {{
    {"call", true, SetCall,
     "cuMulticastCreate, cuMulticastAddDevice, cuMulticastBindMem, cuMulticastBindAddr or "
     "cuMulticastUnbind"},
    {"action", true, SetAction, "error:CODE (1 to 999), delay:MS, hang, exit or exit:STATUS"},
    {"ranks", false, SetRanks, "local ranks from 0 to 7, such as 1+4"},
    {"by", false, SetCaller, "nccl or program"},
    {"nth", false, SetNth, "a count from 1, or a range such as 2-5"},
}};

// Gives the problem, or nothing.
std::string ParseFault(std::string_view text, Fault& fault) {
  std::array<bool, kKeys.size()> given = {};
  for (const std::string_view setting : Split(text, ',')) {
    const size_t equals = setting.find('=');
    const auto* const key = std::ranges::find(kKeys, setting.substr(0, equals), &Key::name);
    const std::string quoted = '"' + std::string(setting) + '"';
    if (equals == setting.npos || key == kKeys.end()) {
      return quoted + " does not begin with call=, action=, ranks=, by= or nth=";
    }
    if (std::exchange(given[key - kKeys.begin()], true)) {
      return quoted + " repeats a setting; put a semicolon between two faults";
    }
    if (!key->set(fault, setting.substr(equals + 1))) {
      return quoted + " should give " + std::string(key->expected);
    }
  }
  for (size_t i = 0; i < kKeys.size(); ++i) {
    if (!kKeys[i].required || given[i]) continue;
    return "a fault needs " + std::string(kKeys[i].name) + "= with " +
           std::string(kKeys[i].expected);
  }
  return "";
}

}  // namespace

bool Fault::Strikes(std::string_view function, int gpu, bool by_nccl) {
  if (function != call || (gpus >> gpu & 1) == 0 || caller == (by_nccl ? kProgram : kNccl)) {
    return false;
  }
  ++seen;
  return seen >= first && seen <= last;
}

std::optional<std::vector<Fault>> ParseFaults(std::string_view text, std::string& problem) {
  std::string compact(text);
  std::erase_if(compact, [](unsigned char letter) { return std::isspace(letter) != 0; });
  std::vector<Fault> faults;
  for (const std::string_view one : Split(compact, ';')) {
    if (one.empty()) continue;
    problem = ParseFault(one, faults.emplace_back());
    if (!problem.empty()) return std::nullopt;
  }
  return faults;
}

}  // namespace cohort::tools::nvswitch
