"""What changing a setting does to a run that has begun. A setting says so in its type: `Changeable[Size]`.

One that says nothing is changeable if it is a real number, as it could have a schedule too, and else fixed.
The settings of a user's own class are all changeable, since 0.1 let them be edited. A subclass that gives a
setting another default keeps what its parent said.
"""

import inspect
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin


class OnResume(Enum):
    FIXED = "is refused"
    CHANGEABLE = "takes effect"
    RESCORED = "takes effect, and the best checkpoint is scored again"


_T = TypeVar("_T")
Fixed = Annotated[_T, OnResume.FIXED]
"""It is used up when the run starts, or gives the saved weights their meaning."""
Changeable = Annotated[_T, OnResume.CHANGEABLE]
"""The algorithm and its source are built with the new value, and no saved state overrides it."""
Rescored = Annotated[_T, OnResume.RESCORED]
"""Changeable, and earlier evaluations cannot be compared with later ones."""


def on_resume(config_type: type, name: str) -> OnResume:
    """What a change of the setting `name` does."""
    owners = [cls for cls in config_type.__mro__ if name in inspect.get_annotations(cls)]
    annotations = [inspect.get_annotations(cls)[name] for cls in owners]
    for annotation in annotations:
        for mark in reversed(getattr(annotation, "__metadata__", ())):
            if isinstance(mark, OnResume):
                return mark
    ours = owners[-1].__module__.startswith(("rl_trainers.", "rl_llm."))
    return OnResume.CHANGEABLE if _is_real(annotations[0]) or not ours else OnResume.FIXED


def _is_real(annotation: Any) -> bool:
    if get_origin(annotation) is Annotated:
        return _is_real(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return all(each is NoneType or _is_real(each) for each in get_args(annotation))
    return annotation is float
