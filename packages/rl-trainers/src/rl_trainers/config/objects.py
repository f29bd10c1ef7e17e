"""Python objects as settings: an env, a network, an algorithm, a loaded model, rows, reward functions.

A config is text, so it holds a label for each, and the label carries the object while this process lives.
"""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

from pydantic import BeforeValidator, ValidationInfo, WrapValidator

from ..errors import RunError
from .paths import absolute

_PREFIX = "object:"
_CODE = ("env", "eval_env", "encoder", "environment", "tools")


class Label(str):
    """`object:NAME`, which is all that config.yaml and the loggers get of `value`."""

    value: Any

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class Lost(str):
    """A label that was read from a file, and so has no object. Only what needs the object fails."""

    setting: str


def labelled(value: Any, setting: str) -> Any:
    """What the config holds when `setting` is given as `value`."""
    if isinstance(value, str) and value.startswith(_PREFIX) and not isinstance(value, Label):
        lost = Lost(value)
        lost.setting = setting
        return lost
    if value is None or isinstance(value, str | int | float):
        return value
    if setting in _CODE and type(value) in (dict, list) and not (setting in ("env", "eval_env") and value):
        return value  # It is no code, so the setting's own check refuses it.
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    label = Label(_PREFIX + _title(value))
    label.value = value
    return label


def _title(value: Any) -> str:
    while isinstance(value, partial):
        value = value.func
    return str(getattr(value, "__name__", None) or type(getattr(value, "unwrapped", value)).__name__)


def is_label(value: Any) -> bool:
    """With or without its object."""
    return isinstance(value, Label | Lost)


def object_of(value: Any) -> Any:
    """The object of a label. Any other value stays as it is."""
    if isinstance(value, Lost):
        raise RunError(
            f"This run's {value.setting} was a Python object ({value.removeprefix(_PREFIX)}), which its "
            f"folder does not hold. Give it again from Python: Trainer.load(RUN, {value.setting}=...)."
        )
    return value.value if isinstance(value, Label) else value


def unlabelled(config: Any, name: str) -> Any:
    """The setting `name`, with objects in place of their labels."""
    value = getattr(config, name)
    return tuple(map(object_of, value)) if isinstance(value, tuple) else object_of(value)


def objects_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `settings` that hold an object, and so must be given again to open their run."""
    entries = {name: value if isinstance(value, tuple) else [value] for name, value in settings.items()}
    return {name: settings[name] for name, values in entries.items() if any(map(is_label, values))}


def _one(value: Any, validate: Any, info: ValidationInfo) -> Any:
    value = labelled(value, str(info.field_name))
    return value if is_label(value) else validate(value)


def _several(value: Any, validate: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, list | tuple):
        return _one(value, validate, info)
    entries = tuple(labelled(each, str(info.field_name)) for each in value)
    validate(entries)
    return entries


def _tuple(value: Any, validate: Any, info: ValidationInfo) -> Any:
    return _several(value if isinstance(value, list | tuple) else [value], validate, info)


OrObject, OrObjects, TupleOfObjects = WrapValidator(_one), WrapValidator(_several), WrapValidator(_tuple)
"""For a setting that takes one name, one or several, or a tuple of them."""


def run_path(value: Any) -> Any:
    """The absolute path of a run, which may be given as its `Trainer`."""
    return absolute(getattr(value, "path", value))


RunPath = BeforeValidator(run_path)
