#include <algorithm>
#include <chrono>
#include <climits>
#include <cstdlib>
#include <iostream>
#include <map>
#include <random>
#include <set>
#include <stdexcept>

#include "absl/strings/str_join.h"
#include "nvls/budget.h"
#include "tests/support/matchers.h"
#include "topology/domain.h"
#include "topology/members_math.h"
#include "topology/plan.h"
#include "topology/sizes.h"

// Counts what this thread allocates, for the test of planning at scale.
thread_local size_t allocated_bytes = 0;
void* operator new(size_t size, const std::nothrow_t&) noexcept {
  allocated_bytes += size;
  return std::malloc(size);
}
void* operator new(size_t size) { return operator new(size, std::nothrow); }
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, size_t) noexcept { std::free(block); }

namespace cohort::internal {
namespace {

using test::Fails;
using Ranks = std::vector<int>;

int Below(std::mt19937& random, int limit) { return static_cast<int>(random() % limit); }

Layout Make(LayoutConfig config) { return Layout::Create(std::move(config)).value(); }

const PlannedCommunicator* Serving(const Plan& plan, std::string_view group) {
  for (const PlannedGroup& each : plan.groups) {
    if (each.name == group) return &plan.communicators[each.communicator];
  }
  return nullptr;
}

int CountShared(const Plan& plan) {
  return std::count_if(plan.communicators.begin(), plan.communicators.end(),
                       [](const auto& each) { return each.members.size() > 1; });
}

TEST(Members, SortsRefusesAndPrints) {
  EXPECT_EQ(Members::Of({12, 1, 0, 8, 3, 2})->ToString(), "0-3, 8, 12");
  EXPECT_TRUE(Fails(Members::Of({1, -2}), {"negative", "-2"}));
  EXPECT_TRUE(Fails(Members::Of({4, 1, 4}), {"rank 4", "repeated"}));
  EXPECT_EQ(*Members::Of({}), Members());
  EXPECT_EQ(Members().PlaceOf(0), std::nullopt);
  EXPECT_EQ(Members::Of({0, INT_MAX})->PlaceOf(INT_MAX), 1);
  EXPECT_TRUE(MembersMath::Repeat(Members::Range(0, 1), 5000, 2)
                  .ToString()
                  .ends_with("..., 9998 (5000 ranks)"));
}

TEST(Members, EveryFormActsLikeAPlainSet) {
  std::mt19937 random(1);
  std::map<Ranks, Members> seen;
  for (int trial = 0; trial < 1500; ++trial) {
    Members members = Members::Range(Below(random, 2), 1 + Below(random, 3));
    Ranks model = members.ToVector();
    for (int step = Below(random, 6); step > 0; --step) {
      std::set<int> next;
      const int size = members.size();
      if (Below(random, 2) == 0) {
        const int times = 1 + Below(random, 3);
        const int stride = std::max(1, model.back() - model.front() + Below(random, 4));
        members = MembersMath::Repeat(members, times, stride);
        for (int i = 0; i < times * size; ++i) next.insert(model[i % size] + i / size * stride);
      } else {
        const int first = Below(random, size);
        const int stride = 1 + Below(random, 2);
        Members places = MembersMath::Repeat(
            Members::Range(first, 1), 1 + Below(random, (size - first - 1) / stride + 1), stride);
        if (Below(random, 3) == 0) places = *Members::Of(places.ToVector());
        members = MembersMath::Select(members, places);
        for (const int place : places.ToVector()) next.insert(model[place]);
      }
      model.assign(next.begin(), next.end());
      ASSERT_EQ(members.ToVector(), model);
    }
    for (int rank = -1; rank <= model.back() + 2; ++rank) {
      const auto found = std::find(model.begin(), model.end(), rank);
      ASSERT_EQ(members.PlaceOf(rank).value_or(model.size()), found - model.begin());
    }
    ASSERT_EQ(members, *Members::Of(model));
    ASSERT_EQ(MembersMath::Fingerprint(members), MembersMath::Fingerprint(*Members::Of(model)));
    for (const auto& [ranks, other] : seen) {
      if (ranks.size() != model.size()) continue;
      ASSERT_EQ(members == other, model == ranks);
    }
    seen.emplace(model, members);
  }
  std::set<uint64_t> fingerprints;
  for (const auto& [ranks, members] : seen) fingerprints.insert(MembersMath::Fingerprint(members));
  EXPECT_EQ(fingerprints.size(), seen.size());
}

Layout RandomLayout(std::mt19937& random) {
  const auto size = [&] { return std::max(1, Below(random, 5)); };
  for (;;) {
    LayoutConfig config = {.tp = size(), .pp = size(), .cp = size(), .ep = size(), .etp = size()};
    std::vector<std::string> axes = {"tp", "cp", "ep", "dp", "pp"};
    if (Below(random, 3) == 0) {
      config.gtp = size();
      config.egtp = size();
      if (Below(random, 2) == 0) axes.emplace_back("gtp_remat");
    } else {
      config.optimizer_instances = size();
    }
    std::shuffle(axes.begin(), axes.end(), random);
    config.order = absl::StrJoin(axes, "-");
    if (config.cp == 4) config.hierarchical_cp = {2, 1, 2};
    config.hybrid_cp = Below(random, 2) == 0;
    config.cpu_twins = Below(random, 2) == 0;
    config.local_world = config.tp * config.gtp * config.cp * config.pp * (1 + Below(random, 6));
    config.rank_offset = Below(random, 3);
    config.world = *config.local_world + 3;
    config.group_options["dp"].max_ctas = 4;
    config.group_options["tp_cp"] = {.name = "label", .nvls_priority = 3};
    if (auto layout = Layout::Create(config); layout.ok() && *config.world < 100) return *layout;
  }
}

// The groups of each kind are disjoint and cover the ranks, and the closed form finds each of them.
void CheckClosedForm(const Layout& layout) {
  for (const std::string& kind : layout.kinds()) {
    SCOPED_TRACE(kind + " of " + testing::PrintToString(layout.Describe()));
    std::vector<bool> covered(*layout.config().world);
    for (const Ranks& group : layout.AllGroups(kind)) {
      const Members closed = layout.GroupOf(kind, group[0]).value();
      ASSERT_TRUE(closed == Members::Of(group).value());
      for (const int rank : group) {
        ASSERT_TRUE(!covered[rank] && layout.GroupOf(kind, rank) == closed) << rank;
        covered[rank] = true;
      }
    }
    for (int rank = 0; rank < std::ssize(covered); ++rank) {
      if (covered[rank]) continue;
      ASSERT_TRUE(!layout.ranks().Contains(rank) || kind.ends_with("embedding")) << rank;
      ASSERT_FALSE(layout.GroupOf(kind, rank)) << rank;
    }
  }
}

// Every member of a communicator plans it alike, with the same groups on it, in the same order.
void CheckPlansAgree(const Layout& layout, Sharing sharing) {
  std::map<std::pair<std::string, int>, std::pair<std::string, int>> plans;  // With absentees.
  const Ranks ranks = layout.ranks().ToVector();
  for (const int rank : ranks) {
    const Plan plan = MakePlan(layout, rank, sharing);
    std::vector<std::string> texts;
    for (const PlannedGroup& group : plan.groups) {
      if (group.communicator == std::ssize(texts)) {
        ASSERT_EQ(plan.communicators[texts.size()].name, group.name);
        texts.emplace_back();
      }
      texts.at(group.communicator) += group.name + " ";
    }
    for (size_t i = 0; i < texts.size(); ++i) {
      const PlannedCommunicator& each = plan.communicators[i];
      const std::string text = absl::StrCat(
          texts[i], each.lane, MembersMath::Fingerprint(each.members), SharingKey(each.options),
          each.options.name, each.options.nvls_priority, each.cpu);
      auto& [first, absent] =
          plans.try_emplace({each.name, each.members[0]}, text, each.members.size()).first->second;
      ASSERT_EQ(text, first);
      --absent;
    }
  }
  for (const auto& [key, entry] : plans) ASSERT_EQ(entry.second, 0) << entry.first;
}

TEST(Layout, RandomLayoutsPartitionAndAgree) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 60 && !HasFailure(); ++trial) {
    const Layout layout = RandomLayout(random);
    CheckClosedForm(layout);
    CheckPlansAgree(layout, static_cast<Sharing>(trial % 3));
  }
}

