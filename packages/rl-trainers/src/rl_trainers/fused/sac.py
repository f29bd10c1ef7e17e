"""SAC's gradient step for continuous actions, with the gradient of `SACLoss` written out by hand."""

import math
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rl_objectives.losses import LossOutput, SACLoss

from ..algorithms.sac import SAC
from ..networks.heads import ActionCritic
from .dense import Array, Gradients, is_plain, view
from .heads import Squashed, is_squashed
from .wide import fastest_dense


def fuse_sac(sac: Any) -> None:
    if not isinstance(sac, SAC) or type(sac).learn is not SAC.learn or type(sac.loss) is not SACLoss:
        return
    actor, critic = sac.loss.actor, sac.loss.critic
    if not is_squashed(actor, sac.actions) or type(critic) is not ActionCritic:
        return
    plain = is_plain(critic.network) and critic.network.ensemble
    only_heads = sac.critic_optimizer.parameters and not any(True for _ in sac.trunk.parameters())
    if plain and only_heads and sac.critic_optimizer._takes_gradients:
        sac.learn = _Step(sac)  # type: ignore[method-assign]


class _Step:
    def __init__(self, sac: Any) -> None:
        self._sac, self._loss = sac, sac.loss
        self._actor, self._critic = (
            fastest_dense(sac.loss.actor.network),
            fastest_dense(sac.loss.critic.network),
        )
        self._target = fastest_dense(sac.loss.target_critic.module.network)
        self._by_actor, self._by_critic = Gradients(sac.actor_optimizer), Gradients(sac.critic_optimizer)

    def __call__(self, inputs: TensorDict) -> tuple[LossOutput, Any]:
        if "mask" in inputs or inputs.ndim != 1:
            return SAC.learn(self._sac, inputs)
        batch = {key: view(value).T for key, value in inputs.to_dict().items()}
        share = batch.get("weight", np.float32(1)) / np.float32(len(inputs))
        with np.errstate(all="ignore"):
            priority, metrics = self._fit_critics(batch, share)
            if self._sac.updates % self._sac.config.policy_delay == 0:
                metrics |= self._improve_actor(batch["actor_features"], share)
        return LossOutput(torch.tensor(metrics["critic_loss"]), {}, torch.from_numpy(priority)), metrics

    def _fit_critics(self, batch: dict[str, Array], share: Any) -> tuple[Array, dict[str, float]]:
        draw = Squashed(self._actor.forward(batch["next_actor_features"]))
        action, entropy = draw.action, draw.entropy()
        following = self._target.forward(np.concatenate((batch["next_critic_features"], action)))[:, 0]
        worth = following.min(0) + math.exp(self._loss.log_alpha.item()) * entropy
        reward, discount = batch["reward"], batch.get("discount", self._loss.gamma)
        ended = discount == 0 if "discount" in batch else batch["terminated"]
        values = self._critic.forward(np.concatenate((batch["critic_features"], batch["action"])))
        error = values - np.where(ended, reward, reward + discount * worth)
        weighted = error * (share / len(error))
        metrics = {"critic_loss": float((weighted * error).sum()), "q": float(values[0].mean())}
        self._critic.backward(2 * weighted, self._by_critic)
        return np.abs(error[:, 0]).mean(0), metrics | {"grad_norm": self._by_critic.step()}

    def _improve_actor(self, features: Array, share: Any) -> dict[str, float]:
        loss, log_alpha = self._loss, self._loss.log_alpha.item()
        alpha = math.exp(log_alpha)
        draw = Squashed(self._actor.forward(features))
        action, entropy = draw.action, draw.entropy()
        values = self._critic.forward(np.concatenate((features, action)))
        lowest = np.arange(len(values)).reshape(-1, 1, 1) == values.argmin(0)
        by_action = self._critic.backward(lowest * -share, None)[:, len(features) :].sum(0)
        by_loc = by_action * (1 - action * action) + 2 * alpha * share * action
        self._actor.backward(
            np.concatenate((by_loc, (by_loc * draw.offset - alpha * share) * draw.free)), self._by_actor
        )
        total = -float((share * (values.min(0) + alpha * entropy)).sum())
        if loss.learn_alpha:
            goal = -len(action) if loss.target_entropy is None else loss.target_entropy
            surplus = float((share * (entropy - goal)).sum())
            self._by_actor.of[loss.log_alpha][...] = surplus
            total += log_alpha * surplus
        metrics = {"actor_loss": total, "entropy": float(entropy.mean()), "alpha": alpha}
        return metrics | {"actor_grad_norm": self._by_actor.step()}
