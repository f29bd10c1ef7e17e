"""Generation with a transformers model. Samples share one row of the cache until they differ."""

import inspect
import math
import random
from typing import Any

import torch
from torch import Tensor

from ..conversations import Chat
from ..log_probs import widened
from ..masks import pad, padding_mask, position_ids
from ..models import body, context_length, output_head, shares_prefixes, without_adapter_wrapper
from ..prefix_tree import common_length, micro_batches
from ..scoring import sequence_log_probs
from .engine import Draw, Engine, Sampling, Weights

_SCORED_AT_ONCE = 2048


class TransformersEngine(Engine):
    """Runs `model` itself, not a copy, so a learner that trains it needs no weight sync.

    At most `batch_size` sequences are generated at a time. `autocast` is the dtype for mixed precision.
    """

    def __init__(
        self, model: Any, tokenizer: Any, *, batch_size: int = 256, autocast: torch.dtype | None = None
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"batch_size is {batch_size}, but must be at least 1.")
        self.model, self._batch_size, self._dtype = without_adapter_wrapper(model), batch_size, autocast
        super().__init__(tokenizer, context_length(self.model))
        self.chat = Chat(tokenizer, model=self.model)

    @torch.no_grad()
    def generate_tokens(self, prompts: list[list[int]], sampling: Sampling) -> list[Draw]:
        generator = None
        if sampling.seed is not None:
            generator = torch.Generator(self.model.device).manual_seed(sampling.seed)
        parts = [slice(start, start + self._batch_size) for start in range(0, len(prompts), self._batch_size)]
        with self._autocast():
            return [
                draw for part in parts for draw in self._draw(prompts[part], sampling._of(part), generator)
            ]

    def _draw(self, prompts: list[list[int]], sampling: Sampling, generator: Any) -> list[Draw]:
        device, head = self.model.device, output_head(self.model)
        decoder = _Decoder(self.model, prompts, sampling.max_new_tokens)
        live, rows = torch.arange(len(prompts), device=device), decoder.prompt_rows
        stop = torch.tensor(sampling.stop or (), dtype=torch.long, device=device)
        draws: list[Draw] = [([], []) for _ in prompts]
        own = [random.Random(seed) for seed in sampling.seeds or ()]
        for step in range(sampling.max_new_tokens):
            logits = widened(head(decoder.hidden))
            if sampling.repetition_penalty != 1:
                logits = _penalized(logits, decoder.history(), sampling.repetition_penalty)
            if step < sampling.min_new_tokens:
                logits = logits.index_fill(1, stop, -torch.inf)
            log_probs = _distribution(logits, sampling)
            if not sampling.temperature:
                tokens = log_probs.argmax(-1)[rows]
            elif own:
                shares = [own[sample].random() for sample in live.tolist()]
                tokens = _sample(log_probs, rows, torch.tensor(shares, dtype=torch.float64, device=device))
            else:
                uniform = torch.rand(len(rows), generator=generator, device=device, dtype=torch.float64)
                tokens = _sample(log_probs, rows, uniform)
            scores = log_probs[rows, tokens]
            for sample, token, score in zip(live.tolist(), tokens.tolist(), scores.tolist(), strict=True):
                draws[sample][0].append(token)
                draws[sample][1].append(score)
            going = ~torch.isin(tokens, stop)
            if sampling.stop_strings:
                ended = [sampling._ends_in_string(draws[each][0], self.tokenizer) for each in live.tolist()]
                going &= ~torch.tensor(ended, device=device)
            if step + 1 == sampling.max_new_tokens or not going.any():
                break
            live, size = live[going], log_probs.shape[-1]
            branches, rows = (rows * size + tokens)[going].unique(return_inverse=True)
            decoder.extend(branches // size, (branches % size).unsqueeze(1))
        return draws

    @torch.no_grad()
    def score_tokens(self, sequences: list[list[int]], starts: list[int]) -> list[list[float]]:
        tokens = pad(sequences).to(self.model.device)
        mask = padding_mask(sequences) & (torch.arange(tokens.shape[1]) >= torch.tensor(starts)[:, None])
        mask, scores = mask.to(tokens.device), torch.zeros(tokens.shape, device=tokens.device)
        shared = shares_prefixes(self.model, tokens.shape[1])
        with self._autocast():
            for part in micro_batches(tokens, mask, _SCORED_AT_ONCE, share_prefixes=shared):
                scores[part] = sequence_log_probs(self.model, tokens[part], mask[part]).float()
        return [row[wanted].tolist() for row, wanted in zip(scores, mask, strict=True)]

    @torch.no_grad()
    def next_logits(self, prompts: list[list[int]]) -> Tensor:
        with self._autocast():
            decoders = (_Decoder(self.model, batch, 0) for batch in self._batches(prompts))
            hidden = torch.cat([decoder.hidden[decoder.prompt_rows] for decoder in decoders])
            return widened(output_head(self.model)(hidden)).log_softmax(-1).cpu()

    @torch.no_grad()
    def load_weights(self, weights: Weights) -> None:
        missing = dict(self.model.named_parameters())
        for name, weight in weights:
            if name not in missing or missing[name].shape != weight.shape:
                raise ValueError(f"The model has no parameter {name} of shape {list(weight.shape)} to load.")
            missing.pop(name).copy_(weight)
        if missing:
            raise ValueError(f"The weights lack {next(iter(missing))} and {len(missing) - 1} more.")

    def _batches(self, prompts: list[list[int]]) -> list[list[list[int]]]:
        return [
            prompts[start : start + self._batch_size] for start in range(0, len(prompts), self._batch_size)
        ]

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, self._dtype, enabled=self._dtype is not None)


