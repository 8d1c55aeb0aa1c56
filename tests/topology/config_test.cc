#include <cstdlib>
#include <fstream>
#include <random>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "tests/support/matchers.h"
#include "topology/config_file.h"
#include "topology/plan.h"

namespace cohort {
namespace {

using internal::Layout;
using test::Fails;

constexpr std::string_view kJson = R"({
  "world": 32,
  "tp": 2,
  "cp": 4,
  "etp": null,
  "hierarchical_cp": [2, 2],
  "hybrid_cp": true,
  "order": "tp-cp-ep-pp-dp",
  "group_options": {"dp_cp": {"high_priority_stream": true}}
}
)";

constexpr std::string_view kYaml = R"(# A comment
world: 32
tp: 2
cp: 4  # Another
etp: null
hierarchical_cp:
  - 2
  - 2
hybrid_cp: true
order: tp-cp-ep-pp-dp
group_options:
  dp_cp: &fast {is_high_priority_stream: true}
  hybrid-dp-cp-2:
    <<: *fast
)";

constexpr std::string_view kFlags = R"(# A comment
--world-size 32 --num-layers 24 --lr -1e-4 \
  --tensor-model-parallel-size 2 --encoder-tensor-model-parallel-size 1 \
  --context_parallel_size=4  # Another
  --hierarchical-context-parallel-sizes 2 2 --data-path "a b" 'c --tp 3'
  --hybrid-context-parallel --use-tp-pp-dp-mapping
  --high-priority-stream-groups dp_cp
)";

std::string Meaning(const absl::StatusOr<LayoutConfig>& config) {
  if (!config.ok()) return config.status().ToString();
  const absl::StatusOr<Layout> layout = Layout::Create(*config);
  return layout.ok() ? testing::PrintToString(layout->Describe()) : layout.status().ToString();
}

std::string Widened(std::string_view text, int width, bool big_endian) {
  std::string wide;
  for (const char c : text) {
    wide.append(big_endian ? width - 1 : 0, '\0') += c;
    wide.append(big_endian ? 0 : width - 1, '\0');
  }
  return wide;
}

std::string Repeated(std::string_view text, int times) {
  std::string result;
  while (times-- > 0) result += text;
  return result;
}

std::string Write(const std::string& name, std::string_view text) {
  const std::string path = testing::TempDir() + name;
  std::ofstream(path) << text;
  return path;
}

TEST(Config, EveryFormatAndVariantMeansTheSame) {
  const std::string clean =
      Meaning(LayoutConfig{.world = 32,
                           .tp = 2,
                           .cp = 4,
                           .order = "tp-cp-ep-pp-dp",
                           .hierarchical_cp = {2, 2},
                           .hybrid_cp = true,
                           .group_options = {{"dp_cp", {.high_priority_stream = true}}}});
  ASSERT_TRUE(test::Mentions(clean, {"hybrid-dp-cp-8: high_priority_stream"}));
  for (const std::string_view text : {kJson, kYaml, kFlags}) {
    const auto with = [&](std::string_view from, std::string_view to) {
      return absl::StrReplaceAll(text, {{from, to}});
    };
    for (const std::string& variant : {std::string(text),
                                       absl::StrCat("\xEF\xBB\xBF", text),
                                       with("\n", "\r\n"),
                                       with("\n", "\r"),
                                       with("\n", "  \n"),
                                       absl::StrCat("# caf\xE9\n\n", text, "\n\n\x1A"),
                                       with(" ", "\xC2\xA0"),
                                       "\xFF\xFE" + Widened(with("\n", "\r\n"), 2, false),
                                       "\xFE\xFF" + Widened(text, 2, true),
                                       Widened(text, 2, false),
                                       Widened(text, 2, true),
                                       Widened(text, 4, false),
                                       with("32", "\"32\""),
                                       with("32", "'32'"),
                                       with("32", "32.0"),
                                       with("world", "World"),
                                       with("dp_cp", "DP_CP"),
                                       with("true", "\"Yes\""),
                                       with("null", "None"),
                                       with("hybrid_cp", "Hybrid-CP"),
                                       with("}}\n", "}},\n"),
                                       with("[2, 2]", "\"2,2\""),
                                       with("{\n", "// Hello\n{ /* there */\n"),
                                       with("  \"", "\t\"")}) {
      EXPECT_EQ(Meaning(ParseConfig(variant)), clean) << absl::CHexEscape(variant);
    }
  }
}

