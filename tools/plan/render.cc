#include "tools/plan/render.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "gpu/nccl_version.h"
#include "tools/common/cli.h"
#include "tools/common/layout_flags.h"
#include "tools/common/output.h"
#include "topology/plan.h"
#include "topology/version.h"

namespace cohort::tools {

extern const char
    kPlanPage[];  // The text of page.html, in which ForecastPage fills in the @NAMES@.

namespace {

using absl::StrAppend;
using absl::StrCat;
using internal::Layout;
using Table = std::vector<std::vector<std::string>>;  // The first row is the header.

std::string Counted(int count, std::string_view noun) {
  return StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string Headline(const Layout& layout, const Forecast& forecast) {
  const Machine& machine = forecast.machine;
  std::string text =
      StrCat(Counted(layout.ranks().size(), "rank"), " on ", Counted(forecast.nodes, "node"),
             " of ", Counted(machine.gpus_per_node, "GPU"));
  if (machine.gpus_per_domain != machine.gpus_per_node) {
    StrAppend(&text, ", in NVLink domains of ", machine.gpus_per_domain);
  }
  return text;
}

std::string Sizes(const Layout& layout, const Forecast& forecast) {
  const std::string sharing =
      StrCat("; sharing ", internal::SharingName(forecast.sharing), forecast.warm ? "; warm" : "");
  if (!layout.config().mesh.empty()) return MeshText(layout.mesh().axes()) + sharing;
  std::string text;
  for (const std::string_view kind : {"tp", "gtp", "cp", "dp", "pp", "etp", "egtp", "ep"}) {
    const int size = layout.GroupOf(kind, layout.ranks()[0])->size();
    if (size > 1 || !kind.ends_with("gtp")) StrAppend(&text, kind, " ", size, ", ");
  }
  return StrCat(text, "edp ", layout.GroupOf("expert-dp", layout.ranks()[0])->size(), "; order ",
                layout.config().order, sharing);
}

std::string Labelled(std::string_view name, std::string_view label) {
  return label.empty() ? std::string(name) : StrCat(name, " (", label, ")");
}

Table KindTable(const Forecast& forecast) {
  Table table = {{"kind", "groups", "size", "nodes", "cross nodes", "lane", "communicator"}};
  for (const KindForecast& kind : forecast.kinds) {
    if (kind.size.most < 2) continue;
    std::vector<std::string> communicators;
    communicators.reserve(kind.communicators.size());
    for (const std::string& name : kind.communicators) {
      communicators.push_back(name == kind.name ? "own" : "shares " + name);
    }
    table.push_back({Labelled(kind.name, kind.label), StrCat(kind.groups), kind.size.ToString(),
                     kind.nodes.ToString(),
                     kind.crossing_nodes == 0             ? "none"
                     : kind.crossing_nodes == kind.groups ? "all"
                                                          : StrCat(kind.crossing_nodes),
                     kind.lane, absl::StrJoin(communicators, " or ")});
  }
  return table;
}

std::string Singletons(const Forecast& forecast) {
  std::vector<std::string> names;
  for (const KindForecast& kind : forecast.kinds) {
    if (kind.size.most < 2) names.push_back(Labelled(kind.name, kind.label));
  }
  if (names.empty()) return "";
  return StrCat("Groups of one member need no communicator: ", absl::StrJoin(names, ", "), ".");
}

Table CostTable(const Forecast& forecast) {
  const Machine& machine = forecast.machine;
  const std::string takers =
      absl::StrJoin(forecast.demands, ", ", [&](std::string* out, const nvls::Demand& demand) {
        StrAppend(out, demand.name, " ", demand.slots,
                  forecast.without_nvls.contains(demand.name) ? " (no NVLS)" : "");
      });
  Table table = {
      {"predicted", "amount", "detail"},
      {"communicators a rank", StrCat(forecast.communicators),
       StrCat("for ", Counted(forecast.groups, "group"), " of several members")},
      {"multicast slots a domain", StrCat(forecast.slots, " of ", machine.slots),
       StrCat("NCCL ", gpu::NcclVersionText(machine.nccl_version), takers.empty() ? "" : ": ",
              takers)},
      {"GPU memory a rank",
       StrCat(forecast.gpu_memory_mib,
              machine.memory_budget_mib ? StrCat(" of ", *machine.memory_budget_mib) : "", " MiB"),
       "an estimate, NVLS buffers included"},
      {"host memory a rank", StrCat(forecast.host_memory_mib, " MiB"),
       StrCat("an estimate, with about ", forecast.descriptors, " descriptors and ",
              forecast.threads, " threads")}};
  if (forecast.domains_examined < forecast.domains) {
    table.push_back({"domains examined",
                     StrCat(forecast.domains_examined, " of ", forecast.domains),
                     "an even sample"});
  }
  return table;
}

Table RankTable(const Layout& layout, const Forecast& forecast, int rank) {
  const internal::Plan plan = MakePlan(layout, rank, forecast.sharing);
  Table table = {{"group", "place", "communicator", "members"}};
  for (const internal::PlannedGroup& group : plan.groups) {
    const internal::PlannedCommunicator& communicator = plan.communicators[group.communicator];
    const Members& members = communicator.members;
    if (members.size() < 2) continue;
    table.push_back({group.name, StrCat(*members.PlaceOf(rank), " of ", members.size()),
                     Labelled(communicator.name, communicator.options.name), members.ToString()});
  }
  return table;
}

std::string TableText(Table table) {
  std::vector<size_t> widths(table[0].size());
  for (std::vector<std::string>& row : table) {
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = absl::StrReplaceAll(row[i], {{"\n", " "}, {"\t", " "}});
      widths[i] = std::max(widths[i], row[i].size());
    }
  }
  std::string text;
  for (const std::vector<std::string>& row : table) {
    std::string line = "  ";
    for (size_t i = 0; i + 1 < row.size(); ++i) {
      line.append(row[i]).append(widths[i] - row[i].size() + 2, ' ');
    }
    StrAppend(&text, line, Wrap(row.back(), line.size()));
  }
  return text;
}

std::string TableHtml(const Table& table) {
  std::string html = "<table>";
  for (const std::vector<std::string>& row : table) {
    const std::string_view tag = &row == &table[0] ? "th" : "td";
    html += "<tr>";
    for (const std::string& cell : row)
      StrAppend(&html, "<", tag, ">", EscapeMarkup(cell), "</", tag, ">");
    html += "</tr>\n";
  }
  return html + "</table>";
}

// Empty for Megatron's sizes.
Json MeshJson(const Layout& layout) {
  Json axes = Json::array();
  if (layout.config().mesh.empty()) return axes;
  const Mesh mesh = layout.mesh();
  for (const MeshAxis& axis : mesh.axes())
    axes.push_back({{"name", axis.name}, {"size", axis.size}});
  return axes;
}

// Such as "; row 1, col 0", for a mesh.
std::string CoordinatesText(const Layout& layout, int rank) {
  std::string text;
  const std::vector<MeshAxis>& axes = layout.config().mesh;
  const std::vector<int> coordinates = *layout.mesh().CoordinatesOf(rank);
  for (size_t i = 0; i < axes.size(); ++i) {
    StrAppend(&text, i == 0 ? "; " : ", ", axes[i].name, " ", coordinates[i]);
  }
  return text;
}

// Numbers by rank, stored as runs of equal differences: [difference, count, ...].
class Runs {
 public:
  void Add(int value) {
    const int difference = value - std::exchange(last_, value);
    if (runs_.empty() || runs_[runs_.size() - 2] != difference) {
      runs_.insert(runs_.end(), {difference, 0});
    }
    ++runs_.back();
  }

