"""The two multi-agent layouts: groups of agents that act at once, and players that take turns."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from rl_specs import Categorical, Composite, Spec, Unbounded

from ..columns import Columns, map_leaves, take
from ..errors import EnvError
from ..specs import EnvSpecs, flags, placeholder
from .conversion import StateReader
from .mask_places import methods_of
from .masks import has_choices, mask_form
from .spaces import modern, parts_of


class Groups:
    """Agents with one stem in their names (`hunter_0`, `hunter_1`) and equal specs share a dimension.

    `agents` gives each agent's own state and action spec.
    """

    def __init__(self, agents: Mapping[Any, EnvSpecs]) -> None:
        stems: dict[str, list] = {}
        for agent in agents:
            stems.setdefault(re.sub(r"[_ -]?\d+$", "", str(agent)) or "agent", []).append(agent)
        self.members: dict[str, list] = {}
        for stem, members in stems.items():
            alike = all(agents[agent] == agents[members[0]] for agent in members)
            self.members |= {stem: members} if alike else {str(agent): [agent] for agent in members}
        self.names = {group: [str(agent) for agent in members] for group, members in self.members.items()}
        self._agents = agents
        masked = any("action_mask" in specs.state for specs in agents.values())
        self._keys = ("observation", "action_mask") if masked else ("observation",)
        self._absent = {agent: absent_state(specs.state) for agent, specs in agents.items()}

    def specs(self, **shared: Spec) -> EnvSpecs:
        """The env's specs, with further state entries that belong to no agent."""
        state = {key: self._per_group(lambda own, key=key: own.state.get(key)) for key in self._keys}  # type: ignore[misc]
        rewards, marks = self._per_group(lambda _: Unbounded()), self._per_group(lambda _: flags())
        return EnvSpecs(
            Composite({**state, "present": marks, **shared}),
            self._per_group(lambda own: own.action),
            outcome=Composite(agent_reward=rewards, agent_terminated=marks),
        )

    def _per_group(self, pick: Callable[[EnvSpecs], Spec | None]) -> Composite:
        picked = {group: pick(self._agents[members[0]]) for group, members in self.members.items()}
        sizes = {group: len(members) for group, members in self.members.items()}
        return Composite(
            {g: spec.expand(sizes[g], *spec.shape) for g, spec in picked.items() if spec is not None}
        )

    def gather(self, value: Callable[[Any], Any], stack: Callable[[Any], Any] = list) -> Columns:
        """Each group's stack of `value(agent)`."""
        return {
            group: map_leaves(lambda *parts: stack(parts), *[value(agent) for agent in members])
            for group, members in self.members.items()
        }

    def state(self, states: Mapping[Any, Columns], present: Callable[[Any], bool]) -> Columns:
        """One env's state from those of its agents. One that has none shows zeros and a full mask."""
        grouped = self.gather(lambda agent: states.get(agent) or self._absent[agent])
        state = {key: {group: own[key] for group, own in grouped.items() if key in own} for key in self._keys}
        return {**state, "present": self.gather(present)}

    def outcome(self, rewards: Mapping[Any, Any], terminated: Callable[[Any], bool]) -> Columns:
        """One env's rewards and per-agent flags."""
        if not rewards.keys() <= self._agents.keys():
            strangers = [agent for agent in rewards if agent not in self._agents]
            raise EnvError(
                f"The env's step gave rewards to {strangers}, but its agents are {list(self._agents)}."
            )
        return {
            "reward": total(rewards.values()),
            "agent_reward": self.gather(lambda agent: rewards.get(agent, 0.0)),
            "agent_terminated": self.gather(terminated),
        }

    def split(self, action: Columns) -> dict[Any, Any]:
        """Each agent's part of one env's action."""
        groups = self.members.items()
        return {agent: take(action[group], i) for group, members in groups for i, agent in enumerate(members)}


def readers(env: Any, infos: Mapping, options: Mapping[str, Any]) -> dict[Any, StateReader]:
    """One for each agent of a PettingZoo env, given their first infos."""
    infos = {agent: info for agent, info in infos.items() if isinstance(info, Mapping)}
    actions = {agent: modern(env.action_space(agent)) for agent in env.possible_agents}
    masked = any(info.get("action_mask") is not None for info in infos.values())
    found = {}
    for agent, space in actions.items():
        # An agent that joins late, or whose turn is yet to come, is taken to be like those with its actions.
        alike = [info for other, info in infos.items() if actions.get(other) == space]
        info = {
            key: value
            for own in [*alike, infos.get(agent, {})]
            for key, value in own.items()
            if value is not None
        }
        own = dict(options)
        if not has_choices(space) and any(map(has_choices, actions.values())):
            own["mask_key"] = own.get("mask_key") and False
        elif masked and has_choices(space) and parts_of(space) is None:
            info.setdefault("action_mask", mask_form(space, "action_mask", None)(None))
        found[agent] = StateReader(env.observation_space(agent), space, info, methods_of(env, agent), **own)
    return found


def total(rewards: Iterable[Any]) -> Any:
    """NaN if one of them is no number. The border names that one, in `agent_reward`."""
    try:
        return sum(rewards)
    except (TypeError, ValueError):
        return np.nan


def absent_state(spec: Composite) -> Columns:
    """Zeros and a full mask."""
    state = placeholder(spec)
    return state | {key: map_leaves(np.ones_like, state[key]) for key in state.keys() & {"action_mask"}}


def turn_specs(state: Composite, action: Spec, players: int) -> EnvSpecs:
    """The specs of a game in which the state is that of the `player` to move."""
    rewards = Composite(agent_reward=Unbounded((players,)))
    return EnvSpecs(state | {"player": Categorical(players)}, action, outcome=rewards)
