"""cohort-stress as a user meets it. Clean runs and leaks of each kind are in ./run leak-check."""

import json
import os
import re
import signal
import subprocess
import time
import xml.etree.ElementTree as ElementTree
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.support.launch import command, launch
from tests.tools.pipes import run_unread

STRESS = "tools/cohort-stress"
LAUNCHER = "tools/stress/launch.sh"
QUICK_END = {"OMPI_MCA_odls_base_sigkill_timeout": "0"}
FOREVER = "--cycles=1000000"


def stress(on, ranks, *flags, env=None):
    return launch(on, ranks, STRESS, *flags, env={**QUICK_END, **(env or {})})


def fields(value, path=""):
    """The path and type of every field. What a list holds, and what a resource has, count once."""
    if isinstance(value, dict):
        found = {(f"{path}.{key}", "key") for key in value}
        for key, item in value.items():
            found |= fields(item, f"{path}.{'*' if path == '.resources' else key}")
        return found
    if isinstance(value, list):
        return {(path, "list")}.union(*(fields(item, f"{path}[]") for item in value))
    return {(path, type(value).__name__)}


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


class Job:
    """A run that goes on until something is done to one of its ranks."""

    def __init__(self, folder, *start, deadline="30s"):
        self.report_path = folder / "report.json"
        flags = [FOREVER, f"--json={self.report_path}", f"--deadline={deadline}"]
        self.process = subprocess.Popen(
            command("host", *start, STRESS, *flags),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert any(line.startswith("cycle ") for line in self.process.stdout)

    def pid(self, rank):
        for process in Path("/proc").glob("[0-9]*"):
            try:
                words = (process / "cmdline").read_text().split("\0")
                if words[0].endswith(STRESS) and f"--json={self.report_path}" in words:
                    settings = (process / "environ").read_text().split("\0")
                    if f"OMPI_COMM_WORLD_RANK={rank}" in settings:
                        return int(process.name)
            except (OSError, UnicodeError):
                continue
        raise AssertionError(f"rank {rank} is not running")

    def finish(self):
        output = self.process.communicate(timeout=60)[0]
        assert self.report_path.exists(), output
        return self.process.returncode, json.loads(self.report_path.read_text())


def test_help_and_version_need_no_mpi():
    assert "Examples:" in stress("host", 0, "--help").stdout
    assert stress("host", 0, "--version").stdout.startswith("cohort-stress ")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cycels=3"], "--cycles"),
        (["--tp=3"], "dense-size"),
        (["--world=4"], "-n 4"),
        (["--workload=graphs"], "needs a GPU"),
        (["--leak=multicast"], "host backend has none"),
        (["--leak=fd", "--cycles=3"], "give --cycles="),
        (["--json=-", "--junit=/dev/stdout"], "--json and --junit"),
        (["--config=-"], "rank 0 alone"),
        ([FOREVER, "--html=/nonexistent/page.html"], "/nonexistent/page.html"),
    ],
)
def test_bad_usage_is_said_once_before_the_run(flags, message):
    done = stress("host", 2, *flags)
    assert done.returncode == 2, done.stderr
    assert message in done.stderr
    assert done.stderr.count("cohort-stress: ") == 1
    assert "verdict" not in done.stdout


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--cycles=7", 'cycles: rank 0 has "50" and rank 2 has "7"'),
        ("--tp=3", 'tp: rank 0 has "1" and rank 2 has "3"'),
        ("--nonsense", "--nonsense"),
    ],
)
def test_ranks_that_differ_do_not_hang(flag, message):
    done = stress("host", 2, ":", "-n", 1, STRESS, flag)
    assert done.returncode == 2, done.stderr
    assert message in done.stderr


