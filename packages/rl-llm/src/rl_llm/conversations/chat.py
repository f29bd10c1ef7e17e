"""Conversations as token ids, with the mask of what the assistant wrote."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..models import end_ids
from .call_forms import CallForm
from .calls import CALL_EXAMPLES, ToolCall, parse_calls
from .images import Images
from .messages import Message, as_messages, is_learned, media_of, reasoning_of, without_reasoning
from .parsing import Parser
from .pictures import Picture
from .template import USER, Template, Tools, calling
from .turns import Turns

_LINES = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
_AS_IT_STANDS = (
    "{% for message in messages if message.role != 'tool' %}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' if message.role == 'system' }}{% endfor %}"
)
PROMPT_FORMATS = ("auto", "chat", "text")
logger = logging.getLogger(__name__)


@dataclass
class Encoded:
    """The ids in `tokens`, and a `mask` that is true for the assistant's tokens and their terminators."""

    tokens: list[int]
    mask: list[bool]
    reward: float | None = None
    """None where there is none. It is never to be read as 0."""

    @property
    def prompt_length(self) -> int:
        """The number of tokens before the first that is learned from."""
        return self.mask.index(True) if True in self.mask else len(self.mask)


class Chat:
    """A transformers tokenizer and its chat template, which needs no `{% generation %}` tags.

    `template` is Jinja source to use in its place, and `variables` go to it (`enable_thinking=False`).
    A tokenizer without a template gets "User: ..." and "Assistant: ..." lines.
    `stop_ids` are the tokens at which an engine should end a turn: the template's, the tokenizer's, and
    those in the configs of `model`, which is a loaded model or its name.
    `prompt_format` says what becomes of a row's prompt that is text and no list of messages: with "chat" it
    is a user's message, with "text" it is continued as it stands, and "auto" is "chat" given a template.
    With `images`, messages may hold parts such as `{"type": "image", "image": "cat.png"}`.
    """

    def __init__(
        self,
        tokenizer: Any,
        template: str | None = None,
        *,
        model: Any = None,
        prompt_format: str = "auto",
        images: Images | None = None,
        **variables: Any,
    ) -> None:
        if prompt_format not in PROMPT_FORMATS:
            raise ValueError(f"Found {prompt_format=}, but need one of {', '.join(PROMPT_FORMATS)}.")
        self.tokenizer, self.images = tokenizer, images
        self._given = template, model, variables
        self._unsaid = not (template or tokenizer.chat_template)
        self._keeps_text = prompt_format == "text" or (prompt_format == "auto" and self._unsaid)
        self._template = Template(tokenizer, _LINES if self._unsaid else template, variables)
        self._variants: dict[str, Chat] = {}
        ids = [tokenizer.eos_token_id, *end_ids(model)]
        ids = [each for each in ids if each is not None and 0 <= each < len(tokenizer)]
        self._turns = Turns(self._template, tokenizer.get_added_vocab(), tokenizer.convert_ids_to_tokens(ids))
        self.stop_ids: list[int] = tokenizer.convert_tokens_to_ids(self._turns.stops)
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def render(self, messages: Any, *, prompt: bool = False, tools: Tools = None) -> str:
        """A conversation as text. With `prompt`, followed by the opening of an assistant turn."""
        return self._template.render(as_messages(messages), prompt=prompt, tools=tools)

    def parse(self, text: str) -> list[Message]:
        """Rendered text back as messages, with any tool calls in the JSON or XML form."""
        return self._parser.parse(text)

    def prompt(self, messages: Any, tools: Tools = None) -> list[int]:
        """The ids from which the model writes its next turn. `tools` are JSON schemas to list for it."""
        messages = as_messages(messages)
        pictures = self._pictures(messages)
        (text,) = self._expanded([self._opening(messages, tools)], pictures)
        return self._marked(self._ids(text), pictures)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of a sampled turn, without its terminator."""
        ids = ids[:-1] if self.stopped(ids) else ids
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def reply(self, ids: Sequence[int]) -> Message:
        """A sampled turn as a message. Reasoning in a channel of its own is moved out of the content."""
        return self._turns.read(self.decode(ids))

    def calls(self, text: str) -> tuple[str, list[ToolCall]]:
        """A reply's text outside its tool calls, and the calls: in the template's form, or JSON or XML.

        Calls that the reply only thinks about are not among them.
        """
        thought, closed, text = text.rpartition("</think>")
        words, calls = parse_calls(text) if self._call_form is None else self._call_form.parse(text)
        return thought + closed + words, calls

    def stopped(self, ids: Sequence[int]) -> bool:
        """Whether a sampled turn ended by itself and was not cut off."""
        return len(ids) > 0 and ids[-1] in self.stop_ids

    def encode(
        self, messages: Any, tools: Tools = None, *, start: int = 0, keep_reasoning: bool = False
    ) -> Encoded:
        """A conversation's ids, masking in the assistant's messages from number `start` on.

        Each of those stands as the model would write it after its prompt, and ends in a stop token. With
        `keep_reasoning`, earlier ones keep their reasoning even if the template would remove it by the end.
        """
        messages = as_messages(messages)
        if messages[0]["role"] == "assistant":  # a greeting: no prompt precedes it
            start = max(start, 1)
        learned = [index for index in range(start, len(messages)) if is_learned(messages[index])]
        if not learned:
            raise ValueError("The conversation has no assistant tokens, so there is nothing to learn from.")
        if not keep_reasoning:
            whole = self._template.render(messages, tools=tools)
            for index in learned[:-1]:
                if reasoning_of(messages[index])[0] not in whole:
                    messages[index] = without_reasoning(messages[index])
        pictures = self._pictures(messages)
        pieces = self._expanded(self._spliced(messages, learned, tools), pictures)
        text, written = "".join(pieces), b"".join(bytes([n % 2]) * len(each) for n, each in enumerate(pieces))
        encoding = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        # By its last character: tokenizers that trim offsets give a lone space an empty range.
        mask = [end > 0 and bool(written[end - 1]) for _, end in encoding["offset_mapping"]]
        ids = self._marked(encoding["input_ids"], pictures)
        return Encoded(ids, [False, *mask[1:]])  # nothing predicts the first token

    def bridge(
        self, before: Sequence[Message], reply: Sequence[int], after: Sequence[Message], tools: Tools = None
    ) -> list[int]:
        """The ids that follow the sampled `reply` to `before`: the messages `after`, and a new opening.

        The reply is never tokenized again, so the ids that were sampled are the ids that are trained on.
        """
        closing, end, rest = self._turns.between(before, [self._defused(each) for each in after], tools)
        ids = self._ids(closing + end + rest)
        if not (end and self.stopped(reply)):
            return ids
        sampled = self.tokenizer.convert_ids_to_tokens(reply[-1])
        place = ids.index(self.tokenizer.convert_tokens_to_ids(end))
        return ids[place + self._turns.replaces(sampled, end) :]

    def _pictures(self, messages: list[Message]) -> list[Picture]:
        parts = [(each["role"], part) for each in messages for part in media_of(each)]
        for role, part in parts:
            if self.images is None or part["type"] != "image":
                raise ValueError(
                    f"Found a part of type {part['type']!r}, but the model reads text. "
                    "If it comes from a column, leave that out with columns, as in {image: null}."
                )
            if role == "assistant":
                raise ValueError("Found an image in a reply, but the model writes text.")
        return [Picture.of(part.get("image")) for _, part in parts]

    def _expanded(self, pieces: list[str], pictures: list[Picture]) -> list[str]:
        return self.images._expanded(pieces, pictures) if self.images and pictures else pieces

    def _marked(self, ids: list[int], pictures: list[Picture]) -> list[int]:
        return self.images._marked(ids, pictures) if self.images and pictures else ids

    def _opening(self, messages: list[Message], tools: Tools) -> str:
        if self._unsaid:
            self._unsaid = False
            logger.warning(
                'The tokenizer has no chat template, so messages are written as "User: ..." lines.'
            )
        self._template.require_shown(messages, tools)
        return self._template.render(messages, prompt=True, tools=tools)

    def _spliced(self, messages: list[Message], learned: list[int], tools: Tools) -> list[str]:
        """The text that an episode with these replies would have. The model wrote every second piece."""
        pieces, context = [], self._opening(messages[: learned[0]], tools)
        for index, following in zip(learned, [*learned[1:], None], strict=True):
            unused, body, stop = self._turns.written(messages[:index], messages[index], tools)
            pieces.append(context.removesuffix(unused))
            if following is None:
                context = self._turns.ending(messages[:index], messages[index + 1 :], tools)
            else:
                self._template.require_shown(messages[:following], tools, index + 1)
                _, end, context = self._turns.between(
                    messages[:index], messages[index + 1 : following], tools
                )
                stop = end if end in self._turns.stops else stop
            pieces.append(body + stop)
        return [*pieces, context]

    def _for_row(self, *, text: bool = False, variables: dict[str, Any] | None = None) -> "Chat":
        """The chat for a row whose prompt is plain `text`, or that has template variables of its own."""
        if text and self._keeps_text:
            return self._as_it_stands
        if not variables:
            return self
        if (key := json.dumps(variables, sort_keys=True, default=str)) not in self._variants:
            template, model, own = self._given
            self._variants[key] = Chat(
                self.tokenizer, template, model=model, images=self.images, **own | variables
            )
        return self._variants[key]

    @cached_property
    def _as_it_stands(self) -> "Chat":
        adds_start = self.tokenizer("a")["input_ids"][:1] == [self.tokenizer.bos_token_id]
        chat = Chat(self.tokenizer, "{{ bos_token }}" * adds_start + _AS_IT_STANDS, model=self._given[1])
        chat.stop_ids = self.stop_ids
        return chat

    @cached_property
    def _parser(self) -> Parser:
        return Parser(self._template)

    @cached_property
    def _call_form(self) -> CallForm | None:
        def write(*calls: Any) -> str:
            return self._turns.written([USER], calling(*calls), self._template.any_tools).body

        return CallForm(write) if self._template.takes_calls else None

    @property
    def _call_example(self) -> str:
        return CALL_EXAMPLES["json"] if self._call_form is None else self._call_form.example

    def _without_special(self, text: str) -> str:
        return self._special.sub("", text)

    def _defused(self, message: Message) -> Message:
        """A web page or a program's output must not be able to end its turn and open another."""

        def plain(text: str) -> str:
            return self._special.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)

        message = {**message, "name": plain(message["name"])} if "name" in message else message
        if isinstance(content := message["content"], str):
            return {**message, "content": plain(content)}
        parts = [
            {**part, "text": plain(part["text"])} if part["type"] == "text" else part for part in content
        ]
        return {**message, "content": parts}

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
