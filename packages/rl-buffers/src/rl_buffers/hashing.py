"""Tensors as dict keys."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .checks import require_count
from .fields import Field, as_numbers, as_tensor
from .layout import Layout, Shape, tensor_layout
from .leaves import Leaves


@dataclass
class RandomProjection:
    """SimHash (Charikar, 2002): keys count as the same if they lie on the same sides of `bits` random planes.

    So keys that point in nearly the same direction tend to be the same. More bits tell more of them apart.
    `seed` chooses the planes.
    """

    bits: int = 32
    seed: int = 0

    def __post_init__(self) -> None:
        require_count("bits", self.bits)


class Hasher:
    """Gives each key its bytes. Exact keys are kept whole, so they never collide."""

    def __init__(self, projection: RandomProjection | None, saved: Any = (None, None)) -> None:
        self.projection = projection
        fields, self.planes = saved
        self.layout = None if fields is None else Layout.from_json(fields)

    def state(self) -> Any:
        return self.layout and self.layout.to_json(), self.planes

    def __call__(self, leaves: Leaves, shape: Shape) -> list[bytes]:
        layout = self.layout or tensor_layout(leaves, shape)
        values, count = layout.check(leaves, shape), math.prod(shape)
        self.layout = layout
        if count == 0:
            return []
        parts = [_numbers(values[key], field).reshape(count, -1) for key, field in layout.fields.items()]
        if self.projection is None:
            # Adding zero turns -0.0 into 0.0, which it equals.
            parts = [part + part.dtype.type(0) if part.dtype.kind in "fc" else part for part in parts]
            rows = np.concatenate([np.ascontiguousarray(part).view(np.uint8) for part in parts], 1)
        else:
            points = np.concatenate(parts, 1, dtype=np.float64)
            if self.planes is None:
                size = points.shape[1], self.projection.bits
                self.planes = np.random.default_rng(self.projection.seed).standard_normal(size)
            rows = np.packbits(points @ self.planes > 0, axis=1)
        return [row.tobytes() for row in rows]


def _numbers(value: Any, field: Field) -> np.ndarray:
    return as_numbers(as_tensor(value, field.dtype))
