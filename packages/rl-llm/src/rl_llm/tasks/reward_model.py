"""A learned reward: a sequence classifier with one output."""

from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from ..conversations import Chat, Encoded, Message
from ..conversations.messages import reasoning_of, without_reasoning
from ..errors import require


class RewardModel:
    """Scores conversations with a transformers or peft model of one label, by hub name or folder.

    `name` may also be a loaded model. It reads conversations through its own tokenizer and template, which
    need not be the policy's, `batch_size` at a time on `device`. `prompt_format` is as for `Chat`.
    """

    def __init__(
        self, name: Any, device: str = "cpu", batch_size: int = 16, *, prompt_format: str = "auto"
    ) -> None:
        transformers = require("transformers")
        loader = transformers.AutoModelForSequenceClassification
        if hasattr(name, "name_or_path"):
            self.model: Any = name
            name, device = self.model.name_or_path, self.model.device
            if self.model.can_generate() or self.model.config.num_labels != 1:
                raise ValueError(f"{name} is not a reward model: it needs a trained head with one output.")
        elif Path(name, "adapter_config.json").exists():
            peft = require("peft").AutoPeftModelForSequenceClassification
            self.model = peft.from_pretrained(name, num_labels=1)
        else:
            self.model, info = loader.from_pretrained(name, output_loading_info=True)
            if info["missing_keys"] or self.model.config.num_labels != 1:
                raise ValueError(f"{name} is not a reward model: it needs a trained head with one output.")
        self.model.to(device).eval()
        self.chat = Chat(
            transformers.AutoTokenizer.from_pretrained(name), model=self.model, prompt_format=prompt_format
        )
        self.batch_size = batch_size

    @torch.no_grad()
    def __call__(
        self, completions: list[str], messages: list[list[Message]], *, plain: Sequence[bool] = ()
    ) -> list[float]:
        """One score for each conversation in `messages`. `plain` says which prompts were given as text."""
        sequences = [self._encoded(*each) for each in zip_longest(messages, plain, fillvalue=False)]
        # Up to the last terminator, like an episode: some templates put a line break after it.
        tokens = [each.tokens[: len(each.mask) - each.mask[::-1].index(True)] for each in sequences]
        limit = getattr(self.model.config, "max_position_embeddings", None)
        if limit and (longest := max(map(len, tokens))) > limit:
            raise ValueError(f"the conversation has {longest} tokens, but the reward model reads {limit}")
        starts = range(0, len(tokens), self.batch_size)
        return [score for start in starts for score in self._scores(tokens[start : start + self.batch_size])]

    def _encoded(self, messages: Any, plain: Any) -> Encoded:
        chat = self.chat._for_row(text=plain)
        # Reasoning that its template strips was not there when it was trained.
        if reasoning_of(messages[-1])[0] not in chat.render(messages):
            messages = [*messages[:-1], without_reasoning(messages[-1])]
        return chat.encode(messages, start=len(messages) - 1)

    def _scores(self, sequences: list[list[int]]) -> Any:
        # transformers scores the last token that is not the padding id, which is often the terminator's id
        # too. So pad with an id that no sequence holds.
        used = set().union(*sequences)
        pad = next(each for each in range(len(used) + 1) if each not in used)
        self.model.config.get_text_config().pad_token_id = pad
        width = max(map(len, sequences))
        ids = torch.tensor(
            [each + [pad] * (width - len(each)) for each in sequences], device=self.model.device
        )
        return self.model(input_ids=ids, attention_mask=(ids != pad).long()).logits[:, 0].float().tolist()
