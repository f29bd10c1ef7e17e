"""Turns a stream of `[env]` transitions into `[env, time]` columns."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .columns import Columns, leaves, map_leaves, to_array, to_tensor


def record(transitions: Iterator[Columns], steps: int) -> Columns:
    """Copies each transition into preallocated columns as it arrives."""
    first = next(transitions)
    if steps == 1:
        return map_leaves(_copy_with_time, first)
    if torch.is_grad_enabled():
        # Writing into one tensor would make the backward pass quadratic in the number of steps.
        return map_leaves(lambda *row: torch.stack([to_tensor(x) for x in row], 1), first, *transitions)
    columns = map_leaves(lambda leaf: _allocate(leaf, steps), first)
    _write(columns, first, 0)
    for time, transition in enumerate(transitions, 1):
        try:
            _write(columns, transition, time)
        except KeyError:
            differing = {path for path, _ in leaves(columns)} ^ {path for path, _ in leaves(transition)}
            raise ValueError(
                f"Steps 0 and {time} of this rollout differ in {sorted(differing)}. "
                "The policy and the env must write the same keys at every step."
            ) from None
    return columns


def _copy_with_time(leaf: Any) -> Any:
    return leaf[:, None].copy() if type(leaf) is np.ndarray else leaf.unsqueeze(1).clone()


def _allocate(leaf: Any, steps: int) -> Any:
    shape = (leaf.shape[0], steps, *leaf.shape[1:])
    if type(leaf) is np.ndarray:
        return np.empty(shape, leaf.dtype)
    column = leaf.new_empty(shape)
    # NumPy assigns to a slice several times faster than torch does.
    return column.numpy() if leaf.is_cpu and leaf.dtype != torch.bfloat16 else column


def _write(columns: Columns, transition: Columns, time: int) -> None:
    if len(columns) != len(transition):
        raise KeyError
    for key, value in transition.items():
        column = columns[key]
        if type(value) is dict:
            _write(column, value, time)
        elif type(value) is type(column):
            column[:, time] = value
        else:
            column[:, time] = to_array(value) if type(column) is np.ndarray else to_tensor(value)
