"""Batches from a dataset, and then, for fine-tuning, from the dataset and fresh rollouts together."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict

from rl_buffers import Mix
from rl_buffers.datasets import Dataset

from ..config.base import Count, Fraction
from ..config.changes import Changeable
from ..errors import RunError
from ..runs.state_file import load_state, save_state
from .datasets import RecordedSettings, open_dataset, reseed
from .replay import Buffered

_STATE = "dataset.safetensors"
_OBSERVED_STEPS = 1 << 15


class Recorded:
    """One step is one batch of `batch_size` steps or slices. `options` are those of `ReplayBuffer`."""

    def __init__(self, agent: Any, batch_size: int, **options: Any) -> None:
        self._agent, self._batch_size, self._options = agent, batch_size, options
        self.dataset = open_dataset(agent, **options)
        self.returns = self.dataset.episode_returns()
        self.steps, self.sample_seconds = 0, 0.0
        self.finished: list[tuple[float, int]] = []
        if not agent.updates:
            self._set_normalizers()

    def _set_normalizers(self) -> None:
        config, seen, enough = self._agent.config, 0, min(4 * len(self.dataset), _OBSERVED_STEPS)
        while (config.normalize_observations or config.curiosity) and seen < enough:
            batch = self.dataset.sample(256).to(config.device)
            self._agent.observe(batch)
            seen += batch.numel()

    def advance(self) -> Iterator[TensorDict]:
        started, device = time.perf_counter(), self._agent.config.device
        batch = _with_blank_memory(self._agent, reseed(self.dataset).sample(self._batch_size))
        batch = batch if device == "cpu" else batch.to(device)
        self.sample_seconds = time.perf_counter() - started
        yield batch
        self.steps += 1
        self._agent.schedule(self.steps)

    def _summary(self) -> str:
        episodes = f"{len(self.returns):,} episodes of mean return {self.returns.mean():.7g}"
        return f"{len(self.dataset):,} steps in {episodes}"

    def save(self, folder: Path) -> None:
        save_state(self._state(), folder / _STATE)

    def _state(self) -> dict[str, Any]:
        return {"steps": self.steps, "dataset": self._summary()}

    def load(self, folder: Path) -> None:
        self._restore(load_state(folder / _STATE), folder)

    def _restore(self, state: dict[str, Any], folder: Path) -> None:
        if state["dataset"] != self._summary():
            held = f"It held {state['dataset']}, and now {self._summary()}"
            raise RunError(f"{self._agent.config.dataset} has changed since this run began. {held}.")
        self.steps = state["steps"]
        self._agent.schedule(self.steps)

    def close(self) -> None:
        self._agent.task.source_closed()


def _with_blank_memory(agent: Any, batch: TensorDict) -> TensorDict:
    """A dataset has no recorded memory, so each slice begins with an empty one."""
    if size := agent.trunk.state_size:
        batch.set("memory", torch.zeros((), device=batch.device).expand(*batch.shape, size))
    return batch


@dataclass(frozen=True, kw_only=True)
class FineTuningSettings(RecordedSettings):
    offline_steps: Changeable[Count | None] = None
    """After this many gradient steps the run also acts in the env, and further steps are the env's."""
    offline_ratio: Fraction = 0.5
    """From then on: the share of each batch that comes from the dataset."""
    warmup_steps: Count = 0
    """From then on: steps of random actions before learning goes on."""

    @property
    def _collects(self) -> bool:
        return self.offline_steps is not None


class FineTuning(Recorded):
    """Goes online after `offline_steps`, if that is set."""

    _online: "_Mixed | None" = None

    def advance(self) -> Iterator[TensorDict]:
        switch = self._agent.config.offline_steps
        if self._online is None and (switch is None or self.steps < switch):
            yield from super().advance()
            return
        online = self._online or self._go_online(self.steps)
        yield from online.advance()
        self.steps, self.finished, self.sample_seconds = online.steps, online.finished, online.sample_seconds
        self.reports = online.reports

    def _go_online(self, since: int) -> "_Mixed":
        self._online = _Mixed(self._agent, self.dataset, since, self._batch_size, **self._options)
        return self._online

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"online_since": None if self._online is None else self._online.since}

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self._online is not None:
            self._online.save(folder)

    def _restore(self, state: dict[str, Any], folder: Path) -> None:
        super()._restore(state, folder)
        if state["online_since"] is not None:
            if "offline_steps" in self._agent._changed:
                raise RunError(
                    f"offline_steps cannot change: the run went online at step {state['online_since']:,}."
                )
            with torch.random.fork_rng([]):  # A new buffer draws its seed, which this one did long ago.
                self._go_online(state["online_since"]).load(folder)

    def close(self) -> None:
        if self._online is not None:
            self._online.close()
        super().close()


class _Mixed(Buffered):
    def __init__(self, agent: Any, dataset: Dataset, since: int, batch_size: int, **options: Any) -> None:
        self._dataset, self.since = dataset, since
        super().__init__(agent, batch_size, **options)

    @property
    def steps(self) -> int:
        return self.since + super().steps

    def _updates_by(self, steps: int) -> int:
        return super()._updates_by(steps - self.since)

    def _store(self, rollout: TensorDict) -> None:
        super()._store(rollout.exclude("memory"))

    def _sample(self) -> TensorDict:
        # Never quite 0: the dataset stands in while no fresh episode can be drawn yet.
        share = max(self._config.offline_ratio, 1e-12)
        mix = Mix([self._buffer, reseed(self._dataset)], [1 - share, share])
        return _with_blank_memory(self._agent, mix.sample(self._batch_size))
