"""The two multi-agent layouts: groups of agents that act at once, and players that take turns."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rl_specs import Categorical, Composite, Spec, Unbounded

from ..columns import Columns, map_leaves, take
from ..specs import EnvSpecs, flags, placeholder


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
        self._absent = {agent: _absent_state(specs.state) for agent, specs in agents.items()}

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

    def gather(self, value: Callable[[Any], Any], stack: Callable[[Any], Any] = np.array) -> Columns:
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
        return {
            "reward": sum(rewards.values()),
            "agent_reward": self.gather(lambda agent: rewards.get(agent, 0.0)),
            "agent_terminated": self.gather(terminated),
        }

    def split(self, action: Columns) -> dict[Any, Any]:
        """Each agent's part of one env's action."""
        groups = self.members.items()
        return {agent: take(action[group], i) for group, members in groups for i, agent in enumerate(members)}


def _absent_state(spec: Composite) -> Columns:
    state = placeholder(spec)
    return {**state, "action_mask": np.ones_like(state["action_mask"])} if "action_mask" in state else state


def turn_specs(state: Composite, action: Spec, players: int) -> EnvSpecs:
    """The specs of a game in which the state is that of the `player` to move."""
    rewards = Composite(agent_reward=Unbounded((players,)))
    return EnvSpecs(state | {"player": Categorical(players)}, action, outcome=rewards)
