#include "pg/registry/layout_wire.h"

#include <algorithm>

#include "base/json.h"
#include "topology/options.h"

namespace cohort::internal {
namespace {

constexpr std::pair<const char*, LayoutConfig::StageRule LayoutConfig::*> kStageRules[] = {
    {"embedding", &LayoutConfig::embedding_ranks},
    {"position-embedding", &LayoutConfig::position_embedding_ranks}};

// Each lists the fields once, for both directions.
void EachField(GroupOptions& options, const auto& visit) {
  for (const NumericOption& option : kNumericOptions) visit(options.*option.field);
  visit(options.net_name, options.high_priority_stream, options.sharp, options.nvls_priority);
}

void EachField(MeshAxis& axis, const auto& visit) { visit(axis.name, axis.size); }

void EachField(LayoutConfig& c, const auto& visit) {
  visit(c.world, c.tp, c.pp, c.cp, c.ep, c.etp, c.order, c.vpp, c.optimizer_instances,
        c.hierarchical_cp, c.hybrid_cp, c.gtp, c.egtp, c.local_world, c.rank_offset, c.cpu_twins,
        c.groups, c.lanes);
}

Json ToValue(const std::optional<int>& field) { return field ? Json(*field) : Json(); }
Json ToValue(const auto& field) { return field; }

void FromValue(const Json& value, std::optional<int>& field) {
  if (!value.is_null()) field = value.get<int>();
}
void FromValue(const Json& value, auto& field) { value.get_to(field); }

Json Pack(auto whole) {
  Json values = Json::array();
  EachField(whole, [&](const auto&... fields) { (values.push_back(ToValue(fields)), ...); });
  return values;
}

template <typename T>
T Unpack(const Json& values) {
  T whole;
  size_t next = 0;
  EachField(whole, [&](auto&... fields) { (FromValue(values[next++], fields), ...); });
  return whole;
}

}  // namespace

std::string EncodeLayout(const Layout& layout) {
  const LayoutConfig& config = layout.config();
  Json all = {{"sizes", Pack(config)}, {"mesh", Json::array()}, {"options", Json::object()}};
  for (const MeshAxis& axis : config.mesh) all["mesh"].push_back(Pack(axis));
  for (const auto& [key, options] : config.group_options) all["options"][key] = Pack(options);
  for (const auto& [kind, rule] : kStageRules) {
    if (config.*rule == nullptr) continue;
    std::vector<int> picked;
    for (const std::vector<int>& group : layout.AllGroups(kind)) {
      picked.insert(picked.end(), group.begin(), group.end());
    }
    std::ranges::sort(picked);
    all[kind] = picked;
  }
  std::string bytes;
  Json::to_cbor(all, bytes);
  return bytes;
}

LayoutConfig DecodeLayout(std::string_view bytes) {
  const Json all = Json::from_cbor(bytes);
  auto config = Unpack<LayoutConfig>(all["sizes"]);
  for (const Json& axis : all["mesh"]) config.mesh.push_back(Unpack<MeshAxis>(axis));
  for (const auto& item : all["options"].items()) {
    config.group_options[item.key()] = Unpack<GroupOptions>(item.value());
  }
  for (const auto& [kind, rule] : kStageRules) {
    if (!all.contains(kind)) continue;
    config.*rule = [picked = all[kind].get<std::vector<int>>()](std::vector<int> pipeline) {
      std::erase_if(pipeline, [&](int rank) { return !std::ranges::binary_search(picked, rank); });
      return pipeline;
    };
  }
  return config;
}

}  // namespace cohort::internal
