"""The runs of a sweep as Slurm jobs, through submitit. They outlive the command that submits them."""

import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import RunError
from ..reporting.extras import require
from ..runs.folders import replace
from .job import Job, work

_DEFAULTS = {"name": "rl-sweep", "timeout_min": 240}
_TRIALS_AT_ONCE = 8
_LARGEST_ARRAY = 1000
"""Slurm's MaxArraySize is 1001 unless a cluster has changed it."""
_SECONDS_BETWEEN_LOOKS = 1.0


class _Requeued:
    """Submitit calls `checkpoint` at the time limit, and queues what it returns. The run then resumes."""

    def __call__(self, job: Job) -> None:
        work(job)

    def checkpoint(self, job: Job) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, job)


class OnSlurm:
    """`options` are submitit's parameters. With `cluster: local` among them, its local executor runs."""

    def __init__(self, sweep: Path, size: int | None, options: dict[str, Any]) -> None:
        require("A sweep on Slurm", "submitit")
        import submitit

        self.size, self._folder = size or _TRIALS_AT_ONCE, sweep.absolute() / "slurm"
        self._options: dict[str, Any] = _DEFAULTS | ({"array_parallelism": size} if size else {}) | options
        self._cluster: Any
        self._cluster, requeues = (
            self._options.pop("cluster", "slurm"),
            self._options.pop("max_num_timeout", 20),
        )
        self._submitted: dict[str, tuple[Job, Any]] = {}
        try:
            self._executor = submitit.AutoExecutor(
                self._folder, self._cluster, slurm_max_num_timeout=requeues
            )
            shared = submitit.AutoExecutor._valid_parameters()
            self._options = {
                name if name in shared or name.startswith(("slurm_", "local_")) else f"slurm_{name}": value
                for name, value in self._options.items()
            }
            self._executor.update_parameters(**self._options)
        except RuntimeError as error:
            raise RunError(f"{error} Give the command on a node that can submit to Slurm.") from None
        except (ValueError, NameError, AssertionError) as error:
            raise RunError(f"slurm_options: {' '.join(str(error).split())}") from None

    @property
    def running(self) -> list[Job]:
        return [job for job, _ in self._submitted.values()]

    def submit(self, jobs: Sequence[Job]) -> None:
        """A run that an earlier command submitted, and that Slurm still has, is not submitted again."""
        import submitit

        known = [job for job in jobs if self._cluster == "slurm" and job.file("job").exists()]
        earlier: Any = [(job, submitit.SlurmJob(self._folder, job.file("job").read_text())) for job in known]
        self._submitted |= {job.name: (job, handle) for job, handle in earlier if not _is_over(handle)}
        new = [job for job in jobs if job.name not in self._submitted]
        for start in range(0, len(new), _LARGEST_ARRAY):
            array = new[start : start + _LARGEST_ARRAY]
            try:
                cores = {"cpus_per_task": max(job.cores for job in array)}
                self._executor.update_parameters(**cores | self._options)
                handles = self._executor.map_array(_Requeued(), array)
            except (RuntimeError, subprocess.CalledProcessError) as error:
                raise RunError(f"Slurm refused the jobs: {error}") from None
            for job, handle in zip(array, handles, strict=True):
                replace(job.file("job"), str(handle.job_id))
                self._submitted[job.name] = job, handle

    def finished(self) -> list[Job]:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        ended = [(job, handle) for job, handle in self._submitted.values() if handle.done()]
        for job, handle in ended:
            del self._submitted[job.name]
            job.file("job").unlink(missing_ok=True)
            if not job.done and job.error is None:
                job.fail(f"Job {handle.job_id} ended as {handle.state}. Its output is in {self._folder}.")
        return [job for job, _ in ended]

    def close(self) -> None:
        """The jobs stay with Slurm."""


def _is_over(handle: Any) -> bool:
    """A job that Slurm's accounting does not know may be lost. A second one for a run does no harm."""
    return handle.done() or handle.state == "UNKNOWN"
