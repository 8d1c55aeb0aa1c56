"""No kernel that might use multicast reaches the driver, by any route."""

import os
import subprocess
import sys

import pytest

from tests.switch.harness import inside, switch


def test_harmless_kernels_run_by_every_route_beside_nccls_multicast():
    def body(r):
        r.mapped(r.bound(by=r.nccl), by=r.nccl)
        for name in ("add", "Kadd", "_Z21ncclDevKernel_Generic"):
            assert list(r.fates(name)) == ["ran"]
        assert len(r.fates("add")["ran"]) == 20
        assert r.launch_graph() == "ran"

    assert "refus" not in inside(body)


def test_kernels_are_refused_by_name_and_the_run_fails_though_the_program_goes_on():
    def body(r):
        r.bound(by=r.nccl)
        for name in ("ncclSymkDevKernel_AllReduce", "KncclSymDevKernel", "multimem_sum", "?"):
            assert list(r.fates(name)) == ["refused"]

    assert "the first: refused to launch ncclSymkDevKernel_AllReduce" in inside(body, status=3)


def test_no_kernel_of_the_programs_runs_while_it_has_a_multicast_mapping_of_its_own():
    def body(r):
        assert list(r.fates("add")) == ["ran"]
        address = r.mapped(r.bound())
        assert list(r.fates("add")) == ["refused"]
        assert r.launch_graph() == "refused"
        assert list(r.fates("ncclDevKernel")) == ["ran"]
        assert r.program(r.cuda.cuMemUnmap, address, r.UNIT) == 0
        assert list(r.fates("add")) == ["ran"]
        assert r.launch_graph() == "ran"

    assert "has mapped a multicast object itself" in inside(body, status=3)


def test_a_kernel_that_is_given_the_windows_multicast_address_is_refused():
    def body(r):
        address = r.mapped(r.create(by=r.nccl), by=r.nccl)
        for name in ("add", "Kadd"):
            assert list(r.fates(name, address + 64)) == ["refused"]
            opaque = {"cuLaunch", "cuLaunchGrid", "cuLaunchGridAsync"}
            assert r.fates(name, address + r.UNIT)["refused"] == opaque
        assert r.launch_packed("add", address) == "refused"
        assert r.launch_packed("add", address - 8) == "ran"

    assert "multicast address of NCCL's windows" in inside(body, status=3)


@pytest.mark.parametrize(
    "change", ["NCCL_ALGO=NVLS", "NCCL_ALGO=", "NCCL_TUNER_PLUGIN=mine", "NCCL_ENV_PLUGIN=mine"]
)
def test_nccls_kernels_are_refused_for_good_once_a_communicator_was_made_unsteered(change):
    def body(r):
        name, _, value = os.environ["CHANGE"].partition("=")
        steered, os.environ[name] = os.environ[name], value
        r.bound(by=r.nccl)
        os.environ[name] = steered
        assert list(r.fates("ncclDevKernel")) == ["refused"]

    assert f"since {change.partition('=')[0]} is" in inside(body, status=3, env={"CHANGE": change})


def test_a_communicator_that_shares_its_parents_objects_is_checked_too():
    def body(r):
        r.bound(by=r.nccl)
        os.environ["NCCL_ALGO"] = "NVLS"
        r.bus_id(by=r.nccl)
        os.environ["NCCL_ALGO"] = "Ring"
        assert list(r.fates("ncclDevKernel")) == ["refused"]

    inside(body, status=3)


@pytest.mark.parametrize("algorithms", ["NVLS", "Ring,NVLSTree", "^Ring", "ring;allreduce:nvls"])
def test_an_nccl_algo_that_allows_nvls_is_refused_at_the_start(algorithms):
    done = switch("echo", "ran", env={"NCCL_ALGO": algorithms})
    assert (done.returncode, done.stdout) == (2, "")
    assert "so NCCL might choose NVLS" in done.stderr


def test_a_harmless_nccl_algo_is_kept_and_dry_runs_set_none():
    assert switch("printenv", "NCCL_ALGO", env={"NCCL_ALGO": "tree"}).stdout == "tree\n"
    assert switch("--dry", "printenv", "NCCL_ALGO", "NCCL_SYM_KERNEL").stdout == ""


def test_a_dry_run_refuses_nccls_kernels_alone():
    def body(r):
        assert list(r.fates("ncclDevKernel")) == ["refused"]
        assert list(r.fates("add")) == ["ran"]

    assert "ncclGroupSimulateEnd" in inside(body, "--dry", status=3)


def test_skipped_kernels_succeed_without_reaching_the_driver():
    def body(r):
        assert r.launch_packed("ncclDevKernel", 0) == "skipped"
        assert r.launch_packed("ncclSymkDevKernel", 0) == "skipped"
        assert r.launch_packed("add", 0) == "ran"

    said = inside(body, "--skip_kernels")
    assert "its results are wrong" in said
    assert "skipped 2 of NCCL's kernels" in said


def test_a_launch_function_that_the_switch_does_not_know_is_refused():
    def body(r):
        assert r.look_up("cuLaunchOfTomorrow")() == r.NOT_SUPPORTED
        assert r.reached() == ""

    assert "newer than the switch" in inside(body, status=3)


def test_children_are_guarded_even_with_most_of_the_environment_gone():
    def body(r):
        code = "from tests.switch import rank as r; r.bound(); print(*r.fates('ncclDevKernel'))"
        kept = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "SIM_STATE")}
        said = subprocess.check_output([sys.executable, "-B", "-c", code], env=kept)
        assert said == b"refused\n"
        r.mapped(r.bound())
        if os.fork() == 0:
            os._exit(list(r.fates("add")) != ["refused"])
        assert os.wait()[1] == 0

    inside(body, status=3)
