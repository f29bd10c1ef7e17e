"""Asynchronous stepping: go on with whichever envs finish first."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import accumulate
from typing import Self

import torch
from tensordict import TensorDict, TensorDictBase

from .env import Env
from .seeding import derive


class FirstReady:
    """Steps several envs with the same specs side by side, each as a unit and with its own transforms.

    `makers` has a function for each env, which builds it.
    Each env is driven by a thread, so they overlap if they run in a worker (`make(..., workers=1)`), wait for
    something, or release the GIL. Rows are numbered through all of them, in the entry `env_id`.
    """

    def __init__(self, makers: Sequence[Callable[[], Env]]) -> None:
        self._pool = ThreadPoolExecutor(len(makers))
        self._running: dict[Future, int] = {}
        built = [self._pool.submit(make) for make in makers]
        self.envs = [future.result() for future in built if future.exception() is None]
        try:
            for future in built:
                future.result()
            if any(env.specs != self.envs[0].specs for env in self.envs):
                raise ValueError("The envs of a FirstReady must have the same specs.")
        except BaseException:
            self.close()
            raise
        self.specs, self.action_spec = self.envs[0].specs, self.envs[0].action_spec
        *starts, self.num_envs = accumulate((env.num_envs for env in self.envs), initial=0)
        self._ids = [
            torch.arange(start, start + env.num_envs) for start, env in zip(starts, self.envs, strict=True)
        ]
        self._owner = {row: part for part, ids in enumerate(self._ids) for row in ids.tolist()}

    def reset(self, seed: int | None = None) -> TensorDict:
        """Drops steps under way and returns the first state of every env."""
        wait(self._running)
        self._running.clear()
        seeds = [None if seed is None else derive(seed, part, 1) for part in range(len(self.envs))]
        states = self._pool.map(lambda env, own: env.reset(own), self.envs, seeds)
        return self._joined(dict(enumerate(states)))

    def send(self, state: TensorDictBase) -> None:
        """Starts a step of the envs in `state`, as `reset` or `receive` gave it and with `action` added."""
        ids, position, shares = state["env_id"].cpu(), 0, {}
        while position < len(ids):
            part = self._owner.get(int(ids[position]), 0)
            rows = slice(position, position + len(self._ids[part]))
            if not torch.equal(ids[rows], self._ids[part]):
                raise ValueError(f"Envs {self._ids[part].tolist()} step together, but got {ids.tolist()}.")
            if part in shares or part in self._running.values():
                raise ValueError(f"Envs {self._ids[part].tolist()} are already taking a step.")
            # A copy: the caller may reuse its tensors while the step is under way.
            shares[part], position = state[rows].detach().clone(), rows.stop
        for part, share in shares.items():
            self._running[self._pool.submit(torch.no_grad()(self.envs[part].step), share)] = part

    def receive(self, at_least: int = 1) -> tuple[TensorDict, TensorDict]:
        """Waits for `at_least` envs, or all under way. Returns what `Env.step` does, for those ready."""
        if not self._running:
            raise RuntimeError("No step is under way. Call send() first.")
        ready: dict[int, Future] = {}
        while self._running and sum(len(self._ids[part]) for part in ready) < max(at_least, 1):
            for future in wait(self._running, return_when=FIRST_COMPLETED).done:
                ready[self._running.pop(future)] = future
        results = {part: ready[part].result() for part in sorted(ready)}
        transitions, states = ({part: result[i] for part, result in results.items()} for i in (0, 1))
        return self._joined(transitions), self._joined(states)

    def _joined(self, parts: dict[int, TensorDict]) -> TensorDict:
        joined = TensorDict.cat(list(parts.values()))
        return joined.set("env_id", torch.cat([self._ids[part] for part in parts]).to(self.envs[0].device))

    def close(self) -> None:
        """Waits for the steps under way, and closes all envs."""
        self._pool.shutdown()
        for env in self.envs:
            env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
