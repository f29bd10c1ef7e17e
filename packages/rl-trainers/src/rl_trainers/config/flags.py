"""One command-line flag for each field of a config."""

import argparse
import dataclasses
import json
import logging
import re
from typing import Any, Literal, get_args, get_origin

from ..errors import RunError, unknown
from . import other_names
from .base import Config, describe
from .changes import OnResume, on_resume
from .yaml_text import parse_yaml

_SETTING: dict[str, Any] = {"action": "append", "nargs": "*", "metavar": "V", "default": argparse.SUPPRESS}


def parse_with_settings(
    parser: argparse.ArgumentParser,
    arguments: list[str],
    config_type: type[Config],
    *,
    resuming: bool = False,
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The parser's own options, and the settings that were given.

    When `resuming`, the parser has `--steps` and `--device`, and the help lists only what can change.
    """
    described, own = describe(config_type), ("steps", "device") * resuming
    about = "The run keeps these changes." if resuming else "An env's preset may change these defaults."
    group = parser.add_argument_group("settings", about)
    for field in (each for each in dataclasses.fields(config_type) if each.name not in own):
        has_default = field.default is not dataclasses.MISSING and not resuming
        text = described[field.name][1] + (f" (default: {json.dumps(field.default)})" if has_default else "")
        hidden = resuming and on_resume(config_type, field.name) is OnResume.FIXED
        text = argparse.SUPPRESS if hidden else text.replace("%", "%%")
        group.add_argument(_flag(field.name), **_SETTING, help=text)
    words = [_normalized(word) for word in arguments]
    types = {name: info.annotation for name, (info, _) in described.items()}
    typed = {word.partition("=")[0] for word in words}
    for name in (other_names.SAME | other_names.INSTEAD).keys() - described.keys():
        if _flag(name) in typed:
            if (ours := other_names.our_name(name, described)) is None:
                other_names.translated({name: None}, described)  # It says what to give instead.
            types[name] = Any if name == "ent_coef" else types[ours or name]
            group.add_argument(_flag(name), **_SETTING, help=argparse.SUPPRESS)
    options, extra = parser.parse_known_args(words)
    if extra:
        name = extra[0].split("=")[0].removeprefix("--").replace("-", "_")
        if name in config_type.refused:
            return options, {name: None}
        flags = [*["--out", "--config"] * (not resuming), "--no-code", *map(_flag, described)]
        raise unknown(
            "flag", extra[0].split("=")[0], flags, f"`{parser.prog} {arguments[0]} --help` lists them."
        )
    given = {name: uses for name, uses in vars(options).items() if name in types and name not in own}
    return options, {name: _joined(name, uses, types[name]) for name, uses in given.items()}


def _joined(name: str, uses: list[list[str]], annotation: Any) -> Any:
    """A repeated flag adds to a list of names. Any other takes its last value, and says so."""
    values = [_value(name, words, annotation) for words in uses]
    if len(values) > 1 and _lists_names(annotation):
        return [each for value in values for each in (value if isinstance(value, list) else [value])]
    if any(value != values[-1] for value in values):
        logging.getLogger(__name__).warning(
            "%s is given %d times. The last counts.", _flag(name), len(values)
        )
    return values[-1]


def _lists_names(annotation: Any) -> bool:
    tuples = [each for each in (annotation, *get_args(annotation)) if get_origin(each) is tuple]
    return any(get_args(each)[0] is str or get_origin(get_args(each)[0]) is Literal for each in tuples)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _normalized(word: str) -> str:
    """Accepts `--num_envs`, and keeps argparse from taking a value such as `-1e3` for a flag."""
    if word.startswith("--"):
        name, equals, value = word.partition("=")
        return name.replace("_", "-") + equals + value
    return f" {word}" if re.fullmatch(r"-[\d.]+e[+-]?\d+", word) else word


def _value(name: str, words: list[str], annotation: Any) -> Any:
    """Values are YAML. A list may also be typed as `64 64` or `64,64`, and a bare switch means true."""
    if not words:
        if annotation is bool:
            return True
        raise RunError(f"{_flag(name)} needs a value.")
    text = " ".join(words)
    if annotation is str or (annotation == str | None and text != "null"):
        return text
    if name == "stop_strings" and not text.startswith(('["', "['", "[]")):
        return words  # any character may belong to one
    if annotation == str | tuple[str, ...] | None and text != "null" and not text.startswith("["):
        return words if len(words) > 1 else text  # one name, or several
    if annotation == tuple[str, ...] and any(":" in word for word in words) and not text.startswith("["):
        return words  # such as `browser:a.org,b.org`, where commas and spaces belong to the item
    is_list = any(get_origin(each) is tuple for each in (annotation, *get_args(annotation)))
    if is_list and text != "null" and not text.startswith("["):
        text = f"[{', '.join(text.replace(',', ' ').split())}]"
    return parse_yaml(text, _flag(name))
