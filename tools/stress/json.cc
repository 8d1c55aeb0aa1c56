#include "tools/stress/render.h"

namespace cohort::tools::stress {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Series, samples, stride, count, last, peak, unavailable)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Platform, backend, backend_reason, device, nccl_version, no_nvls,
                                   workloads, skipped)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Leftover, kind, name, site, detail, groups)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PhaseTimes, name, microseconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Recovery, lost, seconds)  // Also part of the report's format.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Record, rank, platform, cycles, extended, data_bindings,
                                   measures, phases, leftovers, wrong, leak, unchecked, standing_by,
                                   counted_out, gone, recoveries, creation_cut_short, usage_error,
                                   failure, timed_out, absent, stuck_in, unreleased, signal)

// The names of these members are part of the report's format.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(Finding, resource, ranks, per_cycle, groups, site,
                                                  text)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(Problem, ranks, text)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(PhaseRow, name, median_ms, max_ms, worst_rank)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(NvlsUse, exercised, reason, bindings_made,
                                                  bindings_freed, data_bindings)

namespace {

Json ResourceJson(const ResourceRow& row) {
  Json json;
  json["state"] = row.StateName();
  if (row.state == ResourceRow::kUnavailable) {
    json["reason"] =
        row.series.unavailable.empty() ? "no cycle was completed" : row.series.unavailable;
    return json;
  }
  json["worst_rank"] = row.worst_rank;
  json["first"] = row.series.samples[0];
  json["last"] = row.series.last;
  json["peak"] = row.series.peak;
  json["per_cycle"] = row.per_cycle;
  json["stride"] = row.series.stride;
  json["samples"] = row.series.samples;
  return json;
}

}  // namespace

std::string RenderJson(const Summary& summary) {
  Json json;
  json["format_version"] = kFormatVersion;
  json["verdict"] = VerdictName(summary.verdict);
  json["summary"] = summary.headline;
  json["backend"] = summary.platform.backend;
  json["device"] = summary.platform.device;
  json["nccl_version"] = summary.platform.nccl_version;
  json["ranks"] = summary.ranks;
  json["cycles"] = summary.cycles;
  json["cycles_asked"] = summary.cycles_asked;
  json["extra_cycles"] = summary.extra_cycles;
  json["layout"] = summary.layout;
  json["workloads"] = summary.platform.workloads;
  json["workloads_skipped"] = summary.platform.skipped;
  json["settings"] = summary.settings;
  json["signal"] = summary.signal;
  json["lost_ranks"] = summary.lost;
  json["recoveries"] = summary.recoveries;
  json["failures"] = summary.failures;
  json["wrong"] = summary.wrong;
  json["leaks"] = summary.findings;
  json["notes"] = summary.notes;
  json["nvls"] = summary.nvls;
  json["phases"] = summary.phases;
  for (const ResourceRow& row : summary.resources) {
    json["resources"][std::string(row.measure.name)] = ResourceJson(row);
  }
  return JsonText(json);
}

Json EncodeRecord(const Record& record) { return record; }

std::optional<Record> DecodeRecord(const Json& json) {
  try {
    return json.get<Record>();
  } catch (const Json::exception&) {
    return std::nullopt;  // From another version of the tool. Its rank counts as lost.
  }
}

}  // namespace cohort::tools::stress
