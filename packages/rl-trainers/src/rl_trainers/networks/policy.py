"""A trunk and an actor as the module that acts in an env."""

from typing import Literal

from tensordict import TensorDict
from torch import nn

from rl_objectives.nn import masked

from .actions import Actions
from .trunk import Trunk


class Policy(nn.Module):
    """Writes a legal `action`. In eval mode that is the actor's mode; in training mode `sampling` decides.

    With "scored", the sample is also written as it was before clipping (`draw`), with its `log_prob`.
    """

    def __init__(
        self, trunk: Trunk, actor: nn.Module, actions: Actions, sampling: Literal["mode", "sample", "scored"]
    ) -> None:
        super().__init__()
        self.trunk, self.actor, self.actions, self._sampling = trunk, actor, actions, sampling

    def forward(self, state: TensorDict) -> TensorDict:
        legal = self.actions.legal(state.get("action_mask", None))
        distribution = masked(self.actor(self.trunk.act(state)), legal)
        sampling = self._sampling if self.training else "mode"
        action = distribution.mode if sampling == "mode" else distribution.sample()
        if sampling == "scored":
            state.set("draw", action).set("log_prob", distribution.log_prob(action))
        return state.set("action", self.actions.to_env(action))
