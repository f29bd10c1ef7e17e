"""Specs read off example data."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from torch import Tensor

from .composite import Composite
from .discrete import Binary
from .numeric import Bounded, Unbounded
from .objects import NonTensor, is_packed, unpack
from .spec import VARIABLE
from .stacking import stack


def infer(data: Any, batch_ndim: int = 0) -> Any:
    """The spec of `data` less its first `batch_ndim` dimensions, from shapes and dtypes alone.

    Values set no bounds: bool gives Binary, uint8 gives Bounded(0, 255), other numbers Unbounded.
    """
    if isinstance(data, Number | np.generic | np.ndarray) and np.asarray(data).dtype.kind in "biuf":
        data = torch.tensor(data if type(data) is float else np.array(data))
    if getattr(data, "ndim", batch_ndim) < batch_ndim:
        raise ValueError(f"Shape {list(data.shape)} lacks {batch_ndim} batch dimensions.")
    if isinstance(data, Tensor):
        return _of_tensor(data, batch_ndim)
    if is_packed(data) or not isinstance(data, Mapping | TensorDictBase):
        items, shape = unpack(data)
        return NonTensor(shape[batch_ndim:], items[0] if items else None)
    if isinstance(data, LazyStackedTensorDict) and data.stack_dim >= batch_ndim:
        return stack([infer(part, batch_ndim) for part in data.tensordicts], data.stack_dim - batch_ndim)
    entries = {key: infer(entry, batch_ndim) for key, entry in data.items()}
    device = next((spec.device for spec in entries.values() if not isinstance(spec, NonTensor)), None)
    if isinstance(data, TensorDictBase):
        return Composite(entries, shape=data.shape[batch_ndim:], names=data.names[batch_ndim:], device=device)
    return Composite(entries, device=device)


def _of_tensor(data: Tensor, batch_ndim: int) -> Binary | Bounded | Unbounded:
    # The ragged size of a jagged tensor is symbolic.
    shape = [size if isinstance(size, int) else VARIABLE for size in data.shape[batch_ndim:]]
    if data.dtype == torch.bool:
        return Binary(shape, data.dtype, data.device)
    if data.dtype == torch.uint8:
        return Bounded(0, 255, shape, data.dtype, data.device)
    return Unbounded(shape, data.dtype, data.device)
