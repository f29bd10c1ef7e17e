"""A setting that evolution may change, with its range: how its first value is drawn, and how it moves."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

DEPTH = ".depth"
STEP = 0.2
"""Deviation of a hyperparameter's move, as a share of its range."""
_FACTORS = (1.25, 1.5, 2.0)
_COUNTED_UP_TO = 16


@dataclass(frozen=True)
class Gene:
    """`name` is a setting's, `SETTING.KEY` for a mapping's entry, or `SETTING.depth` for a list's length."""

    name: str
    range: Sequence[Any]

    def read(self, settings: Mapping[str, Any]) -> Any:
        """The setting's present value, or None if it has none."""
        place, dot, key = self.name.removesuffix(DEPTH).partition(".")
        value = settings.get(place)
        if isinstance(value, Mapping):
            return value.get(self._key(value))
        return None if dot and key else value

    def written(self, settings: Mapping[str, Any], value: Any) -> dict[str, Any]:
        """The change to `settings` that gives the setting this value."""
        place = self.name.partition(".")[0]
        if isinstance(options := settings[place], Mapping):
            value = {**options, self._key(options): value}
        return {place: value}

    def label(self, settings: Mapping[str, Any]) -> str:
        """The name of what `read` gives."""
        return self.name.removesuffix(DEPTH) if isinstance(self.read(settings), list | tuple) else self.name

    def _key(self, options: Mapping[str, Any]) -> str:
        key = self.name.partition(".")[2]
        return key if key in options else key.removesuffix(DEPTH)

    def moved(self, value: Any, random: Random) -> Any:
        raise NotImplementedError


class Choice(Gene):
    def moved(self, value: Any, random: Random) -> Any:
        return random.choice([word for word in self.range if word != value] or [value])


class Hyperparameter(Gene):
    """Moves on a logarithmic scale; that of 1 - x in a range from 0.5 to below 1; a linear one down to 0."""

    @property
    def scale(self) -> str:
        low, high = self.range
        return "linear" if low <= 0 else "near one" if low >= 0.5 and high < 1 else "log"

    def drawn(self, value: Any, random: Random) -> Any:
        return self._at(random.random(), value)

    def moved(self, value: Any, random: Random) -> Any:
        low, high = self.range
        start, end, here = map(self._warped, (low, high, min(max(value, low), high)))
        step = random.gauss(0, STEP)
        # Reflected at the ends, where half of all moves would otherwise be lost.
        moved = self._at(max(1 - abs(1 - abs((here - start) / (end - start) + step)), 0.0), value)
        if isinstance(moved, int) and moved == value:
            moved = int(min(max(value + math.copysign(1, step), low), high))
        return moved

    def _warped(self, value: float) -> float:
        return value if self.scale == "linear" else math.log(value if self.scale == "log" else 1 - value)

    def _at(self, share: float, like: Any) -> Any:
        low, high = self.range
        value = self._warped(low) + share * (self._warped(high) - self._warped(low))
        if self.scale != "linear":
            value = math.exp(value) if self.scale == "log" else 1 - math.exp(value)
        if isinstance(like, int) and low % 1 == high % 1 == 0:
            return round(value)
        return float(min(max(float(f"{value:.4g}"), low), high))


class Size(Gene):
    """A width, a count of layers or a list of widths, of which one entry moves, or the length."""

    def moved(self, value: Any, random: Random) -> Any:
        if isinstance(value, int):
            return self._step(value, random)
        entries = list(value)
        if self.name.endswith(DEPTH):
            # A new layer repeats the last one's width, so that it can start as the identity.
            length = self._step(len(entries), random, by_one=True)
            return (entries + entries[-1:])[:length]
        if entries:
            index = random.randrange(len(entries))
            entries[index] = self._step(entries[index], random)
        return entries

    def _step(self, size: int, random: Random, *, by_one: bool = False) -> int:
        low, high = map(int, self.range)
        grows = size <= low or (size < high and random.random() < 0.5)
        if by_one or high <= _COUNTED_UP_TO or size < 4:
            return size + (1 if grows else -1)
        # Multiples of four, which a transformer's heads divide.
        fours = size * random.choice(_FACTORS) ** (1 if grows else -1) / 4
        return min(4 * math.ceil(fours), high) if grows else max(4 * math.floor(fours), low)
