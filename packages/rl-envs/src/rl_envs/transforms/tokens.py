"""Text as token ids."""

from typing import Any

import torch

from rl_specs import Categorical, Composite, Text

from ..columns import Columns, Key, assign, lookup
from ..specs import EnvSpecs, flags
from .entries import Replayable, at_least, state_spec_at, with_spec


class Tokenize(Replayable):
    """Turns the text at `key` into `tokens` and their `mask`, cut or padded to `length`.

    `tokenizer` is one of transformers, or anything else with `encode(text)` and a length. The result goes to
    `out`, by default in the text's place.
    """

    def __init__(self, tokenizer: Any, length: int, key: Key = "observation", out: Key | None = None) -> None:
        at_least(1, length=length)
        super().__init__()
        self._tokenizer, self.length, self.key, self.out = tokenizer, length, key, key if out is None else out
        self._needs = (key,)

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        if not isinstance(text := state_spec_at(specs, self.key), Text) or text.ndim != 1:
            raise ValueError(f"Tokenize needs one text at {self.key!r}, but found {text}.")
        entries = Composite(tokens=Categorical(len(self._tokenizer), (self.length,)), mask=flags(self.length))
        return with_spec(specs, self.out, entries, state=True)

    def observe(self, data: Columns) -> Columns:
        if (text := lookup(data, self.key)) is None:
            return data
        rows = [
            self._tokenizer.encode(each)[: self.length] for each in Text(text.shape[-1]).decode(text.cpu())
        ]
        tokens = torch.tensor([[*row, *[-1] * (self.length - len(row))] for row in rows], device=text.device)
        return assign(data, self.out, {"tokens": tokens.clamp(min=0), "mask": tokens >= 0})
