"""Finds the code that a run's files name, without importing any of it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import RunError
from .settings import read_settings

_FILES = ("config.yaml", "evolution.yaml")
_DATA = {"dataset", "dataset_options", "held_out_file", "model", "tokenizer", "columns", "logger_options"}
_DATA |= {"stop_strings", "system_prompt", "rethink_prompt", "template_options"}
"""Settings that are never imported, though their text may look like `module:name`. Any other may be."""
_NO_MODULE = {"task": ("hub:",), "reward": ("model:", "judge:"), "tools": ("browser:",)}
_NAME = re.compile(r"(.*\.py|[^\W\d][\w.]*):([^\W\d][^:]*)?", re.S)
"""`module:name` and `file.py:name`, but neither `cuda:1` nor a URL."""
_SHOWN = 5


def require_no_code(path: Path) -> None:
    """Refuses a config file that names code, and a folder that holds or refers to a run with one."""
    if named := list(dict.fromkeys(_in_files(path, set()))):
        more = f"; and {len(named) - _SHOWN} more" * (len(named) > _SHOWN)
        raise RunError(f"{path} names code, and --no-code forbids that: {'; '.join(named[:_SHOWN])}{more}.")


def _in_files(path: Path, seen: set[Path]) -> Iterator[str]:
    if path.resolve() in seen:
        return
    seen.add(path.resolve())
    files = [path] if path.is_file() else [path / name for name in _FILES if (path / name).is_file()]
    for file in files:
        settings = read_settings(file)
        for name, value in settings.items():
            yield from (f"{name} names {each!r:.200}" for each in _in_value(name, value))
        if earlier := settings.get("init_from"):
            # It may lead on to one of that run's checkpoints.
            start = Path(str(earlier)).expanduser()
            for folder in (start, *(each.parent for each in start.parents if each.name == "checkpoint")):
                yield from _in_files(folder, seen)
        if settings.get("algorithm") == "fqe":
            yield from _in_files(Path(str(settings.get("policy"))).expanduser(), seen)
        if file.name == "evolution.yaml":
            for member in (path / "best", *sorted(path.glob("members/*"))):
                yield from _in_files(member, seen)


def _in_value(setting: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key, each in value.items():
            # These make transformers or vLLM import code.
            if each and re.fullmatch(r"trust_remote_code|\w+_cls", str(key)):
                yield f"{key}: {each}"
            yield from _in_value(setting, [key, each])
    elif isinstance(value, list | tuple | set):
        for each in value:
            yield from _in_value(setting, each)
    elif isinstance(value, str | bytes) and setting not in _DATA:
        text = value.decode(errors="replace") if isinstance(value, bytes) else value
        if _is_code(setting, text):
            yield text


def _is_code(setting: str, text: str) -> bool:
    if text.startswith(_NO_MODULE.get(setting, ())):
        return False
    if setting == "task":
        return ":" in text.removeprefix("env:") and "://" not in text
    if setting in ("algorithm", "env", "eval_env", "encoder", "environment", "reward", "tools"):
        return ":" in text or (setting, text) == ("tools", "python")
    return _NAME.fullmatch(text) is not None
