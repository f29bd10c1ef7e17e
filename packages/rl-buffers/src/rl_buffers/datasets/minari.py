"""Minari datasets, read and written through the `minari` package."""

import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ..extras import require
from ..fields import REWARD, TERMINATED, TRUNCATED
from ..leaves import nest
from .steps import Columns, DatasetError, as_bytes, complete, episode, under

_ROLES = ("observation", "action")
_LONGEST_TEXT = 1024


def _minari() -> Any:
    return require("minari", "A Minari dataset", install="'minari[hdf5,hf]' pillow")


def locate(dataset_id: str) -> Path:
    """The dataset's folder. Minari downloads one that it does not have."""
    return Path(_minari().load_dataset(dataset_id, download=True).storage.data_path)


def _opened(path: Path) -> Any:
    return _minari().MinariDataset(path / "data" if (path / "data").is_dir() else path)


def spaces_of(path: Path) -> tuple[Any, Any]:
    dataset = _opened(path)
    return dataset.observation_space, dataset.action_space


def read_minari(path: Path) -> Iterator[Columns]:
    dataset = _opened(path)
    for found in dataset.iterate_episodes():
        steps = len(found.rewards)
        infos = under(("info",), found.infos or {})
        # An info has a row for the reset too.
        infos = {
            k: x
            for k, x in infos.items()
            if x.dtype.kind in "biuf" and x.shape[:1] in ((steps,), (steps + 1,))
        }
        more = {key: values[:steps] for key, values in infos.items()}
        more |= {("next", *key): values[1:] for key, values in infos.items() if len(values) > steps}
        for key, values in infos.items():
            if key[1] in ("action_mask", "action_masks"):
                more["action_mask", *key[2:]] = values[:steps]
                more |= {("next", "action_mask", *key[2:]): values[1:]} if len(values) > steps else {}
        where, terminated = f"{path}, episode {found.id}", bool(found.terminations[-1:].any())
        seen = _with_text(found.observations, dataset.observation_space, as_bytes)
        columns = episode(where, seen, found.actions, found.rewards, terminated, more)
        yield complete(where, columns | {TERMINATED: found.terminations, TRUNCATED: found.truncations})


def _with_text(value: Any, space: Any, convert: Callable[[Any, int], Any]) -> Any:
    """Converts the values of each Text space, given the bytes that one may need."""
    if isinstance(value, dict):
        return {name: _with_text(part, space[name], convert) for name, part in value.items()}
    if isinstance(value, tuple) and hasattr(space, "spaces"):
        return tuple(_with_text(*each, convert) for each in zip(value, space.spaces, strict=True))
    if not hasattr(space, "character_set"):
        return value
    widest = max((len(character.encode()) for character in space.character_set), default=1)
    return convert(value, min(max(space.max_length * widest, 1), _LONGEST_TEXT))


def _strings(rows: np.ndarray, _: int) -> list[str]:
    return [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in rows]


def write_minari(dataset_id: str, episodes: Iterable[Columns], **options: Any) -> None:
    """`options` go to `create_dataset_from_buffers`. Without `env` or spaces, these are unbounded boxes."""
    minari, episodes = _minari(), iter(episodes)
    folder = minari.storage.get_dataset_path(dataset_id)
    if folder.exists():
        raise DatasetError(f"Minari already has a dataset {dataset_id}, in {folder}. Choose another id.")
    first = next(episodes)
    if options.get("env") is None:
        options = {f"{role}_space": _space(nest(first)[role]) for role in _ROLES} | options
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(is set to None|env_spec is None)")
            dataset = minari.create_dataset_from_buffers(dataset_id, [], **{"jpeg_encoding": False} | options)
        dataset.storage.update_episodes(_buffer(dataset, steps) for steps in chain([first], episodes))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _space(value: Any) -> Any:
    spaces = require("gymnasium.spaces", "A Minari dataset", install="gymnasium")
    if isinstance(value, dict):
        return spaces.Dict({name: _space(part) for name, part in value.items()})
    if value.dtype.kind in "iu":
        return spaces.Box(np.iinfo(value.dtype).min, np.iinfo(value.dtype).max, value.shape[1:], value.dtype)
    low, high = (0, 1) if value.dtype == bool else (-np.inf, np.inf)
    return spaces.Box(low, high, value.shape[1:], value.dtype)


def _buffer(dataset: Any, steps: Columns) -> Any:
    shown = [key for key in steps if key[0] in ("observation", "action_mask")]
    seen = nest({key: np.concatenate((steps[key], steps["next", *key][-1:])) for key in shown})
    space = dataset.observation_space
    return _minari().data_collector.EpisodeBuffer(
        observations=_with_text(_arranged(seen.pop("observation"), space), space, _strings),
        actions=_arranged(nest(steps)["action"], dataset.action_space),
        rewards=steps[REWARD],
        terminations=steps[TERMINATED],
        truncations=steps[TRUNCATED],
        infos=seen,
    )


def _arranged(value: Any, space: Any) -> Any:
    """The parts of a tuple space have the keys "0", "1", ..., and Minari wants a tuple again."""
    if not isinstance(value, dict):
        return value
    if isinstance(space.spaces, tuple):
        return tuple(_arranged(value[str(place)], part) for place, part in enumerate(space.spaces))
    return {name: _arranged(part, space[name]) for name, part in value.items()}
