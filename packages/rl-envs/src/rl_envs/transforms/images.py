"""Transforms of images, which are `[..., height, width, channels]`, or `[height, width]` if grey."""

import copy
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from rl_specs import Spec

from ..columns import Key
from ..errors import unknown
from .entries import at_least
from .maps import Map, Monotone

Size = int | Sequence[int]

MOST_CHANNELS = 4
"""A last dimension above this is taken for a width, if the first of the three is the smallest."""


class ToFloat(Monotone):
    """Turns uint8 images into float32 between 0 and 1. Other entries under `key` are left as they are."""

    def __init__(self, key: Key = "observation", out: Key | None = None) -> None:
        super().__init__(_unit_range, key, out)

    def _leaf_spec(self, spec: Spec) -> Spec:
        return super()._leaf_spec(spec) if spec.dtype == torch.uint8 else spec


class Resize(Monotone):
    """Scales to `size`, which is (height, width) or one number for both.

    The mode "area" averages over each new pixel's exact footprint; "bilinear" suits enlarging.
    """

    def __init__(
        self, size: Size, mode: str = "area", key: Key = "observation", out: Key | None = None
    ) -> None:
        if mode not in ("area", "bilinear"):
            raise unknown("mode", mode, ["area", "bilinear"])
        super().__init__(self._resize, key, out)
        self.size, self.mode = _pair(size), mode

    def _resize(self, image: Tensor) -> Tensor:
        planes = _with_channels(image).movedim(-1, -3).float()
        if self.mode == "area":
            down, across = (
                _area_weights(old, new, image.device)
                for old, new in zip(planes.shape[-2:], self.size, strict=True)
            )
            scaled = down @ (planes @ across.T)
        else:
            scaled = interpolate(planes.flatten(0, -4), self.size, mode="bilinear", antialias=True)
            scaled = scaled.unflatten(0, planes.shape[:-3])
        if image.is_floating_point():
            # Rounding could otherwise carry an average just past the bounds of the spec.
            scaled = scaled.clamp(planes.amin((-2, -1), keepdim=True), planes.amax((-2, -1), keepdim=True))
        scaled = _like(scaled, image).movedim(-3, -1)
        return scaled[..., 0] if image.ndim == 3 else scaled


class Crop(Monotone):
    """Cuts out a window of `size`. Without `top` or `left`, it is centred along that side."""

    def __init__(
        self,
        size: Size,
        top: int | None = None,
        left: int | None = None,
        key: Key = "observation",
        out: Key | None = None,
    ) -> None:
        super().__init__(self._crop, key, out)
        self.size, self._corner = _pair(size), (top, left)

    def _crop(self, image: Tensor) -> Tensor:
        first = _with_channels(image).ndim - 3
        for dim, length, start in zip((first, first + 1), self.size, self._corner, strict=True):
            room = image.shape[dim] - length
            start = room // 2 if start is None else start
            if not 0 <= start <= room:
                raise ValueError(
                    f"A window of {length} from {start} does not fit in {image.shape[dim]} pixels."
                )
            image = image.narrow(dim, start, length)
        return image


class Grayscale(Monotone):
    """The luminance of RGB images, in one channel or, without `keep_channel`, none. Grey images pass."""

    def __init__(self, keep_channel: bool = True, key: Key = "observation", out: Key | None = None) -> None:
        super().__init__(self._grey, key, out)
        self.keep_channel = keep_channel

    def _grey(self, image: Tensor) -> Tensor:
        image = _with_channels(image)
        if image.shape[-1] not in (1, 3):
            raise ValueError(f"Grayscale takes 1 or 3 channels, last; found shape {list(image.shape[1:])}.")
        if image.shape[-1] == 3:
            red, green, blue = image.split(1, -1)
            image = _like(0.299 * red + 0.587 * green + 0.114 * blue, image)
        return image if self.keep_channel else image[..., 0]


class Frozen:
    """A private copy of a module, in evaluation mode and without gradients, or any other callable.

    It is no submodule, so its weights stay out of the env's `state_dict`.
    """

    def __init__(self, model: Callable[..., Any]) -> None:
        self.model = (
            copy.deepcopy(model).eval().requires_grad_(False) if isinstance(model, nn.Module) else model
        )
        self._device: torch.device | None = None

    def __call__(self, value: Any, device: torch.device) -> Any:
        if device != self._device and isinstance(self.model, nn.Module):
            self.model, self._device = self.model.to(device), device
        with torch.no_grad():
            return self.model(value)


class Encode(Map):
    """Replaces images by the flat features of a frozen pretrained model, as with R3M, VIP or VC-1.

    The model gets `[image, channels, height, width]`, scaled to [0, 1] and standardised with `mean` and
    `std`, by default ImageNet's. If it returns several things, `output` is the features' name or position.
    """

    def __init__(
        self,
        model: Callable[[Tensor], Any],
        key: Key = "observation",
        out: Key | None = None,
        *,
        output: str | int | None = None,
        mean: Any = (0.485, 0.456, 0.406),
        std: Any = (0.229, 0.224, 0.225),
    ) -> None:
        super().__init__(self.features, key, out)
        self._encoder, self.output = Frozen(model), output
        self._mean, self._std = (torch.as_tensor(each, dtype=torch.float32) for each in (mean, std))

    def features(self, images: Tensor) -> Tensor:
        """The features `[image, ..., size]` of a batch of images."""
        pixels = _unit_range(_with_channels(images)).float()
        pixels = (pixels - self._mean.to(images.device)) / self._std.to(images.device)
        result = self._encoder(pixels.flatten(0, -4).movedim(-1, 1), images.device)
        result = result if self.output is None else result[self.output]
        if not isinstance(result, Tensor):
            raise ValueError(f"The model gave a {type(result).__name__}; name its features with output=.")
        return result.reshape(*pixels.shape[:-3], -1).float()


def _unit_range(image: Tensor) -> Tensor:
    return image / 255 if image.dtype == torch.uint8 else image


def _with_channels(image: Tensor) -> Tensor:
    if image.ndim < 3:
        raise ValueError(f"An entry of shape {list(image.shape[1:])} is no image. Name the image with key=.")
    if image.ndim > 3 and image.shape[-1] > MOST_CHANNELS and image.shape[-3] < min(image.shape[-2:]):
        raise ValueError(
            f"An image of shape {list(image.shape[1:])} seems to have its channels or frames first. "
            "Put this transform before Permute or FrameStack, or move them last with Permute."
        )
    return image[..., None] if image.ndim == 3 else image


def _like(values: Tensor, image: Tensor) -> Tensor:
    return (values if image.is_floating_point() else values.round()).to(image.dtype)


def _pair(size: Size) -> tuple[int, int]:
    height, width = size if isinstance(size, Sequence) else (size, size)
    at_least(1, height=height, width=width)
    return height, width


@lru_cache(maxsize=16)
def _area_weights(old: int, new: int, device: torch.device) -> Tensor:
    """The share `[new, old]` that each old pixel has in each new one."""
    edges, pixel = torch.linspace(0, old, new + 1, dtype=torch.float64)[:, None], torch.arange(old)
    overlap = torch.minimum(edges[1:], pixel + 1) - torch.maximum(edges[:-1], pixel)
    return (overlap.clamp(min=0) * new / old).float().to(device)
