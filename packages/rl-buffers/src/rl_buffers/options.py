"""All the settings of a buffer, how they combine, and their saved form."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .checks import require_count
from .derived import FrameStack, ReturnToGo
from .eviction import TopK
from .hindsight import Hindsight
from .limiter import RateLimit
from .samplers import ConsumeOnce, Linear, Prioritized, Recent, Sampler, Uniform, WithoutReplacement
from .storage import Storage
from .units import Episodes, Groups, NStep, Slices, Steps, Unit

Transform = Callable[[Any], Any]

_KINDS: dict[str, tuple[type, ...]] = {
    "sampler": (Uniform, WithoutReplacement, ConsumeOnce, Recent, Prioritized),
    "unit": (Steps, NStep, Slices, Episodes, Groups),
    "storage": (Storage,),
    "eviction": (TopK,),
    "hindsight": (Hindsight,),
    "frame_stack": (FrameStack,),
    "returns": (ReturnToGo,),
    "rate_limit": (RateLimit,),
}
_SAVED = {kind.__name__: kind for kinds in (*_KINDS.values(), (Linear,)) for kind in kinds}
_FUNCTION = "function"


@dataclass
class Options:
    """The arguments of `ReplayBuffer`."""

    capacity: int
    sampler: Sampler
    unit: Unit
    storage: Storage
    eviction: TopK | None
    hindsight: Hindsight | None
    frame_stack: FrameStack | None
    returns: ReturnToGo | None
    max_staleness: int | None
    on_write: Sequence[Transform]
    on_sample: Sequence[Transform]
    rate_limit: RateLimit | None
    batch_size: int | None
    prefetch: int
    pin_memory: bool

    def __post_init__(self) -> None:
        self.capacity = require_count("capacity", self.capacity)
        self.sampler, self.unit = self.sampler or Uniform(), self.unit or Steps()
        self.storage = self.storage or Storage()
        for name, kinds in _KINDS.items():
            value = getattr(self, name)
            if value is not None and not isinstance(value, kinds):
                choices = ", ".join(f"{kind.__name__}(...)" for kind in kinds)
                raise TypeError(f"{name} takes {choices}, not {value!r}.")
        for name, lowest in (("max_staleness", 0), ("batch_size", 1), ("prefetch", 0)):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), lowest)
        self.on_write, self.on_sample = as_functions(self.on_write), as_functions(self.on_sample)
        self._check_combination()

    def _check_combination(self) -> None:
        if self.prefetch and self.batch_size is None:
            raise ValueError("prefetch needs to know the size of the batches. Give batch_size too.")
        if self.prefetch and self.max_staleness is not None and self.sampler._rules().get("takes"):
            raise ValueError(
                "With max_staleness, a new policy version discards the prefetched batches, "
                f"and {self.sampler} would lose their rows. Set prefetch=0."
            )
        if self.hindsight and self.returns:
            raise ValueError("returns sums the stored rewards, which do not hold for the goals of hindsight.")
        if isinstance(self.unit, Groups) and (self.hindsight or self.frame_stack or self.returns):
            raise ValueError(
                "hindsight, frame_stack and returns follow episodes, but Groups links rows by key."
            )
        if (needed := self.unit._rules().get("future", 0) + 1) > self.capacity:
            raise ValueError(f"{self.unit} needs {needed} rows, but the capacity is {self.capacity}.")

    def rules(self) -> dict[str, Any]:
        """The arguments of the index (see Rules in csrc/index.h)."""
        rules = {"capacity": self.capacity, **self.sampler._rules(), **self.unit._rules()}
        if self.frame_stack:
            rules["history"] = rules.get("history", 0) + self.frame_stack.frames - 1
        if self.returns:
            rules["whole"] = True
        if self.max_staleness is not None:
            rules["max_staleness"] = self.max_staleness
        return {**rules, "skips": self.hindsight is not None and self.eviction is None}

    def to_json(self) -> dict[str, Any]:
        return {field.name: _to_json(getattr(self, field.name)) for field in dataclasses.fields(self)}

    @classmethod
    def from_json(cls, saved: dict[str, Any], changes: dict[str, Any]) -> "Options":
        if unknown := sorted(changes.keys() - saved.keys()):
            raise TypeError(f"load has no argument {unknown[0]!r}. It takes: {', '.join(saved)}.")
        kept = {name: _from_json(value, name) for name, value in saved.items() if name not in changes}
        options = cls(**kept, **changes)
        now = options.to_json()
        fixed = ["capacity", "eviction", "max_staleness"]
        if Groups.__name__ in (saved["unit"]["kind"], now["unit"]["kind"]):
            fixed.append("unit")
        for name in fixed:
            if now[name] != saved[name]:
                raise ValueError(f"{name} shaped how the saved rows were written, so load cannot change it.")
        place = {name: getattr(options.storage, name) for name in ("device", "path", "shared")}
        options.storage = dataclasses.replace(_from_json(saved["storage"], "storage"), **place)
        return options


def as_functions(given: Any) -> list[Transform]:
    functions = [given] if callable(given) else list(given or ())
    if not all(map(callable, functions)):
        raise TypeError(f"on_write and on_sample take a function or a list of functions, not {given!r}.")
    return functions


def _to_json(value: Any) -> Any:
    if type(value) in _SAVED.values():
        fields = {field.name: _to_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"kind": type(value).__name__, **fields}
    if callable(value):
        return {"kind": _FUNCTION}
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _from_json(value: Any, option: str) -> Any:
    if isinstance(value, list):
        return [_from_json(item, option) for item in value]
    if not isinstance(value, dict):
        return value
    if value["kind"] == _FUNCTION:
        raise ValueError(
            f"A function in {option} could not be saved. Pass it again: load(path, {option}=...)."
        )
    return _SAVED[value["kind"]](
        **{name: _from_json(item, option) for name, item in value.items() if name != "kind"}
    )
