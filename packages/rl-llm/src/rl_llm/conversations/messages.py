"""Messages in the layout that chat templates take, checked, and batches of conversations."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

Message = dict[str, Any]
"""`role`, `content` (text, or a list of parts such as `{"type": "image", ...}`) and maybe `tool_calls`."""

ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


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


def _checked(value: Any) -> Message:
    if isinstance(value, Mapping) and "from" in value and "value" in value:
        value = {"role": _SHAREGPT_ROLES.get(value["from"], value["from"]), "content": value["value"]}
    if not isinstance(value, Mapping) or value.get("role") not in ROLES:
        raise ValueError(f"Found the message {value!r:.80}, but it needs a role among {', '.join(ROLES)}.")
    # Parquet gives every message the fields of every other, filled with None.
    message = {key: item for key, item in value.items() if item is not None}
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_checked_call(call) for call in calls]
        message.setdefault("content", "")
    content = message.get("content")
    if not (isinstance(content, str) or (isinstance(content, list) and all(map(_is_part, content)))):
        raise ValueError(f"Found the message {value!r:.80}, but its content must be text or a list of parts.")
    return message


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
    """A batch of conversations of any lengths. Its methods return a new batch."""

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
