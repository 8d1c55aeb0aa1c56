"""cohort-doctor as a user runs it: without a GPU, on the simulator, and on dumps."""

import gzip
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.launch import launch
from tests.tools.pipes import run_unread

DOCTOR = "tools/cohort-doctor"
# Written by a stuck run of cohort-stress on the simulator; see STUCK_RUN. Never regenerate them.
KEPT = sorted(Path("tests/tools/dumps_v1").glob("*.json"))
STUCK_RUN = ["tools/cohort-stress", "--tp=2", "--cycles=1", "--deadline=3s"]
STUCK_FAULT = "call=cuMemcpyAsync,ranks=2,nth=6,action=hang"


def parsed(result):
    assert result.stdout.startswith("{"), result.stderr
    report = json.loads(result.stdout)
    assert (report["format_version"], report["exit_status"]) == (1, result.returncode)
    assert all(finding["what"] and finding["advice"] for finding in report["findings"])
    return report


def checkup(on, ranks, *flags, before=(), **env):
    return parsed(launch(on, ranks, *before, DOCTOR, "--json", *flags, env=env))


def on_rank(rank, script):
    """A prefix that runs shell commands on one rank before the tool starts."""
    return [
        "bash",
        "-c",
        f'if [[ $OMPI_COMM_WORLD_RANK == {rank} ]]; then {script}; fi; exec "$@"',
        "-",
    ]


def fact(report, name):
    (only,) = report["facts"][name]
    return only["value"]


def found(report):
    """The findings, but for the notes that every NCCL gets."""
    return [(it["id"], it["ranks"]) for it in report["findings"] if it["id"] != "nccl-fault"]


def outcome(report):
    return report["exit_status"], found(report)


def run(*arguments):
    return subprocess.run(
        [DOCTOR, *map(str, arguments)], capture_output=True, text=True, timeout=60, check=False
    )


def test_alone_without_a_gpu_it_tries_the_host_backend(tmp_path):
    result = launch("host", 0, DOCTOR, f"--json={tmp_path}/doctor.json")
    report = json.loads((tmp_path / "doctor.json").read_text())
    assert (result.returncode, found(report)) == (0, [("no-gpu", [0])])
    assert (fact(report, "trial"), fact(report, "trial.backend")) == ("completed", "host")
    assert "libmpi" in fact(report, "mpi.path")
    assert "warning [no-gpu] rank 0" in result.stdout and "What to do: " in result.stdout


@pytest.mark.parametrize(
    ("version", "named", "absent"),
    [
        ("2.27.7", "cudaMalloc", "suspended"),
        ("2.28.9", "NCCL_WIN_ENABLE=0", "suspended"),
        ("2.32.3", "suspended", "one registration"),
    ],
)
def test_the_faults_of_the_loaded_nccl_are_noted(version, named, absent):
    report = checkup("sim", 2, "--no_trial", SIM_NCCL_VERSION=version)
    notes = json.dumps([it for it in report["findings"] if it["id"] == "nccl-fault"])
    assert report["exit_status"] == 0 and named in notes and absent not in notes


def test_a_healthy_job_and_its_slots_with_no_secret_in_the_report():
    secrets = {"NCCL_PLUGIN_TOKEN": "hunter2", "API_KEY": "hunter2"}
    report = checkup(
        "sim", 4, "--tp=2", "--slots", SIM_NVLS_SLOTS="24", SIM_NCCL_VERSION="2.29.7", **secrets
    )
    assert outcome(report) == (0, [])
    assert fact(report, "nccl.version") == "2.29.7"
    assert "libcuda" in fact(report, "driver.path")
    assert report["facts"]["slots.free"] == [{"value": "24", "ranks": [0]}]
    assert (fact(report, "trial"), fact(report, "trial.backend")) == ("completed", "nccl")
    bindings = report["facts"]["trial.multicast_bindings"]
    assert all(int(each["value"]) > 0 for each in bindings)  # So the slots came back.
    assert "hunter2" not in json.dumps(report)


