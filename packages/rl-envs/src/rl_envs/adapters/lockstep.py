"""The base of adapters whose simulator can only step its whole batch at once."""

from typing import Any

import numpy as np
import torch

from ..columns import Columns, put, take
from ..env import Env
from ..specs import EnvSpecs


class LockstepEnv(Env):
    """Gives a batched simulator the partial resets and steps that it can have.

    A subclass writes `_step_all` and `_reset_rows`. Leaving rows out of a step works only if their episodes
    are over, which is enough for action repeat but not for no-op starts.
    """

    def __init__(self, simulator: Any, specs: EnvSpecs, *, num_envs: int, device: torch.device | str) -> None:
        super().__init__(specs, num_envs=num_envs, device=device)
        self.simulator = simulator
        self._never: Any = torch.zeros(
            num_envs, dtype=torch.bool, device="cpu" if self.numpy else self.device
        )
        if self.numpy:
            self._never = self._never.numpy()
        self._over = self._never
        self._restarted = self._never
        self._first_states: Columns = {}
        self._last_action: Any = None
        self._seeds: list[int] | None = None

    def _step_all(self, action: Any) -> tuple[Columns, Columns | None]:
        """The step's result with true final states and, if the simulator resets itself, the states after."""
        raise NotImplementedError

    def _reset_rows(self, rows: Any, seeds: list[int] | None) -> Columns:
        """The first states of those rows. There are seeds only if `rows` is the whole batch."""
        raise NotImplementedError

    def _seed(self, seeds: list[int]) -> None:
        self._seeds, self._restarted = seeds, self._never

    def _reset(self, rows: Any) -> Columns:
        waiting = _numbers(~self._restarted[rows])
        seeds, self._seeds = self._seeds, None
        if len(waiting) == len(rows):
            state = self._reset_rows(rows, seeds)
        else:
            state = take(self._first_states, rows)
            if len(waiting):
                state = put(state, waiting, self._reset_rows(rows[waiting], None))
        self._over, self._restarted = (put(x, rows, self._never[rows]) for x in (self._over, self._restarted))
        return state

    def _step(self, action: Any, rows: Any) -> Columns:
        left_out = None
        if len(rows) < self.num_envs:
            left_out = put(~self._never, rows, self._never[rows])
            self._idle(left_out)
            action = put(self._last_action, rows, action)
        self._last_action = action
        data, first_states = self._step_all(action)
        self._over = data["terminated"] | data["truncated"]
        self._restarted = self._never if first_states is None else self._over
        self._first_states = first_states or {}
        if left_out is None:
            return data
        self._over = self._over | left_out
        return take(data, rows)

    def _idle(self, left_out: Any) -> None:
        """Puts finished rows into a throwaway episode, in which they can be stepped with the others."""
        if (left_out & ~self._over).any():
            raise NotImplementedError(
                f"{type(self.simulator).__name__} steps all its envs together, but a transform asked to step "
                "only some that are running. Batch single envs instead, or use the simulator's own option."
            )
        waiting = _numbers(left_out & ~self._restarted)
        if len(waiting):
            self._reset_rows(waiting, None)

    def _cannot_reset_rows(self) -> NotImplementedError:
        return NotImplementedError(
            f"{type(self.simulator).__name__} cannot restart one env before it ends by itself. "
            "Set time limits and action repeat in the simulator, not with a transform."
        )


def _numbers(mask: Any) -> Any:
    return mask.nonzero()[0] if type(mask) is np.ndarray else mask.nonzero()[:, 0]
