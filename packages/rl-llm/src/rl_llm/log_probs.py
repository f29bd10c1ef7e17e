"""Log-probabilities of tokens, without ever holding logits for the whole batch."""

import math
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

    return _in_chunks(score, hidden, tokens, chunk_size)


def token_divergences(
    hidden: Tensor,
    teacher_hidden: Tensor,
    *,
    head: Callable[[Tensor], Tensor],
    teacher_head: Callable[[Tensor], Tensor],
    beta: float = 0.5,
    temperature: float = 1.0,
    chunk_size: int = 128,
) -> Tensor:
    """The generalised Jensen-Shannon divergence of two models' next tokens (Agarwal et al., 2024).

    `head(hidden)` gives the student's logits and `teacher_head(teacher_hidden)` the teacher's, for
    `chunk_size` rows at a time. Both are divided by `temperature`. With `beta` 0 this is KL(teacher ||
    student), and with 1 it is KL(student || teacher).
    """
    if not 0 <= beta <= 1 or temperature <= 0:
        raise ValueError(f"Found {beta=} and {temperature=}, but need 0 <= beta <= 1 and temperature > 0.")

    def kl(p: Tensor, q: Tensor) -> Tensor:
        return (p.exp() * (p - q)).sum(-1)

    def divergence(rows: Tensor, teacher_rows: Tensor) -> Tensor:
        logits = head(rows), teacher_head(teacher_rows).detach()
        # Models of one tokenizer may pad their output layers to different sizes.
        size = min(each.shape[-1] for each in logits)
        student, teacher = ((widened(each[:, :size]) / temperature).log_softmax(-1) for each in logits)
        if beta in (0, 1):
            return kl(student, teacher) if beta else kl(teacher, student)
        mixture = torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
        return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)

    return _in_chunks(divergence, hidden, teacher_hidden, chunk_size)


def _in_chunks(score: Callable[[Tensor, Tensor], Tensor], first: Tensor, second: Tensor, size: int) -> Tensor:
    *earlier, last = zip(first.split(size), second.split(size), strict=True)
    # The last chunk is the first that the backward pass needs, so it alone keeps its logits.
    return torch.cat([*(checkpoint(score, *chunk, use_reentrant=False) for chunk in earlier), score(*last)])


def widened(values: Tensor) -> Tensor:
    """In float32 at least: half precision is too coarse for a softmax or a regression."""
    return values.to(torch.promote_types(values.dtype, torch.float32))
