"""Python values as bytes, without pickle: JSON, followed by the raw bytes of any tensors in it."""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .fields import Field, as_array, as_tensor, dtype_name, named_dtype


def encode(value: Any) -> bytes:
    """Takes None, numbers, strings, bytes, tensors and arrays, and lists, tuples and dicts of them."""
    blobs: list[bytes] = []

    def blob(data: bytes) -> int:
        blobs.append(data)
        return len(data)

    def describe(item: Any) -> Any:
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if isinstance(item, np.generic):
            return describe(item.item())
        if isinstance(item, list):
            return [describe(part) for part in item]
        if isinstance(item, tuple):
            return {"tuple": describe(list(item))}
        if isinstance(item, dict):
            return {"dict": [[describe(key), describe(part)] for key, part in item.items()]}
        if isinstance(item, bytes):
            return {"bytes": blob(item)}
        if isinstance(item, Tensor):
            return {"tensor": [dtype_name(item.dtype), item.shape, blob(as_array(item).tobytes())]}
        if isinstance(item, np.ndarray) and item.dtype.hasobject:
            return {"objects": [item.shape, describe(list(item.flat))]}
        if isinstance(item, np.ndarray) and item.dtype.names is None:
            return {"array": [item.dtype.str, item.shape, blob(item.tobytes())]}
        raise TypeError(
            f"A value of type {type(item).__name__} cannot be stored without pickle. "
            "Convert it to numbers, strings, bytes, tensors, lists, tuples or dicts."
        )

    return b"".join([json.dumps(describe(value), separators=(",", ":")).encode(), b"\n", *blobs])


def decode(data: bytes) -> Any:
    header, _, rest = data.partition(b"\n")
    position = 0

    def blob(size: int) -> bytes:
        nonlocal position
        position += size
        return rest[position - size : position]

    def build(item: Any) -> Any:
        match item:
            case list():
                return [build(part) for part in item]
            case {"tuple": parts}:
                return tuple(build(parts))
            case {"dict": pairs}:
                return dict(build(pairs))
            case {"bytes": size}:
                return blob(size)
            case {"tensor": [name, shape, size]}:
                dtype: torch.dtype = named_dtype(name)
                return as_tensor(
                    np.frombuffer(blob(size), Field((), dtype).array_dtype).reshape(shape), dtype
                )
            case {"objects": [shape, parts]}:
                return np.fromiter(build(parts), object, len(parts)).reshape(shape)
            case {"array": [name, shape, size]}:
                return np.frombuffer(blob(size), name).reshape(shape).copy()
        return item

    return build(json.loads(header))
