"""What every loss shares: its options, its result and its reduction."""

from dataclasses import dataclass
from typing import Any, Literal

from tensordict import TensorDictBase
from torch import Tensor, nn

from ..nn import Target, masked
from .keyed import plain
from .steps import Keys, Steps, constant

Reduction = Literal["mean", "sum", "none"]


@dataclass(frozen=True)
class LossOutput:
    """What a loss returns. Adding two adds their losses and joins their metrics."""

    loss: Tensor
    """What to minimise: a scalar, or one number for each step with `reduction="none"`."""
    metrics: dict[str, Tensor]
    """Detached scalars, for logs."""
    priority: Tensor | None = None
    """A detached error for each step, for prioritized replay. Not every loss has one."""

    def __add__(self, other: "LossOutput") -> "LossOutput":
        priority = other.priority if self.priority is None else self.priority
        return LossOutput(self.loss + other.loss, {**self.metrics, **other.metrics}, priority)


class Loss(nn.Module):
    """The base of all losses. Call one with a TensorDict of any batch shape, and it returns a `LossOutput`.

    It never changes the batch. Each step's loss is multiplied by the batch's `weight`, and is 0 where its
    `mask` is false. A network may also be a `TensorDictModule`, such as TorchRL's actors and value operators.

    Args:
        keys: Where the entries are in the batch, if not under the usual names.
        reduction: "mean" divides the sum of the steps' losses by the number of valid steps. The others are
            "sum" and "none".
    """

    def __init__(self, *, keys: Keys | None = None, reduction: Reduction = "mean") -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"Unknown reduction {reduction!r}. Choose from 'mean', 'sum' and 'none'.")
        self.keys, self.reduction = keys or Keys(), reduction

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, plain(value))

    def update_targets(self, tau: float = 1.0) -> None:
        """Moves each target network a share `tau` of the way to its online network."""
        for child in self.children():
            if isinstance(child, Target):
                child.update(tau)

    def _output(
        self, steps: Steps, name: str, loss: Tensor, priority: Tensor | None = None, **metrics: Tensor
    ) -> LossOutput:
        """Reduces a per-step loss, reported as the metric `name`. Per-step metrics are averaged."""
        if steps.weight is not None:
            loss = loss * steps.weight
        reduced = mean = steps.mean(loss)
        if self.reduction != "mean":
            reduced = steps.valid(loss) if self.reduction == "none" else steps.valid(loss).sum()
        report = {name: mean.detach()}
        for metric, value in metrics.items():
            report[metric] = steps.mean(constant(value)) if value.ndim else constant(value)
        return LossOutput(reduced, report, None if priority is None else steps.valid(constant(priority)))


class ActorCriticLoss(Loss):
    """The sum of an actor term and a critic term, which can also be computed, and overridden, apart."""

    def forward(self, batch: TensorDictBase) -> LossOutput:
        return self.critic_loss(batch) + self.actor_loss(batch)

    def actor_loss(self, batch: TensorDictBase) -> LossOutput:
        """The actor's term, and the temperature's if there is one. The critic gets no gradient from it."""
        return self._actor_term(Steps(batch, self.keys))

    def critic_loss(self, batch: TensorDictBase) -> LossOutput:
        """The critic's term. The actor gets no gradient from it."""
        return self._critic_term(Steps(batch, self.keys))

    def _actor_term(self, steps: Steps) -> LossOutput:
        raise NotImplementedError

    def _critic_term(self, steps: Steps) -> LossOutput:
        raise NotImplementedError


def policy(actor: nn.Module, steps: Steps, *, following: bool = False) -> Any:
    """The actor's distribution over the legal actions, at this step or the following one."""
    return masked(actor(steps.observation(following=following)), steps.action_mask(following=following))


def require_gamma(gamma: float) -> float:
    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma is {gamma}, but must be between 0 and 1.")
    return gamma
