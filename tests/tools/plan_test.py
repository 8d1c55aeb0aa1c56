"""cohort-plan's command line."""

import html.parser
import itertools
import json
import os
import pathlib
import re
import subprocess

import pytest

from tests.tools.pipes import run_unread

PLAN = "tools/cohort-plan"
RECORDED = [
    json.loads(line)
    for line in pathlib.Path("tests/topology/layouts.jsonl").read_text().splitlines()
]


def plan(*flags, config=None):
    return subprocess.run(
        [PLAN, *map(str, flags), *(["--config=-"] if config else [])],
        input=json.dumps(config),
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )


def forecast(*flags, config=None):
    result = plan("--report=-", *flags, config=config)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)
        self.data = json.loads(next(text for text in self.texts if text.startswith('{"offset"')))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        assert not {"src", "href"} & dict(attrs).keys()

    def handle_data(self, data):
        self.texts.append(data)


def test_all_recorded_layouts_are_there():
    assert len(RECORDED) == 62


@pytest.mark.parametrize("case", RECORDED)
def test_matches_megatron(case):
    result = plan("--json", config=case["config"])
    if "groups" in case:
        assert (result.returncode, result.stderr) == (0, "")
        printed = json.loads(result.stdout)
        assert printed == {"groups": case["groups"]}
        assert list(printed["groups"]) == list(case["groups"])
        return
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("cohort-plan: " + case["rejected"].split(":")[0] + ": ")
    suggestions = re.findall(r"^  (--.*)", result.stderr, re.MULTILINE)
    assert suggestions
    for flags in suggestions:
        assert plan("--json", *flags.split(), config=case["config"]).returncode == 0, flags


def test_suggestions_keep_the_job_size_first_and_fit_the_nodes():
    assert plan("--world=8", "--tp=3").stderr.splitlines()[2] == "  --tp=4"
    assert "--world=9" in plan("--world=8", "--tp=3").stderr
    assert "--world=9" not in plan("--nodes=1", "--tp=3").stderr


def test_flags_override_the_file_under_any_name():
    flags = ["--tensor-model-parallel-size", 4, "--context_parallel_size=4", "--cpu_twins"]
    flags += ["--hierarchical-context-parallel-sizes", 2, 2]
    assert (
        plan("--json", *flags, config={"world": 16, "tp": 2}).stdout
        == plan("--json", config={"world": 16, "tp": 4, "cp": 4, "hierarchical_cp": [2, 2]}).stdout
        != ""
    )


def test_a_warm_child_takes_slots_only_where_it_lacks_some_of_its_parents_members():
    flags = "--world=4", "--tp=2", "--pp=2", "--etp=1"
    # Three lanes get a parent. Only tp-pp has all four ranks, and uses its parent's.
    assert forecast(*flags, "--warm")["slots"] == forecast(*flags)["slots"] + 3 * 2 - 2
    assert forecast("--world=4", "--tp=4", "--warm")["slots"] == 2 * 2
    assert (
        forecast(*flags, "--warm", "--sharing=none")["slots"]
        == forecast(*flags, "--sharing=none")["slots"]
    )


