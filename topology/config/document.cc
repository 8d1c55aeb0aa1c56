#include "topology/config/document.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <exception>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <sstream>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "topology/names.h"

namespace cohort::internal {
namespace {

// Unwinds a parser from inside its callback, which is the only way to stop yaml-cpp. It never
// leaves this file.
struct Refusal {
  absl::Status status;
};

template <typename... Parts>
[[noreturn]] void Refuse(int line, const Parts&... parts) {
  throw Refusal{ErrorAt(line, parts...)};
}

// Builds a Value from either parser's events, and holds it to the limits as it grows.
class TreeBuilder {
 public:
  void Open(Value::Kind kind, int line) {
    CheckDepth(1, line);
    open_.push_back({.value = {.kind = kind, .line = line}});
  }

  // Ends the innermost list or map, which the caller then adds.
  Value Close() {
    Frame frame = std::move(open_.back());
    open_.pop_back();
    for (Value& inherited : frame.merged) {
      if (frame.keys.insert(absl::AsciiStrToLower(inherited.key)).second) {
        frame.value.items.push_back(std::move(inherited));
      }
    }
    return std::move(frame.value);
  }

  // Adds a key, or a value. Whatever it holds has been counted.
  void Add(Value value) {
    Count(value);
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (Frame& frame = open_.back(); frame.value.kind == Value::kList) {
      frame.value.items.push_back(std::move(value));
    } else if (!frame.key) {
      AddKey(frame, std::move(value));
    } else {
      value.key = std::move(frame.key->text);
      value.line = frame.key->line;
      frame.key.reset();
      value.key == "<<" ? Merge(frame, std::move(value))
                        : frame.value.items.push_back(std::move(value));
    }
  }

  // Charges for a copy of an anchored value, before it is made.
  void CountCopy(const Value& value, int line, int depth = 1) {
    Count(value, line);
    if (!value.items.empty()) CheckDepth(depth, line);
    for (const Value& item : value.items) CountCopy(item, line, depth + 1);
  }

  Value TakeRoot() { return std::exchange(root_, {}); }

 private:
  struct Frame {
    Value value;
    std::optional<Value> key = {};    // While its value is being read.
    std::set<std::string> keys = {};  // So far, in lower case.
    std::vector<Value> merged = {};   // From YAML's "<<" key.
  };

  void CheckDepth(int more, int line) const {
    if (std::ssize(open_) + more > kMaxNesting) {
      Refuse(line, "nesting is deeper than the limit of ", kMaxNesting, " levels; flatten it");
    }
  }

  void Count(const Value& value, int line = 0) {
    // A long text counts as many values, so that aliases cannot multiply it either.
    constexpr size_t kBytesPerValue = 256;
    values_ += 1 + (value.text.size() + value.key.size()) / kBytesPerValue;
    if (values_ > kMaxValues) {
      Refuse(line > 0 ? line : value.line, "more than the limit of ", kMaxValues,
             " values, counting what aliases repeat; check that this is the right file");
    }
  }

  static void AddKey(Frame& frame, Value key) {
    if (key.kind != Value::kText) Refuse(key.line, "a key is not a plain name; write KEY: VALUE");
    key.text = std::string(absl::StripAsciiWhitespace(key.text));
    frame.keys.insert(absl::AsciiStrToLower(key.text));
    frame.key = std::move(key);
  }

  static void Merge(Frame& frame, Value source) {
    if (source.kind != Value::kList && source.kind != Value::kMap) {
      Refuse(source.line, "<< can merge only maps; give it an alias of one");
    }
    for (Value& item : source.items) {
      source.kind == Value::kList ? Merge(frame, std::move(item))
                                  : frame.merged.push_back(std::move(item));
    }
  }

  std::vector<Frame> open_;
  Value root_;
  size_t values_ = 0;
};

class YamlReader : public YAML::EventHandler {
 public:
  Value Read(const std::string& text) {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    Value document;
    while (parser.HandleNextDocument(*this)) {
      Value next = tree_.TakeRoot();
      if (next.kind == Value::kNull) continue;
      if (document.kind != Value::kNull) {
        Refuse(next.line, "a second document starts here; keep one config in a file");
      }
      document = std::move(next);
    }
    return document;
  }

