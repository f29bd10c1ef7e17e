"""Distributions over discrete choices, given by logits in the last dimension."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..shapes import require_same_shape
from .distribution import Distribution, Shape, require_action_shape


def _mask_logits(logits: Tensor, mask: Tensor) -> Tensor:
    require_same_shape(logits=logits, action_mask=mask)
    # The lowest finite number, so that a row with no legal action (a terminal state) gives no NaN.
    return torch.where(mask, logits, torch.finfo(logits.dtype).min)


def _one_hot(index: Tensor, logits: Tensor) -> Tensor:
    return logits.new_zeros((*index.shape, logits.shape[-1])).scatter_(-1, index.unsqueeze(-1), 1.0)


class Categorical(Distribution):
    """One of n choices, as an integer. `logits` is `[*batch, n]`, and an action is `[*batch]`."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        self._log_probs: Tensor | None = None

    @property
    def log_probs(self) -> Tensor:
        """The log-probability of every choice."""
        if self._log_probs is None:
            self._log_probs = self.logits.log_softmax(-1)
        return self._log_probs

    @property
    def probs(self) -> Tensor:
        """The probability of every choice."""
        return self.log_probs.exp()

    @property
    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def _perturbed(self, shape: Shape) -> Tensor:
        """The logits plus Gumbel noise: their argmax is a sample."""
        dtype = torch.promote_types(self.logits.dtype, torch.float32)
        noise = self.logits.new_empty((*shape, *self.logits.shape), dtype=dtype).exponential_()
        return self.logits - noise.log_()

    def sample(self, shape: Shape = ()) -> Tensor:
        return self._perturbed(shape).argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        require_action_shape(action, self.logits.shape[:-1])
        log_probs = self.log_probs
        if action.ndim >= log_probs.ndim:
            log_probs = log_probs.expand(*action.shape, -1)
        return log_probs.gather(-1, action.long().unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        # The clamp only meets choices of probability 0, and keeps their products and gradients finite.
        return -(self.probs * self.log_probs.clamp(min=-1e3)).sum(-1)

    def max_entropy(self) -> Tensor:
        """The entropy of a uniform choice among the legal actions."""
        legal = self.logits > torch.finfo(self.logits.dtype).min
        return legal.sum(-1, dtype=self.logits.dtype).clamp(min=1).log()

    def masked(self, mask: Tensor) -> "Categorical":
        return Categorical(_mask_logits(self.logits, mask))


class Ordinal(Categorical):
    """One of n ordered choices, where neighbours get similar probabilities (Tang and Agrawal, 2020).

    `scores` is `[*batch, n]`. Each score says how much likelier a choice is than the one before, in logits.
    """

    def __init__(self, scores: Tensor) -> None:
        # The paper's sum of log sigmoid(s) up to i and log(1 - sigmoid(s)) after it is this plus a constant.
        super().__init__(scores.cumsum(-1))


class OneHot(Categorical):
    """One of n choices, as a one-hot vector in the dtype of the logits."""

    @property
    def mode(self) -> Tensor:
        return _one_hot(self.logits.argmax(-1), self.logits)

    def sample(self, shape: Shape = ()) -> Tensor:
        return _one_hot(super().sample(shape), self.logits)

    def log_prob(self, action: Tensor) -> Tensor:
        require_action_shape(action, self.logits.shape)
        return super().log_prob(action.max(-1).indices)

    def masked(self, mask: Tensor) -> "OneHot":
        return OneHot(_mask_logits(self.logits, mask))


class MultiCategorical(Distribution):
    """Independent choices: `[..., sum(counts)]` logits and masks, `[..., len(counts)]` integer actions."""

    def __init__(self, logits: Tensor, counts: Sequence[int] | Tensor) -> None:
        self.logits = logits
        self.counts = counts.flatten().tolist() if isinstance(counts, Tensor) else list(counts)
        if sum(self.counts) != logits.shape[-1]:
            raise ValueError(f"Found {logits.shape[-1]} logits, but counts {self.counts} need their sum.")
        self._choices = Categorical(self._to_grid(logits))

    def _to_grid(self, flat: Tensor) -> Tensor:
        """`[..., sum(counts)]` as `[..., len(counts), max(counts)]`, padded with -inf."""
        widest = max(self.counts)
        if min(self.counts) == widest:
            return flat.unflatten(-1, (len(self.counts), widest))
        rows = flat.split(self.counts, -1)
        return torch.stack([F.pad(row, (0, widest - row.shape[-1]), value=-torch.inf) for row in rows], -2)

    @property
    def mode(self) -> Tensor:
        return self._choices.mode

    def sample(self, shape: Shape = ()) -> Tensor:
        return self._choices.sample(shape)

    def log_prob(self, action: Tensor) -> Tensor:
        return self._choices.log_prob(action).sum(-1)

    def entropy(self) -> Tensor:
        return self._choices.entropy().sum(-1)

    def max_entropy(self) -> Tensor:
        """The entropy of a uniform choice among the legal actions."""
        return self._choices.max_entropy().sum(-1)

    def masked(self, mask: Tensor) -> "MultiCategorical":
        return MultiCategorical(_mask_logits(self.logits, mask), self.counts)


class GumbelSoftmax(MultiCategorical):
    """One-hot samples that carry the gradient of a softmax at `temperature` (Jang et al., 2017).

    With `counts` it makes several independent choices, and an action is their one-hot vectors in a row.
    """

    def __init__(
        self, logits: Tensor, counts: Sequence[int] | Tensor | None = None, *, temperature: float = 1.0
    ) -> None:
        super().__init__(logits, [logits.shape[-1]] if counts is None else counts)
        self.temperature = temperature

    def _to_flat(self, grid: Tensor) -> Tensor:
        if min(self.counts) == max(self.counts):
            return grid.flatten(-2)
        return torch.cat([row[..., :n] for row, n in zip(grid.unbind(-2), self.counts, strict=True)], -1)

    @property
    def mode(self) -> Tensor:
        return self._to_flat(_one_hot(self._choices.mode, self._choices.logits))

    def sample(self, shape: Shape = ()) -> Tensor:
        return self._to_flat(_one_hot(self._choices.sample(shape), self._choices.logits))

    def rsample(self, shape: Shape = ()) -> Tensor:
        perturbed = self._choices._perturbed(shape)
        best, index = perturbed.detach().max(-1)
        if self.temperature != 1:
            # Shifted first, or a row with no legal action would overflow.
            perturbed = (perturbed - best.unsqueeze(-1)) / self.temperature
        soft = perturbed.softmax(-1).to(self.logits.dtype)
        return self._to_flat(_one_hot(index, soft) + (soft - soft.detach()))

    def log_prob(self, action: Tensor) -> Tensor:
        require_action_shape(action, self.logits.shape)
        return super().log_prob(self._to_grid(action.detach().float()).argmax(-1))

    def masked(self, mask: Tensor) -> "GumbelSoftmax":
        return GumbelSoftmax(_mask_logits(self.logits, mask), self.counts, temperature=self.temperature)