TEST(Config, ReadsAWholeLaunchLine) {
  const std::string clean = Meaning(LayoutConfig{.world = 8, .tp = 2, .pp = 2});
  for (const char* start : {"", "torchrun --nproc_per_node 8 --standalone pretrain_gpt.py ",
                            "#!/bin/sh\ncd /w && GPUS=\"0,1\" python \\\n  train.py \\\n  ",
                            "/usr/bin/srun -N1 python train.py "}) {
    for (const char* end : {"", " 2>&1 | tee -a log", " >log &", "; echo 'done: 1'"}) {
      const std::string line = absl::StrCat(
          start, "--world-size 8 --save $OPT_DIR/args --tensor-model-parallel-size 2 --pp 2", end);
      EXPECT_EQ(Meaning(ParseConfig(line)), clean) << line;
    }
  }
  for (const char* text :
       {"world: 8 # not --tp 4\ntp: 2\npp: 2", "--- # --tp 4\n{world: 8, tp: 2, pp: 2}",
        "// not --tp 4\n{\"world\": 8, \"tp\": 2, \"pp\": 2}"}) {
    EXPECT_EQ(Meaning(ParseConfig(text)), clean) << text;
  }
}

TEST(Config, NeverSkipsFlagsThatItCannotSee) {
  for (const char* text : {"--bf16 $GPT_ARGS", "torchrun ${MODEL[@]} train.py --bf16"}) {
    EXPECT_TRUE(Fails(ParseConfig(text), {"line 1", "variables are not expanded"}));
  }
  EXPECT_TRUE(Fails(ParseConfig("srun --mpi=pmix sh -c 'train --context-parallel-size 2'"),
                    {"context_parallel_size", "remove the quotes"}));
  EXPECT_TRUE(Fails(ParseConfig("python train.py -tp 2 --bf16"), {"two hyphens"}));
  EXPECT_TRUE(Fails(ParseConfig("ARGS=\"--tp 2 --pp 2\""), {"shell script", "flags such as"}));
}

TEST(Config, ReadsAMeshInEveryForm) {
  const std::string clean =
      Meaning(LayoutConfig{.world = 8,
                           .group_options = {{"Row", {.high_priority_stream = true}}},
                           .mesh = {{"Row", 2}, {"col", 4}},
                           .groups = {"Row+col"}});
  ASSERT_TRUE(test::Mentions(clean, {"Row:2,col:4"}));
  for (const char* mesh : {"{Row: 2, col: -1}", "{Row:2, col:4}", "Row:2,col:4", "[Row: 2, col: 4]",
                           "\"Row=2 col=4\"", "\n  Row: 2\n  col: 4"}) {
    const std::string text = absl::StrCat(
        "group_options: {Row: {high_priority_stream: true}}\nworld: 8\ngroups: [Row + col]\nmesh: ",
        mesh);
    EXPECT_EQ(Meaning(ParseConfig(text)), clean) << text;
  }
  EXPECT_EQ(Meaning(ParseConfig("--world 8 --high-priority-stream-groups Row --mesh=Row:2,col:-1 "
                                "--groups Row+col --group other")),
            clean);
  EXPECT_TRUE(
      test::Mentions(Meaning(ParseConfig("{world: 4, mesh: {a: 2, a: 2}}")), {"a is repeated"}));
  EXPECT_TRUE(Fails(ParseConfig("mesh: [2, 4]"), {"line 1", "row:2,col:-1"}));
  EXPECT_TRUE(Fails(ParseConfig("mesh: {}"), {"no axis"}));
  EXPECT_TRUE(Fails(ParseConfig("mesh: {a: two}"), {"\"a\"", "whole number"}));
  EXPECT_TRUE(Fails(ParseConfig("mseh: {dp: 2, tp: 4}"), {"did you mean mesh?"}));
}

TEST(Config, ReadsNcclsSettingsByNumberOrWord) {
  ASSERT_OK_AND_ASSIGN(LayoutConfig config,
                       ParseConfig("group_options: {tp: {cta_policy: Zero, traffic_class: 96, "
                                   "nvlink_centric_sched: true}}"));
  EXPECT_EQ(config.group_options["tp"],
            (GroupOptions{.cta_policy = 2, .traffic_class = 96, .nvlink_centric_sched = 1}));
  EXPECT_TRUE(Fails(ParseConfig("group_options: {tp: {cta_policy: 3}}"), {"is 3", "0 to 2"}));
  EXPECT_TRUE(
      Fails(ParseConfig("group_options: {tp: {graph_stream_ordering: 0}}"), {"graph_usage_mode"}));
}

