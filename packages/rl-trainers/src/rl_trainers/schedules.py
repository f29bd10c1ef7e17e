"""Settings that change during a run.

Losses, optimizers and explorers keep the very number that the config gave them. So each scheduled setting
gets a float object of its own, and whatever holds that object is given the setting's later values.
"""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from . import settings
from .config import Config
from .errors import RunError

# Whole numbers that are read anew at each use. All others shape networks, buffers or workers.
_COUNTS = ("epochs", "minibatch_size", "minibatches", "policy_delay", "target_interval", "horizon")
# Real numbers that are used up when a run is built.
_AT_START: tuple[str, ...] = ("alpha", "log_std", "v_min", "v_max", "prior", "lora_alpha", "priority_alpha")
_AT_START += ("bin_limit", "desired_return", "checkpoint_seconds", "target_return")


class Schedules:
    """`config` is the one to build the algorithm from."""

    def __init__(self, algorithm: str, config: Config) -> None:
        self.config = copy.copy(config) if config.schedules else config
        self._curves: dict[str, tuple[list[int], list[float]]] = {}
        self._holders: dict[str, list[tuple[dict[str, Any], str]]] = {}
        for name, points in config.schedules.items():
            steps = sorted(points)
            self._curves[name] = steps, [points[step] for step in steps]
            # The highest value, since a setting of 0 may leave out a part that is needed later.
            highest = _checked(algorithm, config, name)
            vars(self.config)[name] = highest if name in _COUNTS else float(repr(highest))
        self._own = {name: getattr(self.config, name) for name in self._curves}

    def attach(self, algorithm: nn.Module, source: Any) -> None:
        """Finds what holds each setting. `release` must follow before the next call."""
        for name, value in self._own.items():
            self._holders[name] = list(_holders([algorithm, source], name, value))
            acting = getattr(algorithm, "behaviour", None)
            if getattr(self.config, "workers", 0) and any(_holders([acting], name, value)):
                raise RunError(f"A schedule for {name} cannot reach workers. Use --workers 0.")

    def release(self) -> None:
        self._assign(self._own)
        self._holders = {}

    def move_to(self, step: int) -> dict[str, float]:
        """Sets each setting to its value at `step`, and returns the values."""
        values = {name: float(np.interp(step, *curve)) for name, curve in self._curves.items()}
        self._assign({name: round(value) if name in _COUNTS else value for name, value in values.items()})
        return values

    def _assign(self, values: dict[str, float]) -> None:
        for name, holders in self._holders.items():
            for attributes, key in holders:
                attributes[key] = values[name]


def _checked(algorithm: str, config: Config, name: str) -> float:
    """The highest value of a setting's schedule, once both its ends are known to be valid."""
    values = config.schedules[name].values()
    if not values:
        raise RunError(f"The schedule for {name} is empty. Give it values at steps: {{0: 1, 1e5: 0}}.")
    others = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    for value in (min(values), max(values)):
        changed = settings.validate(algorithm, type(config), others | {name: value}, {name: " in schedules"})
    highest = getattr(changed, name)
    if name in _AT_START or not (isinstance(highest, float) or name in _COUNTS):
        raise RunError(f"{name} is fixed when a run starts, so it cannot have a schedule.")
    return highest


def _holders(roots: list[Any], name: str, value: float) -> Iterator[tuple[dict[str, Any], str]]:
    """The attributes and dict entries, reachable from `roots`, that hold the setting `name`."""
    pending, seen = list(roots), set()
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, Tensor | type) or not _may_hold(item):
            continue
        seen.add(id(item))
        if isinstance(item, list | tuple):
            pending += item
            continue
        attributes = item if isinstance(item, dict) else vars(item)
        for key, held in attributes.items():
            # Equal small integers are one object, so those go by name.
            if (isinstance(item, Config) and key == name) if name in _COUNTS else held is value:
                yield attributes, key
            pending.append(held)


def _may_hold(item: Any) -> bool:
    ours = any(kind.__module__.startswith(("rl_", __package__)) for kind in type(item).__mro__)
    return isinstance(item, dict | list | tuple | nn.Module) or (ours and hasattr(item, "__dict__"))