@pytest.mark.parametrize(
    ("env", "status", "finding", "words"),
    [
        ({"SIM_MULTICAST": "0"}, 0, "no-multicast", "reports no multicast support"),
        ({"NCCL_NVLS_ENABLE": "0"}, 0, "no-multicast", "NCCL_NVLS_ENABLE=0"),
        ({"SIM_CUPTI_TAKEN": "1"}, 0, "no-cupti", "cannot be counted"),
        ({"NCCL_MAX_CTAS": "4"}, 0, "setting-overrides", "GroupOptions::max_ctas"),
        ({"NCCL_COMM_ID": "secret:1"}, 2, "comm-id", "is set"),
        ({"SIM_NCCL_VERSION": "2.20.5"}, 3, "no-nccl", "2.27.3 or later"),
        ({"SIM_FAULT": "call=ncclCommInitRankConfig,action=error:2"}, 3, "trial-failed", "error 2"),
    ],
)
def test_one_cause_gives_one_finding(env, status, finding, words):
    report = checkup("sim", 0, **env)
    assert outcome(report) == (status, [(finding, [0])])
    assert words in report["findings"][0]["what"]
    assert "secret" not in json.dumps(report)


@pytest.mark.parametrize(
    ("env", "status", "finding"),
    [
        ({"SIM_NVLS_SLOTS": "0"}, 3, "no-slots"),
        ({"SIM_GPUS": "1"}, 3, "slots-unknown"),
        ({"SIM_NVLS_SLOTS": "2", "SIM_FAULT": "call=cuMemRelease,action=error:1"}, 1, "slots-leak"),
    ],
)
def test_trouble_with_slots(env, status, finding):
    assert outcome(checkup("sim", 0, "--slots", "--no_trial", **env)) == (status, [(finding, [0])])


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("call=ncclAllReduce,action=error:7", "trial-wrong"),  # "In progress", but nothing is.
        ("call=cuMemRelease,action=error:1", "trial-leak"),
    ],
)
def test_the_trial_can_fail(fault, finding):
    assert outcome(checkup("sim", 2, SIM_FAULT=fault)) == (1, [(finding, [0, 1])])


def test_ranks_that_differ_are_named_also_for_nccls_own_file(tmp_path):
    (tmp_path / "nccl.conf").write_text("# NCCL_PROTO=LL\nNCCL_ALGO=Tree\nTOKEN=hunter2\n")
    script = f"export NCCL_CONF_FILE={tmp_path}/nccl.conf SIM_NCCL_VERSION=2.30.3"
    report = checkup("sim", 3, before=on_rank(1, script))
    assert outcome(report) == (2, [("version-differs", [1]), ("setting-differs", [1])])
    assert report["findings"][1]["what"] == 'NCCL_ALGO is "Tree" on rank 1 but unset on ranks 0, 2'
    assert fact(report, "trial") == "skipped after an error"
    assert "hunter2" not in json.dumps(report)


def test_a_node_has_the_name_that_nccls_file_gives_it(tmp_path):
    (tmp_path / "nccl.conf").write_text("NCCL_HOSTID=rack7\n")
    report = checkup("sim", 0, "--no_trial", NCCL_CONF_FILE=f"{tmp_path}/nccl.conf")
    assert fact(report, "node") == "rack7"


def test_a_trial_that_is_refused_is_bad_usage():
    differing = checkup("sim", 2, before=on_rank(1, 'set -- "$@" --tp=2'))
    assert outcome(differing) == (2, [("trial-failed", [0, 1])])
    assert "ranks disagree" in differing["findings"][0]["what"]
    assert outcome(checkup("sim", 2, SIM_GPUS="1")) == (2, [("trial-failed", [0, 1])])


def test_an_endless_settings_file_is_read_within_bounded_memory():
    limited = ["bash", "-c", 'ulimit -v 2000000; exec "$@"', "-"]
    report = checkup("host", 0, "--no_trial", before=limited, NCCL_CONF_FILE="/dev/zero")
    assert report["exit_status"] == 0


def test_a_rank_without_a_gpu_is_named():
    report = checkup("sim", 2, before=on_rank(1, "export CUDA_VISIBLE_DEVICES="))
    assert outcome(report) == (2, [("gpu-differs", [1]), ("no-gpu", [1])])


