"""The one training loop. It never asks which algorithm it runs, and can stop and go on at any batch."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from tensordict import TensorDict

from ..capture.opting_in import is_ours
from ..config.schedules import Schedules
from ..data.rollouts import Rollouts
from ..errors import Diverged, NotFinite
from ..optim import distributed
from ..runs.metrics import finite_numbers
from .algorithm import Metrics, Source
from .best import Judge
from .callback import Callback
from .fast_path import FastPath, described, require_capturable
from .faults import fault_in_normalizers
from .progress import ProgressReport
from .state import RunState
from .stopping import Signals

_SECONDS_UNWATCHED = 0.02
"""How long the loop may go on without looking for a signal, or at the time of the next checkpoint."""
_MOST_UNREAD = 4096
"""Rollouts and gradient steps after which a GPU is asked for its metrics, if no row was due before."""


class Loop:
    """One call of `Trainer.run`. Callbacks get `trainer`, and `evaluate` gives an evaluation's metrics."""

    def __init__(
        self,
        trainer: object,
        state: RunState,
        schedules: Schedules,
        callbacks: Sequence[Callback],
        signals: Signals,
        evaluate: Callable[[], dict[str, float]],
    ) -> None:
        self._trainer, self._callbacks, self._signals, self._evaluate = trainer, callbacks, signals, evaluate
        self._state, self._schedules = state, schedules
        self._algorithm, self._config, self._tally = state.algorithm, state.config, state.tally
        self._leading, self._alone = distributed.rank() == 0, distributed.world_size() == 1
        self._judge = Judge(self._state, evaluate)
        self._judge.resume()
        hooks = (getattr(each.on_update, "__func__", None) for each in callbacks)
        self._watched = any(hook is not Callback.on_update for hook in hooks)
        self.fast_path = FastPath(self._algorithm, self._schedules.live, watched=self._watched)
        self._said: dict[str, str] = {}

    def run(self, source: Source, total: int, report: ProgressReport) -> None:
        """Trains up to `total` steps, with a checkpoint before and after."""
        algorithm, self._report = self._algorithm, report
        self._update = self.fast_path.capture(
            "update", lambda batch: algorithm.update(batch), phase=algorithm.phase, reuse=True
        )
        # A run that has moved to a CPU goes on without graphs.
        if self._config.compile and self._config.device != "cpu":
            require_capturable(self._state.name, algorithm)
        self._unread = source._defer() if isinstance(source, Rollouts) else None
        try:
            self._save(source)
            # While a source waits for its envs, the networks and the buffer are as the last batch left them.
            with self._signals.breakable(lambda: self._alone and getattr(source, "_collecting", False)):
                self._train(source, total)
            self._say_what_is_captured()
            report.show(self._tally.steps, self._tally.mean_return)
            self._save(source)
        except NotFinite as error:
            latest = self._state.folder.checkpoints.latest()
            kept = f" The last good checkpoint is {latest}." if latest else ""
            message = f"Stopped after step {self._tally.steps:,}: {str(error).rstrip('.')}.{kept}"
            raise NotFinite(message) from None

    def _train(self, source: Source, total: int) -> None:
        config, tally, report = self._config, self._tally, self._report
        saved_at, stopping = tally.seconds["train"], False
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
                self._say_what_is_captured()
            if report.due():
                report.show(tally.steps, tally.mean_return)
            tally.seconds["train"] += time.perf_counter() - started
            if evaluates:
                self._log(self._evaluation(source))
            elif not config.eval_every and tally.reached(config.target_return):
                self._stop_early("the last training episodes reached target_return")
                self._log({})
            elif logs:
                self._log({})
            due = tally.seconds["train"] - saved_at >= config.checkpoint_seconds
            wishes = distributed.all_gather((self._state.stopping or bool(self._signals.received), due))
            stopping, due = map(any, zip(*wishes, strict=True))
            if due:
                self._save(source)
                saved_at = tally.seconds["train"]

    def _advance_while_nothing_is_due(self, source: Source, since: int, total: int, until: float) -> None:
        """An off-policy step takes little longer than all the questions that the loop asks after it."""
        config, tally, state = self._config, self._tally, self._state
        intervals = filter(None, (config.log_every, config.eval_every))
        due = min(total, *((since // interval + 1) * interval for interval in intervals))
        while tally.steps < due and not (source.finished or state.stopping) and time.perf_counter() < until:
            self._advance(source)

    def _say_what_is_captured(self) -> None:
        """Once the update has run, and again if that changes."""
        if "update" in (summary := self.fast_path.summary()) and summary != self._said:
            self._said = summary
            self._report.say(described(summary))

    def _advance(self, source: Source) -> None:
        tally, counter, updating = self._tally, self._algorithm._update_counter, False
        if self._config.schedules:
            tally.add(self._schedules.move_to(tally.steps))
        if self.fast_path.has_foreign_code:
            self.fast_path.refresh()
        try:
            for batch in source.advance():
                started, updating = time.perf_counter(), True
                for metrics in self._update.steps(batch):
                    counter[0] += 1
                    for numbers in self._read(metrics, batch):
                        tally.add(numbers)
                        if self._watched:
                            self.tell("on_update", batch, numbers)
                tally.seconds["update"] += time.perf_counter() - started
                updating = False
        except Exception as error:
            self._blame_earlier_fault(error, updating=updating)
            raise
        tally.seconds["sample"] += getattr(source, "sample_seconds", 0.0)
        tally.steps = source.steps if self._alone else distributed.all_gather(source.steps)[0]
        if source.finished:
            tally.add_episodes(source.finished)
        for report in getattr(source, "reports", ()):
            tally.add(report)

    def _blame_earlier_fault(self, error: Exception, *, updating: bool) -> None:
        """Weights that are not finite first show as a bad action, or as any error of the env's."""
        try:
            snapshot = self._algorithm.snapshot()
            # A loss that is not finite has just spoiled the weights, so they say nothing of its cause.
            if updating and isinstance(error, Diverged):
                fault = fault_in_normalizers(snapshot.get("weights", {}), self._algorithm)
            elif updating and isinstance(error, NotFinite):
                return
            else:
                fault = self._state.fault(snapshot)
        except RuntimeError:  # A GPU that has failed answers nothing more.
            return
        if fault:
            raise NotFinite(fault) from error

    def _read(self, metrics: Metrics, batch: TensorDict) -> list[dict[str, float]]:
        """The numbers of a gradient step, or none if they can stay on a GPU for now."""
        if self._unread is None:
            return [finite_numbers(metrics, batch)]
        self._unread.add_metrics(metrics)
        return self._unread.fetch() if self._watched else []

    def _catch_up(self, source: Any) -> None:
        """The one place where the loop waits for a GPU that holds env and learner."""
        if self._unread is not None:
            for numbers in self._unread.fetch():
                self._tally.add(numbers)
            self._tally.add_episodes(source._catch_up())

    def _evaluation(self, source: Source) -> dict[str, float]:
        metrics: dict[str, float] = {}
        try:
            with self._signals.breakable(lambda: self._alone):
                metrics = self._evaluate()
            self._signals.defer()
            metrics = distributed.all_gather(metrics)[0]
            if metrics and (reason := self._judge.judge(metrics)):
                self._stop_early(reason)
        except Exception as error:
            # The training up to here is sound, unless saving finds otherwise.
            if self._alone and not isinstance(error, OSError):
                self._save(source)
            raise
        return metrics

    def _stop_early(self, reason: str) -> None:
        self._report.say(f"Stopping at step {self._tally.steps:,}: {reason}.")
        self._state.stopping = True

    def _log(self, extra: dict[str, float]) -> None:
        row = self._counters() | self._tally.drain() | extra
        if self._leading:
            self._state.folder.metrics.add(row)
        self.tell("on_log", row)

    def tell(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            method = getattr(callback, hook)
            method(self._trainer, *arguments)
            if not is_ours(method):
                self.fast_path.refresh()

    def _counters(self) -> dict[str, Any]:
        return self._tally.counters() | {"updates": self._algorithm.updates}

    def _save(self, source: Source) -> None:
        self._catch_up(source)
        tally = self._tally
        if "update" in (parts := self.fast_path.summary()):
            tally.capture = parts
        if checkpoint := self._state.save(source):
            self.tell("on_checkpoint", checkpoint)
        if self._leading:
            summary = {"algorithm": self._state.name, **self._counters(), "mean_return": tally.mean_return}
            capture = {"captured": tally.capture.get("update") == "captured", "capture": tally.capture}
            self._state.folder.write_summary(summary | self._judge.summary() | capture)


def _crossed(before: int, after: int, interval: int) -> bool:
    return interval > 0 and before // interval != after // interval
