"""The files of one run: `config.yaml`, `metrics.csv`, `checkpoint/` and `summary.json`.

Each file is written beside its place and renamed into it, so a kill at any moment leaves a run that loads.
"""

import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import RunError
from .checkpoints import Checkpoints
from .folders import Folder, replace
from .json_text import to_json
from .metrics_file import MetricsFile
from .migrations import stamped


class RunFolder(Folder):
    CONFIG, RESUME = "config.yaml", "rl resume"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.metrics = MetricsFile(path / "metrics.csv")
        self._summary = path / "summary.json"
        self.checkpoints = Checkpoints(path / "checkpoint")

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        folder = cls(path)
        if not folder.config.is_file():
            population = f" It holds a population: try {path / 'best'}, or `rl evolve --resume`."
            hint = population if (path / "evolution.yaml").exists() else ""
            raise RunError(f"{path} is not a run folder: it has no config.yaml.{hint}")
        return folder

    def discard_if_untrained(self) -> None:
        """Removes the run's own files, unless a step was saved."""
        if all(checkpoint.name == "0" for checkpoint in self.checkpoints.all()):
            shutil.rmtree(self.checkpoints.path, ignore_errors=True)
            for path in (self.config, self.metrics.path, self._summary, self.path / "specs.json"):
                path.unlink(missing_ok=True)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        replace(self._summary, to_json(stamped(summary), indent=2) + "\n")

    def steps_saved(self) -> int:
        """The step of the last checkpoint that was written, whether or not that is still there."""
        try:
            return int(json.loads(self._summary.read_bytes())["steps"])
        except (OSError, ValueError, LookupError, TypeError):
            return 0

    def require_checkpoint_if_trained(self) -> None:
        """Without this, a run that lost its checkpoints would pass for one that is about to begin."""
        if self.checkpoints.latest() is None and (
            self.steps_saved() or self.checkpoints.best.exists() or self.metrics.has_rows()
        ):
            raise RunError(
                f"{self.path} has been trained, but {self.checkpoints.path} holds no checkpoint of a step. "
                f"Copy that folder back. {self.what_is_left()}"
            )

    def require_checkpoint(self, *, or_warn: bool) -> None:
        if not self.checkpoints.best.exists() and self.checkpoints.latest() is None:
            self.require_checkpoint_if_trained()
            message = f"{self.path} has no checkpoint, so it is untrained. To train: {self.resume_command}"
            if not or_warn:
                raise RunError(message)
            logging.getLogger(__name__).warning(message)

    def what_is_left(self) -> str:
        """For a run that has no checkpoint to go on from."""
        best = " `--checkpoint best` still opens the best weights." * self.checkpoints.best.exists()
        return f"To begin again, give {self.config} to `rl train` as --config.{best}"
