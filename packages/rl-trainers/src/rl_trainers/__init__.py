"""Reinforcement-learning algorithms, one training loop and the `rl` command."""

import importlib
from typing import TYPE_CHECKING, Any

from .cli import main
from .errors import Interrupted, RunError

if TYPE_CHECKING:
    from . import evolution, extending, offline
    from .capture.captured import Captured
    from .config.base import Config
    from .core.algorithm import Algorithm, Source
    from .core.callback import Callback
    from .core.skills import skills
    from .core.trainer import Trainer, train
    from .optim.optimizer import Optimizer

__all__ = [
    "Algorithm",
    "Callback",
    "Captured",
    "Config",
    "Interrupted",
    "Optimizer",
    "RunError",
    "Source",
    "Trainer",
    "evolution",
    "extending",
    "main",
    "offline",
    "skills",
    "train",
]

# Imported on use: importing torch takes seconds, and `rl list` does not need it.
_HOMES = {
    "Algorithm": "core.algorithm",
    "Callback": "core.callback",
    "Captured": "capture.captured",
    "Config": "config.base",
    "Optimizer": "optim.optimizer",
    "Source": "core.algorithm",
    "Trainer": "core.trainer",
    "skills": "core.skills",
    "train": "core.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f".{_HOMES.get(name, name)}", __name__)
    return getattr(module, name) if name in _HOMES else module
