"""One run of a sweep, and the training of it. All that a worker reports, it writes into files."""

import json
import math
import os
import sys
import traceback
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..core.evaluation import summarize
from ..core.trainer import Trainer
from ..errors import RunError
from ..reporting.records import Record
from ..runs import migrations
from ..runs.folders import replace

_TAIL_BYTES = 2**14


@dataclass(frozen=True)
class Job:
    sweep: Path
    name: str
    algorithm: str
    settings: dict[str, Any]
    total: int
    """The run's setting `steps`."""
    until: int
    """Where this job stops. A search trains a run in several jobs."""
    metric: str
    cores: int = 1
    folder: str = field(default_factory=os.getcwd)
    """Where the command was given. Paths start there."""

    @property
    def path(self) -> Path:
        return self.sweep / self.name

    def file(self, suffix: str) -> Path:
        """What is kept outside the run's folder, which a failed start does not leave."""
        return self.sweep / "logs" / f"{self.name}.{suffix}"

    def result(self) -> dict[str, Any] | None:
        """What the run's last job found, unless the run has been trained since."""
        try:
            result = json.loads((file := self.path / "result.json").read_text("utf-8"))
            steps = json.loads((self.path / "summary.json").read_text("utf-8"))["steps"]
        except (FileNotFoundError, ValueError):
            return None
        migrations.readable(result.get("format"), file)
        return result if result["metrics"]["steps"] == steps else None

    @property
    def done(self) -> bool:
        result = self.result()
        return result is not None and (result["stopped"] or result["metrics"]["steps"] >= self.until)

    @property
    def error(self) -> str | None:
        return file.read_text("utf-8") if (file := self.file("error")).exists() else None

    def fail(self, message: str) -> None:
        replace(self.file("error"), " ".join(message.split()))

    def steps_logged(self) -> int:
        with suppress(OSError, ValueError, IndexError), (self.path / "metrics.csv").open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            return min(int(file.read().split(b"\n")[-2].partition(b",")[0]), self.until)
        return 0


def work(job: Job) -> None:
    """Trains and evaluates. If an earlier command's worker still has the run, it waits for that."""
    with (
        chdir(job.folder),
        FileLock(job.file("lock")),
        job.file("log").open("a", buffering=1, encoding="utf-8") as log,
        redirect_stdout(log),
        redirect_stderr(log),
    ):
        try:
            if not job.done:
                _train(job)
        except (Exception, SystemExit) as error:
            # A user's env may fail in any way, and the other runs go on.
            traceback.print_exc(file=sys.stderr)
            job.fail(str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}")


def _train(job: Job) -> None:
    if (job.path / "config.yaml").exists():
        trainer = Trainer.load(job.path, steps=job.total)
    else:
        trainer = Trainer.create(job.algorithm, out=job.path, **job.settings)
    trainer.run(job.until)
    columns = Record.read(job.path).columns
    logged = {name: [*filter(math.isfinite, values.tolist())] for name, values in columns.items()}
    metrics = {name: values[-1] for name, values in logged.items() if values}
    try:
        metrics |= summarize(trainer.evaluate())
    except RunError:
        # A run without an env can still be judged by a loss.
        if job.metric not in metrics:
            raise
    metrics |= {"steps": trainer.steps, "train_seconds": round(trainer.train_seconds, 3)}
    finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
    result = migrations.stamped({"stopped": trainer.steps < job.until, "metrics": finite})
    replace(job.path / "result.json", json.dumps(result, indent=2) + "\n")
