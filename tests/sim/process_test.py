"""The simulator across whole processes: its launcher, misuse, death, exit and CUPTI."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

SIMULATE = ["tests/sim/simulate.sh", "tests/sim"]

PRELUDE = """
import os, threading, time
from ctypes import *
cuda, nccl = CDLL("libcuda.so.1"), CDLL("libnccl.so.2")
U, MIB2 = c_uint64, c_uint64(2 << 20)
class Id(Structure):
    _fields_ = [("words", U * 16)]
def made(function, *arguments):
    result = U()
    assert function(byref(result), *arguments) == 0
    return result
def start(device=0):
    assert cuda.cuInit(0) == 0
    cuda.cuCtxSetCurrent(made(cuda.cuDevicePrimaryCtxRetain, device))
def new_id():
    unique = Id()
    nccl.ncclGetUniqueId(byref(unique))
    return unique
def communicator():
    return made(nccl.ncclCommInitRankConfig, 1, new_id(), 0, None)
def memory(device=0):
    return made(cuda.cuMemCreate, MIB2, (c_int * 8)(1, 1, 1, device), U())
def mapping(handle):
    address = made(cuda.cuMemAddressReserve, MIB2, U(), U(), U())
    assert cuda.cuMemMap(address, MIB2, U(), handle, U()) == 0
    assert cuda.cuMemSetAccess(address, MIB2, (c_int * 3)(1, 0, 3), U(1)) == 0
    return address
def multicast(added=2):
    group = made(cuda.cuMulticastCreate, (U * 4)(2, 2 << 20, 1, 0))
    for device in range(added):
        assert cuda.cuMulticastAddDevice(group, device) == 0
    return group
def bind(group, handle):
    return cuda.cuMulticastBindMem(group, U(), handle, U(), MIB2, U())
