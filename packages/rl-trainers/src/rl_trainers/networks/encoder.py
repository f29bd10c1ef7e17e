"""Any observation to one vector of features."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rl_objectives.nn import MLP, SimBa
from rl_specs import Categorical, Composite, MultiCategorical, Spec

from .images import ImageNetwork
from .kinds import Entry, is_image
from .leaves import Path, dotted, pick
from .own import OwnNetwork
from .parts import Entities, Grid, Image, Part, Words, vector_part
from .reading import Reading
from .widths import Joined

__all__ = ["ENCODERS", "Encoder", "is_image"]

ENCODERS = ("none", "mlp", "simba")


class Encoder(nn.Module):
    """Reads each of `entries`, by default all of `spec`, with the part for its kind, and joins the features.

    The other keywords are the settings of `AgentConfig`. `sizes` holds those that shaped this network.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        normalize: bool,
        images: ImageNetwork,
        entries: Sequence[Entry] | None = None,
        encoder: str = "none",
        encoder_options: Mapping[str, Any] | None = None,
        latent_size: int = 128,
        simba_blocks: int = 2,
        activation: str = "relu",
        network_version: int = 2,
        **image_sizes: Any,
    ) -> None:
        super().__init__()
        entries = Reading(spec, network_version=network_version).entries if entries is None else entries
        self._paths = [entry.path for entry in entries]
        self._leaves = [entry.paths for entry in entries]
        self.names = [dotted("observation", path) for paths in self._leaves for path in paths]
        self._own = encoder not in ENCODERS
        if self._own:
            parts = [_statistics_of(entry, normalize, by_column=network_version > 1) for entry in entries]
        else:
            parts = [_part_of(entry, normalize, images, image_sizes, latent_size) for entry in entries]
        self.parts: Any = nn.ModuleList(parts)
        self.sizes = {name: size for part in parts for name, size in part.sizes.items()}
        width = Joined(*(part.out_features for part in parts), names=self._paths)
        self.body: Any = None
        if self._own:
            read = dict.fromkeys(path for paths in self._leaves for path in paths)
            shown = spec.select(*read) if isinstance(spec, Composite) else spec
            self.body = OwnNetwork(encoder, shown, encoder_options or {})
        elif encoder == "mlp":
            self.body = MLP(width, [latent_size], None, activation)
            self.sizes |= {"latent_size": latent_size}
        elif encoder == "simba":
            self.body = SimBa(width, latent_size, simba_blocks)
            self.sizes |= {"latent_size": latent_size, "simba_blocks": simba_blocks}
        self.out_features: int = width if self.body is None else Joined(self.body.out_features)

    def forward(self, observation: Any) -> Tensor:
        if self._own:
            return self.body(self._standardised(observation))
        features = [part(*leaves) for part, leaves in zip(self.parts, self.picked(observation), strict=True)]
        joined = features[0] if len(features) == 1 else torch.cat(features, -1)
        return joined if self.body is None else self.body(joined)

    def columns(self, path: Path) -> slice | None:
        """Where the features of the entry at `path` lie in the output, unless a body mixes them."""
        if self.body is not None or path not in self._paths:
            return None
        widths = [int(part.out_features) for part in self.parts[: self._paths.index(path) + 1]]
        return slice(sum(widths[:-1]), sum(widths))

    def picked(self, observation: Any) -> list[list[Tensor]]:
        """The leaves that each part reads."""
        return [[pick(observation, path) for path in paths] for paths in self._leaves]

    def _standardised(self, observation: Any) -> Any:
        """What is read of the observation, in its own structure, with only the running statistics applied."""
        values: dict[Any, Tensor] = {}
        for part, paths, leaves in zip(self.parts, self._leaves, self.picked(observation), strict=True):
            values |= zip(paths, part.standardised(*leaves), strict=True)
        return values[()] if () in values else observation.empty().update(values)

    def observe(self, observation: Any, mask: Tensor | None = None) -> None:
        """Adds to the running statistics, if there are any. Nothing else changes them."""
        for part, leaves in zip(self.parts, self.picked(observation), strict=True):
            part.observe(*leaves, mask=mask)


def _part_of(entry: Entry, normalize: bool, images: ImageNetwork, sizes: dict[str, Any], width: int) -> Part:
    match entry.kind:
        case "image":
            return Image(entry, images, sizes)
        case "grid":
            return Grid(entry, normalize, images, sizes)
        case "entities":
            return Entities(entry, normalize, width)
        case "text":
            return Words(entry.spec)
    return vector_part(entry.spec, normalize)


def _statistics_of(entry: Entry, normalize: bool, *, by_column: bool) -> Part:
    """The part that stands before a user's network, which gets whatever is shaped like an image as it is."""
    if entry.kind == "entities":
        return Entities(entry, normalize, None)
    if entry.kind == "text":
        return Words(entry.spec)
    categories = isinstance(entry.spec, Categorical | MultiCategorical)
    if entry.kind != "vector" or (is_image(entry.spec) and not categories):
        return Image(entry, None, {})
    return vector_part(entry.spec, normalize, by_column=by_column)
