"""Loading transformers models, and what the rest of the package asks of them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Literal
from unittest import mock
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .errors import require
from .low_precision import quantization, suit_cpu

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def load_tokenizer(name: str) -> Any:
    """The transformers tokenizer of the hub model or the folder `name`."""
    return require("transformers").AutoTokenizer.from_pretrained(name)


def _is_adapter(name: str) -> bool:
    """Whether a hub model or a folder holds a peft adapter instead of whole weights."""
    return require("transformers").utils.find_adapter_config_file(name) is not None


def load_model(
    name: Any,
    *,
    scorer: bool = False,
    dtype: torch.dtype = torch.float32,
    device: str | torch.device = "cpu",
    quantize: Literal["4bit", "8bit"] | None = None,
    keep: Callable[[Tensor], Tensor] | None = None,
) -> Any:
    """A causal language model, or with `scorer` a reward model, by its hub `name` or folder.

    A peft adapter is merged into its base. Dropout is off, as it would move probability ratios from 1.
    A model that is loaded already is checked and moved to `device`, and keeps its dtype. On the device "meta"
    no weights are read, and the model has its checkpoint's `dtype`.

    `quantize` stores the linear layers in that many bits, with bitsandbytes. `keep` is given each weight as
    it is read, and returns what the model keeps in its place.
    """
    transformers = require("transformers")
    if isinstance(name, torch.nn.Module):
        model = name.to(device).eval()
        if not scorer:
            _require_known_head(without_adapter_wrapper(model))
        return model
    if _is_adapter(name):
        base_name = require("peft").PeftConfig.from_pretrained(name).base_model_name_or_path
        base = load_model(base_name, scorer=scorer, dtype=dtype, device=device, quantize=quantize, keep=keep)
        return base if base.device.type == "meta" else _with_adapter_merged(base, name, keep)
    # An adapter records this name, and may be loaded from another working directory.
    name = os.path.abspath(name) if os.path.isdir(name) else name
    options: dict[str, Any] = {"num_labels": 1} if scorer else {}
    config, device = transformers.AutoConfig.from_pretrained(name, **options), torch.device(device)
    loader = transformers.AutoModelForSequenceClassification if scorer else _generating_loader(config)
    if device.type == "meta":
        with device:
            return loader.from_config(config, dtype=config.dtype or torch.float32)
    if quantize:
        options |= {"quantization_config": quantization(quantize, dtype, device), "device_map": device}
    with _keeping(keep) if keep else nullcontext():
        model = loader.from_pretrained(name, dtype=dtype, **options)
    model = (model if quantize else model.to(device)).eval()
    if device.type == "cpu":
        suit_cpu(model)
    if not scorer:
        _require_known_head(model)
    return model


def _generating_loader(config: Any) -> Any:
    transformers = require("transformers")
    # Such as Mistral Small, which transformers knows only together with its image encoder.
    if (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    ):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@contextmanager
def _keeping(keep: Callable[[Tensor], Tensor]) -> Iterator[None]:
    seen: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def on_weight(module: Any, name: str, weight: Tensor) -> None:
        if not weight.is_meta and id(weight) not in seen:  # a tied weight comes twice
            seen[id(weight)], weight.data = weight, keep(weight.data)

    # Threads would read ahead, up to the whole model.
    with (
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        torch.nn.modules.module.register_module_parameter_registration_hook(on_weight),
    ):
        yield


def _with_adapter_merged(base: Any, name: str, keep: Callable[[Tensor], Tensor] | None) -> Any:
    adapted = require("peft").PeftModel.from_pretrained(base, name)
    if keep is None:
        model = adapted.merge_and_unload()
    else:
        for layer in adapted.modules():
            if hasattr(layer, "base_layer"):
                layer.merge()
                for weight in layer.get_base_layer().parameters():
                    weight.data = keep(weight.data)
        model = adapted.unload()
    for weight in model.parameters():
        weight.requires_grad_(weight.is_floating_point())
    if model.device.type == "cpu":
        suit_cpu(model)
    return model.eval()


def recompute_layers(model: Any) -> None:
    """Turns gradient checkpointing on for `model`. The switch in transformers needs dropout on too."""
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


def body(model: Any) -> Any:
    """The model up to its last hidden state. Llama 4 misnames that part, and then `base_model` is all."""
    return model.model if model.base_model is model else model.base_model


def end_ids(model: Any) -> list[int]:
    """The end-of-text ids in the config and the generation config of a model, a model's name, or None."""
    if model is None:
        return []
    if isinstance(model, str):
        transformers = require("transformers")
        configs = [transformers.AutoConfig.from_pretrained(model)]
        with suppress(OSError):  # a model need not have one
            configs.append(transformers.GenerationConfig.from_pretrained(model))
    else:
        configs = [model.config, getattr(model, "generation_config", None)]
    found = [getattr(each, "eos_token_id", None) for each in (configs[0].get_text_config(), *configs)]
    return [end for each in found if each is not None for end in ([each] if isinstance(each, int) else each)]


def output_head(model: Any) -> Callable[[Tensor], Tensor]:
    """The function from the last hidden states of `model` to its logits, with any scaling and capping."""
    config, linear = model.config.get_text_config(), model.get_output_embeddings()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    scale *= getattr(config, "lm_head_multiplier", None) or 1
    cap = getattr(config, "final_logit_softcapping", None)

    def head(hidden: Tensor) -> Tensor:
        logits = linear(hidden.to(linear.weight.dtype))  # state-space models keep their residual in float32
        logits = logits if scale == 1 else logits * scale
        return logits if cap is None else cap * torch.tanh(logits / cap)

    return head


@torch.no_grad()
def _require_known_head(model: Any) -> None:
    if not isinstance(model, require("transformers").GenerationMixin) or model.config.is_encoder_decoder:
        raise ValueError(f"Found a {type(model).__name__}, but need a causal language model of transformers.")
    inputs = {"input_ids": torch.tensor([[0, 1, 2]], device=model.device), "use_cache": False}
    inputs["attention_mask"] = torch.ones((1, 3), dtype=torch.long, device=model.device)
    ours, theirs = output_head(model)(body(model)(**inputs)[0]).float(), model(**inputs).logits.float()
    if ours.shape != theirs.shape or (ours - theirs).abs().max() > 0.02 * theirs.abs().max():
        raise ValueError(
            f"{type(model).__name__} makes its logits in a way that is not supported: "
            "they are not its output layer applied to its last hidden state."
        )


def shares_prefixes(model: Any, length: int) -> bool:
    """Whether a mask and position ids fully say what each token of `model` sees, up to this `length`.

    Recurrent and convolutional layers, ALiBi and sliding windows go by a token's place in the row instead.
    """
    model = without_adapter_wrapper(model)
    config = model.config.get_text_config()
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    return (
        model.is_backend_compatible()
        and not getattr(model, "_needs_plain_rows", bool)()
        and not getattr(model, "_is_stateful", False)
        and config._attn_implementation in ("sdpa", "eager")
        and set(getattr(config, "layer_types", None) or ()) <= _ATTENTION_LAYERS
        and all(length <= window for window in windows if window)
    )


def context_length(model: Any) -> int | None:
    """The most tokens that `model` has positions for, if it says."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)
