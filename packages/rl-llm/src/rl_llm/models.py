"""Loading transformers models, with or without LoRA, and what the rest of the package asks of them."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .errors import require

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def load_tokenizer(name: str) -> Any:
    """The tokenizer of a hub model or a folder."""
    return require("transformers").AutoTokenizer.from_pretrained(name)


def is_adapter(name: str) -> bool:
    """Whether a hub model or a folder holds a peft adapter instead of whole weights."""
    return require("transformers").utils.find_adapter_config_file(name) is not None


def load_model(
    name: str, *, scorer: bool = False, dtype: torch.dtype = torch.float32, device: str | torch.device = "cpu"
) -> Any:
    """A causal language model, or with `scorer` a reward model, from the hub or a folder.

    A peft adapter is merged into its base. Dropout is off, as it would move probability ratios from 1.
    """
    transformers = require("transformers")
    if is_adapter(name):
        peft = require("peft")
        base_name = peft.PeftConfig.from_pretrained(name).base_model_name_or_path
        base = load_model(base_name, scorer=scorer, dtype=dtype, device=device)
        return peft.PeftModel.from_pretrained(base, name).merge_and_unload().requires_grad_(True).eval()
    # An adapter records this name, and may be loaded from another working directory.
    name = os.path.abspath(name) if os.path.isdir(name) else name
    if scorer:
        loader = transformers.AutoModelForSequenceClassification
        return loader.from_pretrained(name, dtype=dtype, num_labels=1).to(device).eval()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).eval()
    _require_known_head(model)
    return model


def add_lora(model: Any, rank: int, *, alpha: float | None = None, modules: Sequence[str] = ()) -> Any:
    """A peft model that trains float32 adapters on `modules`, by default on every linear layer."""
    peft = require("peft")
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank if alpha is None else alpha,
        target_modules=list(modules) or "all-linear",
        task_type="CAUSAL_LM" if model.can_generate() else "SEQ_CLS",
    )
    adapted = peft.get_peft_model(model, config).eval()
    if hasattr(model.get_output_embeddings(), "base_layer") or hasattr(
        model.get_input_embeddings(), "base_layer"
    ):
        raise ValueError(f"LoRA modules {list(modules)} include an embedding, which cannot be adapted here.")
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return adapted


def recompute_layers(model: Any) -> None:
    """Gradient checkpointing. The switch in transformers works only in training mode, with dropout on."""
    layer_type = require("transformers").modeling_layers.GradientCheckpointingLayer
    for module in model.modules():
        if isinstance(module, layer_type):
            module.forward = partial(_recomputed, module.forward)


def _recomputed(forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    return checkpoint(partial(forward, **options), *inputs, use_reentrant=False)


def without_adapter_wrapper(model: Any) -> Any:
    """The transformers model inside a peft model. Its layers still hold the adapters."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def merged_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """The parameters under their plain names, one at a time, with LoRA added in. The model is unchanged."""
    model = without_adapter_wrapper(model)
    for name, parameter in model.named_parameters():
        path, adapted, leaf = name.partition(".base_layer.")
        weight = parameter.detach()
        if adapted and leaf == "weight":
            layer = model.get_submodule(path)
            deltas = (layer.get_delta_weight(adapter).detach() for adapter in layer.active_adapters)
            weight = sum(deltas, weight).to(weight.dtype)
        if ".lora_" not in name:
            yield name.replace(".base_layer.", "."), weight


def output_head(model: Any) -> Callable[[Tensor], Tensor]:
    """Hidden states to logits, with the scaling and capping that some families apply after the last layer."""
    config, linear = model.config.get_text_config(), model.get_output_embeddings()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    cap = getattr(config, "final_logit_softcapping", None)

    def head(hidden: Tensor) -> Tensor:
        logits = linear(hidden) if scale == 1 else linear(hidden) * scale
        return logits if cap is None else cap * torch.tanh(logits / cap)

    return head


@torch.no_grad()
def _require_known_head(model: Any) -> None:
    inputs = {"input_ids": torch.tensor([[0, 1, 2]], device=model.device), "use_cache": False}
    inputs["attention_mask"] = torch.ones((1, 3), dtype=torch.long, device=model.device)
    ours, theirs = output_head(model)(model.base_model(**inputs)[0]).float(), model(**inputs).logits.float()
    if ours.shape != theirs.shape or (ours - theirs).abs().max() > 0.02 * theirs.abs().max():
        raise ValueError(
            f"{type(model).__name__} makes its logits in a way that is not supported: "
            "they are not its output layer applied to its last hidden state."
        )


def shares_prefixes(model: Any, length: int) -> bool:
    """Whether an attention mask and position ids fully say what each token sees, up to this length.

    Recurrent and convolutional layers, ALiBi and sliding windows go by a token's place in the row instead.
    """
    model = without_adapter_wrapper(model)
    config = model.config.get_text_config()
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    return (
        model.is_backend_compatible()
        and not getattr(model, "_is_stateful", False)
        and config._attn_implementation in ("sdpa", "eager")
        and set(getattr(config, "layer_types", None) or ()) <= _ATTENTION_LAYERS
        and all(length <= window for window in windows if window)
    )


def context_length(model: Any) -> int | None:
    """The most tokens that the model has positions for, if it says."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)
