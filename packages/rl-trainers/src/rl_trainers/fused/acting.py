"""The acting of the on-policy algorithms."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from ..networks.policy import Policy
from .dense import Dense, view
from .heads import Choice, Gaussian, is_simple


def fuse_acting(algorithm: Any) -> None:
    policy: Any = getattr(algorithm, "behaviour", None)
    if type(policy) is Policy and policy._draw == "scored" and is_simple(policy.actor, policy.actions):
        algorithm.behaviour = FusedPolicy(policy)


class FusedPolicy(Policy):
    """Takes over while it samples without gradients."""

    actor: Any

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy.trunk, policy.actor, policy.actions, "scored")
        self._dense = Dense(self.actor.network)

    def forward(self, state: TensorDict) -> TensorDict:
        if not self.training or torch.is_grad_enabled():
            return super().forward(state)
        actions = self.actions
        # A fault in the data is named when the rollout is whole, as it is with torch.
        with np.errstate(all="ignore"):
            output = self._dense.forward(self.trunk.act(state).numpy().T)
            head: Choice | Gaussian
            if actions.counts:
                legal = actions.legal(state.get("action_mask", None))
                head = Choice(output, None if legal is None else legal.numpy().T)
            else:
                head = Gaussian(output, view(self.actor.log_std))
            sample = head.sample()
            draw, log_prob = torch.from_numpy(sample), torch.from_numpy(head.log_prob(sample))
        for key, value in (("draw", draw), ("log_prob", log_prob), ("action", actions.to_env(draw))):
            # `set` would check each shape, which costs as much as the network.
            state._set_str(key, value, inplace=False, validated=True)
        return state
