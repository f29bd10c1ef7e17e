"""SAC with batch normalisation: CrossQ, which has no target networks, and XQC."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..functional.values import categorical_mean, categorical_projection, categorical_support
from ..nn import BatchRenorm
from .base import LossOutput
from .critics import Critic
from .soft import SACLoss
from .steps import Steps


def _norms(network: nn.Module) -> list[Any]:
    return [m for m in network.modules() if isinstance(m, BatchRenorm | nn.modules.batchnorm._BatchNorm)]


@contextmanager
def _statistics(norms: list[Any], *, from_batch: bool, mask: Tensor | None = None) -> Iterator[None]:
    """Makes the layers use and track the statistics of the batch's valid steps, or use their running ones."""
    if mask is not None and not all(isinstance(norm, BatchRenorm) for norm in norms):
        raise ValueError("The batch has a mask, but torch's BatchNorm would count padding. Use BatchRenorm.")
    modes = [norm.training for norm in norms]
    try:
        for norm in norms:
            norm.training, norm.mask = from_batch, mask
        yield
    finally:
        for norm, mode in zip(norms, modes, strict=True):
            norm.training, norm.mask = mode, None


def _join(first: Any, second: Any) -> Any:
    """Concatenates observations or actions along the first batch dimension."""
    if isinstance(second, dict):
        return {name: _join(first[name], part) for name, part in second.items()}
    return torch.cat((first, second))


class CrossQLoss(SACLoss):
    """CrossQ (Bhatt et al., 2024). The critic sees this step and the next in one batch, and has no target.

    The loss sets the mode of the batch normalisation layers itself: each network tracks statistics in its
    own term, and uses the running ones in the other's. Padded steps never count.
    """

    _has_target = False

    def __init__(self, actor: nn.Module, critic: Critic, **options: Any) -> None:
        super().__init__(actor, critic, **options)
        self._actor_norms, self._critic_norms = _norms(self.actor), _norms(self.critic)

    def _sample(self, steps: Steps, *, following: bool = False) -> tuple[Any, Any, Tensor]:
        with _statistics(self._actor_norms, from_batch=not following, mask=steps.mask):
            return super()._sample(steps, following=following)

    def _q_values(self, steps: Steps, action: Any) -> Tensor:
        with _statistics(self._critic_norms, from_batch=False):
            return super()._q_values(steps, action)

    def _both(self, steps: Steps, critic: nn.Module, norms: list[Any], next_action: Any) -> Any:
        """The outputs of `critic` for this step and for the next, from one batch."""
        observations = _join(steps.critic_observation(), steps.critic_observation(following=True))
        mask = None if steps.mask is None else _join(steps.mask, steps.mask)
        with _statistics(norms, from_batch=True, mask=mask):
            both = critic(observations, _join(steps.action(), next_action))
        return self._ensemble(both, (2 * steps.shape[0], *steps.shape[1:])).chunk(2, 1)

    def _critic_term(self, steps: Steps) -> LossOutput:
        with torch.no_grad():
            _, next_action, entropy = self._sample(steps, following=True)
        values, next_values = self._both(steps, self.critic, self._critic_norms, next_action)
        next_value = torch.addcmul(next_values.detach().amin(0), self.alpha, entropy)
        return self._critic_output(steps, values, steps.backup(next_value, self.gamma))


class XQCLoss(CrossQLoss):
    """XQC (Palenicek et al., 2025): CrossQ's joint batches, with target networks and a categorical return.

    The critic gives logits `[ensemble, *batch, atoms]`, for returns spaced evenly within `limit` of 0. The
    target is the distribution of the member with the lowest mean.
    """

    _has_target, _per_step = True, "atoms"

    def __init__(self, actor: nn.Module, critic: Critic, *, limit: float = 5.0, **options: Any) -> None:
        super().__init__(actor, critic, **options)
        self._range, self._target_norms = (-limit, limit), _norms(self.target_critic)

    def _actor_estimate(self, values: Tensor) -> Tensor:
        return categorical_mean(values, *self._range).min(0).values

    def _critic_term(self, steps: Steps) -> LossOutput:
        with torch.no_grad():
            _, next_action, entropy = self._sample(steps, following=True)
            following = self._both(steps, self.target_critic, self._target_norms, next_action)[1]
            lowest = categorical_mean(following, *self._range).min(0, keepdim=True)
            probs = following.gather(0, lowest.indices.unsqueeze(-1).expand_as(following[:1]))[0].softmax(-1)
            returns = categorical_support(probs, *self._range) + (self.alpha * entropy).unsqueeze(-1)
            target = categorical_projection(steps.backup(returns, self.gamma), probs, *self._range)
        logits = self._both(steps, self.critic, self._critic_norms, next_action)[0]
        loss = -(target * logits.log_softmax(-1)).sum(-1).mean(0)
        return self._output(steps, "critic_loss", loss, loss, q=lowest.values[0])
