"""Q-learning losses. They share the choice of the next action, and differ in how a return is represented."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from tensordict import TensorDictBase
from torch import Tensor, nn

from ..functional import categorical_mean, categorical_projection, categorical_support, greedy, quantile_loss
from ..nn import Target
from .base import Loss, LossOutput, require_gamma
from .steps import Steps


class _QLoss(Loss):
    """Actions are indices or one-hot vectors, and the target is discounted by `gamma`.

    With `double`, the online `network` picks the next action and the target network values it. Without it,
    the target network does both.
    """

    _per_action: tuple[str, ...] = ()  # the names of the output's dimensions after the actions

    def __init__(
        self, network: nn.Module, *, gamma: float = 0.99, double: bool = True, **options: Any
    ) -> None:
        super().__init__(**options)
        self.network, self.target_network = network, Target(network)
        self.gamma, self.double_q = require_gamma(gamma), double

    def action_values(self, output: Tensor) -> Tensor:
        """The expected returns `[*batch, actions]` that an output of the network stands for."""
        return output

    def _compare(self, steps: Steps, taken: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        """Per-step loss and priority, from the outputs for the action taken and for the next one."""
        raise NotImplementedError

    def _pick(self, output: Tensor, action: Tensor) -> Tensor:
        index = action.unsqueeze(-1)
        if self._per_action:
            index = index.unsqueeze(-1).expand(*index.shape, output.shape[-1])
        return output.gather(action.ndim, index).squeeze(action.ndim)

    def forward(self, batch: TensorDictBase) -> LossOutput:
        steps = Steps(batch, self.keys)
        output, rank = self.network(steps.observation()), len(steps.shape)
        if output.shape[:rank] != steps.shape or output.ndim != rank + 1 + len(self._per_action):
            needed = ", ".join([*map(str, steps.shape), "actions", *self._per_action])
            raise ValueError(f"The network's output has shape {list(output.shape)}, but needs [{needed}].")
        taken = self._pick(output, steps.chosen(output.shape[rank]))
        with torch.no_grad():
            scores = self.target_network(steps.critic_observation(following=True))
            judge = self.network(steps.observation(following=True)) if self.double_q else scores
            following = self._pick(
                scores, greedy(self.action_values(judge), steps.action_mask(following=True))
            )
        return self._report(steps, output, taken, *self._compare(steps, taken, following))

    def _report(
        self, steps: Steps, output: Tensor, taken: Tensor, loss: Tensor, priority: Tensor
    ) -> LossOutput:
        return self._output(steps, "q_loss", loss, priority, q=self.action_values(taken.detach()))


class DQNLoss(_QLoss):
    """Deep Q-learning (Mnih et al., 2015). `network(observation)` returns values `[*batch, actions]`.

    `error` is "huber" or "squared". The priority is the absolute TD error.
    """

    def __init__(
        self, network: nn.Module, *, error: Literal["huber", "squared"] = "huber", **options: Any
    ) -> None:
        super().__init__(network, **options)
        if error not in ("huber", "squared"):
            raise ValueError(f"Unknown error {error!r}. Choose from 'huber' and 'squared'.")
        self.error = error

    def _compare(self, steps: Steps, taken: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        target = steps.backup(following, self.gamma)
        distance = F.smooth_l1_loss if self.error == "huber" else F.mse_loss
        return distance(taken.to(target.dtype), target, reduction="none"), (taken.detach() - target).abs()


class C51Loss(_QLoss):
    """Categorical Q-learning (Bellemare et al., 2017) on logits over even atoms from `v_min` to `v_max`.

    `network(observation)` returns `[*batch, actions, atoms]`. The priority is the cross-entropy.
    """

    _per_action = ("atoms",)

    def __init__(
        self, network: nn.Module, *, v_min: float = -10.0, v_max: float = 10.0, **options: Any
    ) -> None:
        super().__init__(network, **options)
        self.v_min, self.v_max = v_min, v_max

    def action_values(self, output: Tensor) -> Tensor:
        return categorical_mean(output, self.v_min, self.v_max)

    def _compare(self, steps: Steps, taken: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        support = categorical_support(following, self.v_min, self.v_max)
        atoms = steps.backup(support.expand_as(following), self.gamma)
        # After a terminal step all atoms are the reward, and logits that may be NaN must not matter.
        ended = steps.discount(self.gamma, following.dtype).unsqueeze(-1) == 0
        probs = torch.where(ended, 0.0, following).softmax(-1)
        target = categorical_projection(atoms, probs, self.v_min, self.v_max)
        cross_entropy = -(target * taken.log_softmax(-1)).sum(-1)
        return cross_entropy, cross_entropy


class QRDQNLoss(_QLoss):
    """Quantile regression Q-learning (Dabney et al., 2018). The loss is summed over the quantiles.

    `network(observation)` returns `[*batch, actions, quantiles]`, and `kappa` is that of `quantile_loss`. The
    priority is the mean over the quantiles.
    """

    _per_action = ("quantiles",)

    def __init__(self, network: nn.Module, *, kappa: float = 1.0, **options: Any) -> None:
        super().__init__(network, **options)
        self.kappa = kappa

    def action_values(self, output: Tensor) -> Tensor:
        return output.mean(-1)

    def _compare(self, steps: Steps, taken: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        error = quantile_loss(taken, steps.backup(following, self.gamma), kappa=self.kappa)
        return error * taken.shape[-1], error
