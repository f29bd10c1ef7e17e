"""Token sequences as batches, and sums over the shares that several learners hold of one batch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import SupportsFloat, TypeVar

import torch
from tensordict import TensorDict

from rl_llm import pad
from rl_llm.conversations import Encoded

from ...optim import distributed

Item = TypeVar("Item")


def as_batch(sequences: Sequence[Encoded]) -> TensorDict:
    """`tokens` and `mask`, padded on the right, and `reward`, which is 0 where `rewarded` is false."""
    return TensorDict(
        # An episode that could not start has no tokens, and a batch may hold only such.
        tokens=pad([each.tokens or [0] for each in sequences]),
        mask=pad([each.mask or [False] for each in sequences], torch.bool),
        reward=torch.tensor([each.reward or 0.0 for each in sequences]),
        rewarded=torch.tensor([each.reward is not None for each in sequences]),
        batch_size=len(sequences),
    )


def own_share(items: Sequence[Item]) -> Sequence[Item]:
    """This learner's part of a batch."""
    return items[distributed.rank() :: distributed.world_size()]


def total(value: SupportsFloat) -> float:
    """The sum over all learners."""
    return sum(distributed.all_gather(float(value)))


def totals(values: Mapping[str, SupportsFloat]) -> dict[str, float]:
    """Each name's sum over the learners that have it."""
    sums: dict[str, float] = defaultdict(float)
    for each in distributed.all_gather({name: float(value) for name, value in values.items()}):
        for name, value in each.items():
            sums[name] += value
    return sums
