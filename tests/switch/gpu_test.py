"""The switch over a real driver. No kernel here would do harm if the guard let it through."""

import importlib.util
import shutil

import pytest

from tests.support import launch
from tests.switch.harness import python


def switch(*arguments):
    return launch.launch("gpu", 0, "tools/cohort-switch", *arguments)


@pytest.fixture(scope="module", autouse=True)
def machine():
    if "cannot work here" in (said := switch("true").stderr):
        pytest.skip(said)


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


def expect(status, *arguments):
    done = switch(*arguments)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs nvidia-smi")
def test_nvidia_smi_sees_the_real_gpus():
    query = ["nvidia-smi", "--query-gpu=name,uuid,pci.bus_id", "--format=csv"]
    assert expect(0, *query).stdout == launch.launch("gpu", 0, *query).stdout != ""


@needs("pynvml")
def test_pynvml_reads_the_real_gpu():
    def body(_):
        import pynvml

        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
        assert pynvml.nvmlDeviceGetMemoryInfo(gpu).total > 0
        assert pynvml.nvmlDeviceGetCudaComputeCapability(gpu) == (9, 0)

    expect(0, *python(body))


def test_the_guard_reads_real_kernels_names_and_parameters():
    def body(r):
        assert r.program(r.cuda.cuCtxSetCurrent, r.retain_context()) == 0
        windows = r.mapped(r.create(by=r.nccl), by=r.nccl)
        for load in (r.idle_function, r.idle_kernel):
            assert r.launch_with(load("idle"), 0) == 0
            assert r.launch_with(load("idle"), windows) == r.NOT_PERMITTED
            assert r.launch_with(load("ncclSymIdle"), 0) == r.NOT_PERMITTED
        assert r.cuda.cuCtxSynchronize() == 0

    assert "4 refusals" in expect(3, *python(body)).stderr


@needs("torch")
def test_the_cuda_runtimes_launches_and_graphs_pass_the_guard():
    def body(r):
        import torch

        def refused(action):
            try:
                action()
            except RuntimeError:
                return True
            return False

        one = torch.ones(4, device="cuda")
        r.mapped(r.create(by=r.nccl), by=r.nccl)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            two = one + one
        graph.replay()
        assert (two * two).tolist() == [4] * 4
        r.mapped(r.bound())
        assert refused(lambda: one + one)
        assert refused(graph.replay)

    assert "2 refusals" in expect(3, *python(body)).stderr


@needs("torch")
@pytest.mark.parametrize(("ending", "status", "left"), [("destroy", 0, 0), ("drop", 1, 1)])
def test_the_gate_judges_a_job_under_torchrun(ending, status, left):
    torchrun = ["python3", "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    job = [*torchrun, "--nproc_per_node=3", "tests/switch/torch_job.py", ending]
    said = expect(status, "--gate", *job).stderr
    assert f"peak 1 of 128 slots; left unreleased: {left} slot" in said
