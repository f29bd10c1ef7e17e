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
        algorithm.behaviour = FusedPolicy(policy.trunk, policy.actor, policy.actions, "scored")


class FusedPolicy(Policy):
    """Takes over while it samples without gradients. A copy of it views its own parameters."""

    actor: Any
    _views: tuple[Dense, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_views": None}

    def forward(self, state: TensorDict) -> TensorDict:
        if not self.training or torch.is_grad_enabled():
            return super().forward(state)
        dense, log_std = self._viewed()
        actions = self.actions
        # A fault in the data is named when the rollout is whole, as it is with torch.
        with np.errstate(all="ignore"):
            output = dense.forward(self.trunk.act(state).numpy().T)[-1]
            head: Choice | Gaussian
            if log_std is None:
                legal = actions.legal(state.get("action_mask", None))
                head = Choice(output, None if legal is None else legal.numpy().T)
            else:
                head = Gaussian(output, log_std)
            sample = head.sample()
            draw, log_prob = torch.from_numpy(sample), torch.from_numpy(head.log_prob(sample))
        for key, value in (("draw", draw), ("log_prob", log_prob), ("action", actions.to_env(draw))):
            # `set` would check each shape, which costs as much as the network.
            state._set_str(key, value, inplace=False, validated=True)
        return state

    def _viewed(self) -> tuple[Dense, Any]:
        if self._views is None:
            log_std = view(self.actor.log_std) if self.actions.reals else None
            self._views = Dense(self.actor.network), log_std
        return self._views

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        self._views = None
        return super()._apply(*arguments, **options)
