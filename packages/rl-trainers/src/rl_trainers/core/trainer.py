"""The one training loop. It never asks which algorithm it runs, and can stop and go on at any batch."""

import os
import shlex
import statistics
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict

from ..capture.opting_in import is_ours
from ..config import registry, settings
from ..config.base import Config
from ..config.schedules import Schedules
from ..data.rollouts import Rollouts
from ..errors import Interrupted, NotFinite, RunError
from ..optim import distributed
from ..optim.precision import use_bfloat16
from ..runs.checkpoints import STATE, own_part
from ..runs.metrics import Tally, finite_numbers
from ..runs.run_folder import RunFolder
from ..runs.state_file import load_state, save_state
from .algorithm import Algorithm, Metrics, Source
from .callback import Callback
from .fast_path import FastPath, described, require_capturable
from .progress import ProgressReport
from .randomness import Randomness
from .stopping import deferred_signals
from .threads import limited_threads

_SECONDS_UNWATCHED = 0.02
"""How long the loop may go on without looking for a signal, or at the time of the next checkpoint."""
_MOST_UNREAD = 4096
"""Rollouts and gradient steps after which a GPU is asked for its metrics, if no row was due before."""


class Trainer:
    """One run, which can be trained, evaluated and resumed. Get it from `Trainer.create` or `Trainer.load`.

    `name` is the algorithm's name, `config` holds the settings, and `algorithm` has the networks.
    """

    _folder: RunFolder

    def __init__(self, name: str, config: Config) -> None:
        self.name, self.config = name, config
        self._tally = Tally()
        self._leading, self._alone = distributed.rank() == 0, distributed.world_size() == 1
        self._callbacks: list[Callback] = []
        self._stopping = self._created = False
        self._continues: Path | None = None
        """The checkpoint that the algorithm was loaded from or saved to, unless it has trained since."""
        self._randomness = Randomness(config.seed, config.device)
        self._schedules = Schedules(name, config)
        with self._own_torch(), self._schedules.building() as built:
            self.algorithm: Algorithm = registry.find(name)(self._schedules.config)
            built.append(self.algorithm)
        if config.precision == "bfloat16":
            use_bfloat16(self.algorithm)
        if not self._leading:
            # All ranks start from the same weights, and then each has its own random numbers.
            self._randomness = Randomness(self.algorithm.data_seed, config.device)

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
        if resolved.compile:
            require_capturable(algorithm, trainer.algorithm)
        title = "-".join(filter(None, [algorithm, getattr(resolved, "env", None)]))
        text = settings.to_yaml(algorithm, resolved)
        path = RunFolder.create(Path(out) if out else None, title, text).path if trainer._leading else Path()
        trainer._folder, trainer._created = RunFolder(distributed.all_gather(path)[0]), True
        return trainer

    @classmethod
    def load(
        cls,
        run: str | os.PathLike,
        *,
        steps: int | None = None,
        device: str | None = None,
        checkpoint: int | str | None = None,
        **objects: Any,
    ) -> "Trainer":
        """The run in the folder `run`, optionally with a new total or device.

        `checkpoint` is a saved step or "best", to evaluate or export. Training always goes on from the last.
        `objects` are the settings that were Python objects, such as a loaded `model`, which no file holds.
        """
        folder = RunFolder.open(Path(run))
        name, saved = settings.read_saved(folder.config)
        if fixed := [key for key in objects if "object:" not in str(saved.get(key))]:
            raise RunError(f"{fixed[0]} was no Python object in {run}, so it cannot be given again.")
        given = {"steps": steps, "device": device, **objects}
        changes = {key: value for key, value in given.items() if value is not None}
        origins = dict.fromkeys(saved.keys() - changes.keys(), f" in {folder.config}")
        trainer = cls(name, settings.validate(name, registry.find(name).Config, saved | changes, origins))
        trainer._folder = folder
        if checkpoint is not None:
            trainer._restore(folder.checkpoints.state_file(checkpoint))
        elif latest := folder.checkpoints.latest():
            trainer._restore(latest / STATE)
            trainer._continues = latest
        return trainer

    @property
    def path(self) -> Path:
        """The run folder."""
        return self._folder.path

    @property
    def steps(self) -> int:
        """The steps taken so far, in the unit of the setting `steps`."""
        return self._tally.steps

    @property
    def train_seconds(self) -> float:
        """Wall time of the loop, less evaluation and checkpoints."""
        return self._tally.seconds["train"]

    @property
    def mean_return(self) -> float | None:
        """Of the last 20 training episodes, exploration included."""
        return self._tally.mean_return

    def policy(self) -> torch.nn.Module:
        """A snapshot of the learned policy, without exploration: TensorDict in, TensorDict out."""
        return self.algorithm.policy()

    def evaluate(self, episodes: int | None = None, *, seed: int | None = None) -> list[float]:
        """Returns of whole episodes played without exploration. Training is not affected."""
        episodes = self.config.eval_episodes if episodes is None else episodes
        # By default a seed that no training run has.
        seed = self.config.seed + 2**32 if seed is None else seed
        with limited_threads(self.config.threads), Randomness(seed, self.config.device).active():
            return self.algorithm.evaluate(episodes, seed)

    def stop(self) -> None:
        """Makes `run` save a checkpoint and return, once the present batch is done."""
        self._stopping = True

    def run(
        self, until: int | None = None, *, quiet: bool = False, callbacks: Iterable[Callback] = ()
    ) -> "Trainer":
        """Trains up to `until` steps, by default the config's, and saves a checkpoint."""
        total = self.config.steps if until is None else until
        self._stopping = False
        with ExitStack() as stack:
            if self._leading:
                stack.enter_context(self._folder.locked())
                stack.enter_context(self._discarding_false_start())
                self._callbacks = [*registry.callbacks_for(self.config), *callbacks]
            stack.enter_context(self._own_torch())
            self._watched = any(
                getattr(each.on_update, "__func__", None) is not Callback.on_update
                for each in self._callbacks
            )
            self._fast_path = FastPath(self.algorithm, self._schedules.live, watched=self._watched)
            self.algorithm._fast_path = self._fast_path
            stack.callback(setattr, self.algorithm, "_fast_path", None)
            with self._schedules.building() as built:
                if getattr(self.config, "workers", 0):
                    self._schedules.require_absent_from(self.algorithm.behaviour)
                source = self._resumed_source(stack)
                built += self.algorithm, source
            self._choose_update(source)
            signals = stack.enter_context(deferred_signals())
            report = stack.enter_context(ProgressReport(self.steps, total, quiet=quiet or not self._leading))
            stack.callback(self._tell, "on_end")
            self._tell("on_start")
            self._loop(source, total, signals, report)
            self._continues = self._folder.checkpoints.latest()
            if self._leading:
                self.algorithm.publish(self.path)
        if signals:
            resume = f"rl resume {shlex.quote(str(self.path))}"
            raise Interrupted(f"Saved a checkpoint at step {self.steps:,}. To go on: {resume}", signals[0])
        return self

    def _choose_update(self, source: Source) -> None:
        algorithm = self.algorithm
        self._update = self._fast_path.capture(
            "update", lambda batch: algorithm.update(batch), phase=algorithm.phase, reuse=True
        )
        self._said: dict[str, str] = {}
        # A run that has moved to a CPU goes on without graphs.
        if self.config.compile and self.config.device != "cpu":
            require_capturable(self.name, self.algorithm)
        self._unread = source._defer() if isinstance(source, Rollouts) else None

    def _loop(self, source: Source, total: int, signals: list[int], report: ProgressReport) -> None:
        config, tally = self.config, self._tally
        self._save(source)
        saved_at, stopping = self.train_seconds, False
        while tally.steps < total and not stopping:
            before, started = tally.steps, time.perf_counter()
            self._advance(source)
            if self._unread is None and self._alone:
                self._advance_while_nothing_is_due(source, before, total, started + _SECONDS_UNWATCHED)
            evaluates = _crossed(before, tally.steps, config.eval_every)
            logs = tally.steps >= total or _crossed(before, tally.steps, config.log_every)
            if evaluates or logs or len(self._unread or ()) >= _MOST_UNREAD:
                self._catch_up(source)
            if logs or report.due():
                self._say_what_is_captured(report)
            if report.due():
                report.show(tally.steps, self.mean_return)
            tally.seconds["train"] += time.perf_counter() - started
            if evaluates:
                self._log(self._evaluation())
            elif not config.eval_every and tally.reached(config.target_return):
                self.stop()
                self._log({})
            elif logs:
                self._log({})
            due = self.train_seconds - saved_at >= config.checkpoint_seconds
            wishes = distributed.all_gather((self._stopping or bool(signals), due))
            stopping, due = map(any, zip(*wishes, strict=True))
            if due:
                self._save(source)
                saved_at = self.train_seconds
        self._say_what_is_captured(report)
        report.show(tally.steps, self.mean_return)
        self._save(source)

    def _advance_while_nothing_is_due(self, source: Source, since: int, total: int, until: float) -> None:
        """An off-policy step takes little longer than all the questions that the loop asks after it."""
        config, tally = self.config, self._tally
        intervals = filter(None, (config.log_every, config.eval_every))
        due = min(total, *((since // interval + 1) * interval for interval in intervals))
        while tally.steps < due and not (source.finished or self._stopping) and time.perf_counter() < until:
            self._advance(source)

    def _say_what_is_captured(self, report: ProgressReport) -> None:
        """Once the update has run, and again if that changes."""
        if "update" in (summary := self._fast_path.summary()) and summary != self._said:
            self._said = summary
            report.say(described(summary))

    def _advance(self, source: Source) -> None:
        tally, counter = self._tally, self.algorithm._update_counter
        if self.config.schedules:
            tally.add(self._schedules.move_to(tally.steps))
        if self._fast_path.has_foreign_code:
            self._fast_path.refresh()
        try:
            for batch in source.advance():
                started = time.perf_counter()
                for metrics in self._update.steps(batch):
                    counter[0] += 1
                    for numbers in self._read(metrics, batch):
                        tally.add(numbers)
                        if self._watched:
                            self._tell("on_update", batch, numbers)
                tally.seconds["update"] += time.perf_counter() - started
        except NotFinite as error:
            raise self._stopped_by(error) from None
        tally.seconds["sample"] += getattr(source, "sample_seconds", 0.0)
        tally.steps = source.steps if self._alone else distributed.all_gather(source.steps)[0]
        if source.finished:
            tally.add_episodes(source.finished)
        for report in getattr(source, "reports", ()):
            tally.add(report)

    def _read(self, metrics: Metrics, batch: TensorDict) -> list[dict[str, float]]:
        """The numbers of a gradient step, or none if they can stay on a GPU for now."""
        if self._unread is None:
            return [finite_numbers(metrics, batch)]
        self._unread.add_metrics(metrics)
        return self._unread.fetch() if self._watched else []

    def _catch_up(self, source: Any) -> None:
        """The one place where the loop waits for a GPU that holds env and learner."""
        if self._unread is not None:
            try:
                for numbers in self._unread.fetch():
                    self._tally.add(numbers)
                self._tally.add_episodes(source._catch_up())
            except NotFinite as error:
                raise self._stopped_by(error) from None

    def _stopped_by(self, error: NotFinite) -> NotFinite:
        kept = f"The last good checkpoint is {self._folder.checkpoints.latest()}."
        return NotFinite(f"Stopped after step {self.steps:,}: {error}. {kept}")

    def _evaluation(self) -> dict[str, float]:
        score, tally, target = statistics.fmean(self.evaluate()), self._tally, self.config.target_return
        score = distributed.all_gather(score)[0]
        if tally.best_return is None or score >= tally.best_return:
            tally.best_return = score
            state = self._state()
            if self._leading:
                self._folder.checkpoints.save_best(state)
        if target is not None and score >= target:
            self.stop()
        return {"eval_return": score}

    def _log(self, extra: dict[str, float]) -> None:
        row = self._counters() | self._tally.drain() | extra
        if self._leading:
            self._folder.add_metrics(row)
        self._tell("on_log", row)

    def _tell(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            method = getattr(callback, hook)
            method(self, *arguments)
            if not is_ours(method):
                self._fast_path.refresh()

    def _counters(self) -> dict[str, Any]:
        return self._tally.counters() | {"updates": self.algorithm.updates}

    def _state(self) -> dict[str, Any]:
        return {
            "tally": self._tally.state_dict(),
            "randomness": self._randomness.state_dict(),
            "algorithm": self.algorithm.snapshot(),
        }

    def _save(self, source: Source) -> None:
        self._catch_up(source)
        if "update" in (parts := self._fast_path.summary()):
            self._tally.capture = parts
        checkpoints = self._folder.checkpoints
        whole = checkpoints.path / str(self.steps)
        if not distributed.all_gather(whole.exists())[0]:
            with checkpoints.new(self.steps, self.config.keep_checkpoints) as folder:
                state = self._state()
                if not self._leading:
                    # Weights and moments are those of rank 0. Running statistics may differ.
                    state["algorithm"] = dict(self.algorithm.named_buffers())
                save_state(state, folder / STATE)
                source.save(folder)
            self._tell("on_checkpoint", whole)
        if self._leading:
            returns = {"mean_return": self.mean_return, "best_eval_return": self._tally.best_return}
            parts = self._tally.capture
            capture = {"captured": parts.get("update") == "captured", "capture": parts}
            self._folder.write_summary({"algorithm": self.name, **self._counters(), **returns, **capture})

    def _resumed_source(self, stack: ExitStack) -> Source:
        """Goes back to the last checkpoint: an error may have left this object ahead, or another run behind.

        An algorithm that comes from that checkpoint stays as it is, so that a user's edits to it last.
        """
        checkpoint, continues, self._continues = self._folder.checkpoints.latest(), self._continues, None
        stays = checkpoint is not None and checkpoint == continues
        # Before the first update, opening a source may fit normalisers, which has been done already.
        buffers = {name: each.clone() for name, each in self.algorithm.named_buffers() if stays}
        source = stack.enter_context(closing(self.algorithm.source()))
        if checkpoint:
            self._restore(checkpoint / STATE, algorithm=not stays)
            own = own_part(checkpoint)
            if not own.exists():
                raise RunError(f"{self.path} was trained by fewer than {distributed.world_size()} processes.")
            if not self._leading:
                state = load_state(own / STATE)
                self._randomness.load_state_dict(state["randomness"])
                buffers = state["algorithm"]
            for name, buffer in self.algorithm.named_buffers():
                if name in buffers:
                    buffer.copy_(buffers[name])
            source.load(own)
        if self._leading:
            self._folder.write_config(settings.to_yaml(self.name, self.config))
            self._folder.keep_metrics(self._tally.rows)
        return source

    def _restore(self, file: Path, *, algorithm: bool = True) -> None:
        state = load_state(file)
        try:
            if algorithm:
                self.algorithm.restore(state["algorithm"])
        except (RuntimeError, KeyError) as error:
            raise RunError(f"{file} does not fit {self._folder.config}. Was that edited? {error}") from None
        self._tally.load_state_dict(state["tally"])
        self._randomness.load_state_dict(state["randomness"])

    @contextmanager
    def _discarding_false_start(self) -> Iterator[None]:
        """A new run that cannot take its first step leaves its name free for the corrected command."""
        created, self._created = self._created, False
        try:
            yield
        except Exception as error:
            if created and not self.steps and not isinstance(error, NotFinite):
                self._folder.discard_if_untrained()
            raise

    @contextmanager
    def _own_torch(self) -> Iterator[None]:
        with limited_threads(self.config.threads), self._randomness.active():
            yield


def _crossed(before: int, after: int, interval: int) -> bool:
    return interval > 0 and before // interval != after // interval


def train(
    algorithm: str, *, quiet: bool = False, callbacks: Iterable[Callback] = (), **arguments: Any
) -> Trainer:
    """Trains `algorithm` in a new run folder, as `rl train` does. Returns the `Trainer`.

    Args:
        algorithm: A name from `rl list`, or `module:Class` for one of your own.
        quiet: Hides the progress line.
        callbacks: Instances of `Callback`, to be called during training.
        **arguments: The algorithm's settings, and `out` and `config` as for `Trainer.create`.
    """
    with distributed.process_group():
        return Trainer.create(algorithm, **arguments).run(quiet=quiet, callbacks=callbacks)
