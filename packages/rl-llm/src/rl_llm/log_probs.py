"""Log-probabilities of tokens, without ever holding logits for the whole batch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def token_log_probs(
    hidden: Tensor,
    tokens: Tensor,
    *,
    head: Callable[[Tensor], Tensor],
    temperature: float = 1.0,
    chunk_size: int = 256,
) -> Tensor:
    """The log-probability of `tokens[i]` under `head(hidden[i]) / temperature`, in float32 or wider.

    At most `chunk_size` rows of logits exist at a time, in the backward pass too.
    """
    if hidden.shape[:-1] != tokens.shape or tokens.ndim != 1:
        raise ValueError(
            f"Found hidden {list(hidden.shape)} and tokens {list(tokens.shape)}, "
            "but need [token, width] and [token]."
        )
    if temperature <= 0 or chunk_size < 1:
        raise ValueError(f"Found {temperature=} and {chunk_size=}, but both must be positive.")

    def score(rows: Tensor, targets: Tensor) -> Tensor:
        logits = widened(head(rows))
        if temperature != 1:
            logits = logits / temperature
        return -torch.nn.functional.cross_entropy(logits, targets, reduction="none")

    *earlier, last = zip(hidden.split(chunk_size), tokens.split(chunk_size), strict=True)
    # The last chunk is the first that the backward pass needs, so it alone keeps its logits.
    return torch.cat([*(checkpoint(score, *chunk, use_reentrant=False) for chunk in earlier), score(*last)])


def widened(values: Tensor) -> Tensor:
    """In float32 at least: half precision is too coarse for a softmax or a regression."""
    return values.to(torch.promote_types(values.dtype, torch.float32))
