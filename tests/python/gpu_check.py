"""One stage of gpu_check.sh, on one rank: gpu_check.py STAGE SECONDS RESULTS_FOLDER."""

import contextlib
import ctypes
import datetime
import faulthandler
import gc
import io
import json
import os
import statistics
import sys
import time
import traceback
from pathlib import Path

STAGE, SECONDS, RESULTS = sys.argv[1], float(sys.argv[2]), Path(sys.argv[3])
faulthandler.enable()
faulthandler.dump_traceback_later(SECONDS, exit=True)
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

import cohort.megatron  # noqa: E402
import cohort.torch  # noqa: E402
import collectives  # noqa: E402
import differential  # noqa: E402
import stand_in  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
import training  # noqa: E402

import cohort  # noqa: E402

DEVICE, REFERENCE = "cuda", "nccl"
TIMEOUT = datetime.timedelta(seconds=15)
failures = []


def say(text):
    if RANK == 0:
        print(text, flush=True)


@contextlib.contextmanager
def part(name):
    """Reports a failure and carries on."""
    began = time.monotonic()
    try:
        yield
    except Exception:
        failures.append(name)
        print(f"FAILED {name} on rank {RANK}\n{traceback.format_exc()}", end="", flush=True)
    else:
        say(f"ok {name} ({time.monotonic() - began:.1f} s)")


class Worlds:
    """Makes default groups in turn, and lets ranks meet without one."""

    def __init__(self):
        self.store, _, _ = next(dist.rendezvous("env://", timeout=2 * TIMEOUT))
        self.count = 0

    def start(self, backend, **keywords):
        self.count += 1
        store = dist.PrefixStore(f"world-{self.count}", self.store)
        keywords = {"timeout": TIMEOUT, **keywords}
        dist.init_process_group(backend, store=store, rank=RANK, world_size=SIZE, **keywords)

    def meet(self):
        self.count += 1
        if self.store.add(f"came-{self.count}", 1) == SIZE:
            self.store.set(f"all-{self.count}", "1")
        self.store.wait([f"all-{self.count}"])


def stall():
    """Keeps the current stream busy for some tens of milliseconds."""
    torch.cuda._sleep(60_000_000)


def check_stream_order():
    with torch.cuda.stream(torch.cuda.Stream()):
        for finish in (lambda work: work.wait(), lambda work: work.get_future().wait()):
            tensor = torch.zeros(1 << 18, device=DEVICE)
            if RANK == 0:
                stall()
            tensor += 1
            finish(dist.all_reduce(tensor, async_op=True))
            assert tensor.clone().eq(SIZE).all()


def check_tensors_stay_alive():
    """The input and the work are dropped while rank 0 is late, and memory is asked for again."""
    count = 1 << 22
    result = torch.empty(SIZE * count, device=DEVICE)
    if RANK == 0:
        stall()
    dist.all_gather_into_tensor(result, torch.ones(count, device=DEVICE), async_op=True)
    spoilers = [torch.zeros(count, device=DEVICE) for _ in range(4)]
    torch.cuda.synchronize()
    assert result.eq(1).all() and not any(map(torch.any, spoilers))


def check_capture():
    group = dist.new_group()
    tensor = torch.ones(8, device=DEVICE)
    dist.all_reduce(tensor[:1], group=group)
    graph = torch.cuda.CUDAGraph()
    cohort.torch.registry().attach_callback([cohort.torch.group_of(group)], graph.reset, "graph")
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor, group=group)
        dist.all_reduce(tensor, group=group, async_op=True).wait()
    tensor.fill_(1)
    graph.replay()
    assert tensor.eq(SIZE * SIZE).all()
    report = cohort.torch.destroy_groups([group]).check()
    assert report.forced is None, report


def check_dtensor_backward_in_each_lifetime():
    from torch.distributed.tensor import Shard, distribute_tensor

    for _ in range(3):
        with cohort.torch.Tracker():
            mesh = dist.DeviceMesh.from_group(dist.new_group(), DEVICE)
            x = distribute_tensor(
                torch.ones(SIZE, device=DEVICE), mesh, [Shard(0)]
            ).requires_grad_()
            (x * 2).sum().full_tensor().backward()
            assert x.grad.full_tensor().eq(2).all()


