"""The parts with which a team shares out one replay buffer of joint steps among its off-policy members."""

from collections.abc import Iterator
from typing import Any

import torch
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor

from ...core.algorithm import Metrics
from ..online.off_policy import OffPolicyConfig, finish_update
from ..online.sequences import over_n_steps
from .config import TeamConfig
from .team import taken_part, with_mask

ByMember = dict[Any, TensorDict]


@dataclass(frozen=True, kw_only=True)
class ReplayTeamConfig(OffPolicyConfig, TeamConfig):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hindsight:
            raise ValueError("hindsight relabels one agent's goal, and cannot go with several agents.")


def update_team(team: Any, batch: TensorDict) -> Iterator[Metrics]:
    """Gives `team.learn` each member's view of the batch, and that view as the member's loss takes it."""
    views: ByMember = {}
    inputs: ByMember = {}
    metrics: Metrics = {}
    for member in team.members:
        # A sample of turns may hold none of some player's.
        if len(view := team.layout.view(member.group, batch)):
            (view, shaping), mask = team.rewarded(view), taken_part(view)
            reward, extra = member.reward(with_mask(view, mask))
            # A memory reads all of a slice, also where its agent is absent.
            views[member], inputs[member] = view, with_mask(member.inputs(view, reward), mask)
            metrics |= team.named(member, shaping | extra)
    priority, learned = team.learn(batch, views, inputs)
    finish_update(team, batch, priority)
    yield learned | metrics


def learn_apart(team: Any, batch: TensorDict, views: ByMember, inputs: ByMember) -> tuple[Tensor, Metrics]:
    """Each member takes its own gradient step. Returns each step's priority, and the metrics."""
    priority = torch.zeros(batch.shape, device=team.config.device)
    metrics: Metrics = {}
    for member, own in inputs.items():
        output, learned = member.learn(over_n_steps(own, views[member].get("mask", None), team.config))
        metrics |= team.named(member, learned)
        if team.config.prioritized:
            priority += team.layout.per_step(member.group, batch, output.priority)
    return priority, metrics
