"""Reads tool calls in a model's own form, which is learned from how its chat template writes a known call.

Families differ in the text around a call's name, which is taken from the template, and in four ways of
writing arguments: as JSON, as Python keywords, between tags, or as JSON with a token in place of quotes.
"""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from .calls import ToolCall, parse_calls

_NAME, _NEXT, _KEY, _VALUE, _KEY2, _VALUE2 = (f"zq{word}qz" for word in "name next a b c d".split())  # noqa: SIM905
_ARGUMENTS = {_KEY: _VALUE, _KEY2: _VALUE2}
_JSON = json.JSONDecoder(strict=False)  # models put raw line breaks inside strings of code
_MOST_BRACKETS = 1000
_Reader = Callable[[str, int], tuple[dict[str, Any], int]]
"""From a text and the place after a call's name, to its arguments and the place after them."""


class CallForm:
    """`write` gives the text of a reply that makes some calls, or raises ValueError. So does this class."""

    def __init__(self, write: Callable[..., str]) -> None:
        text = write((_NAME, _ARGUMENTS)).rpartition("</think>")[2]
        self.example = write(("NAME", {"ARGUMENT": "VALUE"})).rpartition("</think>")[2].strip()
        self._read: _Reader | None = None
        if [(call.name, call.arguments) for call in parse_calls(text)[1]] == [(_NAME, _ARGUMENTS)]:
            return
        pattern = (
            rf"(?:.*{_NAME})??((?:(?!{_NAME}).)*){_NAME}((?:(?!{_NAME}).)*?){_KEY}(.*){_VALUE}(.*){_KEY2}"
        )
        if not (found := re.match(rf"{pattern}.*{_VALUE2}(.*)", text, re.DOTALL)) or not found[1].strip():
            raise ValueError(f"Cannot tell how to read the chat template's tool call {self.example!r}.")
        opener, middle, binding, separator, closer = found.groups()
        self._read, self._typed = _reader(middle, binding, separator, closer)
        # Where a call is bare JSON, only the key of its arguments tells it from an answer in JSON.
        bare = opener.lstrip().startswith(("{", "[{"))
        name = r"\s*([\w.\-]*)" + (rf"(?={_loosely(middle.rpartition('{')[0])})" if bare else "")
        self._first = self._later = re.compile(_loosely(opener) + name)
        with suppress(ValueError):  # some templates take one call in a turn
            both = write((_NAME, _ARGUMENTS), (_NEXT, _ARGUMENTS))
            end = self._read(both, both.rindex(_NAME) + len(_NAME))[1]
            joint = _loosely(both[end : both.rindex(_NEXT)])
            follows = r"(?=\s*[\w.\-]+\()" if self._read is _keywords else ""
            self._later = re.compile(rf"(?:{_loosely(opener)}|\A\s*{joint}{follows}){name}")
        if [(call.name, call.arguments) for call in self.parse(text)[1]] != [(_NAME, _ARGUMENTS)]:
            raise ValueError(f"Cannot tell how to read the chat template's tool call {self.example!r}.")

    def parse(self, text: str) -> tuple[str, list[ToolCall]]:
        """The text before the calls, and the calls. Never raises."""
        if self._read is None or not (found := self._first.search(text)):
            return parse_calls(text)
        words = text[: found.start()].strip()
        calls: list[ToolCall] = []
        while found:
            try:
                arguments, end = self._read(text, found.end())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
                return words, [*calls, ToolCall(error=f"The call is malformed: {error}.")]
            calls.append(ToolCall(found[1], arguments, typed=self._typed))
            found = self._later.search(text := text[end:])
        return words, calls


def _reader(middle: str, binding: str, separator: str, closer: str) -> tuple[_Reader, bool]:
    """From the text before the first key, after it, before the second key, and after the last value."""
    if middle == "(":
        return _keywords, True
    if middle.rstrip().endswith('"') and "{" in middle:
        return _json, True
    if middle.endswith("{"):
        return partial(_json_with_quote, binding.removeprefix(":").strip()), True
    key_start = separator.rfind("<")
    value_end = separator[:key_start].rstrip()
    close = re.match(r"\s*<[^>]*>", closer.removeprefix(value_end))
    if key_start <= 0 or close is None:
        raise ValueError("Cannot tell how to read the arguments of the chat template's tool calls.")
    bind = _loosely(binding).replace("true", "(?:true|false)") + r"\n?" * binding.endswith("\n")
    end = r"\n?" * value_end.startswith("\n") + re.escape(value_end.strip())
    argument = re.compile(rf"\s*{_loosely(separator[key_start:])}([^<>\"]+?){bind}(.*?){end}", re.DOTALL)
    start = re.compile(_loosely(middle[: middle.rfind("<")]))
    return partial(_tagged, start, argument, re.compile(rf"\s*{re.escape(close[0].strip())}")), False


def _loosely(text: str) -> str:
    """A pattern for `text` with any spacing inside it, and any numbers."""
    pieces = re.findall(r"\d+|\w+|\S", text)
    return r"\s*".join(r"\d+" if piece.isdigit() else re.escape(piece) for piece in pieces)


def _json(text: str, start: int) -> tuple[dict[str, Any], int]:
    if (brace := text.find("{", start)) < 0:
        raise ValueError("it needs its arguments as a JSON object")
    return _JSON.raw_decode(text, brace)


def _json_with_quote(quote: str, text: str, start: int) -> tuple[dict[str, Any], int]:
    converted, depth, mark = [], 0, re.escape(quote)
    for piece in re.compile(rf"{mark}(.*?){mark}|([\w\-]+)(?=:)|[\w.+\-]+|.", re.DOTALL).finditer(
        text, start
    ):
        string = piece[2] or piece[1]
        converted.append(piece[0] if string is None else json.dumps(string))
        depth += (piece[0] == "{") - (piece[0] == "}")
        if piece[0] == "}" and not depth:
            return _json("".join(converted), 0)[0], piece.end()
    raise ValueError("its arguments are not closed by }")


def _keywords(text: str, start: int) -> tuple[dict[str, Any], int]:
    for bracket in islice(re.compile(r"\)").finditer(text, start), _MOST_BRACKETS):
        if (call := _expression(f"f{text[start : bracket.end()]}")) is None:
            continue
        if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
            break
        values = {str(each.arg): _JsonWords().visit(each.value) for each in call.keywords}
        return {name: ast.literal_eval(value) for name, value in values.items()}, bracket.end()
    raise ValueError("it needs its arguments as (NAME=VALUE, ...)")


def _expression(source: str) -> ast.expr | None:
    for spelling in (source, source.replace("\n", "\\n")):  # some templates leave line breaks in strings raw
        with suppress(SyntaxError):
            return ast.parse(spelling, mode="eval").body
    return None


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))  # true, false or null


def _tagged(
    opening: re.Pattern[str], argument: re.Pattern[str], close: re.Pattern[str], text: str, start: int
) -> tuple[dict[str, Any], int]:
    arguments, position = {}, found.end() if (found := opening.match(text, start)) else start
    while found := argument.match(text, position):
        arguments[found[1]], position = found[2], found.end()
    if not (found := close.match(text, position)):
        raise ValueError("a tag is missing or not closed")
    return arguments, found.end()
