"""Sends the rows of metrics.csv to a logging service, which can neither stop training nor hold it up."""

import dataclasses
import json
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import TYPE_CHECKING, Any

from ..callback import Callback
from .extras import require
from .files import replacing
from .services import SERVICES, Run, Service

if TYPE_CHECKING:
    from ..trainer import Trainer

FORMAT = 1
CLOSING_SECONDS = 60.0


class Logger(Callback):
    """The service opens before training, where it may ask for a login. Rows then go through a thread."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        require(f"The {name} logger", name)
        self._name, self._options = name, options
        self._rows: SimpleQueue[Mapping[str, float] | None] = SimpleQueue()
        self._thread: Thread | None = None
        self._failed = False
        self._warned: set[str] = set()

    def on_start(self, trainer: "Trainer") -> None:
        self._earlier_error = sys.exception()
        settings = {"algorithm": trainer.name} | dataclasses.asdict(trainer.config)
        del settings["logger_options"]  # They may hold a password.
        run = Run(trainer.path, trainer.steps, json.loads(json.dumps(settings)))
        with self._surviving("did not start"):
            file = trainer.path / "loggers.json"
            ids = _read_ids(file)
            service = SERVICES[self._name](run, ids.get(self._name), self._options)
            self._thread = Thread(target=self._send, args=(service,), name=self._name, daemon=True)
            self._thread.start()
            with replacing(file) as partial:
                partial.write_text(json.dumps(ids | {self._name: service.id}, indent=2) + "\n", "utf-8")

    def on_log(self, trainer: "Trainer", row: Mapping[str, float]) -> None:
        if self._thread is not None:
            self._rows.put(dict(row))

    def on_end(self, trainer: "Trainer") -> None:
        if self._thread is not None:
            self._failed = sys.exception() not in (None, self._earlier_error)
            self._rows.put(None)
            self._thread.join(CLOSING_SECONDS)
            if self._thread.is_alive():
                self._warn(f"has not finished after {CLOSING_SECONDS:g} s, and may lose its last rows")

    def _send(self, service: Service) -> None:
        while (row := self._rows.get()) is not None:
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
    ids = json.loads(file.read_bytes()) if file.exists() else {"format": FORMAT}
    if ids.get("format") != FORMAT:
        raise ValueError(f"{file} has format {ids.get('format')}; this release reads format {FORMAT}")
    return ids
