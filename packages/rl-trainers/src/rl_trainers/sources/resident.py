"""Replay for a run whose env and learner share a GPU."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from tensordict import TensorDict
from torch import Tensor

from .replay import Replay, stored_ids
from .ring import EPSILON, Ring

if TYPE_CHECKING:
    from ..algorithms.off_policy import OffPolicy


class ResidentReplay(Replay):
    """Draws from a ring on the GPU. The buffer on the host gets the new rows at each checkpoint.

    So a checkpoint is that of any other run, and may go on with other devices.
    """

    def __init__(self, agent: "OffPolicy") -> None:
        super().__init__(agent)
        self._ring: Ring | None = None
        self._unsaved = 0

    @staticmethod
    def serves(agent: "OffPolicy") -> bool:
        """Slices, hindsight goals and shared frames need the index of a `ReplayBuffer`."""
        config = agent.config
        together = config.device == config._env_on == config._buffer_on != "cpu" and not config.workers
        return together and config.memory == "none" and not config.hindsight and agent.task.frames == 1

    def _rows_device(self) -> str:
        return "cpu"

    def _is_empty(self) -> bool:
        return False

    def _store(self, rollout: TensorDict) -> None:
        rows = rollout.transpose(0, 1).reshape(-1)
        if self._ring is None:
            self._ring = self._filled_ring(rows)
        self._ring.write(rows, self._config.num_envs)
        self._unsaved += len(rows)

    def _sample(self) -> TensorDict:
        assert self._ring is not None
        return self._ring.sample(self._draws, self._buffer.sampler.beta if self._config.prioritized else 0.0)

    def _update_priority(self, index: Tensor, priority: Tensor) -> None:
        assert self._ring is not None
        assert self._ring.priorities is not None
        self._ring.priorities.update(index, priority)

    def _filled_ring(self, first: TensorDict) -> Ring:
        """A ring that holds what the buffer does, and is ready for the rows `first`."""
        config, ids = self._config, stored_ids(self._buffer)
        alpha = config.priority_alpha if config.prioritized else None
        try:
            ring = Ring(config.buffer_size, first, config.n_step, config.gamma, alpha)
        except torch.OutOfMemoryError as error:
            raise MemoryError(f"{config.buffer_size:,} steps do not fit on {config.device}.") from error
        if len(ids) == ring.capacity:
            # Each row gets the slot that it had, so the draws are those of a run that never stopped.
            ring.written = max(self.steps - len(first) - len(ids), 0)
        if len(ids):
            rows = self._buffer.get(ids).exclude("index")
            gaps = _gaps(rows.get("env_id"), config.num_envs).to(config.device)
            priority = self._buffer.priority(ids).to(config.device) if config.prioritized else None
            ring.write(rows.to(config.device), gaps, priority)
        return ring

    def save(self, folder: Path) -> None:
        if (ring := self._ring) is not None:
            self._buffer.extend(ring.rows[ring.newest(min(self._unsaved, ring.size))].cpu())
            self._unsaved = 0
            if ring.priorities is not None:
                priority = ring.priorities.values[ring.newest(ring.size)].cpu()
                # The buffer adds its epsilon again.
                self._buffer.update_priority(stored_ids(self._buffer), (priority - EPSILON).clamp_(min=0))
        super().save(folder)


def _gaps(env_id: Tensor, num_envs: int) -> Tensor:
    """From each row to the next of its env. The run's own envs go on after the last row, in their order."""
    streams, order = env_id.sort(stable=True)
    is_last = torch.cat((streams[1:] != streams[:-1], torch.tensor([True])))
    to_come = torch.where(streams < num_envs, len(env_id) + streams, order)
    return torch.empty_like(order).scatter_(0, order, torch.where(is_last, to_come, order.roll(-1)) - order)
