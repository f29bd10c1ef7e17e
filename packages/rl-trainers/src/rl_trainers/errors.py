"""The errors that the `rl` command reports as one message, without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from safetensors import SafetensorError


class RunError(Exception):
    """A run cannot start or go on. The message names the cause."""


class NotFinite(RunError):
    """Data or a loss holds NaN or infinity. The message names the first bad key."""


class Diverged(NotFinite):
    """A loss is not finite, though its data is."""


class Damaged(RunError):
    """A file of a checkpoint is missing, cut short or changed. The message names it."""


class CannotMake(RunError):
    """The env, or a transform of it, cannot be made. The message says which."""


class CannotWrite(RunError, OSError):
    """A file could not be written, as on a full disk. The message names it."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run after its checkpoint was saved.

    `message` says how to resume, and `signal_number` is the signal's.
    """

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


@contextmanager
def explained() -> Iterator[None]:
    """The lower layers' refusals name their cause, so the command shows them without a traceback."""
    try:
        yield
    except (ValueError, ImportError, MemoryError) as error:
        raise RunError(str(error)) from error


@contextmanager
def writing(path: object) -> Iterator[None]:
    """The error of a write to an open file does not say which file that is."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        if isinstance(error, CannotWrite):
            raise
        reason = getattr(error, "strerror", None) or error
        raise CannotWrite(f"Cannot write {getattr(error, 'filename', None) or path}: {reason}.") from error


def unknown(kind: str, name: object, choices: Iterable[str], hint: str) -> RunError:
    """The error for a name that is not among `choices`, suggesting one that is near."""
    nearest = difflib.get_close_matches(str(name).lower(), list(choices), n=1, cutoff=0.5)
    guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return RunError(f"Unknown {kind} {name!r}.{guess} {hint}")
