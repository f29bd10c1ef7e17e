"""Fresh rollouts from envs: the source of on-policy algorithms, and what fills a replay buffer."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import torch
from tensordict import TensorDict
from torch import Tensor

from ..runs.metrics import Unread, require_finite
from ..runs.state_file import load_state, save_state
from .collecting import Collecting
from .episodes import EpisodeSum

_STATE = "rollouts.safetensors"
_CHECKED = ("observation", "action", ("next", "reward"), ("next", "observation"))
_COUNTED = ("env_id", "is_init", ("next", "reward"), ("next", "done"))


class Rollouts:
    """Rollouts of `agent.behaviour` as the agent's config describes them, or whole `episodes` with a mask."""

    _may_defer: ClassVar[bool] = True
    _keeps_no_rollout: ClassVar[bool] = False
    """Whether the next rollout may overwrite this one. A subclass does not inherit it."""

    def __init__(self, agent: Any, *, episodes: bool = False) -> None:
        config = agent.config
        self._agent, self._memory_changed = agent, False
        self.finished: list[tuple[float, int]] = []
        self.reports: list[dict[str, float]] = []
        """The task's own measures in those episodes, and any stage, for metrics.csv."""
        self._collecting = self._same_episodes = False
        self._sums = EpisodeSum(config.num_envs, shape=(2,))
        self._uncounted: list[TensorDict] = []
        in_place = config._env_on == config.device and not config.workers
        arrives_there = in_place or config.device == config._env_on == "cpu"
        self._on_cpu = config.device == config._env_on == "cpu"
        self._stays_on_gpu = in_place and config.device != "cpu" and not episodes and not config.stages
        self._unread: Unread | None = None
        self._totals: Tensor | None = None
        self._observe: Any = lambda rollout: agent.observe(rollout)
        self._inspect: Any = self._inspected
        self._reuse = vars(type(self)).get("_keeps_no_rollout", False)
        if (fast_path := agent._fast_path) is not None and not episodes:
            self._inspect = fast_path.capture("", self._inspect, reuse=True)
            if config.normalize_observations or config.curiosity or getattr(agent, "_always_observes", False):
                self._observe = fast_path.capture("", self._observe, reuse=True)
        storage = None if arrives_there else config.device
        self._collector = Collecting(agent, episodes=episodes, reuse=self._reuse, storage_device=storage)

    @property
    def steps(self) -> int:
        """The env steps taken so far."""
        return self._collector.frames

    def advance(self) -> Iterator[TensorDict]:
        """Collects a rollout and yields it. After the update, it sends the new weights to any workers."""
        agent, config = self._agent, self._agent.config
        if config.schedules:
            agent.schedule(self.steps)  # The settings that it reads have moved.
        collector = self._collector
        self._collecting = True  # It stays so if this is interrupted, and then the envs are not saved.
        rollout = collector.collect(self.steps)
        self._collecting, self.reports = False, collector.reports()
        # Checked now, or a replay buffer would carry the fault into a checkpoint before any loss met it.
        if self._unread is not None:
            self._unread.add_data(rollout.select(*_CHECKED))
            self._uncounted.append(rollout.select(*_COUNTED).clone())
        else:
            self._count_episodes(rollout)
            if self.finished:
                collector.judge(self.finished)
        if (limit := config.reward_clip) is not None:
            rollout.get(("next", "reward")).clamp_(-limit, limit)
        yield from self._batches(rollout)
        # Only now may normalisers move: the update had to see observations as the acting policy saw them.
        self._observe(rollout)
        agent.schedule(self.steps)
        collector.update_weights()

    def _defer(self) -> Unread | None:
        """Rollouts that stay on a GPU are then checked through the result, and counted by `_catch_up`."""
        if self._may_defer and self._stays_on_gpu:
            self._unread = Unread()
        return self._unread

    def _catch_up(self) -> list[tuple[float, int]]:
        """Waits for the GPU, and returns what `finished` would have held since the last call."""
        if self._uncounted:
            self._count_episodes(TensorDict.cat(self._uncounted, 1))
            self._uncounted = []
        finished, self.finished = self.finished, []
        return finished

    def _batches(self, rollout: TensorDict) -> Iterator[TensorDict]:
        yield rollout

    def _count_episodes(self, rollout: TensorDict) -> None:
        """Also checks that the rollout is finite."""
        if self._on_cpu:
            totals, sums, done = self._inspect(rollout)
        else:
            require_finite(rollout.select(*_CHECKED, strict=False))
            totals, sums, done = self._inspected(rollout.select(*_COUNTED, "mask", strict=False).cpu())
        if totals is not self._totals:
            self._totals, self._totals_array = totals, totals.numpy()
        size, ended = self._totals_array.tolist()
        if not math.isfinite(size):
            require_finite(rollout.select(*_CHECKED))
        # Transposed, so that episodes are listed in the order they ended.
        rows = sums.numpy().swapaxes(0, 1)[done.numpy().T].tolist() if ended else []
        self.finished = [(total, int(length)) for total, length in rows]

    def _inspected(self, rollout: TensorDict) -> tuple[Tensor, Tensor, Tensor]:
        """The sum of all numbers and the count of ends; each step's return and length so far; the ends."""
        reward, done = rollout.get(("next", "reward")), rollout.get(("next", "done"))
        done = done & rollout.get("mask", True)
        values: Any = rollout.select(*_CHECKED, strict=False).values(include_nested=True, leaves_only=True)
        size: Any = sum(value.sum() for value in values if value.is_floating_point())
        sums = self._sums(rollout, torch.stack((reward, torch.ones_like(reward)), -1))
        return torch.stack((size, done.sum())), sums, done

    def save(self, folder: Path) -> None:
        """Writes the state of the envs and the collector into a checkpoint's `folder`."""
        state = self._collector.state_dict(envs=not self._collecting) | {"sums": self._sums.state_dict()}
        save_state(state | {"memory": self._agent._memory_layout()}, folder / _STATE)

    def load(self, folder: Path) -> None:
        """The networks may have been changed since the save, as evolution does. So may the settings."""
        state, layout = load_state(folder / _STATE), self._agent._memory_layout()
        self._memory_changed = state.get("memory", layout) != layout
        self._same_episodes = self._collector.load(state, anew=self._memory_changed, origin=folder)
        self._sums.load_state_dict(state["sums"])
        self._agent.schedule(self.steps)

    def close(self) -> None:
        """Ends the workers and closes the envs."""
        self._collector.close()
