"""Trains a few more rounds in memory, to see the data as an on-policy loss first sees each rollout."""

import dataclasses
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_objectives.losses import ImpalaLoss, PPOLoss
from rl_objectives.nn import masked

from ..algorithms.online.on_policy import KEYS, OnPolicy
from ..errors import NotFinite
from .findings import Finding

CLIP = 0.2


@dataclass
class Rehearsal:
    rounds: list[list[Tensor]] = field(default_factory=list)
    """For each rollout and loss, how far the probability ratios are from 1 at the first gradient step."""
    largest_value: float = 0.0
    """By size, of the checkpoint's critics."""
    acting_is_frozen: bool = False


def rehearse(agent: Any, checkpoint: Path | None) -> Rehearsal | None:
    """None unless the algorithm is on-policy. It leaves `agent` changed."""
    members: list[Any] = [module for module in agent.modules() if isinstance(module, OnPolicy)]
    if not members:
        return None
    config, rehearsal = agent.config, Rehearsal()
    agent.config = dataclasses.replace(config, backend="process")
    for member in members:
        member.learn = partial(_look_and_learn, rehearsal, member, member.learn)
    acting, learning = (_weights(module) for module in (agent.behaviour, agent.actor_policy))
    with closing(agent.source()) as source:
        if checkpoint is not None:
            source.load(checkpoint)
        try:
            for _ in range(min(2 * config.workers + 4, 16) if _lags(agent) else 2):
                for batch in source.advance():
                    rehearsal.rounds.append([])
                    for _ in agent.update(batch):
                        agent.updates += 1
        except NotFinite:
            rehearsal.largest_value = torch.inf
    rehearsal.rounds = list(filter(None, rehearsal.rounds))
    learned = not torch.equal(learning, _weights(agent.actor_policy))
    rehearsal.acting_is_frozen = learned and torch.equal(acting, _weights(agent.behaviour))
    return rehearsal


def _look_and_learn(rehearsal: Rehearsal, member: Any, learn: Callable[..., Any], rollout: TensorDict) -> Any:
    valid = rollout.get("mask", torch.ones(rollout.shape, dtype=torch.bool))
    if valid.any():
        with torch.no_grad():
            steps, loss = member.with_features(rollout.copy()), member.loss
            distribution = masked(loss.actor(steps[KEYS.observation]), steps.get(KEYS.action_mask, None))
            log_ratio = distribution.log_prob(steps[KEYS.action]) - steps[KEYS.log_prob]
            value = loss.critic(steps[KEYS.critic_observation])[valid].abs().nan_to_num(torch.inf)
        rehearsal.rounds[-1].append(log_ratio[valid].expm1().abs().nan_to_num(torch.inf))
        if len(rehearsal.rounds) == 1:
            rehearsal.largest_value = max(rehearsal.largest_value, float(value.max()))
    return learn(rollout)


def _lags(agent: Any) -> bool:
    """Workers may run ahead, and a whole episode may have begun before the last update."""
    return not agent.config.sync or getattr(agent, "whole_episodes", False)


def _weights(module: nn.Module) -> Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def check(agent: Any, rehearsal: Rehearsal | None) -> list[Finding]:
    if rehearsal is None or not rehearsal.rounds:
        reason = "No rollout gave a gradient step." if rehearsal else "This algorithm is not on-policy."
        return [Finding(name, "skipped", reason) for name in ("first ratio", "stale data")]
    return [_first_ratio(agent, rehearsal), _staleness(agent, rehearsal)]


def _first_ratio(agent: Any, rehearsal: Rehearsal) -> Finding:
    check = "first ratio"
    if _lags(agent):
        return Finding(check, "skipped", "Older weights play part of this run's data, so it need not be 1.")
    gap = max(float(gaps.mean()) for each in rehearsal.rounds for gaps in each)
    # bfloat16 rounds differently in batches of different sizes.
    if gap < (0.02 if agent.config.precision == "bfloat16" else 1e-3):
        return Finding(
            check, "ok", f"Before the first gradient step, probability ratios are 1 within {gap:.1g}."
        )
    return Finding(
        check,
        "problem",
        f"The first epoch's probability ratio is not 1: before any gradient step it is off by {gap:.2g} on "
        "average. Learning does not see the policy that acted. Look for dropout, batch normalisation or "
        "noise in the network, or for observations or actions that change after the policy has acted.",
    )


def _staleness(agent: Any, rehearsal: Rehearsal) -> Finding:
    check = "stale data"
    if rehearsal.acting_is_frozen:
        text = "The data is stale: the policy learns, but the weights that collect rollouts never change."
        return Finding(check, "problem", f"{text} Let `behaviour` share the networks of `actor_policy`.")
    if not _lags(agent):
        return Finding(check, "ok", "Each rollout is played by the newest weights.")
    # The first rounds were collected ahead, before the lag had built up.
    later = rehearsal.rounds[len(rehearsal.rounds) // 3 :]
    share = float((torch.cat([gaps for each in later for gaps in each]) > CLIP).float().mean())
    moved = f"have become over {CLIP:.0%} more or less likely"
    found = f"When learning starts on a rollout, {share:.0%} of its actions {moved}"
    kinds = {type(module) for module in agent.modules()}
    # V-trace is made for a lag, clipping bears some, and other losses do not correct for it at all.
    bearable = 0.75 if ImpalaLoss in kinds else 0.5 if PPOLoss in kinds else 0.25
    if share <= bearable / 2:
        return Finding(check, "ok", f"{found}, which this loss can bear.")
    fix = "Use " + "--sync true, a lower --max-staleness or " * (not agent.config.sync) + "a lower --lr."
    if share <= bearable:
        return Finding(check, "note", f"{found}. Fresher data may teach more. {fix}")
    return Finding(check, "problem", f"The data is stale: it is played by old weights. {found}. {fix}")
