"""VDN (Sunehag et al., 2018) and QMIX (Rashid et al., 2018): Q-learning of the value of a whole team."""

import dataclasses
from typing import Any

import torch
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor, nn

from rl_envs.columns import Columns, from_tensordict, to_tensordict
from rl_objectives.losses import Loss, MixedQLoss
from rl_objectives.nn import QMixer, VDNMixer, resample_noise

from ...config.base import Width
from ...core.algorithm import Metrics
from ...errors import RunError
from ..online.off_policy import KEYS
from ..online.sequences import over_n_steps
from .context import STATE
from .groups import unfold
from .idqn import IDQN, DQNMember, IDQNConfig
from .replay import ByMember

_PER_AGENT = ("critic_features", "action", "next_actor_features", "next_critic_features", "next_legal")


@dataclass(frozen=True, kw_only=True)
class VDNConfig(IDQNConfig):
    team_reward: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.team_reward:
            raise ValueError("A mixer learns the team's value, so team_reward cannot be false. Try idqn.")


class _MixedMember(DQNMember):
    """Only acts and prepares its inputs: the team has the loss and the optimizer."""

    def make_loss(self, network: nn.Module, **options: Any) -> Any:
        return Loss()

    def make_optimizer(self, *arguments: Any, **options: Any) -> Any:
        return None


class VDN(IDQN):
    """All agents of all groups are one team. The mixer's state is the env's, or else all agents' features."""

    Config = VDNConfig
    config: VDNConfig
    member_type = _MixedMember
    _members_make = ("encoder", "trunk", "mlp", "critic", "loss")

    def __init__(self, config: VDNConfig) -> None:
        super().__init__(config)
        if not self.task.groups:
            raise RunError(f"In {self.task.name} players take turns, so there is no joint step. Try idqn.")
        self.context = self.make_context()
        sizes = [(member.group.size, member.trunk.out_features) for member in self.members]
        encoder = self.context.encoder
        width = encoder.out_features if encoder else sum(agents * features for agents, features in sizes)
        self.loss = MixedQLoss(
            {member.group.name: member.actor_policy.actor.network for member in self.members},
            self.make_mixer(width, sum(agents for agents, _ in sizes)),
            state="state",
            gamma=config.gamma,
            double=config.double,
            error=config.error,
            keys=dataclasses.replace(KEYS, observation="critic_features"),
        ).to(config.device)
        self.optimizer = self.make_optimizer([*self.actor_policy.parameters(), *self.loss.parameters()])

    def make_mixer(self, state_features: int, agents: int) -> nn.Module:
        return VDNMixer()

    def rewarded(self, view: TensorDict) -> tuple[TensorDict, Metrics]:
        """`reward` is asked about the joint steps instead."""
        return view, {}

    def update_targets(self) -> None:
        super().update_targets()
        self.loss.update_targets(self.config.tau)

    def learn(self, batch: TensorDict, views: ByMember, inputs: ByMember) -> tuple[Tensor, Metrics]:
        reward, extra = self.reward(batch.copy().set(("next", "reward"), batch["next", "reward"][..., -1]))
        joint = to_tensordict(self._joined(batch, reward, views, inputs), batch.shape)
        output = self.loss(over_n_steps(joint, batch.get("mask", None), self.config))
        metrics = output.metrics | extra | {"grad_norm": self.optimizer.step(output.loss)}
        if self.config.noisy:
            resample_noise(self.loss.network)
        assert output.priority is not None
        return output.priority, metrics

    def _joined(self, batch: TensorDict, reward: Tensor, views: ByMember, inputs: ByMember) -> Columns:
        """The members' inputs side by side, with the team's reward and state."""
        outcome = batch.get("next")
        joint: Columns = {"reward": reward, "terminated": outcome.get("terminated")}
        for member, own in inputs.items():
            group, view = member.group, views[member]
            entries = from_tensordict(own.select(*_PER_AGENT, strict=False))
            entries |= {"present": view.get("present"), "next_present": view.get(("next", "present"))}
            for key, value in unfold(entries, group.size, batch.ndim).items():
                joint.setdefault(key, {})[group.name] = value
            if self.config.curiosity:
                bonus = own.get("reward") - view.get(("next", "reward"))
                joint["reward"] = joint["reward"] + self.layout.per_step(group, batch, bonus)
        present = joint.pop("next_present")
        joint["next"] = {
            "present": present,
            "state": self._state(outcome, joint["next_critic_features"], present),
        }
        joint["state"] = self._state(batch, joint["critic_features"], joint["present"])
        return joint | from_tensordict(batch.select("mask", "weight", "discount", strict=False))

    @torch.no_grad()
    def _state(self, steps: TensorDict, features: Columns, present: Columns) -> Tensor:
        if self.context is not None and self.context.encoder:
            return self.context.encoder(steps.get(STATE))
        seen = [torch.where(present[name].unsqueeze(-1), own, 0.0) for name, own in features.items()]
        return torch.cat([own.flatten(-2) for own in seen], -1)


@dataclass(frozen=True, kw_only=True)
class QMIXConfig(VDNConfig):
    mixer_size: Width = 32
    """Width of the mixer's hidden layer."""
    mixer_hidden: tuple[Width, ...] = (64,)
    """Hidden layers of the networks that compute the mixer's weights from the state."""


class QMIX(VDN):
    Config = QMIXConfig
    config: QMIXConfig

    def make_mixer(self, state_features: int, agents: int) -> nn.Module:
        return QMixer(state_features, agents, self.config.mixer_size, self.config.mixer_hidden)