TEST(LargeLayout, PartitionsAndAgrees) {
  const Layout layout = Make({.world = 16384,
                              .tp = 4,
                              .pp = 8,
                              .cp = 4,
                              .ep = 16,
                              .etp = 2,
                              .order = "cp-tp-ep-dp-pp",
                              .optimizer_instances = 4,
                              .hierarchical_cp = {2, 2},
                              .hybrid_cp = true});
  CheckClosedForm(layout);
  CheckPlansAgree(layout, Sharing::kLanes);
}

TEST(Plan, MemoryDoesNotGrowWithTheWorld) {
  const auto bytes_for = [](int world) {
    const size_t before = allocated_bytes;
    const auto start = std::chrono::steady_clock::now();
    const Layout layout = Make({.world = world,
                                .tp = 8,
                                .pp = 16,
                                .cp = 2,
                                .ep = 8,
                                .etp = 1,
                                .optimizer_instances = 2,
                                .cpu_twins = true});
    EXPECT_GT(MakePlan(layout, world - 1, Sharing::kLanes).groups.size(), 20U);
    const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
    const size_t bytes = allocated_bytes - before;
    std::cout << world << " ranks: " << time.count() << " us, " << bytes << " bytes allocated\n";
    return bytes;
  };
  const size_t small = bytes_for(1024);
  EXPECT_GT(small, 0U);
  EXPECT_LT(small, 1U << 20);
  EXPECT_EQ(bytes_for(131072), small);
  EXPECT_EQ(bytes_for(kMaxWorld), small);
}

