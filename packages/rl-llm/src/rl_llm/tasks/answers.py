"""Reward functions that compare a reply with the row's `answer`."""

import re
from fractions import Fraction
from typing import Any

_MAX_DIGITS = 1000
# A minus is a sign only where it cannot be a subtraction, and a comma only joins groups of three digits.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?")


def final_answer(text: str) -> str:
    """What a reply marks as its answer, by `<answer>` tags or after `####`; else all after `</think>`."""
    text = text.rpartition("</think>")[2]
    return text.rpartition("<answer>")[2].partition("</answer>")[0].rpartition("####")[2].strip()


def exact(completion: str, answer: Any) -> float:
    """1 if the reply is the answer, or one of a list of them, apart from case, spacing and a full stop."""

    def plain(text: Any) -> str:
        return " ".join(final_answer(str(text)).casefold().split()).removesuffix(".")

    return float(plain(completion) in map(plain, answer if isinstance(answer, list) else [answer]))


def number(completion: str, answer: Any, *, position: str = "last") -> float:
    """1 if the `"last"`, `"first"` or `"only"` number in the reply equals the answer."""
    if position not in ("last", "first", "only"):
        raise ValueError(f"Found {position=}, but need 'last', 'first' or 'only'.")
    expected, found = (
        as_number(answer),
        _NUMBER.findall(final_answer(completion).replace("\N{MINUS SIGN}", "-")),
    )
    if not found or (position == "only" and len(found) > 1):
        return 0.0
    given = found[-1 if position == "last" else 0]
    return float(len(given) <= _MAX_DIGITS and as_number(given) == expected)


def as_number(answer: Any) -> Fraction:
    """The value of an answer such as `12`, `"-0.5"`, `1e-07` or `"1,200"`."""
    text = final_answer(str(answer)).replace("\N{MINUS SIGN}", "-").removeprefix("+")
    if not re.fullmatch(rf"\$?{_NUMBER.pattern}([eE][-+]?\d{{1,3}})?", text):
        raise ValueError(f"Found the answer {answer!r:.80}, but need a number such as -1234.5.")
    return Fraction(text.replace(",", "").replace("$", ""))
