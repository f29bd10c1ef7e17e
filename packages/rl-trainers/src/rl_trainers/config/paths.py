"""Makes the files that settings name absolute, so that a run can be loaded from any folder."""

import os
import re
from typing import Any

from pydantic import BeforeValidator

_NAMES_A_FILE = re.compile(r"(env:|model:)?(.+?)((?<=\.py):\w+)?", re.S)


def absolute(value: Any) -> Any:
    """Also within `env:FILE.py:name` and `model:FOLDER`. What is no file here, such as a URL, stays."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not (isinstance(value, str) and (parts := _NAMES_A_FILE.fullmatch(value))):
        return value
    kind, path, name = parts.groups("")
    if not os.path.exists(path := os.path.expanduser(path)) or (kind == "env:" and not name):
        return value
    return kind + os.path.abspath(path) + name


Absolute = BeforeValidator(absolute)
