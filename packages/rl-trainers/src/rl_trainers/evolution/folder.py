"""The files of a population: `evolution.yaml`, `history.json`, `members/` and `best/`.

Each is written beside its place and renamed into it, so a kill at any moment leaves a population that loads.
"""

import dataclasses
import itertools
import json
import os
import re
import shlex
import shutil
from contextlib import AbstractContextManager
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from ..errors import RunError
from ..run_folder import RunFolder
from .member import BIRTH, Member

FORMAT = 1
_GENERATIONS = TypeAdapter(list[list[Member]])


class PopulationFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self._history = path / "evolution.yaml", path / "history.json"
        self.members, self.best = path / "members", path / "best"

    @classmethod
    def create(cls, path: Path | None, name: str, config_text: str) -> "PopulationFolder":
        """Claims `path`, or the first free `runs/NAME-N`. A folder that holds anything is refused."""
        path = path or _first_free(Path("runs"), name)
        folder = cls(path)
        if path.exists() and (not path.is_dir() or any(each.name != ".lock" for each in path.iterdir())):
            resume = f", or go on with `{folder.resume_command}`" * folder.config.is_file()
            raise RunError(f"{path} already exists. Choose another --out{resume}.")
        folder.members.mkdir(parents=True)
        folder.write_config(config_text)
        return folder

    @classmethod
    def open(cls, path: Path) -> "PopulationFolder":
        folder = cls(path)
        if not folder.config.is_file():
            raise RunError(f"{path} is not a population's folder: it has no evolution.yaml.")
        return folder

    @property
    def resume_command(self) -> str:
        return f"rl evolve --resume {shlex.quote(str(self.path))}"

    def locked(self) -> AbstractContextManager[None]:
        return RunFolder(self.path).locked()

    def write_config(self, text: str) -> None:
        _replace(self.config, text)

    def read_history(self) -> list[list[Member]]:
        if not self._history.exists():
            return []
        try:
            saved = json.loads(self._history.read_bytes())
            if saved["format"] != FORMAT:
                reads = f"this release reads format {FORMAT}. Upgrade rl-trainers"
                raise RunError(f"{self._history} has format {saved['format']}; {reads}.")
            history = _GENERATIONS.validate_python(saved["generations"])
        except ValidationError as errors:
            error = errors.errors()[0]
            raise RunError(f"{self._history} is damaged at {error['loc']}: {error['msg']}.") from None
        except (ValueError, KeyError, TypeError) as error:
            raise RunError(f"{self._history} is damaged or cut short: {error!r:.200}") from None
        for number, members in enumerate(history):
            parents = {member.name for member in history[number - 1]} if number else {None}
            named = all(
                m.name == f"{number}-{slot}" and m.parent in parents for slot, m in enumerate(members)
            )
            if not (named and any(member.scores for member in members)):
                raise RunError(f"{self._history} is damaged in generation {number}.")
        return history

    def write_history(self, history: list[list[Member]]) -> None:
        generations = [[dataclasses.asdict(member) for member in members] for members in history]
        _replace(self._history, json.dumps({"format": FORMAT, "generations": generations}, indent=1) + "\n")

    def remove_generations_before(self, generation: int) -> None:
        for path in self.members.iterdir():
            if (name := re.fullmatch(r"(\d+)-\d+", path.name)) and int(name[1]) < generation:
                shutil.rmtree(path)

    def keep_best(self, name: str) -> None:
        """Copies a member's run to `best`. An earlier best is moved aside, with all that was added to it."""
        member, kept = self.members / name, self.best / BIRTH
        if kept.exists() and kept.read_bytes() == (member / BIRTH).read_bytes():
            return
        partial = self.path / ".best.partial"
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(member, partial, ignore=shutil.ignore_patterns(".*"))
        if self.best.exists():
            self.best.rename(_first_free(self.path, "earlier-best"))
        partial.rename(self.best)

    def discard_if_untrained(self) -> None:
        """Removes the population's own files, unless a step was saved."""
        if all(path.name == "0" for path in self.members.glob("*/checkpoint/*")):
            shutil.rmtree(self.members)
            self.config.unlink()


def _first_free(folder: Path, name: str) -> Path:
    paths = (folder / re.sub(r"[^\w.-]+", "-", f"{name}-{number}") for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def _replace(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8", newline="") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
