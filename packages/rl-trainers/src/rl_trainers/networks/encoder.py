"""Any observation to one vector of features."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rl_objectives.nn import MLP, RunningMoments, SimBa
from rl_specs import Categorical, MultiCategorical, Spec

from .images import ImageNetwork, image_network
from .leaves import category_counts, leaves, pick
from .own import OwnNetwork
from .widths import Joined

ENCODERS = ("none", "mlp", "simba")


class Encoder(nn.Module):
    """Categories become one-hot, images go through a conv net, and all other numbers are flattened.

    The keywords are the settings of `AgentConfig`. `sizes` holds those that shaped this network, as built.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        normalize: bool,
        images: ImageNetwork,
        encoder: str = "none",
        encoder_options: Mapping[str, Any] | None = None,
        latent_size: int = 128,
        simba_blocks: int = 2,
        activation: str = "relu",
        **image_sizes: Any,
    ) -> None:
        super().__init__()
        found = leaves(spec, "observation")
        self._paths = [path for path, _ in found]
        self._own = encoder not in ENCODERS
        parts: list[Any] = [
            _encoder_of(leaf, normalize, None if self._own else images, image_sizes) for _, leaf in found
        ]
        self.parts = nn.ModuleList(parts)
        self.sizes = {name: size for part in parts for name, size in getattr(part, "sizes", {}).items()}
        width = Joined(*(part.out_features for part in parts))
        self.body: Any = None
        if self._own:
            self.body = OwnNetwork(encoder, spec, encoder_options or {})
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
        features = [part(pick(observation, path)) for path, part in zip(self._paths, self.parts, strict=True)]
        joined = features[0] if len(features) == 1 else torch.cat(features, -1)
        return joined if self.body is None else self.body(joined)

    def _standardised(self, observation: Any) -> Any:
        """The observation in its own structure, with only the running statistics applied."""
        for path, part in zip(self._paths, self.parts, strict=True):
            if isinstance(part, _Numbers) and part.moments is not None:
                value = pick(observation, path)
                value = part(value).reshape(value.shape)
                observation = observation.copy().set(path, value) if path else value
        return observation

    def observe(self, observation: Any, mask: Tensor | None = None) -> None:
        """Adds to the running statistics, if there are any. Nothing else changes them."""
        for path, part in zip(self._paths, self.parts, strict=True):
            if isinstance(part, _Numbers) and part.moments is not None:
                part.moments.update(part.flatten(pick(observation, path)), mask)


def _encoder_of(spec: Spec, normalize: bool, images: ImageNetwork | None, sizes: dict[str, Any]) -> nn.Module:
    if isinstance(spec, Categorical | MultiCategorical):
        return _Categories(spec)
    if is_image(spec):
        return _Image(spec, images, sizes)
    return _Numbers(spec, normalize and not category_counts(spec))


def is_image(spec: Spec) -> bool:
    """Bytes in two or more dimensions, or any numbers in three or more, with both sides at least 5."""
    ranked = len(spec.shape) >= (2 if spec.dtype == torch.uint8 else 3)
    return ranked and min(_image_shape(spec.shape)[1:]) >= 5


def _channels_last(shape: torch.Size) -> bool:
    return len(shape) > 2 and shape[-1] < shape[-3]


def _image_shape(shape: torch.Size) -> tuple[int, int, int]:
    """Channels, height and width. Leading dimensions, such as a frame stack, count as channels."""
    height, width = shape[-3:-1] if _channels_last(shape) else shape[-2:]
    return shape.numel() // (height * width), height, width


class _Numbers(nn.Module):
    def __init__(self, spec: Spec, normalize: bool) -> None:
        super().__init__()
        self._rank, self.out_features = len(spec.shape), spec.shape.numel()
        self.moments = RunningMoments(self.out_features) if normalize else None

    def flatten(self, value: Tensor) -> Tensor:
        if self._rank != 1:
            value = value.reshape(*value.shape[: value.ndim - self._rank], self.out_features)
        return value.float()

    def forward(self, value: Tensor) -> Tensor:
        flat = self.flatten(value)
        return flat if self.moments is None else self.moments(flat)


class _Categories(nn.Module):
    offsets: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        counts = torch.tensor(category_counts(spec))
        self._rank, self.out_features = len(spec.shape), int(counts.sum())
        self.register_buffer("offsets", counts.cumsum(0) - counts, persistent=False)

    def forward(self, value: Tensor) -> Tensor:
        batch = value.shape[: value.ndim - self._rank]
        columns = value.reshape(*batch, len(self.offsets)).long() + self.offsets
        return torch.zeros(*batch, self.out_features, device=value.device).scatter_(-1, columns, 1.0)


class _Image(nn.Module):
    """Without a `kind` of network it only knows the image's layout."""

    def __init__(self, spec: Spec, kind: ImageNetwork | None, sizes: dict[str, Any]) -> None:
        super().__init__()
        self._rank, self._channels_last = len(spec.shape), _channels_last(spec.shape)
        self.shape, self.out_features = _image_shape(spec.shape), 0
        if kind is not None:
            self.network, self.sizes = image_network(self.shape, kind, **sizes)
            self.out_features = self.sizes["image_features"]

    def planes(self, image: Tensor) -> Tensor:
        """`[*batch, channels, height, width]`, whatever the env's layout."""
        batch = image.shape[: image.ndim - self._rank]
        if self._channels_last:
            image = image.movedim(-1, -3)
        return image.reshape(*batch, *self.shape)

    def forward(self, image: Tensor) -> Tensor:
        return self.network(self.planes(image))
