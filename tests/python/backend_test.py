"""The torch.distributed backend and the Megatron adapter. Each of four MPI ranks runs it."""

import datetime
import gc
import itertools
import json
import os
import pickle
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cohort.megatron
import cohort.torch
import collectives
import differential
import flight
import pytest
import stand_in
import torch
import torch.distributed as dist
import torch.distributed.tensor
import torch.testing._internal.distributed.fake_pg  # Registers the backend "fake".
import training
from stand_in import destroy_model_parallel  # By name, before the adapter is switched on.

import cohort

RANK, SIZE = int(os.environ["OMPI_COMM_WORLD_RANK"]), int(os.environ["OMPI_COMM_WORLD_SIZE"])
WORLDS = itertools.count()
os.environ["TORCH_FR_BUFFER_SIZE"] = "2000"  # PyTorch 2.9 records nothing unasked.
torch.set_num_threads(1)
gc.freeze()  # Collecting after each cycle need not walk through all of PyTorch.


def start(backend="cohort", seconds=60, **keywords):
    store = dist.FileStore(f"{os.environ['TMPDIR']}/store-{next(WORLDS)}", SIZE)
    timeout = datetime.timedelta(seconds=seconds)
    dist.init_process_group(
        backend, store=store, rank=RANK, world_size=SIZE, timeout=timeout, **keywords
    )


@pytest.fixture
def world():
    start()
    yield dist.group.WORLD
    cohort.torch.destroy().check()
    assert not cohort.registry.open_registries


@pytest.fixture
def adapter():
    made = cohort.megatron.enable(parallel_state=stand_in)
    yield made
    made.disable()


def total(group=None):
    tensor = torch.ones(1)
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def communicators():
    return cohort.torch.registry().inventory().count("communicator")


@pytest.mark.parametrize("case", collectives.CASES)
def test_collective(world, case):
    halves, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    for group, asynchronous in itertools.product((world, halves), (False, True)):
        collectives.check(case, group, "cpu", asynchronous)


@pytest.mark.parametrize("operation", differential.REDUCING + differential.MOVING)
def test_every_type_reduction_and_stride_gives_what_gloo_and_arithmetic_give(world, operation):
    ran, compared = differential.check(operation, world, "cpu", dist.new_group(backend="gloo"))
    assert ran > compared > 0 or operation is differential.all_to_all  # Gloo has none.
    differential.check(operation, dist.new_subgroups(1)[0], "cpu")


def test_a_shard_may_lie_anywhere_in_its_whole(world):
    whole = torch.full((SIZE,), float(RANK))
    dist.all_gather_into_tensor(whole, whole[:1])
    assert whole.tolist() == list(range(SIZE))
    dist.reduce_scatter_tensor(whole[:1], whole)
    assert whole[0] == RANK * SIZE


def test_a_factor_does_not_copy_the_tensor(world):
    tensor, factor = torch.ones(1 << 18), dist._make_nccl_premul_sum(torch.tensor([0.5]))
    with torch.profiler.profile(profile_memory=True) as profile:
        dist.all_reduce(tensor, factor)
        tensor.clone()
    large = [it.name for it in profile.events() if it.self_cpu_memory_usage >= tensor.nbytes]
    assert len(large) == 1 and tensor.eq(SIZE / 2).all()


def test_the_profiler_sees_each_collective(world, tmp_path):
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(5))
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    found = {it["name"]: it.get("args") for it in events}
    assert found["cohort:all_reduce"]["Input Dims"] == [[5]]
    told = found["record_param_comms"]
    assert (told["Collective name"], told["In msg nelems"]) == ("allreduce", 5)
    assert told["Group size"] == SIZE


def analyzed(name):
    """All ranks' flight records, as PyTorch's analyzer sees them."""
    folder = Path(os.environ["TMPDIR"], name)
    folder.mkdir(exist_ok=True)
    (folder / f"trace_{RANK}").write_bytes(pickle.dumps(flight.dump()))
    dist.barrier()
    return flight.analyze(folder)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_pytorchs_analyzer_matches_every_collective(world):
    halves, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    for case, group in itertools.product(collectives.CASES, (world, halves)):
        # The analyzer expects a lone message on all of a group's members, under any backend.
        if case is not collectives.send_and_receive or group is halves:
            collectives.check(case, group, "cpu", asynchronous=False)
    entries = flight.dump()["entries"]
    assert {it["state"] for it in entries} == {"completed"}
    matched, faulty = analyzed("sound")
    assert not faulty
    assert len({(it.group_id, it.collective_seq_id) for it in matched}) > 100


