"""Padding, masks and positions.

They come from lengths, never from token values: the padding token is often the end-of-text token, and
may stand inside a prompt.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def pad(rows: Sequence[Sequence[float]], dtype: torch.dtype = torch.long, *, left: bool = False) -> Tensor:
    """`rows` as one tensor `[row, width]`, filled with zeros after each row, or with `left` before it."""
    if not rows:
        return torch.zeros((0, 0), dtype=dtype)
    tensors = [torch.as_tensor(row, dtype=dtype) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_side="left" if left else "right")


def padding_mask(rows: Sequence[Sequence[float]], *, left: bool = False) -> Tensor:
    """True where `pad`, given the same `rows` and `left`, put a row's own entries."""
    return pad([[True] * len(row) for row in rows], torch.bool, left=left)


def position_ids(attended: Tensor) -> Tensor:
    """Positions that count only real tokens, so that padding does not move a sequence."""
    return (attended.cumsum(-1) - 1).clamp(min=0)


def extent(mask: Tensor) -> Tensor:
    """One more than the index of each row's last true entry, or 0 if it has none."""
    return (mask * torch.arange(1, mask.shape[-1] + 1, device=mask.device)).amax(-1)


def last_token(mask: Tensor) -> Tensor:
    """`mask` with only the last true entry of each row left."""
    return mask & (mask.cumsum(-1) == mask.sum(-1, keepdim=True))


def spread(values: Tensor, mask: Tensor) -> Tensor:
    """The inverse of `tensor[mask]`: `values` in the places where `mask` is true, and zeros elsewhere."""
    return values.new_zeros(mask.shape).masked_scatter(mask, values)
