"""The ranges of a search as Optuna's distributions. They mean what they do for evolution."""

from collections.abc import Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from ..config import registry
from ..config.base import declared
from ..config.settings import resolve
from ..errors import RunError
from ..evolution.genes import Hyperparameter
from .folder import resolved
from .plan import Plan, setting_of


class Space:
    """`fixed` holds the other settings. Several values of a setting in the plan are choices too."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._algorithm = plan, plan.algorithms[0]
        several = {name: values for name, values in plan.axes.items() if len(values) > 1 and name != "seed"}
        if len(plan.algorithms) > 1 or several.keys() & {"env", "task", "dataset"}:
            raise RunError("A search tunes one algorithm on one task. Give each its own command and --out.")
        self.fixed = {name: each[0] for name, each in plan.axes.items() if name not in (*several, "seed")}
        config_type = registry.find(self._algorithm).Config
        self._config = resolve(self._algorithm, config_type, None, self.settings({}))
        given = {setting_of(self._algorithm, name) for name in plan.axes}
        ranges = plan.options.ranges or self._own_ranges(config_type, given)
        for name in plan.options.ranges:
            if name == "seed":
                raise RunError("A search for the best seed finds only luck. Give seeds with --seed.")
            if setting_of(self._algorithm, name) in given:
                raise RunError(f"{name} has both a value and a range. Give one.")
        self.ranges = {**ranges, **several}
        self._choices = several | {name: each for name, each in ranges.items() if not _is_interval(each)}
        self._near_one: set[str] = set()
        self.distributions = {name: self._distribution(name) for name in self.ranges}

    def _own_ranges(self, config_type: type, given: set[str | None]) -> dict[str, list[Any]]:
        ranges = declared(config_type, "tunable")
        free = ranges.keys() - given - self._config.schedules.keys()
        return {
            name: list(each)
            for name, each in ranges.items()
            if each and name in free and self._now(name) is not None
        }

    def _now(self, name: str) -> Any:
        return getattr(self._config, str(setting_of(self._algorithm, name)), None)

    def _distribution(self, name: str) -> BaseDistribution:
        values = self.ranges[name]
        for value in values:
            settings = self.settings({name: value if name in self._choices else self._widened(name, value)})
            resolve(self._algorithm, type(self._config), None, settings)  # It refuses a bad end or choice.
        if name in self._choices:
            return CategoricalDistribution(range(len(values)))
        low, high = values
        if low >= high:
            raise RunError(f"The range of {name} is {values}, but should rise from a low to a high end.")
        scale = Hyperparameter(name, values).scale
        if self._is_whole(name, low, high):
            return IntDistribution(int(low), int(high), log=scale == "log")
        if scale == "near one":
            self._near_one.add(name)
            low, high = 1 - high, 1 - low
        return FloatDistribution(low, high, log=scale != "linear")

    def _is_whole(self, name: str, low: float, high: float) -> bool:
        if "." in name:
            return isinstance(low, int) and isinstance(high, int)
        return (
            resolved(
                self._algorithm, self.settings({name: self._widened(name, low + (high - low) / 3.14159)})
            )
            is None
        )

    def _widened(self, name: str, value: Any) -> Any:
        """For a list such as `hidden`, the number is that of every entry."""
        return [value] * max(len(now), 1) if isinstance(now := self._now(name), tuple) else value

    def values(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that Optuna's parameters stand for, rounded so that people can read them."""
        values = {}
        for name, value in parameters.items():
            if name in self._choices:
                values[name] = self._choices[name][value]
                continue
            if isinstance(value, float):
                value = float(f"{value:.3g}")
                value = round(1 - value, 12) if name in self._near_one else value
                value = float(min(max(value, self.ranges[name][0]), self.ranges[name][1]))
            values[name] = self._widened(name, value)
        return values

    def settings(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return self._plan.settings(self._algorithm, self.fixed | dict(values))


def _is_interval(values: list[Any]) -> bool:
    return len(values) == 2 and all(type(each) in (int, float) for each in values)
