"""Turns messages that hold tensors into bytes for a worker, and TensorDicts into savable trees."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import cloudpickle
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor


def encode(message: Any) -> bytes:
    """A snapshot of `message`. Its tensors are decoded on the CPU."""
    stream = io.BytesIO()
    _Pickler(stream, protocol=5).dump(message)
    return stream.getvalue()


def decode(data: bytes | memoryview) -> Any:
    """The inverse of `encode`. The result shares no memory with `data`."""
    return pickle.loads(data)


class _Pickler(pickle.Pickler):
    # Torch pickles a tensor by writing an archive of its whole storage, which is many times slower.
    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.layout is torch.strided and not value.is_quantized:
            flat = value.detach().cpu().contiguous().as_strided((value.numel(),), (1,))
            return _tensor, (
                pickle.PickleBuffer(flat.view(torch.uint8).numpy().data),
                value.dtype,
                (*value.shape,),
            )
        if type(value) is TensorDict:
            return TensorDict, (dict(value.items()), tuple(value.batch_size))
        return NotImplemented


def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(np.frombuffer(data, np.uint8)).view(dtype).view(shape)


class Packed:
    """Code for a worker, which may be a lambda or a closure. It is unpickled by `unpack` alone.

    So a module that the worker cannot import fails inside a request, and is reported like any error.
    """

    def __init__(self, value: Any) -> None:
        try:
            self.data = cloudpickle.dumps(value)
        except (TypeError, RuntimeError, pickle.PicklingError) as error:
            raise TypeError(
                f"The env factory and the policy must be picklable to reach a worker: {error}. "
                "Create such objects inside make_env or make_policy."
            ) from error

    def unpack(self) -> Any:
        return pickle.loads(self.data)

    def __call__(self) -> Any:
        return self.unpack()()


def to_tree(data: Any) -> Any:
    """A copy of a TensorDict as plain dicts, lists and tensors. None stays None."""
    if isinstance(data, TensorDictBase):
        return {"batch_size": list(data.batch_size), "entries": {k: to_tree(v) for k, v in data.items()}}
    if isinstance(data, Tensor):
        return data.clone(memory_format=torch.contiguous_format)
    if data is not None:
        raise TypeError(f"Only tensors can be saved, but a rollout holds a {type(data).__name__}.")
    return None


def from_tree(tree: Any) -> Any:
    """The inverse of `to_tree`."""
    if isinstance(tree, Mapping):
        return TensorDict({k: from_tree(v) for k, v in tree["entries"].items()}, tree["batch_size"])
    return None if tree is None else tree.clone()
