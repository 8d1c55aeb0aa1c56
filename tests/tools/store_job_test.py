"""The tools on a store, with the variables that torchrun and srun set, on the simulator."""

import json
import os
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import pytest

from tests.support.launch import launch

STRESS = ["tools/cohort-stress", "--nvls_kib=1"]
DOCTOR = ["tools/cohort-doctor"]
FOREVER = ["--cycles=1000000", "--deadline=5s"]
PASSWORD = "hunter2"
TORCHRUN = (
    "RANK={rank} WORLD_SIZE={size} LOCAL_RANK={rank} LOCAL_WORLD_SIZE={size}"
    " TORCHELASTIC_RUN_ID={job}"
)
SRUN = (
    "SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS={size} SLURM_LOCALID={rank} SLURM_STEP_NUM_NODES=1"
    " SLURM_STEP_ID=0 SLURM_JOB_ID={job}"
)
BY_HAND = "RANK={rank} WORLD_SIZE={size}"


class Job:
    def __init__(self, report):
        self.path = report
        self.ranks = []
        self.state = tempfile.mkdtemp(prefix="cohort-sim.", dir="/dev/shm")

    def start(self, command, launcher=TORCHRUN, size=3, store=lambda rank: "", last=()):
        """`last` are further flags for the last rank."""
        for rank in range(size):
            words = launcher.format(rank=rank, size=size, job=self.state).split()
            env = {**os.environ, **dict(word.split("=") for word in words)}
            env |= {"SIM_STATE": self.state, "LD_LIBRARY_PATH": str(Path("tests/sim").absolute())}
            env.pop("CUDA_VISIBLE_DEVICES", None)
            process = subprocess.Popen(
                [*command, f"--json={self.path}", *(last if rank == size - 1 else ())],
                env=env | {"COHORT_STORE": store(rank)},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            self.ranks.append(process)
        return self

    def await_cycles(self):
        assert any(line.startswith("cycle ") for line in self.ranks[0].stdout)

    def finish(self, without=None):
        """The statuses, and all that the ranks printed."""
        ranks = [process for rank, process in enumerate(self.ranks) if rank != without]
        output = "".join(process.communicate(timeout=90)[0] for process in ranks)
        assert PASSWORD not in output + (self.path.read_text() if self.path.exists() else "")
        return {process.returncode for process in ranks}, output

    def report(self):
        return json.loads(self.path.read_text())


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path / "report.json")
    yield job
    for process in job.ranks:
        process.kill()
        process.wait()
    shutil.rmtree(job.state)


class Valkey:
    def __init__(self):
        for _ in range(5):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                self.port = probe.getsockname()[1]
            flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
            self.process = subprocess.Popen(
                ["../cohort_deps_valkey/valkey-server", *flags, "--requirepass", PASSWORD],
                stdout=subprocess.PIPE,
                text=True,
            )
            if any("Ready to accept" in line for line in self.process.stdout):
                return
        raise AssertionError("valkey-server does not start")

    def address(self, _rank=None, port=None):
        return f"redis://:{PASSWORD}@127.0.0.1:{port or self.port}"

    def is_empty(self):
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(f"AUTH {PASSWORD}\r\nDBSIZE\r\nQUIT\r\n".encode())
            return connection.makefile().read().split()[1] == ":0"


@pytest.fixture
def valkey():
    server = Valkey()
    yield server
    server.process.kill()
    server.process.wait()


class Link:
    """Carries connections to a port, until it is cut and falls silent."""

    def __init__(self, target):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.cut = threading.Event()
        self.ends = {}
        threading.Thread(target=self.carry, args=(target,), daemon=True).start()

    def carry(self, target):
        while not self.cut.is_set():
            for end in select.select([self.listener, *self.ends], [], [], 0.1)[0]:
                if end is self.listener:
                    near, far = end.accept()[0], socket.create_connection(("127.0.0.1", target))
                    self.ends |= {near: far, far: near}
                elif data := end.recv(1 << 16):
                    self.ends[end].sendall(data)
                else:
                    return


@pytest.mark.parametrize("launcher", [TORCHRUN, SRUN], ids=["torchrun", "srun"])
def test_one_node_needs_no_setting_and_gets_one_verdict(job, launcher):
    statuses, output = job.start([*STRESS, "--tp=2", "--cycles=3"], launcher, size=4).finish()
    assert statuses == {0}, output
    assert output.count("verdict: clean: 3 cycles on 4 ranks") == 1


def test_a_fresh_folder_needs_no_job_id_and_is_left_empty(job, tmp_path):
    folder = tmp_path / "new/store"
    job.start([*STRESS, "--cycles=2"], BY_HAND, store=lambda _: f"file://{folder}")
    statuses, output = job.finish()
    assert (statuses, list(folder.iterdir())) == ({0}, []), output


def test_one_ranks_leak_is_every_ranks_status(job, valkey):
    flags = ["--cycles=20", "--extra_cycles=0"]
    job.start([*STRESS, *flags], size=2, store=valkey.address, last=["--leak=fd"])
    statuses, output = job.finish()
    assert (statuses, job.report()["verdict"]) == ({1}, "leak"), output
    assert valkey.is_empty()


