"""Warns peers before an abort.

An aborted NCCL kernel runs on to its end without waiting, and hands its peers whatever it has. A
peer that comes late then finishes its own collective with wrong data and no error. So a rank that
is about to cut work short says so in the store, and gives the others time to read it.
"""

import atexit
import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Sequence

from cohort._waiting import Aside
from cohort.bootstrap import KeyValueStore

_COUNT = "cohort/aborts"
# Ranks look often in a small job, and in a large one no more than this many times a second in all.
_LOOKS_A_SECOND = 4000
_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.2, 1.0


class Notices:
    """`heard` is called on a thread of its own, with why a peer aborts and its groups' members."""

    def __init__(
        self,
        store: KeyValueStore,
        rank: int,
        size: int,
        heard: Callable[[str, list[list[int]]], object],
        *,
        hosts: bool,
    ) -> None:
        self._hosts = hosts
        self._store, self._rank, self._heard = store, rank, heard
        self._period = min(max(size / _LOOKS_A_SECOND, _SHORTEST_PERIOD), _LONGEST_PERIOD)
        self._process = os.getpid()
        self._stopping = threading.Event()
        self._read = self._count()  # An earlier world on this store wrote those.
        self._listener = Aside(self._listen)
        atexit.register(self._exit)

    def post(self, cause: str, groups: Sequence[Sequence[int]]) -> None:
        """Returns once the peers have had time to hear. Without groups, they stop listening."""
        with contextlib.suppress(RuntimeError):  # Without a store, there is no way to tell them.
            notice = json.dumps({"rank": self._rank, "cause": cause, "groups": groups})
            self._store.set(f"{_COUNT}/{self._store.add(_COUNT, 1)}", notice.encode())
            time.sleep(1.5 * self._period)

    def stop(self) -> None:
        atexit.unregister(self._exit)
        if os.getpid() == self._process:
            self._stopping.set()
            self._listener.wait(2)

    def _exit(self) -> None:
        """If the store ends with this process, peers must stop looking, or PyTorch would print."""
        self.stop()
        if self._hosts and os.getpid() == self._process:
            self.post("the store's host is exiting", [])

    def _count(self) -> int:
        return int(self._store.get(_COUNT) or 0)

    def _listen(self) -> None:
        """It ends at the store's first error, which the next lifecycle call reports."""
        unread: set[int] = set()
        while not self._stopping.wait(self._period):
            count = self._count()
            unread.update(range(self._read + 1, count + 1))
            self._read = count
            for number in sorted(unread):
                if (text := self._store.get(f"{_COUNT}/{number}")) is not None:
                    unread.remove(number)
                    notice = json.loads(text)
                    if not notice["groups"]:
                        return
                    if notice["rank"] != self._rank:
                        cause = f"rank {notice['rank']} is aborting: {notice['cause']}"
                        self._heard(cause, notice["groups"])
