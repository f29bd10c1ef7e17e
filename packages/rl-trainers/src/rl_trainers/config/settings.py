"""Turns flags, a YAML file and a preset into one validated config, and a config back into YAML."""

import dataclasses
import io
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from ruamel.yaml import YAML, YAMLError

from ..errors import RunError, unknown
from ..runs import migrations
from . import other_names, registry, zoo
from .base import Config, describe
from .implied import implied
from .yaml_text import parse_yaml as parse_yaml
from .yaml_text import read_yaml


def read_settings(path: Path) -> dict[str, Any]:
    """The settings in a config file, which may be the `config.yaml` of a run."""
    settings = read_yaml(path)
    if settings is None:
        return {}
    if not isinstance(settings, dict):
        raise RunError(f"{path} should hold lines of `key: value`, with a space after the colon.")
    was_saved, version = "format" in settings, settings.pop("format", migrations.FORMAT)
    settings = migrations.upgraded(_with_underscores(settings, str(path)), version, path, migrations.SETTINGS)
    return _Saved(settings) if was_saved else settings


class _Saved(dict[str, Any]):
    """Settings that a run wrote: all that its release had."""


def _completed(settings: dict[str, Any], config_type: type[Config]) -> dict[str, Any]:
    """A config's `completed` says what runs did before a setting existed, where that is not its default."""
    return getattr(config_type, "completed", dict)(settings) if isinstance(settings, _Saved) else settings


def read_saved(path: Path, algorithm: str | None = None) -> tuple[str, dict[str, Any]]:
    """The algorithm and the other settings in the config of a run or a population.

    `algorithm` stands in for the one that the file names, as a class that was given from Python must.
    """
    saved = read_settings(path)
    if "algorithm" not in saved:
        raise RunError(f"{path} does not say what was trained. Add a line such as `algorithm: ppo`.")
    algorithm = algorithm or str(saved["algorithm"])
    del saved["algorithm"]
    return algorithm, _completed(saved, registry.find(algorithm).Config)


def _with_underscores(settings: Mapping[Any, Any], origin: str) -> dict[str, Any]:
    """People copy flag names, with their hyphens, into files."""
    renamed: dict[str, Any] = {}
    for key, value in settings.items():
        name = str(key).replace("-", "_")
        if name in renamed:
            raise RunError(f"{origin} sets {name!r} twice.")
        renamed[name] = value
    return renamed


@cache
def presets() -> list[dict[str, Any]]:
    return parse_yaml(Path(__file__).with_name("presets.yaml").read_bytes(), "presets.yaml")


def preset(algorithm: str, env: object) -> dict[str, Any]:
    """Tuned settings for `algorithm` on `env`, or none."""
    settings: dict[str, Any] = {}
    for entry in presets():
        if algorithm in entry["algorithms"] and any(fnmatchcase(str(env), name) for name in entry["envs"]):
            settings |= entry["settings"]
    return settings


def resolve(algorithm: str, config_type: type[Config], file: Path | None, flags: Mapping[str, Any]) -> Config:
    """Flags beat the file, which beats the preset for the env, which beats the defaults."""
    names = describe(config_type)
    flags = other_names.translated(flags, names)
    if file and zoo.is_zoo_file(file):
        from_file = zoo.read(file, algorithm, flags)
    else:
        from_file = _completed(read_settings(file), config_type) if file else {}
    named = from_file.pop("algorithm", algorithm)
    if named != algorithm:
        raise RunError(f"{file} is a config for {named}, not for {algorithm}.")
    from_file = other_names.translated(from_file, names, f" in {file}")
    given = from_file | flags
    origins = {name: f" in {file}" for name in from_file if name not in flags}
    given = implied(algorithm, config_type, given, read_settings) | given
    env = given.get("env")
    tuned = preset(algorithm, env if isinstance(env, str) else "")
    if "schedules" in tuned:  # One of them would override a value that is given.
        tuned["schedules"] = {name: each for name, each in tuned["schedules"].items() if name not in given}
    # A config may have defaults that depend on what is chosen.
    chosen = getattr(config_type, "_with_defaults", dict)(tuned | given)
    return validate(algorithm, config_type, chosen, origins)


def validate(
    algorithm: str, config_type: type[Config], settings: Mapping[str, Any], origins: Mapping[str, str]
) -> Config:
    """Builds the config, or says what is wrong with the first bad setting and where it came from."""
    names = describe(config_type)
    for name in settings:
        if name in config_type.refused:
            raise RunError(f"{algorithm} has no {name}: it {config_type.refused[name]}.")
        if name not in names:
            hint = f"`rl train {algorithm} --help` lists the settings."
            hint += " If a later release wrote the file, upgrade rl-trainers." * (name in origins)
            raise unknown(f"setting{origins.get(name, '')}:", name, names, hint)
    try:
        return TypeAdapter(config_type).validate_python(settings)
    except ValidationError as errors:
        error = errors.errors()[0]
        reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if not error["loc"]:
            raise RunError(reason) from None
        name = str(error["loc"][0])
        if error["type"] == "missing":
            raise RunError(f"{algorithm} needs --{name.replace('_', '-')}. {names[name][1]}") from None
        reason = reason.replace("a valid tuple", "a list, such as [64, 64]")
        raise RunError(f"{name}{origins.get(name, '')} is {settings[name]!r:.80}, but {reason}.") from None


def to_yaml(algorithm: str, config: Config) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.representer.sort_base_mapping_type_on_output = False
    # The label of a Python object is a subclass of str.
    yaml.representer.add_multi_representer(str, lambda writer, label: writer.represent_str(str(label)))
    try:
        yaml.dump(migrations.stamped({"algorithm": algorithm} | dataclasses.asdict(config)), text)
    except (YAMLError, RecursionError) as error:
        raise RunError(f"Settings must be plain numbers, text, lists and dicts: {error}") from None
    return text.getvalue()
