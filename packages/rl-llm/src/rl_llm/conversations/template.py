"""A tokenizer's chat template, as text: what it can express, and where each turn stands in its output.

Templates are programs, so all of this is found by rendering conversations that hold a marker.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any

from .calls import parse_calls, write_call
from .messages import Message, as_messages, media_of, text_of

_MARK = "\ue000mark\ue001"  # private-use characters, which no template trims or splits on
_USER, _ASSISTANT = {"role": "user", "content": "u"}, {"role": "assistant", "content": "a"}
_MARKED_REPLY = {"role": "assistant", "content": _MARK}
_PLAIN = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
Tools = Sequence[dict[str, Any]] | None


class Template:
    """Renders messages, first rewriting those that the template would refuse or silently drop."""

    def __init__(self, tokenizer: Any, source: str | None, variables: dict[str, Any]) -> None:
        self._tokenizer, self._variables = tokenizer, variables
        self._source = source or (None if tokenizer.chat_template else _PLAIN)
        added = sorted((token for token in tokenizer.get_added_vocab() if token.strip()), key=len)
        self._terminator = re.compile(rf"\s*({'|'.join(map(re.escape, reversed(added))) or '(?!)'})")
        call = {"type": "function", "id": "123456789", "function": {"name": _MARK, "arguments": {}}}
        parts = {"role": "user", "content": [{"type": "text", "text": _MARK}]}
        self._takes_text = True  # for its own probe; vision templates may show only lists of parts
        self._takes_text = self._shows([{"role": "user", "content": _MARK}])
        self._takes_parts = self._shows([parts]) and "'text'" not in self._apply([parts])
        self._takes_system = self._shows([{"role": "system", "content": _MARK}, _USER])
        self._takes_results = self._shows([_USER, _ASSISTANT, {"role": "tool", "content": _MARK}])
        # A template's own call may leave the turn open for a result in its own form.
        self._takes_calls = self._takes_results and self._shows([_USER, {**_ASSISTANT, "tool_calls": [call]}])

    def render(self, messages: Sequence[Message], *, prompt: bool = False, tools: Tools = None) -> str:
        """The conversation as text. With `prompt`, followed by the opening of an assistant turn."""
        return self._apply(self._adapted(messages), prompt, tools)

    def after_reply(self, before: Sequence[Message], after: Sequence[Message]) -> str:
        """The text from the end of an assistant's words to the start of its next, `after` being between."""
        return self.render([*before, _MARKED_REPLY, *after], prompt=True).rpartition(_MARK)[2]

    def terminators(self) -> list[str]:
        """The special tokens that end an assistant turn, in the middle of a conversation or at its end."""
        tails = [self.after_reply([_USER], [{**_USER, "role": role}]) for role in ("user", "tool")]
        tails.append(self.render([_USER, _MARKED_REPLY]).rpartition(_MARK)[2])
        return [found[1] for tail in tails if (found := self._terminator.match(tail))]

    def reply_span(self, text: str, messages: Sequence[Message], index: int, tools: Tools) -> tuple[int, int]:
        """Where assistant message `index` and its terminator stand in `text`, the rendered `messages`."""
        marked = self.render([*messages[:index], _MARKED_REPLY, *messages[index + 1 :]], tools=tools)
        head, mark, tail = marked.partition(_MARK)
        if terminator := self._terminator.match(tail):
            tail = tail[terminator.end() :]
        if not mark or not text.endswith(tail):
            raise ValueError(f"The chat template does not write message {index + 1} as a turn of its own.")
        # What follows the generation prompt is the model's to write, an empty thinking block included.
        opening = self.render(messages[:index], prompt=True, tools=tools) if index else head
        start = opening if text.startswith(opening) else commonprefix([head, text])  # noqa: RUF071
        return len(start), len(text) - len(tail)

    def parse(self, text: str) -> list[Message]:
        """The messages that render as `text`. A generation prompt at the end is dropped."""
        openers = [(role, each) for role, each in self._separators[None] if text.startswith(each)]
        if not openers:
            raise ValueError(f"Found {text[:80]!r}, which does not start as this chat template does.")
        role, opener = max(openers, key=lambda each: len(each[1]))
        messages, position = [], len(opener)
        while True:
            following, start, end = self._next_turn(text, role, position)
            if following is not None or start > position:
                messages.append(_parsed(role, text[position:start]))
            if following is None:
                return messages
            role, position = following, end

    def _next_turn(self, text: str, role: str, position: int) -> tuple[str | None, int, int]:
        """The next turn's role (None at the end), and where the text between the two starts and ends."""
        found = []
        for following, each in self._separators[role]:
            start = text.find(each, position) if following else len(text) - len(each)
            if start >= position and text.startswith(each, start):
                found.append((following, start, start + len(each)))
        return min(found, key=lambda each: (each[1], -each[2]), default=(None, len(text), len(text)))

    @cached_property
    def _separators(self) -> dict[Any, list[tuple[Any, str]]]:
        """For each role, the roles that may follow and the text in between. None is the start or the end."""
        turns = ["user", "assistant", "user", "assistant"]
        probes = [turns[:1], turns, ["system", *turns]]
        probes += [[*turns[:2], *["tool"] * count, *end] for count in (1, 2) for end in ([], ["assistant"])]
        found: dict[Any, list[tuple[Any, str]]] = {}
        for roles in probes:
            messages = [{"role": role, "content": _MARK} for role in roles]
            for prompt in (False, True)[: 1 if roles[-1] == "assistant" else 2]:
                pieces = self.render(messages, prompt=prompt).split(_MARK)
                for role, following, piece in zip([None, *roles], [*roles, None], pieces, strict=False):
                    # A bare line break between a system text and the user's, say, tells no turns apart.
                    if piece.strip() or following is None or (role is None and following == "user"):
                        found.setdefault(role, []).append((following, piece))
        return {role: list(dict.fromkeys(found.get(role, []))) for role in (None, "system", "tool", *turns)}

    def _adapted(self, messages: Sequence[Message]) -> list[Message]:
        adapted: list[Message] = []
        joinable = False
        for message in messages:
            role, content = message["role"], message["content"]
            if not isinstance(content, str) and not self._takes_parts:
                if media := media_of(message):
                    raise ValueError(f"Found a part of type {media[0]['type']!r}, but the model reads text.")
                content = text_of(message)
            message = dict(message)
            if not self._takes_calls and (calls := message.pop("tool_calls", None)):
                written = [write_call(**call["function"]) for call in calls]
                content = "\n".join(filter(None, [text_of(message), *written]))
            if role == "tool" and not self._takes_results:
                role, content = "user", f"<tool_response>\n{text_of(message)}\n</tool_response>"
            elif role == "system" and not self._takes_system:
                role = "user"
            if joinable and role == "user":  # such templates also insist that roles alternate
                content = _joined(adapted.pop()["content"], content)
            joinable = role != message["role"]
            adapted.append({**message, "role": role, "content": content})
        return adapted

    def _apply(self, messages: list[Message], prompt: bool = False, tools: Tools = None) -> str:
        from jinja2 import TemplateError

        if not self._takes_text:
            messages = [{**message, "content": _as_parts(message["content"])} for message in messages]
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=self._source,
                add_generation_prompt=prompt,
                tokenize=False,
                **self._variables,
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"The chat template refuses this conversation: {error}") from error

    def _shows(self, messages: list[Message]) -> bool:
        try:
            return _MARK in self._apply(messages)
        except ValueError:
            return False


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return _as_parts(first) + _as_parts(second)


def _as_parts(content: Any) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _parsed(role: str, content: str) -> Message:
    message: Message = {"role": role, "content": content}
    words, calls = parse_calls(content) if role == "assistant" else (content, [])
    if calls and not any(call.error for call in calls):
        message.update(content=words, tool_calls=[{"name": c.name, "arguments": c.arguments} for c in calls])
    return as_messages(message)[0]
