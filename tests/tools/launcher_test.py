"""No tool passes as several jobs of one rank under a launcher that MPI does not know."""

import pytest

from tests.support.launch import launch

STRESS = ["tools/cohort-stress", "--cycles=1"]
DOCTOR = ["tools/cohort-doctor", "--no_trial"]
BENCH = ["tools/cohort-bench", "--sections=planning"]
TORCHRUN = {"RANK": "0", "WORLD_SIZE": "4"}
BATCH_SCRIPT = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}
SRUN = {**BATCH_SCRIPT, "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}


@pytest.mark.parametrize(
    ("tool", "env", "words"),
    [
        (STRESS, TORCHRUN, "torchrun"),
        (DOCTOR, TORCHRUN, "WORLD_SIZE=4"),
        (BENCH, TORCHRUN, "mpirun -n 4"),
        (STRESS, SRUN, "srun"),
        (DOCTOR, {"PMI_RANK": "3", "PMI_SIZE": "4"}, "Hydra"),
    ],
)
def test_one_of_a_foreign_launchers_ranks_is_refused(tool, env, words):
    done = launch("host", 0, *tool, env=env)
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    assert words in done.stderr


@pytest.mark.parametrize(
    ("ranks", "env"),
    [
        (1, {**TORCHRUN, **SRUN}),
        (2, {**TORCHRUN, **SRUN}),
        (0, BATCH_SCRIPT),
        (0, {**BATCH_SCRIPT, "SLURM_STEP_ID": "4294967290"}),  # salloc's shell.
        (0, {**SRUN, "SLURM_STEP_NUM_TASKS": "1"}),
        (0, {"RANK": "0", "WORLD_SIZE": "1"}),
    ],
)
def test_mpirun_or_one_process_in_a_larger_allocation_is_fine(ranks, env):
    done = launch("host", ranks, *STRESS, env=env)
    assert done.returncode == 0, done.stderr
    assert f"on {max(ranks, 1)} rank" in done.stdout
