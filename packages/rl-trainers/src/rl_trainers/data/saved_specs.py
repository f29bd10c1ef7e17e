"""The specs of a run's env, in its folder. With them the run is loaded without building the env."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from rl_envs import EnvSpecs
from rl_specs import from_json, to_json

from ..runs import migrations
from ..runs.folders import replace
from .recipe import Recipe

FILE = "specs.json"
_RUN: ContextVar[Path | None] = ContextVar("run", default=None)


class Saved(NamedTuple):
    inner: EnvSpecs
    """Under the run's transforms."""
    specs: EnvSpecs
    groups: Mapping[str, Sequence[str]]
    env: str
    """The settings that the env was made from."""


def write_specs(run: Path, algorithm: Any) -> None:
    """Does nothing for an algorithm without an env, or for specs that JSON cannot hold."""
    if (task := getattr(algorithm, "task", None)) is None or not hasattr(task, "inner_specs"):
        return
    try:
        both = {"inner": _written(task.inner_specs), "specs": _written(task.specs)}
    except (TypeError, ValueError):
        return
    groups = {group: list(map(str, agents)) for group, agents in task.groups.items()}
    replace(run / FILE, json.dumps(migrations.stamped(both | {"groups": groups, "env": _told(task.recipe)})))


def read_specs(run: Path) -> Saved | None:
    """None if the file is missing or damaged: the env can tell them again."""
    try:
        saved = json.loads((run / FILE).read_bytes())
        migrations.readable(saved["format"], run / FILE)
        return Saved(_read(saved["inner"]), _read(saved["specs"]), dict(saved["groups"]), saved["env"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


@contextmanager
def specs_from(run: Path) -> Iterator[None]:
    """Inside, a `Task` is that of a run that is being loaded."""
    token = _RUN.set(run)
    try:
        yield
    finally:
        _RUN.reset(token)


def is_loading() -> bool:
    return _RUN.get() is not None


def saved_for(recipe: Recipe) -> Saved | None:
    """What the run that is being loaded has saved, if its env is still made in that way."""
    saved = read_specs(run) if (run := _RUN.get()) is not None else None
    return saved if saved is not None and saved.env == _told(recipe) else None


def _told(recipe: Recipe) -> str:
    parts = [recipe.env, recipe.options, recipe.wrappers, recipe.preprocess]
    return json.dumps(parts, skipkeys=True, default=lambda value: str(getattr(value, "shape", value)))


def _written(specs: EnvSpecs) -> dict[str, Any]:
    return {part: json.loads(to_json(spec)) for part, spec in vars(specs).items()}


def _read(parts: dict[str, Any]) -> EnvSpecs:
    return EnvSpecs(**{part: from_json(json.dumps(spec)) for part, spec in parts.items()})
