"""NeuralUCB (Zhou et al., 2020) and neural Thompson sampling (Zhang et al., 2021)."""

from collections.abc import Iterator
from dataclasses import field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass
from tensordict import TensorDict

from rl_buffers import datasets
from rl_collectors import EpsilonGreedy
from rl_objectives.losses import BanditLoss, Keys
from rl_objectives.nn import MLP

from ...config.base import Count, Fraction, NonNegative, Positive, Ranges, Size, Width
from ...config.changes import Fixed, Rescored
from ...config.paths import Absolute
from ...core.algorithm import Metrics, Source
from ...data.replay import Buffered
from ...data.task import Task
from ...errors import RunError, explained
from ...networks.actions import JointActions
from ...networks.policy import Policy
from ..agent import Agent
from ..online.off_policy import ReplayConfig
from .confidence import Confidence

_TABLE = "native/Bandit"


@dataclass(frozen=True, kw_only=True)
class BanditConfig(ReplayConfig):
    tunable: ClassVar[Ranges] = {"lr": (1e-4, 3e-2), "exploration": (0.02, 2.0)}

    env: str = _TABLE
    dataset: Rescored[Annotated[str | None, Absolute]] = None
    """A labelled table to play instead of an env: sklearn:digits, openml:NAME, or a CSV or Parquet file."""
    dataset_options: dict[str, Any] = field(default_factory=dict)
    """For a file, the column that holds the right action: '{label: NAME}'."""
    steps: Count = 10_000
    hidden: tuple[Width, ...] = (64,)
    lr: Positive = 3e-3
    batch_size: Size = 64
    warmup_steps: Count = 0
    normalize_observations: bool = True
    memory: Literal["none"] = "none"
    exploration: NonNegative = 0.5
    """The bonus, in deviations of the estimated reward. Scale it with the size of the rewards."""
    prior: Fixed[Annotated[Positive, Field(ge=1e-12)]] = 1.0
    """The precision before any data. A higher one explores less."""
    epsilon: Fraction = 0.0
    """Chance of a random action. With an exploration of 0, this is epsilon-greedy."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.dataset is None) == (self.env == _TABLE):
            raise ValueError("A bandit needs either --dataset, such as sklearn:digits, or --env.")
        shaping = ("env_options", "wrappers", "transforms", "stages", "eval_env", "eval_env_options")
        if self.dataset is not None and (given := [name for name in shaping if getattr(self, name)]):
            raise ValueError(f"A bandit with a dataset plays no env, so it has no {given[0]}.")


class NeuralUCB(Agent):
    Config = BanditConfig
    config: BanditConfig
    rule: ClassVar[Literal["bound", "sample"]] = "bound"

    def __init__(self, config: BanditConfig) -> None:
        super().__init__(config)
        spec, self.random_steps = self.task.action_spec, config.warmup_steps
        if obstacle := JointActions.obstacle(spec):
            raise self._refuse_actions("discrete actions", obstacle, "sac or ppo")
        self.trunk, self.actions = self.make_trunk(), JointActions(spec)
        body = MLP(self.trunk.out_features, config.hidden, None, config.activation)
        self.confidence = Confidence(body, self.actions.logits, self.rule, config.exploration, config.prior)
        self.loss = BanditLoss(self.confidence.network, keys=Keys(reward="reward"))
        self.actor_policy = Policy(self.trunk, self.confidence, self.actions, "mode")
        self.behaviour = EpsilonGreedy(self.actor_policy, spec, config.epsilon)
        self.to(config.device)
        self.optimizer = self.make_optimizer(self.actor_policy.parameters())

    def _make_task(self) -> Task:
        config = self.config
        if config.dataset is None:
            return super()._make_task()
        with explained():
            table = datasets.load(config.dataset, **config.dataset_options, seed=0)
            self._features, labels = table.column("observation").float(), table.column("action")
        if table.episode_lengths().max() > 1 or labels.is_floating_point() or labels.ndim != 1:
            raise RunError(f"{config.dataset} holds episodes, but a bandit needs a table with labels.")
        return Task(_TABLE, {"features": self._features, "labels": labels}, "none", config._env_on)

    def source(self) -> Source:
        if self.config.dataset is not None and not self.updates:
            super().observe(TensorDict(observation=self._features).to(self.config.device))
        return Buffered(self, self.config.batch_size)

    def observe(self, rollout: TensorDict) -> None:
        super().observe(rollout)
        steps = rollout.select("observation", "action").reshape(-1)
        self.confidence.observe(self.trunk(steps)[0], self.actions.from_env(steps.get("action")))

    def update(self, batch: TensorDict) -> Iterator[Metrics]:
        reward, extra = self.reward(batch)
        inputs = {"observation": self.trunk(batch)[0], "action": self.actions.from_env(batch.get("action"))}
        output = self.loss(TensorDict(inputs | {"reward": reward}, batch.shape))
        yield output.metrics | extra | {"grad_norm": self.optimizer.step(output.loss)}


@dataclass(frozen=True, kw_only=True)
class ThompsonConfig(BanditConfig):
    exploration: NonNegative = 0.12


class NeuralTS(NeuralUCB):
    Config = ThompsonConfig
    rule = "sample"
