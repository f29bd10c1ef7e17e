"""Where a model's turn begins and ends in a chat template's text, and which tokens end it."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

from .messages import REASONING_FIELDS, Message, reasoning_of, text_of
from .template import ASSISTANT, MARK, USER, Template, Tools, calling, think_block

_ANCHOR, _THOUGHT = "zq7anchor3qz", "zq7thought3qz"
_MARKED = {"role": "assistant", "content": MARK}


class Written(NamedTuple):
    """A reply as the model would write it."""

    unused: str
    """The end of the generation prompt, if the reply does not go on from it: an opened `<think>`, say."""
    body: str
    stop: str


class Between(NamedTuple):
    """What follows a reply's last word, up to the next reply's first."""

    closing: str
    end: str
    """The token that ends the turn here, if there is one."""
    rest: str


class Turns:
    """`added` are the tokenizer's added tokens, and `declared` those that it and the model call an end."""

    def __init__(self, template: Template, added: Collection[str], declared: Sequence[str]) -> None:
        self._template = template
        tokens = sorted((token for token in added if token.strip()), key=len, reverse=True)
        self._token = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        last = self._tail([USER, _MARKED])
        following = [self._tail([USER, _MARKED, USER], prompt=True)]
        if not template.takes_calls:
            following.append(self._tail([USER, _MARKED, {**USER, "role": "tool"}], prompt=True))
        # A token between the reasoning and the answer closes a channel, and the turn goes on after it.
        field = template.reasoning_field
        thinking = template.render([USER, {**_MARKED, field: _THOUGHT}]) if field else ""
        self._inner = set(self._token.findall(thinking.partition(_THOUGHT)[2].partition(MARK)[0]))
        pairs = zip(self._leading(last), self._leading(following[0]), strict=False)
        always = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]

        def end_of(tail: str) -> str:
            candidates = always or self._leading(tail)[:1]
            chosen = [each for each in candidates if each in declared]
            return next(iter(chosen or [each for each in candidates if each not in self._inner]), "")

        self._last, ends = end_of(last), [end_of(tail) for tail in following]
        self._trailer = last.partition(self._last)[2] if self._last else ""
        self._reply_stop = self._last or ends[0] or next(iter(declared), "")
        self._call_stop = (self._end_of_call() if template.takes_calls else ends[-1]) or self._reply_stop
        self.stops = list(filter(None, dict.fromkeys([*ends, self._last, self._call_stop, *declared])))
        self._closers = {self._last, *self._leading(following[0])[:1]} if self._last else set()

    def written(self, before: Sequence[Message], message: Message, tools: Tools = None) -> Written:
        """`message` as the last turn after `before`, where templates keep most of it."""
        unused, body = self._after_prompt(before, message, tools)
        body = body.removesuffix(self._trailer)
        stop = next((each for each in self.stops if body.endswith(each)), "")
        body = body.removesuffix(stop)
        thought, answer = reasoning_of(message)
        if thought and not _holds(body, thought):
            unused, body = "", self._with_reasoning(before, message, body, tools)
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        for what, found in (("the text", _holds(body, answer)), ("a tool call", _counts(body, names))):
            if not found:
                raise ValueError(f"The chat template leaves out {what} of message {len(before) + 1}.")
        return Written(unused, body, stop or (self._call_stop if names else self._reply_stop))

    def ending(self, before: Sequence[Message], after: Sequence[Message], tools: Tools = None) -> str:
        """The text after the stop token of a reply to `before`, if only `after` follows."""
        return self.between(before, after, tools, prompt=False).rest if after else self._trailer

    def between(
        self, before: Sequence[Message], after: Sequence[Message], tools: Tools = None, *, prompt: bool = True
    ) -> Between:
        """From a reply to `before`, over the messages `after`, to the opening of the next reply."""
        outline = self._outline([*before, ASSISTANT, *after], len(before) + 1)
        calls = outline[len(before)].get("tool_calls", ())
        marked = calling(*((call["function"]["name"], {"k": MARK}) for call in calls)) if calls else _MARKED
        tail = self._tail([*outline[: len(before)], marked, *after], prompt=prompt, tools=tools)
        if calls:
            end = next((each for each in self._token.findall(tail) if each in self.stops), "")
            return Between("", end, tail.partition(end)[2] if end else tail)
        leading = self._leading(tail)
        ends = [each for each in leading if each in self.stops] if self._last else []
        end = next(iter(ends or [each for each in leading[:1] if each in (*self.stops, *self._closers)]), "")
        return Between(*tail.partition(end)) if end else Between("", "", tail)

    def replaces(self, sampled: str, end: str) -> bool:
        """Whether one stop token can stand for another. It cannot if that one opens the next role's turn."""
        return sampled == end or end in self._closers

    def read(self, text: str) -> Message:
        """A sampled turn, without its stop token, as a message. Channels other than `<think>` are undone."""
        lead, closing, opened, closed = self._wrapping
        message: Message = {"role": "assistant"}
        if opened and text.lstrip().startswith(opened):
            thought, _, text = text.lstrip().removeprefix(opened).partition(closed)
            message[REASONING_FIELDS[0]] = thought.strip()
        return message | {"content": (text.rpartition(lead)[2] if lead else text).removesuffix(closing)}

    @cached_property
    def _wrapping(self) -> tuple[str, str, str, str]:
        """What the model writes before and after its answer, and before and after its reasoning."""
        lead, _, closing = self.written([USER], _MARKED).body.partition(MARK)
        opened = closed = ""
        if field := self._template.reasoning_field:
            body = self.written([USER], {**_MARKED, field: _THOUGHT}).body.partition(MARK)[0]
            opened, _, closed = body.removesuffix(lead).partition(_THOUGHT)
        if "think>" in lead + closed or not closed.strip():
            opened = closed = ""
        lead = lead if self._token.search(lead) and "think>" not in lead else ""
        return lead, closing if closing.strip() else "", opened.strip(), closed.strip()

    def _after_prompt(self, before: Sequence[Message], message: Message, tools: Tools) -> tuple[str, str]:
        # Read from the last message on, since templates write earlier ones differently as others follow.
        anchored = [*before[:-1], {"role": before[-1]["role"], "content": _ANCHOR}]

        def rendered(*reply: Message) -> str:
            text = self._template.render([*anchored, *reply], prompt=not reply, tools=tools)
            return text.rpartition(_ANCHOR)[2]

        opening, whole = rendered(), rendered(message)
        if whole.startswith(opening):
            return "", whole[len(opening) :]
        shared = commonprefix([opening, whole, rendered(_MARKED)])  # noqa: RUF071
        start = len(re.sub(r"<[^<>]*\Z", "", shared))  # not within a tag
        return opening[start:], whole[start:]

    def _with_reasoning(self, before: Sequence[Message], message: Message, body: str, tools: Tools) -> str:
        """Puts back the reasoning that a template strips even from the last turn."""
        thought, answer = reasoning_of(message)
        text = text_of(message)
        block = think_block(thought) if text == answer else text[: len(text) - len(answer)]
        opening = self._template.render(before, prompt=True, tools=tools)
        if opening.rstrip().endswith("</think>"):
            raise ValueError(
                f"Message {len(before) + 1} has reasoning, but the template's prompt closes the thinking "
                "block. Turn thinking on in template_options, or remove the reasoning."
            )
        block = block.lstrip().removeprefix("<think>")
        if not opening.rstrip().endswith("<think>"):
            block = f"<think>{block}"
        elif opening.endswith("\n"):
            block = block.removeprefix("\n")
        return block + body.removeprefix("</think>").lstrip("\n")

    def _outline(self, messages: Sequence[Message], count: int) -> list[Message]:
        """The first `count` without what was sampled, which a template may refuse. Results get calls."""
        outline = list(messages[:count])
        for index, message in enumerate(outline):
            if message["role"] == "assistant":
                results = takewhile(lambda each: each["role"] == "tool", messages[index + 1 :])
                names = [call["function"]["name"] for call in message.get("tool_calls", ())]
                calls: list[Any] = [(each.get("name") or next(iter(names), "tool"), {}) for each in results]
                outline[index] = calling(*calls) if calls and self._template.takes_calls else ASSISTANT
        return outline

    def _end_of_call(self) -> str:
        call, tools = calling(("f", {"k": MARK})), self._template.any_tools
        alone = self._tail([USER, call], tools=tools)
        if self._last:
            return next(reversed(self._token.findall(alone.removesuffix(self._trailer))), "")
        answered = self._tail([USER, call, {**USER, "role": "tool"}], prompt=True, tools=tools)
        return next(iter(self._leading(answered.removeprefix(alone))), "")

    def _tail(self, messages: Sequence[Message], *, prompt: bool = False, tools: Tools = None) -> str:
        return self._template.render(messages, prompt=prompt, tools=tools).rpartition(MARK)[2]

    def _leading(self, text: str) -> list[str]:
        """The added tokens that `text` starts with."""
        tokens = []
        while found := self._token.match(text := text.lstrip()):
            tokens.append(found[0])
            text = text[found.end() :]
        return tokens


def _holds(text: str, part: str) -> bool:
    return "".join(part.split()) in "".join(text.split())


def _counts(text: str, names: list[str]) -> bool:
    return all(text.count(name) >= names.count(name) for name in names)
