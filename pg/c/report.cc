// What the ledger says, and what the witness counts.
#include "gpu/device.h"
#include "pg/c/handles.h"
#include "witness/growth.h"
#include "witness/witness.h"

struct cohort_report {
  explicit cohort_report(cohort::Report made)
      : report(std::move(made)),
        forced(report.forced),
        error(report.error),
        unchecked(report.verified.value_or(absl::OkStatus())) {
    for (const cohort::Report::Item& item : report.items) {
      std::vector<const char*>& names = groups.emplace_back();
      for (const std::string& name : item.groups) names.push_back(name.c_str());
    }
  }

  const cohort::Report report;
  const cohort_error forced;
  const cohort_error error;
  const cohort_error unchecked;
  std::vector<std::vector<const char*>> groups;  // Of each item.
};

struct cohort_witness {
  cohort::witness::Witness witness;
};

namespace cohort::internal {
namespace {

static_assert(COHORT_OUTCOME_ABORTED == int{Report::kAborted} &&
              COHORT_OUTCOME_STRANDED == int{Report::kStranded} &&
              COHORT_OUTCOME_HELD == int{Report::kHeld} &&
              COHORT_OUTCOME_IDLE == int{Report::kIdle} &&
              COHORT_OUTCOME_ASLEEP == int{Report::kAsleep} &&
              COHORT_OUTCOME_RELEASING == int{Report::kReleasing});

absl::Status CheckIndex(size_t index, size_t count, std::string_view what) {
  if (index < count) return absl::OkStatus();
  return absl::OutOfRangeError("there is no " + std::string(what) + " " + std::to_string(index) +
                               ": there are " + std::to_string(count));
}

absl::StatusOr<Report::Item> ToItem(const cohort_report_item* given) {
  COHORT_ASSIGN_OR_RETURN(const auto from,
                          ReadStruct<cohort_report_item>(given, "cohort_report_item"));
  COHORT_RETURN_IF_ERROR(CheckRange(from.outcome, COHORT_OUTCOME_RELEASING, "cohort_outcome"));
  if (from.group_count > 0) COHORT_REQUIRE(from.groups);
  Report::Item item = {.kind = Text(from.kind),
                       .name = Text(from.name),
                       .site = Text(from.site),
                       .outcome = static_cast<Report::Outcome>(from.outcome),
                       .detail = Text(from.detail),
                       .bytes = from.bytes,
                       .slots = from.slots,
                       .made_in = absl::Seconds(from.made_in_seconds)};
  for (size_t i = 0; i < from.group_count; ++i) item.groups.push_back(Text(from.groups[i]));
  return item;
}

}  // namespace

absl::Status HandOutReport(absl::StatusOr<Report> made, cohort_report** report) {
  if (!made.ok()) return made.status();
  if (report != nullptr) {
    *report = new cohort_report(*std::move(made));
  } else if (!made->clean()) {
    return made->error.ok() ? absl::InternalError(made->ToString()) : made->error;
  }
  return absl::OkStatus();
}

}  // namespace cohort::internal

using namespace cohort;            // NOLINT(google-build-using-namespace)
using namespace cohort::internal;  // NOLINT(google-build-using-namespace)

cohort_error* cohort_report_create(const cohort_report_info* info,
                                   const cohort_report_item* const* items, cohort_report** report) {
  return Guard([&] {
    COHORT_REQUIRE(report);
    COHORT_ASSIGN_OR_RETURN(const auto from,
                            ReadStruct<cohort_report_info>(info, "cohort_report_info"));
    if (from.item_count > 0) COHORT_REQUIRE(items);
    Report made;
    made.items.resize(from.item_count);
    for (size_t i = 0; i < from.item_count; ++i) {
      COHORT_ASSIGN_OR_RETURN(made.items[i], ToItem(items[i]));
    }
    if (from.forced != nullptr) made.forced = from.forced->status;
    if (from.error != nullptr) made.error = from.error->status;
    if (from.verified) made.verified = absl::OkStatus();
    if (from.unchecked != nullptr) made.verified = from.unchecked->status;
    made.elapsed = absl::Seconds(from.elapsed_seconds);
    return HandOutReport(std::move(made), report);
  });
}

cohort_error* cohort_report_get_info(const cohort_report* report, cohort_report_info* info) {
  return Guard([&] {
    COHORT_REQUIRE(report);
    const Report& from = report->report;
    return WriteStruct({.struct_size = 0,
                        .item_count = from.items.size(),
                        .forced = from.forced.ok() ? nullptr : &report->forced,
                        .error = from.error.ok() ? nullptr : &report->error,
                        .elapsed_seconds = absl::ToDoubleSeconds(from.elapsed),
                        .clean = from.clean(),
                        .padding = {},
                        .unchecked = report->unchecked.status.ok() ? nullptr : &report->unchecked,
                        .verified = from.verified && from.verified->ok(),
                        .more_padding = {}},
                       info, "cohort_report_info");
  });
}

