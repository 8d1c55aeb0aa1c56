#include "topology/config/command_line.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "topology/names.h"

namespace cohort::internal {
namespace {

bool IsVariable(std::string_view word) {
  return word.starts_with("$(") || word.starts_with('`') ||
         (word.starts_with('$') && !absl::StrContains(word, '/'));
}

bool IsConfigFile(std::string_view word) {
  return word.ends_with(".yaml") || word.ends_with(".yml") || word.ends_with(".json") ||
         word.ends_with(".toml");
}

absl::Status MayHoldFlags(const Value& word) {
  return ErrorAt(word.line, Quoted(word.text),
                 " may hold flags, and variables are not expanded; write them out, or remove it");
}

// Refuses a skipped word that may hide flags of ours: in a variable, in quotes, or behind a single
// hyphen or a typographic dash.
absl::Status CheckSkipped(const Value& word, const Keys& keys) {
  const std::string folded = FoldName(word.text);
  for (const std::string_view sign :
       {"args", "opts", "options", "flags", "@", "overrides", "extra", "parallel"}) {
    if (IsVariable(folded) && absl::StrContains(folded, sign)) return MayHoldFlags(word);
  }
  if (const std::string_view name = keys.MentionedIn(word.text); !name.empty()) {
    return ErrorAt(word.line, Quoted(word.text), " holds ", name,
                   " inside one word; remove the quotes around the flags");
  }
  std::string_view bare = word.text;
  while (!bare.empty() && (bare[0] == '-' || !absl::ascii_isascii(bare[0]))) bare.remove_prefix(1);
  if (bare.size() < word.text.size() &&
      keys.Find(FoldName(bare.substr(0, bare.find('=')))) != nullptr) {
    return ErrorAt(word.line, Quoted(word.text), " is not a flag; start it with two hyphens");
  }
  return absl::OkStatus();
}

class CommandReader {
 public:
  explicit CommandReader(const Keys& keys) : keys_(keys) {}

  absl::Status Add(Value flag) {
    std::vector<Value> words = std::exchange(flag.items, {});
    if (flag.kind == Value::kText) {
      words.push_back(
          {.kind = Value::kText, .text = std::exchange(flag.text, ""), .line = flag.line});
    }
    if (flag.key.empty()) {
      ++commands_;
      after_program_ = false;
    }
    std::vector<Value> overrides;
    for (Value& word : words) {
      std::optional<Value> entry = AsOverride(word);
      entry ? overrides.push_back(*std::move(entry)) : flag.items.push_back(std::move(word));
    }
    absl::Status status = Examine(flag);
    if (!flag.key.empty()) status.Update(Keep(Collapsed(std::move(flag))));
    for (Value& entry : overrides) {
      Note(command_.suspect, entry.line, "the config that ", Quoted(entry.key), " overrides");
      status.Update(Keep(std::move(entry)));
    }
    return status;
  }

  Command Finish() && { return std::move(command_); }

 private:
  template <typename... Parts>
  static void Note(std::string& first, int line, const Parts&... parts) {
    if (first.empty()) first = ErrorAt(line, parts...).message();
  }

  // Without a dot, only Megatron's names count: TP=2 sets a variable.
  std::optional<Value> AsOverride(const Value& word) const {
    const std::string_view name = OverriddenName(word.text);
    if (!absl::StrContains(name, '.') && !keys_.IsMegatrons(name)) return std::nullopt;
    return Value{.kind = Value::kText,
                 .text = word.text.substr(word.text.find('=') + 1),
                 .key = std::string(name),
                 .line = word.line};
  }

  // Looks through the words of a flag that is not ours, or those under no flag.
  absl::Status Examine(const Value& flag) {
    const std::string name = FoldName(flag.key);
    if (keys_.Find(name.substr(name.rfind('.') + 1)) != nullptr) return absl::OkStatus();
    if (name == "yaml_cfg") {
      return ErrorAt(flag.line, "--", flag.key,
                     " makes Megatron read another file in place of its flags; give that file");
    }
    if (IsOneOf(name, {"config", "config_file", "config_name", "config_path", "cfg", "yaml"})) {
      Note(command_.other_file, flag.line, "the file that --", flag.key, " names");
    } else if (IsOneOf(name, {"recipe", "factory"})) {
      Note(command_.suspect, flag.line, "what --", flag.key, " names");
    }
    for (const Value& word : flag.items) {
      if (absl::Status status = CheckSkipped(word, keys_); !status.ok()) return status;
      const std::string& text = word.text;
      // A flag's first word is most likely its value, and those before the program a launcher's.
      const bool loose = flag.key.empty() ? after_program_ : &word != &flag.items[0];
      if (loose && IsVariable(text)) return MayHoldFlags(word);
      if (text.starts_with('@') || (flag.key.empty() && after_program_ && IsConfigFile(text))) {
        Note(command_.other_file, word.line, "the file ", Quoted(text));
      } else if (IsVariable(text)) {
        Note(command_.suspect, word.line, "the variable ", Quoted(text));
      } else if (text.ends_with(".sh") || text.ends_with(".yaml") || text.ends_with(".yml")) {
        Note(command_.suspect, word.line, "the file ", Quoted(text));
      }
      after_program_ |= text.ends_with(".py");
    }
    return absl::OkStatus();
  }

  absl::Status Keep(Value entry) {
    const std::string name = FoldName(entry.key);
    if (keys_.IsSize(name.substr(name.rfind('.') + 1))) {
      if (size_line_ && size_command_ != commands_) {
        return ErrorAt(entry.line, entry.key,
                       " is given to another command than the sizes on line ", *size_line_,
                       "; keep only the command that trains");
      }
      size_line_ = size_line_.value_or(entry.line);
      size_command_ = commands_;
    }
    command_.entries.items.push_back(std::move(entry));
    return absl::OkStatus();
  }

  const Keys& keys_;
  Command command_;
  bool after_program_ = false;
  int commands_ = 0;
  std::optional<int> size_line_;  // Of the first parallel size.
  int size_command_ = 0;
};

}  // namespace

absl::StatusOr<Command> ReadCommand(const Value& flags, const Keys& keys) {
  CommandReader reader(keys);
  for (const Value& flag : flags.items) {
    if (absl::Status status = reader.Add(flag); !status.ok()) return status;
  }
  return std::move(reader).Finish();
}

}  // namespace cohort::internal
