"""The emulated node as a process sees it: its GPU, NVML, multicast objects, slots and faults."""

import json
import os
import subprocess
import threading

import pytest

from tests.switch.harness import inside, python, switch


@pytest.mark.parametrize(
    "launcher", ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"]
)
def test_a_process_gets_the_gpu_of_its_local_rank_and_a_ninth_is_refused(launcher):
    def body(r):
        print(r.bus_id())

    assert switch("env", f"{launcher}=5", *python(body)).stdout == "0000:a5:00.0\n"
    done = switch("env", f"{launcher}=8", *python(body))
    assert (done.returncode, done.stdout) == (3, "")
    assert f"{launcher} is 8, but the emulated node has 8 GPUs" in done.stderr


def test_without_a_launcher_living_processes_get_different_gpus():
    def body(r):
        assert r.bus_id() == "0000:a0:00.0"
        child = ["python3", "-c", "from tests.switch import rank; print(rank.bus_id())"]
        assert [subprocess.check_output(child) for _ in range(2)] == [b"0000:a1:00.0\n"] * 2

    inside(body)


def test_the_runtime_sees_the_one_real_device_and_callers_by_name_see_eight():
    def body(r):
        assert r.output(r.c_int, r.look_up("cuDeviceGetCount")) == 1
        assert r.output(r.c_int, r.cuda.cuDeviceGetCount) == 8
        assert r.output(r.c_int, r.cuda.cuDeviceGet, 7) == 0
        assert r.output(r.c_int, r.look_up("cuDeviceGetAttribute"), 132, 0) == 1
        name = r.output(r.ctypes.c_char * 64, r.cuda.cuDeviceGetName, 64, 0)
        assert name == b"Simulated GPU on an emulated NVSwitch"
        true, own = r.uuid(r.look_up("cuDeviceGetUuid")), r.uuid(r.cuda.cuDeviceGetUuid_v2)
        assert true != own
        versions = [r.look_up("cuDeviceGetUuid", version) for version in (9020, 12090)]
        assert [r.uuid(each, by=r.nccl) for each in versions] == [true, true]
        r.bus_id(by=r.nccl)
        assert [r.uuid(each, by=r.nccl) for each in versions] == [own, own]
        assert [r.uuid(each) for each in versions] == [true, true]

    inside(body, env={"LOCAL_RANK": "3", "TEST_NCCL_VERSION": "23007"})


@pytest.mark.parametrize(("code", "version"), [("22605", "2.26.5"), ("23203", "2.32.3")])
def test_an_nccl_that_the_switch_cannot_serve_is_refused(code, version):
    def body(r):
        r.bus_id(by=r.nccl)
        raise AssertionError

    said = inside(body, status=3, env={"TEST_NCCL_VERSION": code})
    assert f"libcaller.so is NCCL {version}, and the switch serves 2.27 to 2.30" in said


def test_nvml_shows_nccl_eight_gpus_and_all_others_the_real_one():
    def body(r):
        def handle(function, key, by):
            found = r.c_uint64()
            assert by(function, key, r.byref(found)) == 0
            return found.value

        nvml, number = r.nvml, r.c_int()
        real = handle(nvml.nvmlDeviceGetHandleByIndex_v2, 0, r.program)
        assert r.output(r.c_int, nvml.nvmlDeviceGetCount_v2) == 1
        assert r.program(nvml.nvmlDeviceGetTemperature, real, 0, r.byref(number)) == 0
        assert number.value == 37
        assert handle(nvml.nvmlDeviceGetHandleByPciBusId_v2, b"0000:A2:00.0", r.program) == real

        assert r.output(r.c_int, nvml.nvmlDeviceGetCount_v2, by=r.nccl) == 8
        gpus = [handle(nvml.nvmlDeviceGetHandleByIndex, index, r.nccl) for index in range(8)]
        assert (len(set(gpus)), gpus[2]) == (8, real)
        assert handle(nvml.nvmlDeviceGetHandleByPciBusId, b"0000:a6:00.0", r.nccl) == gpus[6]
        ask = nvml.nvmlDeviceGetCudaComputeCapability
        assert r.nccl(ask, gpus[6], r.byref(number), r.byref(r.c_int())) == 0
        assert number.value == 9

    inside(body, env={"LOCAL_RANK": "2"})


