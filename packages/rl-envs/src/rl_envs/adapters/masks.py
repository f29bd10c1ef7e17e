"""Action masks in the forms that envs give them, as one flag for each choice of each part of the action."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_specs import Composite, Spec

from ..border import described
from ..errors import EnvError
from ..specs import flags
from .spaces import one_line, parts_of

Lead = tuple[int, ...]
"""The batch dimensions of a mask."""


class MaskError(EnvError):
    def __init__(self, message: str) -> None:
        super().__init__(f"{message} To ignore the mask, give the env option mask_key=False.")

    def __reduce__(self) -> Any:
        return EnvError, self.args


def has_choices(space: spaces.Space) -> bool:
    if (parts := parts_of(space)) is not None:
        return any(map(has_choices, parts.values()))
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)


def mask_form(space: spaces.Space, name: str, sample: Any) -> "Choices | Nested":
    """What reads masks like `sample`, which may be None. `name` is the env's word for them."""
    if not has_choices(space):
        raise MaskError(f"The env gives the mask {name}, but its action {one_line(space)} has no choices.")
    return Choices(space, name, sample) if parts_of(space) is None else Nested(space, name, sample)


def legal(mask: Any) -> np.ndarray:
    """A bool mask. One that allows nothing, as at the end of a game, allows all: softmax would give NaN."""
    mask = np.asarray(mask, bool)
    if mask.ndim == 1:
        return mask if np.count_nonzero(mask) else ~mask
    return mask | ~mask.any(-1, keepdims=True)


class Choices:
    """The mask of a Discrete, MultiDiscrete or MultiBinary space."""

    def __init__(self, space: Any, name: str, sample: Any) -> None:
        self._space, self._name = space, name
        if isinstance(space, spaces.MultiBinary):
            self._counts = [2] * math.prod(space.shape)
        else:
            self._counts = np.ravel(getattr(space, "nvec", getattr(space, "n", 0))).tolist()
        counts, shape = self._counts, _shape(sample)
        # In Gymnasium's own form 0 and 1 force a bit, and 2 leaves it free. A bool says whether it may be on.
        self._by_bit = isinstance(space, spaces.MultiBinary) and shape == space.shape
        self._forces_bits = self._by_bit and np.asarray(sample).dtype != bool
        if self._forces_bits and 2 not in np.asarray(sample):
            raise MaskError(
                f"The mask {name} has one flag for each bit of {space}, and a 1 could force the bit or allow "
                "it. To allow it, give the mask as bool. Or give two flags for each: may be off, may be on."
            )
        self.combined = isinstance(space, spaces.MultiDiscrete) and self._covers_combinations(sample, shape)
        """Whether it has a flag for each combination, so that the action must be one choice among those."""
        if self.combined:
            self._counts = [math.prod(counts)]
        self.size = sum(self._counts)
        self._starts = np.cumsum([0, *self._counts[:-1]])
        self.spec: Spec = flags(self.size)

    def _covers_combinations(self, sample: Any, shape: tuple[int, ...] | None) -> bool:
        counts = self._counts
        if shape is None or len(counts) == 1 or shape == (sum(counts),):
            return False
        if shape == tuple(counts) == (2, 2):
            if isinstance(sample, np.ndarray):
                raise MaskError(
                    f"The rows of the mask {self._name} could be the two parts of {self._space}, or its "
                    "combinations. Give a tuple with a mask for each part."
                )
            return False
        return shape in (tuple(counts), (math.prod(counts),))

    def __call__(self, mask: Any, lead: Lead = ()) -> np.ndarray:
        if mask is None:
            return np.ones((*lead, self.size), bool)
        if self._by_bit:
            mask = self._bits(mask, lead)
        elif len(self._counts) > 1:
            mask = self._side_by_side(mask, lead)
        mask = self._flags(mask, lead, self.size)
        if len(self._counts) == 1:
            return legal(mask)
        some = np.logical_or.reduceat(mask, self._starts, -1)
        return mask if some.all() else mask | ~some.repeat(self._counts, -1)

    def _bits(self, mask: Any, lead: Lead) -> np.ndarray:
        if _shape(mask) != (*lead, *self._space.shape) or not np.isin(mask, (0, 1, 2)).all():
            raise self._unfit(mask, "0, 1 or 2 for each bit")
        return np.stack((np.not_equal(mask, 1) | (not self._forces_bits), np.not_equal(mask, 0)), -1)

    def _side_by_side(self, mask: Any, lead: Lead) -> Any:
        if isinstance(mask, np.ndarray) and mask.dtype != object:
            if mask.ndim > len(lead) + 1 and set(self._counts) != {mask.shape[-1]} and 1 not in mask.shape:
                raise self._unfit(mask, f"a mask for each part, of the lengths {self._counts}")
            return mask
        if not _has_rows(mask):
            return mask
        if len(rows := _rows(mask)) != len(self._counts):
            raise self._unfit(mask, f"a mask for each of {len(self._counts)} parts")
        pairs = zip(rows, self._counts, strict=True)
        full = [np.ones((*lead, n), bool) if row is None else self._flags(row, lead, n) for row, n in pairs]
        return np.concatenate(full, -1)

    def _flags(self, mask: Any, lead: Lead, size: int) -> np.ndarray:
        try:
            array = np.asarray(mask)
            if array.shape != (*lead, size):
                array = array.reshape(*lead, size)
        except (ValueError, TypeError):
            raise self._unfit(mask, f"{size} flags") from None
        if array.dtype.kind == "b":
            return array
        if array.dtype.kind not in "iuf" or np.count_nonzero((cast := array.astype(bool)) != array):
            raise self._unfit(array.tolist(), "flags, with 1 for a legal action and 0 for another")
        return cast

    def _unfit(self, mask: Any, needed: str) -> MaskError:
        return MaskError(
            f"The env gave {described(mask)} as the mask {self._name}, but {self._space} needs {needed}."
        )


