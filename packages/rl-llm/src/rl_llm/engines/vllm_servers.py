"""Generation with vLLM servers that are already running."""

import os
import secrets
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

import torch
from torch import Tensor

from ..errors import require
from .engine import Draw, Engine, Sampling, Weights
from .routing import Router
from .vllm import requests
from .weight_sync import save_adapter, save_weights

_OPEN_REQUESTS = 256
_TO_START_WITH = {
    "/v1/load_lora_adapter": "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora",
    "/collective_rpc": "VLLM_SERVER_DEV_MODE=1",
}


class VLLMServers(Engine):
    """One or more of `vllm serve` at `urls`, all with the model of `tokenizer`.

    New weights are written below `folder`, which the servers must see under the same name; by default that is
    the temporary folder. A request fails after `timeout` seconds. Any key is read from `VLLM_API_KEY`.
    Several clients share one `adapter_name` if only one of them sends the weights, and the others give None.
    """

    def __init__(
        self,
        urls: str | Sequence[str],
        tokenizer: Any,
        *,
        folder: str | os.PathLike | None = None,
        timeout: float = 3600.0,
        adapter_name: str | None = None,
    ) -> None:
        self._urls = [_base(each) for each in ([urls] if isinstance(urls, str) else urls)]
        self._folder, self._route = folder and Path(folder).absolute(), Router(len(self._urls))
        self._adapter_name, self._held = adapter_name or f"rl-{secrets.token_hex(4)}", ExitStack()
        self._urllib3, key = require("urllib3"), os.environ.get("VLLM_API_KEY")
        self._http = self._urllib3.PoolManager(
            maxsize=_OPEN_REQUESTS,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=self._urllib3.Timeout(connect=10, read=timeout),
            # A server closes idle connections, and the next request may just have taken one.
            retries=self._urllib3.Retry(2, allowed_methods=None, redirect=False),
        )
        served = [self._ask(url, "/v1/models")["data"][0] for url in self._urls]
        if len(names := {each["id"] for each in served}) != 1:
            raise ValueError(f"Need servers of one model, but found {sorted(names)}.")
        self._base_name = self._model = names.pop()
        super().__init__(tokenizer, min(each["max_model_len"] for each in served))
        for url in self._urls:
            probe = {"max_tokens": 1, "temperature": 1, "top_k": 1, "logprobs": 0}
            if self._complete(url, [0], probe)["logprobs"]["token_logprobs"][0] < -1e-5:
                raise ValueError(
                    f"{url} gives log-probabilities from before the temperature and the cuts. "
                    "Start it with --logprobs-mode processed_logprobs."
                )

    def generate_tokens(self, prompts: list[list[int]], sampling: Sampling) -> list[Draw]:
        choices = self._run(prompts, requests(len(prompts), sampling))
        return [(each["token_ids"], each["logprobs"]["token_logprobs"]) for each in choices]

    def score_tokens(self, sequences: list[list[int]], starts: list[int]) -> list[list[float]]:
        choices = self._run(sequences, [{"max_tokens": 1, "prompt_logprobs": 0}] * len(sequences))
        return [
            [choice["prompt_logprobs"][n][str(tokens[n])]["logprob"] for n in range(start, len(tokens))]
            for tokens, start, choice in zip(sequences, starts, choices, strict=True)
        ]

    def next_logits(self, prompts: list[list[int]]) -> Tensor:
        """Needs servers that were started with `--max-logprobs -1`."""
        # The table is that of a token put after each prompt.
        settings = [{"max_tokens": 1, "prompt_logprobs": -1}] * len(prompts)
        tables = [each["prompt_logprobs"][-1] for each in self._run([[*p, 0] for p in prompts], settings)]
        return torch.tensor([[table[str(n)]["logprob"] for n in range(len(table))] for table in tables])

    def load_weights(self, weights: Weights | None) -> None:
        """Takes `merged_weights(model, as_saved=True)`. The servers keep them after `close`."""
        self._drop_adapter()
        if weights is None:
            return
        with self._shared_folder() as folder:
            save_weights(weights, folder)
            for url in self._urls:
                self._ask(url, "/collective_rpc", method="reload_weights", kwargs={"weights_path": folder})
                if not (self._ask(url, "/reset_prefix_cache", "POST") or {}).get("success", True):
                    raise RuntimeError(f"{url} kept its prefix cache. Is another program using it?")

    def load_adapter(self, config: Mapping[str, Any], weights: Weights | None) -> None:
        self._drop_adapter()
        if weights is not None:
            # vLLM's prefix cache tells adapters apart by their folders.
            save_adapter(config, weights, folder := self._held.enter_context(self._shared_folder()))
            for url in self._urls:
                self._ask(url, "/v1/load_lora_adapter", lora_name=self._adapter_name, lora_path=folder)
                self._held.callback(self._ask, url, "/v1/unload_lora_adapter", lora_name=self._adapter_name)
        self._model = self._adapter_name

    def close(self) -> None:
        with suppress(ValueError):  # a server that is gone holds no adapter
            self._drop_adapter()
        self._http.clear()

    def _drop_adapter(self) -> None:
        self._model = self._base_name
        self._route.forget()
        self._held.close()

    def _shared_folder(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="weights-", dir=self._folder)

    def _run(self, prompts: list[list[int]], settings: list[dict[str, Any]]) -> list[Any]:
        urls = {n: url for url, share in zip(self._urls, self._route(prompts), strict=True) for n in share}
        with ThreadPoolExecutor(_OPEN_REQUESTS * len(self._urls)) as threads:
            return list(threads.map(self._complete, map(urls.get, range(len(prompts))), prompts, settings))

    def _complete(self, url: str, prompt: list[int], settings: dict[str, Any]) -> Any:
        fields = {"model": self._model, "prompt": prompt, "return_token_ids": True, **settings}
        return self._ask(url, "/v1/completions", **fields)["choices"][0]

    def _ask(self, url: str, path: str, verb: str = "GET", /, **fields: Any) -> Any:
        try:
            answer = self._http.request("POST" if fields else verb, url + path, json=fields or None)
        except self._urllib3.exceptions.HTTPError as error:
            raise ValueError(
                f"The vLLM server at {url} does not answer: {getattr(error, 'reason', error)}"
            ) from None
        if answer.status != 200:
            needs = (
                f" It needs {_TO_START_WITH[path]}, and must see our folder."
                if path in _TO_START_WITH
                else ""
            )
            raise ValueError(
                f"{url}{path} gave status {answer.status}: {answer.data.decode(errors='replace'):.300}{needs}"
            )
        return answer.json() if "json" in answer.headers.get("content-type", "") else None


def _base(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
        raise ValueError(
            "A server needs an address such as http://127.0.0.1:8000, without password or query."
        )
    return url.rstrip("/").removesuffix("/v1")
