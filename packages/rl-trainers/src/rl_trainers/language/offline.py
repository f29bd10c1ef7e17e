"""Algorithms that learn from fixed examples: a file's, or a task's solutions."""

import random
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import field, fields
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

import torch
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor

from rl_llm.conversations import Encoded, read_demonstrations, read_preferences
from rl_llm.conversations.splits import hold_out
from rl_llm.tasks import Prompt, Task, TaskConfig

from ..config import Count, Size
from ..errors import RunError, explained
from ..state_file import load_state, save_state
from .batches import as_batch, own_share
from .learner import LanguageAlgorithm, LanguageConfig
from .playing import Player

Example = Sequence[Encoded]
"""One demonstration, or a chosen and a rejected sequence."""
_STATE = "examples.safetensors"


@dataclass(frozen=True, kw_only=True)
class OfflineConfig(LanguageConfig):
    dataset: str | None = None
    """The examples: a JSONL, CSV or Parquet file, or hub:OWNER/NAME."""
    columns: dict[str, str] = field(default_factory=dict)
    """The file's name for each column that it names differently, such as '{prompt: query}'."""
    held_out: Count = 200
    """Examples kept out of training to measure on; at most a fifth of all."""
    held_out_file: str | None = None
    """Examples to measure on instead."""
    task: str | None = None
    """A task, as for grpo, to measure the reward on. Without --dataset, its solutions are the data."""
    task_options: dict[str, Any] = field(default_factory=dict)
    """The options of that task."""
    reward: str | None = None
    """Its reward, if it is a file of prompts."""
    max_new_tokens: Size = 256
    """The most tokens in a reply to it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dataset is None and self.task is None:
            raise ValueError(
                "Name the examples with --dataset FILE, or a task that has solutions with --task."
            )


class Offline(LanguageAlgorithm):
    """A batch is `[example]`, or `[pair, 2]` with the chosen sequence first."""

    config: OfflineConfig
    paired: ClassVar[bool] = False

    def __init__(self, config: OfflineConfig) -> None:
        super().__init__(config)
        self.player = None
        if config.task is not None:
            # Settings about files describe the data where there is any.
            names = {"task", "task_options", "reward"}
            if config.dataset is None:
                names = {each.name for each in fields(TaskConfig) if hasattr(config, each.name)}
            task_config = TaskConfig(**{name: getattr(config, name) for name in names})
            self.player = Player(self, task_config, config.max_new_tokens)
        with explained():
            self.examples, self.held_out = self._split()
        if not self.examples:
            raise RunError(f"{config.dataset or config.task} gives no examples to train on.")

    def _split(self) -> tuple[list[Example], list[Example]]:
        config = self.config
        if config.dataset is None:
            assert self.player is not None
            with self.player.opened() as task:
                return self._solved(task, task.train), self._solved(task, task.held_out)
        examples = self.read(config.dataset)
        if config.held_out_file is not None:
            return examples, self.read(config.held_out_file)
        # By prompt, so that no reply to a held-out prompt is trained on. Plain text has none.
        return hold_out(examples, min(config.held_out, len(examples) // 5), key=_prompt)

    def read(self, source: str) -> list[Example]:
        arguments = (source, self.chat, self.max_length, self.config.columns)
        return (
            [*read_preferences(*arguments)] if self.paired else [[e] for e in read_demonstrations(*arguments)]
        )

    def _solved(self, task: Task, prompts: Sequence[Prompt]) -> list[Example]:
        examples: list[Example]
        if self.paired:
            examples = [*task.preferences(self.chat, prompts)]
        else:
            examples = [[each] for each in task.demonstrations(self.chat, prompts)]
        longest = max((each.tokens for example in examples for each in example), key=len, default=[])
        if self.max_length is not None and len(longest) > self.max_length:
            raise RunError(
                f"{self.config.task}: a prompt and its solution have {len(longest)} tokens, but the context "
                f"holds {self.max_length}. They end in {self.chat.decode(longest[-20:])!r}."
            )
        return examples

    def collate(self, examples: Sequence[Example]) -> TensorDict:
        batch = as_batch([sequence for example in examples for sequence in example]).to(self.model.device)
        return batch.reshape(-1, 2) if self.paired else batch

    def source(self) -> "Examples":
        return Examples(self)

    @abstractmethod
    def measure(self, batch: TensorDict) -> Tensor:
        """One number for each example, of which more is better."""

    def acting_model(self) -> Any:
        return self.model

    @torch.no_grad()
    def evaluate(self, episodes: int, seed: int) -> list[float]:
        if self.player is not None and not self.scores_sequences:
            return self.player.evaluate(self.acting_model(), episodes, seed, temperature=0)
        if not self.held_out:
            raise RunError("No examples were held out. Raise --held-out or give --held-out-file.")
        batch = self.collate(self.held_out[:episodes])
        results = torch.zeros(len(batch))
        for part in self.parts(batch):
            results[part] = self.measure(batch[part]).float().cpu()
        return results.tolist()


def agreement(scores: Tensor) -> Tensor:
    """For `[pair, 2]` scores: 1 where the chosen one is higher, 0 where it is lower, and 0.5 for a tie."""
    return ((scores[:, 0] - scores[:, 1]).sign() + 1) / 2


def _prompt(example: Example) -> list[int]:
    first = example[0]
    return first.tokens[: first.prompt_length] if first.prompt_length > 1 else first.tokens


class Examples:
    """Batches from an endless order of the examples, which is shuffled anew for each pass."""

    def __init__(self, learner: Offline) -> None:
        self.steps = 0
        self.finished: list[tuple[float, int]] = []
        self._learner = learner

    def advance(self) -> Iterator[TensorDict]:
        learner, examples, config = self._learner, self._learner.examples, self._learner.config
        start = self.steps * config.batch_size
        places = [
            divmod(index, len(examples)) for index in own_share(range(start, start + config.batch_size))
        ]
        learner.schedule(self.steps)
        yield learner.collate([examples[_order(len(examples), config.seed, n)[place]] for n, place in places])
        self.steps += 1

    def save(self, folder: Path) -> None:
        save_state({"steps": self.steps, "examples": len(self._learner.examples)}, folder / _STATE)

    def load(self, folder: Path) -> None:
        state, count = load_state(folder / _STATE), len(self._learner.examples)
        if state["examples"] != count:
            raise RunError(f"The run had {state['examples']:,} examples, but its data now has {count:,}.")
        self.steps = state["steps"]

    def close(self) -> None:
        pass


@lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"examples {seed} {epoch}").sample(range(size), size)
