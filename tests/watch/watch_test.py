"""cohort-watch as a user runs it, on the simulator."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import xml.etree.ElementTree as ET

import pytest

from tests.support.launch import launch

WATCH = "tools/cohort-watch"
LIBRARY = "tools/libcohort-watch.so"
GROUPS = "tests/watch/groups"
MPIRUN = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", "2"]


@pytest.fixture
def watch(tmp_path):
    """Watches the actions of groups.cc, and gives the finished watcher and its JSON report."""

    def run(actions, *flags, launcher=(), env=None):
        path = tmp_path / "watch.json"
        command = [WATCH, f"--json={path}", *flags, "--", *launcher, GROUPS, *actions.split()]
        result = launch("sim", 0, *command, env=env)
        return result, json.loads(path.read_text())

    return run


def growth(process):
    return {each["resource"]: each["amount"] for each in process["findings"]}


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


@pytest.mark.parametrize("version", ["2.27.3", "2.28.9", "2.31.2"])
def test_forgotten_groups_fail_although_all_are_freed_at_exit(watch, version):
    result, report = watch(
        "world 8xworld,self,self", launcher=MPIRUN, env={"SIM_NCCL_VERSION": version}
    )
    assert (result.returncode, report["verdict"], report["format_version"]) == (1, "leak", 1)
    assert [process["rank"] for process in report["processes"]] == [0, 1]
    assert "LEAK on rank 1: communicators: steady growth of 3 each cycle" in result.stderr
    for process in report["processes"]:
        assert process["communicators_made"] == process["communicators_destroyed"] == 25
        communicators = process["resources"]["communicators"]
        assert (communicators["peak"], communicators["at_exit"]) == (25, 0)
        assert max(communicators["timeline"]) == 25
        assert growth(process)["driver_memory_bytes"] > 0
        if version != "2.27.3":  # It uses NVLS from three GPUs on.
            assert growth(process)["multicast_objects"] == pytest.approx(1, abs=0.2)


def test_destroyed_groups_pass_with_a_watcher_inside_mpirun(tmp_path):
    actions = ["world", "14xworld,self,destroy,destroy"]
    flags = [f"--json={tmp_path}/watch.json", "--strict"]
    result = launch("sim", 2, WATCH, *flags, GROUPS, *actions)
    assert result.returncode == 0, result.stderr
    for rank in range(2):
        report = json.loads((tmp_path / f"watch.rank{rank}.json").read_text())
        (process,) = report["processes"]
        assert (report["verdict"], process["rank"]) == ("clean", rank)
        assert process["judged_over"] == "14 cycles"
        assert process["bindings_made"] >= 15
        assert process["resources"]["multicast_bindings"]["at_exit"] == 0


@pytest.mark.parametrize(
    ("actions", "flags"),
    [
        ("15xself,allocate", []),
        ("40xself", ["--startup=40"]),
        ("20xself 50xwork", ["--steady=200ms"]),
        ("40xself 40xdestroy 40xself 40xdestroy 40xself", []),
        ("self 20xallocate,work,free", ["--steady=200ms"]),
        ("5xallocate,self,destroy 20xself,destroy", []),
    ],
)
def test_start_ups_and_plateaus_pass(watch, actions, flags):
    result, report = watch(actions, *flags)
    assert (result.returncode, report["verdict"]) == (0, "clean"), result.stderr


@pytest.mark.parametrize(
    ("actions", "flags", "resource", "amount"),
    [
        ("20xself", [], "communicators", 1),
        ("8xself", ["--startup=1"], "communicators", 1),
        ("self 8xself,self,destroy", [], "communicators", 1),
        ("14xself,allocate,destroy", [], "driver_memory_bytes", 2 << 20),
        ("30xmulticast", [], "multicast_objects", 1),
        ("40xallocate,work", ["--steady=200ms"], "driver_memory_bytes", None),
    ],
)
def test_growth_is_named(watch, actions, flags, resource, amount):
    result, report = watch(actions, *flags)
    assert result.returncode == 1, result.stderr
    found = growth(report["processes"][0])[resource]
    assert amount is None or found == amount


def test_growth_without_a_pattern_takes_longer_to_name(watch):
    irregular = "world self 2xworld self world 2xself world self 2xworld 2xself world"
    result, report = watch(irregular, "--startup=3", launcher=MPIRUN)
    assert result.returncode == 1
    assert report["processes"][0]["findings"][0]["per"] == "communicator made"
    assert watch(irregular, "--startup=4", launcher=MPIRUN)[0].returncode == 0


def test_a_run_that_proves_little_says_so(watch):
    one_of_four = ["env", "RANK=2", "WORLD_SIZE=4"]
    result, report = watch("self", launcher=one_of_four)
    assert (result.returncode, report["processes"][0]["judged_over"]) == (0, None)
    for words in ("only 1 of 4 ranks", "NVLS not exercised", "clean, but too brief"):
        assert words in result.stderr
    result, report = watch("self", "--strict", launcher=one_of_four)
    assert (result.returncode, report["verdict"], len(report["unchecked"])) == (3, "failed", 2)


def test_limits_hold_for_the_peak_and_reach_junit(watch, tmp_path):
    actions = "3xself 3xdestroy 512xallocate,free"
    assert watch(actions, "--max_communicators=3", "--max_driver_memory=1.5GiB")[0].returncode == 0
    junit = tmp_path / "watch.xml"
    limits = ["--max_communicators=2", "--max_driver_memory=1M"]
    result, report = watch(actions, *limits, f"--junit={junit}")
    assert result.returncode == 1
    assert [each["kind"] for each in report["processes"][0]["findings"]] == ["limit", "limit"]
    failures = [each.get("message") for each in ET.parse(junit).iter("failure")]
    assert failures[0] == "communicators: a peak of 3 is over the limit of 2"
    assert ET.parse(junit).find("testsuite").get("failures") == "2"


@pytest.mark.parametrize(("ending", "status"), [("kill", 128 + signal.SIGKILL), ("quit", 0)])
def test_the_record_survives_a_fork_and_a_sudden_end(watch, ending, status):
    result, report = watch(f"self fork self allocate {ending}")
    assert result.returncode == report["program_status"] == status
    (process,) = report["processes"]
    assert process["resources"]["communicators"]["at_exit"] == 2
    assert process["resources"]["driver_memory_bytes"]["at_exit"] >= 2 << 20


@pytest.mark.parametrize(
    ("flags", "env"), [([], {"COHORT_CUPTI": "/no/such/libcupti.so"}), (["--no_driver"], {})]
)
def test_without_cupti_the_driver_is_unavailable_and_communicators_still_count(watch, flags, env):
    result, report = watch("20xself", *flags, env=env)
    (process,) = report["processes"]
    assert (result.returncode, growth(process)) == (1, {"communicators": 1})
    assert process["resources"]["multicast_objects"]["peak"] is None
    assert "the driver's counts are unavailable" in result.stderr
    result, _ = watch("self", *flags, "--max_multicast_objects=5", env=env)
    assert result.returncode == 3
    assert "limit on multicast objects was not checked" in result.stderr


def test_a_leak_that_starts_late_or_strikes_seldom_is_named(watch):
    assert watch("30xself,destroy 5xself,self,destroy")[0].returncode == 1
    seldom = "4x" + "self,destroy," * 9 + "self"
    assert watch(seldom)[0].returncode == 1


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("true", "a limit needs a program"),
        (f"{GROUPS} allocate", "none was seen"),
        (f"RANK=0 WORLD_SIZE=2 {GROUPS} self", "only 1 of 2 ranks"),
        (f"{GROUPS} self; {GROUPS} self starve", "events were lost"),
        (f'{GROUPS} self; rm -r "$COHORT_WATCH_FOLDER"/.[a-z]*', "events were lost"),
        (f"{GROUPS} self; setsid {GROUPS} 300xwork 9xself >&- 2>&- &", "outlived the program"),
    ],
    ids=["nothing", "no-nccl", "rank", "descriptors", "emptied", "orphan"],
)
def test_a_limit_that_could_not_be_checked_fails(script, words):
    result = launch("sim", 0, WATCH, "--max_communicators=3", "bash", "-c", script)
    assert result.returncode == 3, result.stderr
    assert words in result.stderr


def test_a_limit_holds_for_an_orphan_that_ends_soon_and_for_one_machine_of_torchruns():
    for script, status in [
        (f"(sleep 0.2; {GROUPS} 4xself) &", 1),
        (f"RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 {GROUPS} self", 0),
    ]:
        result = launch("sim", 0, WATCH, "--max_communicators=3", "bash", "-c", script)
        assert result.returncode == status, result.stderr


def test_a_child_that_the_shell_left_to_the_watcher_is_no_orphan():
    script = f"exec {WATCH} --max_communicators=3 {GROUPS} self 2> >(cat)"
    assert launch("sim", 0, "bash", "-c", script).returncode == 0


def test_either_way_in_is_enough_when_another_tool_has_the_other(watch):
    result, report = watch("self allocate", env={"NCCL_PROFILER_PLUGIN": "/no/theirs.so"})
    (process,) = report["processes"]
    assert process["communicators_made"] is None
    assert process["resources"]["driver_memory_bytes"]["peak"] >= 2 << 20
    assert "NCCL_PROFILER_PLUGIN is already set" in result.stderr
    _, report = watch("self allocate", env={"CUDA_INJECTION64_PATH": "/no/theirs.so"})
    (process,) = report["processes"]
    assert process["communicators_made"] == 1
    assert process["resources"]["driver_memory_bytes"]["peak"] >= 2 << 20


def test_input_output_and_status_pass_through_and_nothing_is_left(tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    script = "cat; echo '<\"&oops' >&2; exit 7"
    reports = [f"--json={tmp_path}/a.json", f"--junit={tmp_path}/a.xml"]
    env = {**os.environ, "TMPDIR": str(scratch)}
    result = run(WATCH, *reports, "sh", "-c", script, input="data", env=env)
    assert (result.returncode, result.stdout) == (7, "data")
    assert result.stderr.startswith('<"&oops\n')
    assert json.loads((tmp_path / "a.json").read_text())["command"] == ["sh", "-c", script]
    assert ET.parse(tmp_path / "a.xml").find("testsuite").get("errors") == "1"
    assert not list(scratch.iterdir())


def test_it_says_when_it_saw_nothing():
    result = run(WATCH, "--quiet", "true")
    assert result.returncode == 0
    assert "saw nothing" in result.stderr
    assert run(WATCH, "--strict", "true").returncode == 3


@pytest.mark.parametrize(("trap", "status"), [("trap 'exit 42' TERM", 42), (":", -signal.SIGTERM)])
def test_signals_pass_through(trap, status):
    script = f"{trap}; echo ready; read line"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([WATCH, "bash", "-c", script], **pipes) as watcher:
        assert watcher.stdout.readline() == b"ready\n"
        watcher.terminate()
        assert watcher.wait(timeout=30) == status


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 2, "give a command"),
        (["--max_driver_memory=lots", "true"], 2, "a size such as"),
        (["--max_communicators=1.5", "true"], 2, "a whole number"),
        (["--json=/no/such/folder/a.json", "true"], 2, "/no/such/folder"),
        (["--json=same", "--junit=same", "true"], 2, "--json and --junit"),
        (["/no/such/program"], 127, "cannot run /no/such/program"),
    ],
)
def test_bad_usage(arguments, status, words):
    result = run(WATCH, *arguments)
    assert result.returncode == status
    assert words in result.stderr


def test_ranks_keep_their_reports_apart_in_shared_memory_too():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        env = {**os.environ, "RANK": "1", "WORLD_SIZE": "2"}
        result = run(WATCH, f"--json={folder}/watch.json", "--junit=/dev/stdout", "true", env=env)
        assert os.listdir(folder) == ["watch.rank1.json"]
        assert result.stdout.startswith("<?xml")


def test_an_installed_copy_finds_its_library(tmp_path):
    for folder in ("bin", "lib"):
        (tmp_path / folder).mkdir()
    installed = shutil.copy(WATCH, tmp_path / "bin")
    assert "cannot find libcohort-watch.so" in run(installed, "true").stderr
    library = shutil.copy(LIBRARY, tmp_path / "lib")
    assert os.path.samefile(run(installed, "printenv", "NCCL_PROFILER_PLUGIN").stdout[:-1], library)


def test_the_library_shows_only_its_entry_points_and_needs_no_cxx_library():
    symbols = run("nm", "--dynamic", "--defined-only", LIBRARY).stdout.splitlines()
    versions = {f"ncclProfiler_v{version}" for version in (4, 5, 6)}
    assert {line.split()[-1] for line in symbols} == {"InitializeInjection", *versions}
    dynamic = run("readelf", "--dynamic", LIBRARY).stdout
    assert "NODELETE" in dynamic
    assert "libstdc++" not in dynamic
    assert "libabsl" not in dynamic
