"""Runs the jobs of a sweep that are not done yet, and reports on all of them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from ..config import registry
from ..config.settings import resolve
from ..core.stopping import Signals
from ..errors import Interrupted, RunError
from ..runs.folders import replace
from . import pools, results
from .folder import SweepFolder, resolved, run_name
from .job import Job
from .plan import Plan, setting_of
from .progress import SweepProgress
from .slurm import OnSlurm


class Sweep:
    """A grid. `run` returns the text to print, and leaves in `failed` the runs that did."""

    folder: SweepFolder
    _pool: pools.Pool

    def __init__(self, plan: Plan, path: Path) -> None:
        self.plan, self.options, self.path = plan, plan.options, path
        self.failed: list[Job] = []
        self._open_jobs = 0

    def run(self) -> str:
        runs = list(self.plan.runs())
        for algorithm in self.plan.algorithms:
            own = [settings for name, settings in runs if name == algorithm]
            if not any(resolved(algorithm, settings) for settings in own):
                resolve(algorithm, registry.find(algorithm).Config, None, own[0])  # It names the fault.
        with self._opened(runs):
            if self.folder.search:
                raise RunError(f"{self.path} holds a search. Choose another --out for a grid.")
            jobs = self._jobs(runs)
            self.folder.forget_untrained(keep=[job.name for job in jobs])
            self._finish(jobs)
            results.require_metric(jobs)
            return results.table(list(self.folder.jobs.values()), minimize=self.options.minimize)

    def _jobs(self, runs: Sequence[tuple[str, dict[str, Any]]]) -> list[Job]:
        """Short runs choose first, so that a longer one of the same settings does not go on from them."""
        varied = [name for name, values in self.plan.axes.items() if len(values) > 1]
        chosen: dict[int, Job] = {}
        taken: set[str] = set()
        for index in sorted(range(len(runs)), key=lambda index: getattr(resolved(*runs[index]), "steps", 0)):
            algorithm, settings = runs[index]
            name = run_name(algorithm, settings, [str(setting_of(algorithm, each)) for each in varied])
            chosen[index] = self.folder.job(algorithm, settings, name, taken)
            taken.add(chosen[index].name)
        return list({chosen[index].name: chosen[index] for index in sorted(chosen)}.values())

    @contextmanager
    def _opened(self, runs: Sequence[tuple[str, dict[str, Any]]]) -> Iterator[None]:
        """`runs` are those that decide how many fit on the cores."""
        with ExitStack() as stack:
            self.folder = stack.enter_context(SweepFolder.opened(self.path, self.options.metric))
            signals = stack.enter_context(Signals())
            signals.defer()
            self._signals = signals.received
            self._progress = stack.enter_context(SweepProgress())
            stack.callback(self._write_results)
            self._pool = stack.enter_context(closing(self._make_pool(runs)))
            try:
                yield
            except Interrupted as interruption:
                raise self._interrupted(interruption.signal_number) from None

    def _make_pool(self, runs: Sequence[tuple[str, dict[str, Any]]]) -> pools.Pool:
        options = self.options
        configs = [config for run in runs if (config := resolved(*run))]
        cores = max((each.threads + getattr(each, "workers", 0) for each in configs), default=1)
        if options.parallel_backend == "slurm":
            return OnSlurm(self.path, options.parallel, options.slurm_options)
        if options.parallel_backend == "ray":
            return pools.OnRay(options.parallel, cores, options.ray_options)
        if options.parallel == 0:
            return pools.InProcess()
        # How many runs a GPU holds is for the user to say.
        fitting = pools.local_cores() // cores if all(each.device == "cpu" for each in configs) else 1
        return pools.Processes(options.parallel or max(fitting, 1))

    def _finish(self, jobs: Sequence[Job]) -> None:
        left = [job for job in jobs if not job.done]
        done = len(jobs) - len(left)
        runs = f"{len(jobs)} run{'s' * (len(jobs) > 1)}"
        self._progress.say(f"{runs} in {self.path}" + f", {done} done already" * bool(done))
        self._submit(left)
        if self.options.detach and left:
            self._progress.say(f"{len(left)} are with Slurm. For their results, give the command again.")
            return
        while self._open_jobs:
            for job in self._ended(f"{done} of {len(jobs)} runs have ended"):
                done += 1
                self._progress.say(f"[{done}/{len(jobs)}] {job.name}: {self._outcome(job)}")
                self.failed += [job] * (not job.done)

    def _outcome(self, job: Job) -> str:
        if not job.done:
            return f"failed. {job.error} ({job.file('log')})"
        return f"{job.metric} {results.number(results.score(job))}"

    def _submit(self, jobs: Sequence[Job]) -> None:
        self.folder.save()
        for job in jobs:
            job.file("error").unlink(missing_ok=True)
        self._pool.submit(jobs)
        self._open_jobs += len(jobs)

    def _ended(self, heading: str) -> list[Job]:
        self._progress.show(heading, self._pool.running)
        ended = [] if self._signals else self._pool.finished()
        if self._signals:
            # Ctrl-C reaches the workers too, and a run that it ends has not failed.
            for job in ended:
                job.file("error").unlink(missing_ok=True)
            raise self._interrupted(self._signals[0])
        self._open_jobs -= len(ended)
        return ended

    def _interrupted(self, signal_number: int) -> Interrupted:
        stay = "The jobs stay with Slurm; scancel ends them. " * (self.options.parallel_backend == "slurm")
        again = f"To go on, give the same command again, with --out {self.path}"
        return Interrupted(f"The sweep was stopped. {stay}{again}", signal_number)

    def _cells(self) -> Mapping[str, Mapping[str, Any]]:
        return {}

    def _write_results(self) -> None:
        if self.folder.jobs:
            replace(self.path / "results.csv", results.as_csv(self.folder.jobs.values(), self._cells()))
