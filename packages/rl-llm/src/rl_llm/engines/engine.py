"""What every engine offers: generation, scoring, logits and new weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self

import torch
from tensordict import TensorDict
from torch import Tensor

from ..conversations import Chat
from ..masks import pad, padding_mask

Prompt = str | Sequence[int] | Tensor | Sequence[Mapping[str, Any]]
"""Text to continue as it is, token ids, or a conversation to answer through the chat template."""
Weights = Iterable[tuple[str, Tensor]]
Draw = tuple[list[int], list[float]]
"""Sampled ids and their log-probabilities."""


@dataclass(frozen=True)
class Sampling:
    """How to generate. A model's own generation config is never applied."""

    max_new_tokens: int = 256
    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_k: int | None = None
    top_p: float = 1.0
    stop: tuple[int, ...] | None = None
    """Ids that end a completion and are part of it. By default the end of the assistant's turn."""
    seed: int | None = None

    def __post_init__(self) -> None:
        checks = {
            "max_new_tokens": (self.max_new_tokens >= 1, "at least 1"),
            "temperature": (0 <= self.temperature < math.inf, "finite and not negative"),
            "top_k": (self.top_k is None or self.top_k >= 1, "at least 1, or None"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
        }
        for name, (holds, needed) in checks.items():
            if not holds:
                raise ValueError(f"{name} is {getattr(self, name)}, but must be {needed}.")


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    log_probs: list[float]
    """Under the distribution that was sampled: after temperature, top-k and top-p. If greedy, before them."""
    text: str
    truncated: bool
    """Whether it reached `max_new_tokens` without a stop token."""


class Completions(list[Completion]):
    """One completion for each prompt, each of its own length."""

    def padded(self) -> TensorDict:
        """`tokens`, `log_prob` and `mask` as `[prompt, token]`, padded on the right with zeros."""
        tokens = [completion.tokens for completion in self]
        log_probs = pad([completion.log_probs for completion in self], torch.float32)
        return TensorDict(
            tokens=pad(tokens), log_prob=log_probs, mask=padding_mask(tokens), batch_size=len(self)
        )


class Engine(ABC):
    """A language model that generates and scores. A subclass works on token ids alone."""

    def __init__(self, tokenizer: Any, max_length: int | None = None) -> None:
        self.tokenizer, self.chat, self.max_length = tokenizer, Chat(tokenizer), max_length

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling | None = None) -> Completions:
        """Repeat a prompt to sample it several times: it is computed once."""
        sampling = sampling or Sampling()
        stop = tuple(self.chat.stop_ids if sampling.stop is None else sampling.stop)
        tokens = self._encode(prompts, room=sampling.max_new_tokens)
        draws = self.generate_tokens(tokens, replace(sampling, stop=stop)) if tokens else []
        return Completions(
            Completion(ids, log_probs, self.chat.decode(ids), ids[-1] not in stop) for ids, log_probs in draws
        )

    def score(
        self, prompts: Sequence[Prompt], completions: Sequence[str | Sequence[int]]
    ) -> list[list[float]]:
        """The log-probability of each token of each completion, at temperature 1."""
        if len(prompts) != len(completions):
            raise ValueError(f"Found {len(prompts)} prompts and {len(completions)} completions.")
        starts = self._encode(prompts, room=0)
        ends = [
            self.tokenizer.encode(end, add_special_tokens=False)
            if isinstance(end, str)
            else list(map(int, end))
            for end in completions
        ]
        sequences = self._encode([start + end for start, end in zip(starts, ends, strict=True)], room=0)
        return self.score_tokens(sequences, [len(start) for start in starts]) if sequences else []

    def logits(self, prompts: Sequence[Prompt]) -> Tensor:
        """`[prompt, vocabulary]` logits of the next token, as log-probabilities. Samples nothing."""
        if not len(prompts):
            raise ValueError("logits needs at least one prompt.")
        return self.next_logits(self._encode(prompts, room=0))

    @abstractmethod
    def load_weights(self, weights: Weights) -> None:
        """Takes every parameter, as `merged_weights(model)` gives them, and forgets cached prefixes."""

    @abstractmethod
    def generate_tokens(self, prompts: list[list[int]], sampling: Sampling) -> list[Draw]: ...

    @abstractmethod
    def score_tokens(self, sequences: list[list[int]], starts: list[int]) -> list[list[float]]: ...

    @abstractmethod
    def next_logits(self, prompts: list[list[int]]) -> Tensor: ...

    def close(self) -> None:  # noqa: B027
        """Frees what the engine holds."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _encode(self, prompts: Sequence[Prompt], *, room: int) -> list[list[int]]:
        if isinstance(prompts, str) or any(isinstance(prompt, Integral | Mapping) for prompt in prompts):
            raise TypeError("prompts must be a list of prompts. Put a single one in a list.")
        encoded = [self._tokens(prompt) for prompt in prompts]
        for index, tokens in enumerate(encoded):
            if not tokens:
                raise ValueError(f"Prompt {index} is empty.")
            if self.max_length is not None and len(tokens) + room > self.max_length:
                raise ValueError(
                    f"Prompt {index} needs {len(tokens):,} + {room:,} tokens, "
                    f"but the context holds {self.max_length:,}."
                )
        return encoded

    def _tokens(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        if isinstance(prompt, Tensor):
            return prompt.tolist()
        if all(isinstance(part, Integral) for part in prompt):
            return list(map(int, prompt))
        return self.chat.prompt(prompt)
