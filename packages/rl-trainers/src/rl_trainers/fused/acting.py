"""The acting of the on-policy algorithms and the soft actor-critics."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rl_specs import Bounded, Categorical, Spec, Unbounded

from ..networks.policy import Policy
from .dense import Array, Dense, view
from .heads import Choice, Gaussian, Squashed, is_simple, is_squashed


def fuse_acting(algorithm: Any) -> None:
    policy: Any = getattr(algorithm, "behaviour", None)
    fits = {"scored": is_simple, "sample": is_squashed}.get(policy._draw) if type(policy) is Policy else None
    if fits is not None and fits(policy.actor, policy.actions):
        algorithm.behaviour = FusedPolicy(policy, algorithm.task.observation_spec, algorithm.task.action_spec)


class FusedPolicy(Policy):
    """Takes over while it samples without gradients. Structured observations and actions go through torch."""

    actor: Any

    def __init__(self, policy: Policy, observation: Spec, action: Any) -> None:
        super().__init__(policy.trunk, policy.actor, policy.actions, policy._draw)
        encoder: Any = self.trunk.encoders[0]
        vector = _is_vector(observation) and encoder.body is None and not self.trunk.state_size
        # In a tuple, since a module's attributes are slow to read and would join the state dict.
        self._parts = Dense(self.actor.network), self.actions, vector, vector and encoder.parts[0].moments
        self._is_index = type(action) is Categorical and action.shape == () and action.dtype == torch.int64
        self._bounds = None
        if _is_vector(action) and action.dtype == torch.float32:
            self._bounds = [view(getattr(self.actions, name)) for name in ("centre", "radius", "low", "high")]

    def forward(self, state: TensorDict) -> TensorDict:
        if not self.training or torch.is_grad_enabled():
            return super().forward(state)
        dense, actions, vector, moments = self._parts
        # A fault in the data is named when the rollout is whole, as it is with torch.
        with np.errstate(all="ignore"):
            features = (
                _standardised(state.get("observation"), moments) if vector else view(self.trunk.act(state))
            )
            output = dense.forward(features.T)
            if self._draw == "sample":
                sample, written = Squashed(output).action.T, {}
            else:
                head = self._head(output, state)
                sample = head.sample()
                written = {"draw": sample, "log_prob": head.log_prob(sample)}
            action = torch.from_numpy(sample)
            if self._bounds:
                centre, radius, low, high = self._bounds
                action = torch.from_numpy(np.minimum(np.maximum(centre + sample * radius, low), high))
            elif not self._is_index:
                action = actions.to_env(action)
        # `set` would check each shape, which costs as much as the network.
        for key, value in written.items():
            state._set_str(key, torch.from_numpy(value), inplace=False, validated=True)
        return state._set_str("action", action, inplace=False, validated=True)

    def _head(self, output: Array, state: TensorDict) -> Choice | Gaussian:
        actions = self._parts[1]
        if not actions.counts:
            return Gaussian(output, view(self.actor.log_std))
        legal = actions.legal(state.get("action_mask", None))
        return Choice(output, None if legal is None else legal.numpy().T)


def _is_vector(spec: Spec) -> bool:
    return isinstance(spec, Bounded | Unbounded) and len(spec.shape) == 1 and spec.dtype != torch.bfloat16


def _standardised(observation: Tensor, moments: Any) -> Array:
    x = observation.numpy().astype(np.float32, copy=False)
    if moments is None:
        return x
    x = (x - moments.centre.numpy()) * moments.scale.numpy()
    return np.minimum(np.maximum(x, -moments.clip), moments.clip)
