"""The categorical, normal and tanh-normal policies in NumPy, over a network's outputs `[outputs, rows]`."""

import math
from typing import Any

import numpy as np
import torch

from ..networks.actions import Actions
from ..networks.heads import Actor
from .dense import Array, is_plain

_LOWEST = np.finfo(np.float32).min
_LOG_ROOT_TAU = 0.5 * math.log(2 * math.pi)


def is_simple(actor: Any, actions: Any) -> bool:
    """Whether a plain network gives either one choice, or real numbers with one learned deviation."""
    if type(actor) is not Actor or type(actions) is not Actions or not is_plain(actor.network):
        return False
    return hasattr(actor, "log_std") and not actions.counts if actions.reals else len(actions.counts) == 1


def is_squashed(actor: Any, actions: Any) -> bool:
    """Whether a plain network gives a tanh-normal over real numbers alone."""
    return (
        type(actor) is Actor and actor._real == "squashed" and not actions.counts and is_plain(actor.network)
    )


class Choice:
    def __init__(self, logits: Array, legal: Array | None) -> None:
        self._logits = logits = logits if legal is None else np.where(legal, logits, _LOWEST)
        shifted = logits - logits.max(0)
        self._log_probs = shifted - np.log(np.exp(shifted).sum(0))
        self._rows = np.arange(logits.shape[1])

    def sample(self) -> Array:
        noise = torch.empty(self._logits.shape[::-1]).exponential_().numpy()
        return (self._logits.T - np.log(noise)).argmax(1)

    def log_prob(self, action: Array) -> Array:
        self._taken = action, self._rows
        return self._log_probs[self._taken]

    def slopes(self, by_log_prob: Array, by_entropy: float) -> tuple[float, Array, None]:
        """The mean entropy, and the slope at the logits from those at the last `log_prob` and that mean."""
        probs, log_probs = np.exp(self._log_probs), np.maximum(self._log_probs, -1e3)
        entropy, weight = -(probs * log_probs).sum(0), by_log_prob
        if by_entropy:
            weight = weight + (log_probs + entropy) * (by_entropy / len(entropy))
        slope = probs * -weight
        slope[self._taken] += by_log_prob
        return float(entropy.sum()) / len(entropy), slope, None


class Gaussian:
    def __init__(self, loc: Array, log_std: Array) -> None:
        self._loc, self._scale = loc, np.exp(log_std)[:, None]
        self._constant = float(log_std.sum()) + _LOG_ROOT_TAU * len(log_std)

    def sample(self) -> Array:
        return (self._loc + self._scale * torch.randn(self._loc.shape[::-1]).numpy().T).T

    def log_prob(self, action: Array) -> Array:
        """`action` is `[rows, reals]`."""
        self._z = (action.T - self._loc) / self._scale
        self._squares = np.square(self._z)
        return -0.5 * self._squares.sum(0) - self._constant

    def slopes(self, by_log_prob: Array, by_entropy: float) -> tuple[float, Array, Array]:
        """As for `Choice`, and the slope at `log_std`."""
        by_log_std = (self._squares - 1) @ by_log_prob + by_entropy
        return self._constant + 0.5 * len(self._loc), self._z * by_log_prob / self._scale, by_log_std


class Squashed:
    """One draw of a tanh-normal, as `[reals, rows]`."""

    def __init__(self, output: Array) -> None:
        loc, wanted = output[: len(output) // 2], output[len(output) // 2 :]
        self._log_std, self._z = (
            np.minimum(np.maximum(wanted, -20), 2),
            torch.randn(loc.shape[::-1]).numpy().T,
        )
        self.free = self._log_std == wanted
        """Where the deviation is within its limits."""
        self.offset = np.exp(self._log_std) * self._z
        """From the mean, before squashing."""
        self._raw = loc + self.offset
        self.action = np.tanh(self._raw)

    def entropy(self) -> Array:
        """Minus the log-probability of the draw."""
        # log(1 - tanh(x)^2) = 2 log 2 - 2 |x| - 2 log(1 + exp(-2 |x|)), which is finite for any x.
        size = np.abs(self._raw)
        terms = self._log_std + 0.5 * self._z * self._z - 2 * (size + np.log1p(np.exp(-2 * size)))
        return terms.sum(0) + (_LOG_ROOT_TAU + 2 * math.log(2)) * len(terms)
