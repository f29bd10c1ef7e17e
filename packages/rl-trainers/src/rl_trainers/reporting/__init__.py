"""What a run reports beside metrics.csv: rows to logging services, videos of its evaluations, and plots."""

from typing import TYPE_CHECKING

from ..errors import unknown

if TYPE_CHECKING:
    from ..config.base import Config
    from ..core.callback import Callback


def callbacks_for(config: "Config") -> "list[Callback]":
    """The callbacks that the settings `eval_video`, `log_completions` and `loggers` ask for."""
    from .loggers import Logger
    from .services import SERVICES

    for name in config.logger_options:
        if name not in SERVICES:
            raise unknown("logger", name, SERVICES, "The keys of logger_options are loggers' names.")
    callbacks: list[Callback] = []
    if getattr(config, "eval_video", False):
        from .video import Videos

        # First, so that an env that cannot be filmed is refused before any service hears of the run.
        callbacks.append(Videos())
    if getattr(config, "log_completions", 0):
        from .completions import Completions

        callbacks.append(Completions())
    names = dict.fromkeys(config.loggers)
    return callbacks + [Logger(name, config.logger_options.get(name, {})) for name in names]
