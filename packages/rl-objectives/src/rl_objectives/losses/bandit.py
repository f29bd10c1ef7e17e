"""The loss of a contextual bandit."""

from typing import Any

from tensordict import TensorDictBase
from torch import nn

from .base import Loss, LossOutput
from .steps import Steps


class BanditLoss(Loss):
    """Regresses `network(observation)`, one reward for each action, on the reward of the action taken."""

    def __init__(self, network: nn.Module, **options: Any) -> None:
        super().__init__(**options)
        self.network = network

    def forward(self, batch: TensorDictBase) -> LossOutput:
        steps = Steps(batch, self.keys)
        rewards = self.network(steps.observation())
        if rewards.shape[:-1] != steps.shape:
            needed = ", ".join([*map(str, steps.shape), "actions"])
            raise ValueError(f"The network's output has shape {list(rewards.shape)}, but needs [{needed}].")
        taken = rewards.gather(-1, steps.chosen(rewards.shape[-1]).unsqueeze(-1)).squeeze(-1)
        error = taken - steps.scalar(self.keys.reward)
        return self._output(steps, "reward_loss", error.square(), error.abs())
