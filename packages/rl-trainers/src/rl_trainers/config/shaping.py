"""The types of the settings that shape and measure an env: `track`, `wrappers`, `transforms` and `stages`."""

import math
import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, with_config
from typing_extensions import TypedDict

from .base import Count, Size
from .objects import labelled

Rule = Literal["last", "sum", "mean", "max", "min"]
Parts = tuple[Any, ...]
"""Each is a name, or `{name: options}`."""
_CONDITION = re.compile(r"(<=?|>=?|)\s*(.*)", re.S)
_OWN_STATISTICS = {
    "NormalizeObservation": "normalize_observations: true",
    "NormalizeReward": "normalize_rewards: true, or the transform NormalizeReward",
}


def _rules(value: Any) -> Any:
    """Names, as a list or as typed after a flag, mean their last value."""
    items = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        return value
    pairs = [pair for x in items for pair in (x.items() if isinstance(x, dict) else [(x, "last")])]
    if not all(isinstance(name, str) for name, _ in pairs):
        raise ValueError("it should hold names, such as [distance] or {cost: sum}")
    if len(dict(pairs)) < len(pairs):
        raise ValueError("it should name each entry once")
    return dict(pairs)


Track = Annotated[dict[str, Rule], BeforeValidator(_rules), Field(max_length=256)]


def _parts(value: Any, info: Any) -> Parts:
    """One for each wrapper or transform. A mapping of several is taken in its order."""
    items = value.replace(",", " ").split() if isinstance(value, str) else value
    parts: list[Any] = []
    for item in items if isinstance(items, list | tuple) else [] if items is None else [items]:
        for name, options in item.items() if isinstance(item, dict) else [(item, None)]:
            named = options is None or (
                isinstance(options, dict) and all(isinstance(k, str) for k in options)
            )
            if not (named and (isinstance(name, str) or callable(name))):
                raise ValueError("each should be a name, or a name with its options: {Name: {option: value}}")
            name = _absolute(labelled(name, info.field_name))
            parts.append({name: options} if options else name)
    return tuple(parts)


def _absolute(name: str) -> str:
    """So that the run can be loaded from any folder."""
    place, _, attribute = name.rpartition(":")
    return f"{os.path.abspath(place)}:{attribute}" if place.endswith(".py") else name


def named(parts: Parts) -> list[tuple[str, dict[str, Any]]]:
    return [next(iter(part.items())) if isinstance(part, dict) else (part, {}) for part in parts]


def _without_statistics(wrappers: Parts) -> Parts:
    for name, _ in named(wrappers):
        if instead := _OWN_STATISTICS.get(re.split("[.:]", name)[-1] if "gymnasium" in name else name):
            raise ValueError(f"the statistics of {name} would reach no evaluation or export. Use {instead}")
    return wrappers


Transforms = Annotated[Any, AfterValidator(_parts)]
Wrappers = Annotated[Any, AfterValidator(_parts), AfterValidator(_without_statistics)]


def bound(condition: float | str) -> tuple[str, float]:
    """The comparison and the number. A bare number means at least that."""
    sign, number = _CONDITION.fullmatch(str(condition).strip()).groups()  # type: ignore[union-attr]
    try:
        if math.isfinite(float(number)):
            return sign or ">=", float(number)
    except ValueError:
        pass
    raise ValueError(f"{condition!r} should be a number to reach, or a bound such as '< 0.1'")


def _condition(value: Any) -> Any:
    bound(value)
    return value


@with_config(ConfigDict(extra="forbid"))
class Stage(TypedDict, total=False):
    env_options: dict[str, Any]
    until: dict[str, Annotated[Any, AfterValidator(_condition)]]
    episodes: Size
    max_steps: Count


def _stage_keys(stages: Any) -> Any:
    if not isinstance(stages, list | tuple):
        raise ValueError("it should be a list of stages, each with env_options and until")
    for number, stage in enumerate(stages):
        if isinstance(stage, dict) and (extra := [key for key in stage if key not in Stage.__annotations__]):
            raise ValueError(
                f"stage {number} has {extra[0]!r}, and may have {', '.join(Stage.__annotations__)}"
            )
    return stages


def _with_ends(stages: tuple[Stage, ...]) -> tuple[Stage, ...]:
    for number, stage in enumerate(stages):
        ends, is_last = bool(stage.get("until")) or "max_steps" in stage, number == len(stages) - 1
        if is_last and (ends or "episodes" in stage):
            raise ValueError("the last stage goes on until the run ends, so it takes only env_options")
        if not is_last and not ends:
            raise ValueError(
                f"stage {number} needs a condition to move on, such as until: {{is_success: 0.8}}"
            )
    return stages


Stages = Annotated[tuple[Stage, ...], BeforeValidator(_stage_keys), AfterValidator(_with_ends)]
