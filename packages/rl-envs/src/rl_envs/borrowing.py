"""A second env on the simulators of another, for a robot or a simulator of which one copy can exist."""

from collections.abc import Sequence
from typing import Any

from .columns import Columns
from .env import Env


def borrow(env: Env) -> Env:
    """An env that steps the simulators of `env`, without its transforms. Do not step `env` meanwhile.

    Closing it leaves the simulators open. `env` then goes on where it was if it is `restorable`, and else
    starts new episodes.
    """
    return _Borrowed(env)


class _Borrowed(Env):
    def __init__(self, lender: Env) -> None:
        lender._require_open()
        super().__init__(lender.simulator_specs, num_envs=lender.num_envs, device=lender.device)
        self._lender, self._before = lender, lender.state_dict()
        self.numpy, self.groups, self.restorable = lender.numpy, lender.groups, lender.restorable
        self.generator = lender.generator
        self.remove_transforms()  # The loop is built anew, now that `numpy` is known.

    def _reset(self, rows: Any) -> Columns:
        return self._lender._reset(rows)

    def _step(self, action: Any, rows: Any) -> Columns:
        return self._lender._step(action, rows)

    def _seed(self, seeds: list[int]) -> None:
        self._lender._seed(seeds)

    def _save(self) -> Any:
        return self._lender._save()

    def _load(self, saved: Any) -> None:
        self._lender._load(saved)

    def _call(self, name: str, args: tuple, kwargs: dict, rows: list[int]) -> list:
        return self._lender._call(name, args, kwargs, rows)

    def _set(self, name: str, value: Any, rows: list[int]) -> None:
        self._lender._set(name, value, rows)

    def _infos(self, rows: list[int]) -> Any:
        return self._lender._infos(rows)

    def _render(self, rows: list[int]) -> Sequence[Any]:
        return self._lender._render(rows)

    def _close(self) -> None:
        if not self._lender.closed:
            self._lender.load_state_dict(self._before)
