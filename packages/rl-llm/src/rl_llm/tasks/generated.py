"""Arithmetic and countdown problems, made offline from a seed."""

import ast
import operator
import random
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

from .answers import final_answer, number
from .episode import Prompt

_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_MAX_TERMS, _MAX_EXPRESSION = 20, 500
_COUNTDOWN = (
    "Use each of the numbers {numbers} once, with {operators} and parentheses, to make {target}. "
    "End your reply with the expression."
)
Generated = tuple[list[Prompt], Callable[..., float]]


def arithmetic(
    operators: str = "+",
    low: int = 0,
    high: int = 20,
    terms: int = 2,
    size: int = 2000,
    template: str = "What is {expression}?",
    check: str = "last",
    seed: int = 0,
) -> Generated:
    """Up to `size` different sums of `terms` numbers from `low` to `high`, with whole results.

    `check` says which number of the reply is its answer: "last", "first" or "only".
    """
    _check_options(operators, low, high, terms)
    number("", 0, position=check)

    def draw(generator: random.Random) -> tuple[str, dict[str, Any]] | None:
        values = [generator.randint(low, high) for _ in range(terms)]
        words = [f"({value})" if value < 0 else str(value) for value in values]
        expression = words[0] + "".join(f" {generator.choice(operators)} {word}" for word in words[1:])
        if (result := _whole_value(expression)) is None:
            return None
        data = {"expression": expression, "answer": result}
        # 3 + 4 is not held out if 4 + 3 is trained on.
        return _fill(template, expression=expression), {**data, "group": sorted(values)}

    return _distinct("arithmetic", draw, size, seed), partial(number, position=check)


def countdown(
    numbers: int = 3,
    low: int = 1,
    high: int = 20,
    operators: str = "+-*/",
    max_target: int = 100,
    size: int = 2000,
    template: str = _COUNTDOWN,
    seed: int = 0,
) -> Generated:
    """Up to `size` puzzles, all solvable: reach a target using each of `numbers` numbers once."""
    _check_options(operators, max(low, 0), high, numbers)

    def draw(generator: random.Random) -> tuple[str, dict[str, Any]] | None:
        values = [generator.randint(max(low, 0), high) for _ in range(numbers)]
        parts = [str(value) for value in values]
        while len(parts) > 1:
            place = generator.randrange(len(parts) - 1)
            parts[place : place + 2] = [f"({parts[place]} {generator.choice(operators)} {parts[place + 1]})"]
        target = _whole_value(parts[0])
        if target is None or not 0 < target <= max_target:
            return None
        values.sort()  # the order must not give the solution away
        text = _fill(
            template, numbers=", ".join(map(str, values)), operators=" ".join(operators), target=target
        )
        return text, {"numbers": values, "target": target, "solution": parts[0][1:-1], "group": values}

    return _distinct("countdown", draw, size, seed), partial(reaches_target, operators=operators)


def reaches_target(completion: str, numbers: Sequence[int], target: int, *, operators: str = "+-*/") -> float:
    """1 if the reply's last expression uses each number once and has the target's value."""
    text = final_answer(completion).replace("\N{MULTIPLICATION SIGN}", "*").replace("\N{DIVISION SIGN}", "/")
    runs = (run.strip("* ") for run in re.findall(r"(?:[0-9+\-*/() ]|\.(?=[0-9]))+", text))  # ** is bold type
    expression = next((run for run in reversed(list(runs)) if re.search(r"[0-9)] *[-+*/]", run)), "")
    if len(expression) > _MAX_EXPRESSION or set(re.findall(r"[-+*/.]", expression)) - set(operators):
        return 0.0
    used = sorted(map(int, re.findall(r"[0-9]+", expression)))
    return float(used == sorted(numbers) and _whole_value(expression) == target)


def _whole_value(expression: str) -> int | None:
    def value(node: ast.expr) -> Fraction:
        match node:
            case ast.Constant(value=int(constant)):
                return Fraction(constant)
            case ast.UnaryOp(op=ast.USub()):
                return -value(node.operand)
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        raise SyntaxError(expression)

    try:
        result = value(ast.parse(expression, mode="eval").body)
    except (SyntaxError, ZeroDivisionError):
        return None
    return int(result) if result.denominator == 1 else None


def _distinct(name: str, draw: Callable[[random.Random], Any], size: int, seed: int) -> list[Prompt]:
    generator, misses = random.Random(seed), 0
    found: dict[str, dict[str, Any]] = {}
    while len(found) < size and misses < 5000:  # a small range has fewer than `size` problems
        problem = draw(generator)
        if problem is None or problem[0] in found:
            misses += 1
        else:
            found[problem[0]], misses = problem[1], 0
    return [
        Prompt([{"role": "user", "content": text}], data, f"{name}, problem {index}")
        for index, (text, data) in enumerate(found.items(), 1)
    ]


def _fill(template: str, **fields: Any) -> str:
    try:
        return template.format(**fields)
    except (KeyError, IndexError) as error:
        raise ValueError(f"The template names {error}, but can name only {list(fields)}.") from None


def _check_options(operators: str, low: int, high: int, terms: int) -> None:
    if not operators or set(operators) - set("+-*/"):
        raise ValueError(f"Found {operators=}, but need some of + - * / without spaces.")
    if low > high or not 2 <= terms <= _MAX_TERMS:
        raise ValueError(
            f"Found {terms} numbers from {low} to {high}; need 2 to {_MAX_TERMS}, and low <= high."
        )
