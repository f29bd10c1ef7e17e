"""A reward network that knows how unsure it is of each action."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_objectives.nn import MLP, Categorical, Distribution


class Confidence(nn.Module):
    """As an actor, its mode is the action with the best reward plus, in training mode, a bonus.

    The uncertainty comes from the gradient with respect to the last layer. That is the last hidden layer in
    the action's own block, so each action has a small matrix of its own, which is inverted exactly.
    """

    gram: Tensor
    covariance: Tensor

    def __init__(
        self, body: MLP, actions: int, rule: Literal["bound", "sample"], exploration: float, prior: float
    ) -> None:
        super().__init__()
        self.network = nn.Sequential(body, nn.Linear(body.out_features, actions))
        self.rule, self.exploration = rule, exploration
        identity = torch.eye(body.out_features + 1).repeat(actions, 1, 1)
        self.register_buffer("gram", identity.double() * prior)
        self.register_buffer("covariance", identity / prior)

    def forward(self, features: Tensor) -> Distribution:
        hidden = self.network[0](features)
        rewards = self.network[1](hidden)
        if not (self.training and self.exploration):
            return Categorical(rewards)
        gradient = F.pad(hidden, (0, 1), value=1.0)
        deviation = (gradient @ self.covariance * gradient).sum(-1).T.clamp(min=0).sqrt()
        if self.rule == "sample":
            deviation = deviation * torch.randn_like(deviation)
        return Categorical(rewards + self.exploration * deviation)

    @torch.no_grad()
    def observe(self, features: Tensor, action: Tensor) -> None:
        """Counts `[step]` actions as tried in these contexts."""
        gradients = F.pad(self.network[0](features), (0, 1), value=1.0).double()
        for tried in action.unique().tolist():
            rows = gradients[action == tried]
            self.gram[tried].addmm_(rows.T, rows)
            self.covariance[tried] = torch.linalg.inv(self.gram[tried])
