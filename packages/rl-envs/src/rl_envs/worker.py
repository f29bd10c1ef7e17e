"""What runs in a worker process: one share of the envs, serving commands from a pipe."""

import math
import multiprocessing
import os
import pickle
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import cloudpickle
import numpy as np
import torch

from .columns import Columns, map_leaves, take, to_arrays, to_device
from .env import Env
from .errors import EnvError
from .specs import EnvSpecs, placeholder, require_layout

# Resets and steps are one byte each way, with their data in shared memory. Other messages are pickles.
RESET, STEP, STEP_ALL, DONE = b"r", b"s", b"a", b"d"
# Waking a process on an idle core costs as much as several MuJoCo steps, so a worker stays awake this long.
_AWAKE_SECONDS = 0.001


class Board:
    """The columns that parent and workers share. `chosen` marks the rows that a command is for."""

    def __init__(self, specs: EnvSpecs, num_envs: int, name: str | None = None) -> None:
        likes = {
            "chosen": np.zeros((), bool),
            "action": placeholder(specs.action),
            "data": placeholder(specs.step),
        }
        size = 0

        def reserve(like: np.ndarray) -> int:
            nonlocal size
            start, size = size, size + -(-like.nbytes * num_envs // 64) * 64
            return start

        offsets = map_leaves(reserve, likes)
        self.memory = SharedMemory(name, create=name is None, size=size)
        self.columns: Columns = map_leaves(
            lambda like, offset: np.ndarray((num_envs, *like.shape), like.dtype, self.memory.buf, offset),
            likes,
            offsets,
        )


def write(columns: Any, rows: Any, values: Any) -> None:
    """Sets `rows` of those shared columns that `values` has."""
    if type(values) is not dict:
        columns[rows] = values
        return
    for key, value in values.items():
        write(columns[key], rows, value)


def watch(connection: Connection) -> "select.poll":
    """A lasting poller. `Connection.poll` builds a new one for every call."""
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return poller


class _Server:
    def build(self, recipe: Any) -> tuple:
        self.env: Env = recipe()
        if self.env.transforms:
            raise ValueError(
                "An env that appends transforms to itself cannot run in workers. Pass them to make."
            )
        self._checked: set[bytes] = set()
        return self.env.specs, self.env.restorable, self.env.groups, self.env._infos([]) is not None

    def attach(self, name: str, num_envs: int, start: int) -> None:
        self._board = Board(self.env.specs, num_envs, name)
        self._own = take(self._board.columns, slice(start, start + self.env.num_envs))
        self._rows = np.arange(self.env.num_envs)

    def move(self, command: bytes) -> None:
        env, own = self.env, self._own
        rows = self._rows if command == STEP_ALL else own["chosen"].nonzero()[0]
        arguments = (rows,) if command == RESET else (take(own["action"], rows), rows)
        if not env.numpy:
            arguments = tuple(to_device(argument, env.device) for argument in arguments)
        data = env._reset(*arguments) if command == RESET else env._step(*arguments)
        if command not in self._checked:
            # Writing into shared columns would cast and broadcast in silence.
            spec, name = (env.specs.state, "reset") if command == RESET else (env.specs.step, "step")
            require_layout(spec, data, len(rows), f"The result of a {name}")
            self._checked.add(command)
        write(own["data"], ... if command == STEP_ALL else rows, data if env.numpy else to_arrays(data))

    def seed(self, seeds: list[int]) -> None:
        self.env.generator.manual_seed(seeds[0])
        self.env._seed(seeds)

    def save(self) -> dict[str, Any]:
        return {"simulator": self.env._save(), "generator": self.env.generator.get_state()}

    def load(self, saved: dict[str, Any]) -> None:
        self.env._load(saved["simulator"])
        self.env.generator.set_state(saved["generator"])

    def call(self, *arguments: Any) -> list:
        return self.env._call(*arguments)

    def set(self, name: str, value: Any, rows: list[int]) -> list:
        self.env._set(name, value, rows)
        return rows

    def infos(self, rows: list[int]) -> list:
        return [_numbers(info) for info in self.env._infos(rows) or ()]

    def render(self, rows: list[int]) -> Any:
        return self.env._render(rows)


def _numbers(info: Any) -> Any:
    """An info dict without objects, which may not pickle, and without large arrays."""
    if isinstance(info, Mapping):
        return {key: _numbers(value) for key, value in info.items()}
    if isinstance(info, np.ndarray | torch.Tensor):
        return info if math.prod(info.shape) <= 1 else f"an array of shape {tuple(info.shape)}"
    return info if info is None or np.isscalar(info) else f"a {type(info).__name__}"


def ignore_signals() -> None:
    """These reach the whole process group, and the parent may still need us to save a checkpoint."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def serve(connection: Connection) -> None:
    """Answers commands until the parent closes the pipe or dies."""
    ignore_signals()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    server = _Server()
    try:
        for message in _commands(connection):
            connection.send_bytes(_answer(server, message))
    except (EOFError, OSError):
        if hasattr(server, "env"):
            server.env.close()
    sys.stdout.flush()
    # The interpreter's own shutdown takes half a second once torch is loaded.
    os._exit(0)


def _commands(connection: Connection) -> Iterator[bytes]:
    """Waits awake while that pays, and ever more rarely if the policy is slow or the machine is busy."""
    incoming, sleeps = watch(connection), 0
    while True:
        bedtime = time.monotonic() + _AWAKE_SECONDS
        while not incoming.poll(0) and time.monotonic() < bedtime:
            os.sched_yield()  # Any process that wants this core gets it.
        sleeps = sleeps // 2 if time.monotonic() < bedtime else min(2 * sleeps + 1, 127)
        for _ in range(1 + sleeps):
            yield connection.recv_bytes()


def _answer(server: _Server, message: bytes) -> bytes:
    try:
        if len(message) == 1:
            server.move(message)
            return DONE
        method, arguments = pickle.loads(message)
        return cloudpickle.dumps((None, getattr(server, method)(*arguments)))
    except EnvError as error:
        return pickle.dumps((EnvError(str(error)), None))
    except Exception:
        return pickle.dumps((traceback.format_exc(), None))


def _exit_with_parent() -> None:
    """Also ends a worker that hangs in a step and so never reads the closed pipe."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)
