"""Sums over episodes that span rollouts."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_objectives.functional import reverse_scan


class EpisodeSum(nn.Module):
    """The discounted sum of a quantity from the start of the episode to each step, carried for each env."""

    carried: Tensor

    def __init__(self, num_envs: int, gamma: float = 1.0, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.gamma = gamma
        self.register_buffer("carried", torch.zeros(num_envs, *shape, dtype=torch.float64))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """With another number of envs, all episodes are new."""
        if (key := f"{prefix}carried") in state and len(state[key]) != len(self.carried):
            state[key] = torch.zeros_like(self.carried)
        super()._load_from_state_dict(state, prefix, *others)

    def forward(self, rollout: TensorDict, quantity: Tensor) -> Tensor:
        env_id, terms = rollout.get("env_id")[:, 0], quantity.double().movedim(1, -1)
        starts = rollout.get("is_init").reshape(len(terms), *[1] * (terms.ndim - 2), -1)
        decay = ((~starts).double() * self.gamma).expand_as(terms)
        first = terms[..., :1] + decay[..., :1] * self.carried[env_id].unsqueeze(-1)
        sums = reverse_scan(torch.cat((first, terms[..., 1:]), -1).flip(-1), decay.flip(-1)).flip(-1)
        self.carried[env_id] = sums[..., -1]
        return sums.movedim(-1, 1)