def test_a_slot_is_taken_at_the_first_bind_and_returns_with_the_last_reference():
    def body(r):
        handle = r.create()
        assert (r.pool()["objects"], r.pool()["in_use"]) == (1, 0)
        assert r.bind(handle) == r.bind(handle, r.UNIT) == 0
        descriptor = r.exported(handle)
        copy = r.imported(descriptor)
        address = r.mapped(copy)
        for drop in (
            lambda: r.program(r.cuda.cuMulticastUnbind, handle, 0, 0, r.UNIT),
            lambda: r.release(handle),
            lambda: r.release(copy),
            lambda: r.program(r.cuda.cuMemUnmap, address, r.UNIT),
        ):
            assert drop() == 0
            assert r.pool()["in_use"] == 1
        os.close(descriptor)
        assert (r.pool()["objects"], r.pool()["in_use"]) == (0, 0)

    said = inside(body, "--gate")
    assert "peak 1 of 128 slots; left unreleased: 0 slots and 0 of 1 multicast object" in said


def test_plain_or_unknown_memory_cannot_be_bound_by_address():
    def body(r):
        assert r.program(r.cuda.cuCtxSetCurrent, r.retain_context()) == 0
        plain = r.output(r.c_uint64, r.cuda.cuMemAlloc_v2, r.UNIT)
        for address in (plain, r.UNIT):
            result = r.program(r.cuda.cuMulticastBindAddr, r.create(), 0, address, r.UNIT, 0)
            assert result == r.INVALID_VALUE

    assert "peak 0" in inside(body)


def test_an_empty_pool_refuses_an_object_for_all_its_members():
    def body(r):
        first, late = r.bound(), r.create()
        assert r.bind(late) == r.OUT_OF_MEMORY
        assert r.release(first) == 0
        assert r.bind(r.imported(r.exported(late))) == r.OUT_OF_MEMORY
        r.bound()

    assert "peak 1 of 1 slots" in inside(body, "--slots=1")


def test_a_bind_waits_for_all_devices():
    def body(r):
        handle = r.create(added=1)
        binding = threading.Thread(target=r.bind, args=[handle])
        binding.start()
        binding.join(0.1)
        assert binding.is_alive()
        assert r.program(r.cuda.cuMulticastAddDevice, handle, 0) == 0
        binding.join()
        assert r.pool()["in_use"] == 1

    inside(body)


def test_wrong_calls_fail_and_a_released_handle_never_reaches_the_driver():
    def body(r):
        def create(**wanted):
            return r.program(
                r.cuda.cuMulticastCreate, r.byref(r.c_uint64()), r.properties(**wanted)
            )

        assert create(handle_types=8) == r.NOT_PERMITTED
        handle = r.bound()
        results = [create(devices=1), create(devices=9), create(size=1), create(size=0)]
        results += [r.bind(handle), r.bind(handle, 2 * r.UNIT), r.bind(handle, r.UNIT, 1)]
        results.append(r.program(r.cuda.cuMulticastAddDevice, handle, 0))
        results.append(r.program(r.cuda.cuMulticastUnbind, handle, 0, r.UNIT, r.UNIT))
        assert r.release(handle) == 0
        results += [r.release(handle), r.bind(handle)]
        share = r.cuda.cuMemExportToShareableHandle
        results.append(r.program(share, r.byref(r.c_int()), handle, 1, 0))
        assert set(results) == {r.INVALID_VALUE}, results

    inside(body, "--gate")


def test_what_a_process_holds_to_its_end_is_left_though_the_slot_returns(tmp_path):
    def body(r):
        for _ in range(2):
            assert r.release(r.bound(by=r.nccl)) == 0
        child = "import os; from tests.switch import rank as r; r.bound(r.nccl); os._exit(0)"
        subprocess.run(["python3", "-c", child], check=True)
        assert r.pool()["in_use"] == 0
        r.create()

    assert "left unreleased: 1 slot and 2 of 4 multicast objects" in inside(body)
    inside(body, "--gate", f"--json={tmp_path}/pool.json", status=1)
    report = json.loads((tmp_path / "pool.json").read_text())
    expected = {"peak_slots": 1, "slots_left": 1, "objects_left": 2, "times_emptied": 2}
    assert {name: report[name] for name in expected} == expected


def test_faults_strike_the_chosen_calls_of_the_chosen_caller_and_rank(tmp_path):
    def body(r):
        results = [r.bind(r.create(), by=by) for by in [r.program, r.nccl] * 4]
        assert results == [0, 0, 0, 802, 0, 802, 0, 0], results
        r.cuda.cohortSwitchSetFaults(b"call=cuMulticastCreate,action=exit:9")
        r.create()

    inside(
        body,
        "--fault=call=cuMulticastBindMem, ranks=1+4, by=nccl, nth=2-3, action=error:802",
        "--fault=call=cuMulticastCreate,ranks=0,action=hang;call=cuMulticastBindMem,action=delay:1",
        f"--log={tmp_path}/log",
        status=9,
        env={"LOCAL_RANK": "4"},
    )
    line = "gpu=4 by=nccl call=cuMulticastBindMem result=802 slots=3 objects=4\n"
    assert line in (tmp_path / "log").read_text()
