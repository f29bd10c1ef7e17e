"""Conservative Q-learning (Kumar et al., 2020): on DQN for discrete actions, on SAC for continuous."""

from typing import Any, ClassVar

from pydantic.dataclasses import dataclass
from torch import nn

from rl_objectives.losses import CQLLoss, DiscreteCQLLoss

from ...config.base import Fraction, NonNegative, Ranges, Real, Size
from ...data.task import Task
from ...networks.actions import JointActions
from ..online.dqn import DQN, DQNConfig
from ..online.soft import SoftActorCritic, SoftConfig
from .family import Offline, OfflineSettings


@dataclass(frozen=True, kw_only=True)
class CQLConfig(OfflineSettings, SoftConfig, DQNConfig):
    tunable: ClassVar[Ranges] = {"penalty_weight": (0.1, 10.0), "n_step": None, "epsilon_end": None}

    epsilon_start: Fraction = 0.05
    penalty_weight: NonNegative = 1.0
    """How hard the values of actions outside the data are pushed down."""
    target_gap: Real | None = None
    """If set, that weight adapts to hold the logged gap at this."""
    samples: Size = 10
    """Continuous actions: how many of each of three kinds estimate the penalty."""
    max_backup: bool = False
    """Continuous actions: bootstrap from the best of that many next actions."""


class CQL(Offline):
    """Builds the subclass that fits the env's actions."""

    Config = CQLConfig
    config: CQLConfig

    def __new__(cls, config: Any = None) -> "CQL":
        if cls is CQL:
            task = Task(config.env, config.env_options, config.preprocess, config._env_on)
            cls = _Continuous if JointActions.obstacle(task.action_spec) else _Discrete
        return super().__new__(cls)

    def penalty_options(self) -> dict[str, Any]:
        return {"penalty_weight": self.config.penalty_weight, "target_gap": self.config.target_gap}


class _Discrete(CQL, DQN):
    config: CQLConfig

    def make_loss(self, network: nn.Module, **options: Any) -> DiscreteCQLLoss:
        return DiscreteCQLLoss(network, error=self.config.error, **self.penalty_options(), **options)


class _Continuous(CQL, SoftActorCritic):
    config: CQLConfig

    def make_loss(self, actor: nn.Module, critic: nn.Module, **options: Any) -> CQLLoss:
        if self.actions.counts:
            obstacle = "mixes them, or has too many combinations of choices"
            raise self._refuse_actions("either discrete or continuous actions", obstacle, "iql")
        options |= self.penalty_options() | self.entropy_options()
        return CQLLoss(
            actor, critic, samples=self.config.samples, max_backup=self.config.max_backup, **options
        )
