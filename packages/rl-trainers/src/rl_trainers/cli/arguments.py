"""Arguments that several commands take."""

import argparse
import os
from pathlib import Path

from ..errors import RunError


def count(text: str) -> int:
    """A whole number, which may be typed as 1e6. Argparse shows this function's name in its message."""
    number = float(text)
    if number < 0 or not number.is_integer():
        raise ValueError(text)
    return int(number)


def require_algorithm_first(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """The algorithm decides which flags there are, so without one only the general help can be shown."""
    if not arguments or arguments[0] in ("-h", "--help"):
        parser.parse_args(arguments)
    if arguments[0].startswith("-"):
        raise RunError(f"Name the algorithm first, as in `{parser.prog} ppo --env CartPole-v1`.")


def add_no_code(parser: argparse.ArgumentParser) -> None:
    """For a command that opens a run or a config file. Call `check_no_code` before it is opened."""
    text = "Refuse a run or config that names any Python code, such as an env in a file."
    parser.add_argument("--no-code", action="store_true", help=text)


def check_no_code(options: argparse.Namespace, *paths: str | os.PathLike | None) -> None:
    """Takes `no_code` out of `options`. If it was given, refuses any of `paths` that names code."""
    if vars(options).pop("no_code"):
        from ..config.named_code import require_no_code

        for path in filter(None, paths):
            require_no_code(Path(path))


def parse_for_run(
    parser: argparse.ArgumentParser, arguments: list[str], *, scores: bool = False
) -> argparse.Namespace:
    """In place of `parse_args`, for a command whose argument `run` is a run folder: adds `--no-code`.

    A run without any checkpoint has random weights. A command that `scores` them refuses it.
    """
    add_no_code(parser)
    options = parser.parse_args(arguments)
    check_no_code(options, options.run)
    if options.run and Path(options.run, "config.yaml").is_file():
        from ..runs.run_folder import RunFolder

        RunFolder(Path(options.run)).require_checkpoint(or_warn=not scores)
    return options
