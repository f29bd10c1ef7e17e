"""CartPole, with the dynamics, limits and start distribution of Gymnasium's.

As there, the hidden state `physics` is float64 and the observation is float32.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_specs import Bounded, Categorical, Composite

from ..columns import Columns
from ..specs import EnvSpecs
from ..tensor_env import TensorEnv

GRAVITY, PUSH, TICK = 9.8, 10.0, 0.02
POLE_MASS, TOTAL_MASS, HALF_LENGTH = 0.1, 1.1, 0.5
TRACK_LIMIT, ANGLE_LIMIT = 2.4, math.radians(12)
_LEVER = POLE_MASS * HALF_LENGTH / TOTAL_MASS


def _accelerations(spin: Any, sin: Any, cos: Any, push: Any) -> tuple[Any, Any]:
    """Of the cart and of the pole, as tensors or as arrays."""
    drive = push + _LEVER * spin * spin * sin
    leaning = _LEVER * cos
    spin_rate = (GRAVITY * sin - cos * drive) / (4 / 3 * HALF_LENGTH - leaning * cos)
    return drive - leaning * spin_rate, spin_rate


def _has_fallen(physics: Any) -> Any:
    return (abs(physics[0]) > TRACK_LIMIT) | (abs(physics[2]) > ANGLE_LIMIT)


class CartPole(TensorEnv):
    """Balance a pole on a cart (Barto, Sutton and Anderson, 1983). `dtype` is that of the physics."""

    capturable = True

    def __init__(
        self,
        *,
        max_steps: int | None = 500,
        dtype: torch.dtype = torch.float64,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
    ) -> None:
        high = torch.tensor([2 * TRACK_LIMIT, math.inf, 2 * ANGLE_LIMIT, math.inf])
        specs = EnvSpecs(Composite(observation=Bounded(-high, high)), Categorical(2))
        super().__init__(specs, num_envs=num_envs, device=device, max_steps=max_steps)
        self._pushes = torch.tensor([-PUSH / TOTAL_MASS, PUSH / TOTAL_MASS], dtype=dtype, device=self.device)

    def initial(self, count: int) -> Columns:
        physics = self._first_physics(count)
        return {"physics": physics, "observation": physics.float()}

    def transition(self, state: Columns, action: Tensor) -> Columns:
        _, speed, angle, spin = physics = state["physics"].T
        speed_rate, spin_rate = _accelerations(
            spin, angle.sin(), angle.cos(), self._pushes.index_select(0, action)
        )
        physics = physics + TICK * torch.stack([speed, speed_rate, spin, spin_rate])
        fallen = _has_fallen(physics)
        observation = physics.T.float().contiguous()
        reward = observation.new_ones(len(observation))
        return {"physics": physics.T, "observation": observation, "reward": reward, "terminated": fallen}

    def _first_physics(self, count: int) -> Tensor:
        return self._pushes.new_empty(count, 4).uniform_(-0.05, 0.05, generator=self.generator)


class HostCartPole(CartPole):
    """CartPole stepped through NumPy, whose cost per call on a CPU is a fraction of torch's."""

    capturable = True
    numpy = True
    _starts: np.ndarray

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._push_array = self._pushes.numpy()
        self._starts: np.ndarray = np.empty((0, 4), self._push_array.dtype)

    @property
    def _elapsed(self) -> Tensor:
        return torch.from_numpy(self._steps)

    @_elapsed.setter
    def _elapsed(self, elapsed: Tensor) -> None:
        self._steps = elapsed.numpy()

    @property
    def full_state(self) -> Columns:
        physics = torch.from_numpy(self._physics.T.copy())
        return {"physics": physics, "observation": physics.float()}

    @full_state.setter
    def full_state(self, state: Columns) -> None:
        self._physics = state["physics"].numpy().T.copy() if state else np.zeros((4, 0))

    def _reset(self, rows: Any) -> Columns:
        count = len(rows)
        # One call of torch costs as much as a quarter of a step, so starts are drawn ahead.
        if len(self._starts) < count:
            self._starts = np.concatenate([self._starts, self._first_physics(self.num_envs).numpy()])
        physics, self._starts = self._starts[:count], self._starts[count:]
        if count == self.num_envs:
            self._physics = physics.T.copy()
        else:
            self._physics[:, rows] = physics.T
        self._steps[rows] = 0
        return {"observation": physics.astype(np.float32)}

    def _seed(self, seeds: list[int]) -> None:
        self._starts = self._starts[:0]

    def _save(self) -> Columns:
        return super()._save() | {"starts": torch.tensor(self._starts)}

    def _load(self, saved: Columns) -> None:
        super()._load(saved)
        self._starts = saved["starts"].numpy().copy() if "starts" in saved else self._starts[:0]

    def _step(self, action: Any, rows: Any) -> Columns:
        if np.count_nonzero(action >> 1):
            raise ValueError(f"CartPole's actions are 0 and 1, not {action[action >> 1 != 0][0]}.")
        count, elapsed = len(rows), self._steps
        whole = count == self.num_envs
        physics, steps = (self._physics, elapsed) if whole else (self._physics[:, rows], elapsed[rows])
        place, speed, angle, spin = physics[0], physics[1], physics[2], physics[3]
        sin = np.sin(angle)
        # Within an episode the pole is near upright, where this equals the cosine at a third of its cost.
        cos = np.sqrt(1.0 - sin * sin)
        speed_rate, spin_rate = _accelerations(spin, sin, cos, self._push_array.take(action))
        observation, reward = np.empty((count, 4), np.float32), np.empty(count, np.float32)
        # Place and angle come first: they move at the rates from before this step.
        moves = (0, place, speed), (2, angle, spin), (1, speed, speed_rate), (3, spin, spin_rate)
        for column, value, rate in moves:
            value += TICK * rate
            observation[:, column] = value
        steps += 1
        reward.fill(1)
        if not whole:
            self._physics[:, rows], elapsed[rows] = physics, steps
        late = steps >= self.max_steps if self.max_steps else np.zeros(count, bool)
        return {
            "observation": observation,
            "reward": reward,
            "terminated": _has_fallen(physics),
            "truncated": late,
        }


def cartpole(*, device: torch.device | str = "cpu", **options: Any) -> CartPole:
    """The faster of the two for a device."""
    return (HostCartPole if torch.device(device).type == "cpu" else CartPole)(device=device, **options)
