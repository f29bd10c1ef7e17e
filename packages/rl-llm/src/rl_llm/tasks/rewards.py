"""Calls a reward function with the arguments it names, and turns its failures into missing rewards."""

import inspect
import math
import pkgutil
import runpy
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..conversations.messages import Message, text_of
from ..conversations.rows import is_empty

Score = tuple[float, None] | tuple[None, str]
"""A reward, or why there is none."""

_SUPPLIED = ("completion", "prompt", "messages")
_PLURALS = {"completions": "completion", "prompts": "prompt"}


def load_function(name: str) -> Callable[..., Any]:
    """The callable named `file.py:function` or `module:function`."""
    place, _, attribute = name.rpartition(":")
    if not place or not attribute:
        raise ValueError(f"Found {name!r}, but need file.py:function or module:function.")
    # As `python file.py` and `python -m module` do, so that the user's own imports are found.
    folder = str(Path(place).resolve().parent if place.endswith(".py") else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    names = runpy.run_path(place) if place.endswith(".py") else vars(pkgutil.resolve_name(f"{place}:"))
    if not callable(names.get(attribute)):
        functions = [each for each, value in names.items() if inspect.isfunction(value)]
        raise ValueError(f"{place} has no function {attribute!r}. It has {functions}.")
    return names[attribute]


class Reward:
    """A function of `completion`, `prompt`, `messages` and any of the row's columns, passed by name.

    One that takes `completions` is called once per batch, with a list for every argument.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self._takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters)
        self._names = {each.name for each in named}
        self._batched = "completions" in self._names
        supplied = {*_SUPPLIED, *(_PLURALS if self._batched else ())}
        self._columns = [e.name for e in named if e.default is e.empty and e.name not in supplied]

    def check(self, data: Mapping[str, Any]) -> None:
        """Raises if a row lacks a column that the function needs."""
        for name in self._columns:
            if name not in data:
                raise ValueError(
                    f"The reward function takes {name!r}, but can be given {[*_SUPPLIED, *data]}. "
                    f'If that column has another name, set columns to {{"{name}": "NAME"}}.'
                )
            if is_empty(data[name]):
                raise ValueError(f"The column {name!r}, which the reward function takes, is empty.")

    def __call__(self, conversations: Sequence[list[Message]], rows: Sequence[Mapping]) -> list[Score]:
        """Scores conversations that end with the assistant's reply."""
        arguments = [_arguments(*each) for each in zip(conversations, rows, strict=True)]
        if self._batched and len(arguments) > 1:
            try:
                return self._scores(arguments)
            except Exception:
                pass  # score them singly, so that only those at fault go without a reward
        return [self._score(each) for each in arguments]

    def _score(self, arguments: dict[str, Any]) -> Score:
        try:
            return self._scores([arguments])[0]
        except Exception as error:
            return None, f"The reward function raised {describe(error)}"

    def _scores(self, batch: list[dict[str, Any]]) -> list[Score]:
        if not self._batched:
            return [checked_score(self.function(**self._wanted(each))) for each in batch]
        lists = {name: [each.get(name) for each in batch] for name in set().union(*batch)}
        lists |= {plural: lists.pop(name) for plural, name in _PLURALS.items()}
        values = list(self.function(**self._wanted(lists)))
        if len(values) != len(batch):
            raise ValueError(f"it returned {len(values)} rewards for {len(batch)} completions")
        return [checked_score(value) for value in values]

    def _wanted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if self._takes_all or name in self._names}


def checked_score(value: Any) -> Score:
    """`value` as a reward if it is a finite number."""
    if hasattr(value, "__float__") and math.isfinite(value):
        return float(value), None
    return None, f"The reward was {value!r:.80}, not a finite number"


def describe(error: BaseException) -> str:
    """An exception in one line, with the place that raised it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"


def _arguments(messages: list[Message], data: Mapping[str, Any]) -> dict[str, Any]:
    return {**data, "messages": [dict(each) for each in messages], "completion": text_of(messages[-1])}