TEST(Layout, RefusesWhatIsOutsideTheRules) {
  const auto refuses = [](LayoutConfig config, std::initializer_list<std::string_view> parts) {
    return Fails(Layout::Create(std::move(config)), parts);
  };
  EXPECT_TRUE(refuses({}, {"bad-size", "world is not set"}));
  EXPECT_TRUE(refuses({.world = 4, .etp = 0}, {"bad-size", "etp is 0"}));
  EXPECT_TRUE(refuses({.world = 4, .hierarchical_cp = {-1, -1}}, {"bad-size", "hierarchical_cp"}));
  EXPECT_TRUE(refuses({.world = kMaxWorld + 1}, {"world-limit", "2097152"}));
  EXPECT_TRUE(refuses({.world = 4, .rank_offset = -1}, {"bad-range"}));
  EXPECT_TRUE(refuses({.world = 4, .local_world = 2, .rank_offset = INT_MAX}, {"bad-range"}));
  EXPECT_TRUE(refuses({.world = 4, .order = "tp-dp-tp"}, {"bad-order", "repeats tp"}));
  EXPECT_TRUE(refuses({.world = 4, .order = "TP-dp"}, {"bad-order", "lower case"}));
  EXPECT_TRUE(refuses({.world = 8, .tp = 3}, {"dense-size", "tp 2 or 4", "6 or 9 ranks"}));
  // These products wrap to 0 in 64 bits.
  EXPECT_TRUE(
      refuses({.world = 8, .tp = 65536, .pp = 65536, .cp = 65536, .gtp = 65536}, {"dense-size"}));
  EXPECT_TRUE(refuses({.world = 8, .hierarchical_cp = Ranks(4, 65536)}, {"hierarchy-product"}));
  EXPECT_TRUE(refuses({.world = 2, .group_options = {{"embeding", {}}}},
                      {"bad-option", "did you mean \"embedding\""}));
  EXPECT_TRUE(refuses({.world = 2, .group_options = {{"tp", {.net_name = "eth"}}}}, {"tp", "IB"}));
  EXPECT_TRUE(
      refuses({.world = 2, .group_options = {{"mp", {.min_ctas = 8}}, {"tp-pp", {.max_ctas = 4}}}},
              {"tp-pp", "min_ctas 8 is above max_ctas 4"}));
}

TEST(Layout, ResolvesFallbacksAndTwins) {
  const Layout plain = Make({.world = 4, .cpu_twins = true});
  for (const auto& [kind, answer] :
       std::map<std::string, std::string>{{"tp", "tp"},
                                          {"dp-cp-intra", "dp-cp"},
                                          {"gtp-dp-cp", "dp-cp"},
                                          {"gtp-dp", "dp"},
                                          {"expert-dp-intra", "expert-dp"},
                                          {"egtp-expert-dp", "expert-dp"},
                                          {"expert-dp-inter", ""},
                                          {"dp-cpu", "dp-cpu"},
                                          {"dp-cp-intra-cpu", "dp-cp-cpu"},
                                          {"tp-cpu", ""},
                                          {"", ""}}) {
    EXPECT_EQ(plain.Resolve(kind).value_or(""), answer) << kind;
  }
  const auto twins = [](LayoutConfig config) {
    std::string names;
    const Layout layout = Make(std::move(config));
    for (const std::string& kind : layout.kinds()) names += layout.HasTwin(kind) ? kind + " " : "";
    return names;
  };
  EXPECT_EQ(twins({.world = 4, .optimizer_instances = 2, .cpu_twins = true}),
            "dp-cp dp-cp-intra dp expert-dp expert-dp-intra expert-dp-inter ");
  EXPECT_EQ(twins({.world = 4, .egtp = 2, .cpu_twins = true}), "dp-cp dp ");
  EXPECT_EQ(twins({.world = 4, .gtp = 2, .cpu_twins = true}), "");
  EXPECT_EQ(twins({.world = 4}), "");
}

