#include "tools/plan/nearest.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numeric>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "topology/megatron.h"
#include "topology/sizes.h"

namespace cohort::tools {
namespace {

constexpr int kMaxChanges = 4;

struct Edit {
  std::string field;
  std::string value;
  double cost;
  std::function<void(LayoutConfig&)> apply;
};

template <typename Field>
Edit Resize(std::string name, Field field, int from, int to) {
  return {std::move(name), absl::StrCat(to), std::abs(std::log2(to) - std::log2(std::max(from, 1))),
          [=](LayoutConfig& config) { config.*field = to; }};
}

// The least rank count that the sizes divide, or 0 if it is beyond the limit.
int64_t SmallestWorld(const LayoutConfig& c) {
  int64_t unit = 1;
  for (const auto& factors : {std::vector{c.tp, c.gtp, c.pp, c.cp},
                              std::vector{c.etp.value_or(c.tp), c.egtp, c.pp, c.ep}}) {
    int64_t product = 1;
    for (const int factor : factors) {
      product *= factor;
      if (product < 1 || product > internal::kMaxWorld) return 0;
    }
    unit = std::lcm(unit, product);
  }
  return unit <= internal::kMaxWorld ? unit : 0;
}

std::vector<Edit> PossibleEdits(const LayoutConfig& config, int max_world) {
  using C = LayoutConfig;
  const int count = std::clamp(config.local_world.value_or(*config.world), 1, *config.world);
  std::vector<int> divisors;
  for (int divisor = 1; divisor <= count; ++divisor) {
    if (count % divisor == 0) divisors.push_back(divisor);
  }
  std::vector<Edit> edits;
  const auto resize = [&](const char* name, auto field, int now) {
    if (now == 1) return;  // An axis that is not in use is never the one at fault.
    const int place = std::lower_bound(divisors.begin(), divisors.end(), now) - divisors.begin();
    std::set<int> sizes = {1};
    for (int i = std::max(place - 2, 0); i <= place + 1 && i < std::ssize(divisors); ++i) {
      sizes.insert(divisors[i]);
    }
    sizes.erase(now);
    for (const int size : sizes) edits.push_back(Resize(name, field, now, size));
  };
  resize("tp", &C::tp, config.tp);
  resize("pp", &C::pp, config.pp);
  resize("cp", &C::cp, config.cp);
  resize("ep", &C::ep, config.ep);
  resize("etp", &C::etp, config.etp.value_or(config.tp));
  resize("gtp", &C::gtp, config.gtp);
  resize("egtp", &C::egtp, config.egtp);
  resize("optimizer_instances", &C::optimizer_instances, config.optimizer_instances);
  if (config.vpp && config.pp == 1) edits.push_back(Resize("pp", &C::pp, 1, 2));

  if (const int64_t unit = SmallestWorld(config); unit > 0) {
    std::set<int64_t> counts;
    for (const int64_t step : {unit, unit * std::max(config.optimizer_instances, 1)}) {
      counts.insert({(count - 1) / step * step, (count / step + 1) * step});
    }
    for (const int64_t other : counts) {
      if (other < 1 || other > max_world) continue;
      edits.push_back(Resize(config.local_world ? "local_world" : "world",
                             config.local_world ? &C::local_world : &C::world, count,
                             static_cast<int>(other)));
    }
  }
  if (const std::string usual = C().order; config.order != usual) {
    edits.push_back({"order", usual, 0.5, [usual](C& c) { c.order = usual; }});
  }
  if (config.vpp) edits.push_back({"vpp", "none", 0.5, [](C& c) { c.vpp.reset(); }});
  if (config.hybrid_cp)
    edits.push_back({"hybrid_cp", "false", 1, [](C& c) { c.hybrid_cp = false; }});
  if (!config.hierarchical_cp.empty()) {
    edits.push_back({"hierarchical_cp", "none", 1.5, [](C& c) { c.hierarchical_cp.clear(); }});
  }
  return edits;
}

// Tries every set of edits to different fields, the smaller sets first.
struct Search {
  std::vector<Edit> edits;
  std::vector<const Edit*> chosen = {};
  std::vector<std::pair<double, std::string>> found = {};

  std::vector<std::string> Best(const LayoutConfig& config, size_t most) {
    for (int changes = 1; changes <= kMaxChanges && found.empty(); ++changes) {
      Extend(config, 0, changes);
    }
    std::sort(found.begin(), found.end());
    std::vector<std::string> best;
    for (auto& [cost, flags] : found) {
      if (best.size() < most) best.push_back(std::move(flags));
    }
    return best;
  }

  void Extend(const LayoutConfig& config, size_t from, int more) {
    if (more == 0) {
      if (!internal::MakeGrids(config).ok()) return;
      auto& [cost, flags] = found.emplace_back();
      for (const Edit* edit : chosen) {
        cost += edit->cost;
        absl::StrAppend(&flags, flags.empty() ? "--" : " --", edit->field, "=", edit->value);
      }
      return;
    }
    for (size_t i = from; i < edits.size(); ++i) {
      if (!chosen.empty() && chosen.back()->field == edits[i].field) continue;
      LayoutConfig edited = config;
      edits[i].apply(edited);
      chosen.push_back(&edits[i]);
      Extend(edited, i + 1, more - 1);
      chosen.pop_back();
    }
  }
};

}  // namespace

std::vector<std::string> NearestLayouts(const LayoutConfig& config, int max_world) {
  if (!config.world || *config.world < 1 || *config.world > max_world) return {};
  if (!config.mesh.empty()) return {};  // Its rejection says all that would work.
  LayoutConfig sizes = config;
  sizes.group_options.clear();
  if (sizes.hierarchical_cp.size() > internal::kMaxLevels || internal::MakeGrids(sizes).ok()) {
    return {};
  }
  sizes.order.resize(std::min<size_t>(sizes.order.size(), 64));  // Longer is wrong all the same.
  // A job's size is often the one thing that its owner cannot change, so those that keep it lead.
  std::vector<Edit> edits = PossibleEdits(sizes, max_world);
  std::vector<std::string> resized = Search{edits}.Best(sizes, 100);
  std::erase_if(edits, [](const Edit& edit) { return edit.field.ends_with("world"); });
  std::vector<std::string> layouts = Search{edits}.Best(sizes, 3);
  for (std::string& flags : resized) {
    if (layouts.size() < 5 && flags.find("world=") != flags.npos)
      layouts.push_back(std::move(flags));
  }
  return layouts;
}

}  // namespace cohort::tools