def test_pytorchs_analyzer_finds_the_rank_whose_tensor_differs(world):
    total()
    dist.all_reduce(torch.ones(2, 3) if RANK == 2 else torch.ones(3, 2))
    matched, (faulty,) = analyzed("differing")
    assert len(matched) == 1 and list(faulty.mismatch_collectives) == [2]


@pytest.mark.parametrize("size", [2000, 3])
def test_the_flight_record_joins_pytorchs_own_in_its_format(size, monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", str(size))
    start()
    gloo = dist.new_group(backend="gloo")
    for group in (None, gloo) * 5:
        total(group)
    record = flight.dump()
    entries = record["entries"]
    names = [it["profiling_name"] for it in entries]
    assert names == ["nccl:all_reduce", "gloo:all_reduce"] * min(size, 5)
    numbers = [it["record_id"] for it in entries]
    assert numbers == list(range(10 - len(entries), 10))
    ours, theirs = entries[-2:]
    assert ours.keys() == theirs.keys() and ours["pg_id"] != theirs["pg_id"]
    for key in ("input_sizes", "output_dtypes", "thread_id", "thread_name", "collective_seq_id"):
        assert ours[key] == theirs[key], key
    assert ours["frames"][0] == theirs["frames"][0] and ours["timeout_ms"] == 60000
    assert record["pg_config"]["0"] == {"name": "0", "desc": "default_pg", "ranks": "[0, 1, 2, 3]"}
    assert "frames" not in flight.dump(includeStackTraces=False)["entries"][-2]
    assert "entries" not in flight.dump(includeCollectives=False)

    text = json.loads(torch._C._distributed_c10d._dump_fr_trace_json())
    assert text["pg_status"][str(ours["pg_id"])]["last_completed_collective"] == "5"
    del ours["frames"]
    assert text["entries"][-2] == json.loads(json.dumps({**ours, "time_discovered_started_ns": 0}))
    cohort.torch.destroy().check()


def test_the_flight_recorder_can_be_turned_off_and_names_a_bad_size(monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "many")
    with pytest.raises(cohort.Error, match="TORCH_FR_BUFFER_SIZE is 'many'"):
        start()
    assert not cohort.registry.open_registries
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")
    start()
    total()
    assert not any(it["profiling_name"].startswith("nccl") for it in flight.dump()["entries"])
    cohort.torch.destroy().check()


def test_work_tells_its_result(world):
    assert dist.all_reduce(torch.ones(1), async_op=True).get_future_result().wait() == 0


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_gradients_flow_through_an_all_gather_into_a_tensor(world):
    from torch.distributed.nn.functional import _all_gather_base

    mine = torch.ones(2, requires_grad=True)
    _all_gather_base(torch.empty(2 * SIZE), mine, world).sum().backward()
    assert mine.grad.tolist() == [SIZE] * 2


def test_a_signal_handler_runs_during_a_collective(world):
    meeting = world.get_group_store()
    if RANK == 0:
        previous = signal.signal(signal.SIGUSR1, lambda *_: meeting.set("handled", "yes"))
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGUSR1]).start()
    while RANK != 0 and not meeting.check(["handled"]):
        time.sleep(0.01)
    assert total() == SIZE
    if RANK == 0:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("backend", ["cohort", "gloo"])
def test_dtensor_works_in_each_lifetime_of_a_group_and_on_any_thread(backend):
    def doubled(mesh):
        sharded = dist.tensor.distribute_tensor(torch.ones(4), mesh, [dist.tensor.Shard(0)])
        return (sharded * 2).full_tensor().tolist()

    start(backend)
    with ThreadPoolExecutor(1) as other:  # Like autograd's, it outlives the groups.
        for _ in range(3):
            with cohort.torch.Tracker():
                mesh = dist.DeviceMesh.from_group(dist.new_group(), "cpu")
                assert doubled(mesh) == other.submit(doubled, mesh).result() == [2] * 4
    dist.destroy_process_group()


