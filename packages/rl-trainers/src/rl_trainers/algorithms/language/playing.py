"""Plays a task's episodes with an engine, for training and for evaluation."""

import logging
import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from rl_llm.engines import Completions, Engine, Sampling, TransformersEngine
from rl_llm.tasks import Episode, Prompt, Task, TaskConfig, make_task, play

from ...config.objects import unlabelled
from ...errors import RunError, explained
from .learner import LanguageAlgorithm
from .reports import with_images_named
from .sharding import in_step


class Player:
    """A task as a learner's model meets it. Its tools' servers run only while it is `opened`.

    `settings` names those of the learner's that describe the task, and `given` replaces some.
    """

    def __init__(
        self, learner: LanguageAlgorithm, settings: Iterable[str], sampling: Sampling, **given: Any
    ) -> None:
        self._learner, self._sampling = learner, sampling
        self._config = TaskConfig(**{name: unlabelled(learner.config, name) for name in settings} | given)
        self.step = 0
        """The batch that is being played, for rewards in TRL's style."""
        self._task: Task | None = None
        self._users = 0
        self.evaluated: list[Episode] = []
        """The episodes of the last evaluation."""
        with self.opened() as task, explained():
            longest = task.check(learner.chat, learner.max_length or sys.maxsize, sampling.max_new_tokens)
        several_turns = task.env or task.tools or task.rethink
        self.longest_episode = None if several_turns else longest + sampling.max_new_tokens
        """In tokens, if that is known."""
        templated = learner.config.prompt_format == "auto" and learner.chat.tokenizer.chat_template
        if task.reward_style == "trl" and templated and task.train[0].plain:
            logging.getLogger(__name__).warning(
                "The prompts are plain text, and each is put into the chat template as a user's message. "
                "TRL continues such text as it stands: for that, set prompt_format to text."
            )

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
        self,
        task: Task,
        prompts: Sequence[Prompt],
        engine: Engine,
        samples: int,
        seed: str,
        sampling: Sampling,
    ) -> list[list[Episode]]:
        """`samples` episodes of each prompt."""
        learner, generator = self._learner, random.Random(seed)
        sampling = replace(sampling, stop=tuple(learner.chat.stop_ids))
        overlap = getattr(learner.config, "overlap_turns", True) and bool(task.tools or task.env)

        def generate(ids: list[list[int]], seeds: list[int] | None = None) -> Completions:
            own = None if seeds is None else tuple(seeds)
            return engine.generate(ids, replace(sampling, seed=generator.getrandbits(62), seeds=own))

        with explained():
            return play(
                task,
                prompts,
                learner.chat,
                generate,
                samples=samples,
                max_new_tokens=sampling.max_new_tokens,
                max_length=min(filter(None, [learner.max_length, engine.max_length]), default=None),
                overlap=overlap,
                seed=generator.getrandbits(62) if overlap else None,
                trainer_state=self._trainer_state(task),
            )

    def _trainer_state(self, task: Task) -> Any:
        if task.reward_style != "trl":
            return None
        from transformers import TrainerState

        config = self._learner.config
        epoch = self.step * config.batch_size / len(task.train)
        return TrainerState(epoch=epoch, global_step=self.step, max_steps=config.steps)

    def replies(self) -> list[dict[str, Any]]:
        """The conversations of the last evaluation."""
        return [
            {"messages": list(map(with_images_named, each.messages)), "reward": each.reward}
            for each in self.evaluated
        ]

    def evaluate(self, model: Any, episodes: int, seed: int, temperature: float) -> list[float]:
        """The rewards of the first `episodes` held-out prompts, less those that have none."""
        learner = self._learner
        engine = TransformersEngine(model, learner.chat.tokenizer, batch_size=64, autocast=learner.half_type)
        with self.opened() as task, in_step(model):
            if not task.held_out:
                raise RunError("The task has no held-out prompts. Raise --held-out or give --held-out-file.")
            sampling = replace(self._sampling, temperature=temperature, top_k=None, top_p=1.0, min_p=0.0)
            groups = self.play(task, task.held_out[:episodes], engine, 1, str(seed), sampling)
        played = self.evaluated = [episode for (episode,) in groups]
        rewards = [episode.reward for episode in played if episode.reward is not None]
        if not rewards:
            raise RunError(f"No held-out episode got a reward. The first: {played[0].error}")
        return rewards
