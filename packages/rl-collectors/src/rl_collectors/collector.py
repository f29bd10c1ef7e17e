"""The collector."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from multiprocessing.util import Finalize
from typing import Any, Self

from tensordict import TensorDict, TensorDictBase
from torch import nn

from rl_envs import Env, WorkerError

from .background import Background, Sink
from .episodes import EndlessEpisode, EpisodeGatherer
from .launch import Device, Placement, make_pool
from .options import Options, require_count
from .pool import Pool
from .protocol import GRACE, Policy, Statistics, Tracked
from .scheduler import Scheduler
from .services import RayService

STATE_VERSION = 1


class Collector:
    """Runs a policy in envs and yields rollouts of `[env, time]`, stamped with `env_id` and `policy_version`.

    Args:
        make_env: Called once by each worker. A list gives each its own.
        policy: Maps a state TensorDict to one with `action`. None acts at random.
        frames_per_batch: Steps over all envs in a batch.
        total_frames: Iteration ends with the batch that reaches this count. It can be raised later.
        workers: How many run on `backend`. With 0, the env and the policy run in this process.
        seed: Gives each env and each worker's generators a stream of its own.
        sync: If false, workers go on while the caller learns, and a batch is the first rollout ready.
        backend: "process", "ray", "distributed", or a `RayBackend` or `DistributedBackend`.
        wait_for: How many workers' rollouts make a batch. Stragglers' rollouts go into a later one.
        max_staleness: How many `update_weights` calls a batch may be behind when it is handed out.
        random_frames: How many of the first steps take uniformly random actions.
        episodes: Yield whole episodes, as padded `[episode, time]` with `mask`.
        postprocess: Applied to each batch, in this process.
        make_policy: Builds each worker's own module, which gets the weights of `policy`.
        policy_device: Where the acting policy runs; a list has one per worker. Default: where it is.
        storage_device: Where batches are put. Default: the CPU, or the env's device without workers.
        services: Shared models whose weights `update_weights` sends too.
        timeout: Seconds that a worker may take for a rollout.
        restarts: How many failed workers, in all, are replaced before `WorkerError` is raised.
        track: Entries of the envs' `info` to follow, as for `rl_envs.Tracker`. None follows none.
        max_episode_steps: With `episodes`, one that goes on for longer raises `EndlessEpisode`.

    Attributes:
        frames: The steps handed out so far.
        tracked: For each measure of `track`, its value in each episode that ended in the last batch.
        num_envs: The envs of all workers together.
        state_spec, observation_spec, action_spec, reward_spec: Those of one env.
    """

    def __init__(
        self,
        make_env: Callable[[], Env] | Sequence[Callable[[], Env]],
        policy: Policy | None = None,
        frames_per_batch: int = 1024,
        total_frames: int | None = None,
        *,
        workers: int = 0,
        seed: int | None = None,
        sync: bool = True,
        backend: Placement = "process",
        wait_for: int | None = None,
        max_staleness: int | None = None,
        random_frames: int = 0,
        episodes: bool = False,
        postprocess: Callable[[TensorDictBase], TensorDictBase] | None = None,
        make_policy: Callable[[], Policy] | None = None,
        policy_device: Device | Sequence[Device] = None,
        storage_device: Device = None,
        services: Sequence[RayService] = (),
        timeout: float = 300.0,
        restarts: int = 0,
        track: Sequence[str] | Mapping[str, str] | None = None,
        max_episode_steps: int = 100_000,
    ) -> None:
        options = Options(
            workers,
            sync,
            wait_for,
            frames_per_batch,
            random_frames,
            max_staleness,
            episodes,
            restarts,
            timeout,
        )
        require_count("total_frames", total_frames, 0)
        self.total_frames, self.workers, self.frames = total_frames, options.workers, 0
        self.tracked: Tracked = {}
        self._options, self._services = options, services
        self._postprocess, self._storage_device = postprocess, storage_device
        self._max_episode_steps = require_count("max_episode_steps", max_episode_steps, 1)
        self._episodes = EpisodeGatherer() if episodes else None
        self._background: Background | None = None
        self._buffer: Sink | None = None
        self._halt, self._lock = threading.Event(), threading.RLock()

        self._pool = make_pool(options, backend, make_env, policy, make_policy, policy_device, seed, track)
        self._channel = self._pool.channel
        # Unlike weakref.finalize, this runs before multiprocessing waits for its children at exit.
        self._shut_down = Finalize(self, _shut_down, (self._pool, self._halt, self._lock), exitpriority=1)
        described = self._pool.start()
        _, self.state_spec, self.action_spec, self.reward_spec, statistics = described[0]
        self.observation_spec = self.state_spec["observation"]
        self._env_counts = [description.num_envs for description in described]
        self.num_envs = sum(self._env_counts)
        # An env in this process keeps its statistics to itself: there is nothing to merge.
        self._scheduler = Scheduler(self._pool, options, self._env_counts, statistics if workers else {})

    @property
    def policy_version(self) -> int:
        """How often `update_weights` has been called."""
        return self._channel.latest.version

    @property
    def worker_versions(self) -> list[int | None]:
        """The version that each worker has last acknowledged. None while it is being restarted."""
        return list(self._pool.acknowledged)

    @property
    def restarts(self) -> int:
        """How many workers have been replaced."""
        return sum(self._pool.restarts)

    @property
    def dropped_frames(self) -> int:
        """How many steps were thrown away for exceeding `max_staleness`."""
        return self._scheduler.dropped_frames

    @property
    def running(self) -> bool:
        """Whether collection is going on in the background."""
        return self._background is not None and self._background.thread.is_alive()

    def __iter__(self) -> Iterator[TensorDictBase]:
        return self

    def __next__(self) -> TensorDictBase:
        if self._buffer is not None:
            raise RuntimeError("Batches are going to a buffer. Call stop() before iterating.")
        self._pool.require_open()
        if (batch := self._produce()) is None:
            raise StopIteration
        return batch

    def update_weights(self) -> None:
        """Publishes the policy as it is now. Every rollout that starts after this call uses it."""
        if self._background is not None:
            self._background.check()
        for service in self._services:
            service.update_weights()
        self._channel.publish(self.policy_version + 1)

    def statistics(self) -> Statistics:
        """The state of the envs' normalisers, merged over workers, for another env's `load_statistics`."""
        if self.workers:
            return {name: total.clone() for name, total in self._scheduler.statistics.items()}
        with self._lock:
            return self._pool.call("statistics")[0]

    def load_statistics(self, statistics: Statistics) -> None:
        """Sets the state of all envs' normalisers."""
        if statistics.keys() != (own := self.statistics()).keys():
            raise ValueError(f"The statistics hold {sorted(statistics)}, but the env has {sorted(own)}.")
        with self._lock:
            if self.workers:
                self._scheduler.statistics = {name: t.to("cpu", copy=True) for name, t in statistics.items()}
            else:
                self._pool.call("load_statistics", [(statistics,)])

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list:
        """Calls a method of every env, or reads an attribute. Returns the results in the order of `env_id`.

        Rollouts under way are awaited first. If it raises in a worker, the collector stays usable.
        """
        return [result for own in self._on_envs("call", (name, *args), kwargs) for result in own]

    def set(self, name: str, value: Any) -> None:
        """Gives an attribute of every env this value, before its next rollout or `call`. It does not wait.

        A worker that is restarted gets it too. It is not part of `state_dict`.
        """
        with self._lock:
            attributes = self._scheduler.attributes
            if name not in attributes:  # A wrong name is refused now, and costs no worker its life.
                self._on_envs("set", (name, value), {})
            self._scheduler.attributes = attributes | {name: (attributes.get(name, (0,))[0] + 1, value)}

    def _on_envs(self, method: str, args: tuple, kwargs: dict[str, Any]) -> list:
        with self._lock:
            self._scheduler.settle()
            request = method, args, kwargs, self._scheduler.attributes
            answers = self._pool.call("on_env", [request] * self._options.size)
        for worker, (_, error) in enumerate(answers):
            if error is not None:
                raise WorkerError(f"Worker {worker} raised:{error}")
        return [result for result, _ in answers]

    def start(self, buffer: Sink | None = None) -> None:
        """Collects in the background into `buffer.extend`. After `pause`, it needs no argument."""
        buffer = self._buffer if buffer is None else buffer
        if buffer is None or not hasattr(buffer, "extend"):
            raise TypeError(f"start() needs a buffer with an `extend` method, but got {buffer!r}.")
        if self._options.max_staleness is not None:
            raise ValueError("max_staleness cannot hold in the background, where the learner never waits.")
        self.pause()
        policy = self._channel.policy
        if self._channel.shared and isinstance(policy, nn.Module):
            # Acting with the learner's own module would see it halfway through an optimiser step.
            self._pool.call("use", [(copy.deepcopy(policy),)])
            self._channel.shared = False
        self._buffer = buffer
        self._background = Background(self._produce, partial(_write, buffer, self._episodes is not None))

    def pause(self) -> None:
        """Returns when the last write to the buffer is complete. Raises what the background raised."""
        if self._background is not None:
            self._halt.set()
            try:
                self._background.join(self._options.timeout)
            finally:
                if not self.running:
                    self._background = None
                    self._halt.clear()

    def stop(self) -> None:
        """Pauses and lets go of the buffer. Iteration goes on with the next batch; nothing is lost."""
        self.pause()
        self._buffer = None

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of tensors and JSON values. Rollouts under way are awaited and are part of it."""
        with self._lock:
            self._scheduler.settle()
            return {
                "version": STATE_VERSION,
                "layout": self._layout(),
                "frames": self.frames,
                "workers": self._pool.call("state_dict"),
                "weights": self._channel.state_dict(),
                "scheduler": self._scheduler.state_dict(),
                "episodes": None if self._episodes is None else self._episodes.state_dict(),
            }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Goes on from a snapshot of a collector that was made with the same arguments."""
        for key, value in (("version", STATE_VERSION), ("layout", self._layout())):
            if saved.get(key) != value:
                raise ValueError(
                    f"The saved state has {key} {saved.get(key)}, but this collector has {value}."
                )
        with self._lock:
            self._scheduler.settle()
            self._pool.call("load_state_dict", [(state,) for state in saved["workers"]])
            self._scheduler.load_state_dict(saved["scheduler"])
            self._channel.load_state_dict(saved["weights"])
            self._pool.acknowledged = [None] * self._options.size
            self.frames = saved["frames"]
            if self._episodes is not None:
                self._episodes.load_state_dict(saved["episodes"], self.action_spec.device)

    def start_at(self, frames: int, policy_version: int = 0) -> None:
        """Lets a new collector go on from the counts of another, whatever its envs and workers were.

        Its episodes are new ones, whose seeds depend on `frames`. Those count towards `random_frames`.
        """
        with self._lock:
            if self.frames:
                raise RuntimeError("start_at is for a collector that has handed out no batch.")
            self.frames = require_count("frames", frames, 0)
            self._channel.publish(policy_version)
            self._pool.acknowledged = [None] * self._options.size
            self._pool.call("start_anew", [(self.frames,)] * self._options.size)
            for stream in self._scheduler.streams:
                stream.steps = self.frames // self.num_envs

    def close(self) -> None:
        """Ends all workers and closes their envs. Closing twice is harmless."""
        self._shut_down()
        if self._background is not None:
            self._background.thread.join(GRACE)
            self._background.check()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _layout(self) -> dict[str, Any]:
        return {"workers": self.workers, "envs": self._env_counts, "episodes": self._episodes is not None}

    def _finished(self) -> bool:
        return self.total_frames is not None and self.frames >= self.total_frames

    def _produce(self) -> TensorDictBase | None:
        with self._lock:
            if self._finished() or (batch := self._gather()) is None:
                return None
            self.frames += batch.batch_size.numel() if self._episodes is None else int(batch["mask"].sum())
            self.tracked, self._scheduler.tracked = self._scheduler.tracked, {}
            if self._options.prefetch and not self._finished():
                self._scheduler.prefetch()
        if self._storage_device is not None:
            batch = batch.to(self._storage_device)
        return batch if self._postprocess is None else self._postprocess(batch)

    def _gather(self) -> TensorDictBase | None:
        while (rollouts := self._scheduler.gather(self._halt)) is not None:
            if self._episodes is None:
                return rollouts[0] if len(rollouts) == 1 else TensorDict.cat(rollouts)
            for rollout in rollouts:
                self._episodes.add(rollout)
            if self._episodes.longest_open > self._max_episode_steps:
                raise EndlessEpisode(
                    f"An episode has gone on for over {self._max_episode_steps:,} steps, while whole ones "
                    "are collected. Give the env a time limit, or raise max_episode_steps."
                )
            if self._episodes.ended_frames >= self._options.frames_per_batch:
                return self._episodes.take()
        return None


def _write(buffer: Sink, padded: bool, batch: TensorDictBase) -> None:
    if padded:
        for episode in batch.unbind(0):
            buffer.extend(episode[episode["mask"]].exclude("mask"))
    else:
        buffer.extend(batch)


def _shut_down(pool: Pool, halt: threading.Event, lock: Any) -> None:
    halt.set()
    # A background thread lets go at its next poll, unless an env in this process hangs.
    locked = lock.acquire(timeout=pool.options.timeout)
    try:
        pool.close()
    finally:
        if locked:
            lock.release()
