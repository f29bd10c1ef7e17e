"""The task's own measures, such as `is_success`: one number for each episode."""

import logging
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Self

import numpy as np
from tensordict import TensorDictBase

from .adapters.info import field
from .columns import leaves, to_array
from .errors import EnvError, unknown

SUCCESS = "is_success"
RULES: dict[str, Callable[[float, float], float]] = {
    "last": lambda _, value: value,
    "sum": operator.add,
    "mean": operator.add,
    "max": max,
    "min": min,
}
Track = Sequence[str] | Mapping[str, str]


class Tracker:
    """Follows entries of an env's `info` through each episode. Pass each of the env's rollouts to `take`.

    `track` names the entries. An episode's value is the last one given, or as `{name: rule}` says: last, sum,
    mean, max or min. `is_success` is always followed. A number that the env's specs declare counts as info.
    """

    def __init__(self, env: Any, track: Track = ()) -> None:
        names = [track] if isinstance(track, str) else track
        rules = dict(names) if isinstance(names, Mapping) else dict.fromkeys(names, "last")
        self._env, self._asked = env, set(rules)
        self._measures: dict[str, _Measure] = {}
        self._declared: dict[str, tuple[str, ...]] = {}
        numbers = [path for path, leaf in leaves(env.specs.step) if leaf.shape.numel() == 1]
        paths = {".".join(path).removeprefix("info."): path for path in numbers}
        has_info = env._infos([]) is not None
        for name, rule in ({SUCCESS: "last"} | rules).items():
            if rule not in RULES:
                raise unknown(f"rule for {name}:", str(rule), RULES)
            if name in paths and not (has_info and name == "reward"):
                self._declared[name] = ("next", *paths[name])
            elif not has_info:
                if name not in rules:
                    continue
                raise EnvError(
                    f"Cannot track {name!r}: it is not one of the numbers that this env's steps give "
                    f"({', '.join(paths)}). An env with specs of its own declares it in `outcome`."
                )
            self._measures[name] = _Measure(rule, zero_if_absent=name == SUCCESS or rule == "sum")
        self._from_info = [name for name in self._measures if name not in self._declared]
        self._each_step = [name for name in self._from_info if name in rules]
        # Unasked, success is read when an episode ends, and so costs its steps nothing.
        self._at_end = SUCCESS in self._from_info and SUCCESS not in rules
        self._several = bool(env.groups) or "player" in env.specs.state
        self._example: Mapping = {}
        self._earlier, env._tracker = env._tracker, self

    def take(self, rollout: TensorDictBase) -> dict[str, list[tuple[int, float]]]:
        """For each measure, the env's number and the value of the episodes that ended, in their order.

        An episode that gave none has NaN; or 0, for a success or a sum that the env has given before.
        """
        for name, key in self._declared.items():
            done, starts = (rollout.get(flag).numpy(force=True) for flag in (("next", "done"), "is_init"))
            values = rollout.get(key).double().numpy(force=True).reshape(done.shape)
            self._measures[name].add_rollout(values, starts, done)
        ended = {}
        for name, measure in self._measures.items():
            if measure.ended:
                ended[name], measure.ended = [(row, self.filled(name, x)) for row, x in measure.ended], []
                if not measure.seen and name in self._asked:
                    _warn_of_absent(name, ", ".join(".".join(map(str, p)) for p, _ in leaves(self._example)))
        return ended

    def so_far(self, row: int) -> dict[str, float]:
        """The values of the episode that is under way in the env numbered `row`."""
        self._read_success([row])
        return {name: measure.value(row) for name, measure in self._measures.items()}

    def filled(self, name: str, value: float) -> float:
        """An episode's value by what is known: NaN becomes 0 once the env has given a success or a sum."""
        measure = self._measures[name]
        return 0.0 if measure.seen and measure.zero_if_absent and math.isnan(value) else value

    def state_dict(self) -> dict[str, Any]:
        """What the episodes under way have given, as JSON values."""
        return {name: measure.state_dict() for name, measure in self._measures.items()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """A measure that was not followed in the same way then begins now."""
        for name, measure in self._measures.items():
            if name in saved and saved[name]["rule"] == measure.rule:
                measure.load_state_dict(saved[name])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._env._tracker = self._earlier

    # The env's loop calls these.

    def _stepped(self, rows: Any) -> None:
        if self._each_step:
            numbers = to_array(rows).tolist()
            for row, info in zip(numbers, self._env._infos(numbers), strict=True):
                self._example = info or self._example
                for name in self._each_step:
                    self._measures[name].add(row, self._number(info, name))

    def _ended(self, rows: Any) -> None:
        if self._from_info:
            numbers = to_array(rows).tolist()
            self._read_success(numbers)
            for name in self._from_info:
                for row in numbers:
                    self._measures[name].end(row)

    def _restarted(self) -> None:
        for measure in self._measures.values():
            measure.running = {}

    def _read_success(self, rows: list[int]) -> None:
        if self._at_end and rows:
            try:
                for row, info in zip(rows, self._env._infos(rows), strict=True):
                    self._measures[SUCCESS].add(row, self._number(info, SUCCESS))
            except EnvError:
                self._at_end = False  # It is no flag in this env, and nobody asked for it.

    def _number(self, info: Mapping, name: str) -> float:
        """NaN if it is absent. Where each agent has an info, the mean over those that give it."""
        if (value := field(info, name)) is not None:
            return _as_float(value, name)
        owns = [own for own in info.values() if isinstance(own, Mapping)] if self._several else []
        given = [_as_float(value, name) for own in owns if (value := field(own, name)) is not None]
        return sum(given) / len(given) if given else math.nan


def _as_float(value: Any, name: str) -> float:
    if isinstance(value, float | int):
        return float(value)
    array = np.asarray(value.tolist() if hasattr(value, "tolist") else value, dtype=object)
    if array.size != 1 or not isinstance(number := array.item(), float | int):
        raise EnvError(f"Cannot track {name!r}: the env's info holds {value!r:.60}, which is not one number.")
    return float(number)


class _Measure:
    """One entry's total and count of values in each env. What is not finite counts as not given."""

    def __init__(self, rule: str, *, zero_if_absent: bool) -> None:
        self.rule, self.zero_if_absent, self._join = rule, zero_if_absent, RULES[rule]
        self.running: dict[int, tuple[float, int]] = {}
        self.seen = False
        self.ended: list[tuple[int, float]] = []

    def add(self, row: int, value: float) -> None:
        if math.isfinite(value):
            total, count = self.running.get(row, (0.0, 0))
            self.running[row], self.seen = (self._join(total, value) if count else value, count + 1), True

    def add_rollout(self, values: np.ndarray, starts: np.ndarray, done: np.ndarray) -> None:
        for row in starts[:, 0].nonzero()[0].tolist():
            self.running.pop(row, None)
        counts = np.ones_like(done)
        if self.rule == "last" and np.isfinite(values).all():
            counts[:, :-1] = done[:, :-1]
        steps = counts.T.nonzero()[::-1]
        for row, value, ends in zip(
            *(x.tolist() for x in (steps[0], values[steps], done[steps])), strict=True
        ):
            self.add(row, value)
            if ends:
                self.end(row)

    def value(self, row: int) -> float:
        total, count = self.running.get(row, (math.nan, 1))
        return total / count if self.rule == "mean" else total

    def end(self, row: int) -> None:
        self.ended.append((row, self.value(row)))
        self.running.pop(row, None)

    def state_dict(self) -> dict[str, Any]:
        return {"rule": self.rule, "seen": self.seen, "running": [[r, *x] for r, x in self.running.items()]}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.running, self.seen = {row: (total, n) for row, total, n in saved["running"]}, saved["seen"]


@cache
def _warn_of_absent(name: str, present: str) -> None:
    holds = f" It holds {present}." if present else ""
    logging.getLogger(__name__).warning("track names %r, but the env's info has not held it.%s", name, holds)
