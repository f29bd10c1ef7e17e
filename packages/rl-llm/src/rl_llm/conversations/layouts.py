"""The columns of a row that make its prompt, in the layouts that public datasets use.

Whatever else would bear on training is refused by name.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import located
from .messages import MEDIA, Message, as_messages, media_of, require_text, text_of
from .pictures import Picture
from .rows import Row

PROMPT_COLUMNS = ("prompt", "question", "problem", "instruction")
CONVERSATION_COLUMNS = ("messages", "conversations")
_IMAGE_COLUMNS, _IMAGE_PARTS = ("image", "images", "image_url"), ("image", "image_url")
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
    require_text(messages, but=_IMAGE_PARTS)
    return messages


def with_pictures(row: Row, messages: list[Message]) -> list[Message]:
    """`messages` with every image read: those of their own parts, and those of the row's columns.

    The columns' images fill the parts that name none, or the places of "<image>" in a user's text. Without
    either they go before the first user message's text.
    """
    waiting = _image_cells(row)
    if not waiting and not any(map(media_of, messages)):
        return messages
    marks = bool(waiting) and not any(map(media_of, messages))
    messages = [
        each | {"content": _parts(each, marks)} if each["role"] == "user" or media_of(each) else each
        for each in messages
    ]
    places = [part for each in messages for part in media_of(each)]
    empty = [part for part in places if _image_in(part) is None]
    if waiting and not empty:
        first = next((each for each in messages if each["role"] == "user"), None)
        if first is None or places:
            raise ValueError("The row has images in a column, but its messages have no place for them.")
        empty = places = [{"type": "image"} for _ in waiting]
        first["content"] = places + first["content"]
    if len(empty) != len(waiting):
        raise ValueError(f"The messages have places for {len(empty)} images, but the row has {len(waiting)}.")
    for part in places:
        given = waiting.pop(0) if _image_in(part) is None else _image_in(part)
        part.clear()
        part.update(type="image", image=Picture.of(given, row.folder))
    return messages


def require_no_pictures(row: Row, reason: str = "an image needs a prompt or messages to stand in") -> None:
    if _image_cells(row):
        raise unusable(str(row.find(*_IMAGE_COLUMNS)), reason)


def _image_cells(row: Row) -> list[Any]:
    found: list[Any] = []
    for name in filter(row.find, _IMAGE_COLUMNS):
        value = row.data[name]
        value = _json_in(row, name) if isinstance(value, str) and value.lstrip().startswith("[") else value
        found += filter(_is_media, value if isinstance(value, list) else [value])
    return found


def _is_media(value: Any) -> bool:
    return not isinstance(value, str) or bool(_MEDIA_FILE.search(value.strip()))  # "ubuntu:24.04" is none


def _image_in(part: dict[str, Any]) -> Any:
    return next((part[key] for key in ("image", "image_url", "path", "url") if part.get(key)), None)


def _parts(message: Message, marks: bool) -> list[dict[str, Any]]:
    if not isinstance(text := message["content"], str):
        return [dict(part) for part in text]
    pieces = re.split(r"\n?(<image>)\n?", text) if marks else [text]
    return [
        {"type": "image"} if n % 2 else {"type": "text", "text": each}
        for n, each in enumerate(pieces)
        if each
    ]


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
    """The row's `tools` and `chat_template_kwargs`. Raises if it has sound, video or documents."""
    for name in filter(row.find, MEDIA):
        if name not in _IMAGE_COLUMNS and _is_media(row.data[name]):
            raise unusable(name, "the model is given text and images only")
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
