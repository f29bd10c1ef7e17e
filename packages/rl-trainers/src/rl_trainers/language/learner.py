"""What all language algorithms share: the model, its reference, the gradient step and the saved result."""

import copy
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import field
from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor, nn

from rl_llm import add_lora, load_model, load_tokenizer, micro_batches, models, sequence_log_probs
from rl_llm.conversations import Chat
from rl_objectives.losses import LossOutput

from .. import learners
from ..algorithm import Algorithm, Metrics
from ..config import Config, Count, Fraction, Positive, Ranges, Size
from ..errors import RunError, explained
from ..paths import Absolute, absolute
from .batches import totals

LORA_LR, FULL_LR = 2e-4, 1e-5


@dataclass(frozen=True, kw_only=True)
class LanguageConfig(Config):
    tunable: ClassVar[Ranges] = {"lr": (1e-6, 1e-3)}
    scalars_only: ClassVar[bool] = True

    refused: ClassVar[Mapping[str, str]] = {
        "env": "trains a language model; for a text env, give --task env:ID"
    }

    model: Annotated[str, Absolute]
    """A transformers model or peft adapter: a hub name or a folder."""
    steps: Count = 200
    """Batches to train on."""
    batch_size: Size = 16
    """Prompts, examples or pairs in a batch, over all learner processes."""
    lr: Positive | None = None  # type: ignore[assignment]
    """The learning rate; by default 2e-4 with LoRA and 1e-5 without."""
    lr_warmup_steps: Count = 0
    """Steps over which the learning rate first rises linearly."""
    lr_decay_steps: Count = 0
    """The step by which it has fallen linearly to lr_floor of itself; 0 for no decay."""
    lr_floor: Fraction = 0.05
    """What is left of the learning rate after its decay, as a share."""
    max_grad_norm: Positive | None = 1.0
    lora_rank: Count = 16
    """The rank of the adapters that are trained; 0 trains all weights instead."""
    lora_alpha: Positive | None = None
    """Adapters are scaled by lora_alpha / lora_rank; by default by 2."""
    lora_modules: tuple[str, ...] = ()
    """Names of the layers to adapt; by default every linear layer but the output."""
    max_length: Size | None = None
    """The most tokens in a sequence; by default the model's context."""
    micro_batch_tokens: Size = 1024
    """Tokens in one forward and backward pass. It changes memory and speed, never the gradient."""
    gradient_checkpointing: bool = False
    """Compute each layer again in the backward pass, to save memory."""
    template_options: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template, such as '{enable_thinking: false}'."""
    threads: Annotated[Size, Field(le=1024)] = field(default_factory=lambda: torch.get_num_threads())
    """Threads for torch; by default one for each core, or OMP_NUM_THREADS."""
    log_every: Size = 1
    checkpoint_seconds: Positive = 600.0
    eval_episodes: Size = 200
    """The most held-out prompts or examples in one evaluation."""

    def __post_init__(self) -> None:
        if self.lr is None:
            object.__setattr__(self, "lr", LORA_LR if self.lora_rank else FULL_LR)
        for name in ("dataset", "held_out_file", "task", "reward"):
            value = getattr(self, name, None)
            # A bare word is a built-in task or reward, even if a folder has that name.
            if value is not None and not (name in ("task", "reward") and value.isidentifier()):
                object.__setattr__(self, name, absolute(value))


class LanguageAlgorithm(Algorithm):
    """A batch holds right-padded `tokens` and the `mask` of those to learn from."""

    config: LanguageConfig
    scores_sequences: ClassVar[bool] = False
    """Whether the model ends in one score instead of a vocabulary."""

    def __init__(self, config: LanguageConfig) -> None:
        super().__init__(config)
        if config.batch_size < learners.count():
            raise RunError(f"batch_size is {config.batch_size}, too few for {learners.count()} learners.")
        self.half_type = torch.bfloat16 if config.precision == "bfloat16" else None
        with explained():
            self.model = self._load(frozen=config.lora_rank > 0)
            self.chat = Chat(load_tokenizer(config.model), **config.template_options)
            if config.lora_rank:
                options: dict[str, Any] = {"alpha": config.lora_alpha, "modules": config.lora_modules}
                self.model = add_lora(self.model, config.lora_rank, **options)
        if config.gradient_checkpointing:
            models.recompute_layers(self.model)
        limits = filter(None, [config.max_length, models.context_length(self.model)])
        self.max_length: int | None = min(limits, default=None)
        self.optimizer = self.make_optimizer(self.model.parameters())
        # In a list, so that it is no submodule: a checkpoint does not hold what never changes.
        self._reference: list[nn.Module] = []

    def _load(self, *, frozen: bool) -> Any:
        """Weights that are trained stay in float32, where small steps are not rounded away."""
        config, dtype = self.config, (frozen and self.half_type) or torch.float32
        return load_model(config.model, scorer=self.scores_sequences, dtype=dtype, device=config.device)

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
        """Under the model as it was loaded: the adapter switched off, or else a second copy."""
        if self.config.lora_rank:
            with self.model.disable_adapter():
                return self.log_probs(batch)
        if not self._reference:
            # Loading must not move the generator, or a resumed run would differ from an unbroken one.
            with torch.random.fork_rng(devices=[]):
                self._reference.append(self._load(frozen=False))
        return self.log_probs(batch, self._reference[0])

    def parts(self, batch: TensorDict) -> list[list[int]]:
        """The rows of each micro-batch. Rows with nothing masked are in none."""
        shared = models.shares_prefixes(self.model, batch["tokens"].shape[-1])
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
            (output.loss * learners.count()).backward()
            for name, value in output.metrics.items():
                sums[name] += value
        norms = torch.stack([optimizer.step() for optimizer in self.optimizers.values()])
        metrics = totals(sums) | {"grad_norm": norms.norm().item()}
        return {name: torch.tensor(value) for name, value in metrics.items()}

    def schedule(self, step: int) -> None:
        """Sets the learning rate for batch number `step`, counted from 0."""
        config = self.config
        factor = min((step + 1) / (config.lr_warmup_steps + 1), 1.0)
        if config.lr_decay_steps:
            factor *= 1 - (1 - config.lr_floor) * min(step / config.lr_decay_steps, 1.0)
        for optimizer in self.optimizers.values():
            optimizer._scale_lr(factor)

    def snapshot(self) -> dict[str, Any]:
        snapshot = super().snapshot()
        frozen = self._frozen()
        snapshot["weights"] = {name: each for name, each in snapshot["weights"].items() if name not in frozen}
        return snapshot

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot | {"weights": self._frozen() | snapshot["weights"]})

    def _frozen(self) -> dict[str, Tensor]:
        named = self.model.named_parameters("model", remove_duplicate=False)
        return {name: parameter for name, parameter in named if not parameter.requires_grad}

    def policy(self) -> Any:
        """A plain transformers model in float32, with any adapter merged in."""
        model = copy.deepcopy(self.model).float()
        return model.merge_and_unload() if self.config.lora_rank else model

    def result(self) -> Any:
        """The model to save. An adapter on top of another adapter would not load by itself."""
        return self.policy() if self.config.lora_rank and models.is_adapter(self.config.model) else self.model

    def publish(self, run: Path) -> None:
        partial, folder = run / ".model.partial", run / "model"
        shutil.rmtree(partial, ignore_errors=True)
        self.result().save_pretrained(partial)
        self.chat.tokenizer.save_pretrained(partial)
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
