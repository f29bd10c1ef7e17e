"""Between nested data and leaves: a flat dict from key to value."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    is_tensorclass,
)
from torch import Tensor

from .fields import Key, as_key, show

Leaves = dict[Key, Any]
_CPU = torch.device("cpu")


def flatten(data: Any) -> tuple[Leaves, tuple[int, ...] | None]:
    """The leaves of a TensorDict, a dict or a list of steps, and its batch shape if it has one."""
    if type(data) is TensorDict:
        return _collect(data, (), {}), tuple(data.batch_size)
    if isinstance(data, list | tuple):
        leaves, shape = _stack_steps(data)
        if len(shape) > 1:
            raise ValueError(
                "A list of batches could run along time or along env. Stack it to [env, time] first. "
                "Nothing was written."
            )
        return leaves, shape
    if is_tensorclass(data) or isinstance(data, TensorDictBase):
        return _collect(data, (), {}), tuple(data.batch_size)
    if isinstance(data, Mapping):
        return _collect(data, (), {}), None
    raise TypeError(f"Expected a TensorDict, a dict or a list of steps, not {type(data).__name__}.")


def _collect(data: Any, prefix: Key, leaves: Leaves) -> Leaves:
    if type(data) is not TensorDict and type(data) is not dict:
        if isinstance(data, LazyStackedTensorDict):
            # Its members may differ in shape, so it cannot be asked for whole entries.
            leaves.update({prefix + key: value for key, value in _stack_steps(data.unbind(0))[0].items()})
            return leaves
        if is_tensorclass(data):
            data = data.to_tensordict(retain_none=False)
    for name, value in data.items():
        key = (*prefix, name) if type(name) is str else prefix + _checked_key(name)
        kind = type(value)
        if kind is Tensor or kind is np.ndarray:
            leaves[key] = value
        elif kind is TensorDict or kind is dict:
            _collect(value, key, leaves)
        elif isinstance(value, NonTensorData | NonTensorStack):
            leaves[key] = _objects(value)
        elif isinstance(value, Mapping) or is_tensorclass(value):
            _collect(value, key, leaves)
        else:
            leaves[key] = value
    return leaves


def _checked_key(name: Any) -> Key:
    if isinstance(name, str) or (isinstance(name, tuple) and name and all(isinstance(n, str) for n in name)):
        return as_key(name)
    raise TypeError(f"Keys must be strings, not {name!r}. Nothing was written.")


def _objects(value: Any) -> np.ndarray:
    """Non-tensor data as an array of objects, which tells a list in one row from a list of rows."""
    array = np.empty(tuple(value.batch_size), object)
    items = value.tolist()
    for position in np.ndindex(array.shape):
        item = items
        for i in position:
            item = item[i]
        array[position] = item
    return array


def _stack_steps(steps: Any) -> tuple[Leaves, tuple[int, ...]]:
    flat = [flatten(step) for step in steps]
    if not flat:
        return {}, (0,)
    first, shape = flat[0]
    for number, (leaves, _) in enumerate(flat):
        if odd := leaves.keys() ^ first.keys():
            raise ValueError(f"Only one of steps 0 and {number} has {show(min(odd))}. Nothing was written.")
    return {key: _stack([leaves[key] for leaves, _ in flat]) for key in first}, (len(flat), *(shape or ()))


def _stack(values: list[Any]) -> Any:
    """Values that are alike become one array; the others stay a list."""
    kinds = {(type(value), getattr(value, "dtype", None), getattr(value, "shape", None)) for value in values}
    if len(kinds) == 1 and isinstance(values[0], Tensor):
        return torch.stack(values)
    if len(kinds) == 1 and isinstance(values[0], np.ndarray | np.generic):
        return np.stack(values)
    return values


def nest(leaves: Leaves) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in leaves.items():
        node = tree
        for name in key[:-1]:
            node = node.setdefault(name, {})
        node[key[-1]] = value
    return tree


def to_tensordict(leaves: Leaves, shape: tuple[int, ...], device: torch.device | None) -> TensorDict:
    """Wraps tensors and arrays of objects that are known to have the batch shape and device."""
    return _wrap_all(nest(leaves), torch.Size(shape), device)


def _wrap_all(tree: dict[Any, Any], shape: torch.Size, device: torch.device | None) -> TensorDict:
    for name, value in tree.items():
        if type(value) is dict:
            tree[name] = _wrap_all(value, shape, device)
        elif type(value) is np.ndarray:
            tree[name] = _non_tensor(value, device)
    return wrap(tree, shape, device)


def wrap(entries: dict[Any, Any], shape: torch.Size, device: torch.device | None = _CPU) -> TensorDict:
    """The public constructor's checks would take as long as all the rest of a sample."""
    return TensorDict._new_unsafe(entries, shape, device, non_blocking=False, nested=False)


def _non_tensor(objects: np.ndarray, device: torch.device | None) -> Any:
    if objects.ndim == 0 or objects.size == 0:
        return NonTensorData(objects[()] if objects.size else None, batch_size=objects.shape, device=device)
    return NonTensorStack(*(_non_tensor(objects[i, ...], device) for i in range(len(objects))))