def check_memory_pools():
    """Memory that a pool gains after its registration is registered too."""
    for kind in ("buffer", "window"):
        group = dist.new_group()
        backend = group._get_backend(torch.device(DEVICE))
        pool = torch.cuda.MemPool(backend.mem_allocator)
        backend.register_mem_pool(pool, symm=kind == "window")
        with torch.cuda.use_mem_pool(pool):
            tensor = torch.ones(1024, device=DEVICE)
        dist.all_reduce(tensor, group=group)
        assert tensor.eq(SIZE).all() and backend._comm_ptr()
        assert cohort.torch.destroy_groups([group]).check().count(kind, "released") == 1


def stage_differential(worlds):
    worlds.start("cohort")
    theirs, (alone, _) = dist.new_group(backend=REFERENCE, timeout=TIMEOUT), dist.new_subgroups(1)
    for operation in differential.REDUCING + differential.MOVING:
        with part(operation.__name__):
            differential.check(operation, alone, DEVICE)
            ran, compared = differential.check(operation, dist.group.WORLD, DEVICE, theirs)
            say(f"{ran} cases, {compared} of them on the {REFERENCE} backend too")
    cohort.torch.destroy().check()


@contextlib.contextmanager
def hurried_world(worlds):
    """Gives a tensor of ones. Collectives are connected, and may take one second."""
    worlds.start("cohort")
    tensor = torch.ones(8, device=DEVICE)
    dist.all_reduce(tensor)
    tensor.fill_(1).sum().item()
    worlds.meet()
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=1))
    try:
        yield tensor
    finally:
        worlds.meet()
        dist.distributed_c10d._abort_process_group()


def read_after(tensor, collective, read):
    """What was read, or the error that came first."""
    try:
        collective(tensor)
        return read(tensor)
    except dist.DistBackendError as error:
        return error


def stage_faults(worlds):
    def unwaited(tensor):
        results.append(dist.all_reduce(tensor, async_op=True).get_future_result())
        torch.cuda.synchronize()

    results = []
    for name, collective, read in [
        ("tolist", dist.all_reduce, torch.Tensor.tolist),
        ("a checkpoint", dist.all_reduce, lambda it: torch.save(it, io.BytesIO())),
        ("an asynchronous call", unwaited, torch.Tensor.tolist),
    ]:
        with part(f"a timeout raises before {name} ends"), hurried_world(worlds) as tensor:
            if RANK == 0:
                got = read_after(tensor, collective, read)
                assert isinstance(got, dist.DistBackendError), got
                assert [it.wait() for it in results] == [1] * len(results)  # WorkResult.TIMEOUT
    for warned in (True, False):
        with part(f"a late rank, warned: {warned}"), hurried_world(worlds) as tensor:
            if not warned:  # The control. What it gives depends on NCCL's transport.
                cohort.torch.registry()._notices.stop()
            if RANK == 0:
                read_after(tensor, dist.all_reduce, torch.Tensor.tolist)
            worlds.meet()
            if RANK != 0:
                got = read_after(tensor, dist.all_reduce, torch.Tensor.tolist)
                print(f"the late rank got {str(got)[:100]}", flush=True)
                assert not warned or isinstance(got, dist.DistBackendError)


def stage_collectives(worlds):
    worlds.start("cohort")
    say(cohort.torch.registry().info())
    theirs = dist.new_group(backend=REFERENCE, timeout=TIMEOUT)
    for case in collectives.CASES:
        with part(f"{case.__name__} equals the {REFERENCE} backend's"):
            for asynchronous in (False, True):
                got = collectives.check(case, dist.group.WORLD, DEVICE, asynchronous)
                wanted, _ = case(collectives.Setting(theirs, DEVICE, asynchronous))
                torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    for check in (
        check_stream_order,
        check_tensors_stay_alive,
        check_capture,
        check_dtensor_backward_in_each_lifetime,
        check_memory_pools,
    ):
        with part(check.__name__.removeprefix("check_")):
            check()
    with part("teardown"):
        say(cohort.torch.destroy().check())


def stage_lifecycle(worlds):
    with part("device_id and a mesh that splits"):
        worlds.start("cohort", device_id=torch.device(DEVICE, torch.cuda.current_device()))
        mesh = dist.init_device_mesh(DEVICE, (SIZE, 1))
        collectives.check(collectives.broadcast, mesh.get_group(0), DEVICE, True)
        dist.destroy_process_group()
    with part(f"Megatron's groups on Cohort under a {REFERENCE} default group"):
        worlds.start(REFERENCE)
        cohort.megatron.enable(parallel_state=stand_in)
        stand_in.initialize_model_parallel(f"{{tp: {SIZE}}}", timeout=TIMEOUT)
        collectives.check(collectives.all_gather_tensor, stand_in.groups["tp"], DEVICE, False)
        stand_in.destroy_model_parallel().check()
        dist.destroy_process_group()
        assert not cohort.registry.open_registries


