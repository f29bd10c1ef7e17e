"""Any source as episodes, or as a read-only buffer that is mapped from a cached file."""

import dataclasses
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from filelock import FileLock
from tensordict import TensorDict
from torch import Tensor
from tqdm import tqdm

from ..buffer import ReplayBuffer
from ..fields import DONE, REWARD, NestedKey, as_key
from ..leaves import to_tensordict
from ..options import Options
from . import formats
from .downloads import cache_folder, digest
from .formats import Part, Source
from .minari import spaces_of
from .saved import PLAIN, write_saved
from .steps import Columns

_CACHE_VERSION = 3  # Raise it when a reader gives other steps for the same file.
_BUFFER_OPTIONS = {"seed", "verify", *(field.name for field in dataclasses.fields(Options))}


class Dataset(ReplayBuffer):
    """A read-only buffer whose rows stay in their file. Get it from `load`."""

    def seed(self, seed: int) -> None:
        """Restarts the draws. The same seed gives the same batches."""
        with self._lock_after_prefetch():
            self._index.seed(seed % 2**64)

    def column(self, key: NestedKey) -> Tensor:
        """One entry of all steps, episode after episode. Nothing else is read."""
        assert self._contents.layout is not None
        field = self._contents.layout.require(as_key(key), "column")
        return self._contents.store.read_one(self._episodes()[0], field.key)

    def episode_lengths(self) -> Tensor:
        """The number of steps of each episode, in the order of `episode_ids`."""
        return torch.from_numpy(self._episodes()[1])

    def episode_returns(self) -> Tensor:
        """The sum of each episode's rewards, in float64."""
        rewards, lengths = self.column(REWARD).double().numpy(force=True), self._episodes()[1]
        return torch.from_numpy(np.add.reduceat(rewards, np.cumsum(lengths) - lengths))

    def _episodes(self) -> tuple[np.ndarray, np.ndarray]:
        return self._index.chains(self._contents.tails())


def read(source: Source, *, format: str | None = None, **options: Any) -> Iterator[TensorDict]:
    """Each episode of `source` as a TensorDict `[time]`. `options` are those of its format."""
    for steps in episodes_of(formats.chunks(formats.parts(source, format), options)):
        leaves = {key: v if v.dtype == object else torch.from_numpy(v.copy()) for key, v in steps.items()}
        yield to_tensordict(leaves, steps[DONE].shape, None)


def declared_spaces(source: Source) -> tuple[Any, Any] | None:
    """The Gymnasium spaces of observations and of actions, if `source` states them, as Minari's do."""
    place, format = formats.parts(source)[0]
    return spaces_of(Path(place)) if format == "minari" else None


def episodes_of(chunks: Iterable[Columns]) -> Iterator[Columns]:
    for chunk in chunks:
        for start, stop in pairwise([0, *(np.flatnonzero(chunk[DONE]) + 1)]):
            yield {key: values[start:stop] for key, values in chunk.items()}


def load(source: Source, *, format: str | None = None, compress: bool = False, **options: Any) -> Dataset:
    """`source` as a read-only buffer. It is converted once, and again if its files change.

    `options` are those of the format, and those of `ReplayBuffer` such as `sampler`, `unit` and `seed`.
    With `compress`, the converted copy keeps large entries compressed, as `Storage(compress=True)` does.
    """
    sampling = {name: options.pop(name) for name in _BUFFER_OPTIONS & options.keys()}
    if sampling.get("seed") is None:
        sampling["seed"] = int(torch.randint(2**62, (), device="cpu"))
    parts = formats.parts(source, format)
    if [format for _, format in parts] == ["buffer"] and not options and not compress:
        path = Path(parts[0][0])
    else:
        path, sampling = _cached(parts, options, compress), {"verify": False} | sampling
    return cast(Dataset, Dataset.load(path, read_only=True, **PLAIN | sampling))


def _cached(parts: list[Part], options: dict[str, Any], compress: bool) -> Path:
    places = [(place.resolve() if isinstance(place, Path) else place, format) for place, format in parts]
    paths = [place for place, _ in places if isinstance(place, Path)]
    stats = [file.stat() for path in paths for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]
    name = digest(([(str(place), format) for place, format in places], sorted(options.items()), compress))
    version = digest((_CACHE_VERSION, [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]))
    path = cache_folder() / f"{name}-{version}.rlb"
    with FileLock(path.with_name(f".{name}.lock")):
        if not path.exists():
            write_saved(path, counted(formats.chunks(parts, options), "Reading"), compress=compress)
            for outdated in set(path.parent.glob(f"{name}-*.rlb")) - {path}:
                outdated.unlink()
    return path


def counted(chunks: Iterable[Columns], title: str) -> Iterator[Columns]:
    """Shows a progress bar on a terminal, once the work has taken a second."""
    with tqdm(desc=title, unit=" steps", unit_scale=True, disable=None, delay=1) as bar:
        for chunk in chunks:
            yield chunk
            bar.update(len(chunk[DONE]))
