"""Demonstrations and preference pairs, read from rows in the layouts that public datasets use."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from ..errors import located
from .chat import Chat, Encoded
from .messages import Message, as_messages
from .rows import Row, Source, read_rows

PROMPT_COLUMNS = ("prompt", "question", "problem", "instruction")
CONVERSATION_COLUMNS = ("messages", "conversations")
_COMPLETION_COLUMNS = ("completion", "response", "output", "answer")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


def read_demonstrations(
    source: Source, chat: Chat, max_length: int | None = None, columns: Mapping[str, str] | None = None
) -> list[Encoded]:
    """Rows with `messages`, with `prompt` and `completion`, or with `text`; and optionally `reward`.

    The mask covers every assistant turn of `messages`, only the completion, or all the text.
    """
    examples = []
    for row in read_rows(source, columns):
        with located(row.origin):
            example = _fitted(_demonstration(row, chat), max_length)
            example.reward = _reward(row)
        examples.append(example)
    return examples


def read_preferences(
    source: Source, chat: Chat, max_length: int | None = None, columns: Mapping[str, str] | None = None
) -> list[tuple[Encoded, Encoded]]:
    """Rows with `chosen` and `rejected`: replies to `prompt`, or whole conversations that start alike."""
    pairs = []
    for row in read_rows(source, columns):
        with located(row.origin):
            chosen, rejected = (messages_in(row, name, role="assistant") for name in ("chosen", "rejected"))
            if chosen[0]["role"] == "assistant":
                prompt = prompt_in(row)
                chosen, rejected = prompt + chosen, prompt + rejected
            shared = min(len(chosen), len(rejected)) - 1
            start = next((i for i in range(shared) if chosen[i] != rejected[i]), shared)
            better, worse = (chat.encode(each, _tools(row), start=start) for each in (chosen, rejected))
            pairs.append((_fitted(better, max_length), _fitted(worse, max_length)))
    return pairs


def messages_in(row: Row, *names: str, role: str = "user") -> list[Message]:
    """The first of the columns `names` as messages. A CSV cell holds a list of them as JSON."""
    value = row.value(*names)
    if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
        with located("The list of messages is not valid JSON"):
            value = json.loads(value)
    return as_messages(value, role)


def prompt_in(row: Row) -> list[Message]:
    """The row's prompt, with its `system` column and, in Alpaca's layout, its `input`."""
    messages = messages_in(row, *PROMPT_COLUMNS, *CONVERSATION_COLUMNS)
    if row.find(*PROMPT_COLUMNS) == "instruction" and row.find("input"):
        messages[-1]["content"] += f"\n\n{row.data['input']}"
    if row.find("system") and messages[0]["role"] != "system":
        messages = messages_in(row, "system", role="system") + messages
    return messages


def _demonstration(row: Row, chat: Chat) -> Encoded:
    if row.find(*CONVERSATION_COLUMNS):
        return chat.encode(messages_in(row, *CONVERSATION_COLUMNS), _tools(row))
    if row.find("text") and not row.find(*PROMPT_COLUMNS):
        tokens = chat.tokenizer(str(row.data["text"]), verbose=False)["input_ids"]
        if not chat.stopped(tokens):
            tokens += chat.stop_ids[-1:]
        return Encoded(tokens, [False] + [True] * (len(tokens) - 1))  # nothing predicts the first token
    prompt = prompt_in(row)
    completion = messages_in(row, *_COMPLETION_COLUMNS, role="assistant")
    return chat.encode(prompt + completion, _tools(row), start=len(prompt))


def _tools(row: Row) -> Any:
    tools = row.data.get("tools") or None
    with located("The column 'tools' is not valid JSON"):
        return json.loads(tools) if isinstance(tools, str) else tools


def _reward(row: Row) -> float | None:
    if not row.find("reward"):
        return None
    try:
        reward = float(row.data["reward"])
    except (TypeError, ValueError):
        raise ValueError(f"Found the reward {row.data['reward']!r}, but need a number such as 0.5.") from None
    return reward if math.isfinite(reward) else None


def _fitted(example: Encoded, max_length: int | None) -> Encoded:
    if max_length is not None and len(example.tokens) > max_length:
        raise ValueError(
            f"Found {len(example.tokens)} tokens, but the context holds {max_length}. "
            "Shorten or remove the row, or raise max_length."
        )
    return example
