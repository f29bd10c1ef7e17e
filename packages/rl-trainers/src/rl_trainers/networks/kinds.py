"""What each entry of an observation is, judged by its spec and its name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from rl_specs import Binary, Bounded, Categorical, MultiCategorical, OneHot, Spec, Text

from .leaves import Path, category_counts

Kind = Literal["vector", "image", "grid", "entities", "text"]
Leaves = Mapping[Path, Any]

_SMALLEST_PHOTOGRAPH = 28
_MASK_WORDS = {"mask", "masks", "valid", "present", "presence", "alive", "visible", "active", "exists"}
_OTHER_MASKS = {"action", "actions", "legal", "pad", "padding", "padded", "not", "invalid"}
_IN_ORDER = {"history", "past", "previous", "sequence", "frames", "steps", "time", "tokens", "waypoints"}


@dataclass(frozen=True)
class Entry:
    """What one part of an encoder reads: a leaf, or the leaves that have a row for each entity."""

    kind: Kind
    leaves: Leaves
    mask: Path | None = None
    """Of entities: the leaf that says which rows are there."""
    scale: float | None = None
    """Of an image: what its numbers are multiplied by. Without it, only bytes are scaled."""

    @property
    def path(self) -> Path:
        return next(iter(self.leaves))

    @property
    def spec(self) -> Any:
        return self.leaves[self.path]

    @property
    def paths(self) -> list[Path]:
        return [*self.leaves, *([] if self.mask is None else [self.mask])]


def is_image(spec: Spec) -> bool:
    """Whether it is shaped like one: bytes in two dimensions or numbers in three, with sides from 5."""
    ranked = len(spec.shape) >= (2 if spec.dtype == torch.uint8 else 3)
    return ranked and not isinstance(spec, Text) and min(image_shape(spec.shape)[1:]) >= 5


def channels_last(shape: torch.Size) -> bool:
    return len(shape) > 2 and shape[-1] < shape[-3]


def image_shape(shape: torch.Size) -> tuple[int, int, int]:
    """Channels, height and width. Leading dimensions, such as a frame stack, count as channels."""
    height, width = shape[-3:-1] if channels_last(shape) else shape[-2:]
    return shape.numel() // (height * width), height, width


def kind_of(spec: Spec, *, convolve: bool) -> Kind:
    """A table is a vector, unless it is large or the settings ask to `convolve`. A board is a grid."""
    if isinstance(spec, Text):
        return "text"
    if isinstance(spec, Categorical | MultiCategorical) or not is_image(spec):
        return "vector"
    (low, high), real = extent(spec), spec.dtype.is_floating_point
    pixels = (low == 0 and high in (255, 65535)) or (real and low in (0, -1) and high == 1)
    if min(image_shape(spec.shape)[1:]) >= _SMALLEST_PHOTOGRAPH:
        return "image" if pixels else "grid"
    codes = not real and max(-low, high) <= 255
    return "grid" if pixels or codes or convolve else "vector"


def extent(spec: Spec) -> tuple[float, float]:
    """The lowest and the highest value of any element."""
    if isinstance(spec, Bounded):
        return float(spec.low.double().min()), float(spec.high.double().max())
    if isinstance(spec, Binary) or spec.dtype == torch.bool:
        return 0, 1
    if isinstance(spec, Categorical):
        return 0, spec.n - 1
    return (0, 255) if spec.dtype == torch.uint8 else (-torch.inf, torch.inf)


def entity_lists(leaves: Leaves) -> list[Entry]:
    """Each entry whose name says that it is a mask, with the entries beside it that it has a flag for."""
    masks = [path for path, leaf in leaves.items() if is_flags(leaf) and _names_a_mask(path)]
    free = {path: leaf for path, leaf in leaves.items() if path not in masks and _may_be_rows(path, leaf)}
    found = []
    # A mask that names its list, as `enemy_mask` does, chooses before one that does not.
    for mask in sorted(masks, key=lambda path: not _stems(path[-1])):
        depth, stems = len(mask) - 1, _stems(mask[-1])
        beside = {path: leaf for path, leaf in free.items() if fits(mask, leaves[mask], path, leaf)}
        named = {path: leaf for path, leaf in beside.items() if stems and stems <= _stems(path[depth])}
        # Rows of one number count if they are named so: any other vector may have that length by chance.
        items = {path: leaf for path, leaf in beside.items() if path[depth] == "items"}
        tables = {path: leaf for path, leaf in beside.items() if leaf.ndim > 1}
        if named.keys() & tables.keys():
            rows = named
        elif stems and (len(masks) > 1 or len(tables) > 1):
            continue
        else:
            typed = {path: leaf for path, leaf in beside.items() if path in tables or _is_types(leaf)}
            rows = items or (tables and (beside if depth else typed))
        if rows:
            found.append(Entry("entities", rows, mask))
            free = {path: leaf for path, leaf in free.items() if path not in rows}
    return found


def is_flags(spec: Spec) -> bool:
    """Whether it is a 0 or a 1 for each of several rows."""
    column = spec.ndim in (1, 2) and spec.shape[0] == spec.shape.numel() > 1
    two = isinstance(spec, MultiCategorical) and bool((spec.counts == 2).all())
    return column and (two or extent(spec) == (0, 1))


def fits(mask: Path, flags: Spec, path: Path, leaf: Spec) -> bool:
    """Whether `leaf` lies in the same dict as the mask, or deeper, and has a row for each flag."""
    return path[: len(mask) - 1] == mask[:-1] and leaf.shape[:1] == flags.shape[:1]


def _is_types(leaf: Spec) -> bool:
    """Whether each element is one of the same categories, as an entity's type is."""
    return isinstance(leaf, Categorical | MultiCategorical) and len(set(category_counts(leaf))) == 1


def _may_be_rows(path: Path, leaf: Spec) -> bool:
    plain = kind_of(leaf, convolve=False) not in ("image", "text") and leaf.ndim > isinstance(leaf, OneHot)
    return plain and not _words(" ".join(path)) & _IN_ORDER


def _names_a_mask(path: Path) -> bool:
    words = _words(path[-1]) if path else set()
    return bool(words & _MASK_WORDS) and not words & _OTHER_MASKS


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name)}


def _stems(name: str) -> set[str]:
    """Without their endings, `enemy` and `enemies` are the same."""
    return {re.sub(r"(ies|es|[eys])$", "", word) for word in _words(name) - _MASK_WORDS - {"is"}}
