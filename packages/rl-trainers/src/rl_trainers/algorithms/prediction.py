"""`Trainer.predict`: one step of an agent's policy, from and to NumPy in the form that the env has."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from rl_collectors import MCTS
from rl_envs.columns import (
    Columns,
    from_tensordict,
    leaves,
    map_leaves,
    to_arrays,
    to_device,
    to_tensordict,
)

from ..capture.captured import Capture
from ..capture.opting_in import foreign_code
from ..capture.watching import Watch
from ..data.arrays import AgentsForm, Form
from ..errors import RunError
from ..networks.encoder import Encoder
from .agent import Agent
from .offline.history import SPENT, History

_AGE = "episode_step"


class Predictor:
    """Acts with the agent's live networks, and changes nothing in them."""

    def __init__(self, name: str, agent: Any) -> None:
        if not isinstance(agent, Agent):
            raise RunError(f"{name} acts in no env, so it has no predict. Use trainer.policy().")
        self._agent, task = agent, agent.task
        self._device = torch.device(agent.config.device)
        self._form = AgentsForm(task.specs, task.groups) if task.groups else Form(task.specs)
        self._history = next((m for m in agent.actor_policy.modules() if isinstance(m, History)), None)
        self._snapshot: tuple[int, nn.Module] | None = None
        self._expects_mask = "action_mask" in task.specs.state
        self._captured: tuple[list[Any], Capture] | None = None

    def __call__(
        self, observation: Any, state: Any, episode_start: Any, deterministic: bool, action_masks: Any
    ) -> tuple[Any, Any]:
        shown, size = self._form.read(observation, action_masks)
        count = size or 1
        if self._expects_mask and "action_mask" not in shown:
            self._expects_mask = False
            logging.getLogger(__name__).warning(
                "This env has action masks, but predict got none, so it may choose an illegal action."
            )
        carried = _carried(state, count)
        shown["is_init"] = _starts(episode_start, count) if carried else np.ones(count, bool)
        kept: Columns = {}
        if self._history is not None:
            kept[_AGE] = np.where(shown["is_init"], 0, carried.pop(_AGE, 0) + 1)
            shown[SPENT] = -self._earned(observation, kept[_AGE])
        output = self._act(carried | shown, count, deterministic)
        kept |= to_arrays(output["next"])
        return self._form.write(to_arrays(output["action"]), shown, size), kept or None

    def _act(self, state: Columns, count: int, deterministic: bool) -> Columns:
        policy, state = self._policy(deterministic), to_device(state, self._device)
        try:
            with torch.no_grad():
                if not deterministic or self._device.type != "cpu" or self._agent.config.eager:
                    return _step(policy, not deterministic, state, count)
                return self._capture(policy)(state, count)
        except Exception as error:
            # Entries that only critics read may be left out. A network fails in any way without the others.
            if absent := self._form.absent(state):
                raise ValueError(f"The observation lacks {', '.join(absent)}.") from error
            raise

    def _capture(self, policy: nn.Module) -> Capture:
        """The deterministic step. It starts afresh if the policy's modules have changed since the last."""
        present = Watch([policy]).state()
        if self._captured is None or self._captured[0] != present:
            reason = next((name for name, opted_in in foreign_code(policy) if not opted_in), None)
            self._captured = present, Capture(partial(_step, policy, False), modules=[policy], reason=reason)
        return self._captured[1]

    def _policy(self, deterministic: bool) -> nn.Module:
        agent = self._agent
        if isinstance(agent.behaviour, MCTS):
            return agent.actor_policy  # A search needs more of the env than an observation.
        if type(agent).policy is Agent.policy:
            return agent.actor_policy if deterministic else agent.behaviour
        if self._snapshot is None or self._snapshot[0] != agent.updates:
            self._snapshot = agent.updates, agent.policy()
        return self._snapshot[1] if deterministic else agent.behaviour

    def _earned(self, observation: Any, age: np.ndarray) -> np.ndarray:
        """Where the caller does not tell, the episode is taken to earn what was asked for at an even pace."""
        history: Any = self._history
        earned = observation.get("earned") if isinstance(observation, Mapping) else None
        if earned is None:
            earned = float(history.wanted) * np.minimum(age / float(history.length), 1)
        return _for_each_env("earned", earned, len(age), np.float32)


def _step(policy: nn.Module, training: bool, state: Columns, count: int) -> Columns:
    """The action, and what the policy carries to its next step."""
    modes: list[tuple[dict[str, Any], bool]] = []
    _set_mode(policy, training, modes)
    try:
        output = from_tensordict(policy(to_tensordict(state, (count,))))
    finally:
        for attributes, before in reversed(modes):
            attributes["training"] = before
    return {"action": output["action"], "next": output.get("next", {})}


def _set_mode(module: Any, training: bool, modes: list[tuple[dict[str, Any], bool]]) -> None:
    """As `module.train` but ten times as fast. An encoder's batch statistics never see these steps."""
    training = training and not isinstance(module, Encoder)
    if type(module).train is not nn.Module.train:
        modes += [(vars(each), each.training) for each in module.modules()]
        module.train(training)
        return
    attributes = vars(module)
    if attributes["training"] != training:
        modes.append((attributes, not training))
        attributes["training"] = training
    for child in attributes["_modules"].values():
        if child is not None:
            _set_mode(child, training, modes)


def _carried(state: Any, count: int) -> Columns:
    if state is None:
        return {}
    if not isinstance(state, dict) or not all(isinstance(leaf, np.ndarray) for _, leaf in leaves(state)):
        raise ValueError(f"state should be None or what predict returned, but is {state!r:.80}.")
    for _, leaf in leaves(state):
        if len(leaf) != count:
            raise ValueError(f"state is that of {len(leaf)} env(s), but the observation is of {count}.")
    return map_leaves(np.copy, state)


def _starts(episode_start: Any, count: int) -> np.ndarray:
    return _for_each_env("episode_start", False if episode_start is None else episode_start, count, bool)


def _for_each_env(name: str, value: Any, count: int, dtype: type) -> np.ndarray:
    array: np.ndarray = np.array(value, dtype)
    if array.ndim and array.size != count:
        raise ValueError(f"{name} has {array.size} entries, but the observation is of {count} env(s).")
    return array.reshape(count) if array.ndim else np.full(count, array)
