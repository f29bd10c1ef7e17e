"""A thread that moves batches into a buffer."""

import logging
import threading
from collections.abc import Callable
from typing import Any, Protocol

from tensordict import TensorDictBase

logger = logging.getLogger(__name__)


class Sink(Protocol):
    """Anything that takes rollouts, such as a replay buffer."""

    def extend(self, rollout: Any, /) -> object: ...


class Background:
    """Calls `write(produce())` until `produce` gives None, which it must do once `halt` is set."""

    def __init__(
        self, produce: Callable[[], TensorDictBase | None], write: Callable[[TensorDictBase], object]
    ) -> None:
        self.error: BaseException | None = None
        self.thread = threading.Thread(target=self._run, args=(produce, write), name="collector", daemon=True)
        self.thread.start()

    def _run(self, produce: Callable[[], Any], write: Callable[[Any], object]) -> None:
        try:
            while (batch := produce()) is not None:
                write(batch)
        except BaseException as error:
            # Logged too, as a learner that only waits for the buffer to fill would never hear of it.
            logger.error("Background collection has stopped: %r", error)
            self.error = error

    def check(self) -> None:
        """Raises, once, what the thread raised."""
        error, self.error = self.error, None
        if error is not None:
            raise error

    def join(self, timeout: float) -> None:
        self.thread.join(timeout)
        if self.thread.is_alive():
            raise TimeoutError(
                f"Background collection did not stop within {timeout:g} s. "
                "The env hangs, or the buffer's extend is waiting for samples to be drawn."
            )
        self.check()
