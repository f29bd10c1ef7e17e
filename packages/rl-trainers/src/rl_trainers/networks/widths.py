"""Widths that remember what they were joined from, so that a resized layer can find its old columns."""

from collections.abc import Hashable, Iterable
from itertools import accumulate
from typing import Any


class Joined(int):
    """The sum of `parts` that lie side by side. Adding joins further parts, and multiplying repeats them.

    A layer keeps the number that it was built with. So `nn.Linear(Joined(64) + 3, 8)` knows that its last
    three inputs stay last when the 64 grow.
    """

    parts: tuple[int, ...]
    names: tuple[Hashable, ...]
    """What each part is known by; by default its position."""

    def __new__(cls, *parts: int, names: Iterable[Hashable] = ()) -> "Joined":
        joined = super().__new__(cls, sum(map(int, parts)))
        joined.parts, joined.names = parts, tuple(names) or tuple(range(len(parts)))
        return joined

    def __add__(self, other: Any) -> Any:
        return Joined(self, other) if isinstance(other, int) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return Joined(other, self) if isinstance(other, int) else NotImplemented

    def __rmul__(self, count: Any) -> Any:
        return Joined(*[self] * int(count)) if isinstance(count, int) else NotImplemented


def matched(old: Joined, new: Joined) -> list[tuple[int, int]]:
    """The old and the new position of each part that both have.

    An observation that is no dict has the name `()`, and stands for the first entry of its width.
    """
    places = {name: place for place, name in enumerate(old.names)}
    pairs = [(places[name], place) for place, name in enumerate(new.names) if name in places]
    if pairs or ((),) not in (old.names, new.names):
        return pairs
    return [(i, j) for i, a in enumerate(old.parts) for j, b in enumerate(new.parts) if a == b][:1]


def without(width: int, name: Hashable) -> int:
    """`width` less the part of that name, wherever in it that lies."""
    if not isinstance(width, Joined):
        return width
    kept = {
        own: without(part, name) for own, part in zip(width.names, width.parts, strict=True) if own != name
    }
    return Joined(*kept.values(), names=kept)


def _by_position(width: Joined) -> bool:
    return width.names == tuple(range(len(width.parts)))


def common_units(old: int, new: int) -> list[tuple[int, int]]:
    """Where each unit that both widths have lies in the old one and in the new one."""
    if not (isinstance(old, Joined) and isinstance(new, Joined)):
        return [(unit, unit) for unit in range(min(old, new))]
    if _by_position(old) != _by_position(new):  # One has gained something after its named parts, as memory.
        old, new = (width if _by_position(width) else Joined(width) for width in (old, new))
    old_starts, new_starts = ([0, *accumulate(map(int, width.parts))] for width in (old, new))
    return [
        (old_starts[before] + i, new_starts[after] + j)
        for before, after in matched(old, new)
        for i, j in common_units(old.parts[before], new.parts[after])
    ]
