"""cohort-switch's command line: what it says, passes on, cleans up and refuses."""

import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import launch
from tests.switch.harness import TOOL, switch


def test_it_says_what_is_emulated_and_passes_on_input_output_and_status():
    done = switch("sh", "-c", "cat; exit 7", stdin="text")
    assert (done.returncode, done.stdout) == (7, "text")
    assert "NVSwitch node is emulated on one Simulated GPU" in done.stderr
    assert "NVLS not exercised" in done.stderr


def test_a_gate_that_saw_no_multicast_does_not_pass():
    assert [switch(*flags, "true").returncode for flags in ([], ["--gate"])] == [0, 3]


def test_a_missing_command_gives_the_shells_status():
    done = switch("no-such-program")
    assert done.returncode == 127
    assert "cannot run no-such-program" in done.stderr


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_reaches_the_command_and_the_folder_is_removed(sent):
    script = 'dirname "$NCCL_TOPO_FILE"; exec sleep 60'
    command = launch.command("sim", 0, *TOOL, "sh", "-c", "echo $PPID; " + script)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as job:
        tool, folder = job.stdout.readline().strip(), Path(job.stdout.readline().strip())
        assert (folder / "libcuda.so.1").exists()
        subprocess.run(["sh", "-c", f"kill -{sent.value} {tool}"], check=True)
        assert "emulated pool" in job.communicate(timeout=30)[1]
    assert job.returncode == 128 + sent
    assert not folder.exists()


def test_of_several_gpus_the_command_sees_the_first():
    command = ["env", "CUDA_VISIBLE_DEVICES=5,2", *TOOL, "printenv", "CUDA_VISIBLE_DEVICES"]
    assert launch.launch("sim", 0, *command).stdout == "5\n"


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"SIM_GPUS": "0"}, "CUDA_ERROR_NO_DEVICE"),
        ({"TEST_ATTRIBUTE_75": "8"}, "needs a Hopper GPU"),
        ({"TEST_ATTRIBUTE_20": "3"}, "processes cannot share it"),
    ],
)
def test_it_refuses_a_machine_where_it_cannot_work(env, cause):
    done = switch("echo", "ran", env=env)
    assert (done.returncode, done.stdout) == (3, "")
    assert "the switch cannot work here" in done.stderr
    assert cause in done.stderr


def test_it_refuses_a_machine_without_a_gpu():
    done = launch.launch("host", 0, "tools/cohort-switch", "true")
    assert done.returncode == 3
    assert "the switch cannot work here" in done.stderr


def test_it_refuses_to_run_inside_itself_or_a_launcher():
    assert "under cohort-switch already" in switch("tools/cohort-switch", "true").stderr
    done = switch("true", env={"OMPI_COMM_WORLD_LOCAL_SIZE": "4"})
    assert done.returncode == 2
    assert "put cohort-switch before the launcher" in done.stderr


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--slots=-1", "--slots"),
        ("--slots=5000", "4096"),
        ("--json=/no/such/folder/pool.json", "/no/such/folder"),
        ("--fault=;", "empty"),
        ("--fault=bind", '"bind" does not begin with call='),
        ("--fault=call=cuInit,action=hang", '"call=cuInit" should give cuMulticastCreate'),
        ("--fault=call=cuMulticastCreate", "needs action="),
        ("--fault=action=hang", "needs call="),
        ("--fault=action=error:0", "error:CODE"),
        ("--fault=action=hang,action=exit", "repeats a setting"),
        ("--fault=ranks=8", "from 0 to 7"),
        ("--fault=nth=3-2", "a range such as"),
        ("--fault=by=me", "nccl or program"),
        pytest.param("--fault=" + "call=cuMulticastCreate,action=hang;" * 200, "4095", id="long"),
    ],
)
def test_a_bad_flag_is_named_and_nothing_runs(flag, cause):
    done = switch(flag, "echo", "ran")
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


def test_it_needs_a_command():
    assert switch().returncode == 2
