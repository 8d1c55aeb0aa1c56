"""The package on four ranks: over MPI on the host backend, or over a store on the simulator."""

import _thread
import copy
import fcntl
import json
import os
import pickle
import threading
import time
from array import array
from pathlib import Path

import pytest

import cohort

RANK, SIZE = int(os.environ["OMPI_COMM_WORLD_RANK"]), int(os.environ["OMPI_COMM_WORLD_SIZE"])
ON_HOST = os.environ["COHORT_TEST_ON"] == "host"
LAYOUT = cohort.Layout(tp=2, pp=2, etp=1)


class FolderStore:
    def __init__(self):
        self.folder = Path(os.environ["TMPDIR"], "store")
        self.folder.mkdir(exist_ok=True)

    def path(self, key):
        return self.folder / key.replace("/", "%")

    def set(self, key, value):
        draft = self.folder.with_name(f"draft-{RANK}-{threading.get_ident()}")
        draft.write_bytes(value)
        draft.rename(self.path(key))

    def get(self, key):
        try:
            return self.path(key).read_bytes()
        except FileNotFoundError:
            return None

    def add(self, key, amount):
        with self.folder.with_name("lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            total = int(self.get(key) or 0) + amount
            self.set(key, b"%d" % total)
        return total

    def delete(self, key):
        self.path(key).unlink(missing_ok=True)


def meet(name):
    """Waits for all ranks, without Cohort."""
    store = FolderStore()
    store.add(name, 1)
    while store.add(name, 0) < SIZE:
        time.sleep(0.01)


def make(**options):
    store = cohort.store_bootstrap(FolderStore(), RANK, SIZE)
    bootstrap = cohort.mpi_bootstrap() if ON_HOST else store
    return cohort.Registry(bootstrap, cohort.Options(**{"deadline": 60, **options}))


@pytest.fixture
def registry():
    with make() as made:
        yield made


def test_cycles_stay_flat(registry, cohort_leaks):
    def cycle():
        registry.initialize(LAYOUT)
        tp = registry.find("tp")
        assert tp.members == LAYOUT.members("tp", RANK, SIZE) == (RANK & 2, RANK | 1)
        tp.barrier()
        assert registry.destroy().check().count("communicator", "released") == 5
        assert tp.stale

    assert registry.backend == ("host" if ON_HOST else "nccl")
    cohort_leaks.repeat(cycle, 12)


def test_recycled_communicators_are_idle_and_no_leak(cohort_leaks):
    with make(keep_idle=8) as made:

        def cycle():
            made.initialize(LAYOUT)
            tp = made.find("tp")
            tp.barrier()
            report = made.recycle().check()
            assert report.count("communicator", "idle") == report.count("communicator") == 5
            assert tp.stale

        cohort_leaks.repeat(cycle, 12)
        assert made.destroy().check().count("communicator", "released") == 5


def test_warm_cycles_leave_only_their_parents():
    with make(warm=True) as made:
        for _ in range(2):
            made.initialize(LAYOUT)
            made.find("tp").barrier()
            assert made.destroy().check().count("communicator", "released") == 5
            held = [item.name for item in made.inventory().items if item.kind == "communicator"]
            assert all(name.startswith("parent:") for name in held) and bool(held) != ON_HOST


def test_groups_in_the_callers_order_many_at_once_and_by_splitting(registry):
    order = [3, 1, 2, 0]
    assert registry.new_group(order).ranks == (0, 1, 2, 3)
    ordered = registry.new_group(order, cohort.GroupSpec(keep_order=True))
    assert (ordered.ranks, ordered.rank) == (tuple(order), order.index(RANK))
    made = registry.new_groups([([0, 1], None), ([1, 2, 3], cohort.GroupSpec(name="rest"))])
    assert [it and it.size for it in made] == [2 if RANK < 2 else None, 3 if RANK else None]
    part = registry.split(ordered, RANK % 2 if RANK else None, key=-RANK)
    assert (part and part.ranks) == [None, (3, 1), (2,), (3, 1)][RANK]
    for group in filter(None, [ordered, *made, part]):
        group.barrier()


def test_a_block_can_have_a_deadline_of_its_own():
    with make(deadline=3600) as made:
        if RANK == 0:
            with cohort.deadline(2), pytest.raises(cohort.DeadlineError):
                made.roll_call()
        meet("own deadline")
        with pytest.raises(cohort.Error, match="not a number"), cohort.deadline(float("nan")):
            pass


def test_close_has_one_deadline_for_the_layout_and_the_default_group():
    made = make()
    default = made.default()
    made.initialize(LAYOUT)
    meet("closing")
    if RANK == 0:
        made.options = cohort.Options(deadline=2)
        assert made.close().count("communicator", "released") == 0
    else:
        time.sleep(3.4)  # In time for a second deadline, if there were one.
        assert made.release([default]).forced
        made.close()


def test_reports_are_plain_objects(registry):
    group = registry.new_group(range(SIZE), cohort.GroupSpec(name='all "é"'))
    released = []
    attachment = registry.attach_callback([group], lambda: released.append(group.stale), "hook")
    assert registry.groups() == [group] == [registry.find(range(SIZE))]
    assert registry.inventory().count("callback", "held") == 1

    report = pickle.loads(pickle.dumps(registry.destroy_in_background().result()))
    assert released == [False] and attachment.stale and report.clean
    first = report.items[0]
    assert (first.kind, first.name, first.groups) == ("callback", "hook", ('all "é"',))
    assert first.site.startswith(__file__)
    assert json.loads(report.to_json())["items"][0]["groups"] == ['all "é"']
    with pytest.raises(cohort.StaleError):
        group.barrier()


def test_a_callback_that_raises_spoils_the_report_and_the_block():
    with pytest.raises(cohort.TeardownError, match="ZeroDivisionError") as caught, make() as made:
        made.attach_callback([made.default()], lambda: 1 / 0)
    assert caught.value.report.count("communicator", "released") == 1
    with pytest.raises(cohort.StaleError):
        made.inventory()


def test_closing_reports_each_resource_once():
    made = make()
    made.default()
    outcomes = [(item.kind, item.outcome) for item in made.close().items]
    assert outcomes == [("communicator", "released"), ("group", "released")]


def test_a_callback_cannot_close_its_registry(registry):
    report = registry.release(registry.attach_callback([registry.default()], registry.close))
    assert "close would wait" in str(report.error) and not registry.closed


def test_an_interrupt_while_closing_does_not_keep_the_others_waiting():
    began = time.monotonic()
    made = make()
    made.default()
    group = made.new_group(range(SIZE))
    if RANK == 0:
        made.attach_callback([group], _thread.interrupt_main)
        with pytest.raises(KeyboardInterrupt):
            made.close()
    else:
        made.close()
    assert made.closed and time.monotonic() - began < 30


def test_an_exception_on_one_rank_does_not_keep_the_others_waiting():
    began = time.monotonic()
    made = make()
    made.initialize(LAYOUT)
    meet("initialized")
    if RANK == 0:
        with pytest.raises(KeyError), made:
            raise KeyError("lost")
    else:
        made.close()
    assert made.closed and time.monotonic() - began < 30


def test_a_blocking_call_releases_the_gil(registry):
    """Rank 1 comes only once a Python thread has run during the call of rank 0."""
    signal = Path(os.environ["TMPDIR"], "ran")
    if RANK == 0:
        threading.Timer(0.2, signal.touch).start()
    while RANK == 1 and not signal.exists():
        time.sleep(0.01)
    registry.roll_call()
    assert signal.exists()


def test_reconfigure_and_lazy_groups():
    with make(lazy=True) as made:
        made.initialize("{tp: 4}")
        old = made.find("tp")
        made.reconfigure(LAYOUT).check()
        made.warm_up()
        assert old.stale and made.find("pp").next == (RANK + 2) % SIZE
        assert made.find("tp").agree_on_replay(RANK) == RANK | 1
        assert made.find("tp").agree_on_replay(None if RANK % 2 else 8) is None
        assert json.loads(made.dump()) and json.loads(made.trace())


def test_mistakes_are_named(registry):
    with pytest.raises(cohort.Error, match="dense-size") as caught:
        registry.initialize(cohort.Layout(tp=3))
    assert caught.value.code == cohort.Code.INVALID_ARGUMENT
    with pytest.raises(cohort.Error, match="out of range"):
        registry.new_group([2**32])
    with pytest.raises(cohort.Error, match="above zero"):
        make(deadline=0)
    for call, message in [
        (lambda: registry.shrink(5, []), "expected a cohort.Group"),
        (lambda: registry.allocate_symmetric("tp", 8), "expected a cohort.Group"),
        (lambda: registry.attach_callback([registry.default()], None), "give the function"),
        (lambda: copy.copy(registry), "cannot be copied"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()


if ON_HOST:

    def test_collectives(registry):
        group = registry.default()
        data = array("i", [RANK + 1])
        group.all_reduce(data, "product")
        assert data[0] == 24
        group.reduce(data, root=1)
        group.broadcast(data, root=1)
        assert data[0] == 96
        whole = array("i", [0] * SIZE)
        group.all_gather(array("i", [RANK]), whole)
        group.reduce_scatter(whole, data)
        assert (list(whole), data[0]) == ([0, 1, 2, 3], 4 * RANK)
        group.all_to_all(array("i", range(RANK, RANK + SIZE)), whole)
        assert list(whole) == list(range(RANK, RANK + SIZE))
        uneven = bytearray(RANK * SIZE)
        group.all_to_all(bytes([RANK] * 6), uneven, range(SIZE), [RANK] * SIZE)
        assert list(uneven) == sorted(list(range(SIZE)) * RANK)
        message = bytearray(1)
        group.batch(
            [cohort.Send(bytes([RANK]), group.next), cohort.Receive(message, group.previous)]
        )
        assert message[0] == group.previous

    def test_arrays_that_would_corrupt_memory_are_refused(registry):
        group = registry.default()
        for call, message in [
            (lambda: group.all_gather(array("f", [1]), array("f", [1])), "needs 4"),
            (lambda: group.all_gather(array("f", [1]), array("i", [1] * 4)), "one type"),
            (lambda: group.all_reduce(b"1234"), "read-only"),
            (lambda: group.all_reduce(memoryview(bytearray(4))[::2]), "contiguous"),
            (lambda: group.all_reduce(array("h", [1])), "int16"),
            (lambda: group.all_to_all(b"1234", bytearray(4), [5, -1, 0, 0]), "out of range"),
        ]:
            with pytest.raises(cohort.Error, match=message):
                call()

    def test_a_timeout_names_the_absent_rank():
        meet("ready to hurry")
        with make(deadline=3) as made:
            if RANK != 2:
                with pytest.raises(cohort.DeadlineError) as caught:
                    made.roll_call()
                assert caught.value.absent_ranks == (2,)
            meet("timed out")
            made.abort()

else:

    def test_a_binding_shows_beside_new_idle_communicators(cohort_leaks):
        with make(keep_idle=8) as made:
            made.initialize(LAYOUT)
            made.recycle().check()
            assert not any("multicast" in it for it in cohort_leaks.problems())
            group = made.new_group(range(SIZE))
            room = sum(it.slots for it in made.inventory().items if it.outcome == "idle")
            for _ in range(room):
                made.allocate_symmetric(group, 100)
            assert any("multicast_bindings rose" in it for it in cohort_leaks.problems())

    def test_symmetric_memory_staging_and_sleep(registry, cohort_leaks):
        group = registry.new_group(range(SIZE))
        buffer = registry.allocate_symmetric(group, 100)
        assert len(buffer.peers) == SIZE and buffer.multicast and buffer.size >= 100
        registry.new_staging(1 << 20).copy(buffer, bytes([RANK] * 100))
        group.all_reduce(buffer)
        group.barrier()
        assert any("multicast_bindings rose" in it for it in cohort_leaks.problems())
        with pytest.raises(cohort.Error, match="pass GPU memory"):
            group.all_reduce(bytearray(4))
        assert registry.release(buffer).check().count("symmetric-memory") == 1
        registry.suspend(release_communicators=True).check()
        registry.resume()
        group.barrier()
        registry.destroy().check()

    def test_a_store_that_raises_fails_the_registry():
        class Broken(FolderStore):
            def set(self, key, value):
                raise OSError("the disk is full")

            get = add = lambda self, key, *rest: self.set(key, b"")

        with pytest.raises(cohort.Error, match="the disk is full"):
            cohort.Registry(
                cohort.store_bootstrap(Broken(), RANK, SIZE), cohort.Options(deadline=1)
            )
