"""Settings that change during a run.

The algorithm is built from a config in which each scheduled setting is a `Varying` number, so whatever is
derived from the setting varies with it. Then each attribute that holds such a number is kept at its value.
"""

import copy
import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..capture.varying import Varying
from ..errors import RunError
from . import settings
from .base import Config
from .changes import OnResume, on_resume

# Whole numbers that are read anew at each use. All others shape networks, buffers or workers.
_COUNTS = ("epochs", "minibatch_size", "minibatches", "policy_delay", "target_interval", "horizon")
# Real numbers that may change on resume, and are read only then.
_AT_START = ("desired_return", "checkpoint_seconds", "target_return", "worker_timeout")
_ENV = "env."
Holder = tuple[dict[str, Any], str, Varying]
Curve = tuple[list[int], list[float]]


class Schedules:
    """`config` is the one to build the algorithm from, inside `building`."""

    def __init__(self, algorithm: str, config: Config) -> None:
        self.config = copy.copy(config) if config.schedules else config
        self._curves = {name: _curve(name, points) for name, points in config.schedules.items()}
        if env_curves(config) and not getattr(config, "_collects", False):
            raise RunError(
                f"{algorithm} steps no training env, so a schedule cannot set an attribute of one."
            )
        own = [name for name in config.schedules if not name.startswith(_ENV)]
        self._highest = {name: _checked(algorithm, config, name) for name in own}
        self._values = dict(self._highest)
        self._holders: list[Holder] = []
        self._live = False
        for name in own:
            vars(self.config)[name] = Varying(partial(self._values.__getitem__, name))

    @contextmanager
    def building(self) -> Iterator[list[Any]]:
        """Put what is built inside into the list, and it follows the schedules.

        Each setting has its highest value here, since one of 0 may leave out a part that is needed later.
        """
        built: list[Any] = [self.config]
        self._values |= self._highest
        with self.live():
            yield built
            self._holders = list(_holders(built)) if self._highest else []

    @contextmanager
    def live(self) -> Iterator[None]:
        """Inside, the attributes hold the `Varying` numbers, as a recording needs them."""
        earlier, self._live = self._live, True
        try:
            self._assign()
            yield
        finally:
            self._live = earlier
            self._assign()

    def require_absent_from(self, policy: Any) -> None:
        """For a policy that workers get a copy of. Call it inside `building`."""
        for _, _, number in _holders([policy]):
            name = next((name for name in self._highest if getattr(self.config, name) is number), "a setting")
            raise RunError(f"A schedule for {name} cannot reach workers. Use --workers 0.")

    def move_to(self, step: int) -> dict[str, float]:
        """Sets each setting to its value at `step`, and returns the values."""
        values = {name: float(np.interp(step, *curve)) for name, curve in self._curves.items()}
        self._values |= {name: round(value) if name in _COUNTS else value for name, value in values.items()}
        self._assign()
        return values

    def _assign(self) -> None:
        for attributes, key, number in self._holders:
            attributes[key] = number if self._live else number.read()


def env_curves(config: Config) -> dict[str, Curve]:
    """The schedules `env.NAME`, by the names of the attributes. The source of rollouts follows them."""
    chosen = {name: points for name, points in config.schedules.items() if name.startswith(_ENV)}
    return {name.removeprefix(_ENV): _curve(name, points) for name, points in chosen.items()}


def _curve(name: str, points: dict[int, float]) -> Curve:
    if not points:
        raise RunError(f"The schedule for {name} is empty. Give it values at steps: {{0: 1, 1e5: 0}}.")
    steps = sorted(points)
    return steps, [points[step] for step in steps]


def lr_factor(config: Config, step: int) -> float:
    """What every learning rate is multiplied by at `step`, for the warm-up and decay that the config has."""
    warmup, decay = (getattr(config, name, 0) for name in ("lr_warmup_steps", "lr_decay_steps"))
    progress = min(step / decay, 1.0) if decay else 0.0
    if getattr(config, "lr_decay", None) == "cosine":
        progress = (1 - math.cos(math.pi * progress)) / 2
    decayed = (1 - vars(config)["lr_floor"]) * progress if decay else 0.0
    return min((step + 1) / (warmup + 1), 1.0) * (1 - decayed)


def _checked(algorithm: str, config: Config, name: str) -> float:
    """The highest value of a setting's schedule, once both its ends are known to be valid."""
    values = config.schedules[name].values()
    others = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    for value in (min(values), max(values)):
        changed = settings.validate(algorithm, type(config), others | {name: value}, {name: " in schedules"})
    highest = getattr(changed, name)
    varies = isinstance(highest, float) and on_resume(type(config), name) is not OnResume.FIXED
    if name in _AT_START or not (varies or name in _COUNTS):
        raise RunError(f"{name} is fixed when a run starts, so it cannot have a schedule.")
    return highest


def _holders(roots: list[Any]) -> Iterator[Holder]:
    """The attributes and dict entries, reachable from `roots`, that hold a `Varying` number."""
    pending, seen = list(roots), set()
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, Tensor | type | Schedules) or not _may_hold(item):
            continue
        seen.add(id(item))
        if isinstance(item, list | tuple):
            pending += item
            continue
        attributes = item if isinstance(item, dict) else vars(item)
        yield from ((attributes, key, held) for key, held in attributes.items() if type(held) is Varying)
        pending += attributes.values()


def _may_hold(item: Any) -> bool:
    ours = any("rl_" in kind.__module__ for kind in type(item).__mro__)
    return isinstance(item, dict | list | tuple | nn.Module) or (ours and hasattr(item, "__dict__"))
