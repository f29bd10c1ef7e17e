"""Fixed examples: making them fit, packing them, and the source that serves them in batches."""

import logging
import random
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from tensordict import TensorDict

from rl_llm.conversations import Encoded

from ...errors import RunError
from ...runs.state_file import load_state, save_state
from .batches import own_share

Example = Sequence[Encoded]
"""One demonstration, several that are packed together, or a chosen and a rejected sequence."""
_STATE = "examples.safetensors"


def fitted(examples: list[Example], limit: int, *, cut: bool, origin: str) -> list[Example]:
    """Those of more than `limit` tokens are cut at their end, or skipped. A warning says how many."""
    kept, overlong = [], 0
    for example in examples:
        if max(len(each.tokens) for each in example) <= limit:
            kept.append(example)
            continue
        overlong += 1
        starts = [replace(each, tokens=each.tokens[:limit], mask=each.mask[:limit]) for each in example]
        differ = len({tuple(each.tokens) for each in starts}) == len(starts)
        if cut and differ and all(any(each.mask) for each in starts):
            kept.append(starts)
    if overlong:
        skipped = len(examples) - len(kept)
        outcome = f"{overlong - skipped:,} were cut, and {skipped:,} skipped as nothing to learn was left"
        logging.getLogger(__name__).warning(
            f"{origin}: {overlong:,} of {len(examples):,} rows have more than {limit:,} tokens. "
            f"{outcome if cut else 'They were skipped'}."
        )
    return kept


def packed(examples: list[Example], length: int) -> list[Example]:
    """Best fit, longest first. A pack has at most `length` tokens, unless one example is longer."""
    packs: list[list[Encoded]] = []
    rooms: list[tuple[int, int]] = []  # free tokens and number of each pack that has some, in order
    for sequence in sorted((each for example in examples for each in example), key=lambda s: -len(s.tokens)):
        place = bisect_left(rooms, (len(sequence.tokens), 0))
        room, number = rooms.pop(place) if place < len(rooms) else (length, len(packs))
        if number == len(packs):
            packs.append([])
        packs[number].append(sequence)
        if (room := room - len(sequence.tokens)) > 0:
            insort(rooms, (room, number))
    return list(packs)


class Examples:
    """Batches from an endless order of the examples, which is shuffled anew for each pass."""

    def __init__(self, learner: Any) -> None:
        self.steps = 0
        self.finished: list[tuple[float, int]] = []
        self.reports: list[dict[str, float]] = []
        self._learner, self._drawn = learner, 0

    def advance(self) -> Iterator[TensorDict]:
        learner, examples, config = self._learner, self._learner.examples, self._learner.config
        start = self._drawn
        places = [
            divmod(index, len(examples)) for index in own_share(range(start, start + config.batch_size))
        ]
        self.reports = [{"epoch": (start + config.batch_size) / len(examples)}]
        learner.schedule(self.steps)
        yield learner.collate([examples[_order(len(examples), config.seed, n)[place]] for n, place in places])
        self.steps += 1
        self._drawn += config.batch_size

    def save(self, folder: Path) -> None:
        state = {"steps": self.steps, "drawn": self._drawn, "examples": len(self._learner.examples)}
        save_state(state, folder / _STATE)

    def load(self, folder: Path) -> None:
        state, count = load_state(folder / _STATE), len(self._learner.examples)
        if state["examples"] != count:
            raise RunError(f"The run had {state['examples']:,} examples, but its data now has {count:,}.")
        self.steps = state["steps"]
        self._drawn = state.get("drawn", self.steps * self._learner.config.batch_size)

    def close(self) -> None:
        pass


@lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"examples {seed} {epoch}").sample(range(size), size)
