"""The files of a population: `evolution.yaml`, `history.json`, `members/` and `best/`.

Each is written beside its place and renamed into it, so a kill at any moment leaves a population that loads.
"""

import dataclasses
import json
import re
import shutil
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ..errors import RunError
from ..runs import migrations
from ..runs.folders import Folder, numbered, replace
from .member import Member

_BIRTH = "member.json"
"""In a member's run folder: its record, as it was before it trained."""
_MEMBER, _GENERATIONS = TypeAdapter(Member), TypeAdapter(list[list[Member]])


class PopulationFolder(Folder):
    CONFIG, RESUME = "evolution.yaml", "rl evolve --resume"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.members, self.best, self._history = path / "members", path / "best", path / "history.json"

    @classmethod
    def open(cls, path: Path) -> "PopulationFolder":
        folder = cls(path)
        if not folder.config.is_file():
            raise RunError(f"{path} is not a population's folder: it has no {cls.CONFIG}.")
        return folder

    def read_history(self) -> list[list[Member]]:
        history = _read(self._history, "generations", _GENERATIONS) if self._history.exists() else []
        for number, members in enumerate(history):
            parents = {member.name for member in history[number - 1]} if number else {None}
            named = all(
                m.name == f"{number}-{slot}" and m.parent in parents for slot, m in enumerate(members)
            )
            if not (named and any(member.scores for member in members)):
                raise RunError(f"{self._history} is damaged in generation {number}.")
        return history

    def write_history(self, history: list[list[Member]]) -> None:
        _write(self._history, "generations", history)

    def remove_generations_before(self, generation: int) -> None:
        for path in self.members.iterdir():
            if (name := re.fullmatch(r"(\d+)-\d+", path.name)) and int(name[1]) < generation:
                shutil.rmtree(path)

    def keep_best(self, name: str) -> None:
        """Copies a member's run to `best`. An earlier best is moved aside, with all that was added to it."""
        if (self.best / _BIRTH).exists() and read_birth(self.best).name == name:
            return
        partial = self.path / ".best.partial"
        shutil.rmtree(partial, ignore_errors=True)
        copy_run(self.members / name, partial)
        if self.best.exists():
            self.best.rename(next(path for path in numbered(self.path, "earlier-best") if not path.exists()))
        partial.rename(self.best)

    def discard_if_untrained(self) -> None:
        """Removes the population's own files, unless a step was saved."""
        if all(path.name == "0" for path in self.members.glob("*/checkpoint/*")):
            shutil.rmtree(self.members, ignore_errors=True)
            self.config.unlink()


def copy_run(run: Path, to: Path) -> None:
    """Without its lock and what was half written."""
    if not run.is_dir():
        raise RunError(f"{run} is missing, and the population cannot go on without its members.")
    shutil.copytree(run, to, ignore=shutil.ignore_patterns(".*"))


def read_birth(run: Path) -> Member:
    return _read(run / _BIRTH, "member", _MEMBER)


def write_birth(run: Path, member: Member) -> None:
    _write(run / _BIRTH, "member", member)


def _read(path: Path, key: str, shape: TypeAdapter) -> Any:
    try:
        saved = json.loads(path.read_bytes())
        migrations.readable(saved["format"], path)
        return shape.validate_python(saved[key])
    except ValidationError as errors:
        error = errors.errors()[0]
        raise RunError(f"{path} is damaged at {error['loc']}: {error['msg']}.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise RunError(f"{path} is damaged or cut short: {error!r:.200}") from None


def _write(path: Path, key: str, records: object) -> None:
    text = json.dumps(migrations.stamped({key: records}), default=dataclasses.asdict, indent=1)
    replace(path, text + "\n", durable=True)
