"""Sums over episodes that span rollouts."""

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn


class EpisodeSum(nn.Module):
    """The discounted sum of a quantity from the start of the episode to each step, carried for each env."""

    carried: Tensor

    def __init__(self, num_envs: int, gamma: float = 1.0) -> None:
        super().__init__()
        self.gamma = gamma
        self.register_buffer("carried", torch.zeros(num_envs, dtype=torch.float64))

    def forward(self, rollout: TensorDict, quantity: Tensor) -> Tensor:
        env_id = rollout.get("env_id")[:, 0]
        total = self.carried[env_id].numpy(force=True)
        terms, starts = quantity.numpy(force=True), rollout.get("is_init").numpy(force=True)
        sums = np.empty(terms.shape)
        for time in range(terms.shape[1]):
            sums[:, time] = total = terms[:, time] + np.where(starts[:, time], 0.0, self.gamma * total)
        result = torch.from_numpy(sums).to(quantity.device)
        self.carried[env_id] = result[:, -1]
        return result
