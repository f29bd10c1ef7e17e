"""A search with Optuna. This process asks and tells; a worker only trains one run up to one rung.

The study lives in memory, and is built again from the trials in `sweep.json`.
"""

import dataclasses
import itertools
import json
import statistics
from collections.abc import Mapping
from typing import Any

import optuna
from optuna.trial import TrialState

from ..config.settings import to_yaml
from ..errors import RunError
from ..reporting.curves import as_text
from ..runs.folders import replace
from . import results
from .folder import resolved
from .job import Job
from .space import Space
from .sweep import Sweep

TRIALS = 30
_RANDOM_TRIALS = 8
_TRIALS_BEFORE_PRUNING = 4
_MOST_FAILURES_AT_START = 5
_SHOWN = 5
_STATES = {"done": TrialState.COMPLETE, "pruned": TrialState.PRUNED}
Trial = dict[str, Any]
"""Its `number`, Optuna's `parameters`, its `status`, its `scores` at the rungs so far, and its `runs`."""


class Search(Sweep):
    def run(self) -> str:
        self._space, self._algorithm = Space(self.plan), self.plan.algorithms[0]
        self._seeds = self.plan.axes.get("seed", [0])
        with self._opened([(self._algorithm, self._space.settings({}))]):
            self._trials = self._saved_trials()
            self._search()
            done = [trial for trial in self._trials if trial["status"] == "done"]
            if not done:
                raise RunError(f"No trial has ended well. The logs are in {self.path / 'logs'}.")
            done.sort(key=lambda trial: trial["scores"][-1] * (1 if self.options.minimize else -1))
            self._write_config(done[0])
            return "\n\n".join([self._ranking(done), *self._confirmation(done[0])])

    def _saved_trials(self) -> list[Trial]:
        options, space = self.options, self._space
        asked: dict[str, Any] = {
            "algorithm": self._algorithm,
            "settings": space.settings({}),
            "seeds": self._seeds,
        }
        asked |= {"ranges": space.ranges, "metric": options.metric, "minimize": options.minimize}
        asked = json.loads(json.dumps(asked | {"rungs": options.rungs}, default=str))
        saved = self.folder.search
        if saved is None and self.folder.jobs:
            raise RunError(f"{self.path} holds a grid. Choose another --out for a search.")
        if saved is None or not any(trial["scores"] for trial in saved["trials"]):
            self.folder.forget_untrained(keep=())
            self.folder.search = saved = asked | {"trials": []}
        if changed := [name for name in asked if asked[name] != saved[name]]:
            raise RunError(
                f"{self.path} holds a search with other {changed[0]}: {as_text(saved[changed[0]]):.300}. "
                "Scores could not be compared, so choose another --out."
            )
        return saved["trials"]

    def _study(self) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        # The same seed would propose the trials again that an earlier command has done.
        seed = hash((*map(int, self._seeds), len(self._trials))) % 2**32
        study = optuna.create_study(
            direction="minimize" if self.options.minimize else "maximize",
            sampler=optuna.samplers.TPESampler(
                n_startup_trials=_RANDOM_TRIALS, constant_liar=True, seed=seed
            ),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_TRIALS_BEFORE_PRUNING),
        )
        study.add_trials(
            optuna.trial.create_trial(
                state=_STATES[trial["status"]],
                value=trial["scores"][-1],
                params=trial["parameters"],
                distributions=self._space.distributions,
                intermediate_values=dict(enumerate(trial["scores"])),
            )
            for trial in self._trials
            if trial["status"] in _STATES
        )
        return study

    def _search(self) -> None:
        study, wanted = self._study(), self.options.trials or TRIALS
        waiting = [trial for trial in self._trials if trial["status"] == "unfinished"]
        # Each trial under way, with Optuna's side of it and the runs that have yet to reach its next rung.
        under_way: dict[int, tuple[Trial, Any, set[str]]] = {}
        self._progress.say(f"A search of {wanted} trials in {self.path}")
        while under_way or waiting or len(self._trials) < wanted:
            while self._open_jobs < self._pool.size and (waiting or len(self._trials) < wanted):
                trial, asked = self._ask(study, waiting.pop(0) if waiting else None)
                under_way[trial["number"]] = trial, asked, self._climb(trial)
            over = sum(trial["status"] != "unfinished" for trial in self._trials)
            ended = {job.name for job in self._ended(f"{over} of {wanted} trials have ended")}
            for number, (trial, asked, pending) in list(under_way.items()):
                pending -= ended
                if not pending:
                    self._judge(study, trial, asked)
                    if trial["status"] == "unfinished":
                        pending |= self._climb(trial)
                    else:
                        del under_way[number]

    def _ask(self, study: optuna.Study, trial: Trial | None) -> tuple[Trial, Any]:
        if trial:
            study.enqueue_trial(trial["parameters"])
        asked = study.ask(self._space.distributions)
        if trial is None:
            trial = {"number": len(self._trials), "parameters": asked.params, "status": "unfinished"}
            settings = self._space.settings(self._space.values(asked.params))
            names = [f"trial-{trial['number']}-seed={seed}" for seed in self._seeds]
            jobs = [
                self.folder.new_job(self._algorithm, settings | {"seed": seed}, name)
                for seed, name in zip(self._seeds, names, strict=True)
            ]
            self._trials.append(trial := trial | {"scores": [], "runs": [job.name for job in jobs]})
        for rung, score in enumerate(trial["scores"]):
            asked.report(score, rung)
        return trial, asked

    def _next_rung(self, trial: Trial) -> list[Job]:
        rung, jobs = len(trial["scores"]) + 1, [self.folder.jobs[name] for name in trial["runs"]]
        return [dataclasses.replace(job, until=job.total * rung // self.options.rungs) for job in jobs]

    def _climb(self, trial: Trial) -> set[str]:
        self._submit(self._next_rung(trial))
        return set(trial["runs"])

    def _judge(self, study: optuna.Study, trial: Trial, asked: Any) -> None:
        jobs = self._next_rung(trial)
        scores = [score for job in jobs if (score := results.score(job)) is not None]
        if len(scores) < len(jobs):
            trial["status"] = "failed"
            study.tell(asked, state=TrialState.FAIL)
            worst = next(job for job in jobs if results.score(job) is None)
            outcome = f"failed. It has no {worst.metric}." if worst.done else self._outcome(worst)
        else:
            trial["scores"].append(score := statistics.fmean(scores))
            asked.report(score, len(trial["scores"]) - 1)
            outcome = f"{self.options.metric} {results.number(score)}"
            if len(trial["scores"]) == self.options.rungs:
                trial["status"] = "done"
                study.tell(asked, score)
            elif asked.should_prune():
                trial["status"], outcome = "pruned", f"{outcome}, pruned at step {jobs[0].until:,}"
                study.tell(asked, state=TrialState.PRUNED)
        self.folder.save()
        if trial["status"] != "unfinished":
            self._progress.say(f"Trial {trial['number']} ({self._described(trial)}): {outcome}")
        if not any(each["scores"] for each in self._trials):
            results.require_metric(jobs)
            if sum(each["status"] == "failed" for each in self._trials) >= _MOST_FAILURES_AT_START:
                raise RunError(f"The first {_MOST_FAILURES_AT_START} trials failed, so the search stops.")

    def _described(self, trial: Trial) -> str:
        values = self._space.values(trial["parameters"])
        return ", ".join(f"{name} {as_text(value)}" for name, value in values.items())

    def _write_config(self, winner: Trial) -> None:
        config = resolved(self._algorithm, self._space.settings(self._space.values(winner["parameters"])))
        assert config is not None
        heading = " ".join(f"# The winner of a search: {self._described(winner)}".split())
        replace(self.path / "best.yaml", f"{heading}\n{to_yaml(self._algorithm, config)}")

    def _ranking(self, done: list[Trial]) -> str:
        rows = [["trial", *self._space.ranges, self.options.metric]]
        for trial in done[:_SHOWN]:
            values = self._space.values(trial["parameters"])
            cells = [as_text(values[name]) for name in self._space.ranges]
            rows.append([str(trial["number"]), *cells, results.number(trial["scores"][-1])])
        counts = {name: sum(each["status"] == name for each in self._trials) for name in ("pruned", "failed")}
        others = "".join(f", {count} {name}" for name, count in counts.items() if count)
        return f"The best of {len(self._trials)} trials ({len(done)} done{others}):\n{results.aligned(rows)}"

    def _confirmation(self, winner: Trial) -> list[str]:
        """The winner's own score is the best of many noisy ones, and so too good."""
        settings = self._space.settings(self._space.values(winner["parameters"]))
        fresh = (seed for seed in itertools.count(1000) if seed not in self._seeds)
        jobs = [
            self.folder.job(
                self._algorithm, settings | {"seed": seed}, f"confirm-{winner['number']}-seed={seed}"
            )
            for seed in itertools.islice(fresh, self.options.confirm)
        ]
        if not jobs:
            return []
        self._finish(jobs)
        return [
            f"Trial {winner['number']} on fresh seeds:\n{results.table(jobs, minimize=self.options.minimize)}"
        ]

    def _cells(self) -> Mapping[str, Mapping[str, Any]]:
        return {
            name: {"trial": trial["number"]} | ({"status": "pruned"} if trial["status"] == "pruned" else {})
            for trial in (self.folder.search or {}).get("trials", ())
            for name in trial["runs"]
        }
