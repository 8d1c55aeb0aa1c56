// Changes of ranks.
#include "pg/c/arguments.h"

struct cohort_change {
  explicit cohort_change(cohort::Registry::Change from)
      : change(std::move(from)),
        spares(change.spares.ToVector()),
        lost(change.lost.ToVector()),
        left(change.left.ToVector()),
        entered(change.entered.ToVector()) {}

  cohort::Registry::Change change;
  std::vector<int> spares;
  std::vector<int> lost;
  std::vector<int> left;
  std::vector<int> entered;
};

namespace cohort::internal {
namespace {

using MaybeLayout = std::optional<LayoutConfig>;

cohort_error* ForChange(
    const cohort_registry* registry, const char* layout, cohort_change** change,
    absl::FunctionRef<absl::StatusOr<Registry::Change>(Registry&, const MaybeLayout&)> make) {
  return On(registry, [&](Registry& self) {
    MaybeLayout config;
    if (!Text(layout).empty()) {
      COHORT_ASSIGN_OR_RETURN(config, ToLayout(layout));
    }
    COHORT_ASSIGN_OR_RETURN(Registry::Change made, make(self, config));
    if (change != nullptr) *change = new cohort_change(std::move(made));
    return absl::OkStatus();
  });
}

}  // namespace
}  // namespace cohort::internal

using namespace cohort;            // NOLINT(google-build-using-namespace)
using namespace cohort::internal;  // NOLINT(google-build-using-namespace)

cohort_error* cohort_recover(cohort_registry* registry, const char* layout, const char* site,
                             cohort_change** change) {
  return ForChange(registry, layout, change, [&](Registry& self, const MaybeLayout& config) {
    return self.Recover(config, SiteOf(site));
  });
}

cohort_error* cohort_admit(cohort_registry* registry, const char* layout, const char* site,
                           cohort_change** change) {
  return ForChange(registry, layout, change, [&](Registry& self, const MaybeLayout& config) {
    return self.Admit(config, SiteOf(site));
  });
}

cohort_error* cohort_leave(cohort_registry* registry, cohort_report** report) {
  return ForReport(registry, report, [](Registry& self) { return self.Leave(); });
}

cohort_error* cohort_stand_by(cohort_registry* registry, const char* site, cohort_change** change) {
  return ForChange(registry, nullptr, change, [&](Registry& self, const MaybeLayout& /*none*/) {
    return self.StandBy(SiteOf(site));
  });
}

cohort_error* cohort_places(const cohort_registry* registry, int* ranks, size_t capacity,
                            size_t* count) {
  return On(registry, [&](Registry& self) {
    COHORT_REQUIRE(count);
    if (capacity > 0) COHORT_REQUIRE(ranks);
    const std::vector<int> places = self.places();
    std::copy_n(places.begin(), std::min(places.size(), capacity), ranks);
    *count = places.size();
    return absl::OkStatus();
  });
}

cohort_error* cohort_change_get_info(const cohort_change* change, cohort_change_info* info) {
  return Guard([&] {
    COHORT_REQUIRE(change);
    const Registry::Change& from = change->change;
    return WriteStruct({.struct_size = 0,
                        .places = from.places.data(),
                        .spares = change->spares.data(),
                        .lost = change->lost.data(),
                        .left = change->left.data(),
                        .entered = change->entered.data(),
                        .places_count = from.places.size(),
                        .spares_count = change->spares.size(),
                        .lost_count = change->lost.size(),
                        .left_count = change->left.size(),
                        .entered_count = change->entered.size(),
                        .silence_seconds = absl::ToDoubleSeconds(from.silence),
                        .place = from.place.value_or(-1),
                        .rebuilt = from.rebuilt,
                        .padding = {}},
                       info, "cohort_change_info");
  });
}

cohort_error* cohort_change_get_report(const cohort_change* change, cohort_report** report) {
  return Guard([&] {
    COHORT_REQUIRE(change);
    return HandOutReport(change->change.report, report);
  });
}

void cohort_change_free(cohort_change* change) { delete change; }
