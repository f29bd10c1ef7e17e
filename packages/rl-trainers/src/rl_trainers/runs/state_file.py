"""A tree of dicts, lists, JSON scalars and tensors as one safetensors file. Loading it runs no code."""

import json
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ..errors import Damaged, writing
from . import migrations

_TENSOR = "$tensor"


def save_state(state: Any, path: Path) -> None:
    tensors: dict[str, torch.Tensor] = {}
    names: dict[tuple, str] = {}

    def set_aside(value: object) -> dict[str, str]:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"A checkpoint holds tensors and JSON, not {type(value).__name__}.")
        # A network that serves both the policy and the loss is stored once.
        identity = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
        name = names.setdefault(identity, str(len(names)))
        if name not in tensors:
            tensors[name] = value.detach().to("cpu", copy=True).contiguous()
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


def load_state(path: Path) -> Any:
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
    state = json.loads(
        tree, object_hook=lambda node: tensors[node[_TENSOR]].clone() if _TENSOR in node else node
    )
    return migrations.upgraded(state, version, path, migrations.STATES)


def checksum(tree: str, tensors: dict[str, torch.Tensor]) -> str:
    crc = zlib.crc32(tree.encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            crc = zlib.crc32(
                tensors[name].detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data, crc
            )
    return str(crc)
