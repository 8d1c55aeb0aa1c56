"""Keeps the rank that hosts a TCPStore from leaving while its peers still use the store."""

import contextlib
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cohort._waiting import Aside

# For peers that have agreed to end, and for a store whose host may be frozen.
_PEERS_SECONDS = 30.0
_STORE_SECONDS = 1.0


class Visit:
    """One registry's use of a store. The host says that it is one, and the others sign out."""

    def __init__(self, store: Any, port: int, rank: int, size: int, prefix: str) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._host_key, self._left_key = f"{prefix}/host", f"{prefix}/left"
        self._host: bytes | None = None
        self.hosts = _serves(port)
        if self.hosts:
            self._try(
                lambda: (store.delete(self._left_key), store.set(self._host_key, b"%d" % rank))
            )

    def met(self) -> None:
        """All ranks have come, so the host has spoken."""
        self._try(lambda: setattr(self, "_host", self._store.get(self._host_key)))

    def leave(self, *, orderly: bool) -> None:
        """After the registry's last call. Unless all went well, the host does not wait."""
        if self._host is not None and int(self._host) != self._rank:
            self._try(lambda: self._store.add(self._left_key, 1))
        elif self.hosts:
            patience = _PEERS_SECONDS if orderly and self._host else 0
            self._try(lambda: self._see_off(patience), patience + _STORE_SECONDS)

    def _see_off(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self._store.add(self._left_key, 0) < self._size - 1 and time.monotonic() < until:
            time.sleep(0.002)
        self._store.delete(self._left_key)
        self._store.delete(self._host_key)

    @staticmethod
    def _try(calls: Callable[[], object], seconds: float = _STORE_SECONDS) -> None:
        """A store that fails is the registry's to report."""
        Aside(calls).wait(seconds)


def tcp_port(store: Any) -> int | None:
    """The port of the TCPStore under one of PyTorch's stores, if there is one."""
    port = getattr(getattr(store, "_underlying_non_prefix_store", store), "port", None)
    return port if isinstance(port, int) else None


def _serves(port: int) -> bool:
    """PyTorch does not tell. A forked child has the listening socket too, but not its thread."""
    return any(map(_is_server, Path("/proc/self/task").iterdir())) and any(
        _listening_port(int(it.name)) == port for it in Path("/proc/self/fd").iterdir()
    )


def _is_server(task: Path) -> bool:
    with contextlib.suppress(OSError):
        return (task / "comm").read_bytes().startswith(b"pt_tcpstore")
    return False


def _listening_port(descriptor: int) -> int | None:
    with contextlib.suppress(OSError):
        # The flag keeps Python from making the socket nonblocking for a default timeout.
        view = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
        try:
            listens = view.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if listens and view.family in (socket.AF_INET, socket.AF_INET6):
                return int(view.getsockname()[1])
        finally:
            view.detach()
    return None
