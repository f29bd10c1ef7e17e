"""The errors that the `rl` command reports as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class RunError(Exception):
    """A run cannot start or go on. The message names the cause."""


class NotFinite(RunError):
    """Data or a loss holds NaN or infinity. The message names the first bad key."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run after its checkpoint was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def unknown(kind: str, name: object, choices: Iterable[str], hint: str) -> RunError:
    """The error for a name that is not among `choices`, suggesting the nearest one."""
    nearest = difflib.get_close_matches(str(name).lower(), list(choices), n=1, cutoff=0)
    return RunError(f"Unknown {kind} {name!r}. Did you mean {nearest[0]!r}? {hint}")
