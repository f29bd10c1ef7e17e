"""Generation with vLLM, in this process."""

import itertools
import os
from collections.abc import Mapping
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from ..conversations import Chat
from ..errors import require
from ..models import load_tokenizer
from .engine import Draw, Engine, Sampling, Weights
from .weight_sync import save_adapter, save_weights


class VLLMEngine(Engine):
    """vLLM in this process. `model` is a hub name or a folder of whole weights.

    `options` go to `vllm.LLM`, and `tokenizer` is by default the model's own.
    """

    def __init__(self, model: str, tokenizer: Any = None, **options: Any) -> None:
        # Weights are handed over as tensors, which needs vLLM's core in this process.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        # Otherwise vLLM reports usage to its makers, and finds its address by routing to a public one.
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        self._vllm = require("vllm")
        fixed = {"logprobs_mode": "processed_logprobs", "generation_config": "vllm", "max_logprobs": -1}
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
            options.setdefault("distributed_executor_backend", "external_launcher")
        # vLLM seeds the global generators.
        with torch.random.fork_rng(devices=[]):
            self._llm = self._vllm.LLM(model, **{"seed": 0, **options, **fixed})
        max_length = self._llm.llm_engine.model_config.max_model_len
        super().__init__(load_tokenizer(model) if tokenizer is None else tokenizer, max_length)
        self.chat = Chat(self.tokenizer, model=model)
        self._can_sleep, self._asleep = options.get("enable_sleep_mode", False), False
        self._adapter: Any = None
        self._held, self._numbers = ExitStack(), itertools.count(1)
        self._has_workers = (
            options.get("tensor_parallel_size", 1) * options.get("pipeline_parallel_size", 1) > 1
        )

    def generate_tokens(self, prompts: list[list[int]], sampling: Sampling) -> list[Draw]:
        settings = [each | {"detokenize": bool(each["stop"])} for each in requests(len(prompts), sampling)]
        results = self._run(prompts, settings)
        outputs = [result.outputs[0] for result in results]
        return [(list(out.token_ids), _chosen(out.token_ids, out.logprobs)) for out in outputs]

    def score_tokens(self, sequences: list[list[int]], starts: list[int]) -> list[list[float]]:
        results = self._run(sequences, [{"max_tokens": 1, "prompt_logprobs": 0}] * len(sequences))
        return [
            _chosen(sequence[start:], result.prompt_logprobs[start:])
            for sequence, start, result in zip(sequences, starts, results, strict=True)
        ]

    def next_logits(self, prompts: list[list[int]]) -> Tensor:
        results = self._run(prompts, [{"max_tokens": 1, "temperature": 0, "logprobs": -1}] * len(prompts))
        tables = [result.outputs[0].logprobs[0] for result in results]
        return torch.tensor([[table[token].logprob for token in range(len(table))] for table in tables])

    def load_weights(self, weights: Weights) -> None:
        """Takes `merged_weights(model, as_saved=True)`: vLLM knows weights by their names in a checkpoint."""
        self._wake()
        self._drop_adapter()
        if self._has_workers:  # they would get the arguments pickled, all at once
            with TemporaryDirectory() as folder:
                save_weights(weights, folder)
                self._llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
        else:
            self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(weights)})
        if self._vllm.__version__.startswith("0.32.") and not self._has_workers:
            self._llm.apply_model(_repack)
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which holds states of the old weights.")

    def load_adapter(self, config: Mapping[str, Any], weights: Weights) -> None:
        """Needs the options `enable_lora=True` and a `max_lora_rank` that is large enough."""
        self._drop_adapter()
        folder, number = self._held.enter_context(TemporaryDirectory()), next(self._numbers)
        save_adapter(config, weights, folder)
        # Under a new name, so that no cached prefix of the last one is used.
        self._adapter = require("vllm.lora.request").LoRARequest(str(number), number, folder)

    def sleep(self) -> None:
        """With the option `enable_sleep_mode=True`, moves the weights to the host and frees the cache."""
        if self._can_sleep and not self._asleep:
            self._llm.sleep(level=1)
            self._asleep = True

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()
        self._held.close()

    def _wake(self) -> None:
        if self._asleep:
            torch.cuda.empty_cache()  # vLLM cannot use what torch keeps in reserve
            self._llm.wake_up()
            self._asleep = False

    def _drop_adapter(self) -> None:
        """vLLM itself evicts it when the next one comes."""
        self._adapter = None
        self._held.close()

    def _run(self, prompts: list[list[int]], settings: list[dict[str, Any]]) -> list[Any]:
        self._wake()
        parameters = [self._vllm.SamplingParams(**{"detokenize": False, **each}) for each in settings]
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        return self._llm.generate(inputs, parameters, use_tqdm=False, lora_request=self._adapter)


def requests(count: int, sampling: Sampling) -> list[dict[str, Any]]:
    """vLLM's sampling parameters for `count` prompts."""
    settings = {
        "max_tokens": sampling.max_new_tokens,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k or 0,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "min_tokens": sampling.min_new_tokens,
        "stop": list(sampling.stop_strings),
        "skip_special_tokens": False,
        "stop_token_ids": list(sampling.stop or ()),
        "ignore_eos": True,
        "logprobs": 0,
    }
    # A seed each: with one seed, the samples of a prompt would all be the same.
    return [settings | {"seed": seed} for seed in sampling._seeds(count)]


def _repack(model: Any) -> None:
    """On a CPU, vLLM 0.32 packs weights for its kernels. A reload misses experts and a tied output layer."""
    for layer in model.modules():
        if type(layer).__name__ == "ParallelLMHead" and hasattr(layer, "cpu_linear"):
            layer.quant_method.process_weights_after_loading(layer)
        kernel = getattr(getattr(layer, "quant_method", None), "moe_kernel", None)
        if kernel and hasattr(layer, "w13_weight") and layer.w13_weight.is_cpu:
            kernel.fused_experts.process_weights_after_loading(layer)


def _chosen(tokens: list[int], tables: list[dict[int, Any]]) -> list[float]:
    return [table[token].logprob for token, table in zip(tokens, tables, strict=True)]