def test_forecasts_sharing_crossing_slots_and_memory():
    report = forecast("--nodes=2", "--tp=8", "--rank=9")
    kinds = {kind["kind"]: kind for kind in report["kinds"]}
    assert (kinds["tp"]["crossing_nodes"], kinds["dp"]["crossing_nodes"]) == (0, 8)
    assert kinds["dp"]["communicators"] == ["dp-cp"]
    view = {group["kind"]: group for group in report["rank_groups"]}
    assert (view["dp"]["members"], view["dp"]["place"]) == ([1, 9], 1)
    # tp-pp, tp-dp-cp and etp-ep have 8 GPUs of a node; dp-cp has one.
    assert (report["communicators"], report["slots"], report["warnings"]) == (4, 6, [])
    assert report["gpu_memory_mib"] == 16 + 3 * (518 + 258)
    assert forecast("--nodes=2", "--tp=8", "--nccl_version=2.32")["slots"] == 3
    assert forecast("--nodes=2", "--tp=8", "--nvls_slots=0")["gpu_memory_mib"] == 16 + 3 * 518
    # Four members never bind NVLS's data buffer.
    assert forecast("--world=4", "--tp=2", "--pp=2", "--etp=1")["gpu_memory_mib"] == 5 * (518 + 2)
    rack = forecast("--nodes=9", "--tp=2", "--pp=4", "--ep=2", "--etp=1", "--gpus_per_domain=72")
    assert rack["slots"] > 128 and rack["warnings"] == []
    assert forecast("--nodes=2", "--tp=16", "--gpus_per_domain=72")["warnings"] == []


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--nodes=2 --tp=16", "1 of 1 tp groups cross nodes"),
        ("--nodes=2 --tp=2 --order=dp-tp", "earlier in the order"),
        ("--world=12", "last node uses 4 of its 8"),
        ("--nodes=2 --tp=8 --nvls_slots=4", "need 6 multicast slots"),
        ("--nodes=2 --tp=8 --nvls_slots=4 --nccl_version=2.29.7", "tp-pp would go without NVLS"),
        ("--nodes=1 --memory_budget=100", "budget is 100 MiB"),
        ("--nodes=1 --sharing=all", "cannot overlap"),
    ],
)
def test_warns(flags, warning):
    result = plan(*flags.split())
    assert result.returncode == 0
    assert warning in " ".join(result.stdout.split())
    strict = plan("--strict", "--json", *flags.split())
    assert strict.returncode == 2
    assert warning in strict.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp=2", "--nodes"),
        ("--world=16 --nodes=1", "does not fit"),
        ("--world=8 --rank=8", "0-7"),
        ("--world=8 --tp=two", "whole number"),
        ("--world=8 --dp=4", "what the other sizes leave"),
        ("--world=8 --num-layers 32", "whole training command in --config"),
        ("--world=8 --shareing=all", "did you mean --sharing?"),
        ("--world=8 --nccl_version=new", "2.28.9"),
        ("--world=8 --nccl_version=2.26", "2.27.3 or later"),
        ("--nodes=2097152 --gpus_per_node=1024", "world-limit"),
        ("--world=8 --json --report=-", "standard output"),
        ("--world=8 --report=same --html=same", "--report and --html"),
        ("--world=8 --config=same --html=same", "would replace the input"),
        ("--world=8 --config=absent.yaml", "absent.yaml"),
        ("--world=8 --html=absent/plan.html", "make its folder"),
        ("--world=8 --report=tools", "directory"),
    ],
)
def test_bad_usage_fails_before_any_output(flags, message):
    result = plan(*flags.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_says_what_it_ignored(tmp_path):
    (tmp_path / "nccl.yaml").write_text("tp: {max_cta: 4}\n")
    (tmp_path / "args").write_text(
        "train.py --seq-length 8 --nccl-communicator-config-path nccl.yaml"
        + " --other" * 20
        + " --tensor-parallel-size 2"
    )
    result = plan("--world=2", "--json", "--config", tmp_path / "args")
    assert list(json.loads(result.stdout)) == ["groups"]
    assert "does not use: --tensor-parallel-size --seq-length" in result.stderr
    assert "did you mean max_ctas?" in result.stderr


def test_a_mesh_gives_each_kind_under_its_name():
    result = plan("--json", "--mesh=replica:2,shard:2,tensor:2", "--groups=replica+tensor")
    assert list(json.loads(result.stdout)["groups"].items()) == [
        ("replica", [[0, 4], [1, 5], [2, 6], [3, 7]]),
        ("shard", [[0, 2], [1, 3], [4, 6], [5, 7]]),
        ("tensor", [[0, 1], [2, 3], [4, 5], [6, 7]]),
        ("replica+tensor", [[0, 1, 4, 5], [2, 3, 6, 7]]),
    ]
    flags = ["--nodes=3", "--mesh=row:-1,col:6"]
    text = " ".join(plan(*flags, "--rank=9").stdout.split())
    assert "mesh row 4, col 6;" in text and "GPU 1; row 1, col 3)" in text
    assert "2 of 4 col groups cross nodes" in text
    report = forecast(*flags, config={"lanes": {"row": "slow"}})
    assert report["mesh"] == [{"name": "row", "size": 4}, {"name": "col", "size": 6}]
    assert [kind["lane"] for kind in report["kinds"]] == ["slow", "col"]
    page = Page(plan("--html=-", "--gpus_per_domain=24", *flags).stdout)
    assert (page.data["mesh"], page.data["domain"]) == (report["mesh"], 24)


def test_says_where_it_found_the_layout_and_what_it_has_not_read():
    config = {role: {"context_parallel_size": 2} for role in ("actor", "critic")}
    assert "--section" in plan("--world=8", config=config).stderr
    result = plan("--world=8", "--section=critic", config=config)
    assert "cp 2, dp 4" in result.stdout
    assert 'found in "critic": context_parallel_size (line 1)' in result.stderr
    assert "does not set tp, pp, ep, etp" in result.stderr
    config["defaults"] = "base.yaml"
    flags = ["--world=8", "--section=critic", "--tp=1", "--pp=1", "--ep=1"]
    assert "may set etp;" in plan(*flags, config=config).stderr
    assert plan(*flags, "--etp=1", config=config).returncode == 0


def test_reports_replace_files_whole(tmp_path):
    target, link = tmp_path / "report.json", tmp_path / "link"
    target.write_text("old")
    target.chmod(0o600)
    link.symlink_to(target.name)
    with target.open() as reader:
        assert plan("--world=2", "--report", link).returncode == 0
        assert reader.read() == "old"
    assert json.loads(target.read_text())["format_version"] == 1
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert sorted(os.listdir(tmp_path)) == ["link", "report.json"]


def test_a_descriptor_is_written_and_its_file_kept(tmp_path):
    assert json.loads(plan("--world=2", "--report=/dev/stdout").stdout)["ranks"] == 2
    log = tmp_path / "log"
    log.write_text("earlier\n")
    with log.open("a") as file:
        subprocess.run([PLAN, "--world=2", "--report=/dev/stderr"], stderr=file, check=True)
    assert log.read_text().startswith("earlier\n{")


def test_files_are_written_although_nobody_reads_the_output(tmp_path):
    run_unread(PLAN, "--world=2", f"--html={tmp_path}/plan.html")
    assert (tmp_path / "plan.html").exists()


def test_a_name_stays_text():
    name = "</script><b>@DATA@"
    config = {"world": 4, "tp": 2, "group_options": {"tp": {"name": name}}}
    assert name in plan(config=config).stdout
    assert name in [kind["name"] for kind in forecast(config=config)["kinds"]]
    page = Page(plan("--html=-", config=config).stdout)
    assert (page.tags.count("script"), page.tags.count("b")) == (2, 0)
    assert f"tp ({name})" in page.texts
    assert f"tp ({name})" in [kind["name"] for kind in page.data["kinds"]]


def test_the_page_holds_every_group_of_16384_ranks():
    flags = ["--nodes=2048", "--tp=8", "--pp=16", "--ep=8", "--etp=1"]
    text = plan("--html=-", *flags).stdout
    assert len(text) < 1 << 20
    groups = json.loads(plan("--json", *flags).stdout)["groups"]
    kinds = Page(text).data["kinds"]
    assert [kind["id"] for kind in kinds] == list(groups)
    for kind in kinds:
        runs = zip(kind["first"][::2], kind["first"][1::2], strict=True)
        firsts = itertools.accumulate(step for step, count in runs for _ in range(count))
        expected = {rank: group[0] for group in groups[kind["id"]] for rank in group}
        assert list(firsts) == [expected.get(rank, -1) for rank in range(16384)]


def test_help_examples_run_and_nothing_heavy_is_linked(tmp_path):
    (tmp_path / "layout.yaml").write_text("tp: 8\n")
    examples = re.findall(r"^  (.*cohort-plan --.*)", plan("--help").stdout, re.MULTILINE)
    assert len(examples) == 4
    env = {**os.environ, "PATH": os.path.abspath("tools") + os.pathsep + os.environ["PATH"]}
    for example in examples:
        subprocess.run(example, shell=True, cwd=tmp_path, env=env, check=True, capture_output=True)
    assert re.fullmatch(r"cohort-plan \d+\.\d+\.\d+\n", plan("--version").stdout)
    assert not re.search(rb"lib(mpi|cuda|nccl)\.so", pathlib.Path(PLAN).read_bytes())