// What a config without a world means on 16 ranks.
std::string MeaningOn16(absl::StatusOr<LayoutConfig> config) {
  if (config.ok()) config->world = 16;
  return Meaning(config);
}

TEST(Config, FindsMegatronsKeysInOtherProgramsFiles) {
  const std::string clean = MeaningOn16(LayoutConfig{.tp = 2, .pp = 4, .optimizer_instances = 2});
  const std::string_view texts[] = {
      ("name: x\ndefaults: [_self_, {optional overlap: null}]\nmodel:\n  order: 3\n  lr: 1\n"
       "  lr: 2\n  @T: 2\n  @P: 4\nddp: {@I: 2}\nenv: {WORLD_SIZE: 64, LOCAL_WORLD_SIZE: 8}"),
      "ENV_VARS: {A: 1}\nMODEL_ARGS:\n  --@T: 2\n  --save: ${OUT}\n  --@P: 4\n  --@T: 2\n  --@I: 2",
      "--lr: 1\n--bf16: true\n--seed: 1\n--steps: 9\n--@T: 2\n--@P: 4\n--@I: 2",
      "ARGS: {trainer.strategy.@T: 2, trainer.strategy.@P: 4, optim.@I: 2}",
      R"({"jobs": [{"model": {"@T": 2, "@P": 4, "@I": 2}}]})",
      "setup: |\n  export A=1\n  import x\nmodel: {@T: 2, @P: 4, @I: 2}",
      "python train.py model.@T=2 '++model.@P=4' +optim.@I=2 data.path=$DATA",
      "model.@T=2\nmodel.@P=4\nmodel.@I=2",
      "TP=8 train --optimizer-instances 2 @T=2 @P=4",
      "train --model.@T 2 --model.@P=4 --@I 2"};
  for (const std::string_view pattern : texts) {
    const std::string text =
        absl::StrReplaceAll(pattern, {{"@T", "tensor_model_parallel_size"},
                                      {"@P", "pipeline_model_parallel_size"},
                                      {"@I", "num_distributed_optimizer_instances"}});
    EXPECT_EQ(MeaningOn16(ParseConfig(text)), clean) << text;
  }
}

TEST(Config, OneOfSeveralSectionsMustBeChosen) {
  constexpr std::string_view kText = R"(actor:
  megatron: {tensor_model_parallel_size: 2}
  ddp: {num_distributed_optimizer_instances: 2}
critic:
  megatron: {tensor_model_parallel_size: 4}
ref:
  megatron: {tensor_model_parallel_size: "${actor.megatron.tensor_model_parallel_size}"}
mine: {tp: 8, cpu_twin: true}
)";
  EXPECT_TRUE(Fails(ParseConfig(kText), {"3 sections", "\"actor.megatron\" (line 2)",
                                         "\"critic.megatron\" (line 5)", "--section"}));
  EXPECT_EQ(MeaningOn16(ParseConfig(kText, "actor.megatron")),
            MeaningOn16(LayoutConfig{.tp = 2, .optimizer_instances = 2}));
  EXPECT_EQ(MeaningOn16(ParseConfig(kText, "critic")), MeaningOn16(LayoutConfig{.tp = 4}));
  EXPECT_TRUE(Fails(ParseConfig(kText, "megatron"), {"any of several"}));
  EXPECT_TRUE(Fails(ParseConfig(kText, "reward"), {"holds no layout", "actor.megatron"}));
  EXPECT_TRUE(Fails(ParseConfig(kText, "ref"), {"line 7", "not expanded"}));
  EXPECT_TRUE(Fails(ParseConfig(kText, "mine"), {"line 8", "did you mean cpu_twins?"}));
}

