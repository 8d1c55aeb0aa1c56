#include "tools/common/cli.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "tools/common/output.h"
#include "topology/names.h"
#include "topology/version.h"

namespace cohort::tools {
namespace {

using internal::FoldName;
using internal::NearestName;
using internal::Quoted;

template <typename Target>
auto IntegerSetter(Target* target, int least, int most) {
  return [=](std::string_view text) {
    int value = 0;
    if (!absl::SimpleAtoi(text, &value) || value < least || value > most) {
      return Usage(Quoted(text), " is not a whole number from ", least, " to ", most);
    }
    *target = value;
    return absl::OkStatus();
  };
}

absl::StatusOr<std::string> Choose(std::string_view text, const std::vector<std::string>& choices) {
  for (const std::string& choice : choices) {
    if (FoldName(choice) == FoldName(text)) return choice;
  }
  const std::string nearest = NearestName(text, choices);
  return Usage(Quoted(text), " is not one of ", absl::StrJoin(choices, ", "),
               nearest.empty() ? "" : "; did you mean " + nearest + "?");
}

std::string WithDefault(std::string help, const absl::AlphaNum& value) {
  if (!help.empty() && value.size() > 0) absl::StrAppend(&help, " (default ", value, ")");
  return help;
}

std::optional<bool> ParseSwitch(std::string_view text) {
  bool value = absl::EqualsIgnoreCase(text, "on");
  if (value || absl::EqualsIgnoreCase(text, "off") || absl::SimpleAtob(text, &value)) return value;
  return std::nullopt;
}

std::string_view NameIn(std::string_view word) {
  word = word.substr(0, word.find('='));
  return word.substr(std::min(word.find_first_not_of('-'), word.size()));
}

// CLI11 matches names exactly, and has meanings of its own for words such as "", "-x", "--" and
// "[a]". So it sees each behind a letter: f and a folded name, a for a value attached to its flag,
// and w for any other word.
std::string Marked(std::string_view word) {
  if (!word.starts_with("--")) return absl::StrCat("w", word);
  const std::string flag = "--f" + FoldName(NameIn(word));
  const size_t equals = word.find('=');
  return equals == word.npos ? flag : absl::StrCat(flag, "=a", word.substr(equals + 1));
}

}  // namespace

std::string Wrap(std::string_view text, size_t indent) {
  constexpr size_t kWidth = 100;
  std::string wrapped;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    if (!wrapped.empty()) wrapped.append(indent, ' ');
    size_t column = indent;
    std::string_view gap;
    for (const std::string_view word : absl::StrSplit(line, ' ')) {
      if (column > indent && column + 1 + word.size() > kWidth) {
        wrapped.append("\n").append(indent, ' ');
        column = indent;
        gap = "";
      }
      absl::StrAppend(&wrapped, gap, word);
      column += gap.size() + word.size();
      gap = " ";
    }
    wrapped += '\n';
  }
  return wrapped;
}

CommandLine::CommandLine(std::string tool, std::string usage, std::string summary)
    : tool_(std::move(tool)), usage_(std::move(usage)), summary_(std::move(summary)) {}

void CommandLine::Add(Flag flag) { flags_.push_back(std::move(flag)); }

void CommandLine::Add(std::string name, bool* target, std::string help) {
  const auto set = [target](std::string_view text) {
    *target = text == "true";
    return absl::OkStatus();
  };
  Add({std::move(name), "", WithDefault(std::move(help), *target ? "on" : ""), set,
       Arity::kSwitch});
}

void CommandLine::Add(std::string name, int* target, std::string help, int least, int most) {
  Add({std::move(name), "N", WithDefault(std::move(help), *target),
       IntegerSetter(target, least, most)});
}

void CommandLine::Add(std::string name, std::optional<int>* target, std::string help, int least,
                      int most) {
  Add({std::move(name), "N", std::move(help), IntegerSetter(target, least, most)});
}