 private:
  using Mark = const YAML::Mark&;
  using Anchor = YAML::anchor_t;
  using Text = const std::string&;

  void OnDocumentStart(Mark mark) override {
    // At a token that can start no value, yaml-cpp reports empty documents without end.
    if (std::exchange(document_start_, mark.pos) == mark.pos) {
      Refuse(mark.line + 1, "not valid YAML at column ", mark.column + 1,
             "; remove the stray mark");
    }
    anchors_.clear();
  }
  void OnDocumentEnd() override {}
  void OnNull(Mark mark, Anchor anchor) override { Add({.line = mark.line + 1}, anchor); }
  void OnScalar(Mark mark, Text, Anchor anchor, Text text) override {
    Add({.kind = Value::kText, .text = text, .line = mark.line + 1}, anchor);
  }
  void OnSequenceStart(Mark mark, Text, Anchor anchor, YAML::EmitterStyle::value) override {
    Open(Value::kList, mark, anchor);
  }
  void OnMapStart(Mark mark, Text, Anchor anchor, YAML::EmitterStyle::value) override {
    Open(Value::kMap, mark, anchor);
  }
  void OnSequenceEnd() override { Close(); }
  void OnMapEnd() override { Close(); }

  void OnAlias(Mark mark, Anchor anchor) override {
    const int line = mark.line + 1;
    if (++aliases_ > kMaxAliases) {
      Refuse(line, "more than the limit of ", kMaxAliases, " YAML aliases; write the values out");
    }
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) Refuse(line, "an alias lies inside its own anchor; move it out");
    tree_.CountCopy(found->second, line);
    Value copy = found->second;
    copy.line = line;
    tree_.Add(std::move(copy));
  }

  void Open(Value::Kind kind, Mark mark, Anchor anchor) {
    tree_.Open(kind, mark.line + 1);
    open_anchors_.push_back(anchor);
  }

  void Close() {
    Add(tree_.Close(), open_anchors_.back());
    open_anchors_.pop_back();
  }

  void Add(Value value, Anchor anchor) {
    if (anchor != YAML::NullAnchor) {
      tree_.CountCopy(value, value.line);
      anchors_[anchor] = value;
    }
    tree_.Add(std::move(value));
  }

  TreeBuilder tree_;
  std::map<Anchor, Value> anchors_;
  std::vector<Anchor> open_anchors_;
  int aliases_ = 0;
  int document_start_ = -1;
};

// Its lower-case methods are nlohmann's SAX interface.
class JsonReader {
 public:
  explicit JsonReader(const std::string& text) : text_(text), stream_(text) {}

  absl::StatusOr<Value> Read() {
    nlohmann::json::sax_parse(stream_, this, nlohmann::json::input_format_t::json, /*strict=*/true,
                              /*ignore_comments=*/true);
    if (!error_.ok()) return error_;
    return tree_.TakeRoot();
  }

  bool null() { return Add({.line = Line()}); }
  bool boolean(bool value) { return string(value ? "true" : "false"); }
  bool number_integer(int64_t value) { return string(absl::StrCat(value)); }
  bool number_unsigned(uint64_t value) { return string(absl::StrCat(value)); }
  bool number_float(double, const std::string& text) { return string(text); }
  bool string(const std::string& text) {
    return Add({.kind = Value::kText, .text = text, .line = Line()});
  }
  bool key(const std::string& text) { return string(text); }
  bool binary(const nlohmann::json::binary_t&) { return null(); }
  bool start_object(size_t) { return Open(Value::kMap); }
  bool start_array(size_t) { return Open(Value::kList); }
  bool end_object() { return Add(tree_.Close()); }
  bool end_array() { return Add(tree_.Close()); }

