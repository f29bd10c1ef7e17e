"""The replay buffer."""

import copy
import uuid
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, accelerator
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from . import archive, prefetch, saving
from .archive import PathLike
from .checks import require_count
from .contents import Contents
from .derived import FrameStack, ReturnToGo
from .eviction import TopK
from .fields import as_array
from .hindsight import Hindsight
from .layout import Shape, guess_batch_shape
from .leaves import Leaves, flatten, nest, to_tensordict, wrap
from .limiter import RateLimit
from .locks import OwnerLock, SharedLock, thread_lock
from .options import Options, Transform, as_functions
from .priorities import as_ids, as_priorities, per_anchor, with_epsilon
from .samplers import EmptyError, Prioritized, Sampler, Uniform
from .storage import Storage
from .units import Steps, Unit


class ReplayBuffer(IterableDataset[TensorDict]):
    """Holds up to `capacity` steps. The first write decides their keys, shapes and dtypes.

    Args:
        sampler: how likely each row is; uniform by default.
        unit: what a draw gives; one step by default.
        storage: where and in what form rows are kept; as they are in RAM by default.
        eviction: which row a full buffer gives up; the oldest by default.
        hindsight, frame_stack, returns: entries that are worked out from a step's episode.
        max_staleness: rows more than this many versions behind `policy_version` are not drawn.
        on_write, on_sample: a function from batch to batch, or a list of them.
        rate_limit: keeps the ratio of samples to writes by making calls wait.
        batch_size: the default for `sample`, and the size of the batches of iteration.
        prefetch: how many batches a background thread makes ahead of time.
        pin_memory: returns batches in page-locked memory, for fast copies to a GPU.
        seed: by default, taken from torch's global generator.
    """

    def __init__(
        self,
        capacity: int,
        *,
        sampler: Sampler | None = None,
        unit: Unit | None = None,
        storage: Storage | None = None,
        eviction: TopK | None = None,
        hindsight: Hindsight | None = None,
        frame_stack: FrameStack | None = None,
        returns: ReturnToGo | None = None,
        max_staleness: int | None = None,
        on_write: Transform | Sequence[Transform] = (),
        on_sample: Transform | Sequence[Transform] = (),
        rate_limit: RateLimit | None = None,
        batch_size: int | None = None,
        prefetch: int = 0,
        pin_memory: bool = False,
        seed: int | None = None,
    ) -> None:
        options = Options(
            capacity,
            sampler or Uniform(),
            unit or Steps(),
            storage or Storage(),
            eviction,
            hindsight,
            frame_stack,
            returns,
            max_staleness,
            as_functions(on_write),
            as_functions(on_sample),
            rate_limit,
            batch_size,
            prefetch,
            pin_memory,
        )
        self._start(saving.create(options, seed))

    def _start(
        self, contents: Contents, source: saving.Source | None = None, queued: Any = None
    ) -> "ReplayBuffer":
        self._contents, self._options, self._index = contents, contents.options, contents.index
        self._source = source
        self._lock: Any = thread_lock()
        if folder := contents.memory.folder:
            shared = self._options.storage.shared
            self._lock = SharedLock(folder / "lock", contents.catch_up) if shared else OwnerLock()
        self._pins = self._options.pin_memory and contents.device.type == "cpu" and accelerator.is_available()
        self._prefetcher = None
        if self._options.prefetch:
            self._prefetcher = prefetch.Prefetcher(self._options.prefetch)
            if queued is not None:
                self._prefetcher.restore(queued, contents.device)
        self._passes, self._queued_version = 0, self._index.version
        return self

    def _lock_after_prefetch(self) -> Any:
        """The lock, once the batches that were ordered earlier are made."""
        if self._prefetcher:
            self._prefetcher.settle()
        return self._lock

    def __len__(self) -> int:
        """The number of steps stored."""
        return self._index.size

    def __repr__(self) -> str:
        return f"ReplayBuffer({len(self):,} of {self.capacity:,} steps, {self.sampler}, {self._options.unit})"

    @property
    def capacity(self) -> int:
        """The most steps that it holds."""
        return self._options.capacity

    @property
    def sampler(self) -> Any:
        """The sampler that it was given, such as `Prioritized`, whose `beta` may be assigned."""
        return self._options.sampler

    @property
    def available(self) -> int:
        """How many different steps, slices, episodes or groups can be drawn now."""
        queued = self._prefetcher.ready() if self._prefetcher and self.sampler._rules().get("takes") else []
        with self._lock_after_prefetch():
            self._index.recover()
            return self._index.available + sum(len(batch) for batch in queued if batch is not None)

    @property
    def dropped_updates(self) -> int:
        """How many priority updates came for rows that had already been evicted."""
        return self._index.dropped

    @property
    def policy_version(self) -> int:
        """What `max_staleness` counts back from: the highest version that was written or assigned here."""
        return self._index.version

    @policy_version.setter
    def policy_version(self, version: int) -> None:
        with self._lock_after_prefetch():
            self._index.advance_version(version)

    def extend(self, data: Any, *, priority: Any = None) -> Tensor:
        """Writes steps [time] of one stream, or [env, time], and returns their ids in that shape.

        A row continues the stream of its `env_id`, or else that of its position along `env`.
        `data` is a TensorDict, a nested dict of tensors or arrays, or a list of steps.
        """
        return self._write(data, priority, 1)

    def add(self, data: Any, *, priority: Any = None) -> Tensor:
        """Writes one step [], or one step of each stream [env], and returns the ids in that shape."""
        return self._write(data, priority, 0)

    def _write(self, data: Any, priority: Any, time_dims: int) -> Tensor:
        if self._source is not None:
            raise RuntimeError("This buffer is read-only. Load it without read_only to write to it.")
        if type(data) is TensorDict and priority is None:
            with self._lock_after_prefetch():
                writer = self._contents.direct_writer
                if writer is not None and (ids := writer.write(data, data.batch_size, time_dims)) is not None:
                    return ids
        options = self._options
        if options.on_write:
            data = data.copy() if hasattr(data, "batch_size") else nest(flatten(data)[0])
            data = _apply(options.on_write, data)
        leaves, shape = flatten(data)
        if options.rate_limit is None:
            return self._try_write(leaves, shape, priority, time_dims)
        return options.rate_limit._wait(
            partial(self._try_write, leaves, shape, priority, time_dims), "samples"
        )

    def _try_write(self, leaves: Leaves, shape: Shape | None, priority: Any, time_dims: int) -> Any:
        contents, limit = self._contents, self._options.rate_limit
        with self._lock_after_prefetch():
            if shape is None:
                shape = contents.layout.batch_shape(leaves) if contents.layout else None
                shape = guess_batch_shape(leaves, time_dims) if shape is None else shape
            if not 0 <= len(shape) - time_dims <= 1:
                takes = "extend takes [time] or [env, time]" if time_dims else "add takes [] or [env]"
                raise ValueError(f"{takes}, but the data has batch shape {list(shape)}. Nothing was written.")
            if priority is not None:
                priority = with_epsilon(as_priorities(priority, shape), self._prioritized())
            streams, steps = shape[0] if len(shape) > time_dims else 1, shape[-1] if time_dims else 1
            if streams * steps == 0:
                return torch.empty(shape, dtype=torch.int64)
            if limit and limit._holds_writers(self._index, self.sampler):
                return None
            return torch.from_numpy(contents.write(leaves, shape, streams, steps, priority).reshape(shape))

    def sample(self, batch_size: int | None = None, *, reuse: TensorDict | None = None) -> TensorDict:
        """Draws a batch, which is the caller's own. Raises EmptyError if there is too little to draw.

        `reuse` is an earlier batch that is no longer needed. It is filled and returned if that saves time.
        """
        count = self._batch_size(batch_size)
        if (limit := self._options.rate_limit) is not None:
            return limit._wait(partial(self._next_limited, limit, count), "writes")
        if (batch := self._next(count, True, reuse)) is None:
            raise EmptyError(self._explain_shortage(count))
        return batch

    def _batch_size(self, given: int | None) -> int:
        if given is None and self._options.batch_size is None:
            raise ValueError("No batch size was given, here or as ReplayBuffer(..., batch_size=...).")
        count = self._options.batch_size if given is None else given
        return count if type(count) is int and 0 < count < 2**31 else require_count("batch_size", count)

    def _explain_shortage(self, count: int) -> str:
        if not len(self):
            return "The buffer is empty, so there is nothing to sample."
        if self._index.available and isinstance(self.sampler, Prioritized):
            return "Every row that could be drawn has priority 0."
        held = f"The buffer holds {len(self):,} steps, of which {self._index.available:,} can be drawn"
        stale = "" if self._options.max_staleness is None else " within max_staleness"
        return f"{held} as {self._options.unit} by {self.sampler}{stale}: too few for a batch of {count}."

    def _next_limited(self, limit: RateLimit, count: int) -> Any:
        with self._lock:
            if not limit._reserve(self._index, count):
                return None
        batch = None
        try:
            batch = self._next(count, True)
        finally:
            if batch is None:
                with self._lock:
                    self._index.sampled -= count
        return batch

    def _next(self, count: int, new_epoch: bool, reuse: TensorDict | None = None) -> Any:
        if self._prefetcher is None:
            return self._make(self._options.sampler, count, new_epoch, reuse)
        if count != self._options.batch_size:
            raise ValueError(f"This buffer prefetches batches of {self._options.batch_size}, not {count}.")
        self._drop_stale(self._prefetcher)
        if (batch := self._prefetcher.take()) is None:
            batch = self._make(self.sampler, count, new_epoch)
        if batch is not None:
            self._prefetcher.order(partial(self._make, copy.copy(self.sampler), count, False))
        return batch

    def _drop_stale(self, prefetcher: prefetch.Prefetcher) -> None:
        if self._options.max_staleness is not None and self._queued_version != self._index.version:
            self._queued_version = self._index.version
            prefetcher.clear()

    def _make(self, sampler: Sampler, count: int, new_epoch: bool, reuse: TensorDict | None = None) -> Any:
        contents, options = self._contents, self._options
        with self._lock:
            self._index.recover()
            if new_epoch:
                sampler._begin_epoch(self._index, count)
            if (drawn := sampler._sample(self._index, count)) is None:
                return None
            if (reader := contents.direct_reader) is not None:
                if reuse is not None and not options.on_sample and reader.read_into(*drawn, reuse):
                    return reuse
                batch = reader.read(drawn[0], drawn[1], wrap, torch.Size(drawn[0].shape))
            else:
                batch = to_tensordict(*contents.reader.read(*drawn), contents.device)
        if options.on_sample:
            batch = _apply(options.on_sample, batch)
        return batch.pin_memory() if self._pins else batch

    def __iter__(self) -> Iterator[TensorDict]:
        """Batches until none is left: for one epoch without replacement, and endlessly with it."""
        count, new_epoch = self._batch_size(None), self._begins_pass()
        if not len(self) and not self._options.rate_limit:
            raise EmptyError(self._explain_shortage(count))
        while True:
            if self._options.rate_limit:
                yield self.sample()
            elif (batch := self._next(count, new_epoch)) is not None:
                yield batch
            else:
                return
            new_epoch = False

    def loader(self, **options: Any) -> DataLoader[TensorDict]:
        """A DataLoader with these options. The default `collate_fn` would fail on a TensorDict."""
        return DataLoader(self, batch_size=None, **{"collate_fn": partial(_apply, ()), **options})

    def _begins_pass(self) -> bool:
        """Of the workers of a DataLoader, only the first to arrive may start a new epoch."""
        if (worker := get_worker_info()) is None:
            return True
        if not self._options.storage.shared:
            raise RuntimeError(
                "DataLoader workers would each repeat the same batches. Use Storage(shared=True)."
            )
        self._passes += 1
        token = hash((worker.seed - worker.id, self._passes)) % 2**64
        with self._lock:
            if self._index.token != token:
                self._index.token = token
                self.sampler._begin_epoch(self._index, self._batch_size(None))
        return False

    def _prioritized(self) -> Prioritized:
        if not isinstance(self.sampler, Prioritized):
            raise ValueError(f"Priorities need sampler=Prioritized(), but this buffer has {self.sampler}.")
        return self.sampler

    def update_priority(self, index: Any, priority: Any) -> None:
        """Sets the priorities of the rows `batch["index"]`. Updates to rows that are gone are dropped.

        For slices, episodes and groups, `priority` is [batch], or [batch, time] with padding ignored.
        """
        ids, values = per_anchor(index, priority, self._prioritized(), self._options.unit)
        with self._lock_after_prefetch():
            self._index.update(ids, values)

    def priority(self, index: Any) -> Tensor:
        """The priorities of stored rows, in float64."""
        self._prioritized()
        with self._lock_after_prefetch():
            return torch.from_numpy(self._index.priorities(self._slots(index)))

    def get(self, index: Any = None) -> TensorDict:
        """The steps with these ids as they were stored; by default all steps, oldest first."""
        contents = self._contents
        with self._lock:
            self._index.recover()
            slots = contents.occupied_slots() if index is None else self._slots(index)
            leaves = contents.store.read(slots, contents.store.keys) if contents.layout else {}
            leaves["index",] = torch.from_numpy(self._index.ids(slots)).to(contents.device)
        return to_tensordict(leaves, slots.shape, contents.device)

    def _slots(self, index: Any) -> np.ndarray:
        ids = as_ids(index)
        slots = self._index.find(ids)
        if (slots < 0).any():
            raise IndexError(
                f"No stored row has index {ids[slots < 0][0]}: it was evicted, or never written."
            )
        return slots

    def ids(self) -> Tensor:
        """The ids of all stored steps, oldest first."""
        with self._lock:
            self._index.recover()
            return torch.from_numpy(self._index.ids(self._contents.occupied_slots()))

    def episode_ids(self) -> list[Tensor]:
        """The ids of what is stored of each episode, finished or not, in the order of their last steps."""
        with self._lock:
            self._index.recover()
            slots, lengths = self._index.chains(self._contents.tails())
            return (
                list(torch.from_numpy(self._index.ids(slots)).split(lengths.tolist())) if len(slots) else []
            )

    def save(self, path: PathLike) -> None:
        """Writes the whole state to one file, atomically. A folder stands for the file buffer.rlb in it."""
        self._save(path, {})

    def _save(self, path: PathLike, extra: dict[str, Any]) -> None:
        queued = self._queued()
        with self._lock:
            self._index.recover()
            description = saving.describe(self._contents) | {"save": uuid.uuid4().hex} | extra
            archive.write(path, saving.KIND, description, self._contents.used() | queued)

    def _queued(self) -> dict[str, np.ndarray]:
        if self._prefetcher is None:
            return {}
        self._drop_stale(self._prefetcher)
        return {"queued": prefetch.to_bytes(self._prefetcher.ready())}

    @classmethod
    def load(
        cls, path: PathLike, *, read_only: bool = False, verify: bool = True, **options: Any
    ) -> "ReplayBuffer":
        """Continues a saved buffer exactly. The save itself is never changed.

        Args:
            read_only: maps the rows from the file instead of copying them, and refuses writes.
            verify: checks the checksums, which reads the whole file once.
            options: arguments of `ReplayBuffer` that replace the saved ones. Those that hold functions are
                required. Of `storage`, only `device`, `path` and `shared` count.
        """
        description, arrays = archive.read(path, saving.KIND, verify)
        seed = options.pop("seed", None)
        merged = Options.from_json(description["options"], options)
        queued = arrays.pop("queued", None)
        if any(
            merged.to_json()[name] != description["options"][name]
            for name in ("sampler", "unit", "batch_size")
        ):
            queued = None
        source = saving.Source(archive.resolve(path).resolve(), description) if read_only else None
        buffer = cls.__new__(cls)._start(
            saving.restore(merged, description, arrays, read_only), source, queued
        )
        if seed is not None:
            buffer._index.seed(int(seed) % 2**64)
        return buffer

    def __getstate__(self) -> dict[str, Any]:
        """A shared buffer travels as a handle, and any other as a copy."""
        state = {"options": self._options, "source": self._source}
        if self._options.storage.shared:
            return state | {"folder": self._contents.memory.folder}
        queued = self._queued().get("queued")
        with self._lock:
            self._index.recover()
            arrays = {name: np.array(as_array(array)) for name, array in self._contents.used().items()}
            return state | {
                "description": saving.describe(self._contents),
                "arrays": arrays,
                "queued": queued,
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "folder" in state:
            contents = saving.attach(state["options"], state["folder"], state["source"])
        else:
            contents = saving.restore(state["options"], state["description"], state["arrays"], False)
        self._start(contents, state["source"], state.get("queued"))


def _apply(transforms: Sequence[Transform], batch: Any) -> Any:
    for transform in transforms:
        if (batch := transform(batch)) is None:
            raise TypeError(f"The transform {transform!r} returned None instead of a batch.")
    return batch
