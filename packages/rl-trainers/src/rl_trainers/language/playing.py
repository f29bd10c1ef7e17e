"""Plays a task's episodes with an engine, for training and for evaluation."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from rl_llm.engines import Engine, Sampling, TransformersEngine
from rl_llm.tasks import Episode, Prompt, Task, TaskConfig, make_task, play

from ..errors import RunError, explained
from .learner import LanguageAlgorithm


class Player:
    """A task as a learner's model meets it. Its tools' servers run only while it is `opened`."""

    def __init__(self, learner: LanguageAlgorithm, config: TaskConfig, max_new_tokens: int) -> None:
        self._learner, self._config, self._max_new_tokens = learner, config, max_new_tokens
        self._task: Task | None = None
        self._users = 0
        self.evaluated: list[Episode] = []
        """The episodes of the last evaluation."""
        with self.opened() as task, explained():
            if learner.max_length is not None:
                task.check(learner.chat, learner.max_length, max_new_tokens)

    @contextmanager
    def opened(self) -> Iterator[Task]:
        with explained():
            task = self._task = self._task or make_task(self._config)
        self._users += 1
        try:
            yield task
        finally:
            self._users -= 1
            if not self._users and task.tools is not None:
                self._task = None
                task.close()

    def play(
        self, task: Task, prompts: Sequence[Prompt], engine: Engine, samples: int, seed: str, **sampling: Any
    ) -> list[Episode]:
        """`samples` episodes of the first prompt, then of the second, and so on."""
        chat, seeds = self._learner.chat, random.Random(seed)
        settings = Sampling(self._max_new_tokens, stop=tuple(chat.stop_ids), **sampling)
        with explained():
            groups = play(
                task,
                prompts,
                chat,
                lambda ids: engine.generate(ids, replace(settings, seed=seeds.getrandbits(62))),
                samples=samples,
                max_new_tokens=self._max_new_tokens,
                max_length=self._learner.max_length,
            )
        return [episode for group in groups for episode in group]

    def evaluate(self, model: Any, episodes: int, seed: int, temperature: float) -> list[float]:
        """The rewards of the first `episodes` held-out prompts, less those that have none."""
        learner = self._learner
        engine = TransformersEngine(model, learner.chat.tokenizer, batch_size=64, autocast=learner.half_type)
        with self.opened() as task:
            if not task.held_out:
                raise RunError("The task has no held-out prompts. Raise --held-out or give --held-out-file.")
            played = self.play(task, task.held_out[:episodes], engine, 1, str(seed), temperature=temperature)
        self.evaluated = played
        rewards = [episode.reward for episode in played if episode.reward is not None]
        if not rewards:
            raise RunError(f"No held-out episode got a reward. The first: {played[0].error}")
        return rewards
