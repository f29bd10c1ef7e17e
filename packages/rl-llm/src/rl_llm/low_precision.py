"""Weights in fewer bits: quantization with bitsandbytes, and half precision on a CPU that lacks it."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .errors import require


def _cpu_lacks(dtype: torch.dtype) -> bool:
    checks = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}
    return dtype in checks and not (
        torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, checks[dtype])()
    )


def quantization(bits: str, dtype: torch.dtype, device: torch.device) -> Any:
    """The config of transformers for QLoRA's NF4 (Dettmers et al., 2023), or for LLM.int8."""
    require("bitsandbytes")
    make = require("transformers").BitsAndBytesConfig
    if bits == "8bit":
        return make(load_in_8bit=True)
    if bits != "4bit":
        raise ValueError(f"quantize is {bits!r}, but must be 4bit or 8bit.")
    return make(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.float32 if device.type == "cpu" and _cpu_lacks(dtype) else dtype,
    )


def is_quantized(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("bitsandbytes.")


def dequantized(layer: Any, dtype: torch.dtype) -> nn.Linear:
    """A plain layer with the weights that a quantized one stands for."""
    plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    weight = require("peft.utils.integrations").dequantize_bnb_weight(
        layer.weight, getattr(layer, "state", None)
    )
    plain.weight, plain.bias = nn.Parameter(weight.to(dtype), requires_grad=False), layer.bias
    return plain


def suit_cpu(model: nn.Module) -> None:
    """Without instructions for them, products in half precision take 8 to 35 times as long as in float32."""
    for layer in model.modules():
        if type(layer) is nn.Linear and _cpu_lacks(layer.weight.dtype):
            layer.forward = partial(_through_float32, layer)  # type: ignore[method-assign]
        elif hasattr(layer, "support_avx512bf16_for_cpu"):
            # bitsandbytes would repack the weights for a kernel that has no gradient.
            layer.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


def _through_float32(layer: nn.Linear, x: Tensor) -> Tensor:
    if (
        not x.is_cpu
        or layer.weight.dtype == torch.float32
        or (layer.weight.requires_grad and torch.is_grad_enabled())
    ):
        return F.linear(x, layer.weight, layer.bias)
    product = _FrozenProduct.apply(x, layer.weight)
    return product if layer.bias is None else product + layer.bias


class _FrozenProduct(torch.autograd.Function):
    """Widens the weight again for the backward pass, where autograd would keep the wide copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        with torch.autocast("cpu", enabled=False):
            return F.linear(x.float(), weight.float()).to(weight.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.float() @ ctx.saved_tensors[0].float(), None
