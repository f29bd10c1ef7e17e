"""Different tasks in one batch: the specs that hold them all, and each simulator fitted to those."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rl_specs import Bounded, Categorical, Composite, Spec, Unbounded

from .border import RESET_GAVE, STEP_GAVE, Border
from .columns import Columns, map_leaves, take
from .serial import Simulator
from .specs import EnvSpecs, flags, placeholder


def common_specs(tasks: Sequence[EnvSpecs]) -> EnvSpecs:
    """Specs wide enough for every task, with a state entry `task` that tells them apart."""
    action = _widest([task.action for task in tasks], "action")
    fewer = any(task.action != action for task in tasks)
    if fewer and isinstance(action, Composite):
        raise ValueError("Tasks of one batch with structured actions must have the same action spec.")
    states = [task.state for task in tasks]
    if isinstance(action, Categorical) and (fewer or any("action_mask" in state for state in states)):
        states = [state | {"action_mask": flags(action.n)} for state in states]
    state = _widest(states, "state") | {"task": Categorical(len(tasks))}
    reward, outcome = (
        _widest([getattr(task, part) for task in tasks], part) for part in ("reward", "outcome")
    )
    return EnvSpecs(state, action, reward, outcome)


def _widest(specs: Sequence[Any], name: str) -> Any:
    first = specs[0]
    if all(spec == first for spec in specs):
        return first
    if all(isinstance(spec, Mapping) and set(spec) == set(first) for spec in specs):
        return Composite({key: _widest([spec[key] for spec in specs], key) for key in first})
    if all(type(spec) is Categorical and not spec.shape for spec in specs):
        return Categorical(max(spec.n for spec in specs))
    numbers = all(isinstance(spec, Bounded | Unbounded) for spec in specs)
    if not numbers or len({(spec.ndim, spec.dtype) for spec in specs}) > 1:
        raise ValueError(f"The tasks of one batch differ too much in {name!r}: {', '.join(map(str, specs))}.")
    shape = (
        tuple(max(sizes) for sizes in zip(*(spec.shape for spec in specs), strict=True)) if first.ndim else ()
    )
    if any(isinstance(spec, Unbounded) for spec in specs):
        return Unbounded(shape, first.dtype)
    like = torch.zeros(shape, dtype=first.dtype).numpy()
    low = np.min([_padded(like, spec.low.numpy()) for spec in specs], 0)
    return Bounded(low, np.max([_padded(like, spec.high.numpy()) for spec in specs], 0), shape, first.dtype)


def _padded(like: np.ndarray, value: Any) -> Any:
    """`value` with zeros appended along each dimension, up to the shape of `like`."""
    if np.shape(value) == like.shape:
        return value
    padded = np.zeros_like(like)
    padded[tuple(map(slice, np.shape(value)))] = value
    return padded


class FittedSimulator(Simulator):
    """Pads what one task shows, masks the categories it lacks, and cuts continuous actions to size."""

    def __init__(self, inner: Simulator, specs: EnvSpecs, task: int) -> None:
        self.simulator, self.specs = inner, specs
        self.restorable, self.groups = inner.restorable, inner.groups
        self._latest_info = inner._latest_info
        self._state_like, self._step_like = placeholder(specs.state), placeholder(specs.step)
        self._defaults: Columns = {"task": task}
        self._action: Spec = inner.specs.action
        if "action_mask" in specs.state and isinstance(self._action, Categorical):
            self._defaults["action_mask"] = np.ones(self._action.n, bool)
        # Padding would hide a wrong shape, so the task's own specs are held to first.
        self._states = Border(inner.specs.state, RESET_GAVE, inner.groups)
        self._results = Border(inner.specs.step, STEP_GAVE, inner.groups)
        self._narrower = self._action != specs.action

    def reset(self, seed: int | None) -> Columns:
        state = take(self._states.stack([self.simulator.reset(seed)]), 0)
        return map_leaves(_padded, self._state_like, {**self._defaults, **state})

    def step(self, action: Any) -> Columns:
        own = self._action
        if self._narrower and not isinstance(own, Categorical):
            action = action[tuple(map(slice, own.shape))]
            action = action.clip(own.low.numpy(), own.high.numpy()) if isinstance(own, Bounded) else action
        data = take(self._results.stack([self.simulator.step(action)]), 0)
        self._latest_info = self.simulator._latest_info
        return map_leaves(_padded, self._step_like, {**self._defaults, **data})

    def attribute(self, name: str) -> Any:
        return self.simulator.attribute(name)

    def _set(self, name: str, value: Any) -> None:
        self.simulator._set(name, value)

    def state_dict(self) -> Any:
        return self.simulator.state_dict()

    def load_state_dict(self, saved: Any) -> None:
        self.simulator.load_state_dict(saved)
