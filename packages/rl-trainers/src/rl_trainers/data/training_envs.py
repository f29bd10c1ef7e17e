"""A callback's way to the envs that a run collects in."""

import weakref
from collections.abc import Callable
from typing import Any

from rl_collectors import Collector, WorkerError

from ..errors import RunError


class TrainingEnvs:
    """All training envs of a run, in workers too. Under torchrun, those of this process."""

    __slots__ = ("_collector", "_values")

    def __init__(self) -> None:
        self._collector: Callable[[], Callable[[], Collector] | None] = _none
        self._values: dict[str, Any] = {}

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of each env, also under wrappers, or reads an attribute. Lists the results."""
        try:
            return self._opened().call(name, *args, **kwargs)
        except WorkerError as error:
            raise RunError(str(error)) from error

    def set(self, name: str, value: Any) -> None:
        """Sets an attribute of each env, and of those that a restarted worker or a later stage makes."""
        try:
            self._opened().set(name, value)
        except (WorkerError, ValueError, AttributeError) as error:
            raise RunError(f"Cannot set {name} in the training envs: {error}") from error
        self._values[name] = value

    def _opened(self) -> Collector:
        if (opened := self._collector()) is None:
            raise RunError("There are training envs only while a run collects in them: use a callback.")
        return opened()

    def _attach(self, opened: Callable[[], Collector] | None) -> None:
        self._collector, self._values = _none if opened is None else weakref.WeakMethod(opened), {}

    def _set_again(self) -> None:
        for name, value in list(self._values.items()):
            self.set(name, value)

    def __reduce__(self) -> Any:
        return TrainingEnvs, ()


def _none() -> None:
    return None
