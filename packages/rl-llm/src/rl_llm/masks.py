"""Masks and positions for left-padded prompts followed by right-padded completions.

They come from lengths, never from token values: the padding token is often the end-of-text token, and
may stand inside a prompt.
"""

import torch
from torch import Tensor


def completion_mask(lengths: Tensor, width: int) -> Tensor:
    """`[..., width]`, true for the first `lengths` tokens. A length counts the terminator."""
    if ((lengths < 0) | (lengths > width)).any():
        found = f"{int(lengths.min())} to {int(lengths.max())}"
        raise ValueError(f"Found lengths from {found}, but they must be between 0 and the width, {width}.")
    return torch.arange(width, device=lengths.device) < lengths.unsqueeze(-1)


def attention_mask(
    prompt_lengths: Tensor, prompt_width: int, completion_lengths: Tensor, completion_width: int
) -> Tensor:
    """`[..., prompt_width + completion_width]`, true for every real token."""
    prompt = completion_mask(prompt_lengths, prompt_width).flip(-1)
    return torch.cat((prompt, completion_mask(completion_lengths, completion_width)), -1)


def position_ids(attended: Tensor) -> Tensor:
    """Positions that count only real tokens, so that left padding does not move a sequence."""
    return (attended.cumsum(-1) - 1).clamp(min=0)
