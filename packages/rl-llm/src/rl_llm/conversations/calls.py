"""Tool calls as text: the JSON form (Hermes, Qwen) and the XML form (Qwen3-Coder)."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_JSON_EXAMPLE = '{"name": "NAME", "arguments": {"ARGUMENT": "VALUE"}}'
_XML_EXAMPLE = "<function=NAME>\n<parameter=ARGUMENT>\nVALUE\n</parameter>\n</function>"
CALL_EXAMPLES = {"json": f"{_OPEN}\n{_JSON_EXAMPLE}\n{_CLOSE}", "xml": f"{_OPEN}\n{_XML_EXAMPLE}\n{_CLOSE}"}


@dataclass(frozen=True)
class ToolCall:
    """A tool's `name` and `arguments`, as found in a reply. A malformed call has an `error` for the model."""

    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    typed: bool = True
    """False for XML, where every value is text until the tool's schema says otherwise."""


def parse_calls(text: str) -> tuple[str, list[ToolCall]]:
    """The text outside `<tool_call>` blocks, and the calls in them, in either form. Never raises."""
    outside, calls, position = [], [], 0
    while (start := text.find(_OPEN, position)) >= 0:
        outside.append(text[position:start])
        call, position = _parse_block(text, start + len(_OPEN))
        calls.append(call)
    return ("".join(outside) + text[position:]).strip() if calls else text, calls


def write_call(name: str, arguments: dict[str, Any]) -> str:
    """A call in the JSON form."""
    return f"{_OPEN}\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n{_CLOSE}"


def list_tools(schemas: Sequence[dict[str, Any]]) -> str:
    """The part of a system prompt that lists tools."""
    listed = "\n".join(json.dumps(each.get("function", each), ensure_ascii=False) for each in schemas)
    return f"You can call these tools:\n<tools>\n{listed}\n</tools>"


def explain_calls(form: str) -> str:
    """The part of a system prompt that shows a call in the form "json" or "xml"."""
    return f"To call one, write this and end your turn:\n{CALL_EXAMPLES[form]}"


def _parse_block(text: str, start: int) -> tuple[ToolCall, int]:
    end = text.find(_CLOSE, start)
    if end < 0:
        return ToolCall(error=f"The call is not closed by {_CLOSE}."), len(text)
    body = text[start:end].strip()
    try:
        call = _parse_xml(body) if body.startswith("<") else _parse_json(body)
    except (ValueError, RecursionError) as error:
        call = ToolCall(error=f"The call is malformed: {error}.")
    return call, end + len(_CLOSE)


def _parse_json(body: str) -> ToolCall:
    call = json.loads(body, strict=False)  # models put raw line breaks inside strings of code
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError('it needs a "name"')
    arguments = call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments, strict=False)
    if not isinstance(arguments, dict):
        raise ValueError('"arguments" must be an object')
    return ToolCall(call["name"], arguments)


def _parse_xml(body: str) -> ToolCall:
    # Not an XML library: the tags are not well-formed XML, and values hold unescaped code.
    function = re.fullmatch(r"<function=([^<>\s]+)>(.*)</function>", body, re.DOTALL)
    if function is None:
        raise ValueError("it needs <function=NAME> and </function>")
    *parameters, rest = function[2].split("</parameter>")
    found = [re.fullmatch(r"\s*<parameter=([^<>\s]+)>(.*)", each, re.DOTALL) for each in parameters]
    if rest.strip() or not all(found):
        raise ValueError("each argument needs <parameter=NAME> and </parameter>")
    arguments = {each[1]: each[2].removeprefix("\n").removesuffix("\n") for each in found if each}
    return ToolCall(function[1], arguments, typed=False)
