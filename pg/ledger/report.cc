#include "pg/report.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/json.h"

namespace cohort {
namespace {

constexpr int kFormatVersion = 1;
constexpr const char* kOutcomeNames[] = {"released", "aborted", "stranded", "held",
                                         "idle",     "asleep",  "releasing"};

}  // namespace

bool Report::clean() const {
  return error.ok() && std::ranges::find(items, kStranded, &Item::outcome) == items.end();
}

int Report::Count(std::string_view kind, Outcome outcome) const {
  return static_cast<int>(std::ranges::count_if(
      items, [&](const Item& item) { return item.kind == kind && item.outcome == outcome; }));
}

std::string Report::ToString() const {
  std::map<Outcome, std::map<std::string, int>> counts;
  for (const Item& item : items) ++counts[item.outcome][item.kind];
  std::string text = clean() ? "clean" : "NOT CLEAN";
  for (const auto& [outcome, kinds] : counts) {
    absl::StrAppend(&text, "; ", kOutcomeNames[outcome], ": ",
                    absl::StrJoin(kinds, ", ", absl::PairFormatter(" x")));
  }
  if (verified && !verified->ok()) absl::StrAppend(&text, "\n  unchecked: ", verified->message());
  if (!forced.ok()) absl::StrAppend(&text, "\n  forced: ", forced.message());
  if (!error.ok()) absl::StrAppend(&text, "\n  error: ", error.message());
  for (const Item& item : items) {
    if (item.outcome != kStranded) continue;
    absl::StrAppend(&text, "\n  stranded ", item.kind, " \"", item.name, "\"",
                    item.site.empty() ? "" : " from ", item.site, ": ", item.detail);
  }
  return text;
}

std::string Report::ToJson() const {
  using internal::Json;
  const auto message = [](const absl::Status& status) {
    return status.ok() ? Json() : Json(status.message());
  };
  Json list = Json::array();
  for (const Item& item : items) {
    list.push_back({{"kind", item.kind},
                    {"name", item.name},
                    {"site", item.site},
                    {"outcome", kOutcomeNames[item.outcome]},
                    {"detail", item.detail},
                    {"groups", item.groups},
                    {"bytes", item.bytes},
                    {"slots", item.slots},
                    {"made_in_ms", absl::ToDoubleMilliseconds(item.made_in)}});
  }
  return internal::ToText({{"format_version", kFormatVersion},
                           {"clean", clean()},
                           {"forced", message(forced)},
                           {"error", message(error)},
                           {"verified", verified ? Json(verified->ok()) : Json()},
                           {"unchecked", message(verified.value_or(absl::OkStatus()))},
                           {"elapsed_ms", absl::ToDoubleMilliseconds(elapsed)},
                           {"items", list}});
}

}  // namespace cohort
