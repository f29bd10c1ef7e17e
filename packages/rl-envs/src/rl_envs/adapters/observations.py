"""The way in for values of any Gymnasium space, as columns of a fixed shape."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import iterate

from rl_specs import Categorical, Composite, Spec, Text

from ..border import described
from ..columns import listed
from ..errors import EnvError
from ..specs import flags, placeholder
from .spaces import NUMERIC, Converter, joined, one_line, parts_of, spec_of, start_of

SEQUENCE_LIMIT = 64
_USUAL_TEXT, _LONGEST_TEXT = 256, 1024


class Encoding(NamedTuple):
    spec: Spec
    encode: Converter
    """Tuples become dicts, and categories start at 0. Numbers are neither copied nor checked."""


def unchanged(value: Any) -> Any:
    return value


def encoding(
    space: spaces.Space,
    name: str = "observation",
    *,
    batched: bool = False,
    limit: int = SEQUENCE_LIMIT,
    ignored: Collection[str] = (),
) -> Encoding:
    """For one value of `space`, or a batch in Gymnasium's vector format.

    A sequence is padded to `limit` items. A dict may hold the keys `ignored` beside its own.
    """
    if not _is_known(space):
        raise EnvError(f"No tensor holds {name}, which is {one_line(space)}. Convert it in a wrapper.")
    if (parts := parts_of(space)) is not None:
        known = {key: part for key, part in parts.items() if _is_known(part)}
        for key in () if batched else parts.keys() - known.keys():
            warnings.warn(f"{name}.{key} is left out: no tensor holds {one_line(parts[key])}.", stacklevel=1)
        each = {k: encoding(part, f"{name}.{k}", batched=batched, limit=limit) for k, part in known.items()}
        encode = _Parts({key: own.encode for key, own in each.items()}, name, [*parts, *ignored], space)
        return Encoding(joined(space, {key: own.spec for key, own in each.items()}), encode)
    if isinstance(space, NUMERIC):
        start = start_of(space)
        return Encoding(spec_of(space), unchanged if start is None else lambda value: _shifted(value, start))
    if isinstance(space, spaces.Sequence):
        spec, one = _sequence(space, name, limit)
    elif isinstance(space, spaces.Graph):
        spec, one = _graph(space, name, limit)
    else:
        spec, one = _one_of(space, name, limit) if isinstance(space, spaces.OneOf) else _text(space, name)
    return Encoding(spec, (lambda values: listed([one(value) for value in values])) if batched else one)


def _is_known(space: spaces.Space) -> bool:
    if (parts := parts_of(space)) is not None:
        return any(map(_is_known, parts.values()))
    if isinstance(space, (*NUMERIC, spaces.Sequence, spaces.Graph, spaces.OneOf)):
        return True
    return space.dtype is not None and np.dtype(space.dtype).kind == "U"


def _shifted(value: Any, start: np.ndarray) -> Any:
    try:
        value = np.asarray(value)
        fits = value.shape[value.ndim - start.ndim :] == start.shape
        return (value if fits else value.reshape(start.shape)) - start
    except (TypeError, ValueError):
        return value  # The border says what is wrong with it.


class _Parts:
    """Takes the entries of a Dict by name, or those of a Tuple by position."""

    def __init__(self, encoders: dict[Any, Converter], name: str, keys: list, space: spaces.Space) -> None:
        self._encoders = [(key, str(key), encode) for key, encode in encoders.items()]
        self._name, self._keys, self._is_tuple = name, keys, isinstance(space, spaces.Tuple)
        self._size = len(keys)

    def __call__(self, value: Any) -> dict[str, Any]:
        try:
            if len(value) != self._size:
                self._unlike(value)
            return {name: encode(value[key]) for key, name, encode in self._encoders}
        except (LookupError, TypeError):
            raise EnvError(self._mismatch(value)) from None

    def _unlike(self, value: Any) -> None:
        if self._is_tuple or not isinstance(value, Mapping):
            raise LookupError
        self._size = len(value)
        extra = [key for key in value if key not in self._keys]
        if extra and all(key in value for key, _, _ in self._encoders):
            warnings.warn(f"{self._mismatch(value)} Left out: {extra}.", stacklevel=1)

    def _mismatch(self, value: Any) -> str:
        found = f"the keys {list(value)}" if isinstance(value, Mapping) else described(value)
        declared = f"a tuple of {len(self._keys)}" if self._is_tuple else f"the keys {self._keys}"
        return f"The env gave {found} as {self._name}, but it declares {declared}."


def _text(space: spaces.Space, name: str) -> Encoding:
    length = _USUAL_TEXT
    if isinstance(space, spaces.Text):
        widest = max((len(character.encode()) for character in space.character_set), default=1)
        length = min(max(space.max_length * widest, 1), _LONGEST_TEXT)

    def encode(value: Any) -> np.ndarray:
        if not isinstance(value, str):
            raise EnvError(f"The env gave {described(value)} as {name}, but it declares text.")
        if len(data := value.encode(errors="replace")) > length:
            warnings.warn(f"The text of {name} is cut to its first {length} bytes.", stacklevel=1)
        return np.frombuffer(data[:length].ljust(length, b"\0"), np.uint8)

    return Encoding(Text(length), encode)


def _sequence(space: spaces.Sequence, name: str, limit: int) -> Encoding:
    item = encoding(space.feature_space, f"{name}.items", limit=limit)
    blank, places = placeholder(item.spec), np.arange(limit)

    def encode(value: Any) -> dict[str, Any]:
        try:
            items = list(iterate(space.stacked_feature_space, value) if space.stack else value)
        except (TypeError, LookupError):
            raise EnvError(
                f"The env gave {described(value)} as {name}, but it declares a sequence."
            ) from None
        if len(items) > limit:
            raise EnvError(f"The env gave {len(items)} items as {name}. Raise sequence_limit, now {limit}.")
        padded = [*map(item.encode, items), *[blank] * (limit - len(items))]
        return {"items": listed(padded), "mask": places < len(items)}

    return Encoding(
        Composite({"items": item.spec.expand(limit, *item.spec.shape), "mask": flags(limit)}), encode
    )


def _graph(space: spaces.Graph, name: str, limit: int) -> Encoding:
    """Two sequences. An edge holds the numbers of the two nodes that it `links`, and maybe `features`."""
    edge: dict[str, Any] = {"links": spaces.Box(0, limit - 1, (2,), np.int64)}
    if space.edge_space is not None:
        edge["features"] = space.edge_space
    lists = spaces.Dict(nodes=spaces.Sequence(space.node_space), edges=spaces.Sequence(spaces.Dict(edge)))
    spec, encode_lists = encoding(lists, name, limit=limit)

    def encode(value: Any) -> dict[str, Any]:
        if not isinstance(value, tuple) or len(value) != 3:
            raise EnvError(f"The env gave {described(value)} as {name}, but it declares a graph.")
        nodes, features, links = value
        rows = [] if links is None else zip(links, links if features is None else features, strict=False)
        return encode_lists({"nodes": nodes, "edges": [dict(zip(edge, row, strict=False)) for row in rows]})

    return Encoding(spec, encode)


def _one_of(space: spaces.OneOf, name: str, limit: int) -> Encoding:
    """The `index` of the space that is in use, and an entry for each. The others hold zeros."""
    each = {str(i): encoding(part, f"{name}.{i}", limit=limit) for i, part in enumerate(space.spaces)}
    blanks = {key: placeholder(own.spec) for key, own in each.items()}

    def encode(value: Any) -> dict[str, Any]:
        if not isinstance(value, tuple) or len(value) != 2 or (key := str(value[0])) not in each:
            raise EnvError(f"The env gave {described(value)} as {name}, but it declares (index, value).")
        return {"index": value[0], **blanks, key: each[key].encode(value[1])}

    return Encoding(
        Composite({"index": Categorical(len(each)), **{k: e.spec for k, e in each.items()}}), encode
    )