@pytest.mark.parametrize(("limit", "status"), [("-Sn 128", 0), ("-n 128", 2)])
def test_descriptors_are_held_against_a_larger_layout(limit, status):
    flags = ["--world=64", "--tp=2", "--pp=2", "--ep=2", "--sharing=none", "--no_trial"]
    report = checkup("sim", 0, *flags, before=["bash", "-c", f'ulimit {limit}; exec "$@"', "-"])
    assert outcome(report) == (status, [("descriptors", [0])])
    assert int(fact(report, "descriptors.needed")) > 14 * int(fact(report, "layout.communicators"))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_stuck_in_the_driver_is_named(rank):
    report = checkup("sim", 2, "--deadline=2s", SIM_FAULT=f"call=cuInit,ranks={rank},action=hang")
    assert outcome(report) == (3, [("stuck", [rank])])
    assert "starting the CUDA driver" in report["findings"][0]["what"]


def test_a_rank_stuck_in_the_trial_is_named():
    fault = "call=ncclCommInitRankConfig,ranks=1,action=hang"
    report = checkup("sim", 2, "--deadline=2s", SIM_FAULT=fault)
    assert (report["exit_status"], report["findings"][0]["id"]) == (3, "trial-failed")


def freeze(rank, tmp_path):
    """Stops a rank once it opens NCCL's file, which is a pipe: so after MPI has started."""
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    script = f"export NCCL_CONF_FILE={pipe}; (exec 3>{pipe}; kill -STOP $$) & true"
    return launch("host", 2, *on_rank(rank, script), DOCTOR, "--json", "--deadline=1s")


def test_a_frozen_rank_is_named(tmp_path):
    report = parsed(freeze(1, tmp_path))
    assert (report["exit_status"], found(report)[0]) == (3, ("silent", [1]))


def test_a_frozen_first_rank_ends_the_job(tmp_path):
    result = freeze(0, tmp_path)
    assert result.returncode == 3 and "no word from rank 0" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--explain"], "needs files"),
        (["dump.json"], "give --explain"),
        (["--explain", "--json=dump.json", "dump.json"], "would replace the input"),
        (["--explain", "dump.json", "--tp=2"], "--tp is for the checkup"),
        (["--slots", "--explain", "dump.json"], "--slots is for the checkup"),
        (["--slot"], "did you mean --slots"),
        (["--json=/no/such/folder/x"], "cannot write"),
    ],
)
def test_bad_usage(arguments, words):
    result = run(*arguments)
    assert result.returncode == 2 and words in result.stderr


# --explain


def communicator(name, members, operations=(), transfers=(), error=""):
    """An operation is a kind or (kind, count); a transfer is (peer, sent, received)."""
    pairs = [each if isinstance(each, tuple) else (each, 8) for each in operations]
    recent = [
        {
            "operation": kind,
            "collective": n,
            "count": count,
            "element_bytes": 4,
            "began_us": 100 + n,
        }
        for n, (kind, count) in enumerate(pairs, 1)
    ]
    return {
        "id": f"{name}{members}",
        "name": name,
        "members": members,
        "collectives": len(recent),
        "recent": recent[-16:],
        "transfers": [dict(zip(("peer", "sent", "received"), t, strict=True)) for t in transfers],
        "error": error,
    }


def call(name, members, began=200, finished=False, error=""):
    fields = {"name": name, "members": members, "finished": finished, "error": error}
    return {"id": str(began), "began_us": began, **fields}


@pytest.fixture
def dumps(tmp_path):
    """Writes a dump for each list of calls and communicators; None is a rank with no dump."""

    def write(*ranks):
        paths = []
        for rank, parts in enumerate(ranks):
            if parts is None:
                continue
            create = call("Create", list(range(len(ranks))), began=1, finished=True)
            dump = {
                "format_version": 1,
                "kind": "cohort-dump",
                "rank": rank,
                "size": len(ranks),
                "calls": [create] + [part for part in parts if "finished" in part],
                "communicators": [part for part in parts if "recent" in part],
            }
            paths.append(tmp_path / f"dump.{rank}.json")
            paths[-1].write_text(json.dumps(dump))
        return paths

    return write


