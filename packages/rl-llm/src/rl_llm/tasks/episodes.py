"""Plays a batch of episodes against any engine, keeping the token ids that it sampled."""

import logging
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, nullcontext
from threading import Semaphore
from typing import Any

from ..awaiting import started
from ..conversations import Chat
from ..errors import located
from .agent import Agent, Sample
from .episode import Episode, Prompt
from .task import Task, require_room

_PATIENCE = 0.25
"""How long to wait for more episodes once one is ready, as a share of the last generation's time."""
logger = logging.getLogger(__name__)


def play(
    task: Task,
    prompts: Sequence[Prompt],
    chat: Chat,
    generate: Callable[..., Sequence[Sample]],
    *,
    samples: int = 1,
    max_new_tokens: int = 0,
    max_length: int | None = None,
    overlap: bool = False,
    seed: int | None = None,
    trainer_state: Any = None,
) -> list[list[Episode]]:
    """`samples` episodes of each of the `prompts` of `task`, as `[prompt][sample]`, encoded by `chat`.

    `generate` is called once per turn with the ids of every unfinished episode, and is to sample at most
    `max_new_tokens` for each. An episode ends early when another turn may not fit in `max_length`.
    A failing reward function, env or tool is logged, and leaves that episode's reward None.

    With `overlap`, each env has a thread of its own, and `generate` is called for the episodes that are ready
    while the others wait for their tools. Given a `seed`, `generate` also gets a list with a seed for each
    episode, so that what is sampled need not depend on which episodes met in a call.
    `trainer_state` goes to reward functions in TRL's style.
    """
    if samples < 1:
        raise ValueError(f"Found {samples=}, but need at least 1.")
    agents = [Agent(task, prompt, chat) for prompt in prompts for _ in range(samples)]
    room = math.inf if max_length is None else max_length - max_new_tokens
    with ExitStack() as stack:
        batch = _Batch(task, agents, overlap, seed, stack)
        live = batch.open(max_length, max_new_tokens)
        while live:
            batch.finish(live, generate, room)
            scored = [agent for agent in live if agent.episode.error is None]
            _score(task, scored, trainer_state)
            live = [agent for agent in scored if agent.rethink(room)]
    episodes = [agent.episode for agent in agents]
    _report(episodes)
    return [episodes[start : start + samples] for start in range(0, len(episodes), samples)]


class _Batch:
    """Moves episodes between the engine, on this thread, and their envs and tools."""

    def __init__(
        self, task: Task, agents: list[Agent], overlap: bool, seed: int | None, stack: ExitStack
    ) -> None:
        self._task, self._agents, self._overlap = task, agents, overlap
        self._seeds = {} if seed is None else {a: random.Random(f"{seed} {n}") for n, a in enumerate(agents)}
        self._slots = Semaphore(task.concurrency)
        threaded = overlap if task.env is not None else task.tools is not None
        # An episode keeps its thread, since an env may hold things that work on one only.
        self._threads = {agent: stack.enter_context(ThreadPoolExecutor(1)) for agent in agents if threaded}
        stack.callback(lambda: wait([self._run(agent, agent.close) for agent in agents]))

    def open(self, max_length: int | None, max_new_tokens: int) -> list[Agent]:
        """Resets all episodes, and returns those that could start."""
        for reset in [self._run(agent, agent.reset) for agent in self._agents]:
            reset.result()
        last, tokens = None, []
        for agent in self._agents:
            episode = agent.episode
            # A row that does not fit is the user's to mend. What an env adds may differ the next time.
            guard = agent.guarded("The opening") if "environment" in agent.attempt.extras else nullcontext()
            with guard, located(episode.prompt.origin):
                if episode.error is None:
                    if last != (opening := (episode.prompt, episode.messages)):  # a group's is tokenized once
                        tokens, last = agent.chat.prompt(episode.messages, agent.schemas), opening
                    if max_length is not None:
                        require_room(tokens, max_length, max_new_tokens)
                    agent.append(tokens)
        return [agent for agent in self._agents if agent.episode.error is None]

    def finish(self, agents: list[Agent], generate: Callable[..., Sequence[Sample]], room: float) -> None:
        """Plays until each of these episodes has made its last reply."""
        ready, seconds = agents, 0.0
        acting: dict[Agent, Future[Any]] = {}
        while ready or acting:
            if ready:
                began = time.perf_counter()
                seeds = [[self._seeds[agent].getrandbits(62) for agent in ready]] if self._seeds else []
                samples = generate([[*agent.episode.tokens] for agent in ready], *seeds)
                seconds = time.perf_counter() - began
                for agent, sample in zip(ready, samples, strict=True):
                    agent.record(sample)
                    acting[agent] = self._run(agent, agent.act)
            if self._overlap:
                wait(acting.values(), return_when=FIRST_COMPLETED)
            wait(acting.values(), _PATIENCE * seconds if self._overlap else None)
            answered = [agent for agent, answer in acting.items() if answer.done()]
            ready = [agent for agent in answered if agent.go_on(acting.pop(agent).result(), room)]

    def _run(self, agent: Agent, method: Callable[[], Any]) -> Future[Any]:
        def limited() -> Any:
            with self._slots:
                return method()

        return self._threads[agent].submit(limited) if self._threads else started(method())


def _score(task: Task, agents: list[Agent], trainer_state: Any) -> None:
    if task._scorer is not None:
        task._scorer([agent.attempt for agent in agents], trainer_state)
    for agent in agents:
        episode = agent.episode
        if task.env is not None and episode.error is None:
            episode.reward = (episode.reward or 0.0) + agent.env_return
            episode.rewards["env"] = agent.env_return
        if episode.reward is None and episode.error is None:
            episode.error = "Every reward function returned None"


def _report(episodes: list[Episode]) -> None:
    failed = [episode for episode in episodes if episode.error]
    for error, count in Counter(episode.error for episode in failed).most_common(3):
        origin = next(episode.prompt.origin for episode in failed if episode.error == error)
        message = str(error).removesuffix(".")
        logger.warning(
            "%s: %s. %d of %d episodes are left out for this.", origin, message, count, len(episodes)
        )
