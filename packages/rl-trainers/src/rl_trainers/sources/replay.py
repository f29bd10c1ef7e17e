"""Batches from a replay buffer that fresh rollouts keep filling."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensordict import TensorDict

from rl_buffers import Hindsight, NStep, Prioritized, ReplayBuffer, Slices, Steps, Storage

from ..errors import RunError
from ..networks.encoder import is_image
from ..networks.leaves import leaves
from .rollouts import Rollouts

if TYPE_CHECKING:
    from ..algorithms.off_policy import OffPolicy

_BUFFER = "replay.rlb"
_NOT_REPLAYED = ("log_prob", "noise", ("next", "noise"), ("next", "memory"))


class Replay(Rollouts):
    """With prioritized replay, an update writes `priority` into its batch, and the buffer gets it."""

    def __init__(self, agent: "OffPolicy") -> None:
        config = self._config = agent.config
        self._functions: dict[str, Any] = {}
        if agent.goals is not None:
            self._functions["hindsight"] = Hindsight(
                agent.goals.reward, agent.goals.terminated, config.hindsight
            )
        unit: Any = NStep(config.n_step, config.gamma) if config.n_step > 1 else Steps()
        self._draws = config.batch_size
        if config.memory != "none":
            unit = Slices(config.sequence_length, pad=True, burn_in=config.burn_in)
            self._draws = max(config.batch_size // config.sequence_length, 1)
        sampler = Prioritized(config.priority_alpha, config.priority_beta, epsilon=1e-6)
        images = any(is_image(leaf) for _, leaf in leaves(agent.task.observation_spec, "observation"))
        self._storage = Storage(
            config.buffer_device, once="observation" if images else (), frames=agent.task.frames
        )
        try:
            self._buffer = ReplayBuffer(
                config.buffer_size,
                sampler=sampler if config.prioritized else None,
                unit=unit,
                storage=self._storage,
                **self._functions,
            )
        except (ValueError, MemoryError) as error:
            raise RunError(f"{error} Try a smaller --buffer-size.") from error
        super().__init__(agent)

    def _batches(self, rollout: TensorDict) -> Iterator[TensorDict]:
        config, buffer = self._config, self._buffer
        try:
            self._store(rollout.exclude(*_NOT_REPLAYED))
        except MemoryError as error:
            raise RunError(f"{error} Try a smaller --buffer-size.") from error
        if config.prioritized:
            progress = min(self.steps / max(config.priority_beta_steps, 1), 1.0)
            buffer.sampler.beta = min(config.priority_beta + progress * (1 - config.priority_beta), 1.0)
        self.sample_seconds = 0.0
        due = self._updates_by(self.steps) - self._updates_by(self.steps - rollout.numel())
        for _ in range(due if len(buffer) else 0):
            started = time.perf_counter()
            batch = buffer.sample(self._draws)
            if config.buffer_device != config.device:
                batch = batch.to(config.device)
            self.sample_seconds += time.perf_counter() - started
            yield batch
            if config.prioritized:
                buffer.update_priority(batch.get("index"), batch.get("priority"))

    def _store(self, rollout: TensorDict) -> None:
        self._buffer.extend(rollout)

    def _updates_by(self, steps: int) -> int:
        return int(max(steps - self._config.warmup_steps, 0) * self._config.updates_per_step)

    def save(self, folder: Path) -> None:
        super().save(folder)
        self._buffer.save(folder / _BUFFER)

    def load(self, folder: Path) -> None:
        super().load(folder)
        try:
            self._buffer = ReplayBuffer.load(folder / _BUFFER, storage=self._storage, **self._functions)
        except (ValueError, MemoryError) as error:
            raise RunError(str(error)) from error