  const std::vector<int>& runs() const { return runs_; }

 private:
  std::vector<int> runs_;
  int last_ = 0;
};

// For each kind and rank: the first member of the rank's group, and the kind that names its
// communicator. Both are -1 where the rank has no such group.
std::string PageData(const Layout& layout, const Forecast& forecast, int rank) {
  std::map<std::string, int> index;
  for (const KindForecast& kind : forecast.kinds) index.emplace(kind.name, index.size());
  std::vector<Runs> firsts(index.size());
  std::vector<Runs> communicators(index.size());
  for (const int each : layout.ranks().ToVector()) {
    const internal::Plan plan = MakePlan(layout, each, forecast.sharing);
    auto group = plan.groups.begin();
    for (size_t i = 0; i < index.size(); ++i) {
      const bool member = group != plan.groups.end() && group->name == forecast.kinds[i].name;
      const auto* communicator = member ? &plan.communicators[(group++)->communicator] : nullptr;
      firsts[i].Add(member ? communicator->members[0] : -1);
      communicators[i].Add(member ? index[communicator->name] : -1);
    }
  }
  Json kinds = Json::array();
  for (size_t i = 0; i < index.size(); ++i) {
    const KindForecast& kind = forecast.kinds[i];
    kinds.push_back({{"id", kind.name},
                     {"name", Labelled(kind.name, kind.label)},
                     {"groups", kind.groups},
                     {"size", kind.size.most},
                     {"first", firsts[i].runs()},
                     {"communicator", communicators[i].runs()}});
  }
  return JsonText({{"offset", layout.ranks()[0]},
                   {"count", layout.ranks().size()},
                   {"gpus", forecast.machine.gpus_per_node},
                   {"domain", forecast.machine.gpus_per_domain},
                   {"mesh", MeshJson(layout)},
                   {"rank", rank},
                   {"kinds", kinds}},
                  -1);
}

}  // namespace

std::string GroupsJson(const Layout& layout) {
  // A kind at a time, since the tree of a large world's groups would take gigabytes.
  const auto member = [&](std::string* out, const std::string& kind) {
    StrAppend(out, Json(kind).dump(), ":", Json(layout.AllGroups(kind)).dump());
  };
  return StrCat("{\"groups\":{", absl::StrJoin(layout.kinds(), ",", member), "}}\n");
}

std::string ForecastText(const Layout& layout, const Forecast& forecast, int rank) {
  std::string text = StrCat(Headline(layout, forecast), "\n", Wrap(Sizes(layout, forecast), 0));
  if (const Table kinds = KindTable(forecast); kinds.size() > 1) text += "\n" + TableText(kinds);
  if (const std::string note = Singletons(forecast); !note.empty()) text += "  " + Wrap(note, 2);
  if (const Table view = RankTable(layout, forecast, rank); view.size() > 1) {
    const int per_node = forecast.machine.gpus_per_node;
    absl::StrAppendFormat(&text, "\nRank %d (node %d, GPU %d%s)\n%s", rank, rank / per_node,
                          rank % per_node, CoordinatesText(layout, rank), TableText(view));
  }
  StrAppend(&text, "\n", TableText(CostTable(forecast)), "\n");
  for (const std::string& warning : forecast.warnings) text += "warning: " + Wrap(warning, 9);
  return EscapeTerminal(forecast.warnings.empty() ? text + "No warnings.\n" : text);
}

std::string ForecastJson(const Layout& layout, const Forecast& forecast, int rank) {
  Json kinds = Json::array();
  for (const KindForecast& kind : forecast.kinds) {
    kinds.push_back({{"kind", kind.name},
                     {"name", kind.label},
                     {"lane", kind.lane},
                     {"groups", kind.groups},
                     {"max_size", kind.size.most},
                     {"max_nodes", kind.nodes.most},
                     {"crossing_nodes", kind.crossing_nodes},
                     {"crossing_domains", kind.crossing_domains},
                     {"communicators", kind.communicators}});
  }
  Json view = Json::array();
  const internal::Plan plan = MakePlan(layout, rank, forecast.sharing);
  for (const internal::PlannedGroup& group : plan.groups) {
    const internal::PlannedCommunicator& communicator = plan.communicators[group.communicator];
    view.push_back({{"kind", group.name},
                    {"communicator", communicator.name},
                    {"options", internal::SharingKey(communicator.options)},
                    {"place", *communicator.members.PlaceOf(rank)},
                    {"members", communicator.members.ToVector()}});
  }
  const Machine& machine = forecast.machine;
  return JsonText({{"format_version", 1},
                   {"ranks", layout.ranks().size()},
                   {"nodes", forecast.nodes},
                   {"gpus_per_node", machine.gpus_per_node},
                   {"gpus_per_domain", machine.gpus_per_domain},
                   {"domains", forecast.domains},
                   {"domains_examined", forecast.domains_examined},
                   {"nccl_version", gpu::NcclVersionText(machine.nccl_version)},
                   {"sharing", internal::SharingName(forecast.sharing)},
                   {"warm", forecast.warm},
                   {"communicators", forecast.communicators},
                   {"slots", forecast.slots},
                   {"slots_available", machine.slots},
                   {"without_nvls", forecast.without_nvls},
                   {"gpu_memory_mib", forecast.gpu_memory_mib},
                   {"host_memory_mib", forecast.host_memory_mib},
                   {"warnings", forecast.warnings},
                   {"mesh", MeshJson(layout)},
                   {"kinds", kinds},
                   {"rank", rank},
                   {"rank_groups", view}});
}

std::string ForecastPage(const Layout& layout, const Forecast& forecast, int rank) {
  std::string warnings;
  for (const std::string& warning : forecast.warnings) {
    StrAppend(&warnings, "<p class=warning><b>Warning:</b> ", EscapeMarkup(warning), "</p>\n");
  }
  // One pass, so a placeholder in a user's text is left alone.
  return absl::StrReplaceAll(kPlanPage, {{"@HEADLINE@", EscapeMarkup(Headline(layout, forecast))},
                                         {"@SIZES@", EscapeMarkup(Sizes(layout, forecast))},
                                         {"@WARNINGS@", warnings},
                                         {"@COSTS@", TableHtml(CostTable(forecast))},
                                         {"@KINDS@", TableHtml(KindTable(forecast))},
                                         {"@SINGLETONS@", EscapeMarkup(Singletons(forecast))},
                                         {"@VERSION@", kVersion},
                                         {"@DATA@", PageData(layout, forecast, rank)}});
}

}  // namespace cohort::tools
