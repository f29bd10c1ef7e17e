"""MADDPG (Lowe et al., 2017), MATD3 (Ackermann et al., 2019), multi-agent SAC and independent DDPG.

An agent's critic takes the other agents' actions as part of its context: the replayed ones at a step, and at
the next step those that their targets are formed from. So each actor improves against what the others did.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor, nn

from ...core.algorithm import Metrics, Source
from ...networks.actions import JointActions
from ..online.actor_critic import ActorCriticConfig
from ..online.ddpg import DDPG, DDPGConfig
from ..online.off_policy import OffPolicy
from ..online.sac import SAC, SACConfig
from ..online.td3 import TD3, TD3Config
from .replay import ByMember, ReplayTeamConfig, learn_apart, update_team
from .sources import TeamReplay
from .team import Member, Team


@dataclass(frozen=True, kw_only=True)
class _Config(ActorCriticConfig, ReplayTeamConfig):
    centralized: bool = True
    """Whether critics also see the other agents' actions and observations, or the env's global state."""


@dataclass(frozen=True, kw_only=True)
class MADDPGConfig(DDPGConfig, _Config):
    pass


@dataclass(frozen=True, kw_only=True)
class IDDPGConfig(MADDPGConfig):
    centralized: bool = False


@dataclass(frozen=True, kw_only=True)
class MATD3Config(TD3Config, _Config):
    pass


@dataclass(frozen=True, kw_only=True)
class MASACConfig(SACConfig, _Config):
    pass


class _Member(Member, OffPolicy):
    def make_ensemble(self, inputs: int, outputs: int) -> nn.Module:
        return super().make_ensemble(inputs + self.context, outputs)

    def shown_widths(self) -> tuple[int, int]:
        return self.width_for_others(self.trunk.critic_features), self.actions.reals + self.actions.logits

    def shown_action(self, action: Any) -> Tensor:
        """A network's action as one vector."""
        if isinstance(self.actions, JointActions):
            return F.one_hot(action, self.actions.logits).float()
        return action if isinstance(action, Tensor) else torch.cat((action["real"], action["choice"]), -1)


class _DDPGMember(_Member, DDPG):
    pass


class _TD3Member(_Member, TD3):
    pass


class _SACMember(_Member, SAC):
    pass


class MADDPG(Team):
    Config: ClassVar[Any] = MADDPGConfig
    member_type: ClassVar[type[Member]] = _DDPGMember

    def __init__(self, config: _Config) -> None:
        super().__init__(config, centralized=config.centralized)

    def source(self) -> Source:
        return TeamReplay(self)

    def update(self, batch: TensorDict) -> Iterator[Metrics]:
        return update_team(self, batch)

    def learn(self, batch: TensorDict, views: ByMember, inputs: ByMember) -> tuple[Tensor, Metrics]:
        if self.context is not None:
            taken = [member.shown_action(own.get("action")) for member, own in inputs.items()]
            following = [member.shown_action(member.loss.next_action(own)) for member, own in inputs.items()]
            outcomes = [view.get("next") for view in views.values()]
            self._add_contexts("critic_features", batch, list(views.values()), inputs, taken)
            self._add_contexts("next_critic_features", batch.get("next"), outcomes, inputs, following)
        return learn_apart(self, batch, views, inputs)

    def _add_contexts(
        self, key: str, steps: TensorDict, views: list[TensorDict], inputs: ByMember, actions: list[Tensor]
    ) -> None:
        assert self.context is not None
        features = [own.get(key) for own in inputs.values()]
        shown = [member.for_others(own) for member, own in zip(inputs, features, strict=True)]
        contexts = self.context(steps, [view.get("present") for view in views], shown, actions)
        for own, *parts in zip(inputs.values(), features, contexts, strict=True):
            own.set(key, torch.cat(parts, -1))


class IDDPG(MADDPG):
    Config = IDDPGConfig


class MATD3(MADDPG):
    Config, member_type = MATD3Config, _TD3Member


class MASAC(MADDPG):
    Config, member_type = MASACConfig, _SACMember
