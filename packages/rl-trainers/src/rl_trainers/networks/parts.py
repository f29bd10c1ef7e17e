"""The parts of an encoder: one for each kind of entry. Each takes the leaves that its `Entry` names."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_objectives.functional import symlog
from rl_objectives.nn import MLP, RunningMoments, init_orthogonal
from rl_specs import Categorical, MultiCategorical, Spec

from .images import ImageNetwork, image_network
from .kinds import Entry, channels_last, extent, image_shape
from .leaves import category_counts
from .widths import Joined

_LARGEST_VECTOR = 2**14


class Part(nn.Module):
    out_features: int
    sizes: dict[str, Any] = {}  # noqa: RUF012 (a part that has sizes gets its own)

    def observe(self, *leaves: Tensor, mask: Tensor | None) -> None:
        """Adds the steps that `mask` marks to the running statistics, if there are any."""

    def standardised(self, *leaves: Tensor) -> tuple[Tensor, ...]:
        """The leaves in their own shapes, with only the running statistics applied."""
        return leaves


def vector_part(spec: Spec, normalize: bool, *, by_column: bool = False) -> "Numbers | Categories":
    if isinstance(spec, Categorical | MultiCategorical):
        return Categories(spec)
    return Numbers(spec, normalize and not category_counts(spec), by_column=by_column)


class Numbers(Part):
    """With `by_column` all rows share their statistics, so standardising does not depend on their order."""

    def __init__(self, spec: Spec, normalize: bool, *, by_column: bool = False) -> None:
        super().__init__()
        self._rank, self.out_features = len(spec.shape), spec.shape.numel()
        self._columns = spec.shape[-1] if by_column and self._rank > 1 else None
        self.moments = RunningMoments(self._columns or self.out_features) if normalize else None

    def flatten(self, value: Tensor) -> Tensor:
        if self._rank != 1:
            value = value.reshape(*value.shape[: value.ndim - self._rank], self.out_features)
        return value.float()

    def forward(self, value: Tensor) -> Tensor:
        if self.moments is None:
            return self.flatten(value)
        return (
            self.flatten(self.moments(value.float())) if self._columns else self.moments(self.flatten(value))
        )

    def observe(self, *leaves: Tensor, mask: Tensor | None) -> None:
        if self.moments is not None:
            self.moments.update(leaves[0] if self._columns else self.flatten(leaves[0]), mask)

    def standardised(self, *leaves: Tensor) -> tuple[Tensor, ...]:
        return leaves if self.moments is None else (self(leaves[0]).reshape(leaves[0].shape),)


class Categories(Part):
    offsets: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.counts = category_counts(spec)
        counts = torch.tensor(self.counts)
        self._rank, self.out_features = len(spec.shape), int(counts.sum())
        self.register_buffer("offsets", counts.cumsum(0) - counts, persistent=False)

    def forward(self, value: Tensor) -> Tensor:
        batch = value.shape[: value.ndim - self._rank]
        columns = value.reshape(*batch, len(self.counts)).long() + self.offsets
        return torch.zeros(*batch, self.out_features, device=value.device).scatter_(-1, columns, 1.0)


class Image(Part):
    """Without a `kind` of network it only knows the image's layout."""

    def __init__(self, entry: Entry, kind: ImageNetwork | None, sizes: dict[str, Any]) -> None:
        super().__init__()
        shape, self.scale = entry.spec.shape, entry.scale
        self._rank, self._channels_last = len(shape), channels_last(shape)
        self.shape, self.out_features = image_shape(shape), 0
        if kind is not None:
            self.network, self.sizes = image_network(self.shape, kind, **sizes)
            self.out_features = self.sizes["image_features"]

    def planes(self, image: Tensor) -> Tensor:
        """`[*batch, channels, height, width]`, whatever the env's layout."""
        batch = image.shape[: image.ndim - self._rank]
        if self._channels_last:
            image = image.movedim(-1, -3)
        planes = image.reshape(*batch, *self.shape)
        return planes if self.scale is None else planes.float() * self.scale

    def forward(self, image: Tensor) -> Tensor:
        return self.network(self.planes(image))