def test_every_workload_runs_on_a_mesh():
    flags = ["--mesh=row:2,col:-1", "--groups=row+col", "--workload=all", "--cycles=3"]
    result = stress("sim", 4, *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "mesh row 2, col -1" in result.stdout


def test_more_ranks_than_gpus_names_the_flag():
    one_gpu = {"SIM_GPUS": "1"}
    refused = stress("sim", 2, "--cycles=2", env=one_gpu)
    assert refused.returncode == 2
    assert "--share_gpu" in refused.stderr
    shared = stress("sim", 2, "--cycles=2", "--share_gpu", env=one_gpu)
    assert shared.returncode == 0, shared.stdout + shared.stderr
    assert "backend nccl" in shared.stdout
    assert shared.stdout.endswith("too few to judge all growth; NVLS not exercised\n")


@pytest.mark.parametrize(("on", "ranks"), [("host", 2), ("sim", 1)])
def test_require_nvls_fails_without_bindings(on, ranks):
    done = stress(on, ranks, "--require_nvls", "--cycles=3", "--nvls_kib=1024")
    assert done.returncode == 3
    assert "verdict: failed" in done.stdout
    assert "NVLS not exercised" in done.stdout


def test_reports_of_a_leak(tmp_path):
    hostile = tmp_path / "<" / "script><b>"
    hostile.mkdir(parents=True)
    flags = ["--cycles=20", "--workload=all", "--json=-", f"--trace={tmp_path}/trace.json"]
    flags += [f"--junit={hostile}/report.xml", f"--html={hostile}/report.html"]
    done = stress("host", 1, *flags, ":", "-n", 1, STRESS, *flags, "--leak=fd")
    assert done.returncode == 1, done.stderr
    assert "file descriptors: 1 more each cycle on rank 1" in done.stderr

    report = json.loads(done.stdout)
    assert [report[key] for key in ("verdict", "backend", "ranks", "cycles")] == [
        "leak",
        "host",
        2,
        20,
    ]
    assert [(leak["resource"], leak["ranks"]) for leak in report["leaks"]] == [("descriptors", [1])]
    assert "graphs" in report["workloads_skipped"]
    assert report["settings"]["html"] == f"{hostile}/report.html"
    assert report["resources"]["gpu_memory_bytes"]["state"] == "unavailable"
    first = json.loads(Path("tests/tools/stress_report_v1.json").read_text())
    assert report["format_version"] == first["format_version"]
    assert fields(first) <= fields(report)

    suite = ElementTree.parse(hostile / "report.xml").find("testsuite")
    assert [case.get("name") for case in suite.findall("testcase[failure]")] == ["descriptors"]
    assert int(suite.get("tests")) == len(suite.findall("testcase"))
    page = Page((hostile / "report.html").read_text())
    assert page.tags.count(("figure", {"class": "growing"})) == 1
    assert not any("src" in attributes or "href" in attributes for _, attributes in page.tags)
    assert "Initialize" in (tmp_path / "trace.json").read_text()
    assert sorted(path.name for path in hostile.iterdir()) == ["report.html", "report.xml"]


def leaky_run(shape, *flags):
    """The status and report of a run in which rank 1 leaks as leak_shapes.cc says."""
    program = [STRESS, "--sharing=all", "--json=-", *flags]
    preload = [f"LD_PRELOAD={Path.cwd()}/tests/tools/libleak_shapes.so", f"LEAK={shape}"]
    done = launch("host", 1, *program, ":", "-n", 1, "env", *preload, *program, env=QUICK_END)
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize(
    ("shape", "cycles", "resource", "per_cycle"),
    [
        ("fd 18 9999 1 0", 50, "descriptors", 1),
        ("fd 50 9999 1 0", 50, "descriptors", 1),
        ("fd 20 9999 20 0", 50, "descriptors", 1 / 20),
        ("fd 1 9999 1 0", 5, "descriptors", 1),
        ("fd 600 9999 1 0", 600, "descriptors", 1),
        ("heap 20 9999 1 1048576", 50, "heap_bytes", 1 << 20),
        ("heap 8 9999 8 1048576", 50, "heap_bytes", 1 << 17),
        ("mmap 50 9999 4 1", 50, "host_mapped_bytes", os.sysconf("SC_PAGESIZE") / 4),
        ("unjoined 1 9999 1 0", 50, "stack_bytes", None),
    ],
)
def test_late_rare_and_small_leaks_are_named(shape, cycles, resource, per_cycle):
    status, report = leaky_run(shape, f"--cycles={cycles}")
    assert (status, report["cycles"], report["extra_cycles"]) == (1, cycles, max(cycles, 20))
    (leak,) = report["leaks"]
    assert (leak["resource"], leak["ranks"]) == (resource, [1])
    assert per_cycle is None or leak["per_cycle"] == pytest.approx(per_cycle, rel=0.05)


def test_extra_cycles_tell_a_cache_from_a_leak():
    status, report = leaky_run("fd 30 55 1 0")
    assert (status, report["cycles"], report["extra_cycles"]) == (0, 50, 50)
    assert any("descriptors rose" in note for note in report["notes"])
    status, report = leaky_run("fd 30 55 1 0", "--extra_cycles=0")
    assert (status, report["extra_cycles"]) == (1, 0)
    status, report = leaky_run("fd 1 2 1 0")
    assert (status, report["extra_cycles"]) == (0, 0)


def test_the_documented_gate_binds_data_and_a_smaller_one_says_that_it_does_not():
    gate = re.search(
        r"mpirun -n (\d+) cohort-stress (.*--require_nvls)", stress("host", 0, "--help").stdout
    )
    done = stress("sim", int(gate[1]), *gate[2].split(), "--cycles=2", "--json=-")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["nvls"]["data_bindings"] == int(gate[1])
    done = stress("sim", 4, "--require_nvls", "--cycles=2", "--sharing=all")
    assert done.returncode == 0, done.stderr
    assert "No large all-reduce bound a data buffer" in done.stdout


def test_raw_nccl_loses_a_registered_buffers_slot_and_a_group_does_not():
    flags = ["--sharing=all", "--nvls_kib=4096", "--json=-"]
    done = stress("sim", 5, *flags, "--cycles=12", "--extra_cycles=0", "--leak=registration")
    leaks = {leak["resource"]: leak["per_cycle"] for leak in json.loads(done.stdout)["leaks"]}
    assert (done.returncode, leaks["multicast_bindings"]) == (1, 1)
    done = stress("sim", 5, *flags, "--cycles=2", "--workload=buffers")
    report = json.loads(done.stdout)
    assert (done.returncode, report["resources"]["multicast_bindings"]["last"]) == (0, 0)
    assert report["nvls"]["bindings_made"] > 2 * report["nvls"]["data_bindings"] > 0
    assert "5 or more ranks" in stress("sim", 2, "--leak=registration").stderr


def test_what_was_not_checked_is_said():
    preload = f"LD_PRELOAD={Path.cwd()}/tests/tools/libreversed_ranks.so"
    done = launch("host", 2, "-x", preload, STRESS, "--cycles=2", "--no_check_values")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "; values not checked" in done.stdout
    done = stress("sim", 2, "--cycles=1", "--nvls_kib=64", env={"COHORT_CUPTI": "none"})
    assert "a teardown's report is unchecked" in done.stdout


def test_the_report_is_written_although_nobody_reads_the_output(tmp_path):
    assert run_unread(*command("host", 0, STRESS, "--cycles=2", f"--json={tmp_path}/a.json")) == 0
    assert json.loads((tmp_path / "a.json").read_text())["cycles"] == 2


def test_members_in_the_wrong_order_give_wrong_values():
    preload = f"LD_PRELOAD={Path.cwd()}/tests/tools/libreversed_ranks.so"
    done = launch("host", 2, "-x", preload, STRESS, env=QUICK_END)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "verdict: wrong: ranks 0-1: cycle 1, use: the all-gather on dp-cp" in done.stdout


def test_a_teardown_that_hangs_is_a_failure_and_no_leak():
    fault = {"SIM_FAULT": "call=ncclCommDestroy,ranks=1,nth=1,action=hang"}
    done = stress("sim", 2, "--deadline=3s", "--nvls_kib=1024", env=fault)
    assert done.returncode == 3, done.stdout + done.stderr
    assert "On rank 1, Abort left communicator" in done.stdout


def test_a_failure_names_its_rank_and_leaves_dumps(tmp_path):
    done = stress(
        "sim",
        2,
        "--nvls_kib=1024",
        f"--json={tmp_path}/report.json",
        f"--dump={tmp_path}/dump",
        env={"SIM_FAULT": "call=ncclAllGather,ranks=1,nth=40,action=error:1"},
    )
    assert done.returncode == 3
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["verdict"], report["lost_ranks"]) == ("failed", [])
    assert 0 < report["cycles"] < 50
    assert any(f["ranks"] == [1] and "ncclAllGather" in f["text"] for f in report["failures"])
    for rank in range(2):
        assert json.loads((tmp_path / f"dump.{rank}.json").read_text())


