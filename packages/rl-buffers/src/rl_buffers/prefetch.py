"""Batches made ahead of time, on one background thread."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import torch

from .encoding import decode, encode
from .leaves import flatten, to_tensordict


class Prefetcher:
    """Jobs run in order, and the buffer calls `settle` before it changes anything.

    So each batch shows the buffer as it was when the batch was ordered, however the threads are timed.
    """

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self._reset()
        _LIVING.add(self)

    def _reset(self) -> None:
        self._jobs: deque[Future[Any]] = deque()
        self._guard = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "rl-buffers-prefetch")

    def order(self, make: Callable[[], Any]) -> None:
        """`make` gives None if there is too little to draw."""
        with self._guard:
            while len(self._jobs) < self.depth:
                self._jobs.append(self._thread.submit(make))

    def take(self) -> Any:
        with self._guard:
            while self._jobs:
                if (batch := self._jobs.popleft().result()) is not None:
                    return batch
        return None

    def settle(self) -> None:
        with self._guard:
            if self._jobs and not self._jobs[-1].done():
                wait([self._jobs[-1]])

    def clear(self) -> None:
        self.settle()
        with self._guard:
            self._jobs.clear()

    def ready(self) -> list[Any]:
        """The outcome of each job."""
        with self._guard:
            return [None if job.exception() else job.result() for job in self._jobs]

    def restore(self, saved: np.ndarray, device: torch.device) -> None:
        for item in decode(saved.tobytes()):
            job: Future[Any] = Future()
            job.set_result(item and _to_batch(device, *item))
            self._jobs.append(job)


def _after_fork() -> None:
    """A child has no copy of the threads, and the batches made so far are its parent's."""
    for prefetcher in _LIVING:
        prefetcher._reset()


_LIVING: "weakref.WeakSet[Prefetcher]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def to_bytes(batches: list[Any]) -> np.ndarray:
    return np.frombuffer(
        encode([None if batch is None else _from_batch(batch) for batch in batches]), np.uint8
    )


def _from_batch(batch: Any) -> tuple[Any, ...]:
    if not hasattr(batch, "batch_size"):  # A transform may return any plain value.
        return batch, None, None
    return *flatten(batch), batch.device and batch.device.type


def _to_batch(device: torch.device, value: Any, shape: tuple[int, ...] | None, kind: str | None) -> Any:
    if shape is None:
        return value
    return to_tensordict(value, shape, torch.device("cpu")).to(
        device if kind in (None, device.type) else kind
    )
