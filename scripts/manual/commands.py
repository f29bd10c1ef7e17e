"""The reference of the `rl` command, read from the parsers that it builds for `--help`."""

import argparse
import io
import re
from contextlib import redirect_stdout, suppress
from functools import cache
from unittest import mock

import rl_trainers

from .text import escaped, table

# Flags that give a command another set of arguments.
_MODES = {"evolve": ["--resume", "--plot"]}


def printed(*words: str) -> str:
    with redirect_stdout(io.StringIO()) as output:
        rl_trainers.main(words)
    return output.getvalue()


def parser_of(*words: str) -> argparse.ArgumentParser:
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as show,
        suppress(SystemExit),
    ):
        rl_trainers.main([*words, "--help"])
    return show.call_args.args[0]


@cache
def commands() -> dict[str, str]:
    """Each command's name and its line of help."""
    return dict(re.findall(r"^  (\w+) +(.+)", printed("--help"), re.M))


def _row(action: argparse.Action) -> tuple[str, str]:
    value = action.metavar or action.dest.upper()
    typed = " ".join([*action.option_strings[-1:], *[value] * (action.nargs != 0)])
    choices = f" One of {', '.join(f'`{each}`' for each in action.choices)}." if action.choices else ""
    required = " Required." if action.required and action.option_strings else ""
    return f"`{typed}`", escaped((action.help or "") % vars(action)) + choices + required


def _arguments(parser: argparse.ArgumentParser) -> str:
    rows = [_row(action) for action in parser._actions if action.dest != "help"]
    return table(["Argument", "Meaning"], rows) if rows else ""


def page() -> str:
    rows = [(f"[`rl {name}`](#rl-{name})", escaped(summary)) for name, summary in commands().items()]
    parts = [table(["Command", "What it does"], rows)]
    for name, summary in commands().items():
        parser = parser_of(name)
        usage = re.sub(r"^(usage: | {7})", "", parser.format_usage(), flags=re.M)
        parts += [f"## rl {name}\n", f"{escaped(summary)} {escaped(parser.epilog or '')}\n"]
        parts += [f"```text\n{usage}```\n", _arguments(parser)]
        if "--SETTING" in usage:
            parts.append("`--SETTING` stands for any of the algorithm's [settings](settings.md).\n")
        for flag in _MODES.get(name, ()):
            parts += [f"### rl {name} {flag}\n", _arguments(parser_of(name, flag, "FOLDER"))]
    return "\n".join(parts)
