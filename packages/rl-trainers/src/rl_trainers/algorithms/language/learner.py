"""What all language algorithms share: the model, its reference, the gradient step and the saved result."""

import copy
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_llm import context_length, micro_batches, recompute_layers, sequence_log_probs, shares_prefixes
from rl_llm.conversations import Chat
from rl_objectives.losses import LossOutput

from ...core.algorithm import Algorithm, Metrics
from ...errors import RunError, explained
from ...optim import distributed
from .batches import totals
from .config import LanguageConfig
from .origin import Origin
from .reference import Reference
from .saving import publish


class LanguageAlgorithm(Algorithm):
    """A batch holds right-padded `tokens` and the `mask` of those to learn from."""

    config: LanguageConfig
    scores_sequences: ClassVar[bool] = False
    """Whether the model ends in one score instead of a vocabulary."""

    def __init__(self, config: LanguageConfig) -> None:
        super().__init__(config)
        if config.batch_size < distributed.world_size():
            raise RunError(
                f"batch_size is {config.batch_size}, too few for {distributed.world_size()} processes."
            )
        self.half_type = torch.bfloat16 if config.precision == "bfloat16" else None
        self.origin = Origin(config, scorer=self.scores_sequences)
        with explained():
            tokenizer = self.origin.tokenizer()
            self.model = self.origin.trainable()
            options = {**config.template_options, "model": self.model, "prompt_format": config.prompt_format}
            self.chat = Chat(tokenizer, options.pop("template", None), **options)
        if config.gradient_checkpointing:
            recompute_layers(self.model)
        limits = filter(None, [config.max_length, context_length(self.model)])
        self.max_length: int | None = min(limits, default=None)
        self.optimizer = self.make_optimizer(self.model.parameters())
        self.reference = Reference(self.model, self.origin, needed=config.has_reference)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, self.half_type, enabled=self.half_type is not None)

    def log_probs(self, batch: TensorDict, model: Any = None) -> Tensor:
        """Of each masked token, and 0 elsewhere."""
        with self.autocast():
            model = self.model if model is None else model
            return sequence_log_probs(model, batch["tokens"], batch["mask"], temperature=self.temperature)

    @property
    def temperature(self) -> float:
        return 1.0

    @torch.no_grad()
    def reference_log_probs(self, batch: TensorDict) -> Tensor:
        """Under the model as it was loaded, or as it was when the reference was last renewed."""
        with self.reference.active() as model:
            return self.log_probs(batch, model)

    def parts(self, batch: TensorDict) -> list[list[int]]:
        """The rows of each micro-batch. Rows with nothing masked are in none."""
        shared = shares_prefixes(self.model, batch["tokens"].shape[-1])
        return micro_batches(
            batch["tokens"], batch["mask"], self.config.micro_batch_tokens, share_prefixes=shared
        )

    @torch.no_grad()
    def in_parts(self, batch: TensorDict, function: Callable[[TensorDict], Tensor], *shape: int) -> Tensor:
        """`function` of the whole batch, one micro-batch at a time. It gives `shape` numbers a token."""
        result = torch.zeros((*batch["mask"].shape, *shape), device=batch["mask"].device)
        for part in self.parts(batch):
            result[part] = function(batch[part])
        return result

    def descend(self, batch: TensorDict, loss: Callable[[TensorDict], LossOutput]) -> Metrics:
        """One gradient step. `loss` gives a micro-batch's share of the loss of all learners' rows."""
        sums: dict[str, Any] = defaultdict(float)
        for part in self.parts(batch):
            output = loss(batch[part])
            # Optimizers take the mean over the learners, and shares have to add up.
            (output.loss * distributed.world_size()).backward()
            for name, value in output.metrics.items():
                sums[name] += value
        norms = torch.stack([optimizer.step() for optimizer in self.optimizers.values()])
        metrics = totals(sums) | {"grad_norm": norms.norm().item()}
        return {name: torch.tensor(value) for name, value in metrics.items()}

    def schedule(self, step: int) -> None:
        """Sets the learning rate and the reference for batch number `step`, counted from 0."""
        config = self.config
        if step and config.reference_every and not step % config.reference_every:
            self.reference.renew()
        super().schedule(step)

    def snapshot(self) -> dict[str, Any]:
        snapshot = super().snapshot()
        frozen = self._frozen()
        snapshot["weights"] = {name: each for name, each in snapshot["weights"].items() if name not in frozen}
        return snapshot | ({"reference": self.reference.weights} if self.reference.weights else {})

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot | {"weights": self._frozen() | snapshot["weights"]})
        self.reference.restore(snapshot.get("reference"))

    def _frozen(self) -> dict[str, Tensor]:
        named = self.model.named_parameters("model", remove_duplicate=False)
        return {name: parameter for name, parameter in named if not parameter.requires_grad}

    def policy(self) -> Any:
        """A plain transformers model in float32, with any adapter merged in."""
        model = copy.deepcopy(self.model).float()
        return model.merge_and_unload() if hasattr(model, "merge_and_unload") else model

    def result(self) -> Any:
        """The model to save. An adapter is merged unless it will find its base by name."""
        return self.policy() if self.origin.adapted and not self.origin.is_base_of(self.model) else self.model

    def publish(self, run: Path) -> None:
        publish(self.result(), self.chat.tokenizer, run)
