"""Data-parallel training under torchrun. Without it there is one process, and nothing here communicates.

Each process has its own data, and the same weights or a shard of them. Rank 0 writes the run's files.
"""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy
import torch
import torch.distributed as dist
from torch import Tensor

from ..capture.varying import in_python

Value = TypeVar("Value")
_BUCKET_BYTES = 2**25


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


@contextmanager
def process_group() -> Iterator[None]:
    """Joins the other processes of a torchrun job. A bare `cuda` then means this process's own GPU."""
    if int(os.environ.get("WORLD_SIZE", 1)) < 2 or dist.is_initialized():
        yield
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    try:
        yield
    finally:
        if dist.is_initialized():  # vLLM destroys it when it shuts down
            dist.destroy_process_group()


def all_gather(value: Value) -> list[Value]:
    """Every process's `value`, by rank. Each waits for all the others."""
    values: list[Any] = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor. FSDP gives each rank some rows of it."""
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor: all of it, unless it is sharded."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def own_rows(count: int) -> slice:
    """This rank's of `count` rows. As with `torch.chunk`, the last ranks may have fewer, or none."""
    size = -(-count // world_size())
    return slice(min(rank() * size, count), min((rank() + 1) * size, count))


def untouched_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """They take memory only where they are written to, so a rank can fill in its own rows alone."""
    zeros = numpy.zeros(max(math.prod(shape), 1) * dtype.itemsize, numpy.uint8)
    return torch.from_numpy(zeros).view(dtype)[: math.prod(shape)].view(*shape)


def broadcast(tensors: Iterable[Tensor]) -> None:
    """Overwrites `tensors` with those of rank 0."""
    if world_size() > 1:
        in_python(lambda given: [dist.broadcast(tensor, 0) for tensor in given], list(tensors))


def all_reduce_mean(tensors: list[Tensor]) -> None:
    """Overwrites `tensors` with their mean over the ranks, many small ones in each message."""
    if world_size() == 1:
        return
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        bucket.append(tensor)
        size += tensor.nbytes
        if size >= _BUCKET_BYTES or tensor is tensors[-1]:
            flat = torch.cat([part.flatten() for part in bucket]).div_(world_size())
            dist.all_reduce(flat)
            for part, mean in zip(bucket, flat.split([part.numel() for part in bucket]), strict=True):
                part.copy_(mean.view(part.shape))
            bucket, size = [], 0
