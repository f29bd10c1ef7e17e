"""The state of a buffer: its index and its rows. The caller holds the buffer's lock."""

import json
from functools import reduce
from typing import Any

import numpy as np
import torch

from . import _core
from .derived import Returns
from .eviction import Ranking
from .fields import REWARD, Key, as_array, as_key, as_numbers, as_tensor, numpy_dtype, show
from .layout import Layout, Shape
from .leaves import Leaves
from .memory import Memory
from .options import Options
from .reader import Reader
from .storage import Store
from .tables import HostTable
from .units import Groups, Steps

ENV_ID, POLICY_VERSION = ("env_id",), ("policy_version",)


class Contents:
    """Everything after `layout` exists from the first write on."""

    layout: Layout | None = None
    direct_writer: _core.Direct | None = None
    direct_reader: _core.Direct | None = None
    """These write and read a TensorDict in one call. Each exists unless an option needs Python for that."""
    store: Store
    reader: Reader
    returns: Returns | None

    def __init__(self, options: Options, memory: Memory) -> None:
        self.options, self.memory = options, memory
        self.device = torch.empty(0, device=options.storage.device).device
        self.index = _core.Index(memory.array, **options.rules())
        self.groups = options.unit if isinstance(options.unit, Groups) else None
        self._ranking: Ranking | None = None

    def catch_up(self) -> None:
        """Takes in what other processes did: a first write, or dying in the middle of a change."""
        self.index.recover()
        if (
            self.layout is None
            and self.memory.folder
            and (file := self.memory.folder / "layout.json").exists()
        ):
            self.set_layout(Layout.from_json(json.loads(file.read_text())))

    def publish_layout(self) -> None:
        if self.layout and self.memory.folder:
            draft = self.memory.folder / "layout.draft"
            draft.write_text(json.dumps(self.layout_json()))
            draft.replace(draft.with_suffix(".json"))

    def layout_json(self) -> list[Any] | None:
        return None if self.layout is None else self.layout.to_json()

    def set_layout(self, layout: Layout) -> None:
        options = self.options
        Reader.check(options, layout)
        self._check_scalars(layout)
        self.store = Store(self.memory, layout, options.storage, options.capacity, self.device)
        self.returns = None
        if options.returns:
            self.returns = Returns(options.returns, self.memory, layout.fields[REWARD], options.capacity)
        self.reader = Reader(options, layout, self.index, self.store, self.returns)
        self._stream_key = as_key(self.groups.key) if self.groups else ENV_ID
        self._flags = [] if self.groups else layout.flags
        self._starts_key = None if self.groups else layout.starts
        self._plain_flags = all(
            layout.fields[key].dtype is torch.bool and layout.fields[key].nbytes == 1
            for key in (*layout.flags, layout.starts)
            if key in layout.fields
        )
        direct = self._direct(layout)
        before = options.eviction, options.rate_limit, options.on_write, options.max_staleness is not None
        after = options.hindsight, options.frame_stack, type(options.unit) is not Steps
        self.direct_writer, self.direct_reader = (None if any(needs) else direct for needs in (before, after))
        self.layout = layout

    def _direct(self, layout: Layout) -> _core.Direct | None:
        table, fields = self.store.table, layout.fields
        if self.returns or self.groups or self.store.columns or self.memory.in_place:
            return None
        if not isinstance(table, HostTable) or any(
            numpy_dtype(each.dtype) is None for each in fields.values()
        ):
            return None
        if not self._plain_flags or (ENV_ID in fields and fields[ENV_ID].dtype is not torch.int64):
            return None
        numbers = {key: number for number, key in enumerate(table.record.fields)}
        ends = [numbers[key] for key in layout.flags]
        roles = numbers.get(ENV_ID, -1), numbers.get(layout.starts, -1), ends
        return _core.Direct(self.index, table.data, table.record.width, table.record.all_columns, *roles)

    def _check_scalars(self, layout: Layout) -> None:
        """Checks the entries that the buffer itself acts on."""
        options, eviction = self.options, self.options.eviction
        integers: dict[Key, str] = {}
        if self.groups:
            integers[as_key(self.groups.key)] = "Groups"
        elif ENV_ID in layout.fields:
            integers[ENV_ID] = "Telling streams apart"
        if options.max_staleness is not None:
            integers[POLICY_VERSION] = "max_staleness"
        if eviction and eviction.per is not None:
            integers[as_key(eviction.per)] = "TopK"
        for key, purpose in (integers | ({as_key(eviction.key): "TopK"} if eviction else {})).items():
            field = layout.require(key, purpose)
            if field.nbytes != field.dtype.itemsize or (key in integers and field.dtype.is_floating_point):
                wanted = "integer" if key in integers else "number"
                found = f"{field.dtype} of shape {list(field.shape)}"
                raise ValueError(f"{purpose} needs one {wanted} for each step at {show(key)}, not {found}.")
        for key in (*layout.flags, layout.starts):
            if key in layout.fields:
                layout.require(key, "Finding the ends of episodes")

    def write(
        self, leaves: Leaves, shape: Shape, streams: int, steps: int, priorities: np.ndarray | None
    ) -> np.ndarray:
        """Writes rows [streams, steps], whose batch shape is `shape`, and returns their ids."""
        if self.layout is not None:
            return self._write(self.layout.check(leaves, shape), streams, steps, priorities)
        layout = Layout.infer(leaves, shape, self.options.storage._ragged_keys())
        values = layout.check(leaves, shape)
        before = set(self.memory.arrays)
        try:
            self.set_layout(layout)
            self.publish_layout()
            return self._write(values, streams, steps, priorities)
        except BaseException:
            if self.index.written == 0:  # A first write that is refused does not decide the layout.
                self.layout = self.direct_writer = self.direct_reader = self._ranking = None
                self.memory.discard([*(self.memory.arrays.keys() - before), "layout.json"])
            raise

    def _write(self, values: Leaves, streams: int, steps: int, priorities: np.ndarray | None) -> np.ndarray:
        index, store, rows = self.index, self.store, streams * steps
        index.recover()
        keys = as_array(values[self._stream_key]) if self._stream_key in values else None
        if keys is not None and streams > 1 and steps > 1:
            # Rows of one stream follow one another, and so do groups, which are then evicted one by one.
            firsts = keys.reshape(streams, steps)[:, 0].tolist()
            if self.groups or len(set(firsts)) < streams:
                streams, steps = 1, rows
        versions = None if self.options.max_staleness is None else as_array(values[POLICY_VERSION])
        starts, ends = self._borders(values, rows)
        staged: list[Any] = []
        if store.columns:
            first_keys = np.arange(streams) if keys is None else keys.reshape(streams, steps)[:, 0]
            staged = store.stage(values, streams, steps, index.tails(first_keys))
        try:
            places, inherits = self._places(values, streams, steps) if self.options.eviction else (None, None)
            ids, slots, ended = index.write(
                streams, steps, keys, starts, ends, versions, priorities, places, inherits
            )
        except BaseException:
            self._ranking = None
            store.unstage(staged)
            raise
        store.write(slots, values, staged)
        if self.returns and ended is not None:
            tails = index.find(ended)
            self.returns.finish(index, store, tails[tails >= 0])
        index.commit()
        return ids

    def _borders(self, values: Leaves, rows: int) -> tuple[Any, list[Any]]:
        """Where episodes start and end. Flags with a value for each agent count when all are set."""
        starts = as_array(values[self._starts_key]) if self._starts_key in values else None
        ends: list[Any] = [as_array(values[key]) for key in self._flags]
        if self._plain_flags:
            return starts, ends
        per_step = [flags.reshape(rows, -1) != 0 for flags in ends]
        if len({flags.shape for flags in per_step}) == 1:
            per_step = [reduce(np.logical_or, per_step)]
        ends = [flags.all(1) for flags in per_step]
        return None if starts is None else starts.reshape(rows, -1).all(1), ends

    def _places(self, values: Leaves, streams: int, steps: int) -> tuple[np.ndarray, np.ndarray | None]:
        eviction, index = self.options.eviction, self.index
        assert eviction is not None
        scores = self._numbers(values, as_key(eviction.key)).reshape(streams, steps)
        if np.isnan(scores).any():
            raise ValueError(
                f"{show(as_key(eviction.key))} is NaN, which TopK cannot rank. Nothing was written."
            )
        owners = (
            np.zeros(scores.shape, int)
            if eviction.per is None
            else self._numbers(values, as_key(eviction.per))
        )
        ranking = self._ranking
        if ranking is None or (ranking.written, len(ranking.rows)) != (index.written, index.size):
            ranking = self._ranking = Ranking(eviction, index, self.store, self.options.capacity)
        places, replaces = ranking.place(scores, owners.reshape(streams, steps))
        # A better member of a group takes a worse one's place in it, so the group stays whole.
        return places, replaces if self.groups and self.groups.key == eviction.per else None

    def _numbers(self, values: Leaves, key: Key) -> np.ndarray:
        assert self.layout is not None
        dtype = self.layout.fields[key].dtype
        return as_numbers(values[key] if numpy_dtype(dtype) is not None else as_tensor(values[key], dtype))

    def keys(self, kind: str | None = None) -> set[Key]:
        """The stored keys, or those of one kind of field."""
        fields = self.layout.fields if self.layout else {}
        return {key for key, field in fields.items() if kind in (None, field.kind)}

    def occupied_slots(self) -> np.ndarray:
        """The slots that hold a row, oldest first."""
        ids = self.index.ids(np.arange(self.index.filled))
        return np.sort(ids[ids >= 0]) % self.options.capacity

    def tails(self) -> np.ndarray:
        """The last stored row of each episode, oldest first."""
        slots = self.occupied_slots()
        return slots[self.index.next(slots) < 0]

    def used(self) -> dict[str, Any]:
        """The parts of the arrays that a save needs. `restore` derives the rest."""
        filled, arrays = self.index.filled, self.memory.arrays
        bits = (filled + 63) // 64 * 8
        sizes = {"counters": None, "stream_counts": None, "streams": self.index.stream_bytes}
        sizes |= {
            "rows": 16 * filled,
            "ended": bits,
            "taken": bits,
            "priorities": 8 * filled,
            "versions": 8 * filled,
        }
        if self.layout and self.returns:
            sizes |= self.returns.sizes(filled)
        used = {name: arrays[name][:size] for name, size in sizes.items() if name in arrays}
        return used | (self.store.used(filled) if self.layout else {})

    def restore(self, layout: list[Any] | None, same_sampler: bool, same_returns: bool) -> None:
        if not same_sampler:
            self.index.reset_sampler()
        self.index.rebuild()
        if layout is not None:
            self.set_layout(Layout.from_json(layout))
            self.publish_layout()
            if self.returns and not same_returns:
                self.returns.finish(self.index, self.store, self.tails())
