"""Fresh episodes from an engine: the source of the online language algorithms."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict

from rl_llm import pad
from rl_llm.tasks import Episode, Prompt

from ...errors import RunError, explained
from ...optim import distributed
from ...runs.state_file import load_state, save_state
from .batches import as_batch, own_share, total
from .engines import open_engine, require_same_model, send_weights, sends_adapter
from .reports import as_row, mean_rewards
from .sharding import in_step

_STATE = "generation.safetensors"
_MAX_UNREWARDED_BATCHES = 10


class _Played(NamedTuple):
    groups: list[list[Episode]]
    """One for each prompt of the batch."""
    everything: list[Episode]
    """Also the groups that were replaced."""


class Generation:
    """Batches of `[prompt, sample]` episodes, with the engine's `log_prob` and their `staleness` in steps.

    With `max_staleness`, a thread plays the next batch while the learner works on this one. The engine gets
    new weights only between batches, and only when it would otherwise fall further behind than that.
    """

    def __init__(self, learner: Any) -> None:
        self.steps = 0
        self.finished: list[tuple[float, int]] = []
        self._learner, self._config = learner, learner.config
        self._version: int | None = None
        self._ahead: Future[_Played] | None = None
        self._unrewarded = 0
        self._offset = 0
        """Prompts that were drawn beyond `steps` batches of the present size, if that has changed."""
        with ExitStack() as stack:
            self._task = stack.enter_context(learner.player.opened())
            with explained():
                self._engine = stack.enter_context(open_engine(learner))
            self._sends_adapter = sends_adapter(learner)
            self._thread = stack.enter_context(ThreadPoolExecutor(1))
            self._cleanup = stack.pop_all()

    def advance(self) -> Iterator[TensorDict]:
        ahead, self._ahead, first = self._ahead, None, self._version is None
        if ahead is None:
            self._sync(self.steps)
        with in_step(self._learner.model if self._config.shares_model else None):
            played = self._play(self.steps) if ahead is None else ahead.result()
        self._report(played)
        if first and self._config.engine == "vllm":
            prompts = (each.tokens[: each.prompt_length] for each in played.everything if each.tokens)
            with explained():
                require_same_model(self._learner, self._engine, next(prompts, [0]))
        batch = self._batch([episode for group in played.groups for episode in group])
        if self._config.max_staleness:
            self._sync(self.steps + 1)
            self._ahead = self._thread.submit(self._play, self.steps + 1)
        else:
            self._engine.sleep()
        self._learner.schedule(self.steps)
        yield batch
        self.steps += 1

    def _sync(self, step: int) -> None:
        """Makes the engine's weights fresh enough for the batch of `step`."""
        if self._version is None or step - self._version > self._config.max_staleness:
            if not self._config.shares_model:
                with explained():
                    send_weights(self._learner, self._engine, adapter=self._sends_adapter)
            self._version = self.steps

    def _play(self, step: int) -> _Played:
        """DAPO's dynamic sampling: further prompts take the place of groups without signal."""
        config, size = self._config, self._config.batch_size
        groups = self._groups(
            own_share(self._task.batch(self._offset + step * size, size, config.seed)), step
        )
        drawn, rounds = list(groups), getattr(config, "_resamples", 0)
        for number in range(rounds):
            if not (flat := [place for place, group in enumerate(groups) if not self._has_signal(group)]):
                break
            # As many as should be enough, by the share that had signal so far.
            count = math.ceil(len(flat) * len(drawn) / max(sum(map(self._has_signal, drawn)), 1))
            # From an order of their own, so that each pass over the data still has every prompt.
            spare = self._task.batch((step * rounds + number) * size, size, config.seed + 2**32)
            drawn += (new := self._groups(own_share(spare)[:count], step, f" {number}"))
            for place, group in zip(flat, filter(self._has_signal, new), strict=False):
                groups[place] = group
        return _Played(groups, [episode for group in drawn for episode in group])

    def _groups(self, prompts: Sequence[Prompt], step: int, salt: str = "") -> list[list[Episode]]:
        learner, device = self._learner, self._learner.model.device
        seed = f"{learner.data_seed} {step}{salt}"
        # A new thread starts on the first GPU.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            learner.player.step = step
            return learner.player.play(
                self._task, prompts, self._engine, self._config.samples, seed, self._config.sampling()
            )

    def _has_signal(self, group: list[Episode]) -> bool:
        kept = (each for each in group if not (each.truncated and self._config.drop_truncated))
        return len({each.reward for each in kept} - {None}) > 1

    def _report(self, played: _Played) -> None:
        config, learner, episodes = self._config, self._learner, played.everything
        finished = [(each.reward, sum(each.mask)) for each in episodes if each.reward is not None]
        self.finished = [episode for share in distributed.all_gather(finished) for episode in share]
        self._unrewarded = 0 if self.finished else self._unrewarded + 1
        never = self._unrewarded > self.steps and self.steps + 1 >= config.steps
        if never or self._unrewarded >= _MAX_UNREWARDED_BATCHES:
            batches = f"{self._unrewarded} batch{'es' * (self._unrewarded > 1)}"
            raise RunError(f"No episode of {batches} got a reward: {episodes[0].error}")
        learner.reported = mean_rewards(episodes)
        if getattr(config, "_resamples", 0):
            learner.reported["extra_prompts"] = total(len(episodes) // config.samples - len(played.groups))
        learned = [episode for group in played.groups for episode in group]
        learner.completions = [as_row(each) for each in learned[: config.log_completions]]

    def _batch(self, episodes: list[Episode]) -> TensorDict:
        batch = as_batch(episodes)
        batch["log_prob"] = pad([each.log_probs or [0.0] for each in episodes], torch.float32)
        batch["truncated"] = torch.tensor([each.truncated for each in episodes])
        batch["staleness"] = torch.full(batch.shape, self.steps - (self._version or 0))
        return batch.reshape(-1, self._config.samples).to(self._learner.model.device)

    def save(self, folder: Path) -> None:
        drawn = self._offset + self.steps * self._config.batch_size
        save_state({"steps": self.steps, "unrewarded": self._unrewarded, "drawn": drawn}, folder / _STATE)

    def load(self, folder: Path) -> None:
        state = load_state(folder / _STATE)
        self.steps = state["steps"]
        self._offset = state["drawn"] - self.steps * self._config.batch_size if "drawn" in state else 0
        # Only a run that never scored keeps its count, so that a mended judge gets its ten batches again.
        self._unrewarded = self.steps if state.get("unrewarded") == self.steps else 0

    def close(self) -> None:
        self._cleanup.close()
