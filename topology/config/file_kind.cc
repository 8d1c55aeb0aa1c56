// The parts of document.h that tell, by its look, what kind of file a text is.
#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "topology/config/document.h"
#include "topology/names.h"

namespace cohort::internal {
namespace {

// A line with those that continue it. Blank lines and comments make none.
struct Statement {
  int line;
  bool indented;
  std::string text = {};
};

std::vector<Statement> StatementsOf(std::string_view text) {
  std::vector<Statement> statements;
  bool continued = false;
  int number = 0;
  for (const std::string_view whole : absl::StrSplit(text, '\n')) {
    ++number;
    const std::string_view line = absl::StripAsciiWhitespace(whole);
    if (line.empty() || line.starts_with('#')) continue;
    if (!continued) statements.push_back({number, absl::ascii_isspace(whole[0])});
    absl::StrAppend(&statements.back().text, line, " ");
    continued = line.ends_with('\\');
  }
  return statements;
}

std::string_view FirstWord(std::string_view statement) {
  return statement.substr(0, statement.find_first_of(" \t"));
}

bool IsBracketed(std::string_view statement) {
  return statement.starts_with('{') || statement.starts_with('[') || statement.starts_with("//") ||
         statement.starts_with("/*");
}

// Whether it has a flag or an override outside quotes, before anything that YAML has.
bool HasArguments(std::string_view statement) {
  if (IsBracketed(statement) || FirstWord(statement).ends_with(':')) return false;
  const std::string padded = absl::StrCat(" ", statement);
  bool quoted = false;
  for (std::string_view rest = padded; rest.size() > 3; rest.remove_prefix(1)) {
    if (rest[0] == '"' || rest[0] == '\'') quoted = !quoted;
    if (quoted) continue;
    if (rest.starts_with(": ") || rest.starts_with(" #")) return false;
    if (rest.starts_with(" --") && absl::ascii_isalpha(rest[3])) return true;
    if (rest[0] != ' ') continue;
    const std::string_view name =
        OverriddenName(rest.substr(rest[1] == '"' || rest[1] == '\'' ? 2 : 1));
    if (absl::StrContains(name, '.') || name.ends_with("_parallel_size")) return true;
  }
  return false;
}

// An assignment or a keyword, which makes a script of a file. `tp=2` is rather a slip.
bool IsShell(std::string_view statement) {
  const std::string_view word = FirstWord(statement);
  if (IsOneOf(word, {"export", "source", ".", "set", "if", "for", "while", "case", "function"})) {
    return !absl::StripLeadingAsciiWhitespace(statement.substr(word.size())).starts_with(':');
  }
  const size_t equals = word.find('=');
  const std::string_view name = word.substr(0, equals);
  const auto of_a_name = [](char c) { return absl::ascii_isalnum(c) || c == '_' || c == '+'; };
  if (equals == word.npos || name.empty() || !std::ranges::all_of(name, of_a_name)) return false;
  const std::string_view value = word.substr(equals + 1);
  if (value.starts_with('(')) return true;
  return !HasArguments(statement) && (std::ranges::none_of(name, absl::ascii_islower) ||
                                      value.find_first_of("\"'$`") != value.npos);
}

bool IsPython(std::string_view statement) {
  const std::string_view word = FirstWord(statement);
  return IsOneOf(word, {"import", "def", "class"}) ||
         (word == "from" && absl::StrContains(statement, " import "));
}

// As in "name = value".
bool IsToml(std::string_view statement) {
  const std::string_view word = FirstWord(statement);
  return !word.ends_with(':') && !word.starts_with('-') &&
         absl::StripLeadingAsciiWhitespace(statement.substr(word.size())).starts_with("= ");
}

}  // namespace

std::string_view OverriddenName(std::string_view word) {
  while (word.starts_with('+')) word.remove_prefix(1);
  const auto end = std::ranges::find_if_not(
      word, [](char c) { return absl::ascii_isalnum(c) || c == '_' || c == '.' || c == '-'; });
  if (end == word.end() || *end != '=' || !(absl::ascii_isalpha(word[0]) || word[0] == '_')) {
    return "";
  }
  return word.substr(0, end - word.begin());
}

absl::StatusOr<Syntax> SyntaxOf(std::string_view text) {
  const std::vector<Statement> statements = StatementsOf(text);
  if (statements.empty()) return Syntax::kYaml;
  const std::string& first = statements[0].text;
  if (first.starts_with("```")) {
    return ErrorAt(0, "the config is inside a Markdown code fence; remove the ``` lines");
  }
  const bool command = HasArguments(first);
  // What is indented in YAML may be a text that holds a script.
  const auto find = [&](bool (*is)(std::string_view)) {
    const auto found = std::ranges::find_if(statements, [&](const Statement& statement) {
      return (command || !statement.indented) && is(statement.text);
    });
    return found != statements.end() ? found->line : 0;
  };
  const std::string_view interpreter =
      text.starts_with("#!") ? text.substr(0, text.find('\n')) : "";
  // A shell script may have Python inside it.
  const bool names_shell = absl::StrContains(interpreter, "sh");
  if (const int line = find(IsPython);
      (line > 0 && !names_shell) || absl::StrContains(interpreter, "python")) {
    return ErrorAt(line, "this is a Python program, which Cohort does not run; give the command ",
                   "that starts it, or its sizes as YAML such as \"tp: 2\"");
  }
  if (const int line = find(IsShell); line > 0 || (!command && !interpreter.empty())) {
    return ErrorAt(line,
                   "this is a shell script, which Cohort does not run; give the command that ",
                   "it ends up running (put echo before it), or flags such as --tp 2 --pp 4");
  }
  if (command) return Syntax::kCommand;
  if (const int line = find(IsToml); line > 0) {
    return ErrorAt(line, "this is TOML or INI, which Cohort does not read; give the sizes as YAML ",
                   "such as \"tp: 2\", or as a mesh");
  }
  return IsBracketed(first) || first.starts_with('/') ? Syntax::kJson : Syntax::kYaml;
}

}  // namespace cohort::internal
