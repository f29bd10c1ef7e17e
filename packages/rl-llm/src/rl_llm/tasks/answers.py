"""Reward functions that compare a reply with the row's `answer`."""

import re
import threading
from fractions import Fraction
from typing import Any

from ..conversations.rows import require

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
    """The value of an answer such as `12`, `"-0.5"` or `"1,200"`."""
    text = final_answer(str(answer)).replace("\N{MINUS SIGN}", "-").removeprefix("+")
    if not isinstance(answer, float) and not _NUMBER.fullmatch(text.removeprefix("$")):
        raise ValueError(f"Found the answer {answer!r:.80}, but need a number such as -1234.5.")
    return Fraction(text.replace(",", "").replace("$", ""))


def math(completion: str, answer: Any) -> float:
    """1 if math-verify finds the reply's answer equal to the row's, as numbers, expressions or sets."""
    verifier = require("math_verify", "math-verify")
    # Its time limit is an alarm signal, which only the main thread can set.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    gold = final_answer(str(answer))
    expected = verifier.parse(
        gold if "$" in gold or "\\boxed" in gold else f"${gold}$", parsing_timeout=seconds
    )
    if not expected:
        raise ValueError(f"math-verify cannot read the answer {gold!r:.80}")
    given = verifier.parse(final_answer(completion), parsing_timeout=seconds)
    return float(verifier.verify(expected, given, timeout_seconds=seconds))