cohort_error* cohort_report_get_item(const cohort_report* report, size_t index,
                                     cohort_report_item* item) {
  return Guard([&] {
    COHORT_REQUIRE(report);
    COHORT_RETURN_IF_ERROR(CheckIndex(index, report->report.items.size(), "item"));
    const Report::Item& from = report->report.items[index];
    return WriteStruct({.struct_size = 0,
                        .kind = from.kind.c_str(),
                        .name = from.name.c_str(),
                        .site = from.site.c_str(),
                        .detail = from.detail.c_str(),
                        .groups = report->groups[index].data(),
                        .group_count = from.groups.size(),
                        .bytes = from.bytes,
                        .made_in_seconds = absl::ToDoubleSeconds(from.made_in),
                        .outcome = from.outcome,
                        .slots = from.slots},
                       item, "cohort_report_item");
  });
}

cohort_error* cohort_report_to_string(const cohort_report* report, char** text) {
  return Guard([&] {
    COHORT_REQUIRE(report);
    return HandOutText(report->report.ToString(), text);
  });
}

cohort_error* cohort_report_to_json(const cohort_report* report, char** json) {
  return Guard([&] {
    COHORT_REQUIRE(report);
    return HandOutText(report->report.ToJson(), json);
  });
}

void cohort_report_free(cohort_report* report) { delete report; }

size_t cohort_resource_count() { return witness::kResources.size(); }

cohort_error* cohort_resource_get(size_t index, cohort_resource* resource) {
  return Guard([&] {
    COHORT_RETURN_IF_ERROR(CheckIndex(index, witness::kResources.size(), "resource"));
    const witness::ResourceInfo& from = witness::kResources[index];
    // NOLINTBEGIN(bugprone-suspicious-stringview-data-usage): they view literals.
    return WriteStruct({.struct_size = 0,
                        .name = from.name.data(),
                        .label = from.label.data(),
                        .noise = from.rule.noise,
                        .bytes = from.bytes,
                        .cumulative = from.cumulative},
                       resource, "cohort_resource");
    // NOLINTEND(bugprone-suspicious-stringview-data-usage)
  });
}

cohort_error* cohort_witness_create(int device, cohort_witness** witness) {
  return Guard([&] {
    COHORT_REQUIRE(witness);
    std::shared_ptr<const gpu::Device> opened;
    if (device >= 0) {
      COHORT_ASSIGN_OR_RETURN(opened, gpu::Device::Open(device));
    }
    *witness = new cohort_witness{witness::Witness(std::move(opened))};
    return absl::OkStatus();
  });
}

cohort_error* cohort_witness_take(const cohort_witness* witness, int64_t* counts, size_t capacity) {
  return Guard([&] {
    COHORT_REQUIRE(witness);
    COHORT_REQUIRE(counts);
    const witness::Snapshot snapshot = witness->witness.Take();
    std::fill_n(counts, capacity, COHORT_NO_COUNT);
    for (size_t i = 0; i < std::min(capacity, witness::kResources.size()); ++i) {
      counts[i] = snapshot[witness::kResources[i].resource].value_or(COHORT_NO_COUNT);
    }
    return absl::OkStatus();
  });
}

void cohort_witness_free(cohort_witness* witness) { delete witness; }

cohort_error* cohort_judge_growth(size_t resource, const int64_t* series, size_t length,
                                  double* per_cycle) {
  return Guard([&] {
    COHORT_REQUIRE(per_cycle);
    if (length > 0) COHORT_REQUIRE(series);
    COHORT_RETURN_IF_ERROR(CheckIndex(resource, witness::kResources.size(), "resource"));
    if (std::count(series, series + length, COHORT_NO_COUNT) > 0) {
      return absl::InvalidArgumentError("the series has a count that was unavailable");
    }
    const witness::GrowthRule& rule = witness::kResources[resource].rule;
    const witness::Growth growth = witness::JudgeGrowth({series, length}, rule);
    if (growth.verdict == witness::Growth::kTooFewCycles) {
      return absl::InvalidArgumentError("growth cannot be judged from " + std::to_string(length) +
                                        " cycles; run at least " +
                                        std::to_string(witness::CyclesNeeded(rule)));
    }
    *per_cycle = growth.per_cycle;
    return absl::OkStatus();
  });
}
