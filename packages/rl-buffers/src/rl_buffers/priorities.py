"""Bringing the ids and priorities that a caller gives into the form that the index takes."""

from typing import Any

import numpy as np

from .fields import as_numbers
from .samplers import Prioritized
from .units import Unit


def as_ids(index: Any) -> np.ndarray:
    ids = as_numbers(index)
    if ids.dtype.kind not in "iu" and ids.size:
        raise TypeError(f'index must hold integers, such as batch["index"], not {ids.dtype}.')
    return ids


def as_priorities(priority: Any, shape: tuple[int, ...]) -> np.ndarray:
    """One number for each position of `shape`, given as that, with a trailing 1, or as a single number."""
    values = as_numbers(priority)
    if values.dtype.kind not in "biuf":
        raise TypeError(f"Priorities must be real numbers, not {values.dtype}. Nothing was changed.")
    if values.shape == shape:
        return values
    if values.shape not in ((), (*shape, 1)):
        raise ValueError(
            f"priority has shape {list(values.shape)}, but {list(shape)} is needed. Nothing was changed."
        )
    return values.reshape(shape) if values.ndim else np.full(shape, values)


def with_epsilon(values: np.ndarray, sampler: Prioritized) -> np.ndarray:
    """Leaves negative priorities as they are, for the index to refuse."""
    return (
        np.where(values >= 0, values.astype(np.float64) + sampler.epsilon, values)
        if sampler.epsilon
        else values
    )


def per_anchor(index: Any, priority: Any, sampler: Prioritized, unit: Unit) -> tuple[np.ndarray, np.ndarray]:
    """The ids to update and their priorities. A window's priority is kept by its anchor."""
    ids = as_ids(index)
    if ids.ndim != 2 or not unit._has_width(ids.shape[1]):
        return ids, with_epsilon(as_priorities(priority, ids.shape), sampler)
    values = as_numbers(priority)
    if values.shape in ((), (len(ids),), (len(ids), 1)):
        return per_anchor(ids[:, unit.burn_in], values, sampler, unit)
    values = as_priorities(values, ids.shape)[:, unit.burn_in :].astype(np.float64)
    ids = ids[:, unit.burn_in :]
    valid = np.ones(ids.shape, bool)
    valid[:, 1:] = ids[:, 1:] != ids[:, :-1]  # Padding repeats the id before it.
    values = np.where(valid, values, 0.0)
    if not (good := np.isfinite(values) & (values >= 0)).all():
        found = values[~good][0]
        raise ValueError(
            f"Priorities must be finite and not negative, but one is {found}. Nothing was changed."
        )
    mixed = sampler.eta * values.max(1) + (1 - sampler.eta) * values.sum(1) / valid.sum(1)
    return ids[:, 0], with_epsilon(mixed, sampler)
