"""Independent Q-learning (Tan, 1993)."""

from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor

from ...core.algorithm import Metrics, Source
from ..online.dqn import DQN, DQNConfig
from .replay import ByMember, ReplayTeamConfig, learn_apart, update_team
from .sources import TeamReplay
from .team import Member, Team


@dataclass(frozen=True, kw_only=True)
class IDQNConfig(DQNConfig, ReplayTeamConfig):
    pass


class DQNMember(Member, DQN):
    pass


class IDQN(Team):
    Config: ClassVar[Any] = IDQNConfig
    member_type = DQNMember

    def source(self) -> Source:
        return TeamReplay(self)

    def update(self, batch: TensorDict) -> Iterator[Metrics]:
        return update_team(self, batch)

    def learn(self, batch: TensorDict, views: ByMember, inputs: ByMember) -> tuple[Tensor, Metrics]:
        return learn_apart(self, batch, views, inputs)
