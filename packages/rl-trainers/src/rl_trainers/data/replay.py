"""Batches from a replay buffer that fresh rollouts keep filling."""

import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict

from rl_buffers import DeviceBuffer, NStep, Prioritized, ReplayBuffer, Slices, Steps, Storage

from ..errors import Damaged, RunError
from ..networks.encoder import is_image
from ..networks.leaves import leaves
from ..networks.trunk import Trunk
from .goals import Goals
from .rollouts import Rollouts

_BUFFER = "replay.rlb"
_NOT_REPLAYED = ("log_prob", "noise", ("next", "noise"), ("next", "memory"))
_EPSILON = 1e-6
"""Added to each priority, so that every row can be sampled."""
_COPIED_AT_ONCE = 4096
_STREAMS = 2**32
"""A run's own streams have ids below this. Those taken from another run are moved up by a multiple."""


class Buffered(Rollouts):
    """Samples `batch_size` steps or slices at a time. `options` are those of `ReplayBuffer`."""

    _keeps_no_rollout = True

    def __init__(self, agent: Any, batch_size: int, **options: Any) -> None:
        config = self._config = agent.config
        self._batch_size, self._options = batch_size, options
        self._moves = config._buffer_on != config.device
        images = any(is_image(leaf) for _, leaf in leaves(agent.task.observation_spec, "observation"))
        once = "observation" if images else ()
        try:
            torch.empty(0, device=self._rows_device())
        except (RuntimeError, AssertionError, ImportError) as error:
            raise RunError(
                f"buffer_device is {config.buffer_device!r}, which torch cannot use here: {error}"
            ) from None
        options["storage"] = Storage(self._rows_device(), once=once, frames=agent.task.frames)
        try:
            self._buffer = ReplayBuffer(config.buffer_size, **options)
        except (ValueError, MemoryError) as error:
            raise RunError(f"{error} Try a smaller --buffer-size.") from error
        self._rollout: Any = None
        self._batch: TensorDict | None = None
        super().__init__(agent)

    def _rows_device(self) -> str:
        return self._config._buffer_on

    def _batches(self, rollout: TensorDict) -> Iterator[TensorDict]:
        if rollout is not self._rollout:
            self._rollout, self._replayed = rollout, rollout.exclude(*_NOT_REPLAYED)
            self._added = rollout.numel()
        try:
            self._store(self._replayed)
        except MemoryError as error:
            raise RunError(f"{error} Try a smaller --buffer-size.") from error
        self.sample_seconds = 0.0
        steps = self.steps
        due = self._updates_by(steps) - self._updates_by(steps - self._added)
        for _ in range(due if len(self._replay) else 0):
            started = time.perf_counter()
            batch = self._sample()
            if self._moves:
                batch = batch.to(self._config.device)
            self.sample_seconds += time.perf_counter() - started
            yield batch

    @property
    def _replay(self) -> ReplayBuffer | DeviceBuffer:
        """What is written to and sampled from."""
        return self._buffer

    def _sample(self) -> TensorDict:
        fast_path = self._agent._fast_path
        if not (self._reuse and fast_path is not None and fast_path.may_reuse):
            return self._replay.sample(self._batch_size)
        self._batch = self._buffer.sample(self._batch_size, reuse=self._batch)
        return self._batch

    def _store(self, rollout: TensorDict) -> None:
        self._replay.extend(rollout)

    def _updates_by(self, steps: int) -> int:
        return int(max(steps - self._config.warmup_steps, 0) * self._config.updates_per_step)

    def save(self, folder: Path) -> None:
        super().save(folder)
        self._buffer.save(folder / _BUFFER)

    def load(self, folder: Path) -> None:
        super().load(folder)
        saved = self._read(folder, read_only=True, verify=False)
        if self._memory_changed or saved.capacity != self._buffer.capacity:
            self._copy(self._read(folder, read_only=True), saved.ids(), 0, blank=self._memory_changed)
        else:
            self._buffer = self._read(folder, read_only=False)

    @property
    def _next_id(self) -> int:
        """The id that the next step gets in the buffer."""
        return int(self._buffer.ids()[-1]) + 1 if len(self._buffer) else 0

    def _absorb(self, checkpoint: Path, first_id: int, number: int) -> None:
        """Adds the steps from `first_id` on that another run has saved. Each call needs its own `number`."""
        other = self._read(checkpoint, read_only=True)
        ids = other.ids()
        self._copy(other, ids[ids >= first_id], (number + 1) * _STREAMS, blank=True)

    def _read(self, folder: Path, *, read_only: bool, verify: bool = True) -> ReplayBuffer:
        try:
            return ReplayBuffer.load(folder / _BUFFER, read_only=read_only, verify=verify, **self._options)
        except (ValueError, MemoryError) as error:
            raise (Damaged if re.search("corrupt|truncated", str(error)) else RunError)(str(error)) from error

    def _copy(self, buffer: ReplayBuffer, ids: torch.Tensor, stream_offset: int, *, blank: bool) -> None:
        """What other networks remembered means nothing to these, so `blank` gives an empty memory."""
        size = max((m.state_size for m in self._agent.modules() if isinstance(m, Trunk)), default=0)
        for chunk in ids.split(_COPIED_AT_ONCE) if len(ids) else ():
            steps = buffer.get(chunk).exclude("index")
            if blank and "memory" in steps:
                steps.update(steps.select("memory").apply(lambda old: old.new_zeros(*old.shape[:-1], size)))
            streams = steps.get("env_id").add_(stream_offset)
            for stream in streams.unique():
                self._buffer.extend(steps[streams == stream])


