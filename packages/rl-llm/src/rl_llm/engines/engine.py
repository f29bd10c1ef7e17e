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
    """The most tokens in a completion."""
    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_k: int | None = None
    """Samples among this many likeliest tokens."""
    top_p: float = 1.0
    """Samples among the likeliest tokens that hold this much probability."""
    stop: tuple[int, ...] | None = None
    """Ids that end a completion and are part of it. By default the end of the assistant's turn."""
    seed: int | None = None
    """The same seed and prompts give the same completions."""
    min_p: float = 0.0
    """Leaves out tokens whose probability is below this share of the likeliest one's."""
    repetition_penalty: float = 1.0
    """Above 1, it lowers the logits of the tokens in the prompt and in the completion so far."""
    min_new_tokens: int = 0
    """No stop token or stop string ends a completion before it has this many tokens."""
    stop_strings: tuple[str, ...] = ()
    """Texts that end a completion, with the token that completes them."""
    seeds: tuple[int, ...] | None = None
    """A seed for each prompt, in place of `seed`. A completion then does not depend on the other prompts."""

    def __post_init__(self) -> None:
        strings = (self.stop_strings,) if isinstance(self.stop_strings, str) else tuple(self.stop_strings)
        object.__setattr__(self, "stop_strings", strings)
        checks = {
            "max_new_tokens": (self.max_new_tokens >= 1, "at least 1"),
            "temperature": (0 <= self.temperature < math.inf, "finite and not negative"),
            "top_k": (self.top_k is None or self.top_k >= 1, "at least 1, or None"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "min_p": (0 <= self.min_p <= 1, "from 0 to 1"),
            "repetition_penalty": (0 < self.repetition_penalty < math.inf, "finite and above 0"),
            "min_new_tokens": (0 <= self.min_new_tokens <= self.max_new_tokens, "from 0 to max_new_tokens"),
            "stop_strings": (all(strings), "texts that are not empty"),
        }
        for name, (holds, needed) in checks.items():
            if not holds:
                raise ValueError(f"{name} is {getattr(self, name)}, but must be {needed}.")

    def _of(self, prompts: slice) -> "Sampling":
        return self if self.seeds is None else replace(self, seeds=self.seeds[prompts])

    def _seeds(self, count: int) -> Sequence[int]:
        """One for each of `count` prompts."""
        generator = None if self.seed is None else torch.Generator().manual_seed(self.seed)
        return self.seeds or torch.randint(2**62, (count,), generator=generator).tolist()

    def _ends_in_string(self, ids: list[int], tokenizer: Any) -> bool:
        """Whether the last of `ids` completes a stop string."""
        if not self.stop_strings or len(ids) <= self.min_new_tokens:
            return False
        recent = ids[-max(len(each.encode()) for each in self.stop_strings) - 1 :]
        before, after = tokenizer.decode(recent[:-1]), tokenizer.decode(recent)
        return any(after.count(each) > before.count(each) for each in self.stop_strings)


@dataclass(frozen=True)
class Completion:
    """What an engine sampled for one prompt: `tokens`, with the stop token, and their `text` without it."""

    tokens: list[int]
    log_probs: list[float]
    """Under the sampled distribution: after the temperature and every cut. If greedy, before them."""
    text: str
    truncated: bool
    """Whether it reached `max_new_tokens` without a stop token or a stop string."""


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
    """A language model that generates and scores sequences of up to `max_length` tokens.

    A subclass works on token ids alone, and `tokenizer` turns prompts into those.
    """

    def __init__(self, tokenizer: Any, max_length: int | None = None) -> None:
        self.tokenizer, self.chat, self.max_length = tokenizer, Chat(tokenizer), max_length

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling | None = None) -> Completions:
        """A completion of each prompt. Repeat a prompt to sample it several times: it is computed once."""
        sampling = sampling or Sampling()
        stop = tuple(self.chat.stop_ids if sampling.stop is None else sampling.stop)
        tokens = self._encode(prompts, room=sampling.max_new_tokens)
        if sampling.seeds is not None and len(sampling.seeds) != len(tokens):
            raise ValueError(f"Found {len(tokens)} prompts and {len(sampling.seeds)} seeds.")
        completions = Completions()
        for ids, log_probs in self.generate_tokens(tokens, replace(sampling, stop=stop)) if tokens else []:
            ended = ids[-1] in stop or sampling._ends_in_string(ids, self.tokenizer)
            completions.append(Completion(ids, log_probs, self.chat.decode(ids), not ended))
        return completions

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

    def beam_search(self, prompt: Prompt, beams: int = 4, max_new_tokens: int = 256) -> Completions:
        """The `beams` likeliest completions of `prompt` that a beam search finds, the likeliest first."""
        if beams < 1 or max_new_tokens < 1:
            raise ValueError(f"Found {beams=} and {max_new_tokens=}, but both must be at least 1.")
        (start,) = self._encode([prompt], room=max_new_tokens)
        growing: list[Draw] = [([], [])]
        ended: list[Draw] = []
        for _ in range(max_new_tokens):
            tables, longer = self.next_logits([start + ids for ids, _ in growing]), []
            for (ids, log_probs), table in zip(growing, tables, strict=True):
                scores, tokens = (each.tolist() for each in table.topk(min(2 * beams, len(table))))
                longer += [([*ids, n], [*log_probs, score]) for n, score in zip(tokens, scores, strict=True)]
            longer.sort(key=_cost)
            ended += [each for each in longer[:beams] if self.chat.stopped(each[0])]
            growing = [each for each in longer if not self.chat.stopped(each[0])][:beams]
            best = sorted(ended + growing, key=_cost)[:beams]
            if all(self.chat.stopped(ids) for ids, _ in best):
                break
        return Completions(
            Completion(ids, found, self.chat.decode(ids), not self.chat.stopped(ids)) for ids, found in best
        )

    @abstractmethod
    def load_weights(self, weights: Weights) -> None:
        """Takes every parameter, as `merged_weights(model)` gives them, and forgets cached prefixes."""

    @abstractmethod
    def generate_tokens(self, prompts: list[list[int]], sampling: Sampling) -> list[Draw]:
        """For each prompt, the sampled ids and their log-probabilities."""

    @abstractmethod
    def score_tokens(self, sequences: list[list[int]], starts: list[int]) -> list[list[float]]:
        """The log-probabilities of each sequence's tokens, from its entry of `starts` on."""

    @abstractmethod
    def next_logits(self, prompts: list[list[int]]) -> Tensor:
        """`[prompt, vocabulary]` log-probabilities of the next token, on the CPU."""

    def load_adapter(self, config: Mapping[str, Any], weights: Weights) -> None:
        """Takes a LoRA adapter in place of any earlier one: the contents of peft's two files."""
        raise ValueError(f"A {type(self).__name__} takes whole weights, and no adapter.")

    def sleep(self) -> None:  # noqa: B027
        """Gives its GPU memory back until it is next used, if it can."""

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


def _cost(draw: Draw) -> float:
    return -sum(draw[1])
