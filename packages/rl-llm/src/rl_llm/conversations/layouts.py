"""The columns of a row that make its prompt, in the layouts that public datasets use.

Whatever else would bear on training is refused by name.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import located
from .messages import MEDIA, Message, as_messages, require_text, text_of
from .rows import Row

PROMPT_COLUMNS = ("prompt", "question", "problem", "instruction")
CONVERSATION_COLUMNS = ("messages", "conversations")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_MEDIA_FILE = re.compile(r"(?i)^data:|^https?:|\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|mp4|webm)$")


@dataclass(frozen=True)
class Context:
    """What a row gives the chat template beside its messages."""

    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]


def messages_in(row: Row, *names: str, role: str = "user") -> list[Message]:
    """The first of the columns `names` as messages. A CSV cell holds a list of them as JSON."""
    value = row.value(*names)
    if isinstance(value, str) and not is_text(value):
        with located("The list of messages is not valid JSON"):
            value = json.loads(value)
    messages = as_messages(_without_nulls(value) if row.typed else value, role)
    require_text(messages)
    return messages


def is_text(value: Any) -> bool:
    """Whether a cell is plain text, and no list of messages."""
    return isinstance(value, int | float) or (isinstance(value, str) and not _MESSAGES_AS_TEXT.match(value))


def has_plain_prompt(row: Row) -> bool:
    """Whether the row's prompt is one text, and no conversation."""
    name = row.find(*PROMPT_COLUMNS)
    return name is not None and is_text(row.data[name]) and not row.find("history")


def prompt_in(row: Row) -> list[Message]:
    """The row's prompt, with its `system` and `history`, and the `input` or `context` of an `instruction`."""
    messages = messages_in(row, *PROMPT_COLUMNS, *CONVERSATION_COLUMNS)
    if row.find(*PROMPT_COLUMNS) == "instruction":
        for name in filter(row.find, ("input", "context")):
            messages[-1]["content"] += f"\n\n{row.data[name]}"
    if row.find("history") and len(messages) == 1:
        messages = _history(_json_in(row, "history")) + messages
    return with_system(row, messages)


def with_system(row: Row, messages: list[Message]) -> list[Message]:
    """`messages` after the row's `system` column, unless they start with that text already."""
    if not row.find("system"):
        return messages
    system = messages_in(row, "system", role="system")
    repeated = messages[0]["role"] == "system" and text_of(system[0]) in text_of(messages[0])
    return messages if repeated else system + messages


def context_in(row: Row) -> Context:
    """The row's `tools` and `chat_template_kwargs`. Raises if it has media or documents."""
    for name in filter(row.find, MEDIA):
        value = row.data[name]
        if not isinstance(value, str) or _MEDIA_FILE.search(value):  # "ubuntu:24.04" is no picture
            raise unusable(name, "the model is given text only")
    if row.find("documents"):
        raise unusable("documents", "they are not put into the prompt")
    tools, variables = _json_in(row, "tools") or [], _json_in(row, "chat_template_kwargs") or {}
    if not isinstance(variables, Mapping):
        raise ValueError(f"Found the chat_template_kwargs {variables!r:.80}, but need an object.")
    return Context([_schema(each) for each in tools] or None, dict(variables))


def unusable(column: str, reason: str) -> ValueError:
    """The error for a column that would bear on training, and cannot."""
    return ValueError(
        f"Found the column {column!r}, but {reason}. To train without it, set columns to {{{column}: null}}."
    )


def _json_in(row: Row, name: str) -> Any:
    value = row.data[name] if row.find(name) else None
    with located(f"The column {name!r} is not valid JSON"):
        return json.loads(value) if isinstance(value, str) else _without_nulls(value) if row.typed else value


def _schema(tool: Any) -> dict[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        raise unusable("tools", f"{tool!r:.80} is not a JSON schema with a name")
    return {"type": "function", "function": function}


def _history(turns: Any) -> list[Message]:
    """Messages, or pairs of a question and its answer."""
    if all(isinstance(pair, list) and len(pair) == 2 for pair in turns):
        return [m for asked, said in turns for m in as_messages(asked) + as_messages(said, "assistant")]
    if not all(isinstance(each, Mapping) for each in turns):
        raise unusable("history", "it holds neither messages nor pairs of texts")
    return as_messages(turns)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
