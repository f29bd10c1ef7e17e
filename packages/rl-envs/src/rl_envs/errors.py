"""The errors of envs, and finding simulators: by name, by package and by the origin of their class."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class EnvError(ValueError):
    """An env returned something that its interface or its specs rule out. The message is one line."""


def unknown(kind: str, name: str, valid: Iterable[str]) -> ValueError:
    """An error that names the nearest valid choices."""
    choices = {str(choice).lower(): str(choice) for choice in valid}
    near = difflib.get_close_matches(name.lower(), choices, 3, 0.6)
    near = near or difflib.get_close_matches(name.lower(), choices, 3, 0.0)
    hint = f" The nearest are {', '.join(repr(choices[match]) for match in near)}." if near else ""
    return ValueError(f"Unknown {kind} {name!r}.{hint}")


def comes_from(simulator: object, package: str) -> bool:
    """Whether a class of `simulator` is defined in `package`, which is not imported to find out."""
    return any(kind.__module__.partition(".")[0] == package for kind in type(simulator).__mro__)


def require(module: str, package: str) -> ModuleType:
    """Imports `module`, or says which package brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(f"This env needs {module}: pip install {package}", name=module) from None
