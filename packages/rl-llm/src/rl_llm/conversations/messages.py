"""Messages in the layout that chat templates take, checked, and batches of conversations."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

Message = dict[str, Any]
"""`role`, `content` (text, or a list of parts such as `{"type": "image", ...}`) and maybe `tool_calls`."""

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")
_OTHER_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "function_call": "assistant"}
_OTHER_ROLES |= dict.fromkeys(("function", "observation", "ipython"), "tool")
_SWITCHES = ("weight", "loss", "train", "training", "trainable")


def as_messages(value: Any, role: str = "user") -> list[Message]:
    """A checked copy of a list of messages. Bare text, or a number, is one message of `role`."""
    if isinstance(value, str | int | float):
        return [{"role": role, "content": str(value)}]
    if isinstance(value, Mapping):
        return [_checked(value)]
    if not isinstance(value, Sequence) or not value:
        raise ValueError(f"Found {value!r:.80}, but need text or a list of messages.")
    return [_checked(message) for message in value]


def text_of(message: Message) -> str:
    """The text of a message, without its images and other media."""
    content = message["content"]
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part["type"] == "text")


def media_of(message: Message) -> list[dict[str, Any]]:
    """The parts of a message that are not text."""
    content = message["content"]
    return [] if isinstance(content, str) else [part for part in content if part["type"] != "text"]


def reasoning_of(message: Message) -> tuple[str, str]:
    """A reply's reasoning, from a field or from a `<think>` block at its start, and the rest of its text."""
    text = text_of(message)
    if field := next(filter(message.get, REASONING_FIELDS), None):
        return message[field], text
    thought, closed, rest = text.partition("</think>")
    if not closed or "<think>" in thought.lstrip().removeprefix("<think>"):
        return "", text
    return thought.lstrip().removeprefix("<think>").strip("\n"), rest.lstrip("\n")


def without_reasoning(message: Message) -> Message:
    """The message with only its answer and its calls."""
    kept = {key: item for key, item in message.items() if key not in REASONING_FIELDS}
    return kept | {"content": reasoning_of(message)[1]}


def is_learned(message: Message) -> bool:
    """Whether this is a reply that is not marked as mere context, as by `"weight": 0`."""
    return message["role"] == "assistant" and all(message.get(key, 1) for key in _SWITCHES)


def require_text(messages: Sequence[Message], but: Sequence[str] = ()) -> None:
    """Raises if a message holds media, other than parts of the types in `but`."""
    for message in messages:
        kinds = [part["type"] for part in media_of(message) if part["type"] not in but]
        kinds += [key for key in MEDIA if message.get(key)]
        if kinds:
            raise ValueError(f"Found a part of type {kinds[0]!r}, but the model reads text.")


def _checked(value: Any) -> Message:
    if isinstance(value, Mapping) and "from" in value and "value" in value:
        others = {key: item for key, item in value.items() if key not in ("from", "value")}
        value = {**others, "role": value["from"], "content": value["value"]}
    if not isinstance(value, Mapping) or value.get("role") not in (*ROLES, *_OTHER_ROLES):
        raise ValueError(f"Found the message {value!r:.80}, but it needs a role among {', '.join(ROLES)}.")
    message = _filled(value) | {"role": _OTHER_ROLES.get(value["role"], value["role"])}
    calls = _calls_in(message.pop("tool_calls", None)) + _calls_in(message.pop("function_call", None))
    if value["role"] == "function_call":
        calls += _calls_in(message.pop("content", None))
    if calls:
        message["tool_calls"] = calls
        message.setdefault("content", "")
    content = message.get("content")
    if not (isinstance(content, str) or (isinstance(content, list) and all(map(_is_part, content)))):
        raise ValueError(f"Found the message {value!r:.80}, but its content must be text or a list of parts.")
    if isinstance(content, list):
        message["content"] = [_filled(part) for part in content if part["type"] not in REASONING_FIELDS]
        if thoughts := [part for part in content if part["type"] in REASONING_FIELDS]:
            message[REASONING_FIELDS[0]] = "".join(p.get(p["type"]) or p.get("text") or "" for p in thoughts)
    for key in _SWITCHES:
        if message.get(key, 1) not in (0, 1):
            raise ValueError(f"Found a message with {key!r}: {message[key]!r}, but only 0 and 1 can be used.")
    return message


def _filled(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Parquet gives every message the fields of every other, filled with None."""
    return {key: item for key, item in fields.items() if item is not None}


def _calls_in(value: Any) -> list[dict[str, Any]]:
    calls = json.loads(value) if value and isinstance(value, str) else value or []
    return [_checked_call(call) for call in ([calls] if isinstance(calls, Mapping) else calls)]


def _is_part(part: Any) -> bool:
    return (
        isinstance(part, Mapping)
        and "type" in part
        and (part["type"] != "text" or isinstance(part.get("text"), str))
    )


def _checked_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        raise ValueError(f"Found the tool call {call!r:.80}, but it needs a name and arguments.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # OpenAI's layout; templates would quote the text a second time
        arguments = json.loads(arguments)
    extra = {"id": call["id"]} if call.get("id") else {}
    return {**extra, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


class History(Sequence[list[Message]]):
    """A batch of `conversations`, each text or a list of messages. Its methods return a new batch."""

    def __init__(self, conversations: Iterable[Any]) -> None:
        self._conversations = [as_messages(conversation) for conversation in conversations]

    def __len__(self) -> int:
        return len(self._conversations)

    @overload
    def __getitem__(self, index: int) -> list[Message]: ...
    @overload
    def __getitem__(self, index: slice) -> "History": ...
    def __getitem__(self, index: int | slice) -> "list[Message] | History":
        return History(self._conversations[index]) if isinstance(index, slice) else self._conversations[index]

    def __repr__(self) -> str:
        return f"History({self._conversations!r})"

    def extended(self, turns: Sequence[Any], role: str = "assistant") -> "History":
        """Each conversation followed by its entry of `turns`: text of `role`, messages, or None."""
        if isinstance(turns, str) or len(turns) != len(self):
            raise ValueError(f"Found {turns!r:.80}, but need a list of {len(self)}: one per conversation.")
        return History(
            old if new is None else old + as_messages(new, role) for old, new in zip(self, turns, strict=True)
        )

    def last(self, role: str = "assistant") -> list[str | None]:
        """The text of each conversation's last message of `role`."""
        return [next((text_of(m) for m in reversed(each) if m["role"] == role), None) for each in self]

    def media(self) -> list[list[dict[str, Any]]]:
        """Each conversation's images and other parts that are not text, in order."""
        return [[part for message in each for part in media_of(message)] for each in self]