def test_a_ring_of_isend_and_irecv_does_not_deadlock(world):
    received = torch.zeros(1 << 20)
    works = [
        dist.isend(torch.full((1 << 20,), float(RANK)), (RANK + 1) % SIZE),
        dist.irecv(received, (RANK - 1) % SIZE),
    ]
    for work in works:
        work.wait()
    assert received.eq((RANK - 1) % SIZE).all()


def test_an_isend_that_nobody_waits_for_arrives_before_the_next_collective(world):
    tensor = torch.full((3,), float(RANK))
    if RANK == 0:
        dist.isend(tensor + 7, 1)
    if RANK == 1:
        dist.recv(tensor, 0)
    dist.barrier()
    assert tensor.eq(7 if RANK == 1 else RANK).all()


def test_bad_arguments_are_refused_and_the_group_still_works(world):
    for call, message in [
        (lambda: dist.all_reduce(torch.ones(4)[::2]), "gaps"),
        (lambda: dist.all_reduce(torch.ones(1, dtype=torch.int16)), "cannot be reduced"),
        (lambda: dist.all_reduce(torch.ones(1).int(), dist.ReduceOp.BOR), "bitwise"),
        (lambda: dist.all_gather_into_tensor(torch.ones(7), torch.ones(2)), "do not make"),
        (lambda: dist.all_gather([torch.ones(1)], torch.ones(1)), "for 4 members"),
        (lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)), "divide equally"),
        (lambda: dist.new_group(pg_options="fast"), "GroupSpec"),
        (lambda: dist.new_group(timeout=datetime.timedelta(0)), "above zero"),
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            call()
    assert communicators() == 1
    assert total() == SIZE


@pytest.mark.parametrize("wrap", [training.under_ddp, training.under_fsdp2])
def test_training_gives_the_losses_of_one_process(world, wrap):
    together, alone = (training.Trainer(it, world, "cpu") for it in (wrap, None))
    losses = [together.step() for _ in range(5)]
    torch.testing.assert_close(losses, [alone.step() for _ in range(5)])
    assert losses[-1] < losses[0]


def test_groups_are_exclusive_unless_they_name_a_lane(world):
    before = communicators()
    plain = [dist.new_group() for _ in range(2)]
    assert communicators() == before + 2
    laned = [dist.new_group(pg_options=cohort.GroupSpec(lane="gradients")) for _ in range(2)]
    assert communicators() == before + 3
    dist.destroy_process_group(laned[0])
    assert total(laned[1]) == SIZE
    report = cohort.torch.destroy_groups(plain + laned)
    assert (report.count("group", "released"), report.count("communicator", "released")) == (3, 3)
    assert all(__file__ in item.site for item in report.items)
    with pytest.raises(dist.DistBackendError):
        plain[0].allreduce([torch.ones(1)])


def test_a_group_can_be_split(world):
    half = world.split_group([RANK % 2, RANK % 2 + 2], group_name="half")
    assert cohort.torch.group_of(half).members == (RANK % 2, RANK % 2 + 2)
    tensor = torch.tensor([RANK])
    half.allreduce([tensor]).wait()
    assert tensor.item() == 2 * (RANK % 2) + 2


def test_the_default_group_can_be_made_and_destroyed_again_and_again(cohort_leaks):
    def cycle():
        start()
        assert total(dist.new_group()) == SIZE
        dist.destroy_process_group()
        assert not cohort.registry.open_registries

    cohort_leaks.repeat(cycle, 12)


def test_a_default_group_that_failed_halfway_does_not_block_the_next():
    with pytest.raises(RuntimeError, match="NCCL"):
        start("cpu:cohort,cuda:nccl")
    start("gloo")  # Meets all ranks, so that none aborts a group that another is still making.
    dist.barrier()
    dist.destroy_process_group()
    start()
    assert total() == SIZE
    cohort.torch.destroy().check()
    assert not cohort.registry.open_registries