class Listed(Choices):
    """The legal actions of a Discrete space by their numbers, or by flags under a name that allows both."""

    _gave_flags: bool | None = None

    def __call__(self, mask: Any, lead: Lead = ()) -> np.ndarray:
        if mask is None:
            return super().__call__(None, lead)
        if lead:
            return np.stack([self(row) for row in mask])
        listed = list(mask) if isinstance(mask, set | frozenset) else mask
        if _shape(listed) is None or (values := np.asarray(listed)).ndim != 1 or self._are_flags(values):
            return super().__call__(mask)
        chosen = np.isin(np.arange(self.size) + int(self._space.start), values)
        if np.count_nonzero(chosen) != len(set(values.tolist())):
            raise self._unfit(values.tolist(), "flags, or the numbers of some of its actions")
        return legal(chosen)

    def _are_flags(self, values: np.ndarray) -> bool:
        items = values.tolist()
        if len(items) != self.size or not {*items} <= {0, 1}:
            self._gave_flags = False
        elif len({*items}) < len(items) or values.dtype.kind in "bf":
            self._gave_flags = True
        # Among two actions, 0 and 1 could be either. Until the env has shown which, numbers are in order.
        return items != sorted(items) if self._gave_flags is None else self._gave_flags


class Nested:
    """The mask of a Dict or a Tuple: nested as the action is, or with all flags side by side."""

    combined = False

    def __init__(self, space: spaces.Space, name: str, sample: Any) -> None:
        self._space, self._name, self._parts = space, name, parts_of(space) or {}
        given = {} if sample is None or self._is_flat(sample) else self._by_key(sample)
        self._forms = {
            key: mask_form(part, f"{name}.{key}", given.get(key))
            for key, part in self._parts.items()
            if has_choices(part)
        }
        if any(form.combined for form in self._forms.values()):
            raise MaskError(
                f"The mask {name} covers combinations within a part. Give a mask for each choice."
            )
        self.size: int = sum(form.size for form in self._forms.values())
        self.spec: Spec = Composite({str(key): form.spec for key, form in self._forms.items()})

    def __call__(self, mask: Any, lead: Lead = ()) -> dict[str, Any]:
        given: Mapping = {}
        if self._is_flat(mask):
            if _shape(mask) != (*lead, self.size):
                raise self._unfit(mask, f"a mask for each part, or {self.size} flags side by side")
            borders = np.cumsum([form.size for form in self._forms.values()])[:-1]
            given = dict(zip(self._forms, np.split(np.asarray(mask), borders, -1), strict=True))
        elif mask is not None:
            given = self._by_key(mask)
        return {str(key): form(given.get(key), lead) for key, form in self._forms.items()}

    def _is_flat(self, mask: Any) -> bool:
        return mask is not None and not isinstance(mask, Mapping) and not _has_rows(mask)

    def _by_key(self, mask: Any) -> Mapping:
        if not isinstance(mask, Mapping):
            keys = list(self._parts)
            if len(mask) != len(keys):
                keys = [key for key in keys if has_choices(self._parts[key])]
            if isinstance(self._space, spaces.Dict) or len(mask) != len(keys):
                raise self._unfit(mask, f"a mask for each of the parts {list(self._parts)}")
            mask = dict(zip(keys, mask, strict=True))
        for key, part in mask.items():
            if part is not None and not (key in self._parts and has_choices(self._parts[key])):
                raise MaskError(
                    f"The env gives the mask {self._name}.{key}, but its action has no such choice."
                )
        return mask

    def _unfit(self, mask: Any, needed: str) -> MaskError:
        found, space = described(mask), one_line(self._space)
        return MaskError(f"The env gave {found} as the mask {self._name}, but {space} needs {needed}.")


def _shape(mask: Any) -> tuple[int, ...] | None:
    """None unless it is a regular array of numbers."""
    try:
        array = np.asarray(mask)
    except (ValueError, TypeError):
        return None
    return array.shape if array.dtype.kind in "biuf" else None


def _has_rows(mask: Any) -> bool:
    listed = isinstance(mask, tuple | list) or getattr(mask, "dtype", None) == np.dtype(object)
    return listed and len(mask) > 0 and not np.isscalar(mask[0])


def _rows(mask: Any) -> list[Any]:
    """The innermost masks of nested tuples."""
    return [row for part in mask for row in _rows(part)] if _has_rows(mask) else [mask]
