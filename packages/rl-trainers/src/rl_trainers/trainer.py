"""The one training loop. It never asks which algorithm it runs, and can stop and go on at any batch."""

import os
import shlex
import statistics
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from . import registry, settings
from .algorithm import Source
from .config import Config
from .errors import Interrupted, NotFinite, RunError
from .metrics import Averages, finite_numbers
from .progress import ProgressReport
from .randomness import Randomness
from .run_folder import RunFolder
from .state_file import load_state, save_state
from .stopping import deferred_signals

RECENT_EPISODES = 20
_STATE = "trainer.safetensors"


class Trainer:
    """One run. Get it from `Trainer.create` or `Trainer.load`."""

    _folder: RunFolder

    def __init__(self, name: str, config: Config) -> None:
        self.name, self.config = name, config
        self.steps, self.episodes, self.train_seconds = 0, 0, 0.0
        self._rows = 0
        self._recent: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._averages = Averages()
        self._randomness = Randomness(config.seed, config.device)
        with self._own_torch():
            self.algorithm = registry.find(name)(config)

    @classmethod
    def create(
        cls,
        algorithm: str,
        *,
        out: str | os.PathLike | None = None,
        config: str | os.PathLike | None = None,
        **overrides: Any,
    ) -> "Trainer":
        """A new run in the folder `out`. `overrides` beat the YAML file `config`, which beats the preset."""
        config_type = registry.find(algorithm).Config
        resolved = settings.resolve(algorithm, config_type, Path(config) if config else None, overrides)
        trainer = cls(algorithm, resolved)
        title = "-".join(filter(None, [algorithm, getattr(resolved, "env", None)]))
        text = settings.to_yaml(algorithm, resolved)
        trainer._folder = RunFolder.create(Path(out) if out else None, title, text)
        return trainer

    @classmethod
    def load(
        cls, run: str | os.PathLike, *, steps: int | None = None, device: str | None = None
    ) -> "Trainer":
        """The run in the folder `run` at its last checkpoint, optionally with a new total or device."""
        folder = RunFolder.open(Path(run))
        saved = settings.read_settings(folder.config)
        name = str(saved.pop("algorithm", None))
        changes = {
            key: value for key, value in {"steps": steps, "device": device}.items() if value is not None
        }
        origins = dict.fromkeys(saved.keys() - changes.keys(), f" in {folder.config}")
        trainer = cls(name, settings.validate(name, registry.find(name).Config, saved | changes, origins))
        trainer._folder = folder
        trainer._restore()
        return trainer

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def mean_return(self) -> float | None:
        """Of the last 20 training episodes, exploration included."""
        return statistics.fmean(self._recent) if self._recent else None

    def policy(self) -> torch.nn.Module:
        """A snapshot of the learned policy, without exploration: TensorDict in, TensorDict out."""
        return self.algorithm.policy()

    def evaluate(self, episodes: int | None = None, *, seed: int | None = None) -> list[float]:
        """Returns of whole episodes played without exploration. Training is not affected."""
        episodes = self.config.eval_episodes if episodes is None else episodes
        # By default a seed that no training run has.
        seed = self.config.seed + 2**32 if seed is None else seed
        with _threads(self.config.threads), Randomness(seed, self.config.device).active():
            return self.algorithm.evaluate(episodes, seed)

    def run(self, until: int | None = None, *, quiet: bool = False) -> "Trainer":
        """Trains up to `until` steps, by default the config's, and saves a checkpoint."""
        total = self.config.steps if until is None else until
        with self._folder.locked(), self._own_torch(), closing(self.algorithm.source()) as source:
            # Whatever is on disk is the truth: an error may have left this object ahead of it, or another
            # process behind it.
            if checkpoint := self._restore():
                source.load(checkpoint)
            self._folder.write_config(settings.to_yaml(self.name, self.config))
            self._folder.keep_metrics(self._rows)
            with deferred_signals() as signals, ProgressReport(self.steps, total, quiet=quiet) as report:
                self._loop(source, total, signals, report)
        if signals:
            message = f"Saved a checkpoint at step {self.steps:,}. To go on: rl resume {self._quoted_path}"
            raise Interrupted(message, signals[0])
        return self

    def _loop(self, source: Source, total: int, signals: list[int], report: ProgressReport) -> None:
        self._save(source)
        saved_at = self.train_seconds
        while self.steps < total and not signals:
            before, started = self.steps, time.perf_counter()
            self._advance(source)
            if report.due():
                report.show(self.steps, self.mean_return)
            self.train_seconds += time.perf_counter() - started
            evaluating = _crossed(before, self.steps, self.config.eval_every)
            if evaluating:
                self._averages.add({"eval_return": statistics.fmean(self.evaluate())})
            if evaluating or self.steps >= total or _crossed(before, self.steps, self.config.log_every):
                self._log()
            if self.train_seconds - saved_at >= self.config.checkpoint_seconds:
                self._save(source)
                saved_at = self.train_seconds
        report.show(self.steps, self.mean_return)
        self._save(source)

    def _advance(self, source: Source) -> None:
        try:
            for batch in source.advance():
                for metrics in self.algorithm.update(batch):
                    self.algorithm.updates += 1
                    self._averages.add(finite_numbers(metrics, batch))
        except NotFinite as error:
            kept = f"The last good checkpoint is {self._folder.latest_checkpoint()}."
            raise NotFinite(f"Stopped after step {self.steps:,}: {error}. {kept}") from None
        self.steps = source.steps
        self.episodes += len(source.finished)
        for episode_return, length in source.finished:
            self._recent.append(episode_return)
            self._averages.add({"return": episode_return, "length": length})

    def _log(self) -> None:
        self._folder.add_metrics(self._counters() | self._averages.drain())
        self._rows += 1

    def _counters(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "train_seconds": round(self.train_seconds, 3),
            "episodes": self.episodes,
            "updates": self.algorithm.updates,
        }

    def _save(self, source: Source) -> None:
        latest = self._folder.latest_checkpoint()
        if latest is None or int(latest.name) != self.steps:
            with self._folder.new_checkpoint(self.steps) as checkpoint:
                state = {
                    "counters": self._counters(),
                    "rows": self._rows,
                    "recent": list(self._recent),
                    "averages": self._averages.state_dict(),
                    "randomness": self._randomness.state_dict(),
                    "algorithm": self.algorithm.snapshot(),
                }
                save_state(state, checkpoint / _STATE)
                source.save(checkpoint)
        self._folder.write_summary(
            {"algorithm": self.name, **self._counters(), "mean_return": self.mean_return}
        )

    def _restore(self) -> Path | None:
        checkpoint = self._folder.latest_checkpoint()
        if checkpoint is None:
            return None
        state = load_state(checkpoint / _STATE)
        try:
            self.algorithm.restore(state["algorithm"])
        except (RuntimeError, KeyError) as error:
            raise RunError(
                f"{checkpoint} does not fit {self._folder.config}. Was that edited? {error}"
            ) from None
        counters = state["counters"]
        self.steps, self.episodes = counters["steps"], counters["episodes"]
        self.train_seconds, self._rows = counters["train_seconds"], state["rows"]
        self._recent = deque(state["recent"], maxlen=RECENT_EPISODES)
        self._averages.load_state_dict(state["averages"])
        self._randomness.load_state_dict(state["randomness"])
        return checkpoint

    @property
    def _quoted_path(self) -> str:
        return shlex.quote(str(self.path))

    @contextmanager
    def _own_torch(self) -> Iterator[None]:
        with _threads(self.config.threads), self._randomness.active():
            yield


@contextmanager
def _threads(count: int) -> Iterator[None]:
    earlier = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(earlier)


def _crossed(before: int, after: int, interval: int) -> bool:
    return interval > 0 and before // interval != after // interval


def train(algorithm: str, *, quiet: bool = False, **arguments: Any) -> Trainer:
    """`rl train`: creates a run from the arguments of `Trainer.create` and trains it to the end."""
    return Trainer.create(algorithm, **arguments).run(quiet=quiet)
