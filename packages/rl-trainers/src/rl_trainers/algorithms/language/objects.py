"""Python objects as settings: a loaded model, rows, reward functions, tools.

A config is text, so it holds a label for each, and the label carries the object while this process lives.
"""

import os
from typing import Any, Self

from pydantic import WrapValidator

from ...errors import RunError

SETTINGS = ("model", "tokenizer", "dataset", "held_out_file", "task", "reward", "environment", "tools")
"""Those that name a file or take an object."""
_PREFIX = "object:"


class Label(str):
    """`object:NAME`, which is all that config.yaml and the loggers get of `value`."""

    value: Any

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def _is_label(value: Any) -> bool:
    """Also for one that was read from a file, and so has lost its object."""
    return any(isinstance(each, str) and each.startswith(_PREFIX) for each in _entries(value))


def unlabelled(config: Any, name: str) -> Any:
    """The setting `name`, with objects in place of their labels."""
    value = getattr(config, name)
    if name not in SETTINGS or not _is_label(value):
        return value
    if any(_is_label(each) and not isinstance(each, Label) for each in _entries(value)):
        raise RunError(
            f"This run's {name} was a Python object, which its folder does not hold. "
            f"Give it again from Python: Trainer.load(RUN, {name}=...)."
        )
    found = tuple(getattr(each, "value", each) for each in _entries(value))
    return found if isinstance(value, tuple) else found[0]


def _entries(value: Any) -> Any:
    return value if isinstance(value, tuple | list) else [value]


def _labelled(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    label = Label(_PREFIX + getattr(value, "__name__", type(value).__name__))
    label.value = value
    return label


def _one(value: Any, validate: Any) -> Any:
    value = _labelled(value)
    return value if isinstance(value, Label) else validate(value)


def _several(value: Any, validate: Any) -> Any:
    if not isinstance(value, list | tuple):
        return _one(value, validate)
    entries = tuple(map(_labelled, value))
    validate(entries)
    return entries


def _tuple(value: Any, validate: Any) -> Any:
    return _several(value if isinstance(value, list | tuple) else [value], validate)


OrObject, OrObjects, TupleOfObjects = WrapValidator(_one), WrapValidator(_several), WrapValidator(_tuple)
"""For a setting that takes one name, one or several, or a tuple of them."""
