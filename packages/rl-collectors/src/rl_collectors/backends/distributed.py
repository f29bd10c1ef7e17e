"""Workers on the other ranks of a torch.distributed job."""

import contextlib
import signal
import threading
import time
from collections.abc import Collection
from concurrent.futures import FIRST_COMPLETED, Future, wait
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from ..protocol import GRACE, Reply, Request, Weights
from ..wire import decode, encode
from ..worker import Server


def serve(group: Any = None) -> None:
    """Works for the collector on the group's first rank, and returns when that is closed.

    Every other rank calls this. `group` is the one given to `DistributedBackend`, if any.
    """
    # A launcher passes Ctrl-C and SIGTERM on to all ranks. The first needs us to save its state.
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    with contextlib.ExitStack() as stack:
        if group is None:
            group = _new_group()
            stack.callback(dist.destroy_process_group, group)
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        with contextlib.closing(Server()) as server:
            while (message := _receive(group, 0)) is not None:
                _send(group, 0, server.answer(*message))
        _send(group, 0, encode(None))  # The env is closed.


class DistributedBackend:
    """`backend="distributed"` within a gloo `group` of your own, such as one for each learner.

    The collector runs on the group's first rank, and `workers` is the number of its other ranks.
    """

    def __init__(self, group: Any = None) -> None:
        self._workers = Ranks(group)


class Ranks:
    def __init__(self, group: Any = None) -> None:
        self.owns_group = group is None
        self.group = _new_group() if group is None else group
        if (rank := dist.get_rank(self.group)) != 0:
            raise ValueError(f"The collector belongs on rank 0, not {rank}. The other ranks call serve().")
        self.size = dist.get_world_size(self.group) - 1
        self.replies: dict[int, Future[Reply]] = {}
        self.queues: list[SimpleQueue] = [SimpleQueue() for _ in range(self.size)]
        # Gloo's calls block, so each rank gets a thread. A daemon, as a hung rank never frees it.
        self.threads = [
            threading.Thread(target=_relay, args=(self.group, rank, queue), daemon=True)
            for rank, queue in enumerate(self.queues, 1)
        ]
        for thread in self.threads:
            thread.start()

    def start(self, worker: int) -> None:
        if worker >= self.size:
            raise ValueError(f"There are more workers than the {self.size} ranks that can serve.")
        reply = self.replies.get(worker)
        if reply is not None and (not reply.done() or reply.exception()):
            raise ConnectionError("A rank that died or hangs can only be restarted by the job's launcher.")

    def send(self, worker: int, request: Request, weights: Weights | None) -> None:
        self.replies[worker] = Future()
        self.queues[worker].put((encode((request, weights)), self.replies[worker]))

    def ready(self, workers: Collection[int], timeout: float) -> list[int]:
        done, _ = wait([self.replies[worker] for worker in workers], timeout, FIRST_COMPLETED)
        return [worker for worker in workers if self.replies[worker] in done]

    def receive(self, worker: int) -> Reply:
        if error := self.replies[worker].exception():
            raise ConnectionError(f"died on rank {worker + 1}. torch.distributed reports: {error}")
        return self.replies.pop(worker).result()

    def close(self) -> None:
        for queue in self.queues:
            queue.put(None)
        deadline = time.monotonic() + GRACE
        for thread in self.threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        if self.owns_group and dist.is_initialized() and not any(t.is_alive() for t in self.threads):
            dist.destroy_process_group(self.group)
        self.group, self.owns_group = None, False


def _new_group() -> Any:
    if not dist.is_initialized():
        raise RuntimeError("Call torch.distributed.init_process_group() on all ranks first.")
    # A group of our own keeps these messages apart from the job's, and lets idle workers wait for long.
    return dist.new_group(backend="gloo", timeout=timedelta(days=20))


def _relay(group: Any, rank: int, queue: SimpleQueue) -> None:
    while (item := queue.get()) is not None:
        data, reply = item
        try:
            _send(group, rank, data)
            reply.set_result(_receive(group, rank))
        except Exception as error:
            reply.set_exception(error)
    with contextlib.suppress(RuntimeError):  # The rank may be dead.
        _send(group, rank, encode(None))
        _receive(group, rank)


def _send(group: Any, rank: int, data: bytes) -> None:
    dist.send(torch.tensor([len(data)]), group=group, group_dst=rank)
    dist.send(torch.frombuffer(bytearray(data), dtype=torch.uint8), group=group, group_dst=rank)


def _receive(group: Any, rank: int) -> Any:
    size = torch.zeros(1, dtype=torch.int64)
    dist.recv(size, group=group, group_src=rank)
    data = torch.empty(int(size), dtype=torch.uint8)
    dist.recv(data, group=group, group_src=rank)
    return decode(data.numpy().data)
