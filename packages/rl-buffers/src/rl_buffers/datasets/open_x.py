"""Open X-Embodiment: RLDS episodes in the TFRecord files of a TFDS folder, read without TensorFlow."""

import io
import json
import warnings
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..extras import require
from ..fields import Key, is_under
from ..leaves import nest
from .steps import Columns, DatasetError, episode, require_names, require_rows

_PURPOSE = "Reading Open X-Embodiment"
_CORE = ("observation", "action", "reward", "is_first", "is_last", "is_terminal")


def read_open_x(
    path: Path, *, split: str = "train", exclude: Sequence[str] = (), keep_last: bool = False
) -> Iterator[Columns]:
    """`exclude` names features to leave out, such as `observation/wrist_image`.

    With `keep_last`, an episode's last row is a step too, whose own observation stands in for the next.
    """
    tfrecord = require("tfrecord", _PURPOSE)
    described = json.loads((path / "features.json").read_bytes())
    top = described.get("featuresDict", {}).get("features", {})
    require_names(str(path / "features.json"), top, "steps")
    features = {
        key: feature
        for key, feature in _leaves(top["steps"]["sequence"]["feature"], ())
        if not any(is_under(key, tuple(name.split("/"))) for name in exclude)
    }
    for file in _shards(path, split):
        for number, record in enumerate(tfrecord.tfrecord_iterator(str(file))):
            where = f"{file}, episode {number}"
            stored = tfrecord.example_pb2.Example.FromString(bytes(record)).features.feature
            if any(len(_values(each)) for name, each in stored.items() if name.startswith("steps/")):
                steps = {key: _decode(where, key, feature, stored) for key, feature in features.items()}
                yield _episode(where, _with_last_again(steps) if keep_last else steps)


def _shards(path: Path, split: str) -> list[Path]:
    files = sorted(path.glob(f"*-{split}.tfrecord*"))
    if not files:
        other = " Its shards are ArrayRecord files, which cannot be read." * any(path.glob("*.array_record*"))
        raise DatasetError(f"{path} has no TFRecord files of the split {split!r}.{other}")
    if (total := files[0].name.rpartition("-of-")[2]).isdecimal() and len(files) < int(total):
        warnings.warn(f"{path} has only {len(files)} of the {int(total)} shards of {split!r}.", stacklevel=1)
    return files


def _values(entry: Any) -> Any:
    return getattr(entry, entry.WhichOneof("kind") or "bytes_list").value


def _with_last_again(steps: Columns) -> Columns:
    longer = {key: np.concatenate((values, values[-1:])) for key, values in steps.items()}
    if ("reward",) in longer:
        longer["reward",][-1] = 0
    return longer


def _leaves(feature: dict[str, Any], key: Key) -> Iterator[tuple[Key, dict[str, Any]]]:
    if "featuresDict" not in feature:
        yield key, feature
    for name, part in feature.get("featuresDict", {}).get("features", {}).items():
        yield from _leaves(part, (*key, name))


def _decode(where: str, key: Key, feature: dict[str, Any], stored: Any) -> np.ndarray:
    """All steps of one feature lie end to end in one list of integers, floats or byte strings."""
    name = "/".join(key)
    require_names(where, stored, f"steps/{name}")
    values = _values(stored[f"steps/{name}"])
    about = feature.get("tensor") or feature.get("image") or {}
    dtype, encoding = about.get("dtype"), about.get("encoding", "none")
    shape = [int(size) for size in about.get("shape", {}).get("dimensions", [])]
    try:
        if "text" in feature or dtype == "string":
            return np.array([value.decode(errors="replace") for value in values], object).reshape(-1, *shape)
        if "image" in feature:
            return np.stack([_image(value, dtype, shape) for value in values])
        if encoding != "none":
            data = b"".join(zlib.decompress(value) if encoding == "zlib" else value for value in values)
            return np.frombuffer(data, dtype).reshape(-1, *shape)
        return np.array(values).astype(dtype).reshape(-1, *shape)
    except (ValueError, OSError) as error:
        advice = f"To leave it out, give exclude=[{name!r}]."
        raise DatasetError(f"{where}: {name} does not fit the shape {shape} ({error}). {advice}") from None


def _image(data: bytes, dtype: Any, shape: list[int]) -> np.ndarray:
    image = require("PIL.Image", _PURPOSE, install="pillow").open(io.BytesIO(data))
    pixels = np.asarray(image.convert("RGB") if shape[-1:] == [3] else image)
    # TFDS stores the four bytes of a float as the four channels of a PNG.
    pixels = pixels.view(dtype) if dtype == "float32" else pixels.astype(dtype)
    return pixels.reshape(*pixels.shape[:2], -1)


def _episode(where: str, steps: Columns) -> Columns:
    """The last row holds the final observation. Many robots' success is a reward there, which is kept."""
    rows = require_rows(where, {"/".join(key): values for key, values in steps.items()})
    other = {key for key, values in steps.items() if key[0] not in _CORE or values.dtype == object}
    info = {("info", *key): steps[key][:-1] for key in steps if key in other}
    core = nest(
        {
            key: values[:-1] if key[0] == "action" else values
            for key, values in steps.items()
            if key not in other
        }
    )
    require_names(where, core, "observation", "action")
    reward = np.array(core.get("reward", np.zeros(rows))).reshape(rows)
    reward[-2:-1] += np.nan_to_num(reward[-1:])
    terminated = "is_terminal" in core and bool(core["is_terminal"][-1])
    return episode(where, core["observation"], core["action"], reward[:-1], terminated, info)