TEST(Config, NeverPlansFromWhatItHasNotRead) {
  const auto says = [](std::string_view pattern, std::initializer_list<std::string_view> parts) {
    return Fails(ParseConfig(absl::StrReplaceAll(pattern, {{"@T", "tensor_model_parallel_size"}})),
                 parts);
  };
  EXPECT_TRUE(says("defaults: base.yaml\nm: {@T: 2}", {"line 1", "may set pp, cp, ep, etp"}));
  EXPECT_TRUE(says("defaults: [model: big]\nlr: 1", {"no layout", "\"defaults\""}));
  EXPECT_TRUE(says("train --config-name big m.@T=2", {"--config-name", "--pp=1"}));
  EXPECT_TRUE(says("python train.py run.yaml --tp 2", {"run.yaml", "not read"}));
  EXPECT_TRUE(says("train --tp 2 --yaml-cfg run.yaml", {"give that file"}));
  EXPECT_TRUE(says("train --bf16 $MORE", {"$MORE", "not read"}));
  EXPECT_TRUE(says("train --tp 2 --lr 1 $MORE", {"$MORE", "not expanded"}));
  EXPECT_TRUE(says("train --recipe big", {"--recipe", "not read"}));
  EXPECT_TRUE(says("train data.path=x", {"data.path", "not read"}));
  EXPECT_TRUE(says("serve --tensor-parallel-size 4", {"no layout", "not Megatron's name"}));
  EXPECT_TRUE(says("convert.py --tp 2\ntrain.py --pp 2", {"line 2", "another command"}));
  EXPECT_TRUE(says("m: {@T: 2, pipeline_parallel_size: 2}", {"pipeline_model_parallel_size?"}));
  EXPECT_TRUE(says("m: {@T: 2, context_paralel_size: 2}", {"context_parallel_size?"}));
  EXPECT_TRUE(says("m: {@T: 2}\nm: {lr: 1}", {"line 2", "duplicate"}));
  EXPECT_TRUE(says("m: {@T: 2, @T: 4}", {"duplicate"}));
  EXPECT_TRUE(says("@T: 2\nsomething: 1", {"line 2", "unknown key"}));
  EXPECT_TRUE(says("job: {run: train --@T 2}", {"job.run", "inside a text"}));
  EXPECT_TRUE(says("sizes: {tp: 2}", {"\"sizes\" (line 1)", "--section"}));
  EXPECT_TRUE(says("data: {path: x}", {"no layout is found"}));
  EXPECT_OK(ParseConfig("train --config big --tp 2 --pp 1 --cp 1 --ep 1 --etp 2"));
}

TEST(Config, NamesAFileThatIsSomethingElse) {
  for (const char* script : {"#!/bin/bash\necho hello\ntrain --tp 2", "TP=2\ntrain --tp $TP",
                             "args=(--tp 2)\ntrain \"${args[@]}\"",
                             "train --tp 2 \\\n --bf16\nif true; then train --pp 2; fi"}) {
    EXPECT_TRUE(Fails(ParseConfig(script), {"shell script", "give the command"})) << script;
  }
  EXPECT_TRUE(Fails(ParseConfig("import torch\ntp = 2"), {"line 1", "Python"}));
  EXPECT_TRUE(Fails(ParseConfig("[parallelism]\ntensor_parallel_degree = 2"), {"line 2", "TOML"}));
  EXPECT_TRUE(Fails(ParseConfig("dp: {max_ctas: 6}"), {"nccl_communicator_config_path"}));
}

TEST(Config, KeepsNamesInAnyEncoding) {
  const std::string text = "\xFF\xFE" + Widened("group_options: {tp: {name: A", 2, false) +
                           std::string("\xE9\x00\x3D\xD8\x00\xDE", 6) + Widened("}}", 2, false);
  ASSERT_OK_AND_ASSIGN(LayoutConfig config, ParseConfig(text));
  EXPECT_EQ(config.group_options["tp"].name, "A\u00e9\U0001F600");
}

