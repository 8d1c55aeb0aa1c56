#include "tools/cli.h"

#include <algorithm>
#include <cstdio>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "tools/output.h"
#include "topology/names.h"
#include "topology/version.h"

namespace cohort::tools {
namespace {

using internal::FoldName;
using internal::NearestName;
using internal::Quoted;

template <typename... Parts>
absl::Status Usage(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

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

const CommandLine::Flag* CommandLine::Find(std::string_view name) const {
  const std::string folded = FoldName(name);
  for (const Flag& flag : flags_) {
    if (FoldName(flag.name) == folded) return &flag;
  }
  return nullptr;
}

absl::Status CommandLine::Unknown(std::string_view word, std::string_view name) const {
  std::vector<std::string> known = {"help", "version"};
  for (const Flag& flag : flags_) known.push_back(flag.name);
  const std::string nearest = NearestName(name, known);
  const std::string_view pasted =
      Find("config") == nullptr ? "" : ", or put a whole training command in --config=FILE";
  return Usage(word.starts_with('-') ? "unknown flag " : "unexpected argument ", Quoted(word), "; ",
               nearest.empty() ? absl::StrCat("see ", tool_, " --help", pasted)
                               : "did you mean --" + nearest + "?");
}

absl::StatusOr<std::optional<std::string>> CommandLine::Parse(absl::Span<const std::string> words) {
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string_view word = words[i];
    if (word == "--help" || word == "-h") return Help();
    if (word == "--version") return absl::StrCat(tool_, " ", kVersion, "\n");
    if (arguments_ != nullptr && (word == "--" || word == "-" || !word.starts_with('-'))) {
      arguments_->assign(words.begin() + i + (word == "--" ? 1 : 0), words.end());
      break;
    }
    if (word == "--") continue;
    const size_t equals = word.find('=');
    std::string_view name = word.substr(0, equals);
    name.remove_prefix(std::min(name.find_first_not_of('-'), name.size()));
    std::optional<std::string> value;
    if (equals != std::string_view::npos) value = word.substr(equals + 1);

    const Flag* flag = word.starts_with("--") ? Find(name) : nullptr;
    if (flag == nullptr && !value && FoldName(word).starts_with("__no_")) {
      flag = Find(name.substr(3));
      if (flag != nullptr && flag->arity != Arity::kSwitch) flag = nullptr;
      value = "false";
    }
    if (flag == nullptr) return Unknown(word.substr(0, equals), name);

    const auto value_follows = [&] {
      return i + 1 < words.size() && !words[i + 1].starts_with("--");
    };
    if (flag->arity == Arity::kSwitch) {
      const std::optional<bool> on = ParseSwitch(value.value_or("true"));
      if (!on) {
        return Usage("--", flag->name, " is a switch and cannot take ", Quoted(*value),
                     "; give it alone, or with =true or =false");
      }
      value = *on ? "true" : "false";
    } else if (!value) {
      if (!value_follows()) {
        return Usage("--", flag->name, " needs a value: --", flag->name, "=", flag->placeholder);
      }
      value = words[++i];
      while (flag->arity == Arity::kList && arguments_ == nullptr && value_follows()) {
        absl::StrAppend(&*value, ",", words[++i]);
      }
    }
    if (const absl::Status status = flag->set(*value); !status.ok()) {
      return Usage("--", flag->name, ": ", status.message());
    }
    given_.push_back(FoldName(flag->name));
  }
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
