"""Sums over episodes that span rollouts."""

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn


class EpisodeSum(nn.Module):
    """The discounted sum of a quantity from the start of the episode to each step, carried for each env."""

    carried: Tensor

    def __init__(self, num_envs: int, gamma: float = 1.0, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.gamma = gamma
        self.register_buffer("carried", torch.zeros(num_envs, *shape, dtype=torch.float64))

    def forward(self, rollout: TensorDict, quantity: Tensor) -> Tensor:
        return torch.from_numpy(self.on_host(rollout, quantity.numpy(force=True))).to(quantity.device)

    def on_host(self, rollout: TensorDict, terms: np.ndarray) -> np.ndarray:
        """`terms` is `[env, time, *shape]`."""
        env_id = rollout.get("env_id").numpy(force=True)[:, 0]
        starts = rollout.get("is_init").numpy(force=True)
        starts = starts.reshape(starts.shape + (1,) * (terms.ndim - 2))
        carried, sums = self.carried.numpy(force=True), np.empty(terms.shape)
        total = carried[env_id]
        for time in range(terms.shape[1]):
            sums[:, time] = total = terms[:, time] + np.where(starts[:, time], 0.0, self.gamma * total)
        carried[env_id] = total
        if not self.carried.is_cpu:
            self.carried.copy_(torch.from_numpy(carried))
        return sums
