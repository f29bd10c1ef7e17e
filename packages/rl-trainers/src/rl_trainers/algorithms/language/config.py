"""The settings that all language algorithms share."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import field
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import BeforeValidator, Field
from pydantic.dataclasses import dataclass

from ...config.base import Config, Count, Fraction, Positive, Ranges, Size
from ...config.changes import Changeable, Fixed
from ...config.objects import Label, OrObject
from ...config.paths import absolute

LORA_LR, FULL_LR = 2e-4, 1e-5
SETTINGS = (
    "model",
    "teacher",
    "tokenizer",
    "dataset",
    "held_out_file",
    "task",
    "reward",
    "environment",
    "tools",
)
"""Those that name a file or take an object."""
_UNREAD_BY_0_1 = (
    *("history", "context", "chat_template_kwargs", "documents", "input_ids", "label", "margin", "weight"),
    *("sample_weight", "reasoning_content", "thinking", "reasoning"),
    *("image", "images", "image_url", "video", "videos", "audio", "audios"),
)


def _peft_fields(value: Any) -> Any:
    """A peft config as plain values, which config.yaml can hold."""
    if not hasattr(value, "peft_type"):
        return value
    return json.loads(json.dumps(value.to_dict(), default=sorted))


@dataclass(frozen=True, kw_only=True)
class LanguageConfig(Config):
    tunable: ClassVar[Ranges] = {"lr": (1e-6, 1e-3)}
    scalars_only: ClassVar[bool] = True
    _saving_memory: ClassVar[str] = "Lower micro_batch_tokens or max_length, or set gradient_checkpointing."

    refused: ClassVar[Mapping[str, str]] = {
        "env": "trains a language model; for a text env, give --task env:ID"
    }

    model: Changeable[Annotated[str, OrObject]]
    """A transformers model or peft adapter: a hub name or a folder, or from Python a loaded model."""
    tokenizer: Changeable[Annotated[str | None, OrObject]] = None
    """Another tokenizer than the model's: a hub name or a folder, or from Python a loaded one."""
    steps: Count = 200
    """Batches to train on."""
    batch_size: Changeable[Size] = 16
    """Prompts, examples or pairs in a batch, over all learner processes."""
    lr: Positive | None = None  # type: ignore[assignment]
    """The learning rate; by default 2e-4 with LoRA and 1e-5 without."""
    lr_warmup_steps: Changeable[Count] = 0
    """Steps over which the learning rate first rises linearly."""
    lr_decay_steps: Changeable[Count] = 0
    """The step by which it has fallen to lr_floor of itself; 0 for no decay."""
    lr_decay: Changeable[Literal["linear", "cosine"]] = "linear"
    """The shape of that fall: linear or cosine."""
    lr_floor: Fraction = 0.05
    """What is left of the learning rate after its decay, as a share."""
    max_grad_norm: Positive | None = 1.0
    lora_rank: Count = 16
    """The rank of the adapters that are trained; 0 trains all weights instead."""
    lora_alpha: Fixed[Positive | None] = None
    """Adapters are scaled by lora_alpha / lora_rank; by default by 2."""
    lora_modules: tuple[str, ...] = ()
    """Names of the layers to adapt; by default every linear layer but the output."""
    peft_config: Annotated[dict[str, Any] | None, BeforeValidator(_peft_fields)] = None
    """A peft config, or its fields, in place of the three lora settings: '{r: 8, use_dora: true}'."""
    reference_every: Changeable[Count] = 0
    """Steps after which the present weights become the reference of the KL penalty or of dpo; 0 for never."""
    prompt_format: Literal["auto", "chat", "text"] = "auto"
    """A prompt that is plain text becomes a user's message (chat), or is continued as it stands (text).
    auto is chat if the tokenizer has a chat template."""
    max_length: Size | None = None
    """The most tokens in a sequence; by default the model's context."""
    micro_batch_tokens: Changeable[Size] = 1024
    """Tokens in one forward and backward pass. It changes memory and speed, never the gradient."""
    gradient_checkpointing: Changeable[bool] = False
    """Compute each layer again in the backward pass, to save memory."""
    precision: Changeable[Literal["auto", "float32", "bfloat16", "float16"]] = "auto"  # type: ignore[assignment]
    """The dtype of frozen weights and of arithmetic; auto is the checkpoint's. Trained ones are float32."""
    quantize: Literal["4bit", "8bit"] | None = None
    """With LoRA: keep the frozen linear layers in this many bits."""
    shard: Changeable[bool] = False
    """Under torchrun, each process holds only its part of the weights, gradients and optimizer state."""
    image_options: dict[str, Any] = field(default_factory=dict)
    """Settings of the model's image processor, such as '{do_image_splitting: false}'."""
    template_options: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template, such as '{enable_thinking: false}'."""
    threads: Annotated[Size, Field(le=1024)] = field(default_factory=lambda: torch.get_num_threads())
    """Threads for torch; by default one for each core, or OMP_NUM_THREADS."""
    log_every: Size = 1
    checkpoint_seconds: Positive = 600.0
    eval_episodes: Size = 200
    """The most held-out prompts or examples in one evaluation."""

    def __post_init__(self) -> None:
        if self.peft_config is not None:
            if self.lora_alpha or self.lora_modules or self.lora_rank not in (16, self.peft_config.get("r")):
                raise ValueError("peft_config takes the place of lora_rank, lora_alpha and lora_modules.")
            object.__setattr__(self, "lora_rank", self.peft_config.get("r") or self.lora_rank)
        if self.lr is None:
            object.__setattr__(self, "lr", LORA_LR if self.lora_rank else FULL_LR)
        if self.quantize and not self.lora_rank:
            raise ValueError("Quantized weights cannot be trained, so quantize needs a lora_rank above 0.")
        if self.quantize and self.shard:
            raise ValueError("quantize and shard cannot go together. Choose one.")
        if self.reference_every and not self.has_reference:
            raise ValueError("reference_every needs a loss that has a reference, such as one with a kl_coef.")
        if isinstance(self.model, Label) and self.device == "cpu":  # a model on a GPU stays there
            object.__setattr__(self, "device", str(getattr(self.model.value, "device", "cpu")))
        for name in SETTINGS:
            if value := getattr(self, name, None):
                entries = tuple(
                    _located(name, each) for each in (value if isinstance(value, tuple) else [value])
                )
                object.__setattr__(self, name, entries if isinstance(value, tuple) else entries[0])

    @property
    def has_reference(self) -> bool:
        """Whether the loss compares the model with an earlier one."""
        return bool(getattr(self, "kl_coef", 0) or getattr(self, "minor_beta", 0))

    def _require_memory(self) -> None:
        from .memory import require_memory

        require_memory(self)

    @classmethod
    def completed(cls, saved: dict[str, Any]) -> dict[str, Any]:
        """A saved config, which if release 0.1 wrote it gets the settings that say what that release did."""
        if "prompt_format" in saved:
            return saved
        known = {each.name for each in dataclasses.fields(cls)}
        before = {"prompt_format": "chat", "overlap_turns": False, "resample_rounds": 0}
        before |= {"precision": "float32", "send_adapter": False}
        unread = _UNREAD_BY_0_1 + ("tools",) * ("dataset" not in known or not saved.get("dataset"))
        changed: dict[str, Any] = {"columns": dict.fromkeys(unread) | saved.get("columns", {})}
        if str(saved.get("reward")).startswith("model:") and "reward_options" in saved:
            changed["reward_options"] = saved["reward_options"] | {"prompt_format": "chat"}
        if not saved.get("lora_modules"):
            changed["lora_modules"] = ["all-linear"]
        return {name: value for name, value in before.items() if name in known} | saved | changed


def _located(setting: str, value: str) -> str:
    # A bare word is a built-in task, reward or tool, even if a folder has that name.
    built_in = setting in ("task", "reward", "environment", "tools") and value.isidentifier()
    return value if built_in or isinstance(value, Label) else absolute(value)
