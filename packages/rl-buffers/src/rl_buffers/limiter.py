"""Holding samplers and writers to a ratio."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .checks import require_between, require_count
from .samplers import Sampler


@dataclass
class RateLimit:
    """Makes `sample` and `extend` wait for one another, across threads or processes.

    Sampling starts after `warmup` steps. From then on, each step written pays for `samples_per_insert` draws.
    Writers wait while more than `slack` paid steps are unused. A call that may start goes through whole, so
    one side can always go on, whatever the batch sizes.

    Args:
        timeout: seconds until a waiting call raises TimeoutError; None waits for ever.
    """

    samples_per_insert: float
    warmup: int = 1
    slack: int = 1000
    timeout: float | None = 60.0

    def __post_init__(self) -> None:
        require_between("samples_per_insert", self.samples_per_insert, 1e-9, 1e9)
        require_count("warmup", self.warmup)
        require_count("slack", self.slack, 0)
        if self.timeout is not None:
            require_between("timeout", self.timeout, 0, math.inf)

    def _unused_steps(self, index: Any) -> float:
        return index.written - self.warmup - index.sampled / self.samples_per_insert

    def _holds_writers(self, index: Any, sampler: Sampler) -> bool:
        """Never while samplers are short of rows, or each side would wait for the other."""
        return self._unused_steps(index) > self.slack and sampler._can_sample(index, max(index.wanted, 1))

    def _reserve(self, index: Any, count: int) -> bool:
        """Pays for draws before they are made, so that two samplers cannot spend one step."""
        index.wanted = count
        if paid := self._unused_steps(index) >= 0:
            index.sampled += count
        return paid

    def _wait(self, attempt: Callable[[], Any], waiting_for: str) -> Any:
        """Calls `attempt` until it gives something. Polling works alike for threads and processes."""
        start, pause = time.monotonic(), 5e-5
        while (result := attempt()) is None:
            if self.timeout is not None and time.monotonic() - start >= self.timeout:
                raise TimeoutError(f"The rate limit waited {self.timeout:g} s for {waiting_for}.")
            time.sleep(pause)
            pause = min(2 * pause, 5e-3)
        return result
