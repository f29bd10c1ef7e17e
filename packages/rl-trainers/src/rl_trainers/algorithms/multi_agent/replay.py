"""Teams that learn from one replay buffer of joint steps."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor

from rl_objectives.nn import Target

from ...config.base import with_values
from ...core.algorithm import Metrics, Source
from ..online.off_policy import OffPolicy, OffPolicyConfig
from ..online.sequences import n_step_within
from .config import TeamConfig
from .layout import AgentGroup
from .sources import TeamReplay
from .team import Member, Team, taken_part, with_mask


@dataclass(frozen=True, kw_only=True)
class ReplayTeamConfig(OffPolicyConfig, TeamConfig):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hindsight:
            raise ValueError("hindsight relabels one agent's goal, and cannot go with several agents.")


class ReplayMember(Member, OffPolicy):
    def __init__(self, config: Any, group: AgentGroup, context: int = 0) -> None:
        # The team forms n-step returns, once it has added to each successor what it knows of other agents.
        super().__init__(with_values(config, n_step=1), group, context)

    def inputs(self, view: TensorDict) -> tuple[TensorDict, Metrics]:
        """The view as the loss takes it. A memory reads all of a slice, also where its agent is absent."""
        mask = taken_part(view)
        reward, metrics = self.reward(with_mask(view, mask))
        inputs = self._inputs(view, reward)
        return inputs if mask is None else inputs.set("mask", mask), metrics


class ReplayTeam(Team):
    """By default each member takes one gradient step on its own view of a batch."""

    config: ReplayTeamConfig
    goals = None

    def source(self) -> Source:
        return TeamReplay(self)

    def update(self, batch: TensorDict) -> Iterator[Metrics]:
        views = {member: self.layout.view(member.group, batch) for member in self.members}
        # A sample of turns may hold none of some player's.
        views = {member: view for member, view in views.items() if len(view)}
        inputs: dict[Any, TensorDict] = {}
        metrics: Metrics = {}
        for member, view in views.items():
            inputs[member], extra = member.inputs(view)
            metrics |= self.named(member, extra)
        priority, learned = self.learn(batch, views, inputs)
        if self.config.prioritized:
            batch.set("priority", priority)
        if (self.updates + 1) % self.config.target_interval == 0:
            for target in self._targets:
                target.update(self.config.tau)
        yield learned | metrics

    def learn(
        self, batch: TensorDict, views: dict[Any, TensorDict], inputs: dict[Any, TensorDict]
    ) -> tuple[Tensor, Metrics]:
        """One gradient step. Returns each step's priority, and the metrics."""
        priority = torch.zeros(batch.shape, device=self.config.device)
        metrics: Metrics = {}
        for member, own in inputs.items():
            output, learned = member.learn(self.over_n_steps(own, views[member].get("mask", None)))
            metrics |= self.named(member, learned)
            if self.config.prioritized:
                priority += self.layout.per_step(member.group, batch, output.priority)
        return priority, metrics

    def over_n_steps(self, inputs: TensorDict, valid: Tensor | None) -> TensorDict:
        """Forms n-step returns within slices, which `valid` marks. For single steps the buffer does."""
        config = self.config
        if valid is None or config.n_step == 1:
            return inputs
        later = [key for key in inputs.sorted_keys if str(key).startswith("next")]
        successor, reward = inputs.select("terminated", *later), inputs.get("reward")
        return inputs.update(n_step_within(reward, valid, successor, config.n_step, config.gamma))

    @cached_property
    def _targets(self) -> list[Target]:
        return [module for module in self.modules() if isinstance(module, Target)]
