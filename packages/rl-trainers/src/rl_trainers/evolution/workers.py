"""Where members train: in this process, in worker processes or on Ray."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from typing import Any

from rl_collectors import connect_ray

from ..errors import RunError
from .config import EvolutionConfig
from .development import Job, develop
from .member import Member

Develop = Callable[[list[Job]], Iterable[Member | RunError]]
"""Does the jobs, and gives their results in the same order."""


@contextmanager
def workers(config: EvolutionConfig) -> Iterator[Develop]:
    if not config.parallel:
        yield lambda jobs: map(develop, jobs)
    elif config.parallel_backend == "ray":
        yield _on_ray(config)
    else:
        with _processes(min(config.parallel, config.population)) as run:
            yield run


@contextmanager
def _processes(count: int) -> Iterator[Develop]:
    context = multiprocessing.get_context("spawn")
    lifeline, held = context.Pipe(duplex=False)
    # The pipe closes first, so that the pool has no running job to wait for.
    with ProcessPoolExecutor(count, context, _follow, (lifeline,)) as pool, lifeline, held:
        try:
            yield lambda jobs: pool.map(_develop_or_end, jobs)
        except BrokenProcessPool:
            raise RunError("A worker process ended, perhaps for lack of memory.") from None


def _follow(lifeline: Any) -> None:
    """Ends this worker when the population's process lets go of the pipe or dies. A trainer saves first."""

    def wait() -> None:
        with suppress(EOFError):
            lifeline.recv()
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()


def _develop_or_end(job: Job) -> Member | RunError:
    try:
        return develop(job)
    except KeyboardInterrupt:
        os._exit(1)


def _on_ray(config: EvolutionConfig) -> Develop:
    try:
        ray = connect_ray()
        options = {"num_cpus": config.threads, **config.ray_options}
        remote = ray.remote(develop).options(**options)
    except (ImportError, RuntimeError, ValueError, TypeError, ConnectionError) as error:
        raise RunError(str(error)) from None

    def run(jobs: list[Job]) -> list[Member | RunError]:
        started: list[Any] = []
        try:
            for job in jobs:
                if len(started) >= config.parallel:
                    ray.wait(started, num_returns=len(started) - config.parallel + 1)
                started.append(remote.remote(job))
            return ray.get(started)
        except ray.exceptions.RayError as error:
            raise RunError(f"A member failed on Ray: {error}") from None
        finally:
            for reference in started:
                ray.cancel(reference)

    return run
