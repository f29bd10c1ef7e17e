"""Workers in spawned processes. Weights and rollouts pass through shared memory."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Collection
from multiprocessing.connection import Connection, wait
from multiprocessing.shared_memory import SharedMemory
from typing import Any

from ..protocol import GRACE, Reply, Request, Weights
from ..wire import decode, encode
from ..worker import Server


class ProcessBackend:
    def __init__(self) -> None:
        self.children: dict[int, _Child] = {}

    def start(self, worker: int) -> None:
        if worker in self.children:
            _end([self.children.pop(worker)])
        self.children[worker] = _Child(worker)

    def send(self, worker: int, request: Request, weights: Weights | None) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports a dead worker.
            self.children[worker].line.send(encode((request, weights)))

    def ready(self, workers: Collection[int], timeout: float) -> list[int]:
        children = {worker: self.children[worker] for worker in workers}
        pipes = wait([child.line.pipe for child in children.values()], timeout)
        # A pipe stays open after a worker's death if the simulator has forked.
        return [
            w for w, child in children.items() if child.line.pipe in pipes or not child.process.is_alive()
        ]

    def receive(self, worker: int) -> Reply:
        child = self.children[worker]
        with contextlib.suppress(EOFError, ConnectionError):
            if child.line.pipe.poll():
                return child.line.receive()
        child.process.join(GRACE)
        code = child.process.exitcode
        reason = f" ({signal.strsignal(-code)})" if code and code < 0 else ""
        advice = "" if child.line.inbox else f" {_EARLY_EXIT}"
        if reason and code == -signal.SIGBUS:
            advice = " /dev/shm may be too small for a rollout. In Docker, raise --shm-size."
        raise ConnectionError(f"died with exit code {code}{reason}.{advice}")

    def close(self) -> None:
        children, self.children = self.children, {}
        _end(children.values())


_EARLY_EXIT = 'It never answered. Does the script create the collector under `if __name__ == "__main__":`?'


class _Line:
    """One end of a conversation in which the two sides take turns.

    A message lies in the sender's shared memory and the pipe only announces it. So neither side can
    block on a large message to, or half a message from, a process that hangs.
    """

    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe
        self.outbox: SharedMemory | None = None
        self.inbox: SharedMemory | None = None

    def send(self, data: bytes) -> None:
        if self.outbox is None or self.outbox.size < len(data):
            _release(self.outbox)
            self.outbox = SharedMemory(create=True, size=2 * len(data))
        _memory(self.outbox)[: len(data)] = data
        self.pipe.send_bytes(f"{self.outbox.name} {len(data)}".encode())

    def receive(self) -> Any:
        name, size = self.pipe.recv_bytes().decode().split()
        if self.inbox is None or self.inbox.name != name:
            _release(self.inbox)
            self.inbox = SharedMemory(name)
            # Both sides have it mapped now. Without a name it cannot outlive them, however they end.
            self.inbox.unlink()
        with _memory(self.inbox)[: int(size)] as data:
            return decode(data)

    def close(self) -> None:
        self.pipe.close()
        _release(self.outbox)
        _release(self.inbox)


def _memory(block: SharedMemory) -> memoryview:
    assert block.buf is not None
    return block.buf


def _release(block: SharedMemory | None) -> None:
    if block is not None:
        block.close()
        with contextlib.suppress(FileNotFoundError):
            block.unlink()


class _Child:
    def __init__(self, worker: int) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        self.line = _Line(ours)
        # Not a daemon, so that its env may have worker processes of its own.
        self.process = context.Process(target=_serve, args=(theirs,), name=f"collector-{worker}")
        with theirs:
            self.process.start()


def _end(children: Collection[_Child]) -> None:
    """Hangs up, which tells the workers to close their envs, and kills those that are late."""
    for child in children:
        child.line.pipe.close()
    deadline = time.monotonic() + GRACE
    try:
        for child in children:
            child.process.join(max(0.0, deadline - time.monotonic()))
    finally:
        for child in children:
            child.process.kill()
            child.process.join()
            child.process.close()
            child.line.close()


def _serve(pipe: Connection) -> None:
    # Ctrl-C and a job scheduler signal the whole process group. The parent needs us to save its state.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_follow_parent, daemon=True).start()
    with (
        contextlib.closing(_Line(pipe)) as line,
        contextlib.closing(Server()) as server,
        contextlib.suppress(EOFError, ConnectionError),
    ):
        while True:
            line.send(server.answer(*line.receive()))


def _follow_parent() -> None:
    """Ends this process after its parent, even if the env hangs."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    time.sleep(GRACE)
    os._exit(1)
