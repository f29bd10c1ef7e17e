"""Shape checks. A silent broadcast gives a plausible wrong loss, so nothing here broadcasts."""

from collections.abc import Sequence

from torch import Tensor


def require_same_shape(**tensors: Tensor | float | None) -> None:
    """Raises a ValueError that names two of `tensors` if their shapes differ. Numbers and None pass."""
    shapes = [(name, value.shape) for name, value in tensors.items() if isinstance(value, Tensor)]
    first, expected = shapes[0]
    for name, shape in shapes[1:]:
        if shape != expected:
            raise ValueError(f"{name} has shape {list(shape)}, but {first} has shape {list(expected)}.")


def per_step(name: object, value: Tensor, shape: Sequence[int]) -> Tensor:
    """`value` with exactly `shape`, after dropping a trailing dimension of 1 such as TorchRL's."""
    if value.shape == shape:
        return value
    if value.shape == (*shape, 1):
        return value.squeeze(-1)
    raise ValueError(f"{name} has shape {list(value.shape)}, but this batch needs {list(shape)}.")


def align(mask: Tensor, value: Tensor) -> Tensor:
    """`mask` with trailing dimensions of 1, so that it lines up with the leading dimensions of `value`."""
    extra = value.ndim - mask.ndim
    return mask.reshape(*mask.shape, *[1] * extra) if extra else mask
