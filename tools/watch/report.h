#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tools/watch/trace.h"

namespace cohort::tools::watch {

struct Report {
  struct Process {
    Trace trace;  // It has records.
    Judgement judgement;
  };

  bool leaks() const;
  // "leak", "failed" (the program, or a check that was asked for), "nothing_seen" or "clean".
  std::string_view verdict() const;

  std::vector<std::string> command;
  int64_t begin = 0;
  int64_t end = 0;
  int status = 0;  // The program's; 128 and the signal, if one ended it.
  int signal = 0;
  std::vector<Process> processes;
  std::vector<std::string> notes;
  std::vector<std::string> unchecked;  // What was asked for and could not be checked.
};

std::string ToText(const Report& report);
std::string ToJson(const Report& report);
std::string ToJunit(const Report& report);

}  // namespace cohort::tools::watch
