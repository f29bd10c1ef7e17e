"""Specs as versioned JSON. Loading runs no code from the text."""

import json
import math
from typing import Any

import torch
from torch import Tensor

from .composite import Composite
from .discrete import Binary, Categorical, MultiCategorical, OneHot
from .gymnasium import SpaceObjects, from_gymnasium, gymnasium_spaces, to_gymnasium
from .numeric import Bounded, Unbounded
from .objects import Choice, NonTensor
from .spec import Device, Spec, compact
from .stacking import Stacked
from .text import Text

VERSION = 1

_KINDS: dict[str, Any] = {
    "bounded": Bounded,
    "unbounded": Unbounded,
    "categorical": Categorical,
    "multi-categorical": MultiCategorical,
    "one-hot": OneHot,
    "binary": Binary,
    "text": Text,
    "choice": Choice,
    "non-tensor": NonTensor,
    "space-objects": SpaceObjects,
    "composite": Composite,
    "stacked": Stacked,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


def to_json(spec: Spec) -> str:
    """A spec as strict JSON. The device is left out, so that any machine can load it."""
    return json.dumps({"version": VERSION, "spec": _written(spec)}, allow_nan=False)


def from_json(text: str, device: Device = None) -> Any:
    """The spec that `to_json` wrote as `text`, on `device`."""
    try:
        document = json.loads(text)
        if document["version"] != VERSION:
            raise ValueError(
                f"it has format version {document['version']}, and this rl-specs reads {VERSION}"
            )
        spec = _read(document["spec"])
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"The JSON is not a readable spec: {error!r}") from error
    return spec.to(device)


def _written(spec: Spec) -> dict[str, Any]:
    if type(spec) not in _NAMES:
        raise ValueError(f"{type(spec).__name__} has no JSON form.")
    fields = spec._arguments()
    for name in getattr(spec, "_per_element", ()):
        fields[name] = _finite(compact(fields[name]))
    if fields.get("dtype") is not None:
        fields["dtype"] = str(fields["dtype"]).removeprefix("torch.")
    match spec:
        case Composite():
            parts = {key: _written(part) for key, part in spec.items()}
            fields["entries"] = list(parts.values()) if spec.is_tuple else parts
        case Stacked():
            fields["parts"] = [_written(part) for part in fields["parts"]]
        case SpaceObjects():
            fields["space"] = _written_space(spec.space)
        case Choice() if isinstance(spec.options, Tensor):
            fields["options"] = spec.options.tolist()
        case Choice():
            _require_json(spec.options)
        case NonTensor():
            _require_json(spec.example)
    return {"kind": _NAMES[type(spec)], **fields}


def _read(fields: dict[str, Any]) -> Any:
    kind = _KINDS[fields.pop("kind")]
    if fields.get("dtype") is not None:
        fields["dtype"] = vars(torch)[fields["dtype"]]
    if kind is Composite:
        parts = fields.pop("entries")
        if isinstance(parts, list):
            return Composite([_read(part) for part in parts], **fields)
        return Composite({key: _read(part) for key, part in parts.items()}, **fields)
    if kind is Stacked:
        fields["parts"] = [_read(part) for part in fields["parts"]]
    elif kind is SpaceObjects:
        fields["space"] = _read_space(fields["space"])
    elif kind is Bounded:
        fields.update(low=_numbers(fields["low"]), high=_numbers(fields["high"]))
    elif kind is Choice and fields["dtype"] is not None:
        fields["options"] = torch.tensor(fields["options"], dtype=fields["dtype"])
    return kind(**fields)


def _written_space(space: Any) -> dict[str, Any]:
    spaces = gymnasium_spaces()

    def written(*parts: Any) -> list[Any]:
        return [None if part is None else _written(from_gymnasium(part)) for part in parts]

    match space:
        case spaces.Text():
            lengths = {"min_length": space.min_length, "max_length": space.max_length}
            return {"kind": "text", "charset": "".join(space.character_list), **lengths}
        case spaces.Sequence():
            return {"kind": "sequence", "parts": written(space.feature_space), "stack": space.stack}
        case spaces.Graph():
            return {"kind": "graph", "parts": written(space.node_space, space.edge_space)}
        case spaces.OneOf():
            return {"kind": "one-of", "parts": written(*space.spaces)}
    raise ValueError(f"The Gymnasium space {type(space).__name__} has no JSON form.")


def _read_space(fields: dict[str, Any]) -> Any:
    spaces = gymnasium_spaces()
    kind = fields.pop("kind")
    parts = [None if part is None else to_gymnasium(_read(part)) for part in fields.pop("parts", ())]
    if kind == "one-of":
        return spaces.OneOf(parts)
    return {"text": spaces.Text, "sequence": spaces.Sequence, "graph": spaces.Graph}[kind](*parts, **fields)


def _require_json(value: Any) -> None:
    try:
        survives = json.loads(json.dumps(value, allow_nan=False)) == value
    except (TypeError, ValueError):
        survives = False
    if not survives:
        raise ValueError(f"{value!r} has no JSON form.")


def _finite(numbers: Any) -> Any:
    """Strict JSON has no infinity, so it is written as a string."""
    if isinstance(numbers, list):
        return [_finite(number) for number in numbers]
    return numbers if math.isfinite(numbers) else str(numbers)


def _numbers(written: Any) -> Any:
    if isinstance(written, list):
        return [_numbers(number) for number in written]
    return float(written) if isinstance(written, str) else written
