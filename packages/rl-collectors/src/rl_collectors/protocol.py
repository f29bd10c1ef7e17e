"""What a collector and its workers say to each other, and what a backend must do to carry it."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol

from tensordict import TensorDict, TensorDictBase
from torch import Tensor

Policy = Callable[[TensorDict], TensorDictBase]
Statistics = dict[str, Tensor]
"""The running sums of an env's normalisers. Those of several workers are merged by adding."""
Tracked = dict[str, list[float]]
"""For each measure, its value in each episode that ended."""

GRACE = 5.0
"""Seconds that a worker has to close its env before it is killed."""


class Weights(NamedTuple):
    """One version of the policy."""

    version: int
    data: bytes | None
    """An encoded state dict or callable; None if the worker acts with the learner's own policy."""


class Request(NamedTuple):
    """A call to a method of `Worker`."""

    method: str
    args: tuple = ()
    build: Callable[[], Any] | None = None
    """Makes the `Worker`. Present in a worker's first request, and in the first after a restart."""


class Reply(NamedTuple):
    """What the method returned, or the traceback of what it raised."""

    value: Any
    version: int | None
    """Acknowledges the weights that the worker holds."""
    error: str | None = None


class Backend(Protocol):
    """Hosts workers, which are numbered from 0. Each has at most one request open at a time."""

    def start(self, worker: int) -> None:
        """Launches a worker without waiting for it, in place of any earlier one of that number."""

    def send(self, worker: int, request: Request, weights: Weights | None) -> None:
        """Passes on a request, and weights to load first. Does not wait for the worker."""

    def ready(self, workers: Collection[int], timeout: float) -> list[int]:
        """Those of `workers` that have answered or died. Waits up to `timeout` seconds for the first."""

    def receive(self, worker: int) -> Reply:
        """The answer of a worker that is ready. Raises `ConnectionError`, saying how, if it died."""

    def close(self) -> None:
        """Ends all workers in bounded time, whatever they are doing."""
