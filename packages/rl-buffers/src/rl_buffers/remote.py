"""The same buffer behind a Ray actor."""

from typing import Any, Self

import torch
from tensordict import TensorDict
from torch import Tensor

from .archive import PathLike
from .buffer import ReplayBuffer
from .extras import require


class _Server:
    def open(self, loading: bool, first: Any, options: dict[str, Any]) -> None:
        self.buffer = (ReplayBuffer.load if loading else ReplayBuffer)(first, **options)

    def call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        found = getattr(self.buffer, name)
        return found(*arguments, **keywords) if callable(found) else found

    def advance(self, version: int) -> None:
        self.buffer.policy_version = version


class RemoteBuffer:
    """A `ReplayBuffer` in a Ray actor. Pass this handle to tasks and actors; calls return when they are done.

    Args:
        capacity: the most steps that it holds.
        actor_options: Ray's options for the actor, such as `num_gpus` or `name`.
        options: the arguments of `ReplayBuffer`.
    """

    def __init__(self, capacity: int, *, actor_options: dict[str, Any] | None = None, **options: Any) -> None:
        if options.get("seed") is None:
            options["seed"] = int(torch.randint(2**62, (), device="cpu"))
        self._open(False, capacity, options, actor_options)

    @classmethod
    def load(
        cls, path: PathLike, *, actor_options: dict[str, Any] | None = None, **options: Any
    ) -> "RemoteBuffer":
        """As `ReplayBuffer.load`, with `path` on the actor's machine."""
        buffer = cls.__new__(cls)
        buffer._open(True, path, options, actor_options)
        return buffer

    def _open(
        self, loading: bool, first: Any, options: dict[str, Any], actor_options: dict[str, Any] | None
    ) -> None:
        ray = _ray()
        if not ray.is_initialized():
            raise RuntimeError("RemoteBuffer needs a running Ray: call ray.init() first.")
        # A call that waits on the rate limit holds a thread, and must not keep out the call it waits for.
        settings = {"num_cpus": 0, "max_concurrency": 256, **(actor_options or {})}
        self._actor = ray.remote(_Server).options(**settings).remote()
        ray.get(self._actor.open.remote(loading, first, options))

    def _call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        return _ray().get(self._actor.call.remote(name, *arguments, **keywords))

    def __len__(self) -> int:
        return self._call("__len__")

    @property
    def available(self) -> int:
        """As `ReplayBuffer.available`."""
        return self._call("available")

    @property
    def dropped_updates(self) -> int:
        """As `ReplayBuffer.dropped_updates`."""
        return self._call("dropped_updates")

    @property
    def policy_version(self) -> int:
        """As `ReplayBuffer.policy_version`."""
        return self._call("policy_version")

    @policy_version.setter
    def policy_version(self, version: int) -> None:
        _ray().get(self._actor.advance.remote(version))

    def extend(self, data: Any, *, priority: Any = None) -> Tensor:
        """As `ReplayBuffer.extend`: writes steps [time] or [env, time], and returns their ids."""
        return self._call("extend", data, priority=_plain(priority))

    def add(self, data: Any, *, priority: Any = None) -> Tensor:
        """As `ReplayBuffer.add`: writes one step [] or [env], and returns the ids."""
        return self._call("add", data, priority=_plain(priority))

    def sample(self, batch_size: int | None = None) -> TensorDict:
        """As `ReplayBuffer.sample`: returns a batch."""
        return self._call("sample", batch_size)

    def update_priority(self, index: Any, priority: Any) -> None:
        """As `ReplayBuffer.update_priority`: sets the priorities of the rows `batch["index"]`."""
        self._call("update_priority", _plain(index), _plain(priority))

    def get(self, index: Any = None) -> TensorDict:
        """As `ReplayBuffer.get`: returns the steps with these ids, or all."""
        return self._call("get", _plain(index))

    def save(self, path: PathLike) -> None:
        """Saves to `path` on the actor's machine."""
        self._call("save", path)

    def close(self) -> None:
        """Ends the actor, for every holder of the handle."""
        _ray().kill(self._actor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _ray() -> Any:
    return require("ray", "RemoteBuffer")


def _plain(value: Any) -> Any:
    """The actor may have no GPU, and has no use for a graph."""
    return value.detach().cpu() if isinstance(value, Tensor) else value
