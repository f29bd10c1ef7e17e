"""The reward of a goal-conditioned env under other goals than its own, for hindsight relabelling."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_buffers import Hindsight
from rl_envs.columns import from_tensordict, map_leaves, take, to_arrays
from rl_specs import Composite, Unbounded

from ..errors import RunError
from .arrays import Writer
from .task import Task

_TRIED = 7
"""Pairs of goals on which the ways of calling a function are compared."""


def require_goals(task: Task) -> None:
    spec = task.observation_spec
    if not (isinstance(spec, Composite) and {"achieved_goal", "desired_goal"} <= set(spec)):
        raise RunError(f"hindsight needs achieved_goal and desired_goal in {task.name}'s observations.")


class Goals:
    """Calls the env's `compute_reward(achieved, desired, info)`, and its `compute_terminated` if it has one.

    If they read `info`, the task's envs show its numbers from now on, so that a buffer stores them.
    """

    def __init__(self, task: Task, *, with_info: bool) -> None:
        require_goals(task)
        self._task, self._env = task, task.maker(1)()
        self._spec = task.observation_spec["desired_goal"].to("cpu")
        self._write = Writer(self._spec)
        try:
            names = ("compute_reward", "compute_terminated")
            if with_info and (read := {key for name in names for key in self._keys_read(name)}):
                self._show_info(read)
            self._info = self._env.specs.state.get("info") if with_info else None
            if (reward := self._function("compute_reward")) is None:
                raise RunError(f"hindsight needs {task.name} to have compute_reward.")
            self._reward, self._terminated = reward, self._function("compute_terminated")
        except BaseException:
            self.close()
            raise

    def hindsight(self, probability: float) -> Hindsight:
        info = None if self._info is None else ("next", "info")
        return Hindsight(self._reward, self._terminated, probability, info=info)

    def close(self) -> None:
        self._env.close()

    def _examples(self) -> tuple[Any, Any]:
        """Random goals, of which the first has been reached."""
        goals = self._spec.rand((_TRIED + 1,), generator=torch.Generator().manual_seed(0))
        return goals[:-1], goals[torch.tensor([0, *range(2, _TRIED + 1)])]

    def _keys_read(self, name: str) -> set[str]:
        info, (achieved, desired) = _Watched(), map(_arrays, self._examples())
        for call in (self._singly, self._with_list, self._with_dict):
            with suppress(Exception):  # Only what it asked for counts here.
                call(name, achieved, desired, [info] * _TRIED, info)
        return info.read

    def _show_info(self, read: set[str]) -> None:
        """All numbers of a first step's info, and whatever else the functions were seen to ask for."""
        self._reopen(True)
        specs = dict(self._env.specs.state.get("info", {}))
        known = {key.partition(".")[0] for key in specs}
        self._reopen(
            {key: spec.to("cpu") for key, spec in specs.items()} | dict.fromkeys(read - known, Unbounded())
        )

    def _reopen(self, info_keys: Any) -> None:
        self._env.close()
        self._task.show_info(info_keys)
        self._env = self._task.maker(1)()

    def _function(self, name: str) -> Callable[..., Tensor] | None:
        """The quickest way of calling it that gives what calling it pair by pair does."""
        examples = (*self._examples(), *([] if self._info is None else [self._info.zero((_TRIED,))]))
        results: dict[Any, Tensor] = {}
        errors: list[Exception] = []
        for call in (self._with_list, self._with_dict, self._singly):
            try:
                results[call] = self._called(call, name)(*examples)
            except Exception as error:
                # A function that takes another form of its arguments fails in any way.
                errors.append(error)
        if not results:
            if isinstance(errors[-1], NotImplementedError) or name in str(getattr(errors[-1], "name", "")):
                return None
            if isinstance(errors[-1], AttributeError) and name in str(errors[-1]):
                return None
            raise _failure(name, errors[-1])
        right = results.get(self._singly)
        call = next(
            call for call, found in results.items() if right is None or found.allclose(right, equal_nan=True)
        )
        function = self._called(call, name)

        def explained(*arguments: Any) -> Tensor:
            try:
                return function(*arguments)
            except Exception as error:
                raise _failure(name, error) from error

        return explained

    def _called(self, call: Callable[..., Any], name: str) -> Callable[..., Tensor]:
        def function(achieved: Any, desired: Any, info: Any = None) -> Tensor:
            count, columns = len(achieved), {} if info is None else _nested(_arrays(info))
            infos = [take(columns, row) for row in range(count)] if columns else [{}] * count
            result = np.array(call(name, _arrays(achieved), _arrays(desired), infos, columns), np.float32)
            # Envs that never end at their goal answer with one False for the whole batch.
            if name == "compute_terminated" and not result.ndim and not result:
                return torch.zeros(count)
            return torch.from_numpy(result.reshape(count))

        return function

    def _singly(self, name: str, achieved: Any, desired: Any, infos: list, _: Any) -> Any:
        pairs = ((self._write(achieved, row), self._write(desired, row)) for row in range(len(infos)))
        return [
            self._env.call(name, *pair, info, rows=[0])[0] for pair, info in zip(pairs, infos, strict=True)
        ]

    def _with_list(self, name: str, achieved: Any, desired: Any, infos: list, _: Any) -> Any:
        """An array of dicts, as Stable-Baselines3 passes it."""
        return self._with_dict(name, achieved, desired, infos, np.fromiter(infos, object))

    def _with_dict(self, name: str, achieved: Any, desired: Any, _: list, info: Any) -> Any:
        return self._env.call(name, self._write(achieved, None), self._write(desired, None), info, rows=[0])[
            0
        ]


class _Watched(dict):
    """An info that has every key, and notes which are asked for."""

    def __init__(self) -> None:
        super().__init__(watched=True)
        self.read: set[str] = set()

    def get(self, key: Any, default: Any = None) -> float:
        return self[key]

    def __getitem__(self, key: Any) -> float:
        if not isinstance(key, str):
            raise KeyError(key)
        self.read.add(key)
        return 0.0

    def __contains__(self, key: object) -> bool:
        return self[key] is not None


def _arrays(value: Any) -> Any:
    return to_arrays(map_leaves(Tensor.cpu, from_tensordict(value)))


def _nested(columns: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, column in columns.items():
        *outer, last = name.split(".")
        place = nested
        for key in outer:
            place = place.setdefault(key, {})
        place[last] = column
    return nested


def _failure(name: str, error: Exception) -> RunError:
    about = "It gets the goals and the numbers of a step's info, one by one or in batches."
    return RunError(f"hindsight cannot call the env's {name}: {type(error).__name__}: {error}. {about}")