void CommandLine::Add(std::string name, absl::Duration* target, std::string help) {
  const auto set = [target](std::string_view text) {
    absl::Duration value;
    if ((!absl::ParseDuration(text, &value) &&
         !absl::ParseDuration(absl::StrCat(text, "s"), &value)) ||
        text.ends_with("ss") || value <= absl::ZeroDuration()) {
      return Usage(Quoted(text), " is not a positive duration such as 500ms, 30s or 2m");
    }
    *target = value;
    return absl::OkStatus();
  };
  const std::string usual = *target > absl::ZeroDuration() ? absl::FormatDuration(*target) : "";
  Add({std::move(name), "DURATION", WithDefault(std::move(help), usual), set});
}

void CommandLine::Add(std::string name, std::string* target, std::string help,
                      std::string placeholder) {
  const auto set = [target](std::string_view text) {
    if (text.empty()) return Usage("the value is empty; give one, or leave the flag out");
    *target = text;
    return absl::OkStatus();
  };
  Add({std::move(name), std::move(placeholder), WithDefault(std::move(help), *target), set});
}

void CommandLine::AddChoice(std::string name, std::string* target, std::string help,
                            std::vector<std::string> choices) {
  std::string placeholder = absl::StrJoin(choices, "|");
  auto set = [target, choices = std::move(choices)](std::string_view text) {
    absl::StatusOr<std::string> choice = Choose(text, choices);
    if (choice.ok()) *target = *choice;
    return choice.status();
  };
  Add({std::move(name), std::move(placeholder), WithDefault(std::move(help), *target),
       std::move(set)});
}

void CommandLine::Add(std::string name, std::vector<std::string>* target, std::string help,
                      std::vector<std::string> choices) {
  if (!help.empty() && !choices.empty()) {
    absl::StrAppend(&help, ": ", absl::StrJoin(choices, ", "));
  }
  auto set = [target, choices = std::move(choices), first = true](std::string_view text) mutable {
    if (std::exchange(first, false)) target->clear();
    for (std::string_view item : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
      item = absl::StripAsciiWhitespace(item);
      const auto choice = choices.empty() ? std::string(item) : Choose(item, choices);
      if (!choice.ok()) return choice.status();
      target->push_back(*choice);
    }
    return absl::OkStatus();
  };
  Add({std::move(name), "A,B", WithDefault(std::move(help), absl::StrJoin(*target, ",")),
       std::move(set), Arity::kList});
}

void CommandLine::Section(std::string title) {
  sections_.emplace_back(flags_.size(), std::move(title));
}

void CommandLine::Example(std::string command, std::string purpose) {
  examples_.emplace_back(std::move(command), std::move(purpose));
}

absl::Status CommandLine::Unknown(std::string_view word) const {
  std::vector<std::string> known = {"help", "version"};
  for (const Flag& flag : flags_) known.push_back(flag.name);
  const std::string nearest = NearestName(NameIn(word), known);
  const bool has_config = std::ranges::count(known, "config") > 0;
  const char* pasted = has_config ? ", or put a whole training command in --config=FILE" : "";
  return Usage(word.starts_with('-') ? "unknown flag " : "unexpected argument ",
               Quoted(word.substr(0, word.find('='))), "; ",
               nearest.empty() ? absl::StrCat("see ", tool_, " --help", pasted)
                               : "did you mean --" + nearest + "?");
}

// `marked` is one empty text for a flag without a value.
absl::Status CommandLine::Set(const Flag& flag, const std::vector<std::string>& marked) {
  if (marked.size() > 1 && marked[0][0] == 'a') return Unknown(marked[1].substr(1));
  const bool bare = marked[0].empty();
  const auto unmark = [](std::string* out, const std::string& word) { out->append(word, 1); };
  std::string value = bare ? "true" : absl::StrJoin(marked, ",", unmark);
  if (flag.arity == Arity::kSwitch) {
    const std::optional<bool> on = ParseSwitch(value);
    if (!on) {
      return Usage("--", flag.name, " is a switch and cannot take ", Quoted(value),
                   "; give it alone, or with =true or =false");
    }
    value = *on ? "true" : "false";
  } else if (bare) {
    return Usage("--", flag.name, " needs a value: --", flag.name, "=", flag.placeholder);
  }
  given_.push_back(FoldName(flag.name));
  return internal::Annotate("--" + flag.name + ": ", flag.set(value));
}

