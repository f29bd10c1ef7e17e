"""Optional dependencies."""

import importlib
from typing import Any


def require(package: str, purpose: str, *, install: str | None = None) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {package}: pip install {install or package.partition('.')[0]}"
        ) from error
