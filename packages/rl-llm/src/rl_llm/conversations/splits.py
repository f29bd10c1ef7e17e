"""Keeping some of the data out of training."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def hold_out(
    items: Sequence[T], size: float, *, key: Callable[[T], Any] = repr, seed: int = 0
) -> tuple[list[T], list[T]]:
    """Splits `items` into those to train on and at most `size` (a count, or a fraction below 1) others.

    Items with an equal `key` stay on one side. The choice depends on `seed`, and not on their order.
    """
    if size < 0:
        raise ValueError(f"Found {size} items to hold out, but it cannot be negative.")
    room = int(size * len(items) if size < 1 else size)
    groups = defaultdict(list)
    for index, item in enumerate(items):
        groups[hashlib.sha256(f"{seed} {key(item)!r}".encode()).digest()].append(index)
    held: set[int] = set()
    for digest in sorted(groups)[:-1]:  # one group is always left to train on
        if len(held) + len(groups[digest]) <= room:
            held.update(groups[digest])
    return [x for i, x in enumerate(items) if i not in held], [x for i, x in enumerate(items) if i in held]
