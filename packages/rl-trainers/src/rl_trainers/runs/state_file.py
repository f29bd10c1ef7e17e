"""A tree of dicts, lists, JSON scalars and tensors as one safetensors file. Loading it runs no code.

Of a sharded tensor the file has only the shape. Its rows are in a folder of further such files, one from each
rank, and can be read by any number of ranks.
"""

import json
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch.utils._pytree import tree_map_only

from ..errors import Damaged, writing
from ..optim import distributed
from . import migrations

_TENSOR, _SHARDED = "$tensor", "$sharded"


def save_shards(state: Any, folder: Path) -> Any:
    """Writes this rank's rows of the sharded tensors in `state`, and returns it with references to them.

    All ranks call this. One then gives the result to `save_state`, for a file beside `folder`.
    """
    rows: dict[int, torch.Tensor] = {}

    def refer(tensor: Any) -> dict[str, Any]:
        rows.setdefault(id(tensor), tensor.to_local())
        place = {"folder": folder.name, "ranks": distributed.world_size(), "shape": list(tensor.shape)}
        return {_SHARDED: numbers.setdefault(id(tensor), len(numbers)), **place}

    numbers: dict[int, int] = {}
    state = tree_map_only(distributed.is_sharded, refer, state)
    if rows:
        folder.mkdir(parents=True, exist_ok=True)
        save_state(list(rows.values()), folder / f"{distributed.rank()}.safetensors")
    return state


def save_state(state: Any, path: Path) -> None:
    tensors: dict[str, torch.Tensor] = {}
    names: dict[tuple, str] = {}
    uncopied: set[int] = set()

    def set_aside(value: object) -> dict[str, str]:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"A checkpoint holds tensors and JSON, not {type(value).__name__}.")
        # A network that serves both the policy and the loss is stored once.
        identity = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
        name = names.setdefault(identity, str(len(names)))
        if name not in tensors:
            # Safetensors refuses tensors that share memory, as views may.
            whole = value.is_contiguous() and value.nbytes == value.untyped_storage().nbytes()
            first = whole and value.data_ptr() not in uncopied
            uncopied.add(value.data_ptr())
            tensors[name] = value.detach().to("cpu", copy=not first).contiguous()
        return {_TENSOR: name}

    tree = json.dumps(state, default=set_aside)
    header = migrations.stamped({"tree": tree, "crc32": checksum(tree, tensors)})
    # Safetensors makes a file that only its owner can read, whatever the umask allows.
    with writing(path):
        path.touch()
        mode = path.stat().st_mode
        save_file(tensors, path, {name: str(value) for name, value in header.items()})
    with suppress(OSError):  # Some network file systems have no modes.
        path.chmod(mode)


def load_state(path: Path, *, own_rows: bool = False) -> Any:
    """With `own_rows`, a sharded tensor has zeros in other ranks' rows, and the rest stay in their file."""
    shards = cache(
        lambda folder, rank: load_state(path.parent / folder / f"{rank}.safetensors", own_rows=True)
    )

    def resolved(node: dict[str, Any]) -> Any:
        if _SHARDED in node:
            return _joined(node, shards, own_rows)
        if _TENSOR in node:
            return tensors[node[_TENSOR]] if own_rows else tensors[node[_TENSOR]].clone()
        return node

    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise Damaged(f"{path} is damaged or cut short ({error}).") from None
    except FileNotFoundError:
        raise Damaged(f"{path} is missing.") from None
    if not header.get("format", "").isdecimal():
        raise Damaged(f"{path} is damaged, or no file of a checkpoint: it states no format.")
    version = migrations.readable(header["format"], path)
    tree = header.get("tree", "")
    if header.get("crc32") != checksum(tree, tensors):
        raise Damaged(f"{path} is damaged: its checksum does not match its contents.")
    return migrations.upgraded(json.loads(tree, object_hook=resolved), version, path, migrations.STATES)


def _joined(node: dict[str, Any], shards: Callable[[str, int], Any], own_rows: bool) -> torch.Tensor:
    count, ranks = node["shape"][0], node["ranks"]
    wanted, size = distributed.own_rows(count) if own_rows else slice(0, count), -(-count // ranks)
    dtype = shards(node["folder"], distributed.rank() % ranks)[node[_SHARDED]].dtype
    whole = distributed.untouched_zeros(node["shape"], dtype)
    for rank in range(ranks):
        start, stop = max(wanted.start, rank * size), min(wanted.stop, (rank + 1) * size)
        if start < stop:
            rows = shards(node["folder"], rank)[node[_SHARDED]]
            whole[start:stop] = rows[start - rank * size : stop - rank * size]
    return whole


def checksum(tree: str, tensors: dict[str, torch.Tensor]) -> str:
    crc = zlib.crc32(tree.encode())
    for name in sorted(tensors):
        if (tensor := distributed.local(tensors[name].detach())).numel():
            crc = zlib.crc32(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data, crc)
    return str(crc)
