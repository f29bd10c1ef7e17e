"""Copies of an engine as Ray actors, behind the interface of one."""

import os
import socket
import tempfile
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from ..errors import require
from .engine import Draw, Engine, Sampling, Weights
from .routing import Router
from .weight_sync import WeightBroadcast, WeightFiles


class Replicas(Engine):
    """`count` actors that each run `make_engine()`, on the Ray cluster that this process is connected to.

    A prompt goes to the replica that has computed its start, or else to the one with the fewest, in calls of
    at most `part_size`. New weights travel by `sync`: "broadcast" (from `device`), or "files" in `folder`,
    which every machine must see. No replica runs on the GPUs in `avoid`, each a host name and a GPU's id.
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
        avoid: Collection[tuple[str, str]] = (),
        **options: Any,
    ) -> None:
        if count < 1 or part_size < 1 or sync not in ("broadcast", "files"):
            raise ValueError(
                f"Found {count=}, {part_size=} and {sync=}; need 1 or more, and broadcast or files."
            )
        self._ray = ray = require("ray")
        options = {"num_cpus": 1, **options}
        _require_room(ray, count, options)
        self._part_size, self._route = part_size, Router(count)
        with ExitStack() as stack:
            self._actors: list[Any] = []
            idle: list[Any] = []
            while len(self._actors) < count:
                actor = ray.remote(_Replica).options(**options).remote()
                stack.callback(ray.kill, actor)
                # Ray chooses the GPUs. An actor that got one to avoid stays idle, and so keeps others off it.
                misplaced = avoid and not set(avoid).isdisjoint(ray.get(actor.gpus.remote()))
                (idle if misplaced else self._actors).append(actor)
                _require_room(ray, count, options, len(idle))
            stack.callback(idle.clear)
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
        seeds = sampling._seeds(len(prompts))  # so that a result does not depend on which replica gave it
        return self._spread(
            "generate_tokens", prompts, lambda part: [replace(sampling, seeds=tuple(seeds[n] for n in part))]
        )

    def score_tokens(self, sequences: list[list[int]], starts: list[int]) -> list[list[float]]:
        return self._spread("score_tokens", sequences, lambda part: [[starts[n] for n in part]])

    def next_logits(self, prompts: list[list[int]]) -> Tensor:
        return torch.stack(self._spread("next_logits", prompts, lambda part: []))

    def load_adapter(self, config: Mapping[str, Any], weights: Weights) -> None:
        self._route.forget()
        tensors = self._ray.put([(name, weight.cpu()) for name, weight in weights])
        self._ray.get([actor.call.remote("load_adapter", config, tensors) for actor in self._actors])

    def load_weights(self, weights: Weights) -> None:
        self._route.forget()
        if isinstance(self._channel, WeightFiles):
            self._channel.send(weights)
        loading = [actor.receive.remote() for actor in self._actors]
        if isinstance(self._channel, WeightBroadcast):
            self._channel.send(weights)
        self._ray.get(loading)

    def close(self) -> None:
        self._cleanup.close()

    def _spread(self, method: str, prompts: list[list[int]], more: Callable[[list[int]], Any]) -> list[Any]:
        """The result for each prompt. `more` gives a call's other arguments, from its prompts' indices."""
        calls = [
            (part, actor.call.remote(method, [prompts[n] for n in part], *more(part)))
            for actor, share in zip(self._actors, self._route(prompts), strict=True)
            for part in (share[n : n + self._part_size] for n in range(0, len(share), self._part_size))
        ]
        found = {n: each for part, call in calls for n, each in zip(part, self._ray.get(call), strict=True)}
        return [found[n] for n in range(len(prompts))]


def _require_room(ray: Any, count: int, options: dict[str, Any], idle: int = 0) -> None:
    """Ray itself would start a cluster that nobody asked for, or wait for ever for resources."""
    if not ray.is_initialized():
        raise RuntimeError("Replicas need a Ray cluster, and none is started for you. Call ray.init() first.")
    for option, resource in (("num_cpus", "CPU"), ("num_gpus", "GPU")):
        each = options.get(option, 0)
        if (needed := count * each) > (present := ray.cluster_resources().get(resource, 0) - idle * each):
            others = " beside the learner's" * bool(idle)
            raise ValueError(
                f"{count} replicas need {needed:g} {resource}s, but the cluster has {present:g}{others}."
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

    def gpus(self) -> list[tuple[str, str]]:
        return [(socket.gethostname(), str(each)) for each in require("ray").get_gpu_ids()]

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._engine, method)(*arguments)
