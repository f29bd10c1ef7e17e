"""PettingZoo's parallel and turn-based envs, which include mpe2's."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..columns import Columns
from ..errors import require, unknown
from ..serial import Simulator
from ..specs import EnvSpecs
from .agents import Groups, turn_specs
from .spaces import StateReader, decoder, spec_of


class ParallelSimulator(Simulator):
    """With `global_state`, the state has an entry of that name holding `env.state()`."""

    def __init__(self, env: Any, *, global_state: bool = False) -> None:
        self.simulator, self._global_state = env, global_state
        self._first: tuple | None = env.reset()
        # An agent that joins late is taken to be like those that are there from the start.
        info = {
            key: value
            for own in self._first[1].values()
            if isinstance(own, Mapping)
            for key, value in own.items()
        }
        actions = {agent: env.action_space(agent) for agent in env.possible_agents}
        self._read = {
            agent: StateReader(env.observation_space(agent), actions[agent], info) for agent in actions
        }
        self._decode = {agent: decoder(space) for agent, space in actions.items()}
        self._agents = Groups({a: EnvSpecs(self._read[a].spec, spec_of(actions[a])) for a in actions})
        self.groups = self._agents.names
        self.specs = self._agents.specs(
            **({"global_state": spec_of(env.state_space)} if global_state else {})
        )

    def reset(self, seed: int | None) -> Columns:
        first, self._first = self._first, None
        observations, infos = first if first and seed is None else self.simulator.reset(seed=seed)
        return self._state(observations, infos, set(self.simulator.agents))

    def step(self, action: Columns) -> Columns:
        env, actions = self.simulator, self._agents.split(action)
        observations, rewards, terminated, truncated, infos = env.step(
            {agent: self._decode[agent](actions[agent]) for agent in env.agents}
        )
        # Who ended is read from the step's own dicts: such an agent is already gone from `env.agents`.
        present = {agent for agent in env.agents if not (terminated.get(agent) or truncated.get(agent))}
        over = not present
        if over:
            # Agents that only ran out of time stay in the final state, from which a critic bootstraps.
            present = {agent for agent, cut in truncated.items() if cut and not terminated.get(agent)}
        return {
            **self._state(observations, infos, present),
            **self._agents.outcome(rewards, lambda agent: terminated.get(agent, False)),
            "terminated": over and not present,
            "truncated": over and any(truncated.values()),
        }

    def _state(self, observations: Mapping, infos: Mapping, present: set) -> Columns:
        seen = [agent for agent in observations if agent in self._read]
        states = {agent: self._read[agent](observations[agent], infos.get(agent, {})) for agent in seen}
        state = self._agents.state(states, present.__contains__)
        return {**state, "global_state": self.simulator.state()} if self._global_state else state


class TurnSimulator(Simulator):
    """An AEC env whose players all have the same spaces."""

    def __init__(self, env: Any) -> None:
        self.simulator, self._players = env, list(env.possible_agents)
        spaces = [(env.observation_space(player), env.action_space(player)) for player in self._players]
        if any(own != spaces[0] for own in spaces):
            raise ValueError("Turn-based play needs the same spaces for all players. Use the parallel env.")
        env.reset()
        self._unused = True
        self._read = StateReader(*spaces[0], env.infos[env.agent_selection])
        self._decode = decoder(spaces[0][1])
        self.specs = turn_specs(self._read.spec, spec_of(spaces[0][1]), len(self._players))

    def reset(self, seed: int | None) -> Columns:
        if seed is not None or not self._unused:
            self.simulator.reset(seed=seed)
        self._unused = False
        return self._state()

    def step(self, action: Any) -> Columns:
        env = self.simulator
        mover = env.agent_selection
        env.step(self._decode(action))
        rewards = [env.rewards.get(player, 0.0) for player in self._players]
        over = all(self._ended(player) for player in env.agents)
        # A player who is out takes one more turn, without an action, to leave the game.
        while not over and self._ended(env.agent_selection):
            env.step(None)
        return {
            **self._state(),
            "reward": rewards[self._players.index(mover)],
            "agent_reward": rewards,
            "terminated": over and all(env.terminations[player] for player in env.agents),
            "truncated": over and any(env.truncations[player] for player in env.agents),
        }

    def _ended(self, player: Any) -> bool:
        return self.simulator.terminations[player] or self.simulator.truncations[player]

    def _state(self) -> Columns:
        player = self.simulator.agent_selection
        state = self._read(self.simulator.observe(player), self.simulator.infos[player])
        return {**state, "player": self._players.index(player)}


def find(name: str, *, turn_based: bool | None = None, **options: Any) -> Callable[[], Simulator]:
    """Board and card games are turn-based unless told otherwise, and the rest parallel."""
    pettingzoo = require("pettingzoo", "pettingzoo")
    if name.startswith("mpe"):
        require("mpe2", "mpe2")
    turn_based = name.startswith("classic/") if turn_based is None else turn_based
    registry = pettingzoo.aec_registry if turn_based else pettingzoo.parallel_registry
    if name not in registry:
        raise unknown("env", f"pettingzoo/{name}", [f"pettingzoo/{each}" for each in registry])
    return partial(_build, registry[name], turn_based, **options)


def _build(spec: Any, turn_based: bool, *, global_state: bool = False, **options: Any) -> Simulator:
    import pettingzoo

    if turn_based:
        return TurnSimulator(pettingzoo.make("aec", spec, **options))
    return ParallelSimulator(pettingzoo.make("parallel", spec, **options), global_state=global_state)
