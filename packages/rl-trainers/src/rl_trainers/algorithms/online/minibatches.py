"""A rollout cut into the minibatches of an epoch."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict


def require_whole_sequences(config: Any) -> None:
    if config.memory != "none" and config.rollout_steps % config.sequence_length:
        raise ValueError(
            f"With memory, rollout_steps ({config.rollout_steps}) must be a multiple of "
            f"sequence_length ({config.sequence_length})."
        )


def as_rows(rollout: TensorDict, keys: Sequence[str], config: Any) -> TensorDict:
    """Those of `keys` that it has. A row is a step, or with memory a sequence of steps."""
    if config.memory == "none":
        return rollout.select(*keys, strict=False).reshape(-1)
    return rollout.select(*keys, "memory", "is_init", strict=False).reshape(-1, config.sequence_length)


def minibatches(rows: TensorDict, config: Any) -> tuple[torch.Tensor, ...]:
    """The row numbers of each minibatch of one epoch."""
    # Equal parts: a small remainder would get a full gradient step, on advantages standardised among few.
    parts = min(max(round(rows.numel() / config.minibatch_size), 1), len(rows))
    return torch.randperm(len(rows), device=config.device).tensor_split(parts)
