"""Arguments that several commands take."""

import argparse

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
