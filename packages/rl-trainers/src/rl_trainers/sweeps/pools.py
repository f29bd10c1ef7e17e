"""Where the runs of a sweep train: in this process, in worker processes or on Ray."""

import multiprocessing
import os
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Protocol

from rl_collectors import connect_ray

from ..errors import RunError
from ..evolution.workers import _follow
from .job import Job, work

_SECONDS_TO_WAIT = 0.5


class Pool(Protocol):
    size: int
    """How many jobs it takes to keep it busy."""

    @property
    def running(self) -> Sequence[Job]:
        """The jobs that have started, or that another scheduler has."""

    def submit(self, jobs: Sequence[Job]) -> None: ...

    def finished(self) -> list[Job]:
        """Waits a moment, and returns the jobs that have ended since the last call, well or badly."""

    def close(self) -> None: ...


class InProcess:
    size, running = 1, ()

    def __init__(self) -> None:
        self._queue: deque[Job] = deque()

    def submit(self, jobs: Sequence[Job]) -> None:
        self._queue += jobs

    def finished(self) -> list[Job]:
        work(job := self._queue.popleft())
        return [job]

    def close(self) -> None:
        pass


class _Futures:
    def __init__(self, size: int) -> None:
        self.size, self._queue, self._started = size, deque[Job](), dict[Future, Job]()

    @property
    def running(self) -> list[Job]:
        return list(self._started.values())

    def submit(self, jobs: Sequence[Job]) -> None:
        self._queue += jobs

    def finished(self) -> list[Job]:
        while self._queue and len(self._started) < self.size:
            job = self._queue.popleft()
            self._started[self._start(job)] = job
        ended = wait(self._started, _SECONDS_TO_WAIT, FIRST_COMPLETED).done
        for future in ended:
            self._end(future, self._started[future])
        return [self._started.pop(future) for future in ended]

    def _start(self, job: Job) -> Future:
        raise NotImplementedError

    def _end(self, future: Future, job: Job) -> None:
        raise NotImplementedError


class Processes(_Futures):
    """Each worker is a pool of its own, so that one that crashes takes no other run with it."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._context = multiprocessing.get_context("spawn")
        self._lifeline, self._held = self._context.Pipe(duplex=False)
        self._idle: list[ProcessPoolExecutor] = []
        self._busy: dict[Future, ProcessPoolExecutor] = {}

    def _start(self, job: Job) -> Future:
        while True:
            new = not self._idle
            worker = (
                ProcessPoolExecutor(1, self._context, _follow, (self._lifeline,)) if new else self._idle.pop()
            )
            try:
                future = worker.submit(_work_or_end, job)
            except BrokenProcessPool:
                worker.shutdown()  # It was killed while it had nothing to do.
            else:
                self._busy[future] = worker
                return future

    def _end(self, future: Future, job: Job) -> None:
        self._idle.append(self._busy.pop(future))
        if isinstance(error := future.exception(), BrokenProcessPool):
            job.fail("Its process ended, perhaps for lack of memory.")
        elif error:
            job.fail(f"{type(error).__name__}: {error}")

    def close(self) -> None:
        """Busy workers save a checkpoint and end, once the pipe is closed."""
        for worker in self._idle:
            worker.shutdown()
        self._held.close()
        for worker in self._busy.values():
            worker.shutdown()
        self._lifeline.close()


def _work_or_end(job: Job) -> None:
    try:
        work(job)
    except KeyboardInterrupt:
        os._exit(1)


class OnRay(_Futures):
    def __init__(self, size: int | None, cores: int, options: dict[str, Any]) -> None:
        try:
            self._ray = connect_ray()
            self._remote, self._options = self._ray.remote(work), options
            self._remote.options(**options)
        except (ImportError, RuntimeError, ValueError, TypeError, ConnectionError) as error:
            raise RunError(str(error)) from None
        cpus = self._ray.cluster_resources().get("CPU", 0)
        super().__init__(size or max(int(cpus // (options.get("num_cpus") or cores)), 1))
        self._references: dict[Future, Any] = {}

    def _start(self, job: Job) -> Future:
        reference = self._remote.options(**{"num_cpus": job.cores} | self._options).remote(job)
        self._references[future := reference.future()] = reference
        return future

    def _end(self, future: Future, job: Job) -> None:
        del self._references[future]
        if error := future.exception():
            job.fail(f"It failed on Ray, whose nodes must all see {job.sweep.absolute()}: {error}")

    def close(self) -> None:
        for reference in self._references.values():
            self._ray.cancel(reference)


def local_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