TEST(Layout, StageRulesAreAppliedAndChecked) {
  LayoutConfig config = {.world = 8, .pp = 4};
  const auto usual = Make(config).Describe();
  config.embedding_ranks = [](const Ranks& stages) { return Ranks{stages.back(), stages[0]}; };
  EXPECT_EQ(Make(config).Describe(), usual);
  config.embedding_ranks = [](const Ranks& stages) {
    return stages[0] == 0 ? Ranks{} : Ranks{7, 1, 3};
  };
  EXPECT_EQ(Make(config).AllGroups("embedding"), (std::vector<Ranks>{{1, 3, 7}}));
  EXPECT_NE(Make(config).Describe(), usual);
  CheckClosedForm(Make(config));
  CheckPlansAgree(Make(config), Sharing::kAll);
  config.position_embedding_ranks = [](const Ranks&) { return Ranks{0}; };
  EXPECT_TRUE(Fails(Layout::Create(config), {"position_embedding_ranks", "1, 3, 5, 7", "rank 0"}));
  config.embedding_ranks = [](const Ranks& stages) { return Ranks{stages[0], stages[0]}; };
  EXPECT_TRUE(Fails(Layout::Create(config), {"bad-stage-rule", "repeated"}));
  config.embedding_ranks = [](const Ranks&) -> Ranks { throw std::runtime_error("oops"); };
  EXPECT_TRUE(Fails(Layout::Create(config), {"bad-stage-rule", "oops"}));
}

TEST(Layout, DescribesWhatItMeans) {
  const auto usual =
      Make({.world = 4, .tp = 2, .group_options = {{"mp", {.net_name = "ib"}}}}).Describe();
  LayoutConfig config = {.world = 4,
                         .tp = 2,
                         .etp = 2,
                         .local_world = 4,
                         .group_options = {{"tp-pp", {.net_name = "IB"}}}};
  EXPECT_EQ(Make(config).Describe(), usual);
  config.group_options["tp"].nvls_priority = 1;
  EXPECT_NE(Make(config).Describe(), usual);
}

TEST(Plan, SharesWithinLanes) {
  const Layout four = Make({.world = 4, .tp = 2, .pp = 2, .etp = 1});
  EXPECT_EQ(CountShared(MakePlan(four, 0, Sharing::kNone)), 11);
  EXPECT_EQ(CountShared(MakePlan(four, 0, Sharing::kLanes)), 5);
  EXPECT_EQ(CountShared(MakePlan(four, 0, Sharing::kAll)), 3);
  const Layout eight = Make({.world = 8, .tp = 2, .pp = 2, .ep = 2, .etp = 1});
  EXPECT_EQ(CountShared(MakePlan(eight, 0, Sharing::kNone)), 15);
  EXPECT_EQ(CountShared(MakePlan(eight, 0, Sharing::kLanes)), 8);
  EXPECT_EQ(CountShared(MakePlan(eight, 0, Sharing::kAll)), 6);
  EXPECT_TRUE(MakePlan(eight, 8, Sharing::kLanes).groups.empty());
}

