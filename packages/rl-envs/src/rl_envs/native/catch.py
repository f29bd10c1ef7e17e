"""Catch, the smallest game that has to be learned from pixels."""

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_specs import Bounded, Categorical, Composite

from ..columns import Columns
from ..specs import EnvSpecs
from ..tensor_env import TensorEnv


class Catch(TensorEnv):
    """A ball falls down a board of `size` by `size` cells. The paddle goes left (0), stays (1) or right (2).

    Catching the ball earns 1 and missing it -1. A cell is `scale` pixels wide.
    """

    capturable = True

    optimal_return = 1.0

    def __init__(
        self, *, size: int = 6, scale: int = 2, num_envs: int = 1, device: torch.device | str = "cpu"
    ) -> None:
        if size < 3 or scale < 1:
            raise ValueError(
                f"Catch needs a size of at least 3 and a scale of at least 1, not {size}, {scale}."
            )
        screen = Bounded(0, 255, (size * scale, size * scale, 1), torch.uint8)
        super().__init__(
            EnvSpecs(Composite(observation=screen), Categorical(3)), num_envs=num_envs, device=device
        )
        self._size = size
        cell = torch.arange(size * scale, device=self.device) // scale
        self._cells = (cell[:, None] * size + cell)[..., None]

    def expert(self, state: TensorDictBase) -> TensorDictBase:
        """A policy that earns `optimal_return` in this env, by looking at its hidden state."""
        return state.set(
            "action", (self.full_state["ball"] % self._size - self.full_state["paddle"]).sign() + 1
        )

    def initial(self, count: int) -> Columns:
        ball = torch.randint(self._size, (count,), generator=self.generator, device=self.device)
        return self._state_of(ball, torch.full_like(ball, self._size // 2))

    def transition(self, state: Columns, action: Tensor) -> Columns:
        ball, paddle = state["ball"] + self._size, (state["paddle"] + action - 1).clamp(0, self._size - 1)
        landed = ball >= self._size * (self._size - 1)
        reward = torch.where(landed, torch.where(ball % self._size == paddle, 1.0, -1.0), 0.0)
        return {**self._state_of(ball, paddle), "reward": reward, "terminated": landed}

    def _state_of(self, ball: Tensor, paddle: Tensor) -> Columns:
        """`ball` is the number of a cell, counted row by row, and `paddle` a column."""
        under = paddle + self._size * (self._size - 1)
        lit = (self._cells == ball[:, None, None, None]) | (self._cells == under[:, None, None, None])
        return {"observation": lit.byte() * 255, "ball": ball, "paddle": paddle}

    def _render(self, rows: list[int]) -> list[np.ndarray]:
        return list(self.full_state["observation"][rows].expand(-1, -1, -1, 3).numpy(force=True))
