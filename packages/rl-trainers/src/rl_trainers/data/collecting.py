"""The collector of a run, through its stages, its env's schedules and changes of its settings."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rl_collectors import Collector, EndlessEpisode, WorkerError

from ..config.schedules import env_curves
from ..errors import RunError
from .acting import captured_acting
from .curriculum import Curriculum

_LONGEST_EPISODE = 30_000
_OF_ENVS = {"env", "env_options", "wrappers", "stages", "single_instance"}
_OF_WORKERS = {"sync", "rollout_steps", "restarts", "max_staleness"}
"""They shaped the rollouts that workers had under way."""


class Collecting:
    """The envs are made at their first use, when a checkpoint has said which stage they are for."""

    def __init__(self, agent: Any, *, episodes: bool, reuse: bool, storage_device: str | None) -> None:
        config = agent.config
        self._agent, self._episodes, self._reuse, self._storage_device = (
            agent,
            episodes,
            reuse,
            storage_device,
        )
        self._curriculum, self._staged = Curriculum(config.stages, config.num_envs), bool(config.stages)
        self._curves = env_curves(config)
        self._scheduled: dict[str, float] = {}
        self._statistics = agent.task.statistics or None
        self._collector: Collector | None = None
        self.frames = self._version = 0
        agent._training_envs._attach(self._opened)
        self._try_stages()

    def _try_stages(self) -> None:
        """A mistake in a later stage would otherwise show only when the run gets there."""
        task = self._agent.task
        for number, recipe in enumerate([] if self._agent.config.single_instance else task.stages[1:-1], 1):
            try:
                with task.choosing(recipe), task.maker(1)():
                    pass
            except RunError as error:
                raise RunError(f"Stage {number}: {error}") from error

    def collect(self, steps: int) -> TensorDict:
        """The next rollout, with the env's scheduled attributes as they are at `steps`."""
        if self._staged and self._curriculum.is_passed(self.frames):
            self._curriculum.begin(self._curriculum.stage + 1, self.frames)
            logging.getLogger(__name__).info("Stage %d begins at step %d.", self._curriculum.stage, steps)
            self._let_go()
        collector = self._collector or self._opened()
        for name, curve in self._curves.items():
            if (value := float(np.interp(steps, *curve))) != self._scheduled.get(name):
                self._agent._training_envs.set(name, value)
                self._scheduled[name] = value
        try:
            rollout: Any = next(collector)
        except WorkerError as error:
            raise RunError(str(error).replace("raise `timeout`", "raise worker_timeout")) from error
        except EndlessEpisode:
            raise RunError(
                f"An episode has gone on for over {self._longest_episode():,} steps, but this algorithm "
                "learns from whole ones. Add a time limit, as with --transforms "
                "'{StepLimit: {steps: 1000}}', raise eval_max_steps, or use ppo."
            ) from None
        self.frames = collector.frames
        if self._statistics is not None:
            self._statistics.take(collector.statistics())
        return rollout

    def reports(self) -> list[dict[str, float]]:
        """Of the last rollout."""
        tracked = self._opened().tracked
        stage = [{"stage": float(self._curriculum.stage)}] if self._staged else []
        return stage + [{f"episode/{name}": value} for name in tracked for value in tracked[name]]

    def judge(self, finished: Sequence[tuple[float, int]]) -> None:
        """Takes the return and length of the episodes that ended in the last rollout."""
        if self._staged:
            self._curriculum.add(finished, self._opened().tracked)

    def update_weights(self) -> None:
        self._opened().update_weights()
        self._version += 1

    def _longest_episode(self) -> int:
        return max(self._agent.config.eval_max_steps, _LONGEST_EPISODE)

    def _opened(self) -> Collector:
        if self._collector is None:
            # What an env draws as it is made must not move a resumed run away from an unbroken one.
            with torch.random.fork_rng([], enabled=self.frames > 0):
                self._collector = self._new_collector()
            if self.frames:
                self._collector.start_at(self.frames, self._version)
            self._agent._training_envs._set_again()
        return self._collector

    def _new_collector(self) -> Collector:
        agent, config, task = self._agent, self._agent.config, self._agent.task
        workers = max(config.workers, 1)
        if config.workers:
            task.release()
        with task.choosing(task.stages[self._curriculum.stage], "workers" if config.workers else "training"):
            make_env = task.maker(config.num_envs // workers)
        make_env, policy = captured_acting(agent, make_env, reuse=self._reuse)
        envs_per_batch = config.num_envs if config.sync else config.num_envs // workers
        try:
            collector = Collector(
                make_env,
                policy,
                frames_per_batch=envs_per_batch * config.rollout_steps,
                workers=config.workers,
                seed=agent.data_seed,
                sync=config.sync,
                backend=config.backend,
                max_staleness=None if config.sync or self._episodes else config.max_staleness,
                random_frames=agent.random_steps,
                episodes=self._episodes,
                restarts=config.restarts,
                storage_device=self._storage_device,
                timeout=config.worker_timeout,
                track=config._measures,
                max_episode_steps=self._longest_episode(),
            )
        except (ValueError, ImportError, RuntimeError) as error:
            raise RunError(str(error).replace("raise `timeout`", "raise worker_timeout")) from error
        except TypeError as error:
            if "picklable" not in str(error):
                raise
            raise RunError(f"{error} Or use workers=0.") from error
        if collector.num_envs != config.num_envs:
            collector.close()
            raise RunError(f"num_envs is {config.num_envs}, but {task.name} gives {collector.num_envs}.")
        return collector

    def state_dict(self, *, envs: bool) -> dict[str, Any]:
        """Without `envs`, neither they nor the workers are touched, and loading begins new episodes."""
        counts = {"frames": self.frames, "weights": {"version": self._version}}
        return {
            "collector": self._opened().state_dict() if envs else counts,
            "curriculum": self._curriculum.state_dict(),
            "scheduled": sorted(self._curves),
        }

    def load(self, state: dict[str, Any], *, anew: bool, origin: Path) -> bool:
        """Returns whether the saved envs go on. If they do not fit the settings, new episodes begin."""
        saved, config = state["collector"], self._agent.config
        self._let_go()
        self.frames, self._version = saved["frames"], saved["weights"]["version"]
        if "curriculum" in state:
            self._curriculum.load_state_dict(state["curriculum"])
        changed = self._agent._changed
        layout = saved.get("layout", {"workers": None, "envs": []})
        if (
            anew
            or (layout["workers"], sum(layout["envs"])) != (config.workers, config.num_envs)
            or changed & (_OF_ENVS | _OF_WORKERS if config.workers else _OF_ENVS)
            or state.get("scheduled", []) != sorted(self._curves)
        ):
            return False
        saved["weights"]["policy"] = None  # Workers get the agent's present weights.
        with torch.random.fork_rng([]):
            self._collector = self._new_collector()
        try:
            self._collector.load_state_dict(saved)
        except ValueError as error:
            raise RunError(f"{origin} does not fit the run's config.yaml. Was that edited? {error}") from None
        return True

    def _let_go(self) -> None:
        collector, self._collector = self._collector, None
        if collector is not None:
            collector.close()

    def close(self) -> None:
        self._agent._training_envs._attach(None)
        self._let_go()
        self._agent.task.source_closed()
