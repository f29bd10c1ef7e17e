"""peft adapters: putting them on a model, and its weights with them merged in."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from .errors import require
from .low_precision import dequantized, is_quantized
from .models import body, without_adapter_wrapper

# Their kernels read the weight of `out_proj` and never call the layer, so peft refuses to adapt it.
_STATE_SPACE = {"mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h"}
# Each changes the base weights, or acts only in peft's own forward pass.
_UNUSABLE = ("trainable_token_indices", "alora_invocation_tokens", "layer_replication", "is_prompt_learning")
logger = logging.getLogger(__name__)


def add_lora(model: Any, rank: int, *, alpha: float | None = None, modules: Sequence[str] = ()) -> Any:
    """A peft model that trains float32 adapters of `rank`, scaled by `alpha / rank` (by default 2).

    `modules` names the layers to adapt. The default is every linear layer that text passes through, apart
    from the output layer; `["all-linear"]` is peft's own choice.
    """
    if "dt_proj" in modules:
        raise ValueError("An adapter on dt_proj would never learn: the model never calls that layer.")
    config = require("peft").LoraConfig(
        r=rank,
        lora_alpha=2 * rank if alpha is None else alpha,
        target_modules="all-linear" if list(modules) in ([], ["all-linear"]) else list(modules),
        exclude_modules=None if modules else _unfit(model) or None,
    )
    return add_adapter(model, config)


def add_adapter(model: Any, config: Any) -> Any:
    """A peft model that trains, in float32, the adapter which the peft `config` describes."""
    config = copy.deepcopy(config)
    config.task_type = "CAUSAL_LM" if model.can_generate() else "SEQ_CLS"
    unusable = [name for name in _UNUSABLE if getattr(config, name, None)]
    unusable += ["bias"] * (getattr(config, "bias", "none") != "none")
    start = getattr(config, "init_lora_weights", True)
    unusable += ["init_lora_weights"] * (start not in (True, False, "gaussian", "orthogonal"))
    if unusable:
        raise ValueError(f"Cannot train an adapter with {unusable[0]}={getattr(config, unusable[0])!r}.")
    if getattr(config, "lora_dropout", 0):
        logger.warning(
            "lora_dropout has no effect: dropout is off, as it would move probability ratios from 1."
        )
    if getattr(config, "target_modules", "") is None and model.config.model_type in _STATE_SPACE:
        config.target_modules, config.exclude_modules = "all-linear", _unfit(model)
    adapted = require("peft").get_peft_model(model, config).eval()
    ends = (model.get_output_embeddings(), model.get_input_embeddings())
    if any(hasattr(each, "base_layer") for each in ends):
        modules = sorted(config.target_modules)
        raise ValueError(f"LoRA modules {modules} include an embedding, which cannot be adapted here.")
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return adapted


def _unfit(model: Any) -> list[str]:
    """Linear layers that are never called, that route tokens, or that read images and sound."""
    names = {"dt_proj", "router"} | ({"out_proj"} if model.config.model_type in _STATE_SPACE else set())
    reads_text = {
        *body(model).get_decoder().modules(),
        model.get_output_embeddings(),
        getattr(model, "score", None),
    }
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
        and (name.rpartition(".")[2] in names or module not in reads_text)
    ]


def merged_weights(model: Any, *, as_saved: bool = False) -> Iterator[tuple[str, Tensor]]:
    """The names and values of the parameters, one at a time, with any adapter added in.

    The model is unchanged. With `as_saved` they are the tensors of a checkpoint's files, as vLLM needs them:
    buffers are among them, and experts that transformers holds in one tensor come singly. Quantized weights
    come in the model's dtype. Of a model that FSDP has sharded, all processes must read them together.
    """
    model = without_adapter_wrapper(model)
    weights = _merged(model, "", set(), model.dtype, buffers=as_saved)
    if hasattr(model, "unshard"):  # their memory is freed before the reader is done with them
        weights = ((name, weight.clone()) for name, weight in weights)
    if not as_saved:
        yield from weights
        return
    revert = require("transformers.core_model_loading", "transformers").revert_weight_conversion
    for _, module in groupby(weights, key=lambda named: named[0].rpartition(".")[0]):
        yield from revert(model, dict(module)).items()


def _merged(
    module: Any, path: str, seen: set[Tensor], dtype: torch.dtype, *, buffers: bool
) -> Iterator[tuple[str, Tensor]]:
    if hasattr(module, "original_module"):  # trained whole, as one of `modules_to_save`
        module = module.modules_to_save[module.active_adapters[0]]
    if hasattr(module, "base_layer") or is_quantized(module):
        module, seen = _plain_copy(module, dtype), set()  # remembering a copy would keep it in memory
    with ExitStack() as stack:
        if hasattr(module, "unshard"):
            module.unshard()
            stack.callback(module.reshard)
        own = dict(module.named_parameters(recurse=False))
        for name, buffer in module.named_buffers(recurse=False) if buffers else ():
            if name not in module._non_persistent_buffers_set:
                own[name] = buffer
        for name, tensor in own.items():
            if tensor not in seen:
                seen.add(tensor)
                yield path + name, tensor.detach()
        for name, child in module.named_children():
            yield from _merged(child, f"{path}{name}.", seen, dtype, buffers=buffers)


@torch.no_grad()
def _plain_copy(layer: Any, dtype: torch.dtype) -> Any:
    if is_quantized(layer):
        return dequantized(layer, dtype)
    if is_quantized(base := layer.base_layer):
        plain, (name,) = dequantized(base, dtype), layer.active_adapters
        if name in layer.lora_variant:  # such as DoRA
            plain.weight.copy_(layer.lora_variant[name].merge_safe(layer, name, plain.weight))
        else:
            plain.weight.add_(layer.get_delta_weight(name))
        return plain
    layer = copy.deepcopy(layer)
    while hasattr(layer, "base_layer"):  # a layer of experts has one wrapper for each of its parameters
        layer.merge()
        layer = layer.base_layer
    return layer
