"""Copies of an engine as Ray actors, behind the interface of one."""

import os
import random
import tempfile
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from ..errors import require
from .engine import Draw, Engine, Sampling, Weights
from .weight_sync import WeightBroadcast, WeightFiles


class Replicas(Engine):
    """`count` actors that each run `make_engine()`, on the Ray cluster that this process is connected to.

    Prompts go out in parts of about `part_size`, each to the first replica that is free. New weights travel
    by `sync`: "broadcast" (from `device`), or "files" in `folder`, which every machine must see.
    `options` are Ray's for each actor, such as `num_gpus`.
    """

    def __init__(
        self,
        make_engine: Callable[[], Engine],
        count: int,
        *,
        sync: Literal["broadcast", "files"] = "broadcast",
        folder: str | os.PathLike | None = None,
        device: str = "cpu",
        part_size: int = 256,
        **options: Any,
    ) -> None:
        if count < 1 or part_size < 1 or sync not in ("broadcast", "files"):
            raise ValueError(
                f"Found {count=}, {part_size=} and {sync=}; need 1 or more, and broadcast or files."
            )
        self._ray = ray = require("ray")
        options = {"num_cpus": 1, **options}
        _require_room(ray, count, options)
        self._part_size = part_size
        with ExitStack() as stack:
            self._actors = [ray.remote(_Replica).options(**options).remote() for _ in range(count)]
            for actor in self._actors:
                stack.callback(ray.kill, actor)
            *own, stop_ids = ray.get([actor.start.remote(make_engine) for actor in self._actors])[0]
            super().__init__(*own)
            self.chat.stop_ids = stop_ids
            self._channel: WeightFiles | WeightBroadcast
            if sync == "files":
                self._channel = WeightFiles(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
                ray.get([actor.read_from.remote(self._channel) for actor in self._actors])
            else:
                self._channel = self._open_broadcast(device)
            self._cleanup = stack.pop_all()

    def _open_broadcast(self, device: str) -> WeightBroadcast:
        host, size = self._ray.util.get_node_ip_address(), len(self._actors) + 1
        channel = WeightBroadcast(host, size=size)
        joining = [
            actor.join.remote(host, channel.port, rank, size, torch.device(device).type)
            for rank, actor in enumerate(self._actors, 1)
        ]
        channel.join(host, device)
        self._ray.get(joining)
        return channel

    def generate_tokens(self, prompts: list[list[int]], sampling: Sampling) -> list[Draw]:
        # A seed for each part, so that the result does not depend on which replica took it.
        seeds = random.Random(sampling.seed)
        calls = [
            (prompts[part], replace(sampling._of(part), seed=seeds.getrandbits(62)))
            for part in self._parts(prompts)
        ]
        return [draw for draws in self._spread("generate_tokens", calls) for draw in draws]

    def score_tokens(self, sequences: list[list[int]], starts: list[int]) -> list[list[float]]:
        calls = [(sequences[part], starts[part]) for part in self._parts(sequences)]
        return [row for rows in self._spread("score_tokens", calls) for row in rows]

    def next_logits(self, prompts: list[list[int]]) -> Tensor:
        return torch.cat(self._spread("next_logits", [(prompts[part],) for part in self._parts(prompts)]))

    def load_weights(self, weights: Weights) -> None:
        if isinstance(self._channel, WeightFiles):
            self._channel.send(weights)
        loading = [actor.receive.remote() for actor in self._actors]
        if isinstance(self._channel, WeightBroadcast):
            self._channel.send(weights)
        self._ray.get(loading)

    def close(self) -> None:
        self._cleanup.close()

    def _parts(self, prompts: list[list[int]]) -> list[slice]:
        """A run of equal prompts is not cut, so that its replica computes the prompt once."""
        size, starts = min(self._part_size, -(-len(prompts) // len(self._actors))), [0]
        for index in range(1, len(prompts)):
            if index - starts[-1] >= size and prompts[index] != prompts[index - 1]:
                starts.append(index)
        return list(map(slice, starts, [*starts[1:], len(prompts)]))

    def _spread(self, method: str, calls: list[Any]) -> list[Any]:
        pool = self._ray.util.ActorPool(self._actors)
        results = pool.map_unordered(
            lambda actor, job: actor.call.remote(method, *job), list(enumerate(calls))
        )
        return [result for _, result in sorted(results, key=lambda numbered: numbered[0])]


def _require_room(ray: Any, count: int, options: dict[str, Any]) -> None:
    """Ray itself would start a cluster that nobody asked for, or wait for ever for resources."""
    if not ray.is_initialized():
        raise RuntimeError("Replicas need a Ray cluster, and none is started for you. Call ray.init() first.")
    for option, resource in (("num_cpus", "CPU"), ("num_gpus", "GPU")):
        needed, present = count * options.get(option, 0), ray.cluster_resources().get(resource, 0)
        if needed > present:
            raise ValueError(
                f"{count} replicas need {needed:g} {resource}s, but the cluster has {present:g}."
            )


class _Replica:
    _channel: WeightFiles | WeightBroadcast

    def start(self, make_engine: Callable[[], Engine]) -> tuple[Any, int | None, list[int]]:
        self._engine = make_engine()
        return self._engine.tokenizer, self._engine.max_length, self._engine.chat.stop_ids

    def read_from(self, files: WeightFiles) -> None:
        self._channel = files

    def join(self, host: str, port: int, rank: int, size: int, device: str) -> None:
        self._channel = WeightBroadcast(host, port, rank=rank, size=size)
        self._channel.join(require("ray").util.get_node_ip_address(), device)

    def receive(self) -> None:
        weights = self._channel.receive()
        try:
            self._engine.load_weights(weights)
        finally:
            # After an error too, or a broadcast's sender would wait until its timeout.
            deque(weights, maxlen=0)

    def call(self, method: str, number: int, arguments: tuple[Any, ...]) -> tuple[int, Any]:
        return number, getattr(self._engine, method)(*arguments)