@pytest.mark.parametrize(
    "fault",
    ["call=cuStreamQuery,ranks=1,nth=1,action=hang", "call=ncclAllGather,ranks=1,action=exit"],
)
def test_a_rank_that_hangs_or_exits_in_a_call_is_named(tmp_path, fault):
    flags = ["--deadline=3s", "--nvls_kib=1024", f"--json={tmp_path}/report.json"]
    done = launch("sim", 0, LAUNCHER, 2, STRESS, *flags, env={"SIM_FAULT": fault})
    assert done.returncode == 3, done.stdout + done.stderr
    assert json.loads((tmp_path / "report.json").read_text())["lost_ranks"] == [1]
    assert "verdict: failed: rank 1: lost" in done.stdout


def test_a_signal_to_one_rank_ends_the_run_in_good_order(tmp_path):
    job = Job(tmp_path, 3)
    os.kill(job.pid(2), signal.SIGINT)
    status, report = job.finish()
    assert (status, report["verdict"], report["signal"]) == (3, "failed", "SIGINT")
    assert report["cycles"] > 0
    assert report["lost_ranks"] == report["failures"] == report["leaks"] == []
    assert report["resources"]["ledger_entries"]["last"] == 0


def test_a_draft_is_written_while_a_signalled_run_cannot_end(tmp_path):
    job = Job(tmp_path, 2)
    frozen = job.pid(1)
    os.kill(frozen, signal.SIGSTOP)
    os.kill(job.pid(0), signal.SIGTERM)
    while not job.report_path.exists() and job.process.poll() is None:
        time.sleep(0.02)
    draft = json.loads(job.report_path.read_text())
    os.kill(frozen, signal.SIGCONT)
    assert (draft["signal"], draft["lost_ranks"]) == ("SIGTERM", [1])
    status, report = job.finish()
    assert (status, report["lost_ranks"]) == (3, [])


