"""PettingZoo's envs by id, and its parallel ones, which include mpe2's."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..attributes import Wrappers, wrapped
from ..border import described
from ..columns import Columns
from ..errors import EnvError, require, unknown
from ..serial import Simulator
from .agents import Groups, readers
from .conversion import split_options
from .pettingzoo_turns import TurnSimulator
from .protocol import reset, reset_result, wrong_step
from .spaces import spec_of

_DICTATED = "env_defined_actions"


class ParallelSimulator(Simulator):
    """With `global_state`, the state has an entry of that name holding `env.state()`.

    An agent whose info has `env_defined_actions`, as in AgileRL, takes that action whatever its policy says.
    """

    def __init__(self, env: Any, *, global_state: bool = False, **options: Any) -> None:
        self.simulator, self._global_state, self._latest_info = env, global_state, {}
        self._first: tuple | None = reset_result(reset(env))
        self._read = readers(env, self._first[1], options)
        self._decode = {agent: read.decoder() for agent, read in self._read.items()}
        self._agents = Groups({agent: read.specs for agent, read in self._read.items()})
        self.groups = self._agents.names
        self.specs = self._agents.specs(
            **({"global_state": spec_of(env.state_space)} if global_state else {})
        )

    def reset(self, seed: int | None) -> Columns:
        first, self._first = self._first, None
        observations, infos = (
            first if first and seed is None else reset_result(reset(self.simulator, seed=seed))
        )
        _require_dicts("reset", observations=observations)
        return self._state(observations, infos, set(self.simulator.agents))

    def step(self, action: Columns) -> Columns:
        env, actions = self.simulator, self._agents.split(action)
        result = env.step(
            {agent: self._decode[agent](actions[agent]) for agent in env.agents} | self._dictated
        )
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise wrong_step(result)
        observations, rewards, terminated, truncated, infos = result
        self._latest_info = infos = infos or {}
        _require_dicts(
            "step",
            observations=observations,
            rewards=rewards,
            terminations=terminated,
            truncations=truncated,
            infos=infos,
        )
        # Who ended is read from the step's own dicts: such an agent is already gone from `env.agents`.
        present = {agent for agent in env.agents if not (terminated.get(agent) or truncated.get(agent))}
        over = not present
        if over:
            # Agents that only ran out of time stay in the final state, from which a critic bootstraps.
            present = {agent for agent, cut in truncated.items() if cut and not terminated.get(agent)}
        return {
            **self._state(observations, infos, present, acting=not over),
            **self._agents.outcome(rewards, lambda agent: terminated.get(agent, False)),
            "terminated": over and not present,
            "truncated": over and any(truncated.values()),
        }

    def _state(self, observations: Mapping, infos: Mapping, present: set, acting: bool = True) -> Columns:
        if acting and not present <= observations.keys() & self._read.keys():
            _refuse_agent(
                next(a for a in present if a not in observations or a not in self._read), self._read
            )
        offered = {agent: (infos.get(agent) or {}).get(_DICTATED) for agent in present}
        self._dictated = {agent: action for agent, action in offered.items() if action is not None}
        states = {}
        for agent, seen in observations.items():
            if agent in self._read and (seen is not None or agent in present):
                try:
                    states[agent] = self._read[agent](
                        seen, infos.get(agent) or {}, ask=acting and agent in present
                    )
                except EnvError as error:
                    raise EnvError(f"For {agent}: {error}") from None
        state = self._agents.state(states, present.__contains__)
        return {**state, "global_state": self.simulator.state()} if self._global_state else state


def _require_dicts(method: str, **values: Any) -> None:
    for name, value in values.items():
        if type(value) is not dict and not isinstance(value, Mapping):
            raise EnvError(
                f"The env's {method} gave {described(value)} as {name}, which must be a dict by agent."
            )


def _refuse_agent(agent: Any, known: Mapping) -> None:
    if agent in known:
        raise EnvError(f"The env gave no observation for {agent}, who is among its agents.")
    raise EnvError(f"The env has the agent {agent}, but its possible_agents are {list(known)}.")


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


def _build(
    spec: Any, turn_based: bool, *, global_state: bool = False, wrappers: Wrappers = (), **options: Any
) -> Simulator:
    import pettingzoo

    ours = split_options(options)
    env = wrapped(pettingzoo.make("aec" if turn_based else "parallel", spec, **options), wrappers)
    return (
        TurnSimulator(env, **ours)
        if turn_based
        else ParallelSimulator(env, global_state=global_state, **ours)
    )
