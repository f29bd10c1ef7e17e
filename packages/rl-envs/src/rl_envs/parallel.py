"""A batch spread over worker processes, which exchange actions and results through shared memory."""

import multiprocessing
import pickle
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from multiprocessing.util import Finalize
from typing import Any

import cloudpickle
import numpy as np
import torch

from .columns import Columns, map_leaves, take
from .env import Env
from .errors import EnvError
from .worker import DONE, RESET, STEP, STEP_ALL, Board, serve, watch, write

_STARTUP_SECONDS = 600.0
_GRACE_SECONDS = 3.0
_LONGEST_WAIT = 2e6  # In milliseconds it must fit 32 bits.


class WorkerError(RuntimeError):
    """A worker raised, died or did not answer in time. The message has its traceback or exit code."""


class _EnvErrorInWorker(EnvError, WorkerError):
    """Caught as either. It stays one line."""


class WorkerBatch(Env):
    """Each worker builds its share with `recipe(start, stop)`. Transforms run here, once per batch."""

    numpy = True

    def __init__(
        self,
        recipe: Callable[[int, int], Env],
        *,
        num_envs: int,
        workers: int,
        device: torch.device | str,
        timeout: float,
    ) -> None:
        if sys.platform == "win32":
            raise RuntimeError("Env workers need Linux or macOS. Use workers=0, or a Collector's workers.")
        sizes = [num_envs // workers + (i < num_envs % workers) for i in range(workers)]
        borders = [0, *accumulate(sizes)]
        self._shares = [range(start, stop) for start, stop in pairwise(borders)]
        self._owner = np.repeat(np.arange(workers), sizes)
        self._timeout, self._step_all = timeout, dict.fromkeys(range(workers), STEP_ALL)
        self._processes: list[Any] = []
        self._pipes: list[Any] = []
        self._pollers: list[Any] = []
        self._awaited: set[int] = set()
        self.closed = False
        # Runs on garbage collection too, and at exit before multiprocessing waits for its children.
        self._stop = Finalize(self, _stop_workers, (self._processes, self._pipes), exitpriority=10)
        try:
            self._start(recipe, num_envs, device)
        except BaseException:
            self._stop()
            raise

    def _start(self, recipe: Callable[[int, int], Env], num_envs: int, device: torch.device | str) -> None:
        builds = {i: _message("build", partial(recipe, s.start, s.stop)) for i, s in enumerate(self._shares)}
        context = multiprocessing.get_context("spawn")
        for _ in self._shares:
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            self._pollers.append(watch(ours))
            with theirs:
                process = context.Process(target=serve, args=(theirs,))
                process.start()
            self._processes.append(process)
        specs, restorable, groups, has_info = zip(*self._exchange(builds, _STARTUP_SECONDS), strict=True)
        if any(own != specs[0] for own in specs):
            raise ValueError("The workers' envs differ in their specs. To mix tasks, pass a list of them.")
        super().__init__(specs[0], num_envs=num_envs, device=device)
        self._state_keys = tuple(specs[0].state)
        self.restorable, self.groups, self._has_info = all(restorable), groups[0], any(has_info)
        self._board = Board(specs[0], num_envs)
        try:
            self._ask("attach", [(self._board.memory.name, num_envs, share.start) for share in self._shares])
        finally:
            # Without a name, the memory goes when its last user does, however that one ends.
            self._board.memory.unlink()

    def _exchange(self, messages: Mapping[int, bytes], timeout: float, *, fatal: bool = True) -> list[Any]:
        """Sends each worker its message and returns their answers."""
        deadline = time.monotonic() + timeout
        for worker in list(self._awaited):  # Left over if a wait was interrupted.
            self._receive(worker, deadline, timeout)
        for worker, message in messages.items():
            self._awaited.add(worker)
            with suppress(OSError):  # A dead worker is reported below.
                self._pipes[worker].send_bytes(message)
        answers, failure = [], None
        for worker in messages:
            error, answer = self._receive(worker, deadline, timeout)
            answers.append(answer)
            if error and not failure:
                failure = self._raised(worker, error)
                if fatal:
                    self.close()
                    break
        if failure:
            raise failure
        return answers

    def _receive(self, worker: int, deadline: float, timeout: float) -> tuple[EnvError | str | None, Any]:
        try:
            if not self._pollers[worker].poll(
                1000 * min(max(deadline - time.monotonic(), 0.0), _LONGEST_WAIT)
            ):
                raise self._abort(
                    worker, f"gave no answer in {timeout:g} s. If it is only slow, raise worker_timeout."
                )
            reply = self._pipes[worker].recv_bytes()
        except (EOFError, OSError):
            self._processes[worker].join(_GRACE_SECONDS)
            hint = (
                ""
                if hasattr(self, "specs")
                else ' A script that starts workers needs `if __name__ == "__main__":`.'
            )
            raise self._abort(worker, f"exited with code {self._processes[worker].exitcode}.{hint}") from None
        self._awaited.discard(worker)
        return (None, None) if reply == DONE else pickle.loads(reply)

    def _abort(self, worker: int, what: str) -> WorkerError:
        self.close()
        return WorkerError(f"{self._name(worker)} {what}")

    def _raised(self, worker: int, error: EnvError | str) -> WorkerError:
        if isinstance(error, EnvError):
            return _EnvErrorInWorker(f"{self._name(worker)}: {error}")
        return WorkerError(f"{self._name(worker)} raised:\n\n{error}")

    def _name(self, worker: int) -> str:
        return f"Env worker {worker} (envs {self._shares[worker].start} to {self._shares[worker].stop - 1})"

    def _ask(self, method: str, arguments: Sequence[tuple]) -> list[Any]:
        self._require_open()
        return self._exchange({i: _message(method, *own) for i, own in enumerate(arguments)}, self._timeout)

    def _move(self, command: bytes, rows: np.ndarray) -> Columns:
        chosen = self._board.columns["chosen"]
        chosen[:] = False
        chosen[rows] = True
        self._exchange(dict.fromkeys(self._owner[rows].tolist(), command), self._timeout)
        return self._board.columns["data"]

    def _reset(self, rows: np.ndarray) -> Columns:
        data = self._move(RESET, rows)
        return take({key: data[key] for key in self._state_keys}, rows)

    def _step(self, action: Any, rows: np.ndarray) -> Columns:
        columns = self._board.columns
        if len(rows) < self.num_envs:
            write(columns["action"], rows, action)
            return take(self._move(STEP, rows), rows)
        write(columns["action"], ..., action)
        self._exchange(self._step_all, self._timeout)
        return map_leaves(np.ndarray.copy, columns["data"])

    def _seed(self, seeds: list[int]) -> None:
        self._ask("seed", [(seeds[share.start : share.stop],) for share in self._shares])

    def _save(self) -> list:
        return self._ask("save", [()] * len(self._shares))

    def _made(self) -> dict[str, int]:
        return {**super()._made(), "workers": len(self._shares)}

    def _load(self, saved: Any) -> None:
        self._ask("load", [(own,) for own in saved])

    def _call(self, name: str, args: tuple, kwargs: dict, rows: list[int]) -> list:
        return self._ask_rows("call", (name, args, kwargs), rows)

    def _set(self, name: str, value: Any, rows: list[int]) -> None:
        self._ask_rows("set", (name, value), rows)

    def _infos(self, rows: list[int]) -> list[Mapping] | None:
        return self._ask_rows("infos", (), rows) if self._has_info else None

    def _render(self, rows: list[int]) -> list:
        return self._ask_rows("render", (), rows)

    def _ask_rows(self, method: str, arguments: tuple, rows: list[int]) -> list:
        """An error here leaves the envs as they were, so the workers go on."""
        local: dict[int, list[int]] = {}
        owners = self._owner[rows].tolist()
        for row, worker in zip(rows, owners, strict=True):
            local.setdefault(worker, []).append(row - self._shares[worker].start)
        messages = {worker: _message(method, *arguments, own) for worker, own in local.items()}
        answers = dict(
            zip(local, map(iter, self._exchange(messages, self._timeout, fatal=False)), strict=True)
        )
        return [next(answers[worker]) for worker in owners]

    def _close(self) -> None:
        self._stop()
        if hasattr(self, "_board"):
            self._board.columns.clear()
            self._board.memory.close()


def _message(method: str, *arguments: Any) -> bytes:
    return cloudpickle.dumps((method, arguments))


def _stop_workers(processes: list[Any], pipes: list[Any]) -> None:
    for pipe in pipes:
        pipe.close()
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0.0))
        process.kill()
        process.join()
        process.close()
