"""Makes the entry of a class whole, although the reference shows no private base."""

import inspect
from typing import Any

import griffe

from . import names


class Inheritance(griffe.Extension):
    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        classes = [value for value in names.objects().values() if inspect.isclass(value)]
        value = next((each for each in classes if f"{each.__module__}.{each.__name__}" == cls.path), None)
        if value is not None:
            _spell_out_keywords(cls)
            _complete_docstrings(cls, value)


def _complete_docstrings(cls: griffe.Class, value: type) -> None:
    text = names.description(value)
    if bases := [f"[`{base.__name__}`][{names.public_path(base)}]" for base in names.public_bases(value)]:
        text += f"\n\nA subclass of {' and '.join(bases)}."
    if cls.docstring:
        cls.docstring.value = text
    private = {f"{base.__module__}.{base.__name__}" for base in names.private_bases(value)}
    for base in cls.mro():
        for name in base.members.keys() & cls.members.keys() if base.path in private else ():
            if not cls.members[name].is_alias and name != "__init__":
                cls.members[name].docstring = cls.members[name].docstring or base.members[name].docstring


def _spell_out_keywords(cls: griffe.Class) -> None:
    """Replaces a constructor's `**options` by the keywords that its bases take."""
    constructors = [each.members["__init__"] for each in [cls, *cls.mro()] if "__init__" in each.members]
    if len(constructors) < 2:
        return
    found = list(constructors[0].parameters)
    for constructor in constructors[1:]:
        if found[-1].kind is not griffe.ParameterKind.var_keyword:
            break
        taken = {each.name for each in found[:-1]}
        kinds = (griffe.ParameterKind.keyword_only, griffe.ParameterKind.var_keyword)
        if more := [each for each in constructor.parameters if each.kind in kinds and each.name not in taken]:
            found[-1:] = more
    constructors[0].parameters = griffe.Parameters(*found)
