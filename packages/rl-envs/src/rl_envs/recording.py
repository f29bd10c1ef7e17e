"""Turns a stream of `[env]` transitions into `[env, time]` columns."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from .columns import Columns, leaves, map_leaves, to_array, to_tensor

_BLOCK = 128
"""Steps that are staged before they go to their columns."""
_BY_SIZE = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}


def record(transitions: Iterator[Columns], steps: int) -> Columns:
    """Copies each transition into preallocated columns as it arrives."""
    first = next(transitions)
    if steps == 1:
        return map_leaves(_copy_with_time, first)
    if torch.is_grad_enabled():
        # Writing into one tensor would make the backward pass quadratic in the number of steps.
        return map_leaves(lambda *row: torch.stack([to_tensor(x) for x in row], 1), first, *transitions)
    columns = map_leaves(lambda leaf: _allocate(leaf, steps), first)
    staged = _is_narrow_and_many(columns)
    target = map_leaves(_staging_block, columns) if staged else columns
    for time, transition in enumerate(chain([first], transitions)):
        try:
            _write(target, transition, time % _BLOCK if staged else time)
        except KeyError:
            differing = {path for path, _ in leaves(columns)} ^ {path for path, _ in leaves(transition)}
            raise ValueError(
                f"Steps 0 and {time} of this rollout differ in {sorted(differing)}. "
                "The policy and the env must write the same keys at every step."
            ) from None
        if staged and (time % _BLOCK == _BLOCK - 1 or time == steps - 1):
            map_leaves(partial(_flush, time - time % _BLOCK), columns, target)
    return columns


def _is_narrow_and_many(columns: Columns) -> bool:
    """Then one step of `[env, time]` touches more cache lines than stay in the cache until the next."""
    found = [column for _, column in leaves(columns)]
    if (
        len(found[0]) < 128
        or found[0].shape[1] < 8
        or not all(type(column) is np.ndarray and column.size for column in found)
    ):
        return False
    row = sum(column[0, :1].nbytes for column in found)
    return row <= 256 and row * len(found[0]) * _BLOCK <= 2**25


def _staging_block(column: np.ndarray) -> np.ndarray:
    """`[env, time]` for a few steps, each of which is contiguous."""
    # With a power of two of envs and no padding, all steps of an env would compete for one set of the cache.
    padded = np.empty((min(_BLOCK, column.shape[1]), len(column) + 68, *column.shape[2:]), column.dtype)
    return padded[:, : len(column)].swapaxes(0, 1)


def _flush(start: int, column: np.ndarray, block: np.ndarray) -> None:
    # With each env's step as one item, NumPy's innermost loop runs over time, not over a few numbers.
    size = column[0, :1].nbytes
    target, source = (
        x.reshape(*x.shape[:2], -1).view(_BY_SIZE.get(size, f"V{size}")) for x in (column, block)
    )
    target[:, start : start + _BLOCK] = source[:, : column.shape[1] - start]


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
