#pragma once

#include <climits>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "absl/types/span.h"

namespace cohort::tools {

// Every tool's exit statuses.
inline constexpr int kExitClean = 0;
inline constexpr int kExitLeak = 1;     // Or a wrong result.
inline constexpr int kExitUsage = 2;    // Or a bad config, or ranks that disagree.
inline constexpr int kExitFailure = 3;  // At run time.

// An error that is the user's to mend.
template <typename... Parts>
absl::Status Usage(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// A tool's flags, declared once for both parsing and --help.
//
//   int cycles = 10;
//   CommandLine cli("cohort-stress", "[FLAGS]", "Cycles process groups and looks for leaks.");
//   cli.Add("cycles", &cycles, "how many to run", /*least=*/1);
//   cli.Example("cohort-stress --cycles=100", "a longer run");
//   if (const std::optional<int> status = cli.Handle(argc, argv)) return *status;
//
// A flag is --name=value or --name value, and hyphens and underscores in its name are alike. The
// last of a repeated flag counts, except that lists add up. A target's value when it is added is
// the default that --help shows. Targets must outlive parsing.
class CommandLine {
 public:
  enum class Arity {
    kSwitch,  // --name, --name=false or --no_name; the setter gets "true" or "false".
    kOne,
    kList,  // Also --name a b, unless the tool takes arguments; the setter gets "a,b".
  };

  struct Flag {
    std::string name;
    std::string placeholder;  // Such as "FILE".
    std::string help;         // Empty keeps the flag out of --help.
    // An error's message follows the flag's name, as in: --cycles: "x" is not a whole number.
    std::function<absl::Status(std::string_view)> set;
    Arity arity = Arity::kOne;
  };

  CommandLine(std::string tool, std::string usage, std::string summary);

  void Add(std::string name, bool* target, std::string help);
  void Add(std::string name, int* target, std::string help, int least = 0, int most = INT_MAX);
  void Add(std::string name, std::optional<int>* target, std::string help, int least = 0,
           int most = INT_MAX);
  // Positive, such as 500ms, 1m30s or inf. A bare number means seconds.
  void Add(std::string name, absl::Duration* target, std::string help);
  void Add(std::string name, std::string* target, std::string help,
           std::string placeholder = "FILE");
  // One of `choices`, in any letter case.
  void AddChoice(std::string name, std::string* target, std::string help,
                 std::vector<std::string> choices);
  // Comma-separated; each item must be one of `choices`, if there are any. Replaces the default.
  void Add(std::string name, std::vector<std::string>* target, std::string help,
           std::vector<std::string> choices = {});
  void Add(Flag flag);

  // Heads the flags that are added next.
  void Section(std::string title);
  void Example(std::string command, std::string purpose);

  // Takes positional arguments. The first of them, or "--", ends the flags, so that a command to
  // run keeps its own.
  void TakeArguments(std::vector<std::string>* target) { arguments_ = target; }

  // Sets the targets. Gives the text to print instead of running, for --help or --version.
  absl::StatusOr<std::optional<std::string>> Parse(absl::Span<const std::string> words);

  // Parses main's arguments. If the tool should not go on, prints why and gives the exit
  // status. `quiet`, for all ranks but one, holds back the help and the version, but no error.
  std::optional<int> Handle(int argc, const char* const* argv, bool quiet = false);

  // Whether the flag was on the command line.
  bool Given(std::string_view name) const;
  // All that were, in order, with underscores.
  const std::vector<std::string>& given() const { return given_; }

  // Prints "tool: message" on standard error.
  void Note(std::string_view message) const;
  // The same for an error, and gives `exit_status` back.
  int Fail(const absl::Status& error, int exit_status) const;

  std::string Help() const;

 private:
  absl::Status Set(const Flag& flag, const std::vector<std::string>& marked);
  absl::Status Unknown(std::string_view word) const;

  std::string tool_;
  std::string usage_;
  std::string summary_;
  std::vector<Flag> flags_;
  std::vector<std::pair<size_t, std::string>> sections_;  // With the index of the first flag.
  std::vector<std::pair<std::string, std::string>> examples_;
  std::vector<std::string> given_;
  std::vector<std::string>* arguments_ = nullptr;
};

// Breaks text into lines of at most 100 columns, for a cursor at column `indent`. Ends the last.
std::string Wrap(std::string_view text, size_t indent);

}  // namespace cohort::tools