  bool parse_error(size_t, const std::string&, const std::exception& error) {
    std::string_view reason = error.what();
    if (const size_t dash = reason.find(" - "); dash != std::string_view::npos) {
      reason.remove_prefix(dash + 3);
    }
    constexpr size_t kLongest = 160;
    error_ = ErrorAt(Line(), "not valid JSON: ", reason.substr(0, kLongest),
                     "; check the commas, quotes and brackets up to there");
    return false;
  }

 private:
  bool Add(Value value) {
    tree_.Add(std::move(value));
    return true;
  }

  bool Open(Value::Kind kind) {
    tree_.Open(kind, Line());
    return true;
  }

  // Of the last character that the parser took.
  int Line() {
    const std::streamoff taken = stream_.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in);
    for (; counted_ + 1 < taken; ++counted_) line_ += text_[counted_] == '\n' ? 1 : 0;
    return line_;
  }

  const std::string& text_;
  std::istringstream stream_;
  TreeBuilder tree_;
  absl::Status error_;
  std::streamoff counted_ = 0;
  int line_ = 1;
};

// The first line whose indentation holds a tab, or 0.
int TabIndentedLine(std::string_view text) {
  int number = 0;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    const size_t content = line.find_first_not_of(" \t");
    if (content != line.npos && line[content] != '#' && line.find('\t') < content) return number;
  }
  return 0;
}

// yaml-cpp reads a whole bracketed value ahead before it reports any of it, and is slow to do so
// for deep ones. No config comes near this many open brackets, even with those in its comments.
void CheckBrackets(std::string_view text) {
  constexpr int kMaxOpen = 32 * kMaxNesting;
  int open = 0;
  int line = 1;
  for (const char c : text) {
    if (c == '\n') ++line;
    if (c == ']' || c == '}') open = std::max(open - 1, 0);
    if ((c == '[' || c == '{') && ++open > kMaxOpen) {
      Refuse(line, "nesting is deeper than the limit of ", kMaxNesting, " levels; flatten it");
    }
  }
}

absl::StatusOr<Value> ParseYaml(const std::string& text) {
  CheckBrackets(text);
  try {
    return YamlReader().Read(text);
  } catch (const YAML::Exception& error) {
    return ErrorAt(error.mark.line + 1, "not valid YAML: ", Quoted(error.msg),
                   "; check the indentation, colons and quotes up to there");
  }
}

absl::StatusOr<Value> ParseText(const std::string& text) {
  const absl::StatusOr<Syntax> syntax = SyntaxOf(text);
  if (!syntax.ok()) return syntax.status();
  if (*syntax == Syntax::kCommand) return ParseFlagText(text);
  if (*syntax == Syntax::kYaml) {
    // yaml-cpp would quietly take such a line for a key of the outer map.
    if (const int line = TabIndentedLine(text); line > 0) {
      return ErrorAt(line, "YAML cannot be indented with a tab; use spaces");
    }
    return ParseYaml(text);
  }
  absl::StatusOr<Value> json = JsonReader(text).Read();
  if (json.ok() || absl::StrContains(text, "//") || absl::StrContains(text, "/*")) return json;
  // YAML's flow style covers what people do to JSON: trailing commas, single quotes, bare keys.
  const absl::StatusOr<Value> yaml = ParseYaml(text);
  return yaml.ok() ? yaml : json;
}

}  // namespace

absl::Status DuplicateKey(const Value& entry, std::string_view first, int first_line) {
  return ErrorAt(entry.line, "duplicate key ", Quoted(entry.key), ", first set",
                 first == entry.key ? "" : absl::StrCat(" as ", first),
                 first_line > 0 ? absl::StrCat(" on line ", first_line) : " before",
                 "; keep one of them");
}

absl::StatusOr<Value> ParseDocument(std::string_view bytes) {
  const absl::StatusOr<std::string> text = DecodeText(bytes);
  if (!text.ok()) return text.status();
  try {
    return ParseText(*text);
  } catch (const Refusal& refusal) {
    return refusal.status;
  }
}

}  // namespace cohort::internal
