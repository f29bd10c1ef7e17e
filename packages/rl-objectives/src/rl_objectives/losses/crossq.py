"""CrossQ: SAC with batch normalisation in place of target networks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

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

    def _critic_term(self, steps: Steps) -> LossOutput:
        with torch.no_grad():
            _, next_action, entropy = self._sample(steps, following=True)
        observations = _join(steps.critic_observation(), steps.critic_observation(following=True))
        mask = None if steps.mask is None else _join(steps.mask, steps.mask)
        with _statistics(self._critic_norms, from_batch=True, mask=mask):
            both = self.critic(observations, _join(steps.action(), next_action))
        values, next_values = self._ensemble(both, (2 * steps.shape[0], *steps.shape[1:])).chunk(2, 1)
        next_value = torch.addcmul(next_values.detach().amin(0), self.alpha, entropy)
        return self._critic_output(steps, values, steps.backup(next_value, self.gamma))
