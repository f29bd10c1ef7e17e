"""The files of one run: `config.yaml`, `metrics.csv`, `checkpoint/` and `summary.json`.

Each file is written beside its place and renamed into it, so a kill at any moment leaves a run that loads.
"""

import csv
import io
import itertools
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import RunError
from .checkpoints import Checkpoints
from .folders import Folder, replace
from .migrations import stamped


class RunFolder(Folder):
    CONFIG, RESUME = "config.yaml", "rl resume"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._metrics = path / "metrics.csv"
        self._summary = path / "summary.json"
        self.checkpoints = Checkpoints(path / "checkpoint")
        self._columns: list[str] = []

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
            for path in (self.config, self._metrics, self._summary):
                path.unlink(missing_ok=True)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        replace(self._summary, json.dumps(stamped(summary), indent=2) + "\n")

    def keep_metrics(self, rows: int) -> None:
        """Drops the rows written after the checkpoint: the run is about to write them again."""
        self._rewrite_metrics(self._read_metrics()[:rows])

    def add_metrics(self, row: Mapping[str, Any]) -> None:
        if row.keys() <= set(self._columns):
            with self._metrics.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns).writerow(row)
        else:
            self._rewrite_metrics([*self._read_metrics(), row])

    def _read_metrics(self) -> list[Mapping[str, Any]]:
        if not self._metrics.exists():
            return []
        with self._metrics.open(newline="", encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))

    def _rewrite_metrics(self, rows: list[Mapping[str, Any]]) -> None:
        self._columns = list(dict.fromkeys(itertools.chain(["steps"], *rows)))
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns)
        writer.writeheader()
        writer.writerows(rows)
        replace(self._metrics, text.getvalue(), durable=True)