TEST(Config, ErrorsNameTheLineAndTheCause) {
  const auto says = [](std::string_view text, std::initializer_list<std::string_view> parts) {
    return Fails(ParseConfig(text), parts);
  };
  EXPECT_TRUE(says("tp: 2\nwrold: 8", {"line 2", "\"wrold\"", "did you mean world?"}));
  EXPECT_TRUE(says("--tensor-model-paralel-size 2", {"did you mean tensor_model_parallel_size?"}));
  EXPECT_TRUE(says("tp: 2\npp: 1\nTP: 2", {"line 3", "duplicate", "line 1"}));
  EXPECT_TRUE(says("{\n\"tp\": 2,\n\n\"tp\": 4\n}", {"line 4", "duplicate", "line 2"}));
  EXPECT_TRUE(says("--tp 2 \\\n--tensor-model-parallel-size 4", {"line 2", "as tp on line 1"}));
  EXPECT_TRUE(says("group_options:\n  tp:\n    max_cta: 1", {"line 3", "did you mean max_ctas?"}));
  EXPECT_TRUE(says("group_options:\n  tpp: {}", {"line 2", "did you mean \"tp\"?"}));
  EXPECT_TRUE(says("group_options:\n  tp: {max_ctas: 0}", {"line 2", "max_ctas is 0"}));
  EXPECT_TRUE(says("group_options:\n\ttp: 2", {"line 2", "tab"}));
  EXPECT_TRUE(says("pp: 1\ntp: 2.5", {"line 2", "tp", "whole number"}));
  EXPECT_TRUE(says("DP: 4", {"what the other sizes leave"}));
  EXPECT_TRUE(says("tp:", {"no value"}));
  EXPECT_TRUE(says("tp: true", {"whole number"}));
  EXPECT_TRUE(says("--tp --pp 2", {"tp", "no value"}));
  EXPECT_TRUE(says("--tp $TP", {"variables are not expanded"}));
  EXPECT_TRUE(says("--order 'tp", {"never closed"}));
  EXPECT_TRUE(says("tp: 4294967298", {"limit"}));
  EXPECT_TRUE(says("hybrid_cp: maybe", {"true or false"}));
  EXPECT_TRUE(says("{\"tp\": 2,\n\"pp\": ", {"line 2", "not valid JSON"}));
  EXPECT_TRUE(says("tp: [2", {"not valid YAML"}));
  EXPECT_TRUE(says(",", {"not valid YAML"}));
  EXPECT_TRUE(says("tp: 2\n---\npp: 2", {"line 3", "second document"}));
  EXPECT_TRUE(says("# Nothing\n", {"empty"}));
  EXPECT_TRUE(says("```yaml\ntp: 2\n```", {"Markdown"}));
  EXPECT_TRUE(says("--bf16\n\u2014tp 2", {"line 2", "two hyphens"}));
  EXPECT_TRUE(says("tp=2", {"\"tp=2\"", "tp: 2"}));
  EXPECT_TRUE(says("\xFF\xFEt", {"UTF-16"}));
  EXPECT_TRUE(says("pipeline_model_parallel_comm_backend: ucc", {"ucc", "nccl"}));
  EXPECT_TRUE(Fails(LoadConfig("no/such.yaml"), {"no/such.yaml", "No such file"}));
}

TEST(Config, RefusesWhatExceedsTheLimits) {
  EXPECT_OK(ParseConfig("tp: 2" + std::string((1 << 20) - 5, '\n')));
  EXPECT_TRUE(Fails(LoadConfig("/dev/zero"), {"limit of 1 MiB"}));
  for (const std::string& deep :
       {Repeated("[", 500000), "a: " + Repeated("{a: ", 200000), Repeated("- ", 100),
        "a: " + Repeated("[", 40) + Repeated("]", 40)}) {
    EXPECT_TRUE(Fails(ParseConfig(deep), {"limit of 32 levels"}));
  }
  std::string laughs = "a0: &a0 [x, x, x, x]\n";
  for (int i = 1; i < 20; ++i) {
    absl::StrAppend(&laughs, "a", i, ": &a", i, " [", Repeated(absl::StrCat("*a", i - 1, ","), 9),
                    "]\n");
  }
  EXPECT_TRUE(Fails(ParseConfig(laughs), {"limit of 50000 values"}));
  EXPECT_TRUE(Fails(ParseConfig("a: [&x 1" + Repeated(", *x", 1001) + "]"), {"1000 YAML aliases"}));
  EXPECT_TRUE(Fails(ParseConfig("a: &x [*x]"), {"inside its own anchor"}));
}

TEST(Config, ReadsMegatronsDerivedSettings) {
  ASSERT_OK_AND_ASSIGN(
      LayoutConfig config,
      ParseMegatronFlags({"pretrain_gpt.py", "--tensor-parallel-num-weight-shards", "8", "--tp=2",
                          "--num-virtual-stages-per-pipeline-rank", "1", "--use-sharp"}));
  EXPECT_EQ(config.gtp, 4);
  EXPECT_EQ(config.vpp, std::nullopt);
  EXPECT_TRUE(config.group_options["dp-cp"].sharp);
  const std::string replicas = "sharp_enabled_group: dp_replica\n";
  EXPECT_TRUE(Fails(ParseConfig(replicas), {"without use_sharp"}));
  EXPECT_TRUE(Fails(ParseConfig(replicas + "use_sharp: true"), {"optimizer_instances is 1"}));
  EXPECT_TRUE(Fails(ParseConfig("sharp_enabled_group: tp"), {"dp or dp_replica"}));
  ASSERT_OK_AND_ASSIGN(config, ParseConfig(replicas + "use_sharp: true\noptimizer_instances: 2"));
  EXPECT_EQ(config.group_options,
            (std::map<std::string, GroupOptions>{{"expert-dp-inter", {.sharp = true}}}));
}

