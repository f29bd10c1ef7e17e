"""Decision Transformer (Chen et al., 2021) and its online version (Zheng et al., 2022).

Both clone the dataset's actions given the return that followed, and then ask for a high one.
"""

from functools import partial
from typing import Any, ClassVar, Literal

import torch
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor, nn

from rl_buffers import ReturnToGo
from rl_objectives.losses import OnlineDTLoss

from ...config.base import Count, Fraction, NonNegative, Positive, Ranges, Real, Size, Width
from ...config.changes import Fixed, Rescored
from ...core.algorithm import Source
from ...data.offline import FineTuning, FineTuningSettings, Recorded
from ...networks.actions import RelaxedActions
from ...networks.heads import Actor
from ...networks.policy import Policy
from ...networks.trunk import memory_width
from ..agent import Depth
from ..online.off_policy import ReplayConfig
from .bc import BC, KEYS, BCConfig
from .history import SPENT, ConditionedPolicy, ConditionedTask, History


@dataclass(frozen=True, kw_only=True)
class DTConfig(BCConfig):
    resizable: ClassVar[Ranges] = {"memory_layers": (1, 6)}

    memory: Literal["transformer"] = "transformer"
    memory_size: Width = 128
    memory_layers: Depth = 3
    """Layers of the transformer."""
    sequence_length: Size = 20
    batch_size: Size = 1280
    hidden: tuple[Width, ...] = (128,)
    lr: Positive = 3e-4
    max_grad_norm: Positive | None = 0.25
    desired_return: Rescored[Real | None] = None
    """The return that the policy asks for; by default that of the best episode it has learned from."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reward_clip is not None:
            raise ValueError(
                "A decision transformer asks for the env's own returns, so it has no reward_clip."
            )


class DecisionTransformer(BC):
    Config: ClassVar[Any] = DTConfig
    config: DTConfig
    trunk: Any
    explores: ClassVar[bool] = False
    _task_type = ConditionedTask

    def make_policy(self) -> Policy:
        config, actions = self.config, RelaxedActions(self.task.action_spec)
        history: Any = History(
            self.make_encoder(),
            actions.reals + actions.logits,
            getattr(config, "optimism", 0.0),
            hidden=memory_width(config.memory_size, config.memory),
            layers=config.memory_layers,
            context=config.sequence_length,
        )
        real: Any = "exact" if actions.bounded and not self.explores else "normal"
        actor = Actor(actions, partial(self.make_mlp, history.out_features), real, log_std=-1.0)
        return ConditionedPolicy(history, actor, actions, "sample")

    def source(self) -> Source:
        batch_size, options = self.drawn()
        source = (FineTuning if self.explores else Recorded)(
            self, batch_size, **options, returns=ReturnToGo(step_key="episode_step")
        )
        if not self.updates:
            self.trunk.unit.fill_(float(source.returns.abs().max()) or 1.0)
            self.trunk.length.fill_(len(source.dataset) / len(source.returns))
            self.trunk.wanted.fill_(float(source.returns.max()))
        self._ask_as_configured()
        return source

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        self._ask_as_configured()

    def _ask_as_configured(self) -> None:
        """A `desired_return` put into a run's config.yaml takes effect without training again."""
        if self.config.desired_return is not None:
            self.trunk.wanted.fill_(self.config.desired_return)

    def features(self, batch: TensorDict, action: Any) -> Tensor:
        return self.trunk(
            batch.get("observation"), batch.get("return_to_go"), batch.get("episode_step"), action
        )


@dataclass(frozen=True, kw_only=True)
class OnlineDTConfig(FineTuningSettings, DTConfig, ReplayConfig):
    offline_steps: Count | None = 5000
    buffer_size: Count = 100_000
    updates_per_step: Positive = 0.25
    optimism: NonNegative = 0.5
    """While exploring, the policy asks for more than that, by this share of its size."""
    alpha: Fixed[Positive] = 0.1
    """The weight of the entropy at the start. It adapts to hold the entropy at its target."""
    target_entropy: Real | None = None
    """The target for continuous actions; by default -1 for each dimension."""
    target_entropy_ratio: Fraction = 0.3
    """The target for discrete actions, as a share of the entropy of a uniform legal choice."""


class OnlineDecisionTransformer(DecisionTransformer):
    """Fresh episodes are replayed with the returns that they really earned."""

    Config = OnlineDTConfig
    config: OnlineDTConfig
    explores = True

    def make_loss(self, actor: nn.Module) -> Any:
        names = ("alpha", "target_entropy", "target_entropy_ratio")
        return OnlineDTLoss(actor, keys=KEYS, **{name: getattr(self.config, name) for name in names})

    def observe(self, rollout: TensorDict) -> None:
        super().observe(rollout)
        if SPENT in rollout and self.config.desired_return is None:
            earned = torch.where(rollout.get(("next", "done")), -rollout.get(("next", SPENT)), -torch.inf)
            self.trunk.wanted.clamp_(min=earned.max())
