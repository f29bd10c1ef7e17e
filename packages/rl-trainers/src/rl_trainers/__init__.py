"""Reinforcement-learning algorithms, one training loop and the `rl` command."""

from typing import TYPE_CHECKING, Any

from .errors import Interrupted, RunError

if TYPE_CHECKING:
    from .algorithm import Algorithm
    from .callback import Callback
    from .config import Config
    from .trainer import Trainer, train

__all__ = ["Algorithm", "Callback", "Config", "Interrupted", "RunError", "Trainer", "train"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and `rl list` does not need it.
    if name in __all__:
        from . import trainer

        return getattr(trainer, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
