"""The files of one run: `config.yaml`, `metrics.csv`, `checkpoint/` and `summary.json`.

Each file is written beside its place and renamed into it, so a kill at any moment leaves a run that loads.
"""

import csv
import io
import itertools
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .checkpoints import Checkpoints
from .errors import RunError

FORMAT = 1
_LOCK = ".lock"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self._metrics = path / "metrics.csv"
        self._summary = path / "summary.json"
        self.checkpoints = Checkpoints(path / "checkpoint")
        self._columns: list[str] = []

    @classmethod
    def create(cls, path: Path | None, name: str, config_text: str) -> "RunFolder":
        """Claims `path`, or the first free `runs/NAME-N`. A folder that holds anything is refused."""
        if path is None:
            for number in itertools.count(1):
                path = Path("runs", re.sub(r"[^\w.-]+", "-", f"{name}-{number}"))
                try:
                    path.mkdir(parents=True)
                    break
                except FileExistsError:
                    continue
        assert path is not None
        if path.exists() and (not path.is_dir() or any(each.name != _LOCK for each in path.iterdir())):
            raise RunError(f"{path} already exists. Choose another --out, or go on with `rl resume {path}`.")
        folder = cls(path)
        folder.checkpoints.path.mkdir(parents=True)
        folder.write_config(config_text)
        return folder

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        folder = cls(path)
        if not folder.config.is_file():
            population = f" It holds a population: try {path / 'best'}, or `rl evolve --resume`."
            hint = population if (path / "evolution.yaml").exists() else ""
            raise RunError(f"{path} is not a run folder: it has no config.yaml.{hint}")
        return folder

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps a second process from training in this folder."""
        try:
            held = FileLock(self.path / _LOCK).acquire(timeout=0)
        except Timeout:
            raise RunError(f"Another process is training in {self.path}.") from None
        with held:
            yield

    def discard_if_untrained(self) -> None:
        """Removes the run's own files, unless a step was saved."""
        if all(checkpoint.name == "0" for checkpoint in self.checkpoints.all()):
            shutil.rmtree(self.checkpoints.path)
            for path in (self.config, self._metrics, self._summary):
                path.unlink(missing_ok=True)

    def write_config(self, text: str) -> None:
        _replace(self.config, text)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        _replace(self._summary, json.dumps({"format": FORMAT, **summary}, indent=2) + "\n")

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
        _replace(self._metrics, text.getvalue())


def _replace(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8", newline="")
    partial.replace(path)
