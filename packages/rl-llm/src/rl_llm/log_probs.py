"""Log-probabilities of tokens, without ever holding logits for the whole batch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def token_log_probs(
    hidden: Tensor,
    tokens: Tensor,
    mask: Tensor | None = None,
    *,
    head: Callable[[Tensor], Tensor] | None = None,
    temperature: float = 1.0,
    chunk_size: int = 256,
) -> Tensor:
    """The log-probability of `tokens[..., t]` under `head(hidden[..., t, :]) / temperature`.

    `hidden[..., t, :]` is the state that predicts that token: the model's output one position earlier.
    Without `head` it is the logits. Only positions where `mask` is true are computed; the others give 0.
    At most `chunk_size` rows of logits exist at a time, in the backward pass too, in float32 or wider.
    """
    mask = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask.bool()
    if not hidden.shape[:-1] == tokens.shape == mask.shape:
        raise ValueError(
            f"Found hidden {list(hidden.shape)}, tokens {list(tokens.shape)} and mask {list(mask.shape)}, "
            "but they must agree except for the last dimension of hidden."
        )
    if temperature <= 0 or chunk_size < 1:
        raise ValueError(f"Found {temperature=} and {chunk_size=}, but both must be positive.")

    def score(rows: Tensor, targets: Tensor) -> Tensor:
        logits = rows if head is None else head(rows)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if temperature != 1:
            logits = logits / temperature
        return -torch.nn.functional.cross_entropy(logits, targets, reduction="none")

    chunks = list(zip(hidden[mask].split(chunk_size), tokens[mask].long().split(chunk_size), strict=True))
    if len(chunks) > 1 and torch.is_grad_enabled():
        scores = torch.cat([checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks])
    else:
        scores = torch.cat([score(*chunk) for chunk in chunks])
    return scores.new_zeros(mask.shape).masked_scatter(mask, scores)