@pytest.mark.parametrize(
    ("start", "blow", "rank"),
    [
        ((3,), signal.SIGSTOP, 0),
        ((0, LAUNCHER, 3), signal.SIGSTOP, 1),
        ((0, LAUNCHER, 3), signal.SIGKILL, 0),
    ],
)
def test_a_lost_rank_is_named_and_ends_the_job(tmp_path, start, blow, rank):
    job = Job(tmp_path, *start, deadline="3s")
    os.kill(job.pid(rank), blow)
    status, report = job.finish()
    assert (status, report["verdict"], report["lost_ranks"]) == (3, "failed", [rank])
    assert report["cycles"] > 0


def test_the_launcher_ends_a_frozen_rank_that_mpirun_leaves():
    rank = '[ "$OMPI_COMM_WORLD_RANK" = 0 ] || kill -STOP $$; exit 3'
    assert launch("host", 0, LAUNCHER, 2, "sh", "-c", rank, timeout=30).returncode == 3


@pytest.mark.parametrize(("flag", "status"), [("--tp=2", 0), ("--leak=heap", 1), ("--tp=3", 2)])
def test_the_launcher_passes_the_status_on(flag, status):
    assert launch("host", 0, LAUNCHER, 2, STRESS, "--cycles=20", flag).returncode == status


@pytest.mark.parametrize("flag", ["--config -", "--config=<(cat)"])
def test_the_launcher_gives_every_rank_a_piped_config(flag):
    line = f"{LAUNCHER} 2 {STRESS} --cycles=1 {flag}"
    done = launch("host", 0, "bash", "-c", line, stdin="tp: 2")
    assert done.returncode == 0, done.stderr
    assert "(tp 2)" in done.stdout


def test_the_launcher_ends_at_a_signal_that_kills_a_rank_as_it_starts(tmp_path):
    # Rank 1 is too slow to have a handler, and interrupts the launcher, which is mpirun's parent.
    script = tmp_path / "slow"
    script.write_text(
        """parent() { awk '/^PPid/ { print $2 }' "/proc/$1/status"; }
        [ "$OMPI_COMM_WORLD_RANK" = 0 ] && exec "$@"
        sleep 0.5; kill "$(parent "$(parent "$PPID")")"; exec sleep 100"""
    )
    done = launch("host", 0, LAUNCHER, 2, "sh", script, STRESS, env=QUICK_END, timeout=30)
    assert done.returncode == 3


def test_a_start_up_that_times_out_does_not_end_in_mpi_finalize():
    done = stress("host", 2, "--deadline=1ns")
    assert done.returncode == 3, done.stderr
    # Open MPI 4.1 sometimes fails to unpack its own notice of the abort, and says that instead.
    assert "MPI_ABORT" in done.stderr or "show_help.c" in done.stderr
    assert "verdict: failed" in done.stdout
