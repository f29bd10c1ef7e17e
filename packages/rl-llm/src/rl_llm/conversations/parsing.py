"""Rendered text back as messages."""

from functools import cached_property
from typing import Any

from .calls import parse_calls
from .messages import Message, as_messages
from .template import MARK, Template


class Parser:
    """Cuts text at what `template` writes between two messages."""

    def __init__(self, template: Template) -> None:
        self._template = template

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
            messages = [{"role": role, "content": MARK} for role in roles]
            for prompt in (False, True)[: 1 if roles[-1] == "assistant" else 2]:
                pieces = self._template.render(messages, prompt=prompt).split(MARK)
                for role, following, piece in zip([None, *roles], [*roles, None], pieces, strict=False):
                    # A bare line break between a system text and the user's, say, tells no turns apart.
                    if piece.strip() or following is None or (role is None and following == "user"):
                        found.setdefault(role, []).append((following, piece))
        return {role: list(dict.fromkeys(found.get(role, []))) for role in (None, "system", "tool", *turns)}


def _parsed(role: str, content: str) -> Message:
    message: Message = {"role": role, "content": content}
    words, calls = parse_calls(content) if role == "assistant" else (content, [])
    if calls and not any(call.error for call in calls):
        message.update(content=words, tool_calls=[{"name": c.name, "arguments": c.arguments} for c in calls])
    return as_messages(message)[0]
