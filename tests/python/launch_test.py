"""Turning Cohort on without editing a program: the launcher, and pytest's flag."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import sys
assert "torch" not in sys.modules
import torch.distributed as dist
from megatron.core.parallel_state import destroy_model_parallel, groups, initialize_model_parallel

def test_cycle():
    dist.init_process_group(DEFAULT, store=dist.HashStore(), rank=0, world_size=1)
    initialize_model_parallel("{}", gloo=False)
    print("backends:", dist.get_backend(), *(dist.get_backend(groups[it]) for it in ("tp", "pp")))
    destroy_model_parallel()
    print("groups left:", len(dist.distributed_c10d._world.pg_map))
    dist.destroy_process_group()

if __name__ == "__main__":
    print("arguments:", *sys.argv[1:])
    test_cycle()
"""


@pytest.fixture
def python(tmp_path):
    (tmp_path / "megatron/core").mkdir(parents=True)
    stand_in = Path(__file__).with_name("stand_in.py").read_text()
    (tmp_path / "megatron/core/parallel_state.py").write_text(stand_in)

    def run(*arguments, default="gloo"):
        (tmp_path / "program.py").write_text(f"DEFAULT = {default!r}\n{PROGRAM}")
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=120
        )
        return done.returncode, done.stdout + done.stderr

    return run


def test_the_launcher_runs_a_script_with_its_own_arguments(python):
    status, output = python("-m", "cohort.launch", "--keep-nccl=pp", "program.py", "--track", "-m")
    assert status == 0, output
    assert "arguments: --track -m\nbackends: gloo cohort gloo\ngroups left: 2" in output


def test_the_launcher_can_serve_a_default_group_that_asks_for_nccl(python):
    status, output = python("-m", "cohort.launch", "--all-groups", "-m", "program", default="nccl")
    assert status == 0, output
    assert "backends: nccl cohort cohort\ngroups left: 1" in output


def test_the_launcher_names_a_missing_script(python):
    status, output = python("-m", "cohort.launch", os.devnull + "/nothing.py")
    assert status == 2 and "there is no script" in output


def test_pytest_takes_a_flag(python):
    status, output = python("-m", "pytest", "-s", "--cohort", "program.py")
    assert status == 0, output
    assert "backends: gloo cohort cohort\ngroups left: 2" in output
