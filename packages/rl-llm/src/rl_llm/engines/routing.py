"""Which copy of an engine gets a prompt."""

from bisect import bisect_right, insort
from collections.abc import Sequence

_REMEMBERED = 10_000


class Router:
    """A prompt goes where its start has been computed, and a new one to the copy that has had the fewest.

    So the samples of a group, and all the later turns of their episodes, meet in one prefix cache.
    """

    def __init__(self, copies: int) -> None:
        self._copies, self._loads = copies, [0] * copies
        self._known: list[tuple[tuple[int, ...], int]] = []
        """First prompts, in order, each with its copy."""

    def __call__(self, prompts: Sequence[Sequence[int]]) -> list[list[int]]:
        """For each copy, the indices of its prompts."""
        if len(self._known) > _REMEMBERED:
            self.forget()
        shares: list[list[int]] = [[] for _ in range(self._copies)]
        for index, prompt in enumerate(map(tuple, prompts)):
            place = bisect_right(self._known, (prompt, self._copies))
            start, copy = self._known[place - 1] if place else ((), 0)
            if not start or prompt[: len(start)] != start:
                copy = min(range(self._copies), key=self._loads.__getitem__)
                insort(self._known, (prompt, copy))
            shares[copy].append(index)
            self._loads[copy] += 1
        return shares

    def forget(self) -> None:
        """New weights empty the caches."""
        self._known, self._loads = [], [0] * self._copies
