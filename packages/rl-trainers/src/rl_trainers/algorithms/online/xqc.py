"""XQC (Palenicek et al., 2025): SAC with batch norm, weights of unit length and a categorical critic."""

from typing import Annotated, Any, Self

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor, nn

from rl_objectives.losses import LossOutput, XQCLoss
from rl_objectives.nn import MLP, BatchRenorm, EnsembleLinear, RunningMoments

from ...config.base import Positive, Size, Width
from ...core.algorithm import Metrics
from ...data.episodes import EpisodeSum
from .sac import SAC, SACConfig

_LIMIT = 5.0
"""Of the returns that the critics can stand for. Rewards are scaled to fit."""


@dataclass(frozen=True, kw_only=True)
class XQCConfig(SACConfig):
    hidden: tuple[Width, ...] = (256, 256, 256, 256)
    updates_per_step: Positive = 2.0
    policy_delay: Size = 3
    alpha: Positive = 0.01
    atoms: Annotated[Width, Field(ge=2)] = 101
    """The returns among which each critic shares out its probability."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.critic_norm or self.sde:
            raise ValueError("xqc has batch norm in all its networks, so it takes no critic_norm or sde.")


class _BatchNorm(BatchRenorm):
    """Uses its running statistics, in acting too, except where the loss says otherwise."""

    def __init__(self, features: int, ensemble: int | None) -> None:
        super().__init__(features, ensemble=ensemble, max_r=1.0, max_d=0.0)
        self.training = False

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


class XQC(SAC):
    Config = XQCConfig
    config: XQCConfig
    lists_actions = False
    _always_observes = True
    reward_scale: Tensor
    largest_return: Tensor

    def __init__(self, config: XQCConfig) -> None:
        super().__init__(config)
        self.returns, self.return_moments = EpisodeSum(config.num_envs, config.gamma), RunningMoments()
        self.register_buffer("largest_return", torch.tensor(1e-8))
        self.register_buffer("reward_scale", torch.ones(()))
        self.to(config.device)
        for network in (self.loss.actor, self.loss.critic):
            _to_unit_length(network)
        self.loss.update_targets()

    def make_mlp(self, in_features: int, out_features: int, **options: Any) -> MLP:
        """Batch norm on the input, and between each linear layer and its activation."""
        network, ensemble = super().make_mlp(in_features, out_features, **options), options.get("ensemble")
        layers: list[Any] = [_BatchNorm(in_features, ensemble)]
        widths = iter(self.config.hidden)
        for layer in network.layers:
            is_linear = isinstance(layer, nn.Linear | EnsembleLinear)
            layers += [layer] if is_linear else [_BatchNorm(next(widths), ensemble), layer]
        for layer in (layers[0], *layers[1:-1:3]):
            layer.bias.requires_grad_(False).zero_()  # The next batch norm would take it out again.
        vars(layers[0])["in_features"] = in_features
        network.layers = nn.Sequential(*layers)
        return network

    def make_critic(self, outputs: int = 1) -> nn.Module:
        return super().make_critic(self.config.atoms)

    def make_loss(self, actor: nn.Module, critic: nn.Module, **options: Any) -> XQCLoss:
        entropy = self.entropy_options()
        if self.config.target_entropy is None:
            entropy["target_entropy"] = -self.actions.reals / 2
        return XQCLoss(actor, critic, limit=_LIMIT, **entropy, **options)

    def observe(self, rollout: TensorDict) -> None:
        super().observe(rollout)
        returns = self.returns(rollout, rollout.get(("next", "reward")))
        self.return_moments.update(returns)
        self.largest_return.clamp_(min=returns.abs().max().float())
        self.reward_scale.copy_(self.return_moments.var.sqrt().float().maximum(self.largest_return / _LIMIT))

    def learn(self, inputs: TensorDict) -> tuple[LossOutput, Metrics]:
        result = super().learn(inputs.set("reward", inputs.get("reward") / self.reward_scale))
        _to_unit_length(self.loss.critic)
        if self.updates % self.config.policy_delay == 0:
            _to_unit_length(self.loss.actor)
        return result


@torch.no_grad()
def _to_unit_length(network: nn.Module) -> None:
    """Batch norm makes a unit's scale meaningless, and weights that grow would slow learning down."""
    for layer in network.modules():
        if isinstance(layer, nn.Linear | EnsembleLinear):
            layer.weight.mul_((layer.weight.square().sum(1, keepdim=True) + 1e-12).rsqrt())
