#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"

namespace cohort::tools {

// One quantity, measured several times.
struct Figure {
  std::string name;
  std::string unit;
  std::vector<double> samples;
};

struct Interval {
  double low;
  double high;
};

// A ratio or an amount, and the bound that it should keep, if there is one.
struct Comparison {
  enum Bound { kAtLeast, kAtMost };

  // "met", "missed", "unresolved" if the interval holds the target, or "" without a target.
  std::string Verdict() const;

  std::string name;
  double value;
  Bound bound = kAtLeast;
  std::optional<double> target = {};
  std::optional<Interval> interval = {};
};

struct Section {
  void Add(const std::string& figure, const std::string& unit, double sample);
  // Nothing if the figure was never measured.
  std::optional<double> MedianOf(const std::string& figure) const;
  // Adds the ratio of two figures' medians, if both were measured.
  void Compare(std::string label, const std::string& numerator, const std::string& denominator,
               Comparison::Bound bound, std::optional<double> target);

  std::string ToText() const;

  std::string name;
  std::string title;
  std::vector<std::string> notes = {};
  std::vector<Figure> figures = {};
  std::vector<Comparison> comparisons = {};
  std::vector<std::pair<std::string, absl::Status>> skipped = {};  // What, and why.
  std::vector<std::pair<std::string, absl::Status>> failed = {};
};

// What the figures were measured on, by name.
using Setting = std::vector<std::pair<std::string, std::string>>;

std::string ToJson(const Setting& setting, const std::vector<Section>& sections);

// Of at least one sample.
double Median(std::vector<double> samples);

// Where the true median lies with about 95% confidence, whatever the distribution. Under six
// samples it is their whole range, which is less sure than that.
Interval MedianInterval(std::vector<double> samples);

// The milliseconds of each span in a Chrome trace, by its name.
std::map<std::string, std::vector<double>> SpansOf(const std::string& trace);

}  // namespace cohort::tools