def test_it_works_inside_pytorchs_debug_wrapper(request):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    request.addfinalizer(dist.set_debug_level_from_env)
    for destroy in (dist.destroy_process_group, cohort.torch.destroy):
        start()
        assert total(dist.new_group()) == total() == SIZE
        destroy()
    assert not cohort.registry.open_registries


def test_a_collective_times_out_and_a_new_world_works():
    start()
    hurried = dist.new_group(timeout=datetime.timedelta(seconds=0.5))
    dist.barrier()  # An abort would otherwise fail new_group on a slower rank.
    began = time.monotonic()
    if RANK != 0:
        with pytest.raises(dist.DistBackendError):
            total(hurried)
        assert time.monotonic() - began < 20
    dist.distributed_c10d._abort_process_group()
    assert not cohort.registry.open_registries
    start()
    assert total() == SIZE
    dist.destroy_process_group()


def test_device_mesh_follows_the_layout(world):
    layout = cohort.Layout(tp=2, pp=2, order="pp-cp-ep-dp-tp")
    mesh = cohort.torch.device_mesh(layout, ("pp", "dp", "tp"))
    assert mesh.mesh.tolist() == [[[0, 2]], [[1, 3]]]
    for kind in mesh.mesh_dim_names:
        assert cohort.torch.group_of(mesh.get_group(kind)).members == layout.members(kind, RANK, 4)
    sharded = dist.tensor.distribute_tensor(torch.arange(4.0), mesh["tp"], [dist.tensor.Shard(0)])
    assert sharded.full_tensor().tolist() == [0, 1, 2, 3]
    with pytest.raises(cohort.Error, match="do not tile"):
        cohort.torch.device_mesh(layout, ("tp", "tp"))


def test_device_mesh_of_a_mesh_has_its_axes(world):
    options = {"col": cohort.GroupOptions(cta_policy="efficiency")}
    layout = cohort.Layout(mesh={"row": 2, "col": -1}, group_options=options)
    mesh = cohort.torch.device_mesh(layout)
    assert (mesh.mesh_dim_names, mesh.mesh.tolist()) == (("row", "col"), [[0, 1], [2, 3]])
    whole = torch.arange(16.0).reshape(4, 4)
    shards = [dist.tensor.Shard(0), dist.tensor.Shard(1)]
    assert dist.tensor.distribute_tensor(whole, mesh, shards).full_tensor().equal(whole)
    assert cohort.torch.device_mesh(layout, ["row+col"]).mesh.tolist() == [0, 1, 2, 3]
    with pytest.raises(cohort.Error, match="cta_policy is 7"):
        dist.new_group(pg_options=cohort.GroupSpec(options=cohort.GroupOptions(cta_policy=7)))


def test_megatron_gets_its_groups_in_their_lanes(world, adapter, cohort_leaks):
    stand_in.initialize_model_parallel()
    for kind, group in stand_in.groups.items():
        assert cohort.torch.group_of(group).name == kind
        assert total(group) == group.size()
    assert dist.get_backend(stand_in.expert_dp_gloo) == "gloo"
    shared = [set(it.groups) for it in cohort.torch.registry().inventory().items if it.groups]
    assert {"tp", "tp-dp-cp", "tp-dp", "tp-cp"} in shared
    assert {"pp"} in shared  # Although embedding has the same members.
    made = len(stand_in.groups)

    report = destroy_model_parallel().check()
    assert report.count("group", "released") == made
    assert report.count("communicator", "released") == 5
    assert report.count("torch-group", "released") == 2
    assert len(json.loads(report.to_json())["items"]) == len(report.items)
    assert not stand_in.groups and stand_in.expert_dp_gloo is None
    assert total() == SIZE


@pytest.mark.parametrize("on_demand", [False, True])
def test_only_an_adapter_on_demand_leaves_gloo_groups_to_threads(adapter, on_demand):
    def free_slowly():
        assert go_on.wait(30)
        time.sleep(0.2)
        freed_on.append(threading.get_ident())

    start()
    cohort.megatron.enable(parallel_state=stand_in, on_demand=on_demand)
    stand_in.initialize_model_parallel()
    go_on, freed_on = threading.Event(), []
    weakref.finalize(stand_in.dp_gloo, free_slowly)
    weakref.finalize(stand_in.expert_dp_gloo, free_slowly)
    if not on_demand:
        go_on.set()
    stand_in.destroy_model_parallel().check()
    assert len(freed_on) == (0 if on_demand else 2)
    go_on.set()
    dist.destroy_process_group()
    assert len(set(freed_on) - {threading.get_ident()}) == 2


