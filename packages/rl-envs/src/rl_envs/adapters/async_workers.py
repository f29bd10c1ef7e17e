"""The processes of Gymnasium's `AsyncVectorEnv`, held to what our own workers promise."""

import math
import select
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from gymnasium.vector.async_vector_env import AsyncState

from ..errors import EnvError
from ..parallel import WorkerError
from ..worker import ignore_signals, watch
from .protocol import old_form

_LONGEST_WAIT = 2e6  # In milliseconds it must fit 32 bits.


class AsyncWorkers:
    """They outlive Ctrl-C, so that a run can save. One that hangs, dies or errs ends in a message."""

    def __init__(self, env: Any, timeout: float) -> None:
        self._env, self._timeout, self._asking = env, timeout, False
        self._rows = range(env.num_envs)
        # `Connection.poll` costs as much as a cheap step, but Windows has nothing else.
        self._polls = [
            watch(pipe).poll if hasattr(select, "poll") else partial(_poll, pipe) for pipe in env.parent_pipes
        ]
        env._raise_if_errors = self._raise_if_errors
        for name in ("reset_wait", "step_wait", "call_wait"):
            setattr(env, name, partial(self._in_time, getattr(type(env), name)))
        for process in env.processes:
            process.terminate = process.kill  # They will ignore SIGTERM, and whoever sends it then waits.
        self.ask(self._rows, "_setattr", ("_ignore_signals", ignore_signals))
        self.ask(self._rows, "_call", ("_ignore_signals", (), {}))

    def ask(self, rows: Sequence[int], command: str, data: Any) -> list[Any]:
        """Sends one of Gymnasium's commands to some of the workers, and returns their answers."""
        pipes = {row: self._env.parent_pipes[row] for row in rows}
        self._asking = True
        try:
            for pipe in pipes.values():
                pipe.send((command, data))
            self._wait(pipes)
            replies = {row: pipe.recv() for row, pipe in pipes.items()}
        except (EOFError, ConnectionError):
            raise self.died() from None
        self._asking = False
        self._raise_if_errors([success for _, success in replies.values()])
        return [replies[row][0] for row in rows]

    def _in_time(self, receive: Callable[..., Any], timeout: float | None = None) -> Any:
        if timeout is None and self._timeout < math.inf:
            self._wait(self._rows)
        return receive(self._env, timeout)

    def _wait(self, rows: Iterable[int]) -> None:
        deadline = time.monotonic() + min(self._timeout, _LONGEST_WAIT)
        for row in rows:
            if not self._polls[row](1000 * max(deadline - time.monotonic(), 0.0)):
                self._kill()
                raise WorkerError(
                    f"Env {row} of the AsyncVectorEnv gave no answer in {self._timeout:g} s. "
                    "If it is only slow, raise worker_timeout."
                )

    def _raise_if_errors(self, successes: Iterable[bool]) -> None:
        if all(successes):
            return
        row, _, error, trace = self._env.error_queue.get()
        self._kill()
        where = f"Env {row} of the AsyncVectorEnv"
        if "write_to_shared_memory" in trace:
            space = " ".join(str(self._env.single_observation_space).split())
            raise EnvError(f"{where} gave an observation that does not fit {space:.300}: {error!r}.")
        if found := old_form(error, trace=trace):
            raise EnvError(f"{where}: {found}")
        error.add_note(f"{where} raised:\n\n{trace}")
        raise error

    def died(self) -> WorkerError:
        """For when a pipe has broken."""
        for process in self._env.processes:
            process.join(0.1)
        codes = {row: process.exitcode for row, process in enumerate(self._env.processes)}
        row = next((row for row, code in codes.items() if code is not None), 0)
        self._kill()
        return WorkerError(f"Env {row} of the AsyncVectorEnv exited with code {codes[row]}.")

    def abandon_if_busy(self) -> None:
        """Closing would wait for the answer to a step that was interrupted, which may never come."""
        if (
            self._asking
            or self._env._state != AsyncState.DEFAULT
            or not all(p.is_alive() for p in self._env.processes)
        ):
            self._kill()

    def _kill(self) -> None:
        self._env._state = AsyncState.DEFAULT
        self._env.close(terminate=True)


def _poll(pipe: Any, milliseconds: float) -> bool:
    return pipe.poll(milliseconds / 1000)
