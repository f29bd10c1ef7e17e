"""Finds the user's own env, network or algorithm by the name that a setting gives it."""

import os
import pkgutil
import sys
from pathlib import Path
from typing import Any

from ..errors import RunError
from .objects import is_label, object_of
from .standard_library import refuse_standard_object, refuse_standard_place


def load(name: str) -> Any:
    """What `module:name` or `path/file.py:name` stands for. Modules are also sought in the working folder."""
    if is_label(name):
        return object_of(name)
    place, _, attribute = name.rpartition(":")
    is_file = place.endswith(".py")
    if is_file and not Path(place).is_file():
        raise RunError(f"Cannot load {name}: there is no file {Path(place).absolute()}.")
    folder = str(Path(place).resolve().parent) if is_file else os.getcwd()
    if folder not in sys.path:
        sys.path.append(folder)
    refuse_standard_place(name)
    module = Path(place).stem if is_file else place
    try:
        found = pkgutil.resolve_name(f"{module}:{attribute}")
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise RunError(f"Cannot load {name}: {error}") from error
    if is_file and Path(getattr(sys.modules[module], "__file__", "")).resolve() != Path(place).resolve():
        raise RunError(f"Cannot load {name}: another module is called {module}. Rename the file.")
    refuse_standard_object(name, found)
    return found
