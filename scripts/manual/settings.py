"""The reference of settings: a page for each algorithm of `rl list`, from its config and its presets."""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import TypeAdapter
from ruamel.yaml import YAML

import rl_trainers
from rl_trainers.evolution import Population
from rl_trainers.extending import AgentConfig, find

from .commands import parser_of, printed
from .names import ROOT
from .text import escaped, table

_SHARED = {"Envs and networks": AgentConfig, "The run": rl_trainers.Config}
_TYPES = {"integer": "whole number", "boolean": "true or false", "string": "text", "object": "mapping"}


def page_of(algorithm: str) -> str:
    return f"reference/settings/{algorithm}.md"


@cache
def algorithms() -> dict[str, tuple[str, str]]:
    """Each algorithm's kind of actions and its summary."""
    rows = printed("list").partition("\n\n")[0].splitlines()[1:]
    return {name: (actions, summary) for name, actions, summary in (row.split(None, 2) for row in rows)}


def _help(*words: str) -> dict[str, str]:
    """Each argument's line of `--help`, without its default."""
    lines = {action.dest: (action.help or "").replace("%%", "%") for action in parser_of(*words)._actions}
    return {name: re.sub(r" \(default: .*\)$", "", line) for name, line in lines.items()}


def _value(value: Any) -> str:
    """As one would type it in a YAML file."""
    return f"`{value}`" if isinstance(value, str) and value else f"`{json.dumps(value)}`"


def _default(field: dataclasses.Field) -> str:
    if field.default_factory is not dataclasses.MISSING:
        return _value(field.default_factory())
    return "required" if field.default is dataclasses.MISSING else _value(field.default)


def takes(schema: dict[str, Any]) -> str:
    """What a JSON schema allows, in a few words."""
    if "anyOf" in schema:
        return ", or ".join(takes(option) for option in schema["anyOf"])
    if choices := schema.get("enum", [schema["const"]] if "const" in schema else []):
        return ", ".join(map(_value, choices))
    kind = schema.get("type", "anything")
    if kind == "array":
        return f"list: {takes(schema['items'])}" if schema.get("items") else "list"
    bounds = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
    bounds |= {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}  # Pydantic's names, after a validator.
    limits = [f"{sign}&nbsp;{schema[key]:,}" for key, sign in bounds.items() if schema.get(key, 1e9) < 1e9]
    return " ".join([_TYPES.get(kind, kind), " and ".join(limits)]).strip()


def _settings(config: type, names: Iterable[str], help_lines: dict[str, str]) -> str:
    fields, schema = config.__dataclass_fields__, TypeAdapter(config).json_schema()["properties"]
    rows = [
        (
            f"`{name}`",
            _default(fields[name]),
            f"{escaped(help_lines[name])} <small>{takes(schema[name])}</small>",
        )
        for name in names
    ]
    return f'<div class="settings" markdown>\n\n{table(["Setting", "Default", "Meaning"], rows)}\n</div>\n'


def _names(config: type) -> list[str]:
    return [field.name for field in dataclasses.fields(config)]


def _groups(config: type) -> dict[str, list[str]]:
    """A config's settings under their headings, the most particular first."""
    groups: dict[str, list[str]] = {}
    for name in _names(config):
        shared = [
            title for title, base in _SHARED.items() if issubclass(config, base) and name in _names(base)
        ]
        groups.setdefault(shared[-1] if shared else "Its own settings", []).append(name)
    return {title: groups[title] for title in ["Its own settings", *_SHARED] if title in groups}


@cache
def _all_presets() -> list[dict[str, Any]]:
    (file,) = Path(rl_trainers.__file__).parent.rglob("presets.yaml")
    return YAML(typ="safe").load(file)


def _presets(algorithm: str) -> list[str]:
    rows = [
        (
            ", ".join(map(_value, entry["envs"])),
            " ".join(f"`{name}: {json.dumps(value)}`" for name, value in entry["settings"].items()),
        )
        for entry in _all_presets()
        if algorithm in entry["algorithms"]
    ]
    text = "On these envs, other values replace the defaults. If several rows match, the later one wins.\n"
    return ["## Presets { data-search-exclude }\n", text, table(["Envs", "Settings"], rows)] if rows else []


def _ranges(config: type) -> list[str]:
    if "population" in config.refused:
        return []
    ranges: dict[str, Any] = {}
    for base in reversed(config.__mro__):
        ranges |= {**vars(base).get("tunable", {}), **vars(base).get("resizable", {})}
    rows = [
        (f"`{name}`", (", " if isinstance(ends[0], str) else " to ").join(map(_value, ends)))
        for name, ends in ranges.items()
        if ends and name.partition(".")[0] in _names(config)
    ]
    text = "[Evolution](../../evolution.md#ranges) searches these ranges, for the settings that a run uses.\n"
    return ["## Ranges for evolution { data-search-exclude }\n", text, table(["Setting", "Range"], rows)]


def _page(name: str) -> str:
    (actions, summary), algorithm = algorithms()[name], find(name)
    config, help_lines = algorithm.Config, _help("train", name)
    source = Path(inspect.getfile(algorithm)).resolve().relative_to(ROOT).as_posix()
    parts = [
        f"# {name}\n",
        f"{escaped(summary)}. Actions: [{actions}](../settings.md#algorithms). "
        f"Source: [{Path(source).name}](../../../{source}).\n",
        f"```sh\nrl train {name} --help\n```\n",
    ]
    for title, names in _groups(config).items():
        # The shared settings are found once, on the page that lists the algorithms.
        parts += [f"## {title}{' { data-search-exclude }' * (title in _SHARED)}\n"]
        parts += [_settings(config, names, help_lines)]
    if config.refused:
        rows = [(f"`{setting}`", escaped(f"It {reason}.")) for setting, reason in config.refused.items()]
        parts += ["## Refused settings { data-search-exclude }\n", table(["Setting", "Reason"], rows)]
    return "\n".join([*parts, *_presets(name), *_ranges(config)])


def pages() -> dict[str, str]:
    return {page_of(name): _page(name) for name in algorithms()}


def _of_populations() -> str:
    with TemporaryDirectory() as folder:
        config = type(Population.create("a2c", env="native/CartPole-v1", out=Path(folder) / "new").config)
    names = [name for name in _names(config) if name not in _names(find("a2c").Config)]
    return _settings(config, names, _help("evolve", "a2c"))


def index() -> str:
    rows = [
        (f"[`{name}`](settings/{name}.md)", actions, escaped(summary))
        for name, (actions, summary) in algorithms().items()
    ]
    shared = _groups(AgentConfig)
    fields = [pair for base in _SHARED.values() for pair in base.__pydantic_fields__.items()]
    help_lines = {name: field.description for name, field in fields if field.description}
    return "\n".join(
        [
            "## Algorithms\n",
            table(["Algorithm", "Actions", "What it is"], rows),
            escaped(printed("list").partition("\n\n")[2]) + "\n",
            "## The run\n",
            "Every algorithm has these. Its own page shows where it has another default.\n",
            _settings(AgentConfig, shared["The run"], help_lines),
            "## Envs and networks\n",
            "Every algorithm that acts in an env has these.\n",
            _settings(AgentConfig, shared["Envs and networks"], help_lines),
            "## Populations\n",
            "`rl evolve` takes these beside the algorithm's settings.\n",
            _of_populations(),
        ]
    )
