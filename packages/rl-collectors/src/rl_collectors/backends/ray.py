"""Workers as actors on a Ray cluster. Each version of the weights is put in the object store once."""

import os
import signal
import threading
from collections.abc import Collection
from typing import Any

from ..protocol import GRACE, Reply, Request, Weights
from ..wire import decode, encode
from ..worker import Server


def connect_ray(address: str | None = None) -> Any:
    """Returns the `ray` module, connected to a cluster that is already running. It never starts one.

    `address` names the cluster, unless Ray is connected already. By default `RAY_ADDRESS` does.
    """
    try:
        import ray
    except ImportError as error:
        raise ImportError("The Ray backend and Ray services need Ray: pip install ray") from error
    if ray.is_initialized():
        return ray
    address = address or os.environ.get("RAY_ADDRESS")
    if not address or address == "local":
        raise RuntimeError(
            "No Ray cluster is named, and none is started for you. Run `ray start --head` and set "
            "RAY_ADDRESS to the address that it prints, or call ray.init() first. "
            "On one machine, the process backend needs no cluster."
        )
    handler = signal.getsignal(signal.SIGTERM)
    ray.init(address=address)
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray's own exits at once, before anything is saved.
    return ray


class RayBackend:
    """`backend="ray"` with settings.

    `address` names the cluster, unless Ray is connected already or `RAY_ADDRESS` is set. `options` are
    Ray's actor options for each worker, such as `num_gpus`. The default is one CPU, spread over the nodes.
    """

    def __init__(self, address: str | None = None, **options: Any) -> None:
        self._workers = RayActors(address, **options)


class RayActors:
    def __init__(self, address: str | None = None, **options: Any) -> None:
        self.ray = connect_ray(address)
        self.options = {"num_cpus": 1, "scheduling_strategy": "SPREAD", **options}
        self.actor_class = self.ray.remote(_Actor)
        self.actors: dict[int, Any] = {}
        self.replies: dict[int, Any] = {}
        self.stored: tuple[Weights, Any] | None = None
        self.first_calls: dict[int, tuple[bytes, Any]] = {}

    def start(self, worker: int) -> None:
        if worker in self.actors:
            self._end([self.actors.pop(worker)])
        self.actors[worker] = self.actor_class.options(**self.options).remote()

    def send(self, worker: int, request: Request, weights: Weights | None) -> None:
        reference = None
        if weights is not None:
            if self.stored is None or self.stored[0] is not weights:
                self.stored = weights, self.ray.put(weights)
            reference = self.stored[1]
        call = encode(request), reference
        if request.build is not None:
            self.first_calls[worker] = call
        self.replies[worker] = self.actors[worker].answer.remote(*call)

    def ready(self, workers: Collection[int], timeout: float) -> list[int]:
        references = [self.replies[worker] for worker in workers]
        self.ray.wait(references, timeout=timeout)
        done, _ = self.ray.wait(references, num_returns=len(references), timeout=0)
        return [w for w in workers if self.replies[w] in done and not self._placed_again(w)]

    def _placed_again(self, worker: int) -> bool:
        """Gives an actor that died before its first answer one more try, which uses up no restart.

        Ray takes seconds to declare a node dead, and meanwhile puts replacements on that very node.
        """
        if (call := self.first_calls.pop(worker, None)) is None:
            return False
        try:
            self.ray.get(self.replies[worker])
        except self.ray.exceptions.RayActorError:
            self.start(worker)
            self.replies[worker] = self.actors[worker].answer.remote(*call)
            return True
        except self.ray.exceptions.RayError:
            return False  # `receive` reports it.
        return False

    def receive(self, worker: int) -> Reply:
        try:
            return decode(self.ray.get(self.replies.pop(worker)))
        except self.ray.exceptions.RayError as error:
            raise ConnectionError(f"died. Ray reports: {error}") from error

    def close(self) -> None:
        actors, self.actors, self.replies, self.stored = self.actors, {}, {}, None
        self.first_calls.clear()
        if actors and self.ray.is_initialized():
            self._end(actors.values())

    def _end(self, actors: Collection[Any]) -> None:
        try:
            self.ray.wait([actor.close.remote() for actor in actors], num_returns=len(actors), timeout=GRACE)
        finally:
            for actor in actors:
                self.ray.kill(actor)


class _Actor:
    def __init__(self) -> None:
        self.server = Server()

    def answer(self, request: bytes, weights: Weights | None) -> bytes:
        return self.server.answer(decode(request), weights)

    def close(self) -> None:
        self.server.close()