def replayed(agent: Any) -> tuple[int, dict[str, Any]]:
    """How many steps or slices make a batch, and the options that tell a buffer which."""
    config = agent.config
    options: dict[str, Any] = {"unit": NStep(config.n_step, config.gamma) if config.n_step > 1 else Steps()}
    if config.hindsight:
        # Release 0.1 stored no infos, and a dataset has none.
        with_info = config.network_version > 1 and not hasattr(config, "dataset")
        with torch.random.fork_rng([]):
            goals = Goals(agent.task, with_info=with_info)
        agent.task.close_with_source(goals)
        options["hindsight"] = goals.hindsight(config.hindsight)
    if config.memory == "none":
        return config.batch_size, options
    unit = Slices(config.sequence_length, pad=True, burn_in=config.burn_in)
    return max(config.batch_size // config.sequence_length, 1), options | {"unit": unit}


class Replay(Buffered):
    """A source that stores rollouts of `agent.behaviour` in a replay buffer, and yields samples of it.

    A batch has `batch_size` steps, or with `memory` is `[slices, time]` with a `mask`. With `n_step`, single
    steps have a `discount` for their next value. With `prioritized` they have a `weight`, and the update
    writes each one's new `priority` into the batch.

    Args:
        agent: an `Agent` whose config is an `OffPolicyConfig`.
    """

    _keeps_no_rollout = True

    def __init__(self, agent: Any) -> None:
        config, (batch_size, options) = agent.config, replayed(agent)
        if config.prioritized:
            options["sampler"] = Prioritized(config.priority_alpha, config.priority_beta, epsilon=_EPSILON)
        super().__init__(agent, batch_size, **options)

    def _batches(self, rollout: TensorDict) -> Iterator[TensorDict]:
        config, buffer = self._config, self._buffer
        if config.prioritized:
            progress = min(self.steps / max(config.priority_beta_steps, 1), 1.0)
            buffer.sampler.beta = min(config.priority_beta + progress * (1 - config.priority_beta), 1.0)
        for batch in super()._batches(rollout):
            yield batch
            if config.prioritized:
                if "priority" not in batch:
                    raise RunError('With prioritized, the update has to set batch["priority"].')
                self._replay.update_priority(batch.get("index"), batch.get("priority"))
