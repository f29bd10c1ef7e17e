"""PettingZoo's turn-based (AEC) envs."""

import math
from typing import Any

import numpy as np

from rl_specs import Composite

from ..border import STEP_GAVE, described
from ..columns import Columns
from ..errors import EnvError
from ..serial import Simulator
from .agents import absent_state, readers, turn_specs
from .protocol import reset


class TurnSimulator(Simulator):
    """If the players' spaces differ, observation, action and mask have an entry for each: `player_0`, ...

    Only that of the player to move counts. The others show zeros, and their actions go nowhere.
    """

    def __init__(self, env: Any, **options: Any) -> None:
        self.simulator, self._players = env, list(env.possible_agents)
        reset(env)
        self._unused, self._latest_info = True, {}
        self._read = readers(env, env.infos, options)
        self._decode = {player: read.decoder() for player, read in self._read.items()}
        self._seats = {player: f"player_{number}" for number, player in enumerate(self._players)}
        own = {self._seats[player]: read.specs for player, read in self._read.items()}
        first = own["player_0"]
        state, action = first.state, first.action
        self._blank: Columns | None = None
        if any(specs != first for specs in own.values()):
            entries = {
                key: {seat: x.state[key] for seat, x in own.items() if key in x.state}
                for key in ("observation", "action_mask")
            }
            state = Composite({key: Composite(parts) for key, parts in entries.items() if parts})
            action, self._blank = Composite({seat: x.action for seat, x in own.items()}), absent_state(state)
        self.specs = turn_specs(state, action, len(self._players))
        # Unless the env has a `last` of its own, what that would give can be read without taking turns.
        self._own_last = not type(env).last.__module__.startswith("pettingzoo.")
        self._pay = _Payments(self._players)

    def reset(self, seed: int | None) -> Columns:
        if seed is not None or not self._unused:
            reset(self.simulator, seed=seed)
        self._unused, self._pay = False, _Payments(self._players)
        return self._state()

    def step(self, action: Any) -> Columns:
        env = self.simulator
        mover = env.agent_selection
        env.step(self._decode[mover](action if self._blank is None else action[self._seats[mover]]))
        self._latest_info = dict(env.infos)
        rewards = self._pay.moved(mover, env.rewards)
        over = all(self._ended(player) for player in env.agents)
        # A player who is out takes one more turn, without an action, to leave the game.
        while not over and self._ended(env.agent_selection):
            self._leave(rewards)
        result = {
            **self._state(mover if over else None),
            "terminated": over and all(env.terminations[player] for player in env.agents),
            "truncated": over and any(env.truncations[player] for player in env.agents),
        }
        if not over:
            self._settle(env.agent_selection, rewards)
        for player in list(env.agents) if over else ():
            self._leave(rewards) if self._own_last else self._settle(player, rewards)
        return {**result, "reward": rewards[mover], "agent_reward": list(rewards.values())}

    def _leave(self, rewards: dict[Any, float]) -> None:
        env, player = self.simulator, self.simulator.agent_selection
        self._settle(player, rewards)
        env.step(None)
        if player in env.agents and env.agent_selection == player and self._ended(player):
            raise EnvError(
                f"{player} is out, but keeps the turn. In step, call self._was_dead_step(action) for it."
            )

    def _settle(self, player: Any, rewards: dict[Any, float]) -> None:
        env = self.simulator
        due = env.last()[1] if self._own_last else getattr(env, "_cumulative_rewards", {}).get(player, 0.0)
        rewards[player] += self._pay.owed(player, _number(due, player))

    def _ended(self, player: Any) -> bool:
        return self.simulator.terminations[player] or self.simulator.truncations[player]

    def _state(self, last_mover: Any = None) -> Columns:
        env = self.simulator
        player = env.agent_selection
        if player not in self._read:
            if last_mover is None:
                raise EnvError(
                    f"The env's agent_selection is {player!r}, but its agents are {self._players}."
                )
            player = last_mover
        try:
            state = self._read[player](env.observe(player), env.infos.get(player) or {})
        except EnvError as error:
            raise EnvError(f"For {player}: {error}") from None
        if self._blank is not None:
            seat = self._seats[player]
            state = self._blank | {key: self._blank[key] | {seat: value} for key, value in state.items()}
        return {**state, "player": self._players.index(player)}


class _Payments:
    """An env pays through its dict `rewards` at once, through `last()` at a player's next turn, or both."""

    def __init__(self, players: list) -> None:
        self._since_turn, self._in_all = dict.fromkeys(players, 0.0), dict.fromkeys(players, 0.0)

    def moved(self, mover: Any, given: dict) -> dict[Any, float]:
        """Each player's entry in `rewards`."""
        rewards = {player: _number(given.get(player, 0.0), player) for player in self._in_all}
        self._since_turn[mover] = 0.0
        for player, reward in rewards.items():
            self._since_turn[player] += reward
            self._in_all[player] += reward
        return rewards

    def owed(self, player: Any, due: float) -> float:
        """What `last()` pays beyond `rewards`. Some envs never add to that sum, and some never clear it."""
        for paid in (0.0, self._since_turn[player], self._in_all[player]):
            if math.isclose(due, paid, rel_tol=1e-4, abs_tol=1e-6):
                return 0.0
        return due - self._since_turn[player]


def _number(reward: Any, player: Any) -> float:
    if type(reward) is float or type(reward) is int:
        return reward
    try:
        return 0.0 + np.asarray(reward).item()
    except (TypeError, ValueError):
        raise EnvError(
            f"{STEP_GAVE} {described(reward)} as the reward of {player}, which must be one number."
        ) from None
