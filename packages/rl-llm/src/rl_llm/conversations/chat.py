"""Conversations as token ids, with the mask of what the assistant wrote."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .messages import Message, as_messages
from .template import Template, Tools


@dataclass
class Encoded:
    """Token ids, and a mask that is true for the assistant's tokens and their terminators."""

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
    `stop_ids` are the tokens at which an engine should end a turn.
    """

    def __init__(self, tokenizer: Any, template: str | None = None, **variables: Any) -> None:
        self.tokenizer = tokenizer
        self._template = Template(tokenizer, template, variables)
        ids = [*tokenizer.convert_tokens_to_ids(self._template.terminators()), tokenizer.eos_token_id]
        self.stop_ids: list[int] = [each for each in dict.fromkeys(ids) if each is not None]
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def render(self, messages: Any, *, prompt: bool = False, tools: Tools = None) -> str:
        """A conversation as text. With `prompt`, followed by the opening of an assistant turn."""
        return self._template.render(as_messages(messages), prompt=prompt, tools=tools)

    def parse(self, text: str) -> list[Message]:
        """Rendered text back as messages, tool calls included."""
        return self._template.parse(text)

    def prompt(self, messages: Any, tools: Tools = None) -> list[int]:
        """The ids from which the model writes its next turn."""
        return self._ids(self.render(messages, prompt=True, tools=tools))

    def decode(self, ids: Sequence[int]) -> str:
        """The text of a sampled turn, without its terminator."""
        ids = ids[:-1] if self.stopped(ids) else ids
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def stopped(self, ids: Sequence[int]) -> bool:
        """Whether a sampled turn ended by itself and was not cut off."""
        return len(ids) > 0 and ids[-1] in self.stop_ids

    def encode(self, messages: Any, tools: Tools = None, *, start: int = 0) -> Encoded:
        """The ids the template gives, masking in the assistant's messages from number `start` on."""
        messages = as_messages(messages)
        text = self._template.render(messages, tools=tools)
        encoding = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        written = bytearray(len(text) + 1)
        for index in range(start, len(messages)):
            if messages[index]["role"] == "assistant":
                first, last = self._template.reply_span(text, messages, index, tools)
                written[first:last] = b"\1" * (last - first)
        # By its last character: tokenizers that trim offsets give a lone space an empty range.
        mask = [end > 0 and bool(written[end - 1]) for _, end in encoding["offset_mapping"]]
        if not any(mask):
            raise ValueError("The conversation has no assistant tokens, so there is nothing to learn from.")
        return Encoded(encoding["input_ids"], mask)

    def bridge(self, before: Sequence[Message], reply: Sequence[int], after: Sequence[Message]) -> list[int]:
        """The ids that follow the sampled `reply` to `before`: the messages `after`, and a new opening.

        The reply is never tokenized again, so the ids that were sampled are the ids that are trained on.
        """
        after = [self._defused(message) for message in after]
        ids = self._ids(self._template.after_reply(before, after))
        if self.stopped(reply):  # it has its terminator; the template's may stand after a space
            for count in (1, 2):
                if self.stopped(ids[:count]) and not self.decode(ids[:count]).strip():
                    return ids[count:]
        return ids

    def _defused(self, message: Message) -> Message:
        """A web page or a program's output must not be able to end its turn and open another."""

        def plain(text: str) -> str:
            return self._special.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)

        if isinstance(content := message["content"], str):
            return {**message, "content": plain(content)}
        parts = [
            {**part, "text": plain(part["text"])} if part["type"] == "text" else part for part in content
        ]
        return {**message, "content": parts}

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