class _Decoder:
    """A key-value cache with one row for each distinct sequence, and the `hidden` state at each row's end."""

    hidden: Tensor

    def __init__(self, model: Any, prompts: list[list[int]], new_tokens: int) -> None:
        self._body, self._cache, device = body(model), None, model.device
        # Transformers renamed this argument after the last release that vLLM accepts.
        known = inspect.signature(self._body.forward).parameters
        self._cache_name = next(
            (name for name in ("cache", "cache_params") if name in known), "past_key_values"
        )
        # A model without attention multiplies its new tokens by the mask, which must then cover only those.
        self._attends = hasattr(model.config.get_text_config(), "num_attention_heads")
        distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        self.prompt_rows = torch.tensor([distinct[tuple(prompt)] for prompt in prompts], device=device)
        self._attended = torch.zeros((1, 0), dtype=torch.bool, device=device)
        self._tokens = self._attended.long()
        shared, first = 0, prompts[0]
        # What all prompts begin with goes first, which leaves their padding in the middle.
        if len(distinct) > 1 and shares_prefixes(model, max(map(len, distinct)) + new_tokens):
            shared = min(common_length(first, prompt[:-1]) for prompt in distinct)
        if shared:
            self.extend(torch.tensor([0], device=device), torch.tensor([first[:shared]], device=device))
        rests = [prompt[shared:] for prompt in distinct]
        parents = torch.zeros(len(rests), dtype=torch.long, device=device)
        self.extend(parents, pad(rests, left=True).to(device), padding_mask(rests, left=True).to(device))

    def extend(self, parents: Tensor, tokens: Tensor, real: Tensor | None = None) -> None:
        """Row `i` becomes the row `parents[i]` followed by `tokens[i]`."""
        unmoved = parents.equal(torch.arange(len(self._attended), device=parents.device))
        if self._cache is not None and not unmoved:
            self._cache.reorder_cache(parents)
        real = torch.ones_like(tokens, dtype=torch.bool) if real is None else real
        self._attended = torch.cat((self._attended[parents], real), 1)
        self._tokens = torch.cat((self._tokens[parents], tokens), 1)
        if hasattr(self._body, "get_rope_index"):  # with images, its positions depend on all earlier tokens
            vars(self._body)["_history"] = self._tokens
        output = self._body(
            input_ids=tokens,
            attention_mask=(self._attended if self._attends else real).long(),
            position_ids=position_ids(self._attended)[:, -tokens.shape[1] :],
            use_cache=True,
            **{self._cache_name: self._cache},
        )
        vars(self._body).pop("_history", None)
        self.hidden, self._cache = output[0][:, -1], output[self._cache_name]

    def history(self) -> Tensor:
        """Each row's tokens, with its last one in place of padding and images."""
        return torch.where(self._attended & (self._tokens >= 0), self._tokens, self._tokens[:, -1:])


def _penalized(logits: Tensor, history: Tensor, penalty: float) -> Tensor:
    """The repetition penalty of Keskar et al. (2019), which multiplies negative logits."""
    seen = logits.gather(1, history)
    return logits.scatter(1, history, torch.where(seen < 0, seen * penalty, seen / penalty))


def _distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """Log-probabilities after temperature, top-k, top-p and min-p, in that order."""
    if not sampling.temperature:
        return logits.log_softmax(-1)
    logits = logits / sampling.temperature
    if sampling.top_k is not None and sampling.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        beyond = probabilities.cumsum(-1) - probabilities >= sampling.top_p
        logits = logits.masked_fill(beyond.scatter(-1, order, beyond), -torch.inf)
    if sampling.min_p:
        least = logits.amax(-1, keepdim=True) + math.log(sampling.min_p)
        logits = logits.masked_fill(logits < least, -torch.inf)
    return logits.log_softmax(-1)


def _sample(log_probs: Tensor, rows: Tensor, shares: Tensor) -> Tensor:
    """A token from each of `rows`, for one random number. `torch.multinomial` draws one for every token."""
    cumulative = log_probs.exp().cumsum(-1, dtype=torch.float64)
    if not cumulative[:, -1].isfinite().all():
        raise ValueError("The model's logits are not finite, so nothing can be sampled.")
    cumulative = cumulative[rows]
    return torch.searchsorted(cumulative, shares[:, None] * cumulative[:, -1:], right=True).squeeze(1)
