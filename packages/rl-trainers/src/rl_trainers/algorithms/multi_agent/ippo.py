"""Independent PPO (de Witt et al., 2020), and MAPPO, whose critics see all agents (Yu et al., 2022)."""

from collections.abc import Iterator

import torch
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import nn

from ...config.base import Size, with_values
from ...core.algorithm import Metrics, Source
from ...data.episodes import EpisodeSum
from ..online.ppo import PPO, PPOConfig
from .config import TeamConfig
from .layout import AgentGroup
from .sources import TeamRollouts
from .team import Member, Team, taken_part, with_mask

_CONTEXT = ("observation", "context")


@dataclass(frozen=True, kw_only=True)
class IPPOConfig(PPOConfig, TeamConfig):
    num_envs: Size = 16
    rollout_steps: Size = 64
    epochs: Size = 5
    centralized: bool = False
    """Whether critics also see the other agents' observations, or the env's global state if it has one."""


@dataclass(frozen=True, kw_only=True)
class MAPPOConfig(IPPOConfig):
    centralized: bool = True


class _Member(Member, PPO):
    """The context travels inside the observation, where the encoders do not look for it."""

    def make_critic(self, features: int) -> nn.Module:
        return super().make_critic(features + self.context)

    def shown_widths(self) -> tuple[int, int]:
        return self.width_for_others(self.trunk.critic_encoder.out_features), 0

    def with_features(self, steps: TensorDict) -> TensorDict:
        steps = super().with_features(steps)
        if not self.context:
            return steps
        return steps.set(
            "critic_features", torch.cat((steps.get("critic_features"), steps.get(_CONTEXT)), -1)
        )


class IPPO(Team):
    Config = IPPOConfig
    config: IPPOConfig
    member_type = _Member

    def __init__(self, config: IPPOConfig) -> None:
        super().__init__(config, centralized=config.centralized)

    def make_member(self, group: AgentGroup, context: int) -> Member:
        config = self.config
        # A minibatch counts the env's steps, so more agents make it larger instead of making more of them.
        size = config.minibatch_size * self.layout.rows(group)
        member = self.member_type(with_values(config, minibatch_size=size), group, context)
        agents = sum(each.size for each in self.layout.groups)
        member.returns = EpisodeSum(config.num_envs * agents, config.gamma).to(config.device)
        return member

    def source(self) -> Source:
        return TeamRollouts(self)

    def update(self, batch: TensorDict) -> Iterator[Metrics]:
        views = [self.layout.view(member.group, batch) for member in self.members]
        if self.context is not None:
            self._add_contexts(batch, views)
            self._add_contexts(batch.get("next"), [view.get("next") for view in views])
        for member, view in zip(self.members, views, strict=True):
            view, extra = self.rewarded(view)
            for metrics in member.update(with_mask(view, taken_part(view))):
                yield self.named(member, metrics | extra)

    @torch.no_grad()
    def _add_contexts(self, steps: TensorDict, views: list[TensorDict]) -> None:
        assert self.context is not None
        pairs = zip(self.members, views, strict=True)
        features = [
            member.for_others(member.trunk.critic_encoder(view.get("observation"))) for member, view in pairs
        ]
        contexts = self.context(steps, [view.get("present") for view in views], features)
        for view, context in zip(views, contexts, strict=True):
            view.set(_CONTEXT, context)


class MAPPO(IPPO):
    Config = MAPPOConfig