class Grid(Image):
    """A board or a small picture: its numbers as a vector, beside what convolutions make of them."""

    def __init__(self, entry: Entry, normalize: bool, kind: ImageNetwork, sizes: dict[str, Any]) -> None:
        super().__init__(entry, kind, sizes)
        spec = entry.spec
        self.width = spec.shape.numel() * (spec.shape.numel() <= _LARGEST_VECTOR)
        """Of the vector, which a very large grid goes without."""
        self.out_features = Joined(self.out_features, self.width)
        self.moments = RunningMoments(self.shape) if normalize and not category_counts(spec) else None
        self._compress = max(map(abs, extent(spec))) >= 255

    def planes(self, image: Tensor) -> Tensor:
        planes = super().planes(image).float()
        if self.moments is not None:
            return self.moments(planes)
        # A byte may hold a small code or a bright pixel. In logarithms, both are of a size to learn from.
        return symlog(planes) if self._compress else planes

    def forward(self, image: Tensor) -> Tensor:
        planes = self.planes(image)
        features = self.network(planes)
        return torch.cat((features, planes.flatten(-3)), -1) if self.width else features

    def observe(self, *leaves: Tensor, mask: Tensor | None) -> None:
        if self.moments is not None:
            self.moments.update(super().planes(leaves[0]), mask)


class Entities(Part):
    """Deep Sets (Zaheer et al., 2017): one network for every row, then the rows' mean, maximum and number.

    Rows that the mask leaves out count for nothing. Without a `width` it only keeps the statistics.
    """

    def __init__(self, entry: Entry, normalize: bool, width: int | None) -> None:
        super().__init__()
        self.rows, self._rank = entry.spec.shape[0], entry.spec.ndim
        columns: list[Any] = [vector_part(_row(spec), normalize) for spec in entry.leaves.values()]
        self.columns, self.out_features = nn.ModuleList(columns), 0
        self.row_width = sum(column.out_features for column in columns)
        if width is not None:
            self.network = init_orthogonal(MLP(self.row_width, [width, width], None, "relu"))
            self.out_features, self.sizes = Joined(width, width, 1), {"latent_size": width}

    def table(self, *leaves: Tensor) -> tuple[Tensor, Tensor]:
        """The rows `[..., rows, row_width]`, with zeros for absent ones, and the flags `[..., rows, 1]`."""
        present = self._present(leaves).unsqueeze(-1)
        rows = [column(leaf) for column, leaf in zip(self.columns, leaves, strict=False)]
        return torch.where(present, torch.cat(rows, -1), 0.0), present

    def forward(self, *leaves: Tensor) -> Tensor:
        rows, present = self.table(*leaves)
        # After a ReLU no feature is below 0, so zeros do not change the maximum.
        features = torch.where(present, self.network(rows), 0.0)
        count = present.float().sum(-2)
        return torch.cat((features.sum(-2) / count.clamp(min=1), features.amax(-2), count / self.rows), -1)

    def observe(self, *leaves: Tensor, mask: Tensor | None) -> None:
        present = self._present(leaves)
        columns: Any = self.columns
        for column, leaf in zip(columns, leaves, strict=False):
            column.observe(leaf, mask=present if mask is None else present & mask.unsqueeze(-1))

    def standardised(self, *leaves: Tensor) -> tuple[Tensor, ...]:
        present, columns = self._present(leaves), []
        for number, leaf in enumerate(leaves[: len(self.columns)]):
            column: Any = self.columns[number]
            flags = present.reshape(*present.shape, *[1] * (leaf.ndim - present.ndim))
            (value,) = column.standardised(leaf)
            columns.append(leaf if value is leaf else torch.where(flags, value, 0.0))
        return (*columns, *leaves[len(columns) :])

    def _present(self, leaves: tuple[Tensor, ...]) -> Tensor:
        shape = leaves[0].shape[: leaves[0].ndim - self._rank + 1]
        if len(leaves) > len(self.columns):
            return leaves[-1].reshape(shape).bool()
        return torch.ones(shape, dtype=torch.bool, device=leaves[0].device)


def _row(spec: Any) -> Spec:
    return MultiCategorical(spec.counts.amax(0)) if isinstance(spec, MultiCategorical) else spec[0]


class Words(Part):
    """Which runs of 3 and of 8 bytes a text holds, hashed into flags. The longer ones tell word order."""

    _RUNS, _PRIME, _FLAGS = (3, 8), 65_521, 512

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self._rank, self.out_features = spec.ndim, self._FLAGS * spec.shape[:-1].numel()

    def forward(self, text: Tensor) -> Tensor:
        length, longest = text.shape[-1], max(self._RUNS)
        padded = F.pad(text.long(), (0, longest))
        code, columns = padded[..., :length], []
        for offset in range(1, longest):
            code = (code * 263 + padded[..., offset : offset + length]) % self._PRIME
            if offset + 1 in self._RUNS:
                # Padding goes to a spare column.
                columns.append(torch.where(text > 0, code % self._FLAGS, self._FLAGS))
        flags = torch.zeros(*text.shape[:-1], self._FLAGS + 1, device=text.device)
        flags = flags.scatter_(-1, torch.cat(columns, -1), 1.0)[..., :-1]
        return flags.reshape(*text.shape[: text.ndim - self._rank], self.out_features)
