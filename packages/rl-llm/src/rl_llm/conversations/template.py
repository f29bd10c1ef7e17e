"""A tokenizer's chat template: what it can express, and how messages are rewritten so that it drops none.

Templates are programs, so all of this is found by rendering conversations that hold a marker.
"""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from .calls import explain_calls, list_tools, write_call
from .messages import REASONING_FIELDS, Message, media_of, reasoning_of, text_of, without_reasoning

MARK = "zq7mark3qz"  # letters and digits, which no template trims, escapes or splits on
USER, ASSISTANT = {"role": "user", "content": "u"}, {"role": "assistant", "content": "a"}
Tools = Sequence[dict[str, Any]] | None


def calling(*calls: tuple[str, dict[str, Any]]) -> Message:
    """A reply that makes these calls. Some templates insist on ids of nine characters."""
    made = [
        {"id": f"{number:09}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": made}


def think_block(thought: str) -> str:
    """Reasoning as text, for a template that has no field for it."""
    return f"<think>\n{thought}\n</think>\n\n"


class Template:
    """Renders messages, first rewriting those that the template would refuse or silently drop."""

    def __init__(self, tokenizer: Any, source: str | None, variables: dict[str, Any]) -> None:
        self._tokenizer, self._source, self._variables = tokenizer, source, variables
        self._shown: set[Any] = set()
        parts = {"role": "user", "content": [{"type": "text", "text": MARK}]}
        self._takes_text = True  # for its own probe; vision templates may show only lists of parts
        self._takes_text = self._shows([{"role": "user", "content": MARK}])
        self._takes_parts = self._shows([parts]) and "'text'" not in self._apply([parts])
        self._takes_system = self._shows([{"role": "system", "content": MARK}, USER])
        self._takes_late_system = self._shows([USER, ASSISTANT, {"role": "system", "content": MARK}, USER])
        self._takes_developer = self._shows([{"role": "developer", "content": MARK}, USER])
        self._takes_results = self._shows([USER, ASSISTANT, {"role": "tool", "content": MARK}])
        self.takes_tools = self._shows([USER], _tools_named(MARK))
        self.any_tools = _tools_named("f") if self.takes_tools else None
        """For probes: a tokenizer may have a second template for conversations with tools."""
        self.reasoning_field = next(
            (name for name in REASONING_FIELDS if self._shows([USER, {**ASSISTANT, name: MARK}])), None
        )
        asked = {"role": "user", "content": MARK}
        reply = self._attempt([asked, {**ASSISTANT, "content": f"{think_block(MARK)}a"}]).partition(MARK)[2]
        self._takes_think_block = MARK in reply and reply.count("</think>") == 1

    @property
    def takes_calls(self) -> bool:
        """Whether it writes calls and their results in a form of its own."""
        return self._call_layout is not None

    @cached_property
    def _call_layout(self) -> tuple[bool, str | None] | None:
        """Whether arguments must be JSON text already, and what stands for a call's empty content."""
        call = calling((f"{MARK}f", {"k": f"{MARK}v"}))
        result = {"role": "tool", "name": "f", "tool_call_id": "0" * 9, "content": f"{MARK}r"}
        for layout in ((False, ""), (False, None), (True, ""), (True, None)):
            text = self._attempt([USER, _laid_out(call, *layout), result], self.any_tools)
            if all(MARK + end in text for end in "fvr") and "{'k'" not in text:
                return layout
        return None

    def render(self, messages: Sequence[Message], *, prompt: bool = False, tools: Tools = None) -> str:
        """The conversation as text. With `prompt`, followed by the opening of an assistant turn."""
        if tools:
            notes = [] if self.takes_tools else [list_tools(tools)]
            notes += [] if self.takes_calls else [explain_calls("json")]
            messages = _with_system(messages, "\n\n".join(notes))
        return self._apply(self._adapted(messages), prompt, tools if self.takes_tools else None)

    def require_shown(self, messages: Sequence[Message], tools: Tools, start: int = 0) -> None:
        """Raises if the prompt after `messages` would lack one of them, from number `start` on."""
        shape = [(each["role"], len(each.get("tool_calls", ()))) for each in messages]
        if (key := (start, bool(tools), *shape)) in self._shown:
            return
        marked, expected = [], []
        for index, (role, count) in enumerate(shape):
            marks = [f"{MARK}{index}x{call}x" for call in range(count or 1)]
            own = calling(*((mark, {}) for mark in marks)) if count else {"role": role, "content": marks[0]}
            marked.append(own)
            expected += [(index, mark) for mark in marks if index >= start]
        text = self.render(marked, prompt=True, tools=tools)
        for index, mark in expected:
            if mark not in text:
                what = "a tool call of message" if shape[index][1] else f"the {shape[index][0]} message"
                raise ValueError(f"The chat template leaves out {what} {index + 1}.")
        self._shown.add(key)

    def _adapted(self, messages: Sequence[Message]) -> list[Message]:
        adapted: list[Message] = []
        joinable = False
        for original in _with_call_ids(messages) if self.takes_calls else messages:
            message = self._adapted_content(original)
            role, content = message["role"], message["content"]
            if role == "developer" and not self._takes_developer:
                role = "system"
            if role == "tool" and not (self._takes_results or self.takes_calls):
                role, content = "user", f"<tool_response>\n{text_of(message)}\n</tool_response>"
            elif role == "system" and [each["role"] for each in adapted] == ["system"]:
                content = _joined(adapted.pop()["content"], content)
            elif role == "system" and not (self._takes_late_system if adapted else self._takes_system):
                role = "user"
            moved = role == "user" != original["role"]
            # Templates that lack a role also insist that the others alternate.
            if role == "user" and (joinable or moved) and adapted and adapted[-1]["role"] == "user":
                content = _joined(adapted.pop()["content"], content)
            joinable = moved
            adapted.append({**message, "role": role, "content": content})
        return adapted

    def _adapted_content(self, message: Message) -> Message:
        message = dict(message)
        if not isinstance(message["content"], str) and not self._takes_parts:
            if media := media_of(message):
                raise ValueError(f"Found a part of type {media[0]['type']!r}, but the model reads text.")
            message["content"] = text_of(message)
        if message["role"] != "assistant":
            return message
        thought, answer = reasoning_of(message)
        in_field = any(map(message.get, REASONING_FIELDS))
        if thought and self.reasoning_field and (in_field or not self._takes_think_block):
            message = without_reasoning(message) | {self.reasoning_field: thought}
        elif in_field:
            message = without_reasoning(message) | {"content": think_block(thought) + answer}
        if "tool_calls" in message:
            if self._call_layout is not None:
                return _laid_out(message, *self._call_layout)
            written = [write_call(**call["function"]) for call in message.pop("tool_calls")]
            message["content"] = "\n".join(filter(None, [text_of(message), *written]))
        return message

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

    def _attempt(self, messages: list[Message], tools: Tools = None) -> str:
        try:
            return self._apply(messages, tools=tools)
        except ValueError:
            return ""

    def _shows(self, messages: list[Message], tools: Tools = None) -> bool:
        return MARK in self._attempt(messages, tools)


def _tools_named(name: str) -> list[dict[str, Any]]:
    parameters = {"type": "object", "properties": {"k": {"type": "string", "description": "d"}}}
    function = {"name": name, "description": "d", "parameters": parameters | {"required": []}}
    return [{"type": "function", "function": function}]


def _laid_out(message: Message, as_text: bool, empty: str | None) -> Message:
    def function(name: str, arguments: Any) -> dict[str, Any]:
        return {
            "name": name,
            "arguments": json.dumps(arguments, ensure_ascii=False) if as_text else arguments,
        }

    calls = [{**call, "function": function(**call["function"])} for call in message["tool_calls"]]
    return {**message, "content": message["content"] or empty, "tool_calls": calls}


def _with_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Templates find a result's call by its id or its name, which datasets often leave out."""
    completed, waiting = [], []
    for message in messages:
        if "tool_calls" in message:
            waiting = [{"id": f"{number:09}", **call} for number, call in enumerate(message["tool_calls"])]
            message = {**message, "tool_calls": list(waiting)}
        elif message["role"] == "tool" and waiting:
            call = next((each for each in waiting if each["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
        completed.append(message)
    return completed


def _with_system(messages: Sequence[Message], text: str) -> Sequence[Message]:
    if not text:
        return messages
    if messages and messages[0]["role"] in ("system", "developer"):
        return [{**messages[0], "content": _joined(messages[0]["content"], text)}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return _as_parts(first) + _as_parts(second)


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
