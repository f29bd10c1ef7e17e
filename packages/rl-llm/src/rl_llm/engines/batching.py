"""Merges the requests of concurrent threads into single calls of an engine."""

import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

from torch import Tensor

from .engine import Draw, Engine, Sampling, Weights

_Request = tuple[list[list[int]], Future[list[Draw]]]


class BatchingEngine(Engine):
    """Makes `engine` safe to call from many threads.

    Requests to generate with equal `Sampling` go together if they arrive while the engine is busy, or within
    `wait` seconds of the first. What a seed gives then depends on which requests met.
    """

    def __init__(self, engine: Engine, *, wait: float = 0.01) -> None:
        super().__init__(engine.tokenizer, engine.max_length)
        self.chat = engine.chat
        self._engine, self._wait = engine, wait
        self._waiting: SimpleQueue[tuple[Sampling, _Request]] = SimpleQueue()
        self._busy = threading.Lock()

    def generate_tokens(self, prompts: list[list[int]], sampling: Sampling) -> list[Draw]:
        answer: Future[list[Draw]] = Future()
        self._waiting.put((sampling, (prompts, answer)))
        # Whoever gets the engine serves everyone, so no thread of its own is needed.
        with self._busy:
            if not answer.done():
                time.sleep(self._wait)
                self._serve_waiting()
        return answer.result()

    def _serve_waiting(self) -> None:
        groups: dict[Sampling, list[_Request]] = {}
        for number in range(self._waiting.qsize()):
            sampling, request = self._waiting.get()
            # Seeds belong to one request's prompts. `seed` is then unused, and keeps it apart from others.
            sampling = sampling if sampling.seeds is None else replace(sampling, seed=number)
            groups.setdefault(sampling, []).append(request)
        try:
            for sampling, requests in groups.items():
                self._serve(sampling, requests)
        finally:
            # After Ctrl-C in this thread, the others must not wait for ever.
            for requests in groups.values():
                for _, answer in requests:
                    answer.cancel()

    def _serve(self, sampling: Sampling, requests: list[_Request]) -> None:
        try:
            merged = [prompt for prompts, _ in requests for prompt in prompts]
            draws = iter(self._engine.generate_tokens(merged, sampling))
        except Exception as error:
            if len(requests) == 1:
                requests[0][1].set_exception(error)
            else:
                # One by one, so that only the request at fault fails.
                for request in requests:
                    self._serve(sampling, [request])
        else:
            for prompts, answer in requests:
                answer.set_result([next(draws) for _ in prompts])

    def score_tokens(self, sequences: list[list[int]], starts: list[int]) -> list[list[float]]:
        with self._busy:
            return self._engine.score_tokens(sequences, starts)

    def next_logits(self, prompts: list[list[int]]) -> Tensor:
        with self._busy:
            return self._engine.next_logits(prompts)

    def load_weights(self, weights: Weights) -> None:
        with self._busy:
            self._engine.load_weights(weights)

    def load_adapter(self, config: Mapping[str, Any], weights: Weights) -> None:
        with self._busy:
            self._engine.load_adapter(config, weights)

    def sleep(self) -> None:
        with self._busy:
            self._engine.sleep()

    def close(self) -> None:
        with self._busy:
            self._engine.close()
