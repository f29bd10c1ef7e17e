"""Widths that remember what they were joined from, so that a resized layer can find its old columns."""

from typing import Any


class Joined(int):
    """The sum of `parts` that lie side by side. Adding joins further parts, and multiplying repeats them.

    A layer keeps the number that it was built with. So `nn.Linear(Joined(64) + 3, 8)` knows that its last
    three inputs stay last when the 64 grow.
    """

    parts: tuple[int, ...]

    def __new__(cls, *parts: int) -> "Joined":
        joined = super().__new__(cls, sum(map(int, parts)))
        joined.parts = parts
        return joined

    def __add__(self, other: Any) -> Any:
        return Joined(self, other) if isinstance(other, int) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return Joined(other, self) if isinstance(other, int) else NotImplemented

    def __rmul__(self, count: Any) -> Any:
        return Joined(*[self] * int(count)) if isinstance(count, int) else NotImplemented


def common_units(old: int, new: int) -> list[tuple[int, int]]:
    """Where each unit that both widths have lies in the old one and in the new one."""
    if not (isinstance(old, Joined) and isinstance(new, Joined)):
        return [(unit, unit) for unit in range(min(old, new))]
    pairs: list[tuple[int, int]] = []
    old_start = new_start = 0
    for before, after in zip(old.parts, new.parts, strict=False):
        pairs += [(old_start + i, new_start + j) for i, j in common_units(before, after)]
        old_start, new_start = old_start + int(before), new_start + int(after)
    return pairs
