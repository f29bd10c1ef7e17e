"""Starts the engine that an online algorithm's settings ask for, and keeps it supplied with weights."""

import os
import secrets
import socket
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import peft
import torch
from torch import Tensor
from transformers import AutoConfig

from rl_collectors import connect_ray
from rl_llm import load_model
from rl_llm.conversations import Encoded
from rl_llm.engines import Engine, Replicas, Sampling, TransformersEngine, VLLMEngine, VLLMServers

from ...core.limits import memory
from ...errors import RunError
from ...optim import distributed
from .batches import as_batch
from .memory import cache_bytes, count, estimate
from .saving import trained_weights

_VLLM_ADAPTS = {f"{name}_proj" for name in ("q", "k", "v", "o", "qkv", "gate", "up", "down", "gate_up")}
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_MOST_GAP = 0.3
"""Half precision alone gives about 0.02."""
_VLLM_OWN_BYTES = 3 * 2**30
"""Of its activations, its CUDA graphs and its context."""


def open_engine(learner: Any) -> Engine:
    config, tokenizer = learner.config, learner.chat.tokenizer
    if learner.images is not None and learner.images.seen and (config.engine == "vllm" or config.replicas):
        raise RunError("Prompts with images need the engine transformers, without replicas.")
    try:
        if config.servers:
            name = distributed.all_gather(f"rl-{secrets.token_hex(4)}")[0]
            options = {"folder": config.weights_folder, "adapter_name": name, **config.engine_options}
            return VLLMServers(config.servers, tokenizer, **options)
        start = _starter(learner)
        if not config.replicas:
            return start()
    except TypeError as error:
        raise RunError(f"Cannot start the engine with {config.engine_options}: {error}") from error
    try:
        connect_ray(None)
    except RuntimeError as error:
        raise RunError(f"replicas run on Ray. {error}") from None
    device = learner.model.device
    actor = {"num_gpus": int(device.type == "cuda"), **config.replica_options}
    if device.type == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        own = visible.split(",")[device.index].strip() if visible else str(device.index)
        actor["avoid"] = distributed.all_gather((socket.gethostname(), own))
    sync: Any = "files" if config.weights_folder else "broadcast"
    return Replicas(
        start, config.replicas, sync=sync, folder=config.weights_folder, device=str(device), **actor
    )


def _starter(learner: Any) -> Callable[[], Engine]:
    config, tokenizer, options = learner.config, learner.chat.tokenizer, dict(learner.config.engine_options)
    if config.shares_model:
        return partial(TransformersEngine, learner.model, tokenizer, autocast=learner.half_type, **options)
    # Whole weights, even if the run started from an adapter: the first sync brings that in.
    name = learner.model.name_or_path
    if config.engine == "vllm":
        if not name:
            raise RunError(
                "vLLM loads a model by its name, and this one has none. Save it to a folder first."
            )
        return partial(VLLMEngine, name, tokenizer, **(vllm_options(learner) | options))
    device = options.pop("device", learner.model.device.type if config.replicas else learner.model.device)
    source = learner.policy() if learner.origin.is_object else name
    images = None if config.replicas else learner.images
    return partial(_own_copy, source, tokenizer, learner.origin.dtype, device, images, **options)


def _own_copy(source: Any, tokenizer: Any, dtype: Any, device: Any, images: Any, **options: Any) -> Engine:
    model = load_model(source, dtype=dtype, device=device).requires_grad_(False)
    for parameter in () if isinstance(source, str) else model.parameters():
        parameter.data = parameter.data.to(dtype)
    if images is not None:
        images.show_to(model)
    return TransformersEngine(model, tokenizer, **options)


