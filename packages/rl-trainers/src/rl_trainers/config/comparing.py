"""Each checkpoint records the settings that it was trained with, so that a change to them can be judged."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from ..errors import RunError
from ..runs import migrations
from .base import Config
from .changes import OnResume, on_resume


def recorded(algorithm: str, config: Config) -> str:
    """What a checkpoint keeps. A logger's options stay out, as they may hold a password."""
    values = {name: each for name, each in vars(config).items() if name in _names(config)}
    return json.dumps(migrations.stamped(_plain({"algorithm": algorithm} | values)))


def earlier_settings(state: Mapping[str, Any], file: Path) -> dict[str, Any] | None:
    """The settings in a checkpoint's `state`, as this release names them. Format 1 has none."""
    if "settings" not in state:
        return None
    settings = json.loads(state["settings"])
    return migrations.upgraded(settings, settings.pop("format"), file, migrations.SETTINGS)


def changed(earlier: Mapping[str, Any], config: Config) -> frozenset[str]:
    """The settings in `earlier` that have another value in `config`.

    A Python object cannot be compared, so what is given in its place counts as the same.
    """

    def text(value: Any) -> str:
        return json.dumps(_plain(value), sort_keys=True)

    before = {name: text(earlier[name]) for name in _names(config) if name in earlier}
    differ = (name for name, was in before.items() if was != text(getattr(config, name)))
    return frozenset(name for name in differ if '"object:' not in before[name])


def needs_new_scores(earlier: Mapping[str, Any], config: Config) -> bool:
    return any(on_resume(type(config), name) is OnResume.RESCORED for name in changed(earlier, config))


def require_allowed(earlier: Mapping[str, Any], algorithm: str, config: Config, file: Path) -> None:
    """Refuses a setting that has changed, unless the change will take effect. `file` is the config's."""
    names = sorted(
        each for each in changed(earlier, config) if on_resume(type(config), each) is OnResume.FIXED
    )
    values = {name: _plain(getattr(config, name)) for name in names}
    # A class of the user's may have moved to another file.
    if earlier.get("algorithm", algorithm) != algorithm and ":" not in earlier["algorithm"] + algorithm:
        values = {"algorithm": algorithm}
    if values:
        found = "; ".join(
            f"{name} is {json.dumps(value):.60}, but was {json.dumps(_plain(earlier[name])):.60}"
            for name, value in values.items()
        )
        raise RunError(
            f"{' and '.join(values)} cannot change once a run has begun: {found}. "
            f"Leave the flag out, or start a new run. {file} must hold the old value. Was that edited?"
        )


def _names(config: Config) -> set[str]:
    return {field.name for field in dataclasses.fields(config)} - {"logger_options"}


def _plain(value: Any) -> Any:
    return to_jsonable_python(value, fallback=str, bytes_mode="hex")
