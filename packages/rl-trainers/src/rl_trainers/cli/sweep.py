"""`rl sweep`."""

import argparse
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..config.flags import parse_with_settings
from ..config.registry import find
from ..config.settings import parse_yaml
from ..errors import RunError
from ..reporting.extras import require
from ..sweeps.plan import Options, Plan, option_help, require_setting, takes_list, underscored
from .arguments import add_no_code, check_no_code

_USAGE = """rl sweep ALGORITHM ... --env ID ... --seed N ... --out FOLDER [--SETTING VALUE ...]
       rl sweep FILE.yaml --out FOLDER
       rl sweep ALGORITHM --env ID --ranges '{lr: [1e-5, 1e-2]}' --trials N --out FOLDER"""
_SETTINGS = (
    "Any setting of `rl train ALGORITHM --help` takes several values here, and every combination is run."
)


def sweep(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    parser.usage, parser.epilog = _USAGE, _SETTINGS
    parser.add_argument("algorithms", metavar="ALGORITHM", nargs="*", help="Of `rl list`; or the YAML file.")
    parser.add_argument("--out", metavar="FOLDER", type=Path, help="The sweep's folder. It may exist.")
    parser.add_argument("--config", metavar="FILE", type=Path, help="A YAML file of settings. Flags beat it.")
    add_no_code(parser)
    for name, text in option_help().items():
        kind: dict[str, Any] = (
            {"action": "store_true"} if getattr(Options(), name) is False else {"metavar": "V"}
        )
        parser.add_argument(_flag(name), default=argparse.SUPPRESS, help=text, **kind)
    own, words = _split(arguments, [*option_help(), "out", "config", "no_code", "help"])
    given = parser.parse_args(own)

    files = [Path(word) for word in given.algorithms if word.lower().endswith((".yaml", ".yml"))]
    algorithms = [word for word in given.algorithms if Path(word) not in files]
    if len(files := [*files, *filter(None, [given.config])]) > 1:
        raise RunError(f"A sweep takes one file, but has {files[0]} and {files[1]}.")
    file = files[0] if files else None
    check_no_code(given, file)
    options = {name: _option(name, value) for name, value in vars(given).items() if name in option_help()}
    algorithms = Plan.algorithms_of(algorithms, file)
    axes = {name: _values(name, each, algorithms) for name, each in words.items()}
    plan = Plan.of(algorithms, file, axes, options)
    if given.out is None:
        raise RunError("Name the sweep's folder with --out. Given again, the command goes on in it.")
    return _run(plan, given.out)


def _run(plan: Plan, out: Path) -> int:
    from ..sweeps.sweep import Sweep

    kind = Sweep
    if plan.options.searches:
        require("A search", "optuna")
        from ..sweeps.search import Search

        kind = Search
    sweep = kind(plan, out)
    print(sweep.run(), f"\nEach run has a row in {out / 'results.csv'}", sep="\n")
    if plan.options.searches:
        print(
            "To train the winner: rl train",
            shlex.join([plan.algorithms[0], "--config", str(out / "best.yaml")]),
        )
    if sweep.failed:
        first = sweep.failed[0]
        print(
            f"error: {len(sweep.failed)} failed, the first being {first.name}: {first.error}", file=sys.stderr
        )
    return int(bool(sweep.failed))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _split(arguments: list[str], own_names: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The sweep's own arguments, and the words that follow each setting's flag."""
    own: list[str] = []
    settings: dict[str, list[str]] = {}
    taker = own
    for word in arguments:
        if not word.startswith("--"):
            (own if word == "-h" else taker).append(word)
            continue
        flag, equals, value = word[2:].partition("=")
        if (name := underscored(flag)) in settings:
            raise RunError(f"--{flag} is given twice. Put all its values after one flag.")
        taker = own if name in own_names else settings.setdefault(name, [])
        taker += [_flag(name)] * (taker is own) + [value] * bool(equals)
    return own, settings


def _option(name: str, value: Any) -> Any:
    return parse_yaml(value, _flag(name)) if isinstance(value, str) and name != "metric" else value


def _values(name: str, words: list[str], algorithms: Sequence[str]) -> list[Any]:
    """Each word is a value, except that `--hidden 64 64` is one list, as it is for `rl train`."""
    algorithm = require_setting(name, algorithms)[0]
    if "." in name:
        return [parse_yaml(word, f"--{name}") for word in words]
    several = not takes_list(name, algorithms) or (
        all(re.fullmatch(r"\[.*\]|null", word) for word in words)
        or any(re.fullmatch(r"\d+(,\d+)+", word) for word in words)
    )
    uses = [[word] for word in words] if several and words else [words]
    return [_parsed(algorithm, name, use) for use in uses]


def _parsed(algorithm: str, name: str, words: list[str]) -> Any:
    parser = argparse.ArgumentParser("rl train")
    parser.add_argument("algorithm")
    return parse_with_settings(parser, [algorithm, _flag(name), *words], find(algorithm).Config)[1][name]
