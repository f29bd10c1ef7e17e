"""The arguments of a collector that say how batches are put together, checked once."""

import math
import warnings
from dataclasses import dataclass
from numbers import Real
from typing import Any


@dataclass
class Options:
    """`Collector` describes the fields."""

    workers: int
    sync: bool
    wait_for: int | None
    frames_per_batch: int
    random_frames: int
    max_staleness: int | None
    episodes: bool
    restarts: int
    timeout: float

    def __post_init__(self) -> None:
        for name in ("workers", "random_frames", "max_staleness", "restarts"):
            setattr(self, name, require_count(name, getattr(self, name), 0))
        for name in ("wait_for", "frames_per_batch"):
            setattr(self, name, require_count(name, getattr(self, name), 1))
        if not self.timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, but is {self.timeout}.")
        if self.quorum > self.size:
            raise ValueError(f"wait_for is {self.wait_for}, but there are only {self.workers} workers.")
        if self.restarts and not self.workers:
            raise ValueError("Only workers can be restarted, but workers is 0.")
        if self.episodes and self.max_staleness is not None:
            raise ValueError(
                "max_staleness cannot hold for whole episodes, which span any number of updates."
            )

    @property
    def size(self) -> int:
        """How many workers there are, counting one in this process."""
        return max(self.workers, 1)

    @property
    def quorum(self) -> int:
        """How many workers' rollouts make a batch."""
        return self.wait_for or (self.size if self.sync else 1)

    @property
    def prefetch(self) -> bool:
        """Whether workers go on while the caller learns."""
        return self.workers > 0 and not self.sync

    @property
    def hold_back(self) -> bool:
        """Whether each env's last step waits for the next rollout.

        That is the only way to mark it truncated should the worker be lost, since a batch that was handed
        out belongs to the caller. It would break a staleness bound, and whole episodes wait in any case.
        """
        return self.restarts > 0 and self.max_staleness is None and not self.episodes

    def steps(self, num_envs: int) -> int:
        """The length of a rollout, given the number of envs over all workers."""
        rows = num_envs * self.quorum / self.size
        steps = math.ceil(self.frames_per_batch / rows)
        if (frames := round(steps * rows)) != self.frames_per_batch and not self.episodes:
            message = f"frames_per_batch is rounded up to {frames}, a multiple of {rows:g} envs."
            warnings.warn(message, stacklevel=4)
        return steps


def require_count(name: str, value: Any, minimum: int) -> Any:
    """`value` as an int, which may be written as `1e6`. None stays None."""
    if value is None:
        return None
    if not isinstance(value, Real) or value % 1 != 0 or value < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, but is {value!r}.")
    return math.floor(value)
