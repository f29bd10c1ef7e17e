"""Errors that say where the fault lies: a missing package, a row of a file."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


def require(module: str, package: str | None = None) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"This needs {module}: pip install {package or module}") from error


@contextmanager
def located(origin: str) -> Iterator[None]:
    """Puts `origin` before the message of a ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from error