def vllm_options(learner: Any) -> dict[str, Any]:
    """Its dtype, context and memory, from the model and the run."""
    config, outline, dtype = learner.config, learner.origin.outline, learner.origin.dtype
    lengths = [learner.player.longest_episode, config.max_length and learner.max_length]
    length = min(filter(None, lengths), default=None)
    # With -1, vLLM takes the longest context that fits.
    options: dict[str, Any] = {"dtype": dtype, "max_model_len": length or -1}
    if dtype != torch.float32:
        options["hf_overrides"] = {"head_dtype": "float32"}
    if sends_adapter(learner):
        rank = min(each for each in _VLLM_RANKS if each >= _rank(learner.model))
        options |= {"enable_lora": True, "max_lora_rank": rank, "lora_target_modules": sorted(_VLLM_ADAPTS)}
    episodes = -(-config.batch_size // distributed.world_size()) * config.samples
    cache = episodes * (length or learner.max_length or 4096) * cache_bytes(outline, dtype)
    room = memory(config.device)
    if config.device == "cpu":
        return options | {"kv_cache_memory_bytes": max(min(cache, room // 8), 2**28)}
    if config.replicas:
        return options
    parts = estimate(config, outline, distributed.world_size())
    # While the engine is awake, a learner that waits for it has neither activations nor gradients.
    resting = sum(size for name, size in parts.items() if name != "engine")
    if config.sleeps:
        resting -= parts["activations and generation"] + parts["gradients and optimizer"] / 3
    wanted = count(outline) * dtype.itemsize + _VLLM_OWN_BYTES + cache
    share = max(min(wanted, 0.92 * room - resting) / room, 0.05)
    return options | {"gpu_memory_utilization": round(share, 3), "enable_sleep_mode": config.sleeps}


def _rank(model: Any) -> int:
    adapter = model.active_peft_config
    return max([adapter.r, *adapter.rank_pattern.values()])


def sends_adapter(learner: Any) -> bool:
    """Whether vLLM can run the adapter as it is, on the weights that it loads by name."""
    config, model = learner.config, learner.model
    if not (config.engine == "vllm" and config.send_adapter and learner.origin.adapted):
        return False
    adapter = model.active_peft_config
    layers = {name.rpartition(".")[2] for name, each in model.named_modules() if hasattr(each, "base_layer")}
    return (
        isinstance(adapter, peft.LoraConfig)
        and not (adapter.use_dora or adapter.lora_bias or adapter.modules_to_save)
        and layers <= _VLLM_ADAPTS
        and _rank(model) <= _VLLM_RANKS[-1]
        and not _prefix(learner)
        and learner.saves_adapter
    )


def _prefix(learner: Any) -> str:
    """Llama 4 loads as its text model alone, whose names lack what vLLM knows them by."""
    model = learner.model
    inner = model.config.model_type == "llama4_text" and model.name_or_path
    whole = inner and AutoConfig.from_pretrained(model.name_or_path).model_type == "llama4"
    return "language_model." if whole else ""


def checkpoint_weights(learner: Any) -> Iterator[tuple[str, Tensor]]:
    """As vLLM takes them. Trained weights travel in the dtype that it holds them in."""
    prefix, dtype = _prefix(learner), learner.origin.dtype
    for name, weight in learner.policy_weights(as_saved=True):
        yield prefix + name, weight.to(dtype) if weight.ndim > 1 else weight


def send_weights(learner: Any, engine: Any, *, adapter: bool) -> None:
    """Servers are shared by all ranks. Rank 0 sends them the weights, while none of the ranks uses them."""
    config, model = learner.config, learner.model
    sends = not (config.servers and distributed.rank())
    distributed.all_gather(None)
    if adapter:
        weights = peft.get_peft_model_state_dict(model, trained_weights(model), save_embedding_layers=False)
        engine.load_adapter(model.active_peft_config.to_dict(), weights.items() if sends else None)
    else:
        stream = checkpoint_weights(learner) if config.engine == "vllm" else learner.policy_weights()
        engine.load_weights(stream if sends else None)
        deque(stream if learner._sharded else (), maxlen=0)
    distributed.all_gather(None)


def require_same_model(learner: Any, engine: Engine, prompt: list[int]) -> None:
    """vLLM passes over weights that it does not know, and a server may hold any model."""
    sampling = Sampling(min(16, learner.config.max_new_tokens), learner.temperature, stop=(), seed=0)
    (reply,) = engine.generate([prompt], sampling)
    rows = as_batch([Encoded(prompt + reply.tokens, [False] * len(prompt) + [True] * len(reply.tokens))])
    ours = learner.in_parts(rows.to(learner.model.device), learner.log_probs)[0, len(prompt) :].cpu()
    gap = max(distributed.all_gather((ours - torch.tensor(reply.log_probs)).abs().mean().item()))
    if gap > _MOST_GAP * (4 if learner.config.quantize else 1):
        raise RunError(
            f"vLLM's log-probabilities differ from the learner's by {gap:.2f} for each token, so it does not "
            "hold the same weights. Does it serve this model? If so, try --send-adapter false."
        )
