"""Starts the engine that an online algorithm's settings ask for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rl_collectors import connect_ray
from rl_llm import load_model
from rl_llm.engines import Engine, Replicas, TransformersEngine, VLLMEngine

from ...errors import RunError


def open_engine(learner: Any) -> Engine:
    config, tokenizer = learner.config, learner.chat.tokenizer
    options, dtype = dict(config.engine_options), learner.half_type or torch.float32
    # Whole weights, even if the run started from an adapter: the first sync brings that in.
    name = learner.model.name_or_path
    start: Callable[[], Engine]
    if config.engine == "vllm":
        if not name:
            raise RunError(
                "vLLM loads a model by its name, and this one has none. Save it to a folder first."
            )
        defaults: dict[str, Any] = {"dtype": dtype, "max_model_len": config.max_length and learner.max_length}
        if not config.replicas:
            defaults["gpu_memory_utilization"] = 0.3
        start = partial(VLLMEngine, name, tokenizer, **(defaults | options))
    elif config.shares_model:
        start = partial(TransformersEngine, learner.model, tokenizer, autocast=learner.half_type, **options)
    else:
        device = options.pop("device", learner.model.device.type if config.replicas else learner.model.device)
        start = partial(
            _own_copy,
            learner.policy() if learner.origin.is_object else name,
            tokenizer,
            dtype,
            device,
            **options,
        )
    if not config.replicas:
        try:
            return start()
        except TypeError as error:
            raise RunError(f"Cannot start the engine with {config.engine_options}: {error}") from error
    try:
        connect_ray(None)
    except RuntimeError as error:
        raise RunError(f"replicas run on Ray. {error}") from None
    device = learner.model.device
    actor = {"num_gpus": int(device.type == "cuda"), **config.replica_options}
    sync: Any = "files" if config.weights_folder else "broadcast"
    return Replicas(
        start, config.replicas, sync=sync, folder=config.weights_folder, device=str(device), **actor
    )


def _own_copy(source: Any, tokenizer: Any, dtype: torch.dtype, device: Any, **options: Any) -> Engine:
    model = load_model(source, dtype=dtype, device=device)
    for parameter in () if isinstance(source, str) else model.parameters():
        parameter.data = parameter.data.to(dtype)
    return TransformersEngine(model, tokenizer, **options)
