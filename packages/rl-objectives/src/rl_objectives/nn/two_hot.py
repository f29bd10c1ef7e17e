"""Regression as classification: a number of any size as its two neighbours among fixed bins."""

import torch
from torch import Tensor, nn

from ..functional import symexp
from ..shapes import require_same_shape


class TwoHot:
    """A distribution over numbers: `[..., bins]` logits for an ascending `support` that is symmetric."""

    def __init__(self, logits: Tensor, support: Tensor) -> None:
        self.logits, self.support = logits, support

    @property
    def mean(self) -> Tensor:
        """The expected number, `[...]`."""
        probs, half = self.logits.softmax(-1), len(self.support) // 2
        # Mirror bins cancel first. The outer ones are so large that a plain sum would drown in rounding.
        return (probs[..., -half:] - probs[..., :half].flip(-1)) @ self.support[-half:]

    def log_prob(self, value: Tensor) -> Tensor:
        """Minus the cross-entropy from the mix of two neighbouring bins whose mean is `value`."""
        require_same_shape(prediction=self.logits[..., 0], value=value)
        support, value = self.support, value.detach().to(self.support.dtype).unsqueeze(-1).contiguous()
        above = torch.bucketize(value, support).clamp(1, len(support) - 1)
        pair = torch.cat((above - 1, above), -1)
        low, high = support[pair].unbind(-1)
        share = ((value.squeeze(-1) - low) / (high - low)).clamp(0, 1)
        below, above = self.logits.log_softmax(-1).gather(-1, pair).unbind(-1)
        return below.lerp(above, share)


class TwoHotHead(nn.Module):
    """From `[*batch, in_features]` to a `TwoHot` with `bins` bins.

    The bins are evenly spaced in symlog, from `-limit` to `limit`, so they reach to about ±e^`limit`. The
    head starts with zero weights, and so with a mean of exactly 0.
    """

    support: Tensor

    def __init__(self, in_features: int, bins: int = 255, limit: float = 20.0) -> None:
        super().__init__()
        if bins < 2 or not 0 < limit <= 80:
            raise ValueError(f"Found {bins} bins and limit {limit}, but need 2 or more and 0 < limit <= 80.")
        self.linear = nn.Linear(in_features, bins)
        for parameter in self.linear.parameters():
            nn.init.zeros_(parameter)
        steps = torch.arange(1 - bins, bins, 2, dtype=torch.float64) / (bins - 1)
        self.register_buffer("support", symexp(steps * limit).to(self.linear.weight.dtype), persistent=False)

    def forward(self, features: Tensor) -> TwoHot:
        return TwoHot(self.linear(features), self.support)
