"""A sweep's folder. Its `sweep.json` lists every run that it was asked for, and the trials of a search."""

import dataclasses
import json
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..config import registry
from ..config.base import Config
from ..config.settings import resolve
from ..errors import RunError
from ..reporting.curves import as_text
from ..runs import migrations
from ..runs.folders import Folder, replace
from .job import Job

_LONGEST_NAME = 100


class SweepFolder(Folder):
    CONFIG, RESUME = "sweep.json", "rl sweep"

    jobs: dict[str, Job]
    search: dict[str, Any] | None

    @classmethod
    @contextmanager
    def opened(cls, path: Path, metric: str) -> Iterator["SweepFolder"]:
        folder = cls(path)
        if not folder.config.is_file():
            folder = cls.create(path, "", json.dumps(migrations.stamped({"runs": {}, "search": None})))
        with folder.locked():
            (path / "logs").mkdir(exist_ok=True)
            folder._load(metric)
            yield folder

    def _load(self, metric: str) -> None:
        try:
            saved = json.loads(self.config.read_bytes())
            migrations.readable(saved["format"], self.config)
            runs, self.search, self._metric = saved["runs"], saved["search"], metric
        except (ValueError, KeyError, TypeError) as error:
            raise RunError(f"{self.config} is damaged: {error!r}") from None
        self.jobs, self._alike, self._used = {}, dict[str, list[str]](), set[str]()
        for name, run in runs.items():
            self._add(name, run["algorithm"], run["settings"])

    def save(self) -> None:
        runs = {
            name: {"algorithm": job.algorithm, "settings": job.settings} for name, job in self.jobs.items()
        }
        saved = migrations.stamped({"runs": runs, "search": self.search})
        replace(self.config, json.dumps(saved, indent=1, default=str) + "\n", durable=True)

    def job(self, algorithm: str, settings: dict[str, Any], name: str, taken: Container[str] = ()) -> Job:
        """The job of the run that has these settings, or else of a new one, which is called `name`.

        A run with fewer steps goes on to the new total, unless it is among `taken`.
        """
        config = resolved(algorithm, settings)
        names = self._alike.get(_key(algorithm, settings, config), [])
        alike = [self.jobs[each] for each in names if each in self.jobs]
        total = config.steps if config else 0
        fitting = [
            job for job in alike if job.total == total or (job.total < total and job.name not in taken)
        ]
        if fitting:
            return self._add(max(fitting, key=lambda job: job.total).name, algorithm, settings)
        return self.new_job(algorithm, settings, name)

    def new_job(self, algorithm: str, settings: dict[str, Any], name: str) -> Job:
        return self._add(self._free(name), algorithm, settings)

    def forget_untrained(self, keep: Iterable[str]) -> None:
        """Such as the runs of a misspelt env, once the command has been corrected."""
        for name in self.jobs.keys() - set(keep):
            if not (self.path / name / "config.yaml").exists():
                del self.jobs[name]
                self._used.remove(name.lower())

    def _add(self, name: str, algorithm: str, settings: dict[str, Any]) -> Job:
        config = resolved(algorithm, settings)
        total, cores = (config.steps, config.threads + getattr(config, "workers", 0)) if config else (0, 1)
        if name not in self.jobs:
            self._used.add(name.lower())
            self._alike.setdefault(_key(algorithm, settings, config), []).append(name)
        self.jobs[name] = Job(self.path, name, algorithm, settings, total, total, self._metric, cores)
        return self.jobs[name]

    def _free(self, wish: str) -> str:
        """Some file systems take names that differ only in case for the same."""
        name = stem = re.sub(r"[^\w.=,+-]+", "-", wish, flags=re.ASCII)[:_LONGEST_NAME].strip(".-")
        number = 1
        while name.lower() in self._used or (self.path / name).exists():
            name = f"{stem}-{(number := number + 1)}"
        return name


def resolved(algorithm: str, settings: Mapping[str, Any]) -> Config | None:
    """None for settings that are not valid. Their run fails, and says why."""
    try:
        return resolve(algorithm, registry.find(algorithm).Config, None, settings)
    except RunError:
        return None


def run_name(algorithm: str, settings: Mapping[str, Any], varied: Iterable[str]) -> str:
    """Such as `ppo-CartPole-v1-lr=0.001-seed=2`."""
    flat = flattened(settings)
    names = [name for name in flat if name not in ("env", "seed") and {name, name.split(".")[0]} & {*varied}]
    words = [f"{name}={re.sub(r'[][ ]', '', as_text(flat[name]))}" for name in names]
    env = str(settings.get("env", "")).rpartition(":")[2]
    head = "-".join(filter(None, [algorithm.rpartition(":")[2], env, *words]))
    return f"{head[: _LONGEST_NAME - 20]}-seed={settings.get('seed', 0)}"


def flattened(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With a mapping's entries as `name.key`."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        entries = value.items() if isinstance(value, Mapping) else ()
        flat |= {f"{name}.{key}": each for key, each in entries} or {name: value}
    return flat


def _key(algorithm: str, settings: Mapping[str, Any], config: Config | None) -> str:
    """The same for runs that differ in nothing but their total, however their settings were spelt."""
    values = dataclasses.asdict(config) | {"steps": None} if config else settings
    return json.dumps([algorithm, json.loads(json.dumps(values, default=str))], sort_keys=True)
