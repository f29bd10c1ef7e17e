"""What a run reports beside metrics.csv: rows to logging services, videos of its evaluations, and plots."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..callback import Callback
    from ..config import Config

__all__ = ["callbacks_for"]


def callbacks_for(config: "Config") -> "list[Callback]":
    """The callbacks that the settings `loggers` and `eval_video` ask for."""
    return []
