"""What a run captures, and the line that says so."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from ..capture.captured import Capture
from ..capture.opting_in import foreign_code
from ..capture.watching import Watch
from ..errors import RunError


def require_capturable(name: str, algorithm: Any) -> None:
    """For `compile`."""
    if not algorithm.capturable and algorithm.phase() is None:
        raise RunError(f"The update of {name} cannot be captured in a CUDA graph. Leave out --compile.")
    if not algorithm.config.device.startswith("cuda"):
        raise RunError("--compile captures CUDA graphs, so it needs --device cuda.")


class FastPath:
    """The captured functions of one call of `Trainer.run`. Each recording is made inside `context`.

    `watched` says that a callback gets each batch.
    """

    def __init__(
        self, algorithm: Any, context: Callable[[], AbstractContextManager], *, watched: bool
    ) -> None:
        self._algorithm, self._context, self._watch = algorithm, context, Watch([algorithm])
        self._captures: list[tuple[str, Capture, Callable[[], str | None]]] = []
        self.elsewhere: dict[str, str] = {}
        """What the summary says of parts that have no capture in this process."""
        self._state = self._present_state()
        self.has_foreign_code = any(foreign_code(algorithm))
        self.may_reuse = not (watched or self.has_foreign_code) and algorithm.config.device == "cpu"
        """Whether batches and rollouts stay among our own code, which keeps none of them."""

    def capture(
        self,
        part: str,
        function: Callable[..., Any],
        module: nn.Module | None = None,
        phase: Callable[[], Hashable] | None = None,
        reuse: bool = False,
    ) -> Capture:
        """`function` runs `module`, by default the whole algorithm. `part` is its name in the summary.

        With `reuse`, a call may overwrite the results of the last, while only our own code gets to see them.
        """

        def why_not() -> str | None:
            return self.switched_off() or (self.obstacle(module) if module else self._update_obstacle())

        options: dict[str, Any] = {"phase": phase, "context": self._context, "reason": why_not()}
        capture = Capture(
            function, self._algorithm.config.device, modules=[module or self._algorithm], **options
        )
        capture.reuse = reuse and self.may_reuse
        self._captures.append((part, capture, why_not))
        return capture

    def switched_off(self) -> str | None:
        config = self._algorithm.config
        if config.eager:
            return "eager is set"
        return None if config.device == "cpu" or config.compile else "CUDA graphs need --compile"

    def obstacle(self, module: nn.Module) -> str | None:
        """Names code of the user's that `module` runs and that has not opted in."""
        opted_in = {name for name, has in foreign_code(self._algorithm) if has}
        names = [name for name, has in foreign_code(module) if not has and name not in opted_in]
        return f"{names[0]} has not opted in with `capturable = True`" if names else None

    def _update_obstacle(self) -> str | None:
        algorithm = self._algorithm
        if algorithm.config.compile and algorithm.config.device != "cpu":
            return None  # The setting vouches for the update.
        return self.obstacle(algorithm) or (None if algorithm.capturable else "its batches vary in shape")

    def refresh(self) -> None:
        """After code that is not ours has run: starts afresh if it changed the algorithm."""
        if not self.switched_off() and (state := self._present_state()) != self._state:
            self._state, self.has_foreign_code = state, any(foreign_code(self._algorithm))
            self.may_reuse &= not self.has_foreign_code
            for _, capture, why_not in self._captures:
                capture.reuse &= self.may_reuse
                capture.forget(why_not())

    def _present_state(self) -> list[Any]:
        with self._context():
            return [] if self.switched_off() else self._watch.state()

    def summary(self) -> dict[str, str]:
        """For each part that has run: "captured", or why it was not."""
        used = [(part, each) for part, each, _ in self._captures if part and (each.used or each.reason)]
        reasons = {part: capture.reason for part, capture in used if capture.reason}
        parts = {part: reasons.get(part, "captured") for part, _ in used} | self.elsewhere
        return {part: parts[part] for part in ("update", "acting", "rollout") if part in parts}


def described(summary: dict[str, str]) -> str:
    """One line, such as "Captured: update, acting."."""
    groups: dict[str, list[str]] = {}
    for part, outcome in summary.items():
        groups.setdefault(outcome, []).append(part)
    lines = [f"Captured: {', '.join(parts)}." for parts in filter(None, [groups.pop("captured", None)])]
    return " ".join(lines + [f"Not captured: {', '.join(parts)} ({why})." for why, parts in groups.items()])
