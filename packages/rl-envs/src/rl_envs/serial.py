"""Batches simulators that run one episode at a time, in this process."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from .attributes import assign
from .border import RESET_GAVE, STEP_GAVE, Border
from .columns import Columns, take
from .env import Env, invoke
from .specs import EnvSpecs


class Simulator:
    """One unbatched env. It returns dicts of NumPy arrays or numbers, which are checked and copied."""

    specs: EnvSpecs
    simulator: Any = None
    """The object that an adapter wraps, which `attribute`, `render` and `close` go to."""
    restorable = False
    groups: Mapping[str, Sequence[str]] = {}
    _latest_info: Mapping | None = None

    def reset(self, seed: int | None) -> Columns:
        """Starts an episode and returns the entries of the state spec."""
        raise NotImplementedError

    def step(self, action: Any) -> Columns:
        """Returns the entries of the state and outcome specs, `reward`, `terminated` and `truncated`."""
        raise NotImplementedError

    def attribute(self, name: str) -> Any:
        """What `Env.call` finds under a name."""
        return getattr(self if self.simulator is None else self.simulator, name)

    def _set(self, name: str, value: Any) -> None:
        assign(self if self.simulator is None else self.simulator, name, value)

    def render(self) -> np.ndarray:
        """A uint8 picture `[height, width, 3]`."""
        if not hasattr(self.simulator, "render"):
            raise NotImplementedError(f"{type(self).__name__} does not render.")
        return self.simulator.render()

    def state_dict(self) -> Any:
        """Tensors and JSON values, if `restorable`."""
        raise NotImplementedError

    def load_state_dict(self, saved: Any) -> None:
        """Goes on from what `state_dict` returned."""
        raise NotImplementedError

    def close(self) -> None:
        """Releases what the simulator holds."""
        if hasattr(self.simulator, "close"):
            self.simulator.close()


class SimulatorBatch(Env):
    """Steps simulators in turn, or on `threads` threads. All have the same specs."""

    numpy = True

    def __init__(
        self, simulators: Sequence[Simulator], *, threads: int = 0, device: torch.device | str = "cpu"
    ) -> None:
        specs = simulators[0].specs
        super().__init__(specs, num_envs=len(simulators), device=device)
        self.simulators = list(simulators)
        self.restorable = all(simulator.restorable for simulator in simulators)
        self.groups = simulators[0].groups
        self._has_info = any(simulator._latest_info is not None for simulator in simulators)
        self._seeds: dict[int, int] = {}
        self._states = Border(specs.state, RESET_GAVE, self.groups)
        self._results = Border(specs.step, STEP_GAVE, self.groups)
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads) if threads else None

    def _seed(self, seeds: list[int]) -> None:
        self._seeds = dict(enumerate(seeds))

    def _reset(self, rows: np.ndarray) -> Columns:
        results = self._each(
            lambda row: self.simulators[row].reset(self._seeds.pop(row, None)), rows.tolist()
        )
        return self._states.stack(results)

    def _step(self, action: Any, rows: np.ndarray) -> Columns:
        simulators = self.simulators
        if type(action) is dict:
            action = [take(action, i) for i in range(len(rows))]
        if self._pool is None:
            results = [simulators[row].step(action[i]) for i, row in enumerate(rows.tolist())]
        else:
            results = self._each(lambda i: simulators[rows[i]].step(action[i]), range(len(rows)))
        return self._results.stack(results)

    def _each(self, function: Callable[[int], Columns], items: Sequence[int]) -> list[Columns]:
        if self._pool is None:
            return [function(item) for item in items]
        size = -(-len(items) // self._threads)
        shares = [items[start : start + size] for start in range(0, len(items), size)]
        done = self._pool.map(lambda share: [function(item) for item in share], shares)
        return [result for share in done for result in share]

    def _call(self, name: str, args: tuple, kwargs: dict, rows: list[int]) -> list:
        return [invoke(self.simulators[row].attribute(name), args, kwargs) for row in rows]

    def _set(self, name: str, value: Any, rows: list[int]) -> None:
        for row in rows:
            self.simulators[row]._set(name, value)

    def _infos(self, rows: list[int]) -> list[Mapping] | None:
        return [self.simulators[row]._latest_info or {} for row in rows] if self._has_info else None

    def _render(self, rows: list[int]) -> list[np.ndarray]:
        return [self.simulators[row].render() for row in rows]

    def _save(self) -> list:
        return [simulator.state_dict() for simulator in self.simulators]

    def _load(self, saved: list) -> None:
        self._seeds = {}
        for simulator, state in zip(self.simulators, saved, strict=True):
            simulator.load_state_dict(state)

    def _close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
        for simulator in self.simulators:
            simulator.close()