TEST(Config, ReadsMegatronsNcclFileUnchanged) {
  const std::string path = Write("nccl.yaml", R"(defaults: &defaults
  min_ctas: 2
  max_ctas: 16
tp:
  <<: *defaults
  max_ctas: 8
  is_high_priority_stream: false
  sharp: true
dp_cp: {net_name: socket, cga_cluster_size: 2}
unheard_of: 7
)");
  std::map<std::string, GroupOptions> expected = {
      {"tp", {.min_ctas = 2, .max_ctas = 8}},
      {"dp_cp", {.cga_cluster_size = 2, .net_name = "Socket"}}};
  EXPECT_EQ(LoadNcclOptions(path).value(), expected);
  expected["tp"] = {.min_ctas = 4, .max_ctas = 8, .high_priority_stream = true};
  ASSERT_OK_AND_ASSIGN(const LayoutConfig config,
                       LoadConfig(Write("layout.yaml",
                                        "nccl_communicator_config_path: nccl.yaml\n"
                                        "high_priority_stream_groups: [tp]\n"
                                        "group_options: {tp: {min_ctas: 4}}")));
  EXPECT_EQ(config.group_options, expected);
  EXPECT_TRUE(Fails(LoadNcclOptions(Write("empty.yaml", "")), {"empty.yaml", "is empty"}));
  EXPECT_TRUE(Fails(LoadNcclOptions(Write("bad.yaml", "\npp: {net_name: eth}")),
                    {"bad.yaml", "line 2", "IB or Socket"}));
}

// COHORT_FUZZ_ROUNDS makes it longer.
TEST(Config, MutatedFilesGiveALayoutOrAnError) {
  const char* asked = std::getenv("COHORT_FUZZ_ROUNDS");
  const long rounds = asked != nullptr ? std::strtol(asked, nullptr, 10) : 3000;
  const std::string seeds[] = {std::string(kJson),
                               std::string(kYaml),
                               std::string(kFlags),
                               "\xFF\xFE" + Widened(kYaml, 2, false),
                               Widened(kFlags, 4, true),
                               "world: 8\nmesh: {a: 2, b: -1}\ngroups: [a+b]\nlanes: {a: b}\n",
                               "a: {b.tensor_model_parallel_size: 2, c: [x]}\nworld_size: 8\n",
                               "run.py --world 8 +a.context_parallel_size=2 b.c=$D"};
  const std::string_view pieces[] = {
      "[",     "]",  "{", "}",   ",",  ": ",    "? ",         "- ",   "\n",   "\"",
      "'",     "\\", "#", "&a ", "*a", "*fast", "<<: ",       "!!",   "|",    "%",
      "---\n", "--", "=", "/*",  "-",  "0",     "2147483647", "1e99", "\xD8", "\npp: 2\n"};
  std::mt19937 random(4);
  long accepted = 0;
  for (long round = 0; round < rounds; ++round) {
    std::string text = seeds[random() % std::size(seeds)];
    for (unsigned edits = 1 + random() % 4; edits > 0 && !text.empty(); --edits) {
      const size_t at = random() % text.size();
      switch (random() % 8) {
        case 0:
          text[at] = static_cast<char>(random());
          break;
        case 1:
          text.erase(at, random() % 12);
          break;
        case 2:
          text.resize(at);
          break;
        case 3:
          text.insert(random() % text.size(), text.substr(at, random() % 40));
          break;
        default:
          text.insert(at, pieces[random() % std::size(pieces)]);
      }
    }
    const absl::StatusOr<LayoutConfig> config = ParseConfig(text);
    const absl::StatusOr<Layout> layout = config.ok() ? Layout::Create(*config) : config.status();
    if (layout.ok()) {
      ++accepted;
      ASSERT_FALSE(MakePlan(*layout, layout->ranks()[0], Sharing::kLanes).groups.empty());
    } else {
      ASSERT_TRUE(absl::IsInvalidArgument(layout.status()) &&
                  layout.status().message().find("; ") != std::string::npos)
          << layout.status() << " for " << absl::CHexEscape(text);
    }
  }
  EXPECT_GT(accepted, rounds / 100);
  EXPECT_LT(accepted, rounds / 2);
}

}  // namespace
}  // namespace cohort
