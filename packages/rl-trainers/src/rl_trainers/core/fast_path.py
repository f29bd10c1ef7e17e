"""What a run captures, and the line that says so."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

from rl_collectors import Explorer

from ..capture.captured import Capture
from ..capture.opting_in import foreign_code, is_ours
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
        self._captures: list[tuple[str, Capture]] = []
        self.elsewhere: dict[str, str] = {}
        """What the summary says of parts that have no capture in this process."""
        self.may_reuse = not watched and algorithm.config.device == "cpu"
        """Whether batches and rollouts stay among our own code, which keeps none of them."""
        self._look_for_foreign_code()
        for module in algorithm.modules():
            # Also with `eager`, which then draws the same random numbers.
            if isinstance(module, Explorer) and self.obstacle is None:
                module.make_capturable(algorithm.config.device)
        self._state = self._present_state()

    def _look_for_foreign_code(self) -> None:
        found = list(foreign_code(self._algorithm))
        reasons = [
            f"{name} has not opted in with `capturable = True`" for name, opted_in in found if not opted_in
        ]
        self.has_foreign_code, self.obstacle = bool(found), next(iter(reasons), None)
        self.may_reuse &= not found

    def capture(
        self,
        part: str,
        function: Callable[..., Any],
        *,
        phase: Callable[[], Hashable] | None = None,
        reuse: bool = False,
    ) -> Capture:
        """`part` is the function's name in the summary, if it has one.

        With `reuse`, a call may overwrite the results of the last, while only our own code gets to see them.
        """
        options: dict[str, Any] = {"phase": phase, "context": self._context, "reason": self.why_not(part)}
        capture = Capture(function, self._algorithm.config.device, modules=[self._algorithm], **options)
        capture.reuse = reuse and self.may_reuse
        self._captures.append((part, capture))
        return capture

    def why_not(self, part: str) -> str | None:
        """Why a part runs in plain torch, as far as that is known before it is recorded."""
        config = self._algorithm.config
        if config.eager:
            return "eager is set"
        if config.device != "cpu" and not config.compile:
            return "CUDA graphs need --compile"
        if part != "update":
            return self.obstacle
        if config.device != "cpu":
            return None  # The setting vouches for the update.
        if self._algorithm.capturable or (self.obstacle and not is_ours(type(self._algorithm))):
            return self.obstacle
        return "its batches vary in shape"

    def refresh(self) -> None:
        """After code that is not ours has run: starts afresh if it changed the algorithm."""
        if (state := self._present_state()) != self._state:
            self._state = state
            self._look_for_foreign_code()
            for part, capture in self._captures:
                capture.reuse &= self.may_reuse
                capture.forget(self.why_not(part))

    def _present_state(self) -> list[Any]:
        if self.why_not("update") and self.why_not("acting"):
            return []
        with self._context():
            return self._watch.state()

    def summary(self) -> dict[str, str]:
        """For each part that has run: "captured", or why it was not."""
        used = [(part, each) for part, each in self._captures if part and (each.used or each.reason)]
        reasons = {part: capture.obstacle for part, capture in used if capture.obstacle}
        parts = {part: reasons.get(part, "captured") for part, _ in used} | self.elsewhere
        return {part: parts[part] for part in ("update", "acting", "rollout") if part in parts}


def described(summary: dict[str, str]) -> str:
    """One line, such as "Captured: update, acting."."""
    groups: dict[str, list[str]] = {}
    for part, outcome in summary.items():
        groups.setdefault(outcome, []).append(part)
    lines = [f"Captured: {', '.join(parts)}." for parts in filter(None, [groups.pop("captured", None)])]
    return " ".join(lines + [f"Not captured: {', '.join(parts)} ({why})." for why, parts in groups.items()])
