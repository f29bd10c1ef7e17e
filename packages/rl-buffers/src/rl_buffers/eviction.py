"""Keeping the best rows instead of the newest."""

import heapq
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from .checks import require_count
from .fields import NestedKey, as_key, as_numbers
from .storage import Store

Entry = tuple[float, int, int]  # Score, age rank, slot: the smallest goes first.


@dataclass
class TopK:
    """A full buffer evicts the row with the lowest value at `key`, or turns away a new row that is lower.

    With `k` and `per`, it also keeps no more than the best `k` rows for each integer at `per`, such as a
    prompt's id. Of equal rows, the oldest goes.
    """

    key: NestedKey
    k: int | None = None
    per: NestedKey | None = None

    def __post_init__(self) -> None:
        if (self.k is None) != (self.per is None):
            raise ValueError("Give k and per together. Without them, the buffer's capacity is the k.")
        self.key = as_key(self.key)
        if self.per is not None:
            require_count("k", self.k)
            self.per = as_key(self.per)


class Ranking:
    """Heaps over the stored rows. They are only a cache, rebuilt after a load or another process's write."""

    def __init__(self, options: TopK, index: Any, store: Store, capacity: int) -> None:
        self.limit, self.capacity = options.k or capacity + 1, capacity
        self.written, self.rank, self.filled = index.written, index.next_id, index.filled
        ids = index.ids(np.arange(index.filled))
        slots, self.holes = np.flatnonzero(ids >= 0), np.flatnonzero(ids < 0).tolist()
        scores = as_numbers(store.read_one(slots, as_key(options.key))).ravel().tolist()
        owners = [0] * len(slots)
        if options.per is not None:
            owners = as_numbers(store.read_one(slots, as_key(options.per))).ravel().tolist()
        self.lowest: list[Entry] = []
        self.by_owner: dict[int, list[Entry]] = defaultdict(list)
        self.rows: dict[int, tuple[Entry, int]] = {}
        for score, rank, slot, owner in zip(scores, ids[slots].tolist(), slots.tolist(), owners, strict=True):
            self._insert((score, rank, slot), owner)

    def place(self, scores: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For rows [stream, step]: the slot of each or -1, and whether it replaces a row of its own owner."""
        places, replaces = np.full(scores.shape, -1), np.zeros(scores.shape, bool)
        for step, stream in np.ndindex(scores.shape[::-1]):
            score, owner = scores[stream, step].item(), owners[stream, step].item()
            victim = self._victim(owner)
            if victim is None:
                slot = self.holes.pop() if self.holes else self.filled
                self.filled = max(self.filled, slot + 1)
            elif score >= victim[0]:
                slot = victim[2]
                replaces[stream, step] = self._remove(slot) == owner
            else:
                continue
            self._insert((score, self.rank, slot), owner)
            self.rank += 1
            places[stream, step] = slot
        self.written += scores.size
        return places, replaces

    def _victim(self, owner: int) -> Entry | None:
        if len(self.by_owner.get(owner, ())) >= self.limit:
            return self.by_owner[owner][0]
        if len(self.rows) < self.capacity:
            return None
        while self.rows[self.lowest[0][2]][0] is not self.lowest[0]:
            heapq.heappop(self.lowest)
        return self.lowest[0]

    def _insert(self, entry: Entry, owner: int) -> None:
        self.rows[entry[2]] = entry, owner
        heapq.heappush(self.by_owner[owner], entry)
        heapq.heappush(self.lowest, entry)
        if len(self.lowest) > 2 * len(self.rows):  # Mostly entries of rows that are gone.
            self.lowest = sorted(entry for entry, _ in self.rows.values())

    def _remove(self, slot: int) -> int:
        """The lowest row of all is also the lowest of its owner, so a victim tops its owner's heap."""
        _, owner = self.rows.pop(slot)
        heapq.heappop(self.by_owner[owner])
        if not self.by_owner[owner]:
            del self.by_owner[owner]
        return owner
