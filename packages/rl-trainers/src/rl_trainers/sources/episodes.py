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
        if quantity.is_cpu or self.carried.is_cpu:
            return torch.from_numpy(self.on_host(rollout, quantity.numpy(force=True))).to(quantity.device)
        env_id, starts = rollout.get("env_id")[:, 0], rollout.get("is_init")
        starts = starts.reshape(starts.shape + (1,) * (quantity.ndim - 2))
        total, sums = self.carried[env_id], []
        for term, start in zip(quantity.double().unbind(1), starts.unbind(1), strict=True):
            sums.append(total := torch.where(start, term, term.add(total, alpha=self.gamma)))
        self.carried[env_id] = total
        return torch.stack(sums, 1)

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