def test_megatrons_cycles_stay_flat(world, adapter, cohort_leaks):
    def cycle():
        stand_in.initialize_model_parallel()
        stand_in.destroy_model_parallel().check()

    cohort_leaks.repeat(cycle, 12)


def test_without_the_adapter_they_do_not(world, cohort_leaks):
    def cycle():
        stand_in.initialize_model_parallel(gloo=False)
        stand_in.create_group(backend="gloo")
        stand_in.destroy_model_parallel()

    with cohort.torch.Tracker(), pytest.raises(pytest.fail.Exception, match="each cycle leaks"):
        cycle()
        assert any("TENSOR_MODEL_PARALLEL_GROUP" in it for it in cohort_leaks.problems())
        cohort_leaks.repeat(cycle, 12)
    stand_in.groups.clear()


@pytest.mark.parametrize("mode", ["cohort", "track"])
def test_the_default_group_may_be_another_backends(adapter, mode):
    start("gloo")
    cohort.megatron.enable(mode, parallel_state=stand_in)
    older = dist.new_group()
    for _ in range(2):
        stand_in.initialize_model_parallel()
        later, kept = dist.new_group(), dist.new_group()
        adapter.spare(kept)
        assert dist.get_backend(stand_in.groups["tp"]) == {"track": "gloo"}.get(mode, mode)
        made = len(stand_in.groups) + 3
        report = stand_in.destroy_model_parallel().check()
        assert report.count("group") + report.count("torch-group") == made
        assert later not in dist.distributed_c10d._world.pg_map
        assert total(older) == total(kept) == SIZE
    dist.destroy_process_group()
    assert not cohort.registry.open_registries


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.filterwarnings("error::UserWarning")
def test_megatron_can_change_the_timeouts(world, adapter):
    stand_in.initialize_model_parallel(gloo=False)
    tp, pp, other = stand_in.groups["tp"], stand_in.groups["pp"], dist.new_group()
    stand_in.update_pg_timeout(datetime.timedelta(seconds=70))
    stand_in.update_pg_timeout(datetime.timedelta(seconds=80), pg=pp)
    timeouts = [cohort.torch._backend.owner_of(it).timeout for it in (world, tp, pp, other)]
    assert timeouts == [70, 70, 80, 1800]
    stand_in.destroy_model_parallel().check()


def test_megatrons_teardown_may_come_after_the_default_groups(adapter):
    start()
    stand_in.initialize_model_parallel()
    dist.destroy_process_group()
    start()
    unrelated = dist.new_group()
    assert stand_in.destroy_model_parallel() == cohort.Report()
    assert not stand_in.groups and stand_in.expert_dp_gloo is None
    assert total(unrelated) == SIZE
    dist.destroy_process_group()


def test_megatrons_groups_stay_fake_under_a_fake_default_group(adapter):
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=8)
    stand_in.initialize_model_parallel(gloo=False)
    assert dist.get_backend(stand_in.groups["tp"]) == "fake"
    assert stand_in.destroy_model_parallel().count("torch-group", "released") == 20
    dist.destroy_process_group()


def test_numbered_descriptions_have_kinds():
    assert cohort.megatron._kind_of("HYBRID_DP_CP_GROUP_16") == "hybrid-dp-cp-16"
    assert cohort.megatron._kind_of("HIERARCHICAL_CONTEXT_PARALLEL_GROUP_L1") == "cp-level-1"
    assert cohort.megatron._kind_of("DATA_PARALLEL_GROUP_WITH_CP_AG") is None
    lanes = {cohort.lane_of(kind) for kind in [*cohort.megatron._KINDS.values(), "cp-level-1"]}
    assert lanes == {"model", "pipeline", "gradients", "dispatch", "context", "weights"}
