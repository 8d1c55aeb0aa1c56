#include "tools/bench/results.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tools/common/cli.h"
#include "tools/common/output.h"

namespace cohort::tools {
namespace {

// Four significant digits, and never an exponent.
std::string Number(double value) {
  const double size = std::abs(value);
  return absl::StrFormat("%.*f", size >= 1000 ? 0 : size >= 100 ? 1 : size >= 10 ? 2 : 3, value);
}

Json Reasons(const std::vector<std::pair<std::string, absl::Status>>& entries) {
  Json json = Json::object();
  for (const auto& [what, why] : entries) json[what] = why.message();
  return json;
}

Json SectionJson(const Section& section) {
  Json figures = Json::object();
  for (const Figure& figure : section.figures) {
    figures[figure.name] = {
        {"unit", figure.unit}, {"median", Median(figure.samples)}, {"samples", figure.samples}};
  }
  Json comparisons = Json::object();
  for (const Comparison& comparison : section.comparisons) {
    Json& json = comparisons[comparison.name];
    json["value"] = comparison.value;
    if (comparison.interval)
      json["interval"] = {comparison.interval->low, comparison.interval->high};
    if (!comparison.target) continue;
    json[comparison.bound == Comparison::kAtLeast ? "at_least" : "at_most"] = *comparison.target;
    json["verdict"] = comparison.Verdict();
  }
  return {{"title", section.title},
          {"notes", section.notes},
          {"figures", figures},
          {"comparisons", comparisons},
          {"skipped", Reasons(section.skipped)},
          {"failed", Reasons(section.failed)}};
}

}  // namespace

std::string Comparison::Verdict() const {
  if (!target) return "";
  if (interval && interval->low < *target && *target < interval->high) return "unresolved";
  return (bound == kAtLeast ? value >= *target : value <= *target) ? "met" : "missed";
}

void Section::Add(const std::string& figure, const std::string& unit, double sample) {
  auto found = std::ranges::find(figures, figure, &Figure::name);
  if (found == figures.end()) found = figures.insert(found, {figure, unit, {}});
  found->samples.push_back(sample);
}

std::optional<double> Section::MedianOf(const std::string& figure) const {
  const auto found = std::ranges::find(figures, figure, &Figure::name);
  if (found == figures.end()) return std::nullopt;
  return Median(found->samples);
}

void Section::Compare(std::string label, const std::string& numerator,
                      const std::string& denominator, Comparison::Bound bound,
                      std::optional<double> target) {
  const std::optional<double> above = MedianOf(numerator), below = MedianOf(denominator);
  if (!above || !below || *below <= 0) return;
  comparisons.push_back({std::move(label), *above / *below, bound, target});
}

std::string Section::ToText() const {
  std::string text = absl::StrCat("\n== ", title, "\n");
  for (const std::string& note : notes) text += Wrap(note, 0);
  if (!figures.empty()) {
    absl::StrAppendFormat(&text, "\n%-52s %9s %-5s %9s %9s %5s\n", "", "median", "", "least",
                          "most", "runs");
  }
  for (const Figure& figure : figures) {
    const auto [least, most] = std::ranges::minmax(figure.samples);
    absl::StrAppendFormat(&text, "%-52s %9s %-5s %9s %9s %5d\n", figure.name,
                          Number(Median(figure.samples)), figure.unit, Number(least), Number(most),
                          figure.samples.size());
  }
  if (!comparisons.empty()) text += "\n";
  for (const Comparison& comparison : comparisons) {
    absl::StrAppendFormat(&text, "%-52s %9s", comparison.name, Number(comparison.value));
    if (comparison.interval) {
      absl::StrAppend(&text, " (", Number(comparison.interval->low), " to ",
                      Number(comparison.interval->high), ")");
    }
    if (comparison.target) {
      absl::StrAppend(&text, comparison.bound == Comparison::kAtLeast ? "  >= " : "  <= ",
                      *comparison.target, " ", comparison.Verdict());
    }
    text += "\n";
  }
  for (const auto& [what, why] : skipped) {
    absl::StrAppend(&text, "skipped ", what, ": ", why.message(), "\n");
  }
  for (const auto& [what, why] : failed) {
    absl::StrAppend(&text, "FAILED ", what, ": ", why.message(), "\n");
  }
  return EscapeTerminal(text);
}

std::string ToJson(const Setting& setting, const std::vector<Section>& sections) {
  Json json = {{"format_version", 1}, {"setting", Json::object()}, {"sections", Json::object()}};
  for (const auto& [name, value] : setting) json["setting"][name] = value;
  for (const Section& section : sections) json["sections"][section.name] = SectionJson(section);
  return JsonText(json);
}

double Median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
}

Interval MedianInterval(std::vector<double> samples) {
  std::ranges::sort(samples);
  const double count = static_cast<double>(samples.size());
  // How many samples lie below the median is binomial, with a deviation of sqrt(count) / 2.
  const auto outside =
      static_cast<size_t>(std::max(0.0, (count - 1) / 2 - 0.98 * std::sqrt(count)));
  return {samples[outside], samples[samples.size() - 1 - outside]};
}

std::map<std::string, std::vector<double>> SpansOf(const std::string& trace) {
  const Json json = Json::parse(trace, nullptr, /*allow_exceptions=*/false);
  std::map<std::string, std::vector<double>> spans;
  for (const Json& event : json.contains("traceEvents") ? json["traceEvents"] : json) {
    if (!event.contains("name") || !event.contains("dur")) continue;
    spans[event["name"].get<std::string>()].push_back(event["dur"].get<double>() / 1000);
  }
  return spans;
}

}  // namespace cohort::tools
