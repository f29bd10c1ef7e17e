"""Keeps settings from naming Python's standard library, which has no env but can delete files."""

import importlib.util
import sysconfig
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import RunError


def refuse_standard_place(name: str) -> None:
    """For `module:name` or `file.py:name`, before it is imported."""
    place = name.rpartition(":")[0]
    if _in_standard_folder(Path(place)) if place.endswith(".py") else _is_standard(place):
        raise _standard(name)
    if place.endswith(".py") and _is_standard(Path(place).stem):
        raise RunError(f"Cannot load {name}: another module is called {Path(place).stem}. Rename the file.")


def refuse_standard_object(name: str, found: Any) -> None:
    """For what `name` stands for."""
    if _comes_from_standard_library(found):
        raise _standard(name)


def _standard(name: str) -> RunError:
    return RunError(f"{name} is from Python's standard library, which settings may not name.")


def _comes_from_standard_library(found: Any) -> bool:
    """Any module leads to those that it imports, as in `torch:os.system`."""
    while isinstance(found, partial):
        found = found.func
    if isinstance(found, type) and found.__module__ in ("abc", "types"):
        return False  # Where a class that was made by a call says it is from.
    owner = type(getattr(found, "__self__", None))
    return callable(found) and _is_standard(getattr(found, "__module__", None) or owner.__module__)


def _is_standard(module: str) -> bool:
    """By where it would be found, since a user's own module may be called `code` or `queue`."""
    if (top := module.partition(".")[0]) == "__main__":
        return False
    try:
        origin = getattr(importlib.util.find_spec(top), "origin", None)
    except ValueError:
        return False
    return origin is not None and (origin in ("built-in", "frozen") or _in_standard_folder(Path(origin)))


def _in_standard_folder(file: Path) -> bool:
    folder, file = Path(sysconfig.get_path("stdlib")).resolve(), file.resolve()
    inside = file.is_relative_to(folder) or file.parent == folder.with_name("DLLs")
    return inside and {"site-packages", "dist-packages"}.isdisjoint(file.parts)
