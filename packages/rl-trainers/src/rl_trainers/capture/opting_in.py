"""Whose code may be captured: ours and torch's, and the user's once it says `capturable = True`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

_PACKAGES = ("rl_specs", "rl_buffers", "rl_envs", "rl_collectors", "rl_objectives", "rl_trainers")
_KNOWN = {*_PACKAGES, "torch", "tensordict", "builtins", "abc", "typing", "collections"}


def is_ours(code: Any) -> bool:
    """A vendored copy lies inside another package."""
    parts = (getattr(code, "__module__", None) or "builtins").split(".")
    return parts[0] in _KNOWN or any(part in _PACKAGES for part in parts)


def foreign_code(root: nn.Module) -> Iterator[tuple[str, bool]]:
    """The name of each class or function of the user's among the modules, and whether it has opted in.

    A class opts in for itself, its bases and all else in its file. An instance opts in for all that it holds.
    """
    files = {kind.__module__ for module in root.modules() for kind in _vouched(module)}
    pending = [(root, False)]
    for module, vouched in pending:
        vouched = vouched or vars(module).get("capturable") is True
        for code in _code_of(module):
            if not is_ours(code):
                yield getattr(code, "__name__", type(code).__name__), vouched or code.__module__ in files
        if (name := getattr(module, "_made_by", None)) is not None:
            yield name, vouched or any(map(_opted_in, module.children()))
        pending += [(child, vouched) for child in module.children()]


def _opted_in(module: nn.Module) -> bool:
    return vars(module).get("capturable") is True or bool(_vouched(module))


def _vouched(module: nn.Module) -> list[type]:
    """Its classes from the first of the user's that opts in."""
    kinds = [kind for kind in type(module).__mro__ if not is_ours(kind)]
    first = next((i for i, kind in enumerate(kinds) if vars(kind).get("capturable") is True), len(kinds))
    return kinds[first:]


def _code_of(module: nn.Module) -> Iterator[Any]:
    """Its classes, and whatever function was put on them or on it."""
    kinds = [kind for kind in type(module).__mro__ if kind not in nn.Module.__mro__]
    yield from kinds
    for owner in (module, *filter(is_ours, kinds)):
        for value in vars(owner).values():
            while isinstance(value, partial):
                value = value.func
            if callable(value) and not isinstance(value, nn.Module | type):
                yield value
