from collections.abc import Callable, Sequence

_View = tuple[int, int, Sequence[int], int]
"""A block of memory, the offset and the strides in elements, and the type."""

MAX_RANK: int
MAX_REGISTERS: int

def instruction_sets() -> list[str]: ...
def functions() -> list[tuple[str, list[int]]]: ...

class Program:
    def __init__(
        self, instruction_set: str, arguments: Sequence[int], fixed: Sequence[tuple[int, int]], /
    ) -> None: ...
    def __len__(self) -> int: ...
    def add_map(
        self, sizes: Sequence[int], views: Sequence[_View], formula: Sequence[tuple[str, int, list[int]]], /
    ) -> None: ...
    def add_reduce(
        self, name: str, outer: int, length: int, inner: int, out: _View, of: _View, /
    ) -> None: ...
    def add_product(
        self,
        batch: int,
        rows: int,
        columns: int,
        depth: int,
        out: _View,
        a: _View,
        b: _View,
        start: _View | None,
        rectify: bool,
        /,
    ) -> None: ...
    def add_index(
        self,
        direction: str,
        sizes: Sequence[int],
        values: _View,
        index: _View,
        table: _View,
        step: int,
        limit: int,
        /,
    ) -> None: ...
    def add_adam(
        self, count: int, mean_share: float, square_share: float, epsilon: float, views: Sequence[_View], /
    ) -> None: ...
    def add_call(self, callee: Program, arguments: Sequence[tuple[int, int]], /) -> None: ...
    def add_callback(self, callback: Callable[[], object], /) -> None: ...
    def bind(self, addresses: Sequence[int], /) -> None: ...
    def run(self, start: int, stop: int, /) -> None: ...
    def repeat(self, count: int, increments: Sequence[int], /) -> None: ...