def explain(paths):
    return parsed(run("--explain", "--json", *paths))


SUM = "all-reduce"


def test_ranks_in_step_are_clean(dumps):
    group = communicator("tp", [0, 1], [SUM] * 20)
    assert outcome(explain(dumps([group], [group]))) == (0, [("in-step", [0, 1])])


def test_a_chain_of_waits_starts_at_its_root(dumps):
    paths = dumps(
        [communicator("a", [0, 1], [SUM, "all-gather"])],
        [communicator("a", [0, 1], [SUM]), communicator("b", [1, 2], transfers=[(2, 0, 1)])],
        [communicator("b", [1, 2]), call("NewGroup", [2, 3])],
        [],
    )
    report = explain(paths)
    chain = [
        ("holds-up", [3]),
        ("call-not-entered", [3]),
        ("unmatched-receive", [2]),
        ("behind", [1]),
    ]
    assert outcome(report) == (3, chain)
    assert report["findings"][0]["what"].startswith("Likely root cause: ")
    assert 'collective 2 (all-gather) on "a"' in report["findings"][3]["what"]
    assert explain(reversed(paths)) == report


def test_a_lost_rank_is_the_root_and_not_the_one_that_waits_for_it(dumps):
    paths = dumps(
        [communicator("a", [0, 1], [SUM])],
        [communicator("a", [0, 1]), communicator("b", [1, 2], [SUM])],
        None,
    )
    assert found(explain(paths)) == [("no-dump", [2]), ("waits-for-lost", [2]), ("behind", [1])]


@pytest.mark.parametrize("odd", ["broadcast", (SUM, 9)])
def test_collectives_that_differ(dumps, odd):
    usual = [communicator("dp", [0, 1, 2], [SUM] * 30)]
    report = explain(dumps(usual, [communicator("dp", [0, 1, 2], [SUM] * 24 + [odd])], usual))
    assert outcome(report) == (2, [("collectives-differ", [1])])
    assert "collective 25 " in report["findings"][0]["what"]


def test_sends_that_cross_are_a_deadlock(dumps):
    paths = dumps(*([communicator("pp", [0, 1], transfers=[(peer, 3, 2)])] for peer in (1, 0)))
    expected = [("deadlock", [0, 1]), ("unmatched-send", [1]), ("unmatched-send", [0])]
    assert outcome(explain(paths)) == (2, expected)


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (call("Suspend", [0, 1]), (2, [("calls-differ", [0, 1])])),
        (call("WarmUp", [0, 1], finished=True), (3, [("call-unfinished", [0])])),
    ],
)
def test_lifecycle_calls(dumps, second, expected):
    assert outcome(explain(dumps([call("WarmUp", [0, 1])], [second]))) == expected


def test_a_failure_that_the_job_got_over_is_not_blamed(dumps):
    old = [
        [
            communicator("tp", [0, 1], [SUM] * 2, error="aborted"),
            call("WarmUp", [0, 1], 150, True, "late"),
        ],
        [communicator("tp", [0, 1], [SUM], error="aborted")],
    ]
    assert explain(dumps(*old))["exit_status"] == 3
    again = call("Initialize", [0, 1], began=300, finished=True)
    assert explain(dumps(*([*parts, again] for parts in old)))["exit_status"] == 0


@pytest.mark.parametrize("name", ["</script><b>", "a\x1b[2J\nerror [forged]\x07\x9b"])
def test_names_and_errors_stay_text(dumps, name):
    failed = communicator("dp", [0, 1], [SUM], error=name)
    paths = dumps([communicator(name, [0, 1], [SUM]), failed], [communicator(name, [0, 1]), failed])
    as_json = run("--explain", *paths, "--json")
    assert parsed(as_json)["findings"][1]["group"] == name
    assert "<" not in as_json.stdout
    text = run("--explain", *paths).stdout
    assert text.replace("\n", "").isprintable() and "\nerror [forged]" not in text


def check_stuck_run(paths):
    report = explain(paths)
    assert (report["exit_status"], found(report)[0]) == (3, ("holds-up", [2])), report
    assert ("behind", [2]) in found(report)


