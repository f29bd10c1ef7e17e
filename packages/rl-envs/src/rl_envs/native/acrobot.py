"""Acrobot, with the dynamics, limits and start distribution of Gymnasium's.

As there, the hidden state `physics` is float64 and the observation is float32.
"""

import math

import torch
from torch import Tensor

from rl_specs import Bounded, Categorical, Composite

from ..columns import Columns
from ..specs import EnvSpecs
from ..tensor_env import TensorEnv

GRAVITY, TICK = 9.8, 0.2
MAX_SPINS = (4 * math.pi, 9 * math.pi)


def _rates(physics: Tensor, torque: Tensor) -> Tensor:
    """The time derivative of `physics` `[4, env]`: the angles of shoulder and elbow, and their spins.

    Each link has a length, mass and moment of inertia of 1, and its centre of mass in the middle.
    """
    shoulder, elbow, shoulder_spin, elbow_spin = physics.unbind()
    bend, swing = elbow.cos(), 0.5 * elbow.sin()
    lower_weight = 0.5 * GRAVITY * (shoulder + elbow).sin()
    weight = 1.5 * GRAVITY * shoulder.sin() + lower_weight
    on_shoulder = swing * elbow_spin * (elbow_spin + 2 * shoulder_spin) - weight
    on_elbow = torque - swing * shoulder_spin.square() - lower_weight
    # The mass matrix is [[inertia, coupling], [coupling, 1.25]].
    inertia, coupling = 3.5 + bend, 1.25 + 0.5 * bend
    elbow_rate = (inertia * on_elbow - coupling * on_shoulder) / (1.25 * inertia - coupling.square())
    shoulder_rate = (on_shoulder - coupling * elbow_rate) / inertia
    return torch.stack([shoulder_spin, elbow_spin, shoulder_rate, elbow_rate])


def _advanced(physics: Tensor, torque: Tensor) -> Tensor:
    """One step of the classical Runge-Kutta method."""
    k1 = _rates(physics, torque)
    k2 = _rates(physics + TICK / 2 * k1, torque)
    k3 = _rates(physics + TICK / 2 * k2, torque)
    k4 = _rates(physics + TICK * k3, torque)
    return physics + TICK / 6 * (k1 + 2 * (k2 + k3) + k4)


class Acrobot(TensorEnv):
    """Swing the tip of a double pendulum above the bar, with a motor at the elbow only (Sutton, 1996)."""

    capturable = True

    def __init__(
        self,
        *,
        max_steps: int | None = 500,
        dtype: torch.dtype = torch.float64,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
    ) -> None:
        high = torch.tensor([1.0, 1.0, 1.0, 1.0, *MAX_SPINS])
        specs = EnvSpecs(Composite(observation=Bounded(-high, high)), Categorical(3))
        super().__init__(specs, num_envs=num_envs, device=device, max_steps=max_steps)
        self._torques = torch.tensor([-1.0, 0.0, 1.0], dtype=dtype, device=self.device)

    def initial(self, count: int) -> Columns:
        physics = self._torques.new_empty(count, 4).uniform_(-0.1, 0.1, generator=self.generator)
        return _state_of(*physics.unbind(1))

    def transition(self, state: Columns, action: Tensor) -> Columns:
        physics = _advanced(state["physics"].T, self._torques.index_select(0, action))
        shoulder, elbow = ((physics[:2] + math.pi) % math.tau - math.pi).unbind()
        spins = [spin.clamp(-most, most) for spin, most in zip(physics[2:].unbind(), MAX_SPINS, strict=True)]
        above = shoulder.cos() + (shoulder + elbow).cos() < -1
        return {**_state_of(shoulder, elbow, *spins), "reward": above.float() - 1, "terminated": above}


def _state_of(shoulder: Tensor, elbow: Tensor, *spins: Tensor) -> Columns:
    observation = torch.stack([shoulder.cos(), shoulder.sin(), elbow.cos(), elbow.sin(), *spins], 1)
    return {"physics": torch.stack([shoulder, elbow, *spins], 1), "observation": observation.float()}
