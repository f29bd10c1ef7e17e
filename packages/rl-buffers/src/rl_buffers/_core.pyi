"""The C++ core, as csrc/module.cpp binds it. Slots and ids are int64, and -1 stands for none."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

_Batch = TypeVar("_Batch")
_Size = TypeVar("_Size")
_Integers = NDArray[np.int64]
_Reals = NDArray[np.float64]

class Index:
    """Ids, episodes and what may be drawn. `allocate(name, nbytes)` gives the memory for all its state."""

    alpha: float
    batches: int
    dropped: int
    next_id: int
    sampled: int
    size: int
    token: int
    version: int
    wanted: int
    written: int

    def __init__(
        self,
        allocate: Callable[[str, int], np.ndarray],
        capacity: int,
        history: int = 0,
        future: int = 0,
        stride: int = 1,
        whole: bool = False,
        group: int = 0,
        weighted: bool = False,
        half_life: float = 0.0,
        takes: bool = False,
        max_staleness: int = -1,
        skips: bool = False,
    ) -> None: ...
    @property
    def available(self) -> int: ...
    @property
    def filled(self) -> int: ...
    @property
    def stream_bytes(self) -> int: ...
    @property
    def total(self) -> float: ...
    def write(
        self,
        streams: int,
        steps: int,
        keys: ArrayLike | None,
        starts: ArrayLike | None,
        ends: list[np.ndarray],
        versions: ArrayLike | None,
        priorities: ArrayLike | None,
        places: ArrayLike | None,
        inherits: ArrayLike | None,
        /,
    ) -> tuple[_Integers, _Integers, _Integers | None]:
        """Ids, slots, and with `whole` the ids that ended an episode. `commit` follows the copy."""

    def commit(self) -> None: ...
    def recover(self) -> None: ...
    def rebuild(self) -> None: ...
    def reset_sampler(self) -> None: ...
    def refill(self) -> None: ...
    def draw(self, count: int, beta: float, weigh: bool, /) -> tuple[_Integers, NDArray[np.float32] | None]:
        """Slots, and with `weigh` their importance weights."""

    def update(self, ids: ArrayLike, priorities: ArrayLike, /) -> None: ...
    def check_update(self, ids: ArrayLike, priorities: ArrayLike, /) -> None: ...
    def advance_version(self, version: int, /) -> None: ...
    def seed(self, seed: int, /) -> None: ...
    def windows(self, anchors: ArrayLike, before: int, after: int, /) -> tuple[_Integers, _Integers]:
        """The slots round each anchor, and how many from the anchor on are valid."""

    def seek(self, starts: ArrayLike, distances: ArrayLike, /) -> tuple[_Integers, _Integers]:
        """The slots reached, and the distances gone."""

    def chains(self, tails: ArrayLike, /) -> tuple[_Integers, _Integers]:
        """The slots of all chains, oldest first, and each chain's length."""

    def ids(self, slots: ArrayLike, /) -> _Integers: ...
    def find(self, ids: ArrayLike, /) -> _Integers: ...
    def next(self, slots: ArrayLike, /) -> _Integers: ...
    def ended(self, slots: ArrayLike, /) -> NDArray[np.bool_]: ...
    def tails(self, stream_keys: ArrayLike, /) -> _Integers: ...
    def priorities(self, slots: ArrayLike, /) -> _Reals: ...
    def locate(self, fraction: float, /) -> int: ...
    def uniform(self, count: int, /) -> _Reals: ...

class Fields:
    """For each field: its key, its offset in a record, a tensor of its dtype, and the shape of one row."""

    def __init__(self, fields: list[tuple[tuple[str, ...], int, Tensor, tuple[int, ...]]], /) -> None: ...

class Direct:
    """A whole write or read in one call. `key`, `start` and `ends` are numbers of fields, or -1."""

    def __init__(
        self,
        index: Index,
        table: np.ndarray,
        width: int,
        fields: Fields,
        key: int,
        start: int,
        ends: Sequence[int],
        /,
    ) -> None: ...
    def write(self, data: Any, shape: Sequence[int], time_dims: int, /) -> Tensor | None:
        """The ids. None if the data would have to be converted or refused; then nothing is changed."""

    def read_into(self, anchors: _Integers, weights: NDArray[np.float32] | None, data: Any, /) -> bool: ...
    def read(
        self,
        slots: _Integers,
        weights: NDArray[np.float32] | None,
        wrap: Callable[[dict[str, Any], _Size], _Batch],
        size: _Size,
        /,
    ) -> _Batch: ...

def gather(
    table: np.ndarray, width: int, slots: ArrayLike, fields: Fields, /
) -> dict[tuple[str, ...], Tensor]: ...
def scatter(
    table: np.ndarray, width: int, slots: ArrayLike, fields: Fields, arrays: list[np.ndarray], /
) -> None: ...
def pool_allocate(blocks: np.ndarray, lengths: ArrayLike, /) -> _Integers | None: ...
def pool_blocks(blocks: np.ndarray, items: ArrayLike, /) -> tuple[_Integers, _Integers]: ...
def pool_assign(
    blocks: np.ndarray, table: np.ndarray, width: int, slots: ArrayLike, items: ArrayLike, fresh: ArrayLike, /
) -> None: ...
def frame_labels(overlaps: ArrayLike, before: ArrayLike, /) -> tuple[_Integers, _Integers]: ...
def returns_to_go(rewards: ArrayLike, lengths: ArrayLike, gamma: float, /) -> _Reals: ...
