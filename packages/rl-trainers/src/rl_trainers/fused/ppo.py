"""PPO's epochs over one rollout, with the gradient of `PPOLoss` written out by hand."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rl_objectives.functional import gae
from rl_objectives.losses import PPOLoss

from ..algorithms.ppo import PPO
from .dense import Array, Dense, Gradients, is_plain, view
from .heads import Choice, Gaussian, is_simple

_MAX_LOG_RATIO = 20.0
_ROWS_IN_CACHE = 1024
_REPLACED = ("learn", "step", "with_features", "with_next_features", "with_advantage")


def fuse_ppo(ppo: Any) -> None:
    if not isinstance(ppo, PPO) or any(
        getattr(type(ppo), name) is not getattr(PPO, name) for name in _REPLACED
    ):
        return
    loss = ppo.loss
    if type(loss) is not PPOLoss or loss.kl_target is not None or loss.value_clip is not None:
        return
    simple = is_simple(loss.actor, ppo.actions) and is_plain(loss.critic) and loss.normalize_advantage
    only_heads = set(ppo.optimizer.parameters) == set(loss.parameters()) and not ppo.trunk.state_size
    if simple and only_heads and ppo.optimizer._takes_gradients:
        ppo.learn = partial(_learn, ppo, _Update(ppo))  # type: ignore[method-assign,assignment]


def _learn(ppo: PPO, update: "_Update", rollout: TensorDict) -> Iterator[dict[str, float]]:
    if "mask" in rollout:
        yield from PPO.learn(ppo, rollout)  # type: ignore[misc]
        return
    with torch.no_grad(), np.errstate(all="ignore"):
        columns = _columns(ppo, rollout)
    size = rollout.numel()
    for _ in range(ppo.config.epochs):
        for chosen in map(view, ppo.minibatches(size, size)):
            with np.errstate(all="ignore"):
                metrics = update(*[column.take(chosen, 0) for column in columns])
            yield metrics


def _columns(ppo: PPO, rollout: TensorDict) -> list[Array]:
    """The arguments of an update, for all steps. Each state's value is computed once."""
    outcome, size = rollout.get("next"), rollout.numel()
    features = ppo.trunk(rollout)[0].numpy().reshape(size, -1)
    critic = Dense(ppo.loss.critic)
    parts = np.array_split(features, -(-size // _ROWS_IN_CACHE))
    value = np.concatenate([critic.forward(part.T)[0].copy() for part in parts]).reshape(rollout.shape)
    # The next step's value serves, except where the episode or the rollout ends.
    ends, following = outcome.get("done").numpy().copy(), np.roll(value, -1, 1)
    ends[:, -1] = True
    last = ppo.trunk.encoders[0](outcome.get("observation")[torch.from_numpy(ends)])
    following[ends] = critic.forward(last.numpy().T)[0]
    advantage, target = gae(
        rollout.get("reward"),
        torch.from_numpy(value),
        torch.from_numpy(following),
        outcome.get("terminated"),
        outcome.get("truncated"),
        ppo.config.gamma,
        ppo.config.gae_lambda,
    )
    columns = [rollout.get("draw"), rollout.get("log_prob"), advantage, target, rollout.get("legal", None)]
    return [features, *(each.numpy().reshape(size, *each.shape[2:]) for each in columns if each is not None)]


class _Update:
    def __init__(self, ppo: Any) -> None:
        self._loss, self._gradients = ppo.loss, Gradients(ppo.optimizer)
        self._actor, self._critic = Dense(ppo.loss.actor.network), Dense(ppo.loss.critic)
        self._log_std = ppo.loss.actor.log_std if ppo.actions.reals else None

    def __call__(
        self,
        features: Array,
        action: Array,
        old_log_prob: Array,
        advantage: Array,
        target: Array,
        legal: Array | None = None,
    ) -> dict[str, float]:
        loss, rows = self._loss, len(features)
        error = self._critic.forward(features.T) - target
        self._critic.backward(error * (2 * loss.value_coef / rows), self._gradients)

        output = self._actor.forward(features.T)
        head: Choice | Gaussian
        if self._log_std is None:
            head = Choice(output, None if legal is None else legal.T)
        else:
            head = Gaussian(output, view(self._log_std))
        moved = head.log_prob(action) - old_log_prob
        capped = np.minimum(moved, _MAX_LOG_RATIO)
        ratio, change = np.exp(capped), np.expm1(capped)
        cost = advantage.sum() / rows - advantage
        cost /= math.sqrt(cost @ cost / max(rows - 1, 1)) + 1e-8
        free, held = cost * ratio, cost * np.minimum(np.maximum(ratio, 1 - loss.clip), 1 + loss.clip)
        by_log_prob = free * ((held <= free) & (moved == capped)) / rows
        entropy, slope, by_log_std = head.slopes(by_log_prob, -loss.entropy_coef)
        self._actor.backward(slope, self._gradients)
        if self._log_std is not None:
            self._gradients.of[self._log_std][:] = by_log_std
        return {
            "critic_loss": loss.value_coef * float(error[0] @ error[0]) / rows,
            "actor_loss": float(np.maximum(free, held).sum()) / rows - loss.entropy_coef * entropy,
            "entropy": entropy,
            "kl": float((change - capped).sum()) / rows,
            "clip_fraction": int(np.count_nonzero(np.abs(change) > loss.clip)) / rows,
            "grad_norm": self._gradients.step(),
        }