absl::StatusOr<std::optional<std::string>> CommandLine::Parse(absl::Span<const std::string> words) {
  CLI::App app;
  app.prefix_command()->option_defaults()->take_all();  // It stops at a word that it does not know.
  absl::Status status;
  const auto add = [&](const std::string& name, int most, auto set) {
    const auto take = [&status, set](const CLI::results_t& marked) {
      if (status.ok()) status = set(marked);
      return true;
    };
    app.add_option(Marked(name), take)
        ->expected(0, most)
        ->allow_extra_args(most > 1)
        ->trigger_on_parse();
  };
  for (const Flag& flag : flags_) {
    const bool several = flag.arity == Arity::kList && arguments_ == nullptr;
    add("--" + flag.name,
        flag.arity == Arity::kSwitch ? 0
        : several                    ? CLI::detail::expected_max_vector_size
                                     : 1,
        [&](const CLI::results_t& marked) { return Set(flag, marked); });
    if (flag.arity != Arity::kSwitch) continue;
    add("--no_" + flag.name, 0, [&](const CLI::results_t& marked) {
      return marked[0].empty() ? Set(flag, {"afalse"}) : Unknown("--no_" + flag.name);
    });
  }
  std::vector<std::string> rest(words.size());  // The last first, as CLI11 wants them.
  std::ranges::transform(words, rest.rbegin(), Marked);
  app.parse(rest);
  COHORT_RETURN_IF_ERROR(status);
  words = words.last(rest.size());
  if (words.empty()) return std::nullopt;
  const std::string& word = words[0];
  if (word == "--help" || word == "-h") return Help();
  if (word == "--version") return absl::StrCat(tool_, " ", kVersion, "\n");
  if (word == "--" && arguments_ == nullptr) return Parse(words.subspan(1));
  if (arguments_ == nullptr || (word.starts_with('-') && word != "-" && word != "--")) {
    return Unknown(word);
  }
  arguments_->assign(words.begin() + (word == "--" ? 1 : 0), words.end());
  return std::nullopt;
}

std::optional<int> CommandLine::Handle(int argc, const char* const* argv, bool quiet) {
  const auto text = Parse(std::vector<std::string>(argv + std::min(argc, 1), argv + argc));
  if (!text.ok()) return Fail(text.status(), kExitUsage);
  if (!text->has_value()) return std::nullopt;
  const absl::Status printed = quiet ? absl::OkStatus() : WriteReport("-", **text);
  return printed.ok() ? kExitClean : Fail(printed, kExitFailure);
}

bool CommandLine::Given(std::string_view name) const {
  return std::find(given_.begin(), given_.end(), FoldName(name)) != given_.end();
}

void CommandLine::Note(std::string_view message) const {
  std::fputs(absl::StrCat(tool_, ": ", EscapeTerminal(message), "\n").c_str(), stderr);
}

int CommandLine::Fail(const absl::Status& error, int exit_status) const {
  Note(error.message());
  return exit_status;
}

std::string CommandLine::Help() const {
  constexpr size_t kHelpColumn = 30;
  std::string text = absl::StrCat("usage: ", tool_, " ", usage_, "\n\n", Wrap(summary_, 0));
  const auto row = [&](std::string left, std::string_view help) {
    if (left.size() + 2 > kHelpColumn) text += std::exchange(left, "") + "\n";
    left.resize(kHelpColumn, ' ');
    absl::StrAppend(&text, left, Wrap(help, kHelpColumn));
  };
  if (!examples_.empty()) text += "\nExamples:\n";
  for (const auto& [command, purpose] : examples_) {
    absl::StrAppend(&text, "  ", command, "\n      ", Wrap(purpose, 6));
  }
  text += "\nFlags:\n";
  row("  --help", "show this text");
  row("  --version", "show the version");
  for (size_t i = 0; i < flags_.size(); ++i) {
    for (const auto& [first, title] : sections_) {
      if (first == i) absl::StrAppend(&text, "\n", Wrap(title + ":", 0));
    }
    const Flag& flag = flags_[i];
    if (flag.help.empty()) continue;
    row(absl::StrCat("  --", flag.name, flag.placeholder.empty() ? "" : "=", flag.placeholder),
        flag.help);
  }
  return text +
         "\nExit status: 0 clean; 1 leak or wrong result; 2 bad usage, bad config or ranks that "
         "disagree;\n3 failure at run time.\n";
}

}  // namespace cohort::tools
