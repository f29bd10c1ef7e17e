"""Sends the rows of metrics.csv to a logging service, which can neither stop training nor hold it up."""

import dataclasses
import json
import logging
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import TYPE_CHECKING, Any

from ..core.callback import Callback
from ..runs import migrations
from ..runs.folders import replace
from .completions import Table, as_cells, completions_of
from .extras import require
from .services import SERVICES, Run, Service

if TYPE_CHECKING:
    from ..core.trainer import Trainer

IDS = "loggers.json"
"""In the run folder: what each service knows the run by."""
CLOSING_SECONDS = 60.0


class Logger(Callback):
    """The service opens before training, where it may ask for a login. Rows then go through a thread."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        require(f"The {name} logger", name)
        self._name, self._options = name, options
        self._rows: SimpleQueue[tuple[Mapping[str, float], Table] | None] = SimpleQueue()
        self._thread: Thread | None = None
        self._failed = False
        self._earlier_error: BaseException | None = None
        self._new_files: list[Path] = []
        self._warned: set[str] = set()

    def on_start(self, trainer: "Trainer") -> None:
        self._earlier_error = sys.exception()
        # A service that writes into the run folder does so under its own name.
        self._new_files = [path for name in (IDS, self._name) if not (path := trainer.path / name).exists()]
        settings = {"algorithm": trainer.name} | dataclasses.asdict(trainer.config)
        del settings["logger_options"]  # They may hold a password.
        run = Run(trainer.path, trainer.steps, json.loads(json.dumps(settings)))
        with self._surviving("did not start"):
            ids = _read_ids(trainer.path / IDS)
            service = SERVICES[self._name](run, ids.get(self._name), self._options)
            self._thread = Thread(target=self._send, args=(service,), name=self._name, daemon=True)
            self._thread.start()
            saved = migrations.stamped(ids | {self._name: service.id})
            replace(trainer.path / IDS, json.dumps(saved, indent=2) + "\n")

    def on_log(self, trainer: "Trainer", row: Mapping[str, float]) -> None:
        if self._thread is not None:
            self._rows.put((dict(row), completions_of(trainer)))

    def on_end(self, trainer: "Trainer") -> None:
        self._failed = sys.exception() not in (None, self._earlier_error)
        if self._thread is not None:
            self._rows.put(None)
            self._thread.join(CLOSING_SECONDS)
            if self._thread.is_alive():
                self._warn(f"has not finished after {CLOSING_SECONDS:g} s, and may lose its last rows")
        if self._failed and not trainer.steps:
            # They hold no row, and would keep the corrected command from using this folder.
            for path in self._new_files:
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    path.unlink(missing_ok=True)

    def _send(self, service: Service) -> None:
        while (entry := self._rows.get()) is not None:
            row, table = entry
            if table:  # first, as a service may close a step with its row
                with self._surviving("lost a table of completions"):
                    service.log_table(*as_cells(table), int(row["steps"]))
            with self._surviving("lost a row"):
                service.log({name: row[name] for name in row if name != "steps"}, int(row["steps"]))
        with self._surviving("did not close"):
            service.close(self._failed)

    @contextmanager
    def _surviving(self, outcome: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if outcome not in self._warned:
                self._warned.add(outcome)
                self._warn(f"{outcome} ({type(error).__name__}: {error!s:.500})")

    def _warn(self, what: str) -> None:
        logging.getLogger(__name__).warning("The %s logger %s. metrics.csv has every row.", self._name, what)


def _read_ids(file: Path) -> dict[str, Any]:
    if not file.exists():
        return {}
    ids = json.loads(file.read_bytes())
    migrations.readable(ids.pop("format", None), file)
    return ids
