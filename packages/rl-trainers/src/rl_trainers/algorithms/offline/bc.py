"""Behaviour cloning: the likelihood of the dataset's actions. Rewards are not read."""

from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor, nn

from rl_buffers import Slices
from rl_objectives.losses import BCLoss, Keys

from ...config.base import Positive, Ranges, Size, Width
from ...config.changes import Changeable
from ...core.algorithm import Metrics, Source
from ...data.datasets import RecordedSettings
from ...data.offline import Recorded
from ...errors import RunError
from ...networks.actions import Actions
from ...networks.heads import Actor
from ...networks.policy import Policy
from ..agent import Agent, AgentConfig

KEYS = Keys(observation="features", action_mask="legal")


@dataclass(frozen=True, kw_only=True)
class BCConfig(RecordedSettings, AgentConfig):
    tunable: ClassVar[Ranges] = {"batch_size": (32, 2048)}

    hidden: tuple[Width, ...] = (256, 256)
    lr: Positive = 1e-3
    normalize_observations: bool = True
    batch_size: Changeable[Size] = 256
    """Steps in one gradient step."""


class BC(Agent):
    Config = BCConfig
    config: BCConfig

    def __init__(self, config: BCConfig) -> None:
        super().__init__(config)
        if type(self).reward is not Agent.reward and type(self).update is BC.update:
            raise RunError(f"{type(self).__name__} overrides reward, which cloning a dataset never calls.")
        self.behaviour = self.actor_policy = self.make_policy()
        self.trunk, self.actions = self.actor_policy.trunk, self.actor_policy.actions
        self.loss = self.make_loss(self.actor_policy.actor)
        self.to(config.device)
        self.optimizer = self.make_optimizer([*self.trunk.parameters(), *self.loss.parameters()])

    def make_policy(self) -> Policy:
        trunk, actions = self.make_trunk(), Actions(self.task.action_spec)
        actor = Actor(actions, partial(self.make_mlp, trunk.out_features), "normal")
        return Policy(trunk, actor, actions, "sample")

    def make_loss(self, actor: nn.Module) -> Any:
        return BCLoss(actor, keys=KEYS)

    def source(self) -> Source:
        batch_size, options = self.drawn()
        return Recorded(self, batch_size, **options)

    def drawn(self) -> tuple[int, dict[str, Any]]:
        """How many steps or slices make a batch, and the options that tell a buffer which."""
        config = self.config
        if config.memory == "none":
            return config.batch_size, {}
        unit = Slices(config.sequence_length, pad=True)
        return max(config.batch_size // config.sequence_length, 1), {"unit": unit}

    def features(self, batch: TensorDict, action: Any) -> Tensor:
        return self.trunk(batch)[0]

    def update(self, batch: TensorDict) -> Iterator[Metrics]:
        action = self.actions.from_env(batch.get("action"))
        inputs = batch.select("mask", strict=False).set("action", action)
        if "action_mask" in batch:
            inputs.set("legal", self.actions.legal(batch.get("action_mask")))
        output = self.loss(inputs.set("features", self.features(batch, action)))
        yield output.metrics | {"grad_norm": self.optimizer.step(output.loss)}
