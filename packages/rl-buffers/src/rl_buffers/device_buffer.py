"""Replay on a GPU that never makes the host wait, in front of a buffer that saves it."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from .buffer import ReplayBuffer
from .ring import Priorities, Ring
from .samplers import EmptyError, Linear, Prioritized, Uniform
from .units import NStep, Steps

_NEED_THE_HOST = ("eviction", "hindsight", "frame_stack", "returns", "on_write", "on_sample", "rate_limit")


class DeviceBuffer:
    """Holds the steps of `buffer` on the device of its first rollout, and writes and samples them there.

    A `ReplayBuffer` reads the flags of each step on the host, which waits for a GPU. This does not. It takes
    its capacity, `Steps` or `NStep`, and `Uniform` or `Prioritized` from `buffer`, and refuses other options.
    Its batches are that buffer's, except that `index` holds slots: update priorities before the next write.
    Random numbers come from torch's generator for the device.
    """

    def __init__(self, buffer: ReplayBuffer) -> None:
        options, sampler = buffer._options, buffer.sampler
        refused = [name for name in (*_NEED_THE_HOST, "prefetch") if getattr(options, name)]
        refused += ["max_staleness"] * (options.max_staleness is not None)
        refused += [str(options.unit)] * (not isinstance(options.unit, Steps | NStep))
        refused += [str(sampler)] * (not isinstance(sampler, Uniform | Prioritized))
        refused += ["a schedule for alpha"] * isinstance(getattr(sampler, "alpha", None), Linear)
        if refused:
            raise ValueError(f"A DeviceBuffer cannot do {', '.join(refused)}. Use the ReplayBuffer itself.")
        self._buffer, self._unflushed = buffer, 0
        self._ring: Ring | None = None

    def __len__(self) -> int:
        """The number of steps stored."""
        return len(self._buffer) if self._ring is None else self._ring.size

    def extend(self, rollout: TensorDict) -> None:
        """Writes `[env, time]` with `is_init` and `env_id`. Each rollout has the envs 0, 1, ... in order."""
        if rollout.ndim != 2 or rollout.numel() > self._buffer.capacity:
            raise ValueError(
                f"extend takes [env, time] of at most {self._buffer.capacity:,} steps, but the data has "
                f"batch shape {list(rollout.shape)}. Nothing was written."
            )
        rows = rollout.transpose(0, 1).reshape(-1)
        if self._ring is None:
            self._ring, self._num_envs = self._filled_ring(rows, len(rollout)), len(rollout)
        if len(rollout) != self._num_envs:
            raise ValueError(f"The data has {len(rollout)} envs, not {self._num_envs}. Nothing was written.")
        self._ring.write(rows, len(rollout))
        self._unflushed += len(rows)

    def sample(self, batch_size: int) -> TensorDict:
        """A batch `[batch_size]` on the device. Raises `EmptyError` before the first `extend`."""
        ring, sampler = self._started(), self._buffer.sampler
        if ring.priorities is None:
            return ring.read(torch.randint(ring.size, (batch_size,), device=ring.device))
        if sampler.alpha != ring.priorities.alpha:
            raise ValueError(f"A DeviceBuffer keeps the alpha that it began with, {ring.priorities.alpha}.")
        slots, weight = ring.priorities.sample(batch_size, sampler._beta(self._buffer._index.batches))
        self._buffer._index.batches += 1
        return ring.read(slots).set("weight", weight)

    def update_priority(self, index: Tensor, priority: Tensor) -> None:
        """Sets the priorities of the rows `batch["index"]`. One that is not finite counts as 0."""
        epsilon, priorities = self._buffer._prioritized().epsilon, self._started().priorities
        assert priorities is not None
        priorities.update(index, priority.double() + epsilon)

    def flush(self) -> ReplayBuffer:
        """Waits for the device, gives the buffer the new steps and all priorities, and returns it."""
        buffer, ring = self._buffer, self._ring
        if ring is not None:
            kept = min(self._unflushed, ring.size)
            # Rows that came and went unseen use up their ids, so that each id still tells its slot.
            buffer._index.next_id += self._unflushed - kept
            buffer.extend(ring.rows[ring.newest(kept)].cpu())
            self._unflushed = 0
            if ring.priorities is not None:
                priority = ring.priorities.values[ring.newest(ring.size)].cpu()
                # The buffer adds its epsilon again.
                buffer.update_priority(buffer.ids(), (priority - buffer.sampler.epsilon).clamp_(min=0))
        return buffer

    def _started(self) -> Ring:
        if self._ring is None:
            raise EmptyError("Nothing is on the device until the first extend.")
        return self._ring

    def _filled_ring(self, first: TensorDict, num_envs: int) -> Ring:
        """A ring that holds what the buffer does, and is ready for the rows `first`."""
        buffer, ids, device = self._buffer, self._buffer.ids(), first["is_init"].device
        unit: Any = buffer._options.unit
        prioritized = isinstance(buffer.sampler, Prioritized)
        try:
            priorities = Priorities(buffer.capacity, buffer.sampler.alpha, device) if prioritized else None
            ring = Ring(buffer.capacity, first, unit if isinstance(unit, NStep) else None, priorities)
        except torch.OutOfMemoryError as error:
            raise MemoryError(f"{buffer.capacity:,} steps do not fit on {device}.") from error
        if len(ids) == ring.capacity:
            # Each row gets the slot that it had, so the samples are those of a run that never stopped.
            ring.written = buffer._index.next_id - len(ids)
        if len(ids):
            rows = buffer.get(ids).exclude("index")
            gaps = _gaps(rows.get("env_id").cpu(), num_envs).to(device)
            ring.write(rows.to(device), gaps, buffer.priority(ids).to(device) if prioritized else None)
        return ring


def _gaps(env_id: Tensor, num_envs: int) -> Tensor:
    """From each row to the next of its env. The run's own envs go on after the last row, in their order."""
    streams, order = env_id.sort(stable=True)
    is_last = torch.cat((streams[1:] != streams[:-1], torch.tensor([True])))
    to_come = torch.where(streams < num_envs, len(env_id) + streams, order)
    return torch.empty_like(order).scatter_(0, order, torch.where(is_last, to_come, order.roll(-1)) - order)
