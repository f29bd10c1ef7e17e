"""Making the contents of a buffer: new, from a save, or as another process's view of shared ones."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import archive
from .contents import Contents
from .memory import Memory
from .options import Options
from .samplers import Prioritized

KIND = "ReplayBuffer"


@dataclass
class Source:
    """The save from which a read-only buffer serves its rows."""

    path: Path
    description: dict[str, Any]


def create(options: Options, seed: int | None) -> Contents:
    contents = _allocate(options, Memory())
    contents.index.seed(int(torch.randint(2**62, (), device="cpu")) if seed is None else int(seed) % 2**64)
    _set_alpha(contents)
    return contents


def describe(contents: Contents) -> dict[str, Any]:
    return {"options": contents.options.to_json(), "layout": contents.layout_json()}


def restore(
    options: Options, description: dict[str, Any], arrays: dict[str, np.ndarray], in_place: bool
) -> Contents:
    memory = Memory(None, arrays, in_place)
    contents = _allocate(options, memory)
    saved, now = description["options"]["sampler"], options.to_json()["sampler"]
    same_sampler = saved == now or saved["kind"] == now["kind"] != "Recent"
    # They may count steps that have been evicted since, so they are worked out again only if need be.
    same_returns = "returns" in arrays and description["options"]["returns"] == options.to_json()["returns"]
    contents.restore(description["layout"], same_sampler, same_returns)
    if not same_sampler:
        _set_alpha(contents)
    if not in_place:
        memory.saved.clear()  # Lets go of the file.
    return contents


def attach(options: Options, folder: Path, source: Source | None) -> Contents:
    if not folder.is_dir():
        raise RuntimeError(
            "This shared buffer is gone: the process that made it has to keep it while it is used."
        )
    payload = {}
    if source is not None:
        description, arrays = archive.read(source.path, KIND, verify=False)
        if description != source.description:
            raise RuntimeError(
                f"{source.path} was replaced after this buffer was loaded from it. Load it again."
            )
        payload = {name: array for name, array in arrays.items() if not (folder / name).exists()}
    return Contents(options, Memory(folder, payload, source is not None))


def _allocate(options: Options, memory: Memory) -> Contents:
    storage = options.storage
    if storage.shared or (storage.path is not None and not memory.in_place):
        memory.make_folder(None if storage.path is None else str(storage.path))
    rules = options.rules()
    row_bytes = 17 + 20 * rules.get("weighted", False) + 8 * rules["skips"]
    memory.require_room(options.capacity * row_bytes, f"The index for a capacity of {options.capacity:,}")
    return Contents(options, memory)


def _set_alpha(contents: Contents) -> None:
    sampler, index = contents.options.sampler, contents.index
    if sampler._rules().get("weighted"):
        index.alpha = sampler._exponent(index.batches) if isinstance(sampler, Prioritized) else 1.0
