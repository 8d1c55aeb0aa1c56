"""Jobs that end awkwardly must end in time, with status 0.

MPI aborts a process that calls it after MPI_Finalize, and the simulator one that calls CUDA or NCCL
after the unload or in a forked child.
"""

import collections

import pytest

from tests.support.launch import launch

Report = collections.namedtuple("Report", "clean released aborted seconds forced")
BOTH = pytest.mark.parametrize("on", ["host", "sim"])
STORAGES = pytest.mark.parametrize("storage", ["local", "static", "global"])


def start(on, ending, storage="local", options=(), env=None):
    return launch(on, 2, "--timeout", 60, *options, "tests/ends/ends", ending, storage, env=env)


def run(on, *arguments, **keywords):
    job = start(on, *arguments, **keywords)
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.count(f"running on {'host' if on == 'host' else 'nccl'}") == 2, job.stderr
    return job.stdout


def reports(output):
    lines = [line.split("|")[1:] for line in output.splitlines() if line.startswith("report|")]
    return [Report(*map(float, fields[:4]), fields[4]) for fields in lines]


@BOTH
@STORAGES
def test_return_from_main_with_live_groups(on, storage):
    run(on, "return", storage)


@BOTH
@STORAGES
def test_f20_mpi_is_finalized_first(on, storage):
    run(on, "finalize", storage)


@pytest.mark.parametrize(
    ("on", "outcome"),
    [("host", "late|1|1|"), ("sim", "late|0|0|Destroy was refused: the process is exiting")],
)
def test_f20_an_exit_handler_that_runs_after_cudas_cleans_up(on, outcome):
    assert run(on, "clean-up", "global").count(outcome) == 2


@pytest.mark.parametrize(
    ("on", "ending", "complaint"),
    [("host", "late-mpi", "after MPI_FINALIZE"), ("sim", "late-cuda", "after CUDA was unloaded")],
)
def test_a_late_call_would_be_noticed(on, ending, complaint):
    job = start(on, ending)
    assert job.returncode != 0
    assert complaint in job.stderr


# Whether MPI_Finalize meets a half-made communicator is a race, so the first runs several times.
@pytest.mark.parametrize(("ending", "runs"), [("create-late", 8), ("create-absent", 1)])
def test_mpi_is_finalized_after_create_timed_out(ending, runs):
    for _ in range(runs):
        job = start("host", ending)
        assert job.returncode == 0, job.stderr
        assert "DEADLINE_EXCEEDED" in job.stdout


@BOTH
@pytest.mark.parametrize("storage", ["local", "static"])
def test_a_forked_child_exits_and_the_groups_work_on(on, storage):
    assert run(on, "fork", storage).count("child ended with 0\n") == 2


@BOTH
def test_an_exception_on_one_rank_forces_the_peers_destroy(on):
    output = run(on, "throw")
    assert "caught out of data" in output
    (report,) = reports(output)
    assert "rank 1 was destroyed by an exception" in report.forced
    assert report.clean


@BOTH
def test_a_background_teardown_is_joined_at_exit(on):
    slow = {"SIM_FAULT": "call=ncclCommDestroy,action=delay:1000"}
    both = reports(run(on, "background", "global", env=slow))
    assert len(both) == 2
    for report in both:
        assert report.released > 0 and report.clean


@pytest.mark.parametrize("version", ["2.28.9", "2.32.0"])
def test_f3_a_peer_exits_while_a_graph_lives(version):
    options = ["--enable-recovery"]
    output = start("sim", "lose-peer", options=options, env={"SIM_NCCL_VERSION": version}).stdout
    (report,) = reports(output)
    assert "rank 1 did not arrive" in report.forced
    assert report.clean
    assert report.seconds < 3 + 2
    assert report.aborted > 0
    for kind in ("communicators", "graphs", "graph executables"):
        assert f"\n0 {kind} left" in output


@BOTH
def test_a_spare_replaces_a_killed_rank_over_mpi(on):
    job = launch(on, 4, "--timeout", 60, "--enable-recovery", "tests/ends/ends", "replace", "local")
    assert job.stdout.count("lost 1, places 0 3 2\n") == 3, job.stdout + job.stderr
    assert [(it.released, it.forced) for it in reports(job.stdout)] == [(2, "")] * 3
