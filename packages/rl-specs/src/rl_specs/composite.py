"""Specs under keys. Their members are TensorDicts."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Generator, Tensor

from .spec import VARIABLE, Device, Shape, Spec, as_size, digits

Key = str | tuple[str, ...]


class Composite(Spec, Mapping[Any, Any]):
    """A read-only mapping of specs, nested to any depth. A tuple of strings is a path into it.

    It takes its `entries` as a mapping, or as keyword arguments.
    Every entry's shape begins with `shape`, whose dimensions may have `names`. A sequence of specs
    stands for a tuple and gets the keys "0", "1", ... Keys that the spec lacks are ignored in values.

    With `container`, a dataclass whose fields are the keys, `decode` gives one of those, and they are taken
    as values. It is no part of the spec's equality, and is not saved.
    """

    container: Any = None

    def __init__(
        self,
        entries: Mapping[Any, Any] | Sequence[Spec] = {},
        /,
        *,
        shape: Shape = (),
        names: Sequence[str | None] | None = None,
        device: Device = None,
        container: Any = None,
        **more: Any,
    ) -> None:
        if isinstance(container, Spec | Mapping):  # an entry of that name
            more, container = {"container": container, **more}, None
        self.is_tuple = isinstance(entries, Sequence) and not more
        if isinstance(entries, Sequence):
            entries = {str(position): spec for position, spec in enumerate(entries)}
        self._entries = _nested({**entries, **more}, as_size(shape))
        if device is not None:
            self._entries = {key: spec.to(device) for key, spec in self._entries.items()}
        devices = {spec.device for spec in self._entries.values()}
        if len(devices) > 1:
            raise ValueError(
                f"The entries are on {sorted(map(str, devices))}; pass device= to move them all."
            )
        dtypes = {spec.dtype for spec in self._entries.values()}
        super().__init__(shape, dtypes.pop() if len(dtypes) == 1 else None, next(iter(devices), device))
        self.names: tuple[str | None, ...] = (None,) * self.ndim if names is None else tuple(names)
        self._check_dimensions()
        self.container = container
        if container is not None and not (is_dataclass(container) and _fields(container) == set(self)):
            raise ValueError(
                f"container must be a dataclass with the fields {list(self)}, not {container!r}."
            )

    def refine_names(self, *names: Any) -> Self:
        """A copy whose dimensions have these `names`, nested specs' too. One `...` keeps those it stands for.

        A dimension that has a name keeps it.
        """
        if ... in names:
            start, after = names.index(...), len(names) - names.index(...) - 1
            names = (*names[:start], *self.names[start : self.ndim - after], *names[start + 1 :])
        if len(names) != self.ndim or any(
            old not in (None, new) for old, new in zip(self.names, names, strict=True)
        ):
            raise ValueError(f"The dimensions have the names {self.names}, which {names} do not refine.")
        entries = {
            key: spec.refine_names(*names, ...) if isinstance(spec, Composite) else spec
            for key, spec in self.items()
        }
        return self._holding(entries, names=names)

    def __getitem__(self, key: Any) -> Any:
        if not _is_key(key):
            return super().__getitem__(key)
        spec: Any = self
        for part in _path(key):
            if not isinstance(spec, Composite) or part not in spec._entries:
                raise KeyError(f"There is no entry {key!r}; the entries are {list(self.leaves())}.")
            spec = spec._entries[part]
        return spec

    def __contains__(self, key: object) -> bool:
        return _is_key(key) and super().__contains__(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __or__(self, entries: Mapping[Any, Any]) -> Self:
        """A copy with these entries added or replaced. A path reaches into nested specs."""
        return self._holding({**self._entries, **entries})

    def leaves(self) -> dict[Key, Spec]:
        """Every spec that is not a Composite, under its key, or its path if it is nested."""
        found: dict[Key, Spec] = {}
        for key, spec in self._entries.items():
            if isinstance(spec, Composite):
                found.update({(key, *_path(rest)): leaf for rest, leaf in spec.leaves().items()})
            else:
                found[key] = spec
        return found

    def select(self, *keys: Key) -> Self:
        """A copy with only these keys or paths."""
        rests = self._grouped(keys)
        return self._holding(
            {key: self[key] if () in rest else self[key].select(*rest) for key, rest in rests}
        )

    def exclude(self, *keys: Key) -> Self:
        """A copy without these keys or paths."""
        kept = dict(self._entries)
        for key, rest in self._grouped(keys):
            if () in rest:
                del kept[key]
            else:
                kept[key] = self[key].exclude(*rest)
        return self._holding(kept)

    def rand(self, batch_shape: Shape = (), *, generator: Generator | None = None, mask: Any = None) -> Any:
        masks = {} if mask is None else mask
        if not isinstance(masks, Mapping | TensorDictBase) or not set(masks.keys()) <= set(self):
            raise ValueError(f"The mask must be a TensorDict or dict with keys among {list(self)}.")
        values = {
            key: spec.rand(batch_shape, generator=generator, mask=masks.get(key))
            for key, spec in self.items()
        }
        return self._packed(values, as_size(batch_shape))

    def zero(self, batch_shape: Shape = ()) -> Any:
        return self._packed({key: spec.zero(batch_shape) for key, spec in self.items()}, as_size(batch_shape))

    def mismatch(self, value: Any, batch_shape: Shape | None = None) -> str | None:
        value = self._unpacked(value)
        if not isinstance(value, Mapping | TensorDictBase):
            return f"Found {type(value).__name__} where a TensorDict or dict should be."
        if isinstance(value, TensorDictBase) and batch_shape is None:
            if reason := self._shape_mismatch(value.batch_size, None):
                return reason
            batch_shape = value.batch_size[: value.ndim - self.ndim]
        elif batch_shape is None:
            batch_shape = self._first_batch(value)
        present = set(value.keys())
        for key, spec in self.items():
            if key not in present:
                return f"{key!r} is missing; found {sorted(map(str, present))}."
            if reason := spec.mismatch(value.get(key), batch_shape):
                return f"In {key!r}: {reason}"
        return None

    def project(self, value: Any) -> Any:
        projected = self._each(value, lambda spec, entry: spec.project(entry))
        if isinstance(value, TensorDictBase):
            return value.exclude(*self).update(self._packed(projected, value.shape[: value.ndim - self.ndim]))
        return self._packed(projected, self._batch_of(projected))

    def encode(self, data: Any) -> Any:
        if isinstance(data, Sequence):
            if len(data) != len(self):
                raise ValueError(f"Found {len(data)} items for the {len(self)} entries {list(self)}.")
            data = dict(zip(self, data, strict=True))
        encoded = self._each(data, lambda spec, entry: spec.encode(entry))
        return self._packed(encoded, self._batch_of(encoded))

    def decode(self, value: Any) -> Any:
        decoded = self._each(value, lambda spec, entry: spec.decode(entry))
        if self.container is not None:
            return self.container(**decoded)
        return tuple(decoded.values()) if self.is_tuple else decoded

    def cardinality(self) -> int | float:
        counts = [spec.cardinality() for spec in self.values()]
        return math.inf if math.inf in counts else math.prod(counts)

    def __repr__(self) -> str:
        shown = [repr(list(self.values()) if self.is_tuple else self._entries)]
        shown += [f"shape={tuple(self.shape)}"] if self.ndim else []
        shown += [f"names={self.names}"] if any(self.names) else []
        return f"Composite({', '.join(shown)})"

    def _check_dimensions(self) -> None:
        named = [name for name in self.names if name is not None]
        if len(self.names) != self.ndim or len(set(named)) < len(named):
            raise ValueError(
                f"Shape {list(self.shape)} needs one distinct name or None each, not {self.names}."
            )
        if VARIABLE in self.shape:
            raise ValueError("A Composite has a fixed shape; its entries may have variable lengths.")
        for key, spec in self.items():
            if spec.shape[: self.ndim] != self.shape or spec._free_ndim() < self.ndim:
                raise ValueError(f"The shape of {key!r}, {spec}, must begin with {list(self.shape)}.")

    def _grouped(self, keys: Sequence[Key]) -> list[tuple[str, list[tuple[str, ...]]]]:
        """The rest of each path, under its first key."""
        groups: dict[str, list[tuple[str, ...]]] = {}
        for key in keys:
            self[key]  # Raises for an unknown key.
            groups.setdefault(_path(key)[0], []).append(_path(key)[1:])
        return list(groups.items())

    def _unpacked(self, value: Any) -> Any:
        given = self.container is not None and isinstance(value, self.container)
        return {key: getattr(value, key) for key in self} if given else value

    def _each(self, value: Any, convert: Callable[[Spec, Any], Any]) -> dict[str, Any]:
        value = self._unpacked(value)
        if not isinstance(value, Mapping | TensorDictBase):
            raise ValueError(f"Found {type(value).__name__} where a TensorDict or dict should be.")
        converted, present = {}, set(value.keys())
        for key, spec in self.items():
            if key not in present:
                raise ValueError(f"{key!r} is missing; found {sorted(map(str, present))}.")
            try:
                converted[key] = convert(spec, value.get(key))
            except ValueError as error:
                raise ValueError(f"In {key!r}: {error}") from None
        return converted

    def _first_batch(self, value: Any) -> torch.Size | None:
        """The batch shape of the first tensor in a plain dict, which the other entries must share."""
        for key, spec in self.items():
            entry = value.get(key)
            if isinstance(entry, Tensor | TensorDictBase) and entry.ndim >= spec.ndim:
                return entry.shape[: entry.ndim - spec.ndim]
            nested = isinstance(spec, Composite) and isinstance(entry, Mapping)
            if nested and (batch := spec._first_batch(entry)) is not None:
                return batch
        return None

    def _batch_of(self, values: dict[str, Any]) -> torch.Size:
        batches = {key: value.shape[: value.ndim - self[key].ndim] for key, value in values.items()}
        if len(set(batches.values())) > 1:
            raise ValueError(
                f"The entries differ in batch shape: { {k: list(b) for k, b in batches.items()} }."
            )
        return next(iter(batches.values()), torch.Size())

    def _packed(self, values: dict[str, Any], batch: torch.Size) -> TensorDict:
        names: Any = [None] * len(batch) + list(self.names) if any(self.names) else None
        return TensorDict(values, batch + self.shape, names=names)

    def _members(self, number: Tensor) -> Any:
        parts = digits(number, [spec.cardinality() for spec in self.values()])
        values = {key: spec._members(part) for (key, spec), part in zip(self.items(), parts, strict=True)}
        return self._packed(values, number.shape)

    def _arguments(self) -> dict[str, Any]:
        entries = list(self.values()) if self.is_tuple else self._entries
        return {"entries": entries, "shape": self.shape, "names": self.names}

    def _holding(self, entries: dict[Any, Any], **changes: Any) -> Self:
        """A copy with other entries. It remains a tuple, and keeps its container, if its keys stay."""
        options = {"shape": self.shape, "names": self.names, "device": self.device, **changes}
        copy = type(self)(entries, **options)
        copy.is_tuple = self.is_tuple and list(copy) == list(self)
        copy.container = self.container if set(copy) == set(self) else None
        return copy

    def _moved(self, device: torch.device, dtype: torch.dtype | None) -> Self:
        return self._holding({key: spec._moved(device, dtype) for key, spec in self.items()}, device=device)

    def _take(self, index: Tensor, ndim: int) -> Self:
        entries = {key: spec._take(index, ndim) for key, spec in self.items()}
        names = (None,) * index.ndim + self.names[ndim:]
        return self._holding(entries, shape=index.shape + self.shape[ndim:], names=names)

    def _rearranged(self, operation: Callable[[Any], Any]) -> Self:
        taken = super()._rearranged(operation)
        self._pass_names(taken, operation, self.ndim)
        return taken

    def _pass_names(self, taken: "Composite", operation: Callable[[Any], Any], ndim: int) -> None:
        """Names the dimensions of `taken` as a TensorDict would after `operation` on the first `ndim`."""
        if any(self.names[:ndim]):
            moved = operation(TensorDict({}, self.shape[:ndim], names=self.names[:ndim]))  # type: ignore[arg-type]
            taken.names = (*moved.names, *self.names[ndim:])
        for key, spec in self.items():
            if isinstance(spec, Composite):
                spec._pass_names(taken[key], operation, ndim)


def _fields(container: Any) -> set[str]:
    return {field.name for field in fields(container)}


def _is_key(key: object) -> bool:
    return isinstance(key, str) or (isinstance(key, tuple) and len(key) > 0 and all(map(_is_key, key)))


def _path(key: Key) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else tuple(name for part in key for name in _path(part))


def _nested(entries: Mapping[Any, Any], shape: torch.Size) -> dict[str, Spec]:
    """Turns plain mappings and paths into nested Composites."""
    result: dict[str, Spec] = {}
    for key, spec in entries.items():
        if not _is_key(key):
            raise ValueError(f"A key must be a string or a tuple of strings, not {key!r}.")
        if not isinstance(spec, Spec | Mapping):
            raise ValueError(f"Entry {key!r} is {type(spec).__name__}, not a spec.")
        first, *rest = _path(key)
        if not rest:
            result[first] = spec if isinstance(spec, Spec) else Composite(spec, shape=shape)
        elif first not in result:
            result[first] = Composite({tuple(rest): spec}, shape=shape)
        elif isinstance(parent := result[first], Composite):
            result[first] = parent | {tuple(rest): spec}
        else:
            raise ValueError(f"{key!r} cannot be set, because {first!r} is not a Composite.")
    return result