TEST(Plan, OptionsAndTwinsDecideSharing) {
  const Layout layout = Make({.world = 8,
                              .tp = 2,
                              .hybrid_cp = true,
                              .cpu_twins = true,
                              .group_options = {{"dp_cp", {.max_ctas = 4, .net_name = "SOCKET"}},
                                                {"dp-cp", {.sharp = true}},
                                                {"tp", {.name = "mine", .nvls_priority = 5}}}});
  const Plan plan = MakePlan(layout, 3, Sharing::kAll);
  EXPECT_EQ(Serving(plan, "dp-cp")->options,
            (GroupOptions{.max_ctas = 4, .net_name = "Socket", .sharp = true}));
  EXPECT_EQ(Serving(plan, "hybrid-dp-cp-2")->options,
            (GroupOptions{.max_ctas = 4, .net_name = "Socket"}));
  EXPECT_EQ(Serving(plan, "expert-dp")->name, "dp");
  EXPECT_EQ(Serving(plan, "expert-dp-cpu")->name, "dp-cp-cpu");
  EXPECT_TRUE(Serving(plan, "dp-cpu")->cpu);
  EXPECT_EQ(Serving(plan, "tp")->name, "tp-pp");
  EXPECT_EQ(Serving(plan, "tp")->options, (GroupOptions{.name = "mine", .nvls_priority = 5}));
}

// The ranks that have the same coordinates as `rank` on the axes outside `along`, by a plain count.
Ranks GroupByCounting(const std::vector<MeshAxis>& axes, unsigned along, int world, int rank) {
  const auto outside = [&](int number) {
    Ranks coordinates;
    for (int axis = static_cast<int>(axes.size()) - 1; axis >= 0; number /= axes[axis--].size) {
      if ((along >> axis & 1) == 0) coordinates.push_back(number % axes[axis].size);
    }
    return coordinates;
  };
  Ranks group;
  for (int other = 0; other < world; ++other) {
    if (outside(other) == outside(rank)) group.push_back(other);
  }
  return group;
}

TEST(Mesh, RandomMeshesHaveTheGroupsOfTheirCoordinates) {
  std::mt19937 random(7);
  for (int trial = 0; trial < 60; ++trial) {
    std::vector<MeshAxis> axes;
    int world = 1;
    for (int left = 1 + Below(random, 8); left > 0; --left) {
      axes.push_back({std::string(1, 'a' + left), 1 + Below(random, world > 30 ? 2 : 3)});
      world *= axes.back().size;
    }
    const unsigned along = 1 + Below(random, (1 << axes.size()) - 1);
    std::vector<std::string> names;
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      if ((along >> axis & 1) != 0) names.push_back(axes[axis].name);
    }
    const std::string kind = absl::StrJoin(names, "+");
    LayoutConfig config = {.world = world, .mesh = axes, .groups = {kind}};
    config.mesh[Below(random, static_cast<int>(axes.size()))].size = -1;
    const Layout layout = Make(config);
    const Mesh mesh = layout.mesh();
    ASSERT_EQ(mesh.axes(), axes);
    const int rank = Below(random, world);
    const Ranks expected = GroupByCounting(axes, along, world, rank);
    ASSERT_EQ(layout.GroupOf(kind, rank)->ToVector(), expected) << mesh.ToString() << " " << kind;
    ASSERT_EQ(mesh.Submesh(kind, rank)->ranks().ToVector(), expected);
    ASSERT_EQ(*mesh.RankAt(*mesh.CoordinatesOf(rank)), rank);
    const std::vector<Ranks> groups = layout.AllGroups(kind);
    ASSERT_EQ(groups.size() * expected.size(), world);
    ASSERT_TRUE(std::ranges::is_sorted(groups));
    ASSERT_EQ(std::ranges::count(groups, expected), 1);
  }
}

TEST(Mesh, GivesCoordinatesNeighborsAndSubmeshesOverAnyRanks) {
  ASSERT_OK_AND_ASSIGN(const Mesh mesh,
                       Mesh::Create({{"row", 2}, {"col", -1}}, *Members::Of({1, 2, 4, 7, 8, 11})));
  EXPECT_EQ(mesh.ToString(), "row:2,col:3");
  EXPECT_EQ(*mesh.CoordinatesOf(8), (Ranks{1, 1}));
  EXPECT_EQ(*mesh.RankAt({0, 2}), 4);
  EXPECT_EQ(*mesh.Neighbor(8, "row", -1), 2);
  EXPECT_EQ(*mesh.Neighbor(8, "row", 1), std::nullopt);
  EXPECT_EQ(*mesh.Neighbor(7, "col", -4, Mesh::kWrap), 11);
  EXPECT_EQ(*mesh.Neighbor(11, "col", INT_MAX), std::nullopt);
  EXPECT_EQ(*mesh.Submesh("col", 8), *Mesh::Create({{"col", 3}}, *Members::Of({7, 8, 11})));
  EXPECT_EQ(*mesh.Submesh("col+row", 8), mesh);
  EXPECT_TRUE(Fails(mesh.CoordinatesOf(3), {"rank 3", "1-2, 4, 7-8, 11"}));
  EXPECT_TRUE(Fails(mesh.RankAt({2, 0}), {"(2, 0)", "row:2,col:3"}));
  EXPECT_TRUE(Fails(mesh.RankAt({0}), {"2 coordinates"}));
  EXPECT_TRUE(Fails(mesh.Neighbor(8, "row+col", 1), {"along one"}));
  EXPECT_TRUE(Fails(Mesh::Create({{"row", -1}}, Members()), {"no ranks"}));
  EXPECT_EQ(Make({.world = 16, .tp = 4, .pp = 2}).mesh().ToString(),
            "pp:2,dp:2,cp:1,gtp_remat:1,tp:4");
}

