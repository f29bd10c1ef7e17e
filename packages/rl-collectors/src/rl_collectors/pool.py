"""Requests to workers on any backend: weights, deadlines, failures and restarts."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from rl_envs import WorkerError

from .backends.local import LocalBackend
from .options import Options
from .protocol import Backend, Reply, Request
from .weights import WeightChannel
from .worker import Description, Worker

logger = logging.getLogger(__name__)

START_TIMEOUT = 120.0
"""Seconds that a new worker gets at least: it has an interpreter to start and torch to import."""
POLL = 0.1


@dataclass
class _Open:
    request: Request
    limit: float
    starting: bool
    checked: float
    waited: float = 0.0


class Pool:
    """A collector's workers. `builder(worker, restarts so far)` gives the function that makes one."""

    def __init__(
        self,
        backend: Backend,
        options: Options,
        builder: Callable[[int, int], Callable[[], Worker]],
        channel: WeightChannel,
    ) -> None:
        self.backend, self.options, self.builder, self.channel = backend, options, builder, channel
        self.max_restarts = 0
        self.restarts = [0] * options.size
        self.acknowledged: list[int | None] = [None] * options.size
        self.open: dict[int, _Open] = {}
        self.unbuilt = set(range(options.size))
        self.closed = False

    def start(self) -> list[Description]:
        """Launches all workers at once. One that fails here is not restarted: it would only fail again."""
        try:
            for worker in range(self.options.size):
                self.backend.start(worker)
            described = self.call("describe")
        except BaseException:
            self.close()
            raise
        self.max_restarts = self.options.restarts
        return described

    def require_open(self) -> None:
        if self.closed:
            raise RuntimeError("This collector is closed.")

    def send(self, worker: int, request: Request) -> None:
        """Opens a request to an idle worker, with the latest weights unless it has acknowledged them."""
        self.require_open()
        sent, limit, weights = request, self.options.timeout, self.channel.latest
        if worker in self.unbuilt:
            sent = request._replace(build=self.builder(worker, self.restarts[worker]))
            limit = max(limit, START_TIMEOUT)
        self.backend.send(worker, sent, None if self.acknowledged[worker] == weights.version else weights)
        self.open[worker] = _Open(request, limit, worker in self.unbuilt, time.monotonic())
        self.unbuilt.discard(worker)

    def poll(self, deliver: Callable[[int, Any], None], *, wait: bool = True) -> None:
        """Calls `deliver(worker, value)` for the answers that are in. Waits a moment for the first."""
        self.require_open()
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
                advice = "It was still starting: is there room for it? " if entry.starting else ""
                advice += "If it is only slow, raise `timeout`."
                self._fail(worker, f"gave no answer for {entry.limit:g} s. {advice}")

    def call(self, method: str, args: Sequence[tuple] | None = None) -> list[Any]:
        """Calls all workers, which must be idle, and returns their answers in order."""
        answers: dict[int, Any] = {}
        try:
            for worker in range(self.options.size):
                self.send(worker, Request(method, args[worker] if args else ()))
            while self.open:
                self.poll(answers.__setitem__)
        except BaseException:
            if self.open:  # Late answers would be taken for rollouts.
                self.close()
            raise
        return [answers[worker] for worker in range(self.options.size)]

    def own_worker(self) -> Worker:
        """The worker in this process, holding the latest weights, to be called without a request."""
        self.require_open()
        worker, weights = cast(LocalBackend, self.backend).server.worker, self.channel.latest
        assert worker is not None
        if self.acknowledged[0] != weights.version:
            worker.load(weights)
            self.acknowledged[0] = weights.version
        return worker

    def _receive(self, worker: int) -> Reply | None:
        try:
            reply = self.backend.receive(worker)
        except ConnectionError as error:
            cause = str(error)
        else:
            if reply.error is None:
                return reply
            cause = f"raised:{reply.error}"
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
