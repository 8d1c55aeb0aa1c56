"""usage: store_relay.py COMMAND...

Runs a C++ test of stores on PyTorch's TCPStore, through cohort.TorchStore. The test's `Relay`
(tests/pg/store/backing.cc) makes a connection for each call. It sends the words of the call, each
followed by a zero byte, and then any value. The reply is + and the result, ! and an error, or
nothing for a key that is not there.
"""

import contextlib
import os
import queue
import socketserver
import subprocess
import sys
import tempfile
import threading

import torch.distributed as dist

import cohort

server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
clients = queue.SimpleQueue()


def answer(store, call, space, key, value):
    key = f"{space}/{key}"
    if call == "get":
        return store.get(key)
    if call == "add":
        return b"%d" % store.add(key, int(value))
    if call == "keys":  # TCPStore lists each behind a slash.
        names = [name.removeprefix("/") for name in server.list_keys()]
        return "\0".join(it.removeprefix(key) for it in names if it.startswith(key)).encode()
    store.set(key, value) if call == "set" else store.delete(key)
    return b""


class Call(socketserver.StreamRequestHandler):
    def handle(self):
        *words, value = self.rfile.read().split(b"\0", 3)
        if len(words) < 3:
            return  # Its process was killed.
        try:
            store = clients.get_nowait()
        except queue.Empty:
            store = cohort.TorchStore(dist.TCPStore("127.0.0.1", server.port))
        try:
            result = answer(store, *(word.decode() for word in words), value)
            reply = b"" if result is None else b"+" + result
        except RuntimeError as error:
            reply = f"!{error}".encode()
        clients.put(store)
        with contextlib.suppress(BrokenPipeError):
            self.wfile.write(reply)


class Relay(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128


with tempfile.TemporaryDirectory() as folder, Relay(f"{folder}/socket", Call) as relay:
    threading.Thread(target=relay.serve_forever, daemon=True).start()
    environment = {**os.environ, "COHORT_TEST_STORE": f"relay:{relay.server_address}"}
    status = subprocess.run(sys.argv[1:], env=environment, check=False).returncode
    relay.shutdown()
sys.exit(status)
