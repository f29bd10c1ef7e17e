"""Any observation to one vector of features."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from rl_objectives.nn import ConvNet, ImpalaResNet, RunningMoments
from rl_specs import Categorical, MultiCategorical, Spec

from .leaves import category_counts, leaves, pick

ImageNetwork = Literal["conv", "impala"]
_SMALLEST_FOR_DQN_NET = 36


class Encoder(nn.Module):
    """Categories become one-hot, images go through a conv net, and all other numbers are flattened."""

    def __init__(self, spec: Spec, *, normalize: bool, images: ImageNetwork) -> None:
        super().__init__()
        found = leaves(spec, "observation")
        self._paths = [path for path, _ in found]
        parts: list[Any] = [_encoder_of(leaf, normalize, images) for _, leaf in found]
        self.parts = nn.ModuleList(parts)
        self.out_features: int = sum(part.out_features for part in parts)

    def forward(self, observation: Any) -> Tensor:
        features = [part(pick(observation, path)) for path, part in zip(self._paths, self.parts, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, -1)

    def observe(self, observation: Any) -> None:
        """Adds to the running statistics, if there are any. Nothing else changes them."""
        for path, part in zip(self._paths, self.parts, strict=True):
            if isinstance(part, _Numbers) and part.moments is not None:
                part.moments.update(part.flatten(pick(observation, path)))


def _encoder_of(spec: Spec, normalize: bool, images: ImageNetwork) -> nn.Module:
    if isinstance(spec, Categorical | MultiCategorical):
        return _Categories(spec)
    if is_image(spec):
        return _Image(spec, images)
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
    def __init__(self, spec: Spec, network: ImageNetwork) -> None:
        super().__init__()
        self._rank, self._channels_last = len(spec.shape), _channels_last(spec.shape)
        self._shape = _image_shape(spec.shape)
        self.network: ConvNet | ImpalaResNet
        if network == "impala":
            self.network = ImpalaResNet(self._shape)
        elif min(self._shape[1:]) >= _SMALLEST_FOR_DQN_NET:
            self.network = ConvNet(self._shape)
        else:
            self.network = ConvNet(self._shape, channels=[16], kernels=[3], strides=[1], out_features=128)
        self.out_features = self.network.out_features

    def planes(self, image: Tensor) -> Tensor:
        """`[*batch, channels, height, width]`, whatever the env's layout."""
        batch = image.shape[: image.ndim - self._rank]
        if self._channels_last:
            image = image.movedim(-1, -3)
        return image.reshape(*batch, *self._shape)

    def forward(self, image: Tensor) -> Tensor:
        return self.network(self.planes(image))
