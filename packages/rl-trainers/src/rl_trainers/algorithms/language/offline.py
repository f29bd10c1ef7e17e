"""Algorithms that learn from fixed examples: a file's, or a task's solutions."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import field, fields
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor

from rl_llm.conversations import hold_out, read_demonstrations, read_preferences
from rl_llm.engines import Sampling
from rl_llm.tasks import Prompt, Task, TaskConfig

from ...config.base import Count, Positive, Size
from ...config.changes import Changeable, Fixed, Rescored
from ...config.objects import OrObject, OrObjects, unlabelled
from ...errors import RunError, explained
from .batches import as_batch
from .config import LanguageConfig
from .examples import Example, Examples, fitted, packed
from .learner import LanguageAlgorithm
from .playing import Player
from .sharding import in_step

_BLOCK_LENGTH = 1024
"""Of a pack or a piece of raw text, without a max_length: a model's whole context is rarely wanted."""


@dataclass(frozen=True, kw_only=True)
class OfflineConfig(LanguageConfig):
    dataset: Changeable[Annotated[str | None, OrObject]] = None
    """The examples: a JSONL, CSV, Parquet or text file, or hub:OWNER/NAME; from Python, also rows."""
    columns: dict[str, str | None] = field(default_factory=dict)
    """The file's name for each column that it names differently, or null to ignore one: '{prompt: query}'."""
    epochs: Fixed[Positive | None] = None
    """Passes over the examples, in place of steps. The run's config.yaml gets the steps that they come to."""
    overlong: Literal["error", "cut", "skip"] = "error"
    """What becomes of a row of more than max_length tokens: it stops the run, is cut, or is skipped."""
    held_out: Count = 200
    """Examples kept out of training to measure on; at most a fifth of all."""
    held_out_file: Rescored[Annotated[str | None, OrObject]] = None
    """Examples to measure on instead."""
    task: Rescored[Annotated[str | None, OrObject]] = None
    """A task, as for grpo, to measure the reward on. Without --dataset, its solutions are the data."""
    task_options: dict[str, Any] = field(default_factory=dict)
    """The options of that task."""
    reward: Rescored[Annotated[str | tuple[str, ...] | None, OrObjects]] = None
    """Its rewards, if it is a file of prompts."""
    reward_weights: Rescored[tuple[float, ...] | None] = None
    """A weight for each of those."""
    reward_style: Literal["native", "trl"] = "native"
    """With trl, they get the arguments that TRL gives them."""
    reward_options: Rescored[dict[str, Any]] = field(default_factory=dict)
    """Their fixed arguments."""
    max_new_tokens: Rescored[Size] = 256
    """The most tokens in a reply to it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dataset is None and self.task is None:
            raise ValueError(
                "Name the examples with --dataset FILE, or a task that has solutions with --task."
            )
        if self.epochs is not None and self.steps != LanguageConfig.steps:
            raise ValueError("epochs and steps are two ways to say how long to train. Give one.")


class Offline(LanguageAlgorithm):
    """A batch is `[example]`, or `[pair, 2]` with the chosen sequence first."""

    config: OfflineConfig
    paired: ClassVar[bool] = False

    def __init__(self, config: OfflineConfig, *, packs: bool = False) -> None:
        super().__init__(config)
        self.player: Player | None = None
        self._packs, wanted = packs, config.max_length or _BLOCK_LENGTH
        self._block_length = min(wanted, self.max_length or wanted)
        self.open_data()

    def open_data(self) -> None:
        config = self.config
        if config.task is not None:
            # Settings about files describe the data where there is any.
            names = {"task", "task_options", "reward", "reward_weights", "reward_style", "reward_options"}
            if config.dataset is None:
                names = {each.name for each in fields(TaskConfig) if hasattr(config, each.name)}
            self.player = Player(self, names, Sampling(config.max_new_tokens))
        with explained():
            self.examples, self.held_out = self._split()
        if not self.examples:
            raise RunError(f"{config.dataset or config.task} gives no examples to train on.")
        self.check_images()
        if self._packs:
            self.examples = packed(self.examples, self._block_length)
        if config.epochs is not None:
            self._count_steps(config.epochs)

    def _count_steps(self, epochs: float) -> None:
        """Once, so that a resumed run can get more steps. The last batch is filled from the next pass."""
        steps = math.ceil(round(epochs * len(self.examples) / self.config.batch_size, 9))
        if self.config.schedules:
            raise RunError(f"Schedules count in steps. In place of {epochs:g} epochs, give --steps {steps}.")
        vars(self.config).update(steps=steps, epochs=None)

    def _split(self) -> tuple[list[Example], list[Example]]:
        config = self.config
        if config.dataset is None:
            assert self.player is not None
            with self.player.opened() as task:
                return self._solved(task, task.train), self._solved(task, task.held_out)
        examples = self.read("dataset")
        if config.held_out_file is not None:
            return examples, self.read("held_out_file")
        # By prompt, so that no reply to a held-out prompt is trained on. Plain text has none.
        return hold_out(examples, min(config.held_out, len(examples) // 5), key=_prompt)

    def read(self, setting: str) -> list[Example]:
        """The examples that the setting `dataset` or `held_out_file` gives."""
        config, name = self.config, getattr(self.config, setting)
        limit = self.max_length if config.overlong == "error" else None
        return self._fitted(
            self.read_rows(unlabelled(config, setting), self.chat, limit, config.columns), name
        )

    def read_rows(self, source: Any, *arguments: Any) -> list[Example]:
        if self.paired:
            return [*read_preferences(source, *arguments)]
        # A text file is one row, which nobody means to be one sequence.
        splits = self._packs or (isinstance(source, str) and source.lower().endswith(".txt"))
        length = self._block_length if splits else None
        return [[each] for each in read_demonstrations(source, *arguments, split_text=length)]

    def _fitted(self, examples: list[Example], origin: str) -> list[Example]:
        if self.max_length is None or self.config.overlong == "error":
            return examples
        return fitted(examples, self.max_length, cut=self.config.overlong == "cut", origin=origin)

    def _solved(self, task: Task, prompts: Sequence[Prompt]) -> list[Example]:
        examples: list[Example]
        if self.paired:
            examples = [*task.preferences(self.chat, prompts)]
        else:
            examples = [[each] for each in task.demonstrations(self.chat, prompts)]
        examples = self._fitted(examples, str(self.config.task))
        longest = max((each.tokens for example in examples for each in example), key=len, default=[])
        if self.max_length is not None and len(longest) > self.max_length:
            end = self.chat.decode([each for each in longest[-20:] if each >= 0])  # images have no text
            raise RunError(
                f"{self.config.task}: a prompt and its solution have {len(longest)} tokens, but the context "
                f"holds {self.max_length}. They end in {end!r}."
            )
        return examples

    def collate(self, examples: Sequence[Example]) -> TensorDict:
        batch = as_batch([sequence for example in examples for sequence in example]).to(self.model.device)
        return batch.reshape(-1, 2) if self.paired else batch

    def source(self) -> Examples:
        return Examples(self)

    @abstractmethod
    def measure(self, batch: TensorDict) -> Tensor:
        """One number for each example, of which more is better."""

    @torch.no_grad()
    def evaluate(self, episodes: int, seed: int) -> list[float]:
        if self.player is not None and not self.scores_sequences:
            with self.acting():
                return self.player.evaluate(self.model, episodes, seed, temperature=0)
        if not self.held_out:
            raise RunError("No examples were held out. Raise --held-out or give --held-out-file.")
        return self.measured(self.collate(self.held_out[:episodes]))

    @torch.no_grad()
    def measured(self, batch: TensorDict) -> list[float]:
        """`measure` of each example, one micro-batch at a time."""
        results = torch.zeros(len(batch))
        with in_step(self.model):
            for part in self.parts(batch):
                results[part] = self.measure(batch[part]).float().cpu()
        return results.tolist()

    def with_reference(self, batch: TensorDict) -> TensorDict:
        """With the log-probabilities of the `reference`, if the loss has one."""
        return (
            batch.copy().set("reference", self.reference_log_probs(batch))
            if self.config.has_reference
            else batch
        )


def agreement(scores: Tensor) -> Tensor:
    """For `[pair, 2]` scores: 1 where the chosen one is higher, 0 where it is lower, and 0.5 for a tie."""
    return ((scores[:, 0] - scores[:, 1]).sign() + 1) / 2


def _prompt(example: Example) -> list[int]:
    first = example[0]
    return first.tokens[: first.prompt_length] if first.prompt_length > 1 else first.tokens