TEST(Mesh, ARefusalHasTheNumbersAndWhatWouldWork) {
  const auto says = [](LayoutConfig config, std::initializer_list<std::string_view> parts) {
    config.world = 8;
    return Fails(Layout::Create(std::move(config)), parts);
  };
  const std::vector<MeshAxis> good = {{"row", 2}, {"col", 4}};
  EXPECT_TRUE(says({.mesh = {{"row", 2}, {"col", 3}}},
                   {"mesh-size: ", "2*3 = 6", "8 ranks", "use col 4, or 6 ranks"}));
  EXPECT_TRUE(says({.mesh = {{"row", 3}, {"col", -1}}}, {"use row 2 or 4, or 6 or 9 ranks"}));
  EXPECT_TRUE(says({.mesh = {{"a", -1}, {"b", 2}, {"c", -1}}}, {"2 axes", "product is 4"}));
  EXPECT_TRUE(says({.mesh = {{"a", INT_MAX}, {"b", INT_MAX}, {"c", INT_MAX}}}, {"product is 8"}));
  EXPECT_TRUE(
      says({.mesh = {{"row", 2}, {"row", 4}}}, {"bad-axis: row is repeated", "row:2,row:4"}));
  EXPECT_TRUE(says({.mesh = {{"row", 0}}}, {"bad-size: ", "-1"}));
  EXPECT_TRUE(says({.mesh = {{"a+b", 8}}}, {"bad-axis: ", "\"a+b\""}));
  EXPECT_TRUE(says({.mesh = {{"a-cpu", 8}}}, {"bad-axis: ", "twins"}));
  EXPECT_TRUE(says({.mesh = std::vector<MeshAxis>(9)}, {"9 axes", "1 to 8"}));
  EXPECT_TRUE(says({.mesh = good, .groups = {"row+cols"}}, {"bad-group: ", "did you mean col?"}));
  EXPECT_TRUE(says({.mesh = good, .groups = {"row+row"}}, {"repeats row"}));
  EXPECT_TRUE(says({.groups = {"tp+dp"}}, {"no mesh"}));
  EXPECT_TRUE(says({.tp = 2, .mesh = good}, {"mesh-with-sizes: tp"}));
  EXPECT_TRUE(says({.group_options = {{"tp", {}}}, .mesh = good}, {"bad-option: ", "row, col"}));
  EXPECT_TRUE(says({.mesh = good, .lanes = {{"tp", "x"}}}, {"bad-lane: ", "row, col"}));
  EXPECT_TRUE(says({.lanes = {{"row", "x"}}}, {"bad-lane: "}));
}

TEST(Mesh, KindsHaveLanesOptionsAndTwins) {
  LayoutConfig config = {.world = 6,
                         .local_world = 4,
                         .rank_offset = 2,
                         .cpu_twins = true,
                         .mesh = {{"a", 1}, {"b", -1}},
                         .groups = {"a+b"}};
  const auto shares = [&](Sharing sharing) {
    const Plan plan = MakePlan(Make(config), 3, sharing);
    return Serving(plan, "a+b") == Serving(plan, "b");
  };
  EXPECT_FALSE(shares(Sharing::kLanes));
  EXPECT_TRUE(shares(Sharing::kAll));
  const auto apart = Make(config).Describe();
  config.lanes = {{"a+b", "b"}};
  EXPECT_TRUE(shares(Sharing::kLanes));
  EXPECT_NE(Make(config).Describe(), apart);
  config.group_options["b"].cta_policy = 1;
  EXPECT_FALSE(shares(Sharing::kAll));
  const Layout layout = Make(config);
  EXPECT_EQ(layout.Resolve("b+a-cpu"), "a+b-cpu");
  EXPECT_EQ(layout.Resolve("dp-cp-intra"), std::nullopt);
  EXPECT_EQ(layout.GroupOf("b-cpu", 3), Members::Range(2, 4));
  EXPECT_EQ(Make({.world = 2, .lanes = {{"dp", "mine"}}}).LaneOf("dp"), "mine");
}

