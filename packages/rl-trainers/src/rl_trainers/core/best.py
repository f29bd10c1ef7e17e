"""Judges the evaluations during training: which checkpoint is the best, and when to stop early."""

import copy
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

from ..config import comparing
from ..config.base import Config
from ..errors import Damaged, RunError, unknown
from ..optim import distributed
from .loading import read_state
from .state import RunState

_ALWAYS = {"return": "eval_return", "length": "eval_length"}
_NEED_EVALUATIONS = ("best_by", "best_mode", "target_score", "patience")


def score_column(config: Config) -> str:
    """The column of metrics.csv that `best_by` stands for. It may be given as one."""
    name = config.best_by.removeprefix("episode/").removeprefix("eval/")
    return name if name in _ALWAYS.values() else _ALWAYS.get(name, f"eval/{name}")


def require_sound_criteria(config: Config) -> None:
    for name in _NEED_EVALUATIONS:
        if getattr(config, name) != getattr(Config, name) and not config.eval_every:
            raise RunError(f"{name} judges evaluations during training, so it needs eval_every.")
    if config.min_delta and config.patience is None:
        raise RunError("min_delta says what counts as better for patience, so it needs patience.")
    if (tracked := getattr(config, "track", None)) is not None:
        names = [*_ALWAYS, "is_success", *tracked]
        if score_column(config) not in [*_ALWAYS.values(), *(f"eval/{name}" for name in names)]:
            raise unknown("measure in best_by:", config.best_by, names, "Add it to track.")


class Judge:
    """`evaluate` gives the metrics of the present weights, always on the same episodes."""

    def __init__(self, state: RunState, evaluate: Callable[[], dict[str, float]]) -> None:
        self._state, self._evaluate, self._config = state, evaluate, state.config
        self._column, self._sign = score_column(state.config), 1 if state.config.best_mode == "max" else -1
        self._best: dict[str, float] = {}
        """The evaluation of the best checkpoint, with its `steps`."""

    def summary(self) -> dict[str, Any]:
        names = {"best_eval_return": "eval_return", "best_score": self._column, "best_steps": "steps"}
        return {name: self._best.get(column) for name, column in names.items()}

    def resume(self) -> None:
        """Reads the best checkpoint's score. One from another env, or by another measure, is taken anew."""
        if not (file := self._state.folder.checkpoints.best).exists():
            return
        try:
            saved = read_state(file, self._config)
        except Damaged as error:
            logging.getLogger(__name__).warning(f"{error} The next evaluation will replace it.")
            saved = None
        if any(distributed.all_gather(saved is None or self._state.fault(saved["algorithm"]))):
            return
        earlier = comparing.earlier_settings(saved, file)
        if earlier is not None and not comparing.needs_new_scores(earlier, self._config):
            self._best = saved["evaluation"]
            return
        algorithm = self._state.algorithm
        present = copy.deepcopy(algorithm.snapshot())
        try:
            algorithm.restore(saved["algorithm"])
        except (RuntimeError, KeyError):
            return  # It is of other networks, so the next evaluation replaces it.
        else:
            metrics = distributed.all_gather(self._evaluate())[0]
            if math.isfinite(self._score(metrics)):
                settings = comparing.recorded(self._state.name, self._config)
                self._keep(saved | {"settings": settings, "algorithm": algorithm.snapshot()}, metrics)
        finally:
            algorithm.restore(present)

    def judge(self, metrics: Mapping[str, float]) -> str | None:
        """Keeps the present weights if they are the best. Gives the reason to stop, if there is one."""
        config, tally, score = self._config, self._state.tally, self._score(metrics)
        if math.isfinite(score) and not (self._best and score < self._score(self._best)):
            self._keep(self._state.as_saved(), metrics)
        tally.stale += 1
        if math.isfinite(score) and (tally.record is None or score > tally.record + config.min_delta):
            tally.record, tally.stale = score, 0
        if config.target_return is not None and config.target_return <= metrics["eval_return"] < math.inf:
            return f"the evaluation's return of {metrics['eval_return']:,.4g} reached target_return"
        if config.target_score is not None and self._sign * config.target_score <= score < math.inf:
            return f"the evaluation's {config.best_by} of {self._sign * score:,.4g} reached target_score"
        if config.patience is not None and tally.stale >= config.patience:
            tally.stale = 0  # A run that is resumed has as many again.
            return f"{config.patience} evaluations in a row gave no better {config.best_by}"
        return None

    def _score(self, metrics: Mapping[str, float]) -> float:
        """Higher is better."""
        if self._column not in metrics:
            found = ", ".join(metrics)
            raise RunError(f"best_by is {self._config.best_by}, but no episode gave that. They gave {found}.")
        return self._sign * metrics[self._column]

    def _keep(self, saved: dict[str, Any], metrics: Mapping[str, float]) -> None:
        self._best = {**metrics, "steps": saved["tally"]["steps"]}
        self._state.folder.checkpoints.save_best(saved | {"evaluation": self._best})
