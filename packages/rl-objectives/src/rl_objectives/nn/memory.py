"""Memory over time. Every kind keeps one flat state, which starts as zeros and resets at `is_init`."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .mlp import MLP


class Memory(nn.Module):
    """`output, state = memory(x, state, is_init)`. Step by step gives the same as the whole sequence.

    `x` is `[batch, time, features]`, `state` is `[batch, state_size]` and `is_init` is `[batch, time]`.
    """

    state_size: int
    """The width of the state."""
    out_features: int
    """The width of the output."""

    def forward(self, x: Tensor, state: Tensor, is_init: Tensor) -> tuple[Tensor, Tensor]:
        if x.ndim != 3 or is_init.shape != x.shape[:2] or state.shape != (len(x), self.state_size):
            raise ValueError(
                f"Found x {list(x.shape)}, state {list(state.shape)} and is_init {list(is_init.shape)}, but "
                f"memory takes [batch, time, features], [batch, {self.state_size}] and [batch, time]."
            )
        cuts = self._cuts(is_init)
        if not cuts:
            return self._run(x, torch.where(is_init[:, :1], 0.0, state), is_init)
        lengths = [end - start for start, end in pairwise([0, *cuts, x.shape[1]])]
        outputs = []
        for piece, resets in zip(x.split(lengths, 1), is_init.split(lengths, 1), strict=True):
            output, state = self._run(piece, torch.where(resets[:, :1], 0.0, state), resets)
            outputs.append(output)
        return torch.cat(outputs, 1), state

    def _cuts(self, is_init: Tensor) -> list[int]:
        """The times after 0 at which the sequence is split into pieces for `_run`."""
        raise NotImplementedError

    def _run(self, x: Tensor, state: Tensor, is_init: Tensor) -> tuple[Tensor, Tensor]:
        """Runs one piece. The state is already reset for its first step."""
        raise NotImplementedError


class _Recurrent(Memory):
    """Runs torch's fused kernel from each reset in the batch to the next."""

    def __init__(self, rnn: nn.RNNBase, vectors: int) -> None:
        super().__init__()
        self.rnn = rnn
        self._weights: dict[str, Any] = rnn._parameters  # torch.compile refuses to look inside `rnn`
        self.out_features = rnn.hidden_size
        self.state_size = vectors * rnn.num_layers * rnn.hidden_size

    def _cuts(self, is_init: Tensor) -> list[int]:
        time = is_init.shape[1]
        # Asking a GPU for the resets would wait for it, which only a long sequence repays.
        traced = torch.compiler.is_compiling() or is_in_torch_dispatch_mode()
        if time == 1 or traced or (time <= 128 and not is_init.is_cpu):
            return list(range(1, time))
        return [t for t, reset in enumerate(is_init.any(0).tolist()) if reset and t]

    def _run(self, x: Tensor, state: Tensor, is_init: Tensor) -> tuple[Tensor, Tensor]:
        vectors = state.split(self.out_features, -1)
        if x.shape[1] > 1:
            return self._sequence(x, torch.stack(vectors))
        output, state = self._step(x.squeeze(1), vectors)
        return output.unsqueeze(1), state

    def _layer(self, index: int) -> list[Tensor]:
        return [
            self._weights[f"{name}_l{index}"] for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        ]

    def _step(self, x: Tensor, vectors: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _sequence(self, x: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class LSTM(_Recurrent):
    """An LSTM over `in_features` inputs, with `layers` layers of `hidden` units. Its output is `hidden` wide.

    The state holds every layer's output, then every layer's cell.
    """

    def __init__(self, in_features: int, hidden: int = 128, layers: int = 1) -> None:
        super().__init__(nn.LSTM(in_features, hidden, layers, batch_first=True), vectors=2)

    def _step(self, x: Tensor, vectors: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        new, layers = list(vectors), len(vectors) // 2
        for i in range(layers):
            x, new[layers + i] = torch.lstm_cell(x, (vectors[i], vectors[layers + i]), *self._layer(i))
            new[i] = x
        return x, torch.cat(new, -1)

    def _sequence(self, x: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        output, (hidden, cell) = self.rnn(x, vectors.chunk(2))
        return output, torch.cat((*hidden.unbind(), *cell.unbind()), -1)


class GRU(_Recurrent):
    """A GRU over `in_features` inputs, with `layers` layers of `hidden` units. Its output is `hidden` wide.

    The state holds every layer's output.
    """

    def __init__(self, in_features: int, hidden: int = 128, layers: int = 1) -> None:
        super().__init__(nn.GRU(in_features, hidden, layers, batch_first=True), vectors=1)

    def _step(self, x: Tensor, vectors: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        new = []
        for i, hidden in enumerate(vectors):
            x = torch.gru_cell(x, hidden, *self._layer(i))
            new.append(x)
        return x, torch.cat(new, -1)

    def _sequence(self, x: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        output, hidden = self.rnn(x, vectors)
        return output, torch.cat(hidden.unbind(), -1)


class _AttentionBlock(nn.Module):
    """Pre-norm attention with a learned bias for each head and distance, then a feed-forward layer."""

    def __init__(self, width: int, heads: int, context: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.mix = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), MLP(width, [4 * width], width, "gelu"))
        slopes = 2 ** (-8 * torch.arange(1, heads + 1) / heads)  # ALiBi's (Press et al., 2022), to start with
        self.distance_bias = nn.Parameter(-torch.outer(slopes, torch.arange(context)))

    def forward(self, x: Tensor, past: Tensor, distance: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the normalised inputs of the past and present steps."""
        normed = self.norm(x)
        seen = torch.cat((past, normed), 1)
        query = self.query(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        key, value = self.key_value(seen).unflatten(-1, (2 * self.heads, -1)).transpose(1, 2).chunk(2, 1)
        bias = torch.where(visible.unsqueeze(1), self.distance_bias[:, distance], -torch.inf)
        x = x + self.mix(F.scaled_dot_product_attention(query, key, value, bias).transpose(1, 2).flatten(2))
        return x + self.feed_forward(x), seen


class Transformer(Memory):
    """Causal transformer memory. Each layer attends to the episode's last `context` steps, this one included.

    The state holds each layer's last `context - 1` inputs, then the number of them that are of this episode.

    It maps `in_features` to `hidden`, through `layers` blocks with `heads` heads each. `heads` must divide
    `hidden`.
    """

    def __init__(
        self, in_features: int, hidden: int = 64, layers: int = 2, *, heads: int = 4, context: int = 16
    ) -> None:
        super().__init__()
        if hidden % heads or context < 2:
            raise ValueError(
                f"Found hidden={hidden}, heads={heads} and context={context}, "
                "but heads must divide hidden, and context must be at least 2."
            )
        self.context, self.out_features = context, hidden
        self.state_size = layers * (context - 1) * hidden + 1
        self.embed, self.norm = nn.Linear(in_features, hidden), nn.LayerNorm(hidden)
        self.blocks = nn.ModuleList(_AttentionBlock(hidden, heads, context) for _ in range(layers))

    def _cuts(self, is_init: Tensor) -> list[int]:
        # Attention within a piece is quadratic; pieces of bounded length keep the whole linear in time.
        length = max(self.context, 64)
        return list(range(length, is_init.shape[1], length))

    def _run(self, x: Tensor, state: Tensor, is_init: Tensor) -> tuple[Tensor, Tensor]:
        kept = self.context - 1
        key_time = torch.arange(-kept, x.shape[1], device=x.device)
        time = key_time[kept:]
        episode_start = torch.where(is_init, time, -state[:, -1:].long()).cummax(1).values
        distance = time.unsqueeze(-1) - key_time
        in_window = distance.clamp(0, kept)
        in_episode = key_time >= episode_start.unsqueeze(-1)
        visible = in_episode & (distance == in_window)
        pasts = state[:, :-1].unflatten(-1, (len(self.blocks), kept, -1)).unbind(1)
        still_relevant = in_episode[:, -1, -kept:]
        x, new = self.embed(x), []
        for block, past in zip(self.blocks, pasts, strict=True):
            x, seen = block(x, past, in_window, visible)
            new.append(torch.where(still_relevant.unsqueeze(-1), seen[:, -kept:], 0.0).flatten(1))
        return self.norm(x), torch.cat((*new, still_relevant.sum(1, keepdim=True, dtype=state.dtype)), -1)
