"""Nested specs and values as flat lists of leaves, resolved once."""

from typing import Any

from torch import Tensor

from rl_specs import Binary, Bounded, Categorical, Composite, MultiCategorical, OneHot, Spec, Unbounded

from ..errors import RunError

Path = tuple[str, ...]
_SUPPORTED = (Bounded, Unbounded, Categorical, MultiCategorical, Binary, OneHot)


def leaves(spec: Spec, role: str, path: Path = ()) -> list[tuple[Path, Any]]:
    """A spec that is not a composite is its own only leaf, with an empty path."""
    if isinstance(spec, Composite):
        return [leaf for name, child in spec.items() for leaf in leaves(child, role, (*path, name))]
    if not isinstance(spec, _SUPPORTED) or min(spec.shape, default=1) < 1:
        raise RunError(
            f"The env's {dotted(role, path)} is {spec}, but networks need numbers of a fixed shape."
        )
    return [(path, spec)]


def dotted(role: str, path: Path) -> str:
    return ".".join((role, *path))


def by_name(spec: Any) -> Any:
    """The spec with each dict's entries sorted by name, so that the order of an env's keys does not count."""
    if not isinstance(spec, Composite):
        return spec
    entries: Any = {name: by_name(spec[name]) for name in (spec if spec.is_tuple else sorted(spec))}
    entries = list(entries.values()) if spec.is_tuple else entries
    return Composite(entries, shape=spec.shape, names=spec.names, device=spec.device)


def pick(value: Any, path: Path) -> Tensor:
    return value.get(path) if path else value


def category_counts(spec: Spec) -> list[int]:
    """How many values each finite choice in `spec` has; empty if it holds none."""
    if isinstance(spec, OneHot):
        return spec.counts.tolist() * spec.shape[:-1].numel()
    if isinstance(spec, Binary):
        return [2] * spec.shape.numel()
    if isinstance(spec, Categorical):
        return [spec.n] * spec.shape.numel()
    if isinstance(spec, MultiCategorical):
        return spec.counts.expand(spec.shape).flatten().tolist()
    return []