def background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
"""


def simulate(*command, **env):
    return subprocess.run(
        [*SIMULATE, *command],
        env={**os.environ, **env},
        input="from stdin",
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )


def run(script, **env):
    return simulate(sys.executable, "-S", "-c", PRELUDE + textwrap.dedent(script), **env)


def check(script, **env):
    result = run(script, **env)
    assert result.returncode == 0, result.stderr


def test_launcher_passes_input_and_status_through_and_cleans_up():
    result = simulate("sh", "-c", 'test -d "$SIM_STATE" && echo "$SIM_STATE" && cat; exit 7')
    folder, echoed = result.stdout.splitlines()
    assert (result.returncode, echoed) == (7, "from stdin")
    assert not os.path.exists(folder)
    assert len(result.stderr.splitlines()) == 1
    assert "simulator" in result.stderr


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_launcher_passes_signals_on(sent):
    script = f"""
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [{int(sent)}])
print(flush=True)
os._exit(40 + signal.sigwait([{int(sent)}]))
"""
    # A test runner may start us with SIGINT ignored, which a shell can never undo.
    command = ["env", "--default-signal", *SIMULATE, sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        launcher.send_signal(sent)
        assert launcher.wait(timeout=30) == 40 + sent


MISUSES = {
    "c = communicator(); nccl.ncclCommDestroy(c); nccl.ncclCommDestroy(c)": "already destroyed",
    "c = communicator(); nccl.ncclCommAbort(c); made(lambda n: nccl.ncclCommCount(c, n))": (
        "ncclCommCount on a communicator that is already destroyed"
    ),
    "c = communicator(); nccl.ncclGroupStart(); nccl.ncclCommDestroy(c); nccl.ncclCommAbort(c)": (
        "after ncclCommDestroy has begun"
    ),
    """
    c = U()
    background(nccl.ncclCommInitRankConfig, byref(c), 2, new_id(), 0, None)
    while not c.value: time.sleep(0.001)
    nccl.ncclCommAbort(c)
    """: "while another thread is inside",
    "cuda.cuMemFree_v2(mapping(memory()))": "cuMemFree of memory from cuMemMap",
    "cuda.cuMemFree_v2(made(cuda.cuMemHostAlloc, U(8), 0))": "of memory from cuMemHostAlloc",
    "nccl.ncclMemFree(made(cuda.cuMemAlloc_v2, U(8)))": "not from ncclMemAlloc",
    "cuda.cuMemUnmap(mapping(memory()), U(4096))": "cuMemUnmap with size 4096",
    "m = memory(); cuda.cuMemRelease(m); cuda.cuMemRelease(m)": "already released",
    "g = multicast(); bind(g, memory()); cuda.cuMulticastUnbind(g, 0, U(), U(1))": "no binding has",
    "e = made(cuda.cuEventCreate, 0); cuda.cuEventDestroy_v2(e); cuda.cuEventQuery(e)": "an event",
}


@pytest.mark.parametrize(("script", "cause"), MISUSES.items(), ids=MISUSES.values())
def test_misuse_aborts_and_names_its_cause(script, cause):
    result = run("start()\n" + textwrap.dedent(script))
    assert result.returncode == 128 + signal.SIGABRT
    assert cause in result.stderr


@pytest.mark.parametrize("registered_first", [True, False])
def test_a_call_after_the_drivers_exit_handler_is_misuse(registered_first):
    handler = "CDLL(None)['__cxa_atexit'](cuda.cuCtxSynchronize, None, None)"
    result = run(f"{handler}; start()" if registered_first else f"start(); {handler}")
    assert ("after CUDA was unloaded" in result.stderr) == registered_first
    assert (result.returncode != 0) == registered_first


@pytest.mark.parametrize(
    "env",
    [
        {"SIM_FAULT": "call=cuInit,action=explode"},
        {"SIM_FAULT": "call=cuInit,rank=1,action=hang"},
        {"SIM_NVLS_SLOTS": "many"},
        {"SIM_NCCL_VERSION": "new"},
    ],
)
def test_a_bad_setting_is_named(env):
    result = run("start(); communicator()", **env)
    assert result.returncode == 2
    assert f"simulator: {next(iter(env))}" in result.stderr


def test_exit_and_delay_faults():
    assert run("start()", SIM_FAULT="call=cuInit,ranks=5,action=exit", RANK="5").returncode == 70
    check("start()", SIM_FAULT="call=cuInit,ranks=5,action=exit", RANK="4")
    check(
        "before = time.monotonic(); start(); assert time.monotonic() - before >= 0.2",
        SIM_FAULT="call=cuInit,action=delay:200",
    )


def test_destroy_waits_for_the_tick():
    check(
        """
        before = time.monotonic()
        nccl.ncclCommDestroy(communicator())
        assert time.monotonic() - before >= 0.2
        """,
        SIM_TEARDOWN_MS="200",
    )


def test_nccl_on_a_thread_with_no_context_makes_one_on_device_0():
    check("""
        start(1)
        c = communicator()
        active = lambda: made(lambda n: cuda.cuDevicePrimaryCtxGetState(0, byref(U()), n)).value
        assert not active()
        background(nccl.ncclCommDestroy, c).join()
        assert active()
    """)


def test_settings_shape_the_device():
    check(
        """
        start()
        assert made(cuda.cuDeviceGetCount).value == 2
        assert made(cuda.cuDeviceGetAttribute, 132, 0).value == 0
        held = made(cuda.cuMemAlloc_v2, U(3 << 20))
        assert cuda.cuMemAlloc_v2(byref(U()), MIB2) == 2
        cuda.cuMemFree_v2(held)
        fabric, handle = (U * 8)(), made(cuda.cuMemCreate, MIB2, (c_int * 8)(1, 8, 1, 0), U())
        assert cuda.cuMemExportToShareableHandle(fabric, handle, 8, U()) == 0
        U.from_address(mapping(handle).value).value = 42
        twin = mapping(made(cuda.cuMemImportFromShareableHandle, fabric, 8))
        assert U.from_address(twin.value).value == 42
        """,
        SIM_GPUS="2",
        SIM_MULTICAST="0",
        SIM_GPU_MIB="4",
        SIM_FABRIC="1",
    )


def test_a_bind_waits_for_all_devices_and_a_write_reaches_each():
    check("""
        start()
        group, parts = multicast(added=1), [memory(0), memory(1)]
        binding = background(bind, group, parts[0])
        binding.join(0.05)
        assert binding.is_alive() and cuda.simSlotsInUse() == 0
        cuda.cuMulticastAddDevice(group, 1)
        binding.join()
        assert bind(group, parts[1]) == 0 and cuda.simSlotsInUse() == 1
        assert cuda.cuMemsetD8Async(mapping(group), 7, U(1), None) == 0
        cuda.cuCtxSynchronize()
        assert [U.from_address(mapping(part).value).value for part in parts] == [7, 7]
    """)


def test_an_exported_descriptor_holds_the_slot():
    check(
        """
        start()
        group = multicast()
        assert bind(group, memory()) == 0
        descriptor = made(cuda.cuMemExportToShareableHandle, group, 1, U())
        cuda.cuMemRelease(group)
        assert bind(multicast(), memory()) == 2
        os.close(descriptor.value)
        assert bind(multicast(), memory()) == 0
        """,
        SIM_NVLS_SLOTS="1",
    )


def test_a_killed_rank_on_nvlink_gives_no_error_and_its_slots_return():
    check("""
        read, write = os.pipe()
        peer = os.fork()
        start(int(peer == 0))
        if peer:
            unique = new_id()
            os.write(write, unique)
        else:
            unique = Id.from_buffer_copy(os.read(read, 128))
            assert bind(multicast(), memory(1)) == 0
        c = made(nccl.ncclCommInitRankConfig, 2, unique, int(peer == 0), None)
        data = made(cuda.cuMemAlloc_v2, U(4))
        reduce = lambda: nccl.ncclAllReduce(data, data, U(1), 2, 0, c, None)
        state = lambda: made(lambda error: nccl.ncclCommGetAsyncError(c, error)).value
        assert reduce() == 0 and cuda.cuCtxSynchronize() == 0
        if peer == 0:
            time.sleep(60)
        assert reduce() == 0 and state() == 0 and cuda.simSlotsInUse() == 2
        os.kill(peer, 9)
        os.waitpid(peer, 0)
        time.sleep(0.3)
        assert state() == 0
        assert nccl.ncclCommAbort(c) == 0 and cuda.simSlotsInUse() == 0
    """)


def test_a_process_frozen_or_killed_at_any_point_holds_nobody_up():
    check("""
        peer = os.fork()
        start()
        while peer == 0:
            cuda.simSlotsInUse()
        for _ in range(20):
            os.kill(peer, 18)  # SIGCONT
            time.sleep(0.002)
            os.kill(peer, 19)  # SIGSTOP
            os.waitpid(peer, os.WUNTRACED)
            cuda.cuMemRelease(memory())
        os.kill(peer, 9)
        assert bind(multicast(), memory()) == 0
    """)


def test_cupti_takes_one_subscriber_and_shows_it_nccls_calls():
    subscribe = """
        cupti, seen, handle = CDLL("libcupti.so.13"), [], U()
        @CFUNCTYPE(None, c_void_p, c_int, c_int, POINTER(c_int))
        def callback(_, domain, call, data):
            seen.append((call, data[0]))
        first = cupti.cuptiSubscribe(byref(handle), callback, None)
    """
    check(subscribe + "    assert first == 39", SIM_CUPTI_TAKEN="1")
    check(
        subscribe
        + """
        assert first == 0 and cupti.cuptiSubscribe(byref(U()), callback, None) == 39
        for call in (549, 550):
            cupti.cuptiEnableCallback(1, handle, 1, call)
        nccl.ncclCommDestroy(communicator())
        cupti.cuptiUnsubscribe(handle)
        memory()
        assert seen == [(549, 0), (549, 1), (550, 0), (550, 1)], seen
        """
    )