def test_a_real_stuck_run(tmp_path):
    result = launch("sim", 4, *STUCK_RUN, f"--dump={tmp_path}/d", env={"SIM_FAULT": STUCK_FAULT})
    assert result.returncode == 3, result.stderr
    check_stuck_run(sorted(tmp_path.glob("d.*.json")))


def test_dumps_of_version_1_are_still_read():
    check_stuck_run(KEPT)
    assert found(explain(KEPT[:2] + KEPT[3:]))[0] == ("no-dump", [2])


def test_the_report_is_written_although_nobody_reads_the_output(tmp_path):
    run_unread(DOCTOR, "--explain", f"--json={tmp_path}/a.json", *KEPT)
    assert json.loads((tmp_path / "a.json").read_text())["kind"] == "cohort-explanation"


def test_a_byte_order_mark_and_crlf_read_like_the_clean_file(tmp_path):
    path = tmp_path / "windows.json"
    path.write_bytes(b"\xef\xbb\xbf" + KEPT[0].read_bytes().replace(b"\n", b"\r\n"))
    assert explain([path, *KEPT[1:]]) == explain(KEPT)


def changed(**fields):
    return lambda good: json.dumps({**json.loads(good), **fields}).encode()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda good: b"", "is empty"),
        (lambda good: b"rank 0: hello", "not a JSON object"),
        (lambda good: good[: len(good) // 2], "is truncated"),
        (lambda good: good + good, "not valid JSON"),
        (lambda good: b'{"a":' + b"[" * 100000, "nested deeper"),
        (lambda good: good.decode().encode("utf-16"), "UTF-16"),
        (gzip.compress, "is compressed"),
        (lambda good: b'{"traceEvents": []}', "JSON but not a dump"),
        (changed(format_version=2), "format version 2"),
        (changed(rank=1), "second dump of rank 1"),
        (changed(size=8), "job of 8 ranks"),
        (changed(size=10**12), '"size" is missing or wrong'),
        (changed(rank=-1), '"rank" is missing or wrong'),
        (changed(calls=[7]), '"id" is missing or wrong'),
        (changed(communicators=[communicator("tp", [0, 9])]), '"members" is missing or wrong'),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, spoil, words):
    path = tmp_path / "bad.json"
    path.write_bytes(spoil(KEPT[0].read_bytes()))
    result = run("--explain", *KEPT[1:], path)
    assert (result.returncode, result.stdout) == (2, "")
    assert str(path) in result.stderr and words in result.stderr


@pytest.mark.parametrize(
    ("head", "item", "count", "words"),
    [
        ('"x"', "0", 20_000_000, "list longer than"),
        ('"x"', "\n" * 30_000_000, 1, "a gap longer than"),
        ('"kind": "cohort-dump", "x"', "[" + "{}," * 999 + "0,0]", 20_000, "more values than"),
        ('"kind": "cohort-dump", "x"', "[" + "0," * 999 + "0]", 30_000, "more values than"),
        ('"x"', "[" + "0," * 999 + "0]", 15_000, "not a dump"),
    ],
    ids=["long", "blank", "objects", "numbers", "no-kind"],
)
def test_junk_is_refused_within_bounded_memory(tmp_path, head, item, count, words):
    path = tmp_path / "junk.json"
    path.write_text("{" + head + ": [" + (item + ",") * count + "0]}")
    limited = ["bash", "-c", 'ulimit -v 300000; exec "$@"', "-"]
    result = launch("host", 0, *limited, DOCTOR, "--explain", path, path)
    path.unlink()
    assert result.returncode == 2 and words in result.stderr


def test_every_unreadable_file_is_named(tmp_path):
    with open(tmp_path / "huge", "wb") as huge:
        huge.truncate(1 << 30)
    os.mkfifo(tmp_path / "pipe")
    result = run("--explain", tmp_path / "huge", tmp_path / "pipe", tmp_path / "none", tmp_path)
    assert result.returncode == 2
    for words in ("limit of 64 MiB", "is empty", "No such file", "Is a directory"):
        assert words in result.stderr
