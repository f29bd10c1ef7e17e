"""Fresh episodes from an engine: the source of the online language algorithms."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict

from rl_collectors.backends.ray import connect
from rl_llm import load_model, merged_weights, pad
from rl_llm.engines import Engine, Replicas, TransformersEngine, VLLMEngine
from rl_llm.tasks import Episode

from .. import learners
from ..errors import RunError, explained
from ..state_file import load_state, save_state
from .batches import as_batch, own_share

if TYPE_CHECKING:
    from .online import Online

_STATE = "generation.safetensors"
_MAX_UNREWARDED_BATCHES = 10


class Generation:
    """Batches of `[prompt, sample]` episodes, with the engine's `log_prob` and their `staleness` in steps.

    With `max_staleness`, a thread plays the next batch while the learner works on this one. The engine gets
    new weights only between batches, and only when it would otherwise fall further behind than that.
    """

    def __init__(self, learner: "Online") -> None:
        self.steps = 0
        self.finished: list[tuple[float, int]] = []
        self._learner, self._config = learner, learner.config
        self._version: int | None = None
        self._ahead: Future[list[Episode]] | None = None
        self._unrewarded = 0
        with ExitStack() as stack:
            self._task = stack.enter_context(learner.player.opened())
            with explained():
                self._engine = stack.enter_context(_open_engine(learner))
            self._thread = stack.enter_context(ThreadPoolExecutor(1))
            self._cleanup = stack.pop_all()

    def advance(self) -> Iterator[TensorDict]:
        ahead, self._ahead = self._ahead, None
        if ahead is None:
            self._sync(self.steps)
        episodes = self._play(self.steps) if ahead is None else ahead.result()
        batch = self._batch(episodes)
        if self._config.max_staleness:
            self._sync(self.steps + 1)
            self._ahead = self._thread.submit(self._play, self.steps + 1)
        self._learner.schedule(self.steps)
        yield batch
        self.steps += 1

    def _sync(self, step: int) -> None:
        """Makes the engine's weights fresh enough for the batch of `step`."""
        if self._version is None or step - self._version > self._config.max_staleness:
            if not self._config.shares_model:
                self._engine.load_weights(merged_weights(self._learner.model))
            self._version = self.steps

    def _play(self, step: int) -> list[Episode]:
        config, device = self._config, self._learner.model.device
        prompts = own_share(self._task.batch(step * config.batch_size, config.batch_size, config.seed))
        sampling = {"temperature": config.temperature, "top_k": config.top_k, "top_p": config.top_p}
        seed = f"{self._learner.data_seed} {step}"
        # A new thread starts on the first GPU.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            return self._learner.player.play(
                self._task, prompts, self._engine, config.samples, seed, **sampling
            )

    def _batch(self, episodes: list[Episode]) -> TensorDict:
        finished = [(each.reward, sum(each.mask)) for each in episodes if each.reward is not None]
        self.finished = [episode for share in learners.gather(finished) for episode in share]
        self._unrewarded = 0 if self.finished else self._unrewarded + 1
        if self._unrewarded >= _MAX_UNREWARDED_BATCHES:
            raise RunError(f"No episode of {self._unrewarded} batches got a reward: {episodes[0].error}")
        batch = as_batch(episodes)
        batch["log_prob"] = pad([each.log_probs for each in episodes], torch.float32)
        batch["truncated"] = torch.tensor([each.truncated for each in episodes])
        batch["staleness"] = torch.full(batch.shape, self.steps - (self._version or 0))
        return batch.reshape(-1, self._config.samples).to(self._learner.model.device)

    def save(self, folder: Path) -> None:
        save_state({"steps": self.steps}, folder / _STATE)

    def load(self, folder: Path) -> None:
        self.steps = load_state(folder / _STATE)["steps"]

    def close(self) -> None:
        self._cleanup.close()


def _open_engine(learner: "Online") -> Engine:
    config, tokenizer = learner.config, learner.chat.tokenizer
    options, dtype = dict(config.engine_options), learner.half_type or torch.float32
    # Whole weights, even if the run started from an adapter: the first sync brings that in.
    name = learner.model.name_or_path
    start: Callable[[], Engine]
    if config.engine == "vllm":
        defaults: dict[str, Any] = {"dtype": dtype, "max_model_len": config.max_length and learner.max_length}
        if not config.replicas:
            defaults["gpu_memory_utilization"] = 0.3
        start = partial(VLLMEngine, name, tokenizer, **(defaults | options))
    elif config.shares_model:
        start = partial(TransformersEngine, learner.model, tokenizer, autocast=learner.half_type, **options)
    else:
        device = options.pop("device", learner.model.device.type if config.replicas else learner.model.device)
        start = partial(_own_copy, name, tokenizer, dtype, device, **options)
    if not config.replicas:
        try:
            return start()
        except TypeError as error:
            raise RunError(f"Cannot start the engine with {config.engine_options}: {error}") from error
    try:
        connect(None)
    except RuntimeError as error:
        raise RunError(str(error)) from None
    device = learner.model.device
    actor = {"num_gpus": int(device.type == "cuda"), **config.replica_options}
    sync: Any = "files" if config.weights_folder else "broadcast"
    return Replicas(
        start, config.replicas, sync=sync, folder=config.weights_folder, device=str(device), **actor
    )


def _own_copy(name: str, tokenizer: Any, dtype: torch.dtype, device: Any, **options: Any) -> Engine:
    return TransformersEngine(load_model(name, dtype=dtype, device=device), tokenizer, **options)
