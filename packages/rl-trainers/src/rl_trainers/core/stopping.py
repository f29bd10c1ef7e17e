"""Turns Ctrl-C and SIGTERM into a request that the training loop honours between batches."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

GRACE_SECONDS = 10.0
"""How long envs get to finish a rollout or an evaluation after a signal. Slurm kills a job after 30."""


class _Overdue(BaseException):
    """Not an `Exception`, which an env's own code might catch."""


class Signals:
    """Enter it before envs are made: a terminal's Ctrl-C also reaches the processes that they fork.

    Until `defer`, a signal does what it did before. A second Ctrl-C always stops at once.
    """

    def __init__(self) -> None:
        self.received: list[int] = []
        self._process, self._earlier = os.getpid(), dict[int, Any]()
        self._deferring = self._overdue = self._forced = False
        self._may_break: Callable[[], bool] = lambda: False
        self._over, self._reminder = threading.Event(), threading.Thread(target=self._remind, daemon=True)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._earlier[number] = signal.signal(number, self._note) or signal.SIG_DFL
        return self

    def __exit__(self, *error: object) -> None:
        self._over.set()
        if self._reminder.is_alive():
            self._reminder.join()
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def defer(self) -> None:
        """Call it again after making envs, since some simulators put in handlers of their own."""
        self._deferring = True
        for number in self._earlier:
            signal.signal(number, self._note)

    @contextmanager
    def breakable(self, now: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """After a signal, the block is left early if it fails or is overdue, provided that `now` holds.

        The signal may have ended the processes of an env too, and then any error can follow.
        """
        outer, self._may_break = self._may_break, now
        try:
            yield
        except (Exception, KeyboardInterrupt, _Overdue):
            self._may_break = outer
            if self._forced or not (self.received and now()):
                raise
        finally:
            self._may_break = outer

    def _note(self, number: int, frame: object) -> None:
        forked = os.getpid() != self._process
        if forked and number == signal.SIGINT:
            return
        if forked or not self._deferring:
            signal.signal(number, self._earlier[number])
            signal.raise_signal(number)
        elif number == signal.SIGINT and number in self.received:
            self._forced = True
            raise KeyboardInterrupt
        elif self._overdue:
            self.received.append(number)
            if self._may_break():
                self._overdue = False
                raise _Overdue
        else:
            self.received.append(number)
            if len(self.received) == 1 and hasattr(signal, "pthread_kill"):
                self._reminder.start()

    def _remind(self) -> None:
        """Only a signal wakes the main thread from a wait."""
        pause = GRACE_SECONDS
        while not self._over.wait(pause):
            self._overdue, pause = True, GRACE_SECONDS / 4
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
