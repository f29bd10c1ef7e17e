"""One command-line flag for each field of a config."""

import argparse
import dataclasses
import json
import re
from typing import Any, get_args, get_origin

from .config import Config, describe
from .errors import RunError, unknown
from .settings import parse_yaml


def parse_with_settings(
    parser: argparse.ArgumentParser, arguments: list[str], config_type: type[Config]
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The parser's own options, and the settings that were given."""
    described = describe(config_type)
    group = parser.add_argument_group("settings", "An env's preset may change these defaults.")
    for field in dataclasses.fields(config_type):
        has_default = field.default is not dataclasses.MISSING
        text = described[field.name][1] + (f" (default: {json.dumps(field.default)})" if has_default else "")
        group.add_argument(
            _flag(field.name), nargs="*", metavar="V", default=argparse.SUPPRESS, help=text.replace("%", "%%")
        )
    options, extra = parser.parse_known_args([_normalized(word) for word in arguments])
    if extra:
        name = extra[0].split("=")[0].removeprefix("--").replace("-", "_")
        if name in config_type.refused:
            return options, {name: None}
        flags = ["--out", "--config", *map(_flag, described)]
        raise unknown(
            "flag", extra[0].split("=")[0], flags, f"`{parser.prog} {arguments[0]} --help` lists them."
        )
    given = {name: words for name, words in vars(options).items() if name in described}
    return options, {
        name: _value(name, words, described[name][0].annotation) for name, words in given.items()
    }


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
    if annotation == tuple[str, ...] and any(":" in word for word in words) and not text.startswith("["):
        return words  # such as `browser:a.org,b.org`, where commas and spaces belong to the item
    is_list = any(get_origin(each) is tuple for each in (annotation, *get_args(annotation)))
    if is_list and text != "null" and not text.startswith("["):
        text = f"[{', '.join(text.replace(',', ' ').split())}]"
    return parse_yaml(text, _flag(name))
