"""Envs whose dynamics are a function of batched tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .columns import Columns, copied, map_leaves, put, take, to_device
from .env import Env
from .specs import EnvSpecs


class TensorEnv(Env):
    """An env made of two functions, `initial` and `transition`, over a dict of tensors.

    The dict holds the entries of the state spec and any hidden ones. This class keeps it, so partial resets,
    the time limit `max_steps` and saving come with it, and a planner can call `transition` on any batch.
    """

    restorable = True

    def __init__(
        self,
        specs: EnvSpecs,
        *,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
        max_steps: int | None = None,
    ) -> None:
        super().__init__(specs, num_envs=num_envs, device=device)
        self.max_steps = max_steps
        self.full_state: Columns = {}
        """The present state of every env, hidden entries included."""
        self._elapsed = torch.zeros(num_envs, dtype=torch.int64, device=self.device)
        self._shown = tuple(specs.state.keys())
        self._returned = (*self._shown, *specs.outcome.keys(), "reward", "terminated")

    def initial(self, count: int) -> Columns:
        """`count` first states, drawn with `self.generator`."""
        raise NotImplementedError

    def transition(self, state: Columns, action: Any) -> Columns:
        """The next state with `reward`, `terminated` and maybe `truncated`. Leaves `state` as it is."""
        raise NotImplementedError

    def _reset(self, rows: Tensor) -> Columns:
        state = self.initial(rows.shape[0])
        self._keep(state, rows)
        if self.max_steps is not None:
            self._elapsed.index_fill_(0, rows, 0)
        return _select(state, self._shown, "initial")

    def _masked_reset(self) -> Callable[[Tensor], Columns] | None:
        plain = not self.numpy and type(self)._reset is TensorEnv._reset
        return self._reset_where if plain and self.device.type != "cpu" else None

    def _reset_where(self, done: Tensor) -> Columns:
        """Draws a first state for every env at every step: that costs a GPU less than a wait."""

        def choose(old: Tensor, new: Tensor) -> Tensor:
            return torch.where(done.view(-1, *[1] * (old.ndim - 1)), new, old)

        self.full_state = map_leaves(choose, self.full_state, self.initial(self.num_envs))
        self._elapsed.masked_fill_(done, 0)
        return _select(self.full_state, self._shown, "initial")

    def _step(self, action: Any, rows: Tensor) -> Columns:
        whole = rows.shape[0] == self.num_envs
        result = self.transition(self.full_state if whole else take(self.full_state, rows), action)
        self._keep(_select(result, self.full_state, "transition"), rows)
        data = _select(result, self._returned, "transition")
        truncated = result.get("truncated")
        if self.max_steps is not None:
            elapsed = self._elapsed.add_(1) if whole else self._elapsed[rows] + 1
            if not whole:
                self._elapsed[rows] = elapsed
            late = elapsed >= self.max_steps
            truncated = late if truncated is None else truncated | late
        data["truncated"] = torch.zeros_like(data["terminated"]) if truncated is None else truncated
        return data

    def _keep(self, state: Columns, rows: Tensor) -> None:
        self.full_state = state if rows.shape[0] == self.num_envs else put(self.full_state, rows, state)

    def _detach(self) -> None:
        self.full_state = map_leaves(Tensor.detach, self.full_state)

    def _save(self) -> Columns:
        return copied({"state": self.full_state, "elapsed": self._elapsed})

    def _load(self, saved: Columns) -> None:
        saved = to_device(copied(saved), self.device)
        self.full_state, self._elapsed = saved["state"], saved["elapsed"]


def _select(data: Columns, keys: Any, method: str) -> Columns:
    try:
        return {key: data[key] for key in keys}
    except KeyError as error:
        raise ValueError(f"{method}() must return {error}, but gave only {sorted(data)}.") from None
