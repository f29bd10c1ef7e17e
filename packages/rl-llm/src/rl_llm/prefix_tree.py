"""Sequences as one row of tokens in which every common prefix stands once.

Each token attends to its ancestors and keeps its own position, so one ordinary forward and backward pass
gives what separate passes would. A group's prompt, and the system prompt of all groups, is computed once.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .masks import extent


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the longest common prefix."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def needed_tokens(tokens: Tensor, mask: Tensor) -> list[list[int]]:
    """Each row of `[..., token]`, up to its last masked token."""
    rows, lengths = tokens.flatten(0, -2).tolist(), extent(mask).flatten().tolist()
    return [row[:length] for row, length in zip(rows, lengths, strict=True)]


class PrefixTree:
    """`tokens` and `positions` of the nodes, and for each sequence the `paths` of its nodes' indices."""

    def __init__(self, sequences: Sequence[list[int]]) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.paths: list[list[int]] = [[] for _ in sequences]
        # In sorted order a sequence shares most with the one before it, and nodes are numbered depth first:
        # the descendants of a node are those from it up to its end.
        self._ends: list[int] = []
        path: list[int] = []
        previous: list[int] = []
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = sequences[index]
            shared, start = common_length(previous, sequence), len(self.tokens)
            self.tokens += sequence[shared:]
            self.positions += range(shared, len(sequence))
            self._ends += [0] * (len(sequence) - shared)
            path = self.paths[index] = [*path[:shared], *range(start, len(self.tokens))]
            for node in path:
                self._ends[node] = len(self.tokens)
            previous = sequence

    def visible(self, device: torch.device) -> Tensor:
        """`[node, node]`: whether the second is the first or one of its ancestors."""
        nodes = torch.arange(len(self.tokens), device=device)
        return (nodes <= nodes[:, None]) & (nodes[:, None] < torch.tensor(self._ends, device=device))


def micro_batches(
    tokens: Tensor, mask: Tensor, limit: int, *, share_prefixes: bool = True
) -> list[list[int]]:
    """Indices into the first dimension, in lists that each cost the model at most `limit` tokens.

    Rows with a common prefix are put together, and it counts once with `share_prefixes`; else padding counts.
    A row of `tokens` over the limit stands alone. A row with nothing in `mask` is left out.
    """
    if not len(tokens):
        return []
    sequences = needed_tokens(tokens, mask)
    each = len(sequences) // len(tokens)
    rows = [sequences[start : start + each] for start in range(0, len(sequences), each)]
    parts: list[list[int]] = []
    used = longest = 0
    for index in sorted((index for index, row in enumerate(rows) if any(row)), key=rows.__getitem__):
        row, width = rows[index], max(map(len, rows[index]))
        if parts:
            longest = max(longest, width)
            used += _new_tokens(rows[parts[-1][-1]][-1], row)
            if (used if share_prefixes else (len(parts[-1]) + 1) * each * longest) <= limit:
                parts[-1].append(index)
                continue
        parts.append([index])
        used, longest = _new_tokens([], row), width
    return parts


def _new_tokens(previous: list[int], sequences: list[list[int]]) -> int:
    pairs = zip([previous, *sequences], sequences, strict=False)
    return sum(len(sequence) - common_length(before, sequence) for before, sequence in pairs)
