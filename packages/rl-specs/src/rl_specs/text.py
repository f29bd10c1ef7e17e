"""Strings as tensors, so that buffers, workers and networks hold them as they do any numbers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .numeric import Bounded
from .spec import Device, Shape


class Text(Bounded):
    """A string as `length` bytes of UTF-8, padded with zeros. `shape` is the whole shape, so it ends in that.

    `encode` takes strings, and cuts a longer one to `length` bytes. `decode` gives them back.
    """

    _per_element: Any = ()

    def __init__(self, length: int, shape: Shape | None = None, device: Device = None) -> None:
        super().__init__(0, 255, (length,) if shape is None else shape, torch.uint8, device)
        self.length = int(length)
        if length < 1 or self.shape[-1:] != (length,):
            raise ValueError(f"The shape must end in a positive length, {length}, not {list(self.shape)}.")

    def encode(self, data: Any) -> Tensor:
        if not isinstance(data, Tensor) and (strings := np.asarray(data)).dtype.kind in "UO":
            cut = np.array([text.encode() for text in strings.flat], f"S{self.length}")
            data = cut.view(np.uint8).reshape(*strings.shape, self.length)
        return super().encode(data)

    def decode(self, value: Tensor) -> Any:
        strings = super().decode(value).view(f"S{self.length}")[..., 0]
        return np.char.decode(strings, "utf-8", "ignore").tolist()

    def _free_ndim(self) -> int:
        return self.ndim - 1

    def _arguments(self) -> dict[str, Any]:
        return {"length": self.length, "shape": self.shape}

    def _moved(self, device: torch.device, dtype: torch.dtype | None) -> Any:
        if dtype in (None, torch.uint8):
            return self._with(device=device)
        return Bounded(0, 255, self.shape, dtype, device)
