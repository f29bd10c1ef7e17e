"""Opens a run folder: its settings with any changes, and the newest checkpoint that is whole."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..config import comparing, other_names, registry, settings
from ..config.base import Config, describe
from ..config.named_code import require_no_code
from ..errors import Damaged, RunError
from ..optim import distributed
from ..runs.checkpoints import STATE
from ..runs.run_folder import RunFolder
from ..runs.state_file import load_state


class Opened(NamedTuple):
    folder: RunFolder
    name: str
    config: Config
    replaced: dict[str, Any]
    """What config.yaml says of the settings that were given anew. A checkpoint of format 1 has no record."""


def open_run(run: Path, changes: Mapping[str, Any], *, no_code: bool) -> Opened:
    folder = RunFolder.open(run)
    if no_code:
        require_no_code(run)
    changes = dict(changes)
    own = changes.pop("algorithm", None)
    name, saved = settings.read_saved(folder.config, own and registry.name_of(own))
    config_type = registry.find(name).Config
    changes = other_names.translated(changes, describe(config_type))
    origins = dict.fromkeys(saved.keys() - changes.keys(), f" in {folder.config}")
    config = settings.validate(name, config_type, saved | changes, origins)
    defaults = {each.name: _default(each) for each in dataclasses.fields(config_type)}
    return Opened(folder, name, config, {key: (defaults | saved)[key] for key in changes})


def _default(field: dataclasses.Field) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def read_state(file: Path, config: Config) -> Any:
    """A rank that will hold a shard of the weights reads no more than that."""
    return load_state(file, own_rows=getattr(config, "shard", False) and distributed.world_size() > 1)


def read_checkpoint(opened: Opened, which: int | str | None) -> tuple[Path, dict[str, Any]] | None:
    """The file and the state of `which`, by default the newest. None for a run that has not begun."""
    found = _newest(opened) if which is None else None
    if which is not None:
        found = (file := opened.folder.checkpoints.state_file(which)), read_state(file, opened.config)
    if found:
        earlier = comparing.earlier_settings(found[1], found[0]) or opened.replaced
        comparing.require_allowed(earlier, opened.name, opened.config, opened.folder.config)
    return found


def _newest(opened: Opened) -> tuple[Path, dict[str, Any]] | None:
    folder = opened.folder
    folder.require_checkpoint_if_trained()
    # Read first: a run that is training writes it after each checkpoint.
    saved, faults = folder.steps_saved(), []
    for checkpoint in reversed(folder.checkpoints.all()):
        try:
            state = read_state(checkpoint / STATE, opened.config)
        except Damaged as error:
            if not checkpoint.exists():  # A run that is training has just pruned it.
                return _newest(opened)
            faults.append(str(error))
            continue
        if faults or saved > int(checkpoint.name):
            say_going_back(faults or [f"The checkpoint of step {saved:,} is gone."], checkpoint)
        return checkpoint / STATE, state
    if faults:
        raise none_left(faults, folder)
    return None


def say_going_back(faults: list[str], checkpoint: Path) -> None:
    untrained = ", whose weights are untrained" * (checkpoint.name == "0")
    if not distributed.rank():
        line = f"{faults[0]} Using the earlier checkpoint {checkpoint}{untrained}."
        logging.getLogger(__name__).warning(line)


def none_left(faults: list[str], folder: RunFolder) -> RunError:
    return Damaged(f"{faults[0]} The run has no whole checkpoint before it. {folder.what_is_left()}")
