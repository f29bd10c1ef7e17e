"""Conservative Q-learning (Kumar et al., 2020): on DQN for discrete actions, on SAC for continuous."""

from functools import cache
from typing import Any, ClassVar

from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor

from rl_objectives.losses import CQLLoss, DiscreteCQLLoss

from ...config.base import Fraction, NonNegative, Ranges, Real, Size
from ...config.changes import Changeable
from ...core.algorithm import Metrics, Source
from ...data.task import Task
from ...errors import RunError
from ...networks.actions import JointActions
from ..agent import task_of
from ..online.dqn import DQN, DQNConfig
from ..online.off_policy import OffPolicy
from ..online.sac import SAC, SACConfig
from .replay import OfflineSettings, dataset_source, rescaled


@dataclass(frozen=True, kw_only=True)
class CQLConfig(OfflineSettings, SACConfig, DQNConfig):
    tunable: ClassVar[Ranges] = {"penalty_weight": (0.1, 10.0), "n_step": None, "epsilon_end": None}

    epsilon_start: Fraction = 0.05
    penalty_weight: NonNegative = 1.0
    """How hard the values of actions outside the data are pushed down."""
    target_gap: Real | None = None
    """If set, that weight adapts to hold the logged gap at this."""
    samples: Changeable[Size] = 10
    """Continuous actions: how many of each of three kinds estimate the penalty."""
    max_backup: Changeable[bool] = False
    """Continuous actions: bootstrap from the best of that many next actions."""


class CQL(OffPolicy):
    """Which of DQN and SAC is its parent is known only with the env, so an instance gets it added."""

    Config = CQLConfig
    config: CQLConfig
    lists_actions = False

    def __new__(cls, config: Any = None, *_: Any, **__: Any) -> "CQL":
        if issubclass(cls, DQN | SAC):
            return super().__new__(cls)
        task = task_of(config)
        instance = super().__new__(_with_parent(cls, SAC if JointActions.obstacle(task.action_spec) else DQN))
        vars(instance)["task"] = task
        return instance

    def _make_task(self) -> Task:
        return vars(self).get("task") or super()._make_task()

    def make_loss(self, *networks: Any, **options: Any) -> DiscreteCQLLoss | CQLLoss:
        """`networks` are DQN's one, or SAC's actor and critic."""
        config: Any = self.config
        options |= self.penalty_options()
        if not isinstance(self, SAC):
            for name in ("actor_lr", "critic_lr", "min_alpha", "max_alpha", "sde"):
                if getattr(config, name):
                    raise RunError(f"With discrete actions cql is Q-learning, which has no use for {name}.")
            return DiscreteCQLLoss(*networks, error=config.error, **options)
        if self.actions.counts:
            obstacle = "mixes them, or has too many combinations of choices"
            raise self._refuse_actions("either discrete or continuous actions", obstacle, "iql")
        options |= self.entropy_options()
        return CQLLoss(*networks, samples=config.samples, max_backup=config.max_backup, **options)

    def penalty_options(self) -> dict[str, Any]:
        return {"penalty_weight": self.config.penalty_weight, "target_gap": self.config.target_gap}

    def source(self) -> Source:
        return dataset_source(self)

    def reward(self, batch: TensorDict) -> tuple[Tensor, Metrics]:
        return rescaled(self.config, *super().reward(batch))


@cache
def _with_parent(algorithm: type, parent: type) -> Any:
    return type(algorithm.__name__, (algorithm, parent), {"__module__": algorithm.__module__})