def test_one_ranks_mistake_is_said_once(job):
    statuses, output = job.start(STRESS, last=["--cycels=3"]).finish()
    assert (statuses, output.count("--cycels")) == ({2}, 1), output


def test_a_frozen_rank_is_named_by_the_lowest_that_is_left(job, tmp_path):
    job.start([*STRESS, *FOREVER], store=lambda _: f"file://{tmp_path}").await_cycles()
    job.ranks[0].send_signal(signal.SIGSTOP)
    statuses, output = job.finish(without=0)
    assert (statuses, job.report()["lost_ranks"]) == ({3}, [0]), output
    assert output.count("verdict: ") == 1


def test_a_cut_link_names_the_rank_behind_it(job, valkey):
    link = Link(valkey.port)
    job.start([*STRESS, *FOREVER], store=lambda r: valkey.address(port=r == 1 and link.port))
    job.await_cycles()
    link.cut.set()
    statuses, output = job.finish()
    assert (statuses, job.report()["lost_ranks"]) == ({3}, [1]), output
    assert output.count("verdict: ") == 1
    assert "rank 1 is cut off" in output


def test_a_server_that_dies_is_blamed_and_no_rank(job, valkey):
    job.start([*STRESS, *FOREVER], store=valkey.address).await_cycles()
    valkey.process.kill()
    statuses, output = job.finish()
    assert (statuses, job.report()["lost_ranks"]) == ({3}, []), output
    assert output.count("verdict: failed") == 1
    assert f"127.0.0.1:{valkey.port}" in job.path.read_text()


@pytest.mark.parametrize("tool", [STRESS, DOCTOR], ids=["stress", "doctor"])
def test_a_wrong_address_is_named_on_every_rank(job, valkey, tool):
    valkey.process.kill()
    valkey.process.wait()
    statuses, output = job.start(tool, store=valkey.address).finish()
    assert (statuses, output.count("cannot reach the Valkey")) == ({3}, 3), output


def test_the_doctor_gives_one_report(job, valkey):
    statuses, output = job.start(DOCTOR, SRUN, store=valkey.address).finish()
    assert (statuses, output.count("3 rank(s): 0 error(s)")) == ({0}, 1), output
    facts = job.report()["facts"]
    assert facts["trial"] == [{"value": "completed", "ranks": [0, 1, 2]}]
    assert facts["bootstrap"][0]["value"] == "store"
    assert valkey.is_empty()


def test_a_store_can_be_chosen_under_mpirun():
    done = launch("sim", 2, *STRESS, "--cycles=1", "--bootstrap=store", "--json=-")
    assert done.returncode == 0, done.stderr
    assert "the ranks met on a store" in done.stdout


def test_without_a_gpu_it_says_what_to_use():
    done = launch("host", 0, *STRESS, "--bootstrap=store")
    assert done.returncode == 2
    assert "cohort-sim" in done.stderr


@pytest.mark.parametrize("tool", [[*STRESS, "--cycles=1"], DOCTOR], ids=["stress", "doctor"])
def test_the_tools_start_where_mpi_cannot_be_loaded(tmp_path, tool):
    assert "libmpi" not in subprocess.check_output(["ldd", tool[0]], text=True)
    command = [shutil.copy(tool[0], tmp_path), *tool[1:]]
    plugin = Path("tools/libcohort-tools-mpi.so").read_bytes()
    assert b"libmpi.so" in plugin
    (tmp_path / "libcohort-tools-mpi.so").write_bytes(plugin.replace(b"libmpi.so", b"libmpi.no"))

    done = launch("sim", 0, *command)
    assert done.returncode == 0, done.stderr
    done = launch("sim", 0, *command, "--bootstrap=mpi")
    assert done.returncode == 2
    assert "MPI cannot be loaded: libmpi.no" in done.stderr


@pytest.mark.parametrize("victim", [0, 2])
def test_a_spare_takes_a_killed_ranks_place_and_the_run_is_clean(job, victim):
    job.start([*STRESS, "--spares=1", "--tp=2", "--cycles=150"], size=5)
    assert job.ranks[0].stdout.readline().startswith("cohort-stress: 150 cycles")
    time.sleep(0.5)
    job.ranks[victim].kill()
    statuses, output = job.finish(without=victim)
    report = job.report()
    assert (statuses, report["verdict"], report["cycles"]) == ({0}, "clean", 150), output
    assert [it["lost"] for it in report["recoveries"]] == [[victim]]
    assert report["recoveries"][0]["seconds"] >= 1  # It counts from the last sign of life.


def test_a_leak_shows_beside_a_spare_that_is_never_needed(job):
    job.start([*STRESS, "--spares=1", "--cycles=20", "--extra_cycles=0", "--leak=fd"])
    assert job.finish()[0] == {1}
    assert (job.report()["leaks"][0]["ranks"], job.report()["recoveries"]) == ([0, 1], [])


def test_one_loss_more_than_there_are_spares_fails(job):
    job.start([*STRESS, "--spares=1", *FOREVER], size=5).await_cycles()
    for victim in (job.ranks.pop(), job.ranks.pop()):
        victim.kill()
        victim.wait()
    statuses, output = job.finish()
    assert (statuses, job.report()["verdict"]) == ({3}, "failed")
    assert "3 ranks for 4 places" in output