TEST(Mesh, PlanningTakesNoMoreMemoryInALargerWorld) {
  const auto bytes = [](int size) {
    const size_t before = allocated_bytes;
    const Layout layout = Make(
        {.world = 256 * size,
         .mesh = {{"a", -1}, {"b", 2}, {"c", 2}, {"d", 2}, {"e", 2}, {"f", 2}, {"g", 2}, {"h", 2}},
         .groups = {"a+c+e+g"}});
    EXPECT_EQ(Serving(MakePlan(layout, 77, Sharing::kLanes), "a+c+e+g")->members.size(), 16 * size);
    return allocated_bytes - before;
  };
  EXPECT_EQ(bytes(512), bytes(2));
}

TEST(Domain, CountsEachCommunicatorOnce) {
  const Layout layout =
      Make({.world = 16, .tp = 4, .local_world = 12, .rank_offset = 2, .cpu_twins = true});
  std::multiset<std::string> uses;
  for (const DomainUse& use : UseOfDomain(layout, Sharing::kLanes, Members::Range(0, 8))) {
    uses.insert(absl::StrCat(use.name, " ", use.local_members, "/", use.size));
  }
  EXPECT_EQ(absl::StrJoin(uses, ", "),
            "dp-cp 1/3, dp-cp 1/3, dp-cp 2/3, dp-cp 2/3, etp-ep 2/4, etp-ep 4/4, tp-dp-cp 6/12, "
            "tp-pp 2/4, tp-pp 4/4");
}

TEST(Budget, SlotsFollowTheNcclVersion) {
  // Version, local members; then slots of a communicator, a first window and a registered buffer.
  for (const Ranks& row : std::vector<Ranks>{{22703, 2, 0, 0, 0},
                                             {22803, 2, 0, 0, 0},
                                             {22803, 3, 2, 1, 1},
                                             {22807, 1, 0, 0, 0},
                                             {22807, 2, 2, 1, 1},
                                             {22907, 2, 2, 0, 1},
                                             {23102, 8, 2, 1, 1},
                                             {23200, 8, 1, 1, 0}}) {
    EXPECT_EQ(
        (Ranks{row[0], row[1], nvls::CommunicatorSlots(row[0], row[1]),
               nvls::WindowSlots(row[0], row[1]), nvls::RegisteredBufferSlots(row[0], row[1])}),
        row);
  }
}

TEST(Budget, GrantsByPriorityThenMembersThenName) {
  std::vector<nvls::Demand> demands;
  for (int i = 0; i < 2; ++i) nvls::AddDemand(demands, 22809, "tp", 4, 0);
  nvls::AddDemand(demands, 22809, "alone", 1, 0);
  nvls::AddDemand(demands, 22809, "all", 8, 0);
  nvls::AddDemand(demands, 22809, "vip", 2, 1);
  nvls::AddDemand(demands, 22809, "a", 2, 0);
  nvls::AddDemand(demands, 22809, "b", 2, 0);
  nvls::AddDemand(demands, 22809, "never", 8, -1);
  std::mt19937 random(3);
  for (const auto& [available, denied] : std::map<int, std::string>{
           {2, "a all b never tp"}, {6, "b never tp"}, {8, "a b never"}, {128, "never"}}) {
    std::shuffle(demands.begin(), demands.end(), random);
    ASSERT_OK_AND_ASSIGN(const nvls::Grant grant, nvls::Decide(demands, available, true));
    EXPECT_EQ(absl::StrJoin(grant.without_nvls, " "), denied);
    EXPECT_EQ(grant.slots, std::min(available, 12));
  }
  EXPECT_EQ(nvls::Decide(demands, 14, false)->slots, 14);
  EXPECT_TRUE(Fails(nvls::Decide(demands, 13, false), {"RESOURCE_EXHAUSTED", "14 multicast slots",
                                                       "tp 4", "13 are", "12 would fit"}));
}

}  // namespace
}  // namespace cohort::internal