def stage_training(worlds):
    worlds.start("cohort")
    groups = dist.group.WORLD, dist.new_group(backend=REFERENCE, timeout=TIMEOUT)
    for wrap in (training.under_ddp, training.under_fsdp2):
        with part(wrap.__name__):
            trainers = [training.Trainer(wrap, it, DEVICE, 1024, 4, 2048) for it in groups]
            losses, times = ([], []), ([], [])
            # In turns, and in either order, so that drift hits both alike.
            began = time.monotonic()
            for turn in range(40):
                for side in (0, 1) if turn % 2 else (1, 0):
                    torch.cuda.synchronize()
                    start = time.perf_counter()
                    losses[side].extend(trainers[side].step() for _ in range(2))
                    torch.cuda.synchronize()
                    times[side].append((time.perf_counter() - start) / 2)
                late = torch.tensor(
                    [float(turn >= 5 and time.monotonic() - began > 6)], device=DEVICE
                )
                dist.all_reduce(late)
                if late.item():
                    break
            ours, theirs = (statistics.median(it[2:]) for it in times)
            say(
                f"{wrap.__name__}: {ours * 1e3:.2f} ms a step against {theirs * 1e3:.2f} ms, ratio "
                f"{ours / theirs:.3f} (target 1.03) over {len(losses[0])} steps; "
                f"loss {losses[0][0]:.6f} to {losses[0][-1]:.6f}"
            )
            torch.testing.assert_close(*losses, rtol=1e-5, atol=0)
            assert losses[0][-1] < losses[0][0]
    cohort.torch.destroy().check()


def run_cycles(worlds, backend, mode, count):
    """Each makes Megatron's 20 groups, reduces on those with several members, and destroys them."""
    worlds.start(backend)
    cohort.megatron.enable(mode, parallel_state=stand_in)
    tensor = torch.ones(8, device=DEVICE)
    times, samples = [], []
    with cohort.Witness(torch.cuda.current_device()) as witness:
        for _ in range(count):
            worlds.meet()
            start = time.perf_counter()
            stand_in.initialize_model_parallel(gloo=False, timeout=TIMEOUT)
            made = time.perf_counter()
            for group in stand_in.groups.values():
                if group.size() > 1:
                    dist.all_reduce(tensor.fill_(1), group=group)
                    assert tensor[0].item() == group.size()
            used = time.perf_counter()
            report = stand_in.destroy_model_parallel().check()
            times.append(time.perf_counter() - start)
            say(f"{mode}: {times[-1]:.3f} s (make {made - start:.3f}, use {used - made:.3f})")
            assert report.forced is None, report
            gc.collect()
            worlds.meet()
            samples.append(witness.take())
    say(f"after the second cycle: {samples[1]}\nafter the last: {samples[-1]}")
    return statistics.median(times[1:]), witness, samples


def stage_baseline(worlds):
    median, _, _ = run_cycles(worlds, REFERENCE, "track", 4)
    if RANK == 0:
        (RESULTS / "baseline.json").write_text(json.dumps(median))
    cohort.torch.destroy().check()


def stage_cycles(worlds):
    median, witness, samples = run_cycles(worlds, "cohort", "cohort", 20)
    with part("20 cycles stay flat"):
        assert witness.growth(samples) == {}, witness.growth(samples)
    with part("at least 1.5 times as fast"):
        baseline = json.loads((RESULTS / "baseline.json").read_text())
        say(f"a cycle takes {median:.3f} s against {baseline:.3f} s: {baseline / median:.2f} times")
        assert baseline / median >= 1.5
    cohort.torch.destroy().check()


def main():
    # Ranks can share a GPU if NCCL takes them for hosts, or if cohort-switch shows each its own.
    if torch.cuda.device_count() < SIZE and not hasattr(
        ctypes.CDLL("libcuda.so.1"), "cohortSwitchReadPool"
    ):
        os.environ.update(NCCL_HOSTID=f"host{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(RANK % torch.cuda.device_count())
    gc.freeze()  # Collecting after each cycle need not walk through all of PyTorch.
    with part(STAGE):
        worlds = Worlds()
        globals()["stage_" + STAGE](worlds)
        worlds.meet()
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
