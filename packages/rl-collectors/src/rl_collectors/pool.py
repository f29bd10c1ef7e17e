"""Requests to workers on any backend: weights, deadlines, failures and restarts."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .protocol import Backend, Reply, Request, WorkerError
from .weights import WeightChannel
from .worker import Worker

logger = logging.getLogger(__name__)

START_TIMEOUT = 120.0
"""Seconds that a new worker gets at least: it has an interpreter to start and torch to import."""
POLL = 0.1


@dataclass
class _Open:
    request: Request
    limit: float
    checked: float
    waited: float = 0.0


class Pool:
    """`size` workers. `builder(worker, restarts so far)` gives the function that makes one."""

    def __init__(
        self,
        backend: Backend,
        size: int,
        builder: Callable[[int, int], Callable[[], Worker]],
        channel: WeightChannel,
        timeout: float,
    ) -> None:
        self.backend, self.size, self.builder = backend, size, builder
        self.channel, self.timeout = channel, timeout
        self.max_restarts = 0
        self.restarts = [0] * size
        self.acknowledged: list[int | None] = [None] * size
        self.open: dict[int, _Open] = {}
        self.unbuilt = set(range(size))
        self.closed = False

    def start(self) -> None:
        for worker in range(self.size):
            self.backend.start(worker)

    def send(self, worker: int, request: Request) -> None:
        """Opens a request to an idle worker, with the latest weights unless it has acknowledged them."""
        if self.closed:
            raise RuntimeError("This collector is closed.")
        sent, limit, weights = request, self.timeout, self.channel.latest
        if worker in self.unbuilt:
            sent = request._replace(build=self.builder(worker, self.restarts[worker]))
            limit = max(limit, START_TIMEOUT)
        self.backend.send(worker, sent, None if self.acknowledged[worker] == weights.version else weights)
        self.open[worker] = _Open(request, limit, time.monotonic())
        self.unbuilt.discard(worker)

    def poll(self, deliver: Callable[[int, Any], None], *, wait: bool = True) -> None:
        """Calls `deliver(worker, value)` for the answers that are in. Waits a moment for the first."""
        if self.closed:
            raise RuntimeError("This collector is closed.")
        if not self.open:
            return
        for worker in self.backend.ready(self.open, POLL if wait else 0.0):
            if (reply := self._receive(worker)) is not None:
                del self.open[worker]
                self.acknowledged[worker] = reply.version
                deliver(worker, reply.value)
        now = time.monotonic()
        for worker, entry in list(self.open.items()):
            # A long gap counts only in part, as the whole job may have been suspended.
            entry.waited += min(now - entry.checked, max(entry.limit / 10, 2 * POLL))
            entry.checked = now
            if entry.waited > entry.limit:
                self._fail(
                    worker, f"gave no answer for {entry.limit:g} s. If it is only slow, raise `timeout`."
                )

    def call(self, method: str, args: Sequence[tuple] | None = None) -> list[Any]:
        """Calls all workers, which must be idle, and returns their answers in order."""
        answers: dict[int, Any] = {}
        try:
            for worker in range(self.size):
                self.send(worker, Request(method, args[worker] if args else ()))
            while self.open:
                self.poll(answers.__setitem__)
        except BaseException:
            if self.open:  # Late answers would be taken for rollouts.
                self.close()
            raise
        return [answers[worker] for worker in range(self.size)]

    def _receive(self, worker: int) -> Reply | None:
        try:
            reply = self.backend.receive(worker)
        except ConnectionError as error:
            cause = str(error)
        else:
            if reply.error is None:
                return reply
            cause = f"raised:\n\n{reply.error}"
        self._fail(worker, cause)
        return None

    def _fail(self, worker: int, cause: str) -> None:
        """Restarts the worker and repeats its request, or else closes all workers and raises."""
        used = sum(self.restarts)
        if used >= self.max_restarts:
            self.close()
            spent = f"All {used} restarts are used up. " if used else ""
            raise WorkerError(f"{spent}Worker {worker} {cause}")
        logger.warning("Restart %d of %d. Worker %d %s", used + 1, self.max_restarts, worker, cause)
        try:
            self.backend.start(worker)
        except ConnectionError as error:
            self.close()
            raise WorkerError(f"Worker {worker} {cause}\n{error}") from None
        self.restarts[worker] += 1
        self.acknowledged[worker] = None
        self.unbuilt.add(worker)
        self.send(worker, self.open[worker].request)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.backend.close()
