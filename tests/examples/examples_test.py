import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.launch import launch

TRAINER = "examples/moe-trainer"
STEPS = 4


def train(on, ranks, *flags, steps=STEPS):
    result = launch(on, ranks, TRAINER, f"--steps={steps}", *flags)
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"^step \d+ loss (\S+)$", result.stdout, re.M)]
    assert len(losses) == 2 * steps
    return losses, re.findall(r"^layout on (.*)$", result.stdout, re.M)


@pytest.fixture(scope="module")
def alone():
    """One process, which does not reach its change of layout within the steps that are compared."""
    return train("host", 0, steps=10 * STEPS)[0]


def test_the_model_learns(alone):
    assert max(alone[-10:]) < 0.7 * min(alone[:2])


@pytest.mark.parametrize(
    ("on", "ranks", "flags", "layouts"),
    [
        (
            "host",
            8,
            [],
            ["host: tp 2, pp 2, dp 2, ep 2, etp 1", "host: tp 1, pp 1, dp 8, ep 4, etp 2"],
        ),
        (
            "sim",
            4,
            [],
            ["nccl: tp 2, pp 2, dp 1, ep 2, etp 1", "nccl: tp 1, pp 1, dp 4, ep 2, etp 2"],
        ),
        (
            "host",
            3,
            ["--tp=3", "--ep=3", "--etp=1", "--then_pp=3"],
            ["host: tp 3, pp 1, dp 1, ep 3, etp 1", "host: tp 1, pp 3, dp 1, ep 1, etp 1"],
        ),
    ],
)
def test_losses_match_one_process_across_the_switch(alone, on, ranks, flags, layouts):
    losses, used = train(on, ranks, *flags)
    assert used == layouts
    assert losses == pytest.approx(alone[: 2 * STEPS], abs=1e-10, rel=0)


def test_a_layout_that_does_not_fit_is_refused():
    result = launch("host", 0, TRAINER, "--tp=2")
    assert result.returncode == 2
    assert "dense-size" in result.stderr


@pytest.mark.parametrize(
    ("program", "on", "line"),
    [
        ("quickstart", "sim", r"2 replicas on nccl; released \d\d groups"),
        ("quickstart-c", "host", "2 replicas on host; the teardown was clean"),
    ],
)
def test_quick_start(program, on, line):
    result = launch(on, 4, f"examples/{program}")
    assert result.returncode == 0, result.stderr
    assert len(re.findall(line, result.stdout)) == 3


def test_the_transpose_moves_every_cell_over_rows_and_columns():
    result = launch("host", 6, "examples/transpose")
    assert result.returncode == 0, result.stderr
    assert result.stdout == "on the mesh row:2,col:3, each rank ends with 4 x 6 x 12 cells\n"


@pytest.fixture
def start(tmp_path):
    """Starts a process on the simulator. All share one node and one store."""
    started = []

    def one(*command, **env):
        env |= {"SIM_STATE": state, "LD_LIBRARY_PATH": str(Path("tests/sim").absolute())}
        env = {**os.environ, **env, "COHORT_STORE": f"file://{tmp_path}"}
        env.pop("CUDA_VISIBLE_DEVICES", None)
        started.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True))
        return started[-1]

    with tempfile.TemporaryDirectory(prefix="cohort-sim.", dir="/dev/shm") as state:
        yield one
        for process in started:
            process.kill()
            process.wait()


def test_the_trainer_survives_a_kill_and_ends_with_the_same_weight(start):
    job = {"WORLD_SIZE": "5", "COHORT_JOB_ID": "job"}
    ranks = [start("examples/survivor", RANK=str(rank), **job) for rank in range(5)]
    assert any(line.startswith("step 20") for line in ranks[0].stdout)
    ranks.pop(0).kill()
    for process in ranks:
        output = process.communicate(timeout=60)[0]
        assert process.returncode == 0
        assert "rank 4 has the place of rank 0" in output
        assert output.endswith("done: weight 5050\n")


def test_weights_reach_an_engine_that_restarts(start):
    trainers = [start("examples/weight-sync", "trainer", str(rank)) for rank in range(2)]
    first = start("examples/weight-sync", "engine")
    assert first.stdout.readline().startswith("serving version")
    first.kill()
    second = start("examples/weight-sync", "engine")
    assert second.communicate(timeout=60)[0].endswith("serving version 10\n")
    outputs = [process.communicate(timeout=60)[0] for process in trainers]
    assert [process.returncode for process in (*trainers, second)] == [0, 0, 0]
    assert "the engine is gone" in outputs[0]
