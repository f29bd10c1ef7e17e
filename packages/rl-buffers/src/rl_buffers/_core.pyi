"""The C++ core. Its functions are defined in csrc/module.cpp."""

from typing import Any

def __getattr__(name: str) -> Any: ...
