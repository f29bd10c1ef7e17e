"""A penalty for leaving the reference model, with a fixed or adaptive weight."""

import math

import torch
from torch import Tensor

from ..masks import last_token


class KLController:
    """The weight `coef` of a KL penalty. With a `target`, it adapts as in Ziegler et al. (2019).

    Over `horizon` samples it changes by about the KL's relative error, which is capped at 20%.
    """

    def __init__(self, coef: float, target: float | None = None, horizon: int = 10_000) -> None:
        if coef < 0 or horizon <= 0 or (target is not None and min(target, coef) <= 0):
            raise ValueError(
                f"Found {coef=}, {target=} and {horizon=}, but all must be positive; coef may be 0 if fixed."
            )
        self.coef, self.target, self.horizon = coef, target, horizon

    def update(self, kl: float, samples: int) -> None:
        """Takes the mean KL of a batch of `samples`. One that is not a number changes nothing."""
        if self.target is not None and not math.isnan(kl):
            error = min(max(float(kl) / self.target - 1, -0.2), 0.2)
            # A batch larger than the horizon must not flip the sign.
            self.coef *= 1 + error * min(samples / self.horizon, 1)

    def penalize(
        self, rewards: Tensor, log_probs: Tensor, reference_log_probs: Tensor, mask: Tensor
    ) -> Tensor:
        """Rewards per token: `-coef` times the log-ratio, plus `rewards` at each row's last masked token."""
        if not (
            log_probs.shape == reference_log_probs.shape == mask.shape and rewards.shape == mask.shape[:-1]
        ):
            shapes = [list(each.shape) for each in (rewards, log_probs, reference_log_probs, mask)]
            raise ValueError(f"Found the shapes {shapes}, but need [n], and [n, token] for the others.")
        mask = mask.bool()
        penalty = torch.where(mask, self.coef * (log_probs - reference_log_probs).detach(), 0.0)
        return torch.where(last_token(mask), rewards.unsqueeze(-1), 0.0) - penalty

    def state_dict(self) -> dict[str, float]:
        """The weight reached so far."""
        return {"coef": self.coef}

    def load_state_dict(self, saved: dict[str, float]) -> None:
        """Goes on from `state_dict()`."""
        self.coef = saved["coef"]
